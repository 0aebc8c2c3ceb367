"""The base of every node: it notices, in debug mode, a write into an array it has kept."""

import weakref
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import new_variable
from chainprob.kernels._run import setting


def is_observed() -> bool:
    """Whether debug mode, a hook or a static graph needs Chainer's own ``apply``."""
    hooked = chainer._thread_local.__dict__.get("function_hooks")
    return bool(hooked or setting("debug") or setting("schedule_func"))


class Node(chainer.FunctionNode):
    """A FunctionNode that keeps its inputs for backward, and checks them."""

    input_names: Sequence[str] = ()
    awaited: tuple[int, ...] = ()
    """The NumPy inputs whose gradients will probably be asked for, so forward may prepare them."""
    _checksums: Sequence[tuple[str, Any, int]] = ()

    def apply(self, inputs: Sequence[Any]) -> tuple[Variable, ...]:
        """Chainer's ``apply``, less the checks that plain NumPy inputs make needless."""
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
        self.awaited = tuple(wanted) if builds_graph else ()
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

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        """Check the number and kind of the inputs."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"{self.label} takes {self.input_names}, not {len(inputs)} inputs")
        for index, array in enumerate(inputs):
            if not _arrays.is_plain(array):
                _arrays.check_array(array, f"{self.label}: {self.input_names[index]}")

    def name_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Check the inputs, and return them by name."""
        self.check_inputs(inputs)
        return dict(zip(self.input_names, inputs, strict=True))

    def keep_inputs(self, inputs: Sequence[Any]) -> None:
        self._input_indexes_to_retain = tuple(range(len(inputs)))
        if setting("debug") and chainer.config.enable_backprop:
            self._checksums = [
                (f"input {index} ({name})", array, _arrays.fingerprint(array))
                for index, (name, array) in enumerate(zip(self.input_names, inputs, strict=True))
            ]

    def kept_inputs(self) -> tuple[Variable, ...]:
        self._check_kept()
        return self.get_retained_inputs()

    def kept_arrays(self) -> list[Any]:
        """The same, for a gradient that is not itself to be differentiated."""
        self._check_kept()
        return [node._data for node in self.inputs]

    def _check_kept(self) -> None:
        for name, array, checksum in self._checksums:
            if _arrays.fingerprint(array) != checksum:
                raise RuntimeError(
                    f"{self.label}: {name} was overwritten in place between forward and backward, "
                    "which would corrupt the gradient; write into a copy instead"
                )


def reshape(x: Variable, shape: tuple[int, ...]) -> Variable:
    """``chainer.functions.reshape``, with no node where no graph is being built."""
    if chainer.config.enable_backprop:
        return chainer.functions.reshape(x, shape)
    return new_variable(x.array.reshape(shape), False)
