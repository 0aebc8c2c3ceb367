"""The nested arguments of a function under test."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
import numpy
from numpy import ndarray

from chainprob import _nesting
from chainprob.testing._target import Call, Port, Target


class Arguments:
    """A nested value, split into the float leaves to differentiate and constants.

    Args:
        caller: The public function that errors are reported under.
        value: The nested value.
        name: What its paths start with.
        widen: Whether to work in float64, rather than in each leaf's own dtype.
    """

    def __init__(self, caller: str, value: Any, name: str, widen: bool = True):
        self.leaves, self.structure = _nesting.split(value, name, caller)
        self.caller, self.widen = caller, widen
        arrays = self.structure.arrays(self.leaves)
        placed = [a for a, x in zip(arrays, self.leaves, strict=True) if _nesting.is_array(x)]
        self.device = chainer.backend.get_device_from_array(*placed)
        floats = {a.dtype.newbyteorder("=") for a in placed if a.dtype.kind == "f"}
        self.dtypes = floats or {numpy.dtype(numpy.float64)}
        self.ports: dict[int, Port] = {}
        for i, (leaf, array) in enumerate(zip(self.leaves, arrays, strict=True)):
            if _nesting.is_array(leaf):
                if array.dtype.kind != "f":
                    continue
                device = chainer.backend.get_device_from_array(array)
                dtype = array.dtype.newbyteorder("=")
            elif isinstance(leaf, bool | numpy.bool_):
                continue
            else:
                device, dtype = self.device, numpy.result_type(*self.dtypes)
            host = _nesting.to_host(array).astype(numpy.float64 if widen else dtype, order="C")
            self.ports[i] = Port(self.structure.paths[i], host, device)
        if not any(port.value.size for port in self.ports.values()):
            raise ValueError(
                f"{caller}: {name} holds nothing to differentiate; give at least one float array, "
                "Variable or Python number (integer and boolean arrays are held constant)"
            )

    def target(self, f: Callable[[Any], Any], variables: bool = True) -> Target:
        """Returns `f` at this point. Unless `variables`, only Variables reach it as Variables."""
        random_state = numpy.random.get_state(legacy=False)
        dtype = numpy.dtype(numpy.float64) if self.widen else chainer.config.dtype

        @contextlib.contextmanager
        def run(point: Sequence[ndarray]) -> Iterator[Call]:
            with contextlib.ExitStack() as stack:
                stack.enter_context(chainer.using_device(self.device))
                stack.enter_context(chainer.force_backprop_mode())
                stack.enter_context(chainer.using_config("dtype", dtype))
                # Every call then sees the same draws, and so does the caller afterwards.
                stack.callback(numpy.random.set_state, random_state)
                value, holders = stack.enter_context(
                    _nesting.substitute(self.structure, self._fresh(point, variables), self.widen)
                )
                leaves, structure = _nesting.split(f(value), "output", self.caller)
                outputs = [
                    y if isinstance(y, chainer.Variable) else chainer.as_variable(array)
                    for y, array in zip(leaves, structure.arrays(leaves), strict=True)
                ]
                yield Call([holders[i] for i in self.ports], outputs, structure.paths)

        return Target(self.caller, run, list(self.ports.values()))

    def _fresh(self, point: Sequence[ndarray], variables: bool) -> list[Any]:
        """Returns new copies of all leaves, so that a function which writes into one harms none."""
        values = dict(zip(self.ports, point, strict=True))
        leaves = []
        for i, leaf in enumerate(self.leaves):
            wrap = isinstance(leaf, chainer.Variable)
            if i in values:
                new = self.ports[i].device.send(values[i].copy())
                wrap = wrap or variables
            else:
                new = chainer.as_array(leaf).copy() if _nesting.is_array(leaf) else leaf
            leaves.append(chainer.Variable(new, requires_grad=i in values) if wrap else new)
        return leaves
