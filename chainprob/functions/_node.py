"""The base of every node: it notices, in debug mode, a write into an array it has kept."""

from collections.abc import Sequence
from typing import Any

import chainer
from chainer import Variable

from chainprob import _arrays
from chainprob._chainer_internals import QuickNode, new_variable, setting


class Node(QuickNode):
    """A FunctionNode that keeps its inputs for backward, and checks them."""

    input_names: Sequence[str] = ()
    _checksums: Sequence[tuple[str, Any, int]] = ()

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
        self.retain_inputs(tuple(range(len(inputs))))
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
        return [node.data for node in self.inputs]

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
