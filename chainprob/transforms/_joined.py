"""Different transforms for the slices of one axis."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob.constraints import Constraint
from chainprob.functions import as_dtype
from chainprob.kernels import INF, Shape
from chainprob.transforms import _supports
from chainprob.transforms._base import Carried, Transform
from chainprob.transforms._compose import (
    as_one,
    carried_or_mapped,
    check_keeps_events,
    read_for,
    with_log_det,
)
from chainprob.transforms._members import member_of
from chainprob.transforms._placement import Place
from chainprob.transforms._points import Between, Point
from chainprob.transforms._rearranging import event_axis


class _Slices(Constraint):
    """The inputs (side 0) or the outputs (side 1) of a transform that works slice by slice."""

    def __init__(self, transform: _Joined, side: int) -> None:
        self.transform, self.side = transform, side
        self.event_ndim = transform._ranks[side]

    def _parts(self) -> list[Constraint]:
        return [part.codomain if self.side else part.domain for part in self.transform.parts]

    def holds(self, x: Any) -> Any:
        indices, ndim = self.transform._slices(x.shape, self.side), self.transform._slice_rank
        pairs = zip(self._parts(), indices, strict=True)
        return _supports.all_of([_supports.with_rank(c, ndim).holds(x[i]) for c, i in pairs])

    def _member(self, event: Shape, place: Place) -> Variable | None:
        members = []
        for allowed, shape in zip(
            self._parts(), self.transform._slice_shapes(event, self.side), strict=True
        ):
            member = member_of(allowed, shape, place)
            if member is None:
                return None
            members.append(F.broadcast_to(member, np.broadcast_shapes(member.shape, shape)))
        return self.transform._join(members)

    def __repr__(self) -> str:
        return f"arrays whose slices along axis {self.transform.axis} hold {self._parts()}"


class _Joined(Transform):
    _drops_axis = False

    def __init__(self, transforms: Sequence[Any], axis: int) -> None:
        owner = type(self).__name__
        if not isinstance(transforms, list | tuple | chainer.ChainList):
            raise TypeError(f"{owner} takes a list of transforms, not {type(transforms).__name__}")
        if not len(transforms):
            raise ValueError(f"{owner} needs at least one transform")
        self.parts = tuple(as_one(item, owner) for item in transforms)
        self.axis = event_axis(axis, owner)
        for part in self.parts:
            if part._ranks[0] != part._ranks[1]:
                raise ValueError(
                    f"{owner}: {part!r} turns events of rank {part._ranks[0]} into rank "
                    f"{part._ranks[1]}, so its slice cannot be joined to the others"
                )

    @property
    def _slice_rank(self) -> int:
        return max(-self.axis - self._drops_axis, *(part._ranks[0] for part in self.parts))

    _ranks: Any = property(lambda self: (self._slice_rank + self._drops_axis,) * 2)
    bijective: Any = property(lambda self: all(part.bijective for part in self.parts))
    _may_saturate: Any = property(lambda self: any(part._may_saturate for part in self.parts))
    domain: Any = property(lambda self: self._constraint(0))
    codomain: Any = property(lambda self: self._constraint(1))

    def _constraint(self, side: int) -> Constraint:
        slices = _Slices(self, side)
        first, *rest = map(_supports.of_elements, slices._parts())
        alike = all(_supports.covers(first, c) and _supports.covers(c, first) for c in rest)
        if alike and _supports.is_fixed(first):
            return _supports.with_rank(first, self._ranks[side])
        return slices

    def _cuts(self, shape: Shape, side: int) -> list[Any]:
        """What selects each slice along the axis."""
        raise NotImplementedError

    def _slices(self, shape: Shape, side: int) -> list[tuple[Any, ...]]:
        self._split_shape(shape, self._ranks[side])
        return [(..., cut, *[slice(None)] * (-1 - self.axis)) for cut in self._cuts(shape, side)]

    def _slice_shapes(self, shape: Shape, side: int) -> list[Shape]:
        return [np.broadcast_to(False, shape)[index].shape for index in self._slices(shape, side)]

    def _widened(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The slices' shapes, with their batches broadcast together."""
        splits = [self._split_shape(shape, self._slice_rank) for shape in shapes]
        batches = {f"slice {i}": batch for i, (batch, _) in enumerate(splits)}
        batch = _arrays.broadcast_shape(type(self).__name__, batches)
        rest = [list(event) for _, event in splits]
        for event in rest if not self._drops_axis else ():
            del event[self.axis]
        if any(event != rest[0] for event in rest):
            raise ValueError(f"{type(self).__name__}: cannot join slices of shapes {list(shapes)}")
        return [batch + event for _, event in splits]

    def _join(self, slices: Sequence[Variable]) -> Variable:
        dtype = np.result_type(*(piece.dtype for piece in slices))
        pieces = [
            as_dtype(piece if piece.shape == shape else F.broadcast_to(piece, shape), dtype)
            for piece, shape in zip(slices, self._widened([s.shape for s in slices]), strict=True)
        ]
        return (F.stack if self._drops_axis else F.concat)(pieces, axis=self.axis)

    def _sides(self, side: int) -> list[Transform]:
        return [part.inv if side else part for part in self.parts]

    def _mapped_shape(self, shape: Shape, side: int) -> Shape:
        shapes = []
        for part, given in zip(self._sides(side), self._slice_shapes(shape, side), strict=True):
            shapes.append(tuple(part.forward_shape(given)))
            check_keeps_events(part, given, shapes[-1], self._slice_rank)
        shapes = self._widened(shapes)
        joined = list(shapes[0])
        if self._drops_axis:
            joined.insert(len(joined) + 1 + self.axis, len(shapes))
        else:
            joined[self.axis] = sum(shape[self.axis] for shape in shapes)
        return tuple(joined)

    def _pairs(self, value: ArrayLike, side: int) -> list[tuple[Transform, Variable]]:
        value = read_for(self, value, "xy"[side])
        self._mapped_shape(value.shape, side)
        slices = (value[index] for index in self._slices(value.shape, side))
        return list(zip(self._sides(side), slices, strict=True))

    def _with_log_det(self, value: ArrayLike, side: int) -> tuple[Variable, Variable]:
        outputs = []
        total: Any = None
        for part, x in self._pairs(value, side):
            y, log_det = part.forward_and_log_det(x)
            own = part._ranks[1]
            total = with_log_det(total, log_det, y.shape[: y.ndim - own], self._slice_rank - own)
            outputs.append(y)
        return self._join(outputs), total

    def _carry_slices(self, x: Any, scored: bool, side: int) -> Carried:
        if isinstance(x, Point) and not isinstance(x, Between):
            return None
        outputs, total = [], None
        for part, index in zip(self._sides(side), self._slices(x.shape, side), strict=True):
            piece = x.rearranged(operator.itemgetter(index)) if isinstance(x, Between) else x[index]
            if isinstance(piece, Between) and piece.spans(constraints.real):
                piece = piece.free
            if (result := carried_or_mapped(part, piece, scored)) is None:
                return None
            (y, log_det), own = result, part._ranks[1]
            if isinstance(y, Point) and not isinstance(y, Between):
                return None
            if log_det is not None:
                events = y.shape[: len(y.shape) - own]
                total = with_log_det(total, log_det, events, self._slice_rank - own)
            outputs.append(y)
        if not any(isinstance(y, Point) for y in outputs):
            return self._join(outputs), total
        points = [y if isinstance(y, Between) else Between(y, -INF, INF) for y in outputs]
        return points[0].joined(points[1:], self._join), total

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return self._carry_slices(x, scored, 0)

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        return self._carry_slices(y, scored, 1)

    def forward(self, x: ArrayLike) -> Variable:
        return self._join([part.forward(piece) for part, piece in self._pairs(x, 0)])

    def inverse(self, y: ArrayLike) -> Variable:
        return self._join([part.forward(piece) for part, piece in self._pairs(y, 1)])

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        return self._with_log_det(x, 0)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self._with_log_det(y, 1)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._mapped_shape(tuple(shape), 0)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._mapped_shape(tuple(shape), 1)

    def _check_length(self, shape: Shape, length: int) -> None:
        if shape[self.axis] != length:
            raise ValueError(
                f"{type(self).__name__} needs {length} entries along axis {self.axis}, "
                f"but the shape is {tuple(shape)}"
            )


