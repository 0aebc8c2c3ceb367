"""The base of every node: it notices, in debug mode, a write into an array it has kept."""

from collections.abc import Sequence
from typing import Any

import chainer
from chainer import Variable

from chainprob import _arrays


class Node(chainer.FunctionNode):
    """A FunctionNode that keeps its inputs for backward, and checks them."""

    input_names: Sequence[str] = ()
    _checksums: Sequence[tuple[str, Any, int]] = ()

    def name_inputs(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Check the number and kind of the inputs, and return them by name."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"{self.label} takes {self.input_names}, not {len(inputs)} inputs")
        named = dict(zip(self.input_names, inputs, strict=True))
        for name, array in named.items():
            _arrays.check_array(array, f"{self.label}: {name}")
        return named

    def keep_inputs(self, inputs: Sequence[Any]) -> None:
        self.retain_inputs(tuple(range(len(inputs))))
        for index, (name, array) in enumerate(zip(self.input_names, inputs, strict=True)):
            self.watch(f"input {index} ({name})", array)

    def watch(self, name: str, array: Any) -> None:
        """In debug mode, remember the contents of an array that backward will read."""
        if chainer.is_debug() and chainer.config.enable_backprop:
            self._checksums = [*self._checksums, (name, array, _arrays.fingerprint(array))]

    def kept_inputs(self) -> tuple[Variable, ...]:
        for name, array, checksum in self._checksums:
            if _arrays.fingerprint(array) != checksum:
                raise RuntimeError(
                    f"{self.label}: {name} was overwritten in place between forward and backward, "
                    "which would corrupt the gradient; write into a copy instead"
                )
        return self.get_retained_inputs()
