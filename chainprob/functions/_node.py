"""The base of every node: it notices, in debug mode, a write into an array it has kept."""

import weakref
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import new_variable


def _wrap(array: Any) -> Any:
    return new_variable(array, False) if type(array) is np.ndarray else None


def is_observed(node: chainer.FunctionNode) -> bool:
    """Whether debug mode, a hook or a static graph needs Chainer's own ``apply``."""
    config = chainer.config
    hooked = node._n_local_function_hooks or chainer.get_function_hooks()
    return bool(hooked or config.debug or config.schedule_func)


class Node(chainer.FunctionNode):
    """A FunctionNode that keeps its inputs for backward, and checks them."""

    input_names: Sequence[str] = ()
    _checksums: Sequence[tuple[str, Any, int]] = ()

    def apply(self, inputs: Sequence[Any]) -> tuple[Variable, ...]:
        """Chainer's ``apply``, less the checks that plain NumPy inputs make needless."""
        variables = [x if isinstance(x, Variable) else _wrap(x) for x in inputs]
        plain = all(x is not None and type(x.raw_array) is np.ndarray for x in variables)
        if not plain or is_observed(self) or any(x.layout for x in variables):
            return super().apply(inputs)
        self._input_layouts = (None,) * len(variables)
        arrays = self.forward(tuple([x.raw_array for x in variables]))
        self._output_count, self._output_layouts = len(arrays), (None,) * len(arrays)
        requires_grad = any(x.requires_grad for x in variables)
        outputs = tuple([new_variable(y, requires_grad) for y in arrays])
        if chainer.config.enable_backprop:
            self.rank = max(x.rank for x in variables)
            self.inputs = tuple([x.node for x in variables])
            self.outputs = tuple([weakref.ref(y.node) for y in outputs])
            for y in outputs:
                y.creator_node = self
            for index in self._input_indexes_to_retain or ():
                variables[index].retain_data()
            if self._output_indexes_to_retain is not None:
                for index in self._output_indexes_to_retain:
                    outputs[index].retain_data()
                self._retained_output_data = [arrays[i] for i in self._output_indexes_to_retain]
            self.lazy_grad_sum = chainer.config.lazy_grad_sum
        return outputs

    def name_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Check the number and kind of the inputs, and return them by name."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"{self.label} takes {self.input_names}, not {len(inputs)} inputs")
        named = dict(zip(self.input_names, inputs, strict=True))
        for name, array in named.items():
            if not _arrays.is_plain(array):
                _arrays.check_array(array, f"{self.label}: {name}")
        return named

    def keep_inputs(self, inputs: Sequence[Any]) -> None:
        self.retain_inputs(tuple(range(len(inputs))))
        if chainer.is_debug() and chainer.config.enable_backprop:
            self._checksums = [
                (f"input {index} ({name})", array, _arrays.fingerprint(array))
                for index, (name, array) in enumerate(zip(self.input_names, inputs, strict=True))
            ]

    def kept_inputs(self) -> tuple[Variable, ...]:
        for name, array, checksum in self._checksums:
            if _arrays.fingerprint(array) != checksum:
                raise RuntimeError(
                    f"{self.label}: {name} was overwritten in place between forward and backward, "
                    "which would corrupt the gradient; write into a copy instead"
                )
        return self.get_retained_inputs()


def reshape(x: Variable, shape: tuple[int, ...]) -> Variable:
    """``chainer.functions.reshape``, with no node where no graph is being built."""
    if chainer.config.enable_backprop:
        return chainer.functions.reshape(x, shape)
    return new_variable(x.array.reshape(shape), False)
