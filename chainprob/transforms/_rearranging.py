"""Transforms that only move entries about."""

from __future__ import annotations

import math
import numbers
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob.constraints import Constraint
from chainprob.functions import linear
from chainprob.kernels import Shape
from chainprob.transforms import _supports
from chainprob.transforms._base import Carried, Transform
from chainprob.transforms._compose import zero_log_det
from chainprob.transforms._placement import Place
from chainprob.transforms._points import Between, Point, Shares


def event_axis(axis: Any, owner: str) -> int:
    if not isinstance(axis, numbers.Integral):
        raise TypeError(f"{owner}: axis must be an int, not {axis!r}")
    if int(axis) >= 0:
        raise ValueError(
            f"{owner}: axis must be negative, since sample axes may come first, but is {axis}"
        )
    return int(axis)


class _Rearranging(Transform):
    _is_affine = _only_rearranges = True

    domain: Any = property(lambda self: _supports.with_rank(constraints.real, self._ranks[0]))
    codomain: Any = property(lambda self: _supports.with_rank(constraints.real, self._ranks[1]))

    def inverse(self, y: ArrayLike) -> Variable:
        return self.inv.forward(y)

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return zero_log_det(self._read(x), self._ranks[0])

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self.inv.forward_and_log_det(y)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.inv.forward_shape(shape)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return (x.rearranged(self.forward), None) if isinstance(x, Between) else None

    def _image(self, support: Constraint, place: Place) -> Constraint | None:
        return support if _supports.is_fixed(support) else None


class Permute(_Rearranging):
    """Reorders an axis: ``y[..., i] = x[..., permutation[i]]``.

    Args:
        permutation: Each of ``0, ..., n - 1`` once.
        axis: A negative axis. It and those after it make up the event.

    >>> chainprob.transforms.Permute([2, 0, 1])([10, 20, 30]).array
    array([30., 10., 20.], dtype=float32)
    """

    def __init__(self, permutation: ArrayLike, axis: int = -1) -> None:
        order = chainer.backends.cuda.to_cpu(
            _arrays.read(permutation, "Permute: permutation").array
        )
        if order.ndim != 1 or not np.array_equal(np.sort(order), np.arange(order.size)):
            raise ValueError(
                f"Permute: permutation must be a vector with each of 0 to {order.size - 1} once, "
                f"but is {order} with shape {order.shape}"
            )
        self.permutation: tuple[int, ...] = tuple(order.astype(int).tolist())
        self.axis = event_axis(axis, "Permute")

    _ranks: Any = property(lambda self: (-self.axis, -self.axis))
    inv: Any = property(lambda self: Permute(np.argsort(self.permutation), self.axis))

    def forward(self, x: ArrayLike) -> Variable:
        x, order = self._read(x), np.array(self.permutation, np.intp)
        there, back = (
            (..., _arrays.indices_beside(indices, x.array), *[slice(None)] * (-1 - self.axis))
            for indices in (order, np.argsort(order))
        )
        return linear("Permute", lambda a: a[there], lambda a: a[back], x)

    def forward_shape(self, shape: Shape) -> Shape:
        if self._split_shape(shape, -self.axis)[1][0] != len(self.permutation):
            raise ValueError(
                f"Permute reorders {len(self.permutation)} entries along axis {self.axis}, "
                f"but the shape is {tuple(shape)}"
            )
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        if isinstance(x, Shares):
            return Shares(self.forward(x.free), x.dtype), None
        return super()._carry(x, scored)

    def _image(self, support: Constraint, place: Place) -> Constraint | None:
        if isinstance(support, type(constraints.simplex)):
            return support
        return super()._image(support, place)

    def __repr__(self) -> str:
        return f"Permute({list(self.permutation)}{f', axis={self.axis}' * (self.axis != -1)})"


class Reshape(_Rearranging):
    """Gives events of ``in_shape`` the shape ``out_shape``.

    >>> chainprob.transforms.Reshape(6, (2, 3)).forward_shape((5, 6))
    (5, 2, 3)
    """

    def __init__(self, in_shape: int | Shape, out_shape: int | Shape) -> None:
        self.in_shape = _arrays.as_shape(in_shape, "Reshape: in_shape")
        self.out_shape = _arrays.as_shape(out_shape, "Reshape: out_shape")
        if math.prod(self.in_shape) != math.prod(self.out_shape):
            raise ValueError(f"Reshape: shapes {self.in_shape} and {self.out_shape} differ in size")

    _ranks: Any = property(lambda self: (len(self.in_shape), len(self.out_shape)))
    inv: Any = property(lambda self: Reshape(self.out_shape, self.in_shape))

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return F.reshape(x, self.forward_shape(x.shape))

    def forward_shape(self, shape: Shape) -> Shape:
        batch, event = self._split_shape(shape, len(self.in_shape))
        if event != self.in_shape:
            raise ValueError(
                f"Reshape maps events of shape {self.in_shape}, but the shape is {tuple(shape)}"
            )
        return batch + self.out_shape

    def __repr__(self) -> str:
        return f"Reshape({self.in_shape}, {self.out_shape})"
