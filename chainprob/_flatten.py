"""Nested parameters as one vector, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy

from chainprob import _nesting
from chainprob._nesting import Array


class _Slot(NamedTuple):
    """One leaf's stretch of the vector."""

    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: numpy.dtype


def _pack(arrays: Sequence[Array], slots: Sequence[_Slot], whole: _Slot) -> Array:
    """Joins `arrays` into a new vector, with zeros wherever no slot lies."""
    xp = chainer.backend.get_array_module(*arrays[:1])
    pieces = []
    position = 0
    for array, slot in zip(arrays, slots, strict=True):
        if slot.start > position:
            pieces.append(xp.zeros(slot.start - position, whole.dtype))
        pieces.append(array.astype(whole.dtype, copy=False).ravel())
        position = slot.stop
    pieces.append(xp.zeros(whole.stop - position, whole.dtype))
    return xp.concatenate(pieces).astype(whole.dtype, copy=False)


def _unpack(vector: Array, slots: Sequence[_Slot]) -> tuple[Array, ...]:
    # Copies, not views: optimisers overwrite the vector that they handed over.
    return tuple(vector[s.start : s.stop].astype(s.dtype).reshape(s.shape) for s in slots)


class Flatten(chainer.FunctionNode):
    """Joins all leaves in one node. Its backward is `Unflatten`, and the reverse."""

    def __init__(self, slots: Sequence[_Slot], whole: _Slot):
        self.slots = slots
        self.whole = whole

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        return (_pack(inputs, self.slots, self.whole),)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable]
    ) -> list[chainer.Variable | None]:
        wanted = [i for i in indexes if self.inputs[i].dtype.kind == "f"]
        grads = {}
        if wanted:
            slots = [self.slots[i]._replace(dtype=self.inputs[i].dtype) for i in wanted]
            grads = dict(zip(wanted, Unflatten(slots).apply(grad_outputs), strict=True))
        return [grads.get(i) for i in indexes]


class Unflatten(chainer.FunctionNode):
    """Cuts all leaves out in one node. Slicing would cost a whole vector per leaf in backward."""

    def __init__(self, slots: Sequence[_Slot]):
        self.slots = slots

    def forward(self, inputs: tuple[Array]) -> tuple[Array, ...]:
        return _unpack(inputs[0], self.slots)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable | None, ...]
    ) -> tuple[chainer.Variable | None]:
        (vector,) = self.inputs
        given = [i for i, grad in enumerate(grad_outputs) if grad is not None]
        if not given or vector.dtype.kind != "f":
            return (None,)
        whole = _Slot(0, vector.shape[0], vector.shape, vector.dtype)
        node = Flatten([self.slots[i] for i in given], whole)
        return node.apply([grad_outputs[i] for i in given])