class Cat(_Joined):
    """Cuts an axis into runs, maps each with its own transform, and concatenates the results.

    Args:
        transforms: One for each run. A list in place of one is composed.
        axis: A negative axis. It and those after it belong to the event.
        lengths: The length of each run of the input; by default 1. Outputs may differ.

    >>> T = chainprob.transforms
    >>> T.Cat([T.Exp(), T.StickBreaking()], lengths=[2, 1])([0, 0, 0]).array
    array([1. , 1. , 0.5, 0.5], dtype=float32)
    """

    def __init__(
        self, transforms: Sequence[Any], axis: int = -1, lengths: Sequence[int] | None = None
    ) -> None:
        super().__init__(transforms, axis)
        count = len(self.parts)
        self.lengths = (
            (1,) * count if lengths is None else _arrays.as_shape(lengths, "Cat: lengths")
        )
        if len(self.lengths) != count:
            raise ValueError(f"Cat has {count} transforms, but lengths is {self.lengths}")

    def _cuts(self, shape: Shape, side: int) -> list[Any]:
        lengths = list(self.lengths)
        for i, part in enumerate(self.parts if side else ()):
            probe = list(shape[len(shape) - self._slice_rank :])
            probe[self.axis] = lengths[i]
            if part._ranks[0] >= -self.axis:  # only then can it change the length
                lengths[i] = part.forward_shape(tuple(probe))[self.axis]
        self._check_length(shape, sum(lengths))
        return [slice(*run) for run in itertools.pairwise([0, *itertools.accumulate(lengths)])]

    def __repr__(self) -> str:
        return f"Cat({list(self.parts)}, axis={self.axis}, lengths={list(self.lengths)})"


class Stack(_Joined):
    """Maps each entry of an axis with its own transform, which does not see that axis.

    Args:
        transforms: One for each entry. A list in place of one is composed.
        axis: A negative axis. It and those after it belong to the event.

    >>> T = chainprob.transforms
    >>> T.Stack([T.Exp(), T.Sigmoid()])([0, 0]).array
    array([1. , 0.5], dtype=float32)
    """

    _drops_axis = True

    def __init__(self, transforms: Sequence[Any], axis: int = -1) -> None:
        super().__init__(transforms, axis)

    def _cuts(self, shape: Shape, side: int) -> list[Any]:
        self._check_length(shape, len(self.parts))
        return list(range(len(self.parts)))

    def __repr__(self) -> str:
        return f"Stack({list(self.parts)}, axis={self.axis})"
