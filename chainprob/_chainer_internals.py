"""Every use of Chainer's private fields, most of them shorter routes to what its API does."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.functions.math import basic_math
from chainer.variable import VariableNode

from chainprob._tracing import local

_new = object.__new__
_LOCAL, _GLOBAL = chainer.config._local, vars(chainer.global_config)


def setting(name: str) -> Any:
    """An entry of ``chainer.config``, whose own look-up is several times slower."""
    own = _LOCAL.__dict__
    return own[name] if name in own else _GLOBAL[name]


def settings() -> dict[str, Any]:
    """All of ``chainer.config``, as this thread sees it."""
    return {**_GLOBAL, **_LOCAL.__dict__}


@contextlib.contextmanager
def configured(entries: dict[str, Any]) -> Iterator[None]:
    """Let this thread see these ``settings``."""
    own = _LOCAL.__dict__
    before = dict(own)
    own.update(entries)
    try:
        yield
    finally:
        own.clear()
        own.update(before)


def array_of(x: Variable) -> Any:
    """``x.array``, without its checks. A recording does not see a Parameter read this way."""
    return x._data[0]


def new_variable(array: Any, requires_grad: bool) -> Variable:
    """``Variable(array)`` at a fifth of the cost, for an array that is known to be valid."""
    x, node = _new(Variable), _new(VariableNode)
    x._requires_grad, x._loss_scale, x._grad_var, x._device = requires_grad, None, None, None
    x._grad_valid, x._layout, x._data, x._node, x._grad = True, None, [array], node, None
    node._variable, node.name, node._requires_grad = weakref.ref(x), None, requires_grad
    node._layout, node.dtype, node.shape = None, array.dtype, array.shape
    return x


def is_observed() -> bool:
    """Whether debug mode, a hook, a static graph or a recording needs Chainer's own ``apply``."""
    hooked = chainer._thread_local.__dict__.get("function_hooks")
    return bool(hooked or setting("debug") or setting("schedule_func") or local.tape)


class QuickNode(chainer.FunctionNode):
    """A FunctionNode with a shorter ``apply`` for plain NumPy inputs."""

    needs_grad: tuple[int, ...] = ()
    """The NumPy inputs whose gradients will probably be asked for, so forward may prepare them."""

    def apply(self, inputs: Sequence[Any]) -> tuple[Variable, ...]:
        if self._local_function_hooks or is_observed():
            return super().apply(inputs)
        variables: list[Variable] = []
        arrays, nodes, wanted, rank = [], [], [], 0
        for given in inputs:
            x = new_variable(given, False) if type(given) is np.ndarray else given
            if not isinstance(x, Variable) or type(x._data[0]) is not np.ndarray or x._layout:
                return super().apply(inputs)
            if x._requires_grad:
                wanted.append(len(variables))
            variables.append(x)  # a node refers to its Variable only weakly
            arrays.append(x._data[0])
            nodes.append(x._node)
            rank = x._node._rank if x._node._rank > rank else rank
        self._input_layouts = (None,) * len(arrays)
        builds_graph = setting("enable_backprop")
        self.needs_grad = tuple(wanted) if builds_graph else ()
        results = self.forward(tuple(arrays))
        self._output_count, self._output_layouts = len(results), (None,) * len(results)
        outputs = tuple([new_variable(y, bool(wanted)) for y in results])
        if builds_graph:
            self.rank, self.inputs = rank, tuple(nodes)
            self.outputs = tuple([weakref.ref(y._node) for y in outputs])
            for y in outputs:
                y._node._creator_node, y._node._rank = self, rank + 1
            for index in self._input_indexes_to_retain or ():
                node, array = nodes[index], arrays[index]
                node._data, node.dtype, node.shape = array, array.dtype, array.shape
            if self._output_indexes_to_retain is not None:
                for index in self._output_indexes_to_retain:
                    outputs[index]._node._data = results[index]
                self._retained_output_data = [results[i] for i in self._output_indexes_to_retain]
            self.lazy_grad_sum = setting("lazy_grad_sum")
        return outputs


class Private:
    """The fields that a recording watches, and the functions that it wraps."""

    SLOT, PERSISTENT = "_data", "_persistent"
    NODE_INPUTS = chainer.function_node, "_extract_apply_in_data"
    NEW_VARIABLE = Variable, "_init_impl"
    SET_ARRAY = Variable, "_set_array"
    GET_GRADIENT = Variable, "_get_grad"
    SET_GRADIENT = (Variable, "_set_grad_var_without_check"), (Variable, "_set_grad_without_check")
    CAST_CONSTANT = basic_math, "_preprocess_const"
    LABEL_CONSTANT = basic_math, "_convert_value_to_string"


def shares_among_ranks(optimizer: Any) -> bool:
    module = sys.modules.get("chainermn.optimizers")
    return module is not None and type(optimizer) is module._MultiNodeOptimizer


def persistent_names(link: chainer.Link) -> set[str]:
    return link._persistent


def members_of(link: chainer.Link) -> list[Any]:
    """The names of its Parameters, and the names or the list of its children."""
    own = vars(link)
    return [own[name] for name in ("_params", "_children") if name in own]


def slot_of(x: Variable) -> list[Any]:
    """The list that holds its array, which shallow copies share."""
    return x._data


def set_gradients(variables: Sequence[Variable], arrays: Iterable[Any]) -> None:
    """``x.grad = array`` for each, without the checks."""
    for x, array in zip(variables, arrays, strict=False):
        x._grad = array
        x._grad_var = x._loss_scale = None
        x._grad_valid = True


def has_plain_gradients(optimizer: Any) -> bool:
    """Whether its ``update`` is Chainer's own, with no loss scale and no ``zerograds``."""
    is_usual = type(optimizer).update is chainer.GradientMethod.update
    return is_usual and optimizer._loss_scale is None and vars(optimizer).get("_use_cleargrads", 1)


def hooks_of(owner: Any, timing: str) -> dict[str, Any]:
    """Those of an optimizer or an update rule."""
    hooks = owner._hookable
    return hooks._pre_update_hooks if timing == "pre" else hooks._post_update_hooks


def start_state(rule: chainer.UpdateRule, param: chainer.Parameter) -> None:
    rule._init_states(param)


def converted_batch(updater: Any, batch: Any) -> Any:
    return chainer.dataset.convert._call_converter(updater.converter, batch, updater.input_device)


def given_class_weights(categorical: chainer.distributions.Categorical) -> dict[str, Any]:
    """The arguments that it was built from. Its ``logit`` is derived, and loses digits."""
    return {"p": categorical._Categorical__p, "logit": categorical._Categorical__logit}


def share_kl_table(table: dict[Any, Any]) -> None:
    """Chainer looks its table up by name on every call, so both libraries then see every rule."""
    table.update(chainer.distribution._KLDIVERGENCE)
    chainer.distribution._KLDIVERGENCE = table