class Layout:
    """Where each leaf of a nested value lies in its flat vector."""

    def __init__(self, leaves: Sequence[Any], structure: _nesting.Structure):
        self.structure = structure
        arrays = structure.arrays(leaves)
        self.device = _common_device(leaves, arrays, structure)
        # Python numbers and integers have no float type of their own: they take the vector's.
        own = [
            array.dtype.newbyteorder("=")
            if hasattr(leaf, "dtype") and array.dtype.kind == "f"
            else None
            for leaf, array in zip(leaves, arrays, strict=True)
        ]
        dtype = numpy.result_type(*({d for d in own if d is not None} or {numpy.float64}))
        self.slots = []
        size = 0
        for array, d in zip(arrays, own, strict=True):
            start, size = size, size + math.prod(array.shape)
            self.slots.append(_Slot(start, size, array.shape, dtype if d is None else d))
        self.whole = _Slot(0, size, (size,), dtype)

    def join(self, leaves: Sequence[Any]) -> Array | chainer.Variable:
        """Returns the vector of `leaves`: a Variable if any of them is one."""
        inputs = [
            leaf if isinstance(leaf, chainer.Variable) else self.device.send(array)
            for leaf, array in zip(leaves, self.structure.arrays(leaves), strict=True)
        ]
        with chainer.using_device(self.device):
            if any(isinstance(x, chainer.Variable) for x in inputs):
                return Flatten(self.slots, self.whole).apply(inputs)[0]
            return _pack(inputs, self.slots, self.whole)

    def cut(self, vector: Array | chainer.Variable) -> Sequence[Any]:
        """Returns the leaves in `vector`: Variables if it is one."""
        if not _nesting.is_array(vector):
            raise TypeError(
                f"unflatten: the vector must be an array or a Variable, not {type(vector).__name__}"
            )
        array = _nesting.as_array(vector, "unflatten: the vector")
        if array.shape != self.whole.shape:
            raise ValueError(
                f"unflatten: expected a vector of shape {self.whole.shape}, got shape {array.shape}"
                + self._where_it_ends(array.shape)
            )
        if isinstance(vector, chainer.Variable) and self.slots:
            return Unflatten(self.slots).apply((vector,))
        with chainer.using_device(chainer.backend.get_device_from_array(array)):
            return _unpack(array, self.slots)

    def unflatten(self, vector: Array | chainer.Variable) -> Any:
        """Returns the nested value whose flat form is `vector`."""
        return self.structure.rebuild(self.cut(vector))

    def _where_it_ends(self, shape: tuple[int, ...]) -> str:
        if len(shape) != 1 or not self.slots:
            return ""
        for slot, path in zip(self.slots, self.structure.paths, strict=True):
            if slot.stop > shape[0]:
                return f": it runs out at {path}, which takes [{slot.start}:{slot.stop}]"
        return f": {shape[0] - self.whole.stop} left over after {self.structure.paths[-1]}"


def _common_device(
    leaves: Sequence[Any], arrays: Sequence[Array], structure: _nesting.Structure
) -> Any:
    common, first = chainer.backend.CpuDevice(), None
    for leaf, array, path in zip(leaves, arrays, structure.paths, strict=True):
        if _nesting.is_array(leaf):
            device = chainer.backend.get_device_from_array(array)
            if first is None:
                common, first = device, path
            elif device != common:
                raise ValueError(
                    f"{structure.caller}: {first} is on {common.name} but {path} is on "
                    f"{device.name}; move them to one device"
                )
    return common


def flatten(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns the numbers in `value` as one new 1-D vector, and the function that undoes it.

    Args:
        value: Any nesting of tuples, named tuples, lists, dicts (read in sorted key order) and
            Links, over arrays, Variables and Python numbers.

    Returns:
        ``(vector, unflatten)``. The vector is a Variable if `value` holds a Variable or a Link,
        else an array. Its dtype is the widest float type in `value`, or float64 if there is none;
        Python numbers and integer arrays take that type. ``unflatten(v)`` gives the nesting back
        with each leaf's shape and float type: Variables if ``v`` is a Variable, else arrays. In
        place of a Link it gives a copy of the Link that holds the new values.
    """
    leaves, structure = _nesting.split(value, "value")
    layout = Layout(leaves, structure)
    return layout.join(leaves), layout.unflatten


def flatten_func(
    func: Callable[..., Any], example: Any
) -> tuple[Callable[..., Any], Callable[[Any], Any], Any]:
    """Turns a function between nested values into a function between vectors.

    Args:
        func: Takes a value shaped like `example`, then any other arguments.
        example: Anything that `flatten` takes.

    Returns:
        ``(flat_func, unflatten, flat_example)``. ``flat_func(v, *args, **kwargs)`` is the flattened
        result of ``func(unflatten(v), *args, **kwargs)``; a scalar result has shape ``(1,)``.
    """
    leaves, structure = _nesting.split(example, "example", "flatten_func")
    layout = Layout(leaves, structure)

    def flat_func(vector: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = func(layout.unflatten(vector), *args, **kwargs)
        outputs, output_structure = _nesting.split(result, "output", "flatten_func")
        return Layout(outputs, output_structure).join(outputs)

    return flat_func, layout.unflatten, layout.join(leaves)
