"""Maps onto the simplex and onto increasing vectors."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, module_of, surely
from chainprob.functions import (
    as_dtype,
    linear,
    log_softmax,
    node_for,
    safe_exp,
    safe_log,
    sum_last,
    take,
)
from chainprob.kernels import FLOAT64, INF, Expr, Shape, buffers, formula, ops
from chainprob.transforms._base import Carried, Saturating, Transform, negative
from chainprob.transforms._compose import zero_log_det
from chainprob.transforms._intervals import positive_exp
from chainprob.transforms._placement import Place
from chainprob.transforms._points import Point, Shares, precise_exp
from chainprob.transforms._supports import is_thin, real_vector


def _running(a: Any, start: int) -> Any:
    sums = chainer.backend.get_array_module(a).zeros(a.shape, a.dtype)
    sums[..., start:] = a[..., : a.shape[-1] - start].cumsum(axis=-1)
    return sums


def running_sum(x: Variable, *, inclusive: bool = False, backwards: bool = False) -> Variable:
    """For each entry, the sum of those before it along the last axis, or of those after it."""

    def before(a: Any) -> Any:
        return _running(a, int(not inclusive))

    def after(a: Any) -> Any:
        return before(a[..., ::-1])[..., ::-1].copy()

    return linear("RunningSum", *((after, before) if backwards else (before, after)), x)


def _differences(a: Any, backwards: bool) -> Any:
    xp, first = module_of(a), -1 if backwards else 0
    steps = (buffers.empty if xp is np else xp.empty)(a.shape, a.dtype)
    if a.size:  # one flat pass is much quicker on short rows, whose ends are then mended
        flat, out = a.reshape(-1), steps.reshape(-1)
        own, other = (slice(None, -1), slice(1, None))[:: 1 if backwards else -1]
        xp.subtract(flat[own], flat[other], out=out[own])
        steps[..., first] = a[..., first]
    return steps


def differences(x: Variable) -> Variable:
    """The inverse of the inclusive :func:`running_sum`."""
    return linear(
        "Differences", lambda a: _differences(a, False), lambda a: _differences(a, True), x
    )


def padded(x: Variable, *, at_start: bool = False, count: int = 1) -> Variable:
    """``x`` with zeros added to its last axis."""
    kept = slice(count, None) if at_start else slice(None, -count)

    def pad(a: Any) -> Any:
        wide = chainer.backend.get_array_module(a).zeros(
            (*a.shape[:-1], a.shape[-1] + count), a.dtype
        )
        wide[..., kept] = a
        return wide

    return linear("Pad", pad, lambda a: a[..., kept], x)


def counting(like: Variable, start: int, stop: int, step: int = 1) -> Variable:
    """A constant range in float64, on the device of ``like``."""
    return Place(FLOAT64, Place.of(like).device).put(np.arange(start, stop, step))


class _OfVectors(Transform):
    domain = real_vector
    _added_entries = 0

    def forward_shape(self, shape: Shape) -> Shape:
        batch, (size,) = self._split_shape(shape, 1)
        return self._at_least_one((*batch, size + self._added_entries))

    def inverse_shape(self, shape: Shape) -> Shape:
        batch, (size,) = self._split_shape(shape, 1)
        self._at_least_one(shape)
        return (*batch, size - self._added_entries)

    def _at_least_one(self, shape: Shape) -> Shape:
        if not shape[-1] and is_thin(self.codomain):
            missing = "classes" if self.codomain is constraints.simplex else "entries"
            raise ValueError(f"{type(self).__name__}: shape {tuple(shape)} has no {missing}")
        return shape


class Softmax(_OfVectors):
    """``y = exp(x) / sum(exp(x))`` along the last axis.

    It is not a bijection, since a constant can be added to ``x``: the inverse is ``log(y)``. The
    log-determinant is that of the map from the ``x[i] - x[-1]`` to all but the last ``y[i]``.
    """

    codomain = constraints.simplex
    bijective = False

    def forward(self, x: ArrayLike) -> Variable:
        return node_for(positive_exp).over([log_softmax(self._read(x))])

    def inverse(self, y: ArrayLike) -> Variable:
        return safe_log(self._read(y, "y"))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return sum_last(log_softmax(self._read(x)), 1)


@formula
def _log_stick_left(x: Expr, later: Expr) -> Expr:
    return -ops.softplus(x - ops.log(later))


@formula
def _log_stick_piece(x: Expr, later: Expr, log_left: Expr) -> Expr:
    return log_left + ops.where(later == 0, 0, -ops.softplus(ops.log(later) - x))


@formula
def _stick_breaking_inverse(y: Expr, rest: Expr, later: Expr) -> Expr:
    return ops.where(later == 0, 0, ops.where(y == 0, -INF, ops.log_ratio(y * later, rest)))


@formula
def _log_total(a: Expr, b: Expr, present: Expr) -> Expr:
    total = ops.where(a < b, b + ops.softplus(a - b), a + ops.softplus(b - a))
    return ops.where((present == 0) | (b == -INF), a, total)


@formula
def _stick_breaking_from_logs(log_y: Expr, log_rest: Expr, later: Expr) -> Expr:
    return ops.where(log_y == -INF, -INF, log_y - log_rest + ops.log(later))


def _from_log_shares(log_y: Variable, dtype: np.dtype) -> Variable:
    """The inverse of breaking a stick, from the logarithms of shares that may underflow."""
    size, log_y = log_y.shape[-1], as_dtype(log_y, FLOAT64)
    later = counting(log_y, size - 1, 0, -1)
    log_rest = take(log_y, slice(1, None), -1)
    if surely(log_y.array > -200):
        log_rest = safe_log(running_sum(safe_exp(log_rest), inclusive=True, backwards=True))
    else:
        for reach in (2**i for i in range((size - 2).bit_length())):  # each step doubles the sums
            beyond = padded(take(log_rest, slice(reach, None), -1), count=reach)
            present = Place.of(log_y).put(np.arange(size - 1) < size - 1 - reach)
            log_rest = node_for(_log_total).over([log_rest, beyond, present])
    operands = take(log_y, slice(None, -1), -1), log_rest, later
    return as_dtype(node_for(_stick_breaking_from_logs).over(operands), dtype)


class StickBreaking(_OfVectors):
    """Maps ``K - 1`` numbers onto the simplex of ``K``, and zeros to its centre.

    Entry ``i`` takes the share ``sigmoid(x[i] - log(K - 1 - i))`` of what the earlier ones left.

    >>> chainprob.transforms.StickBreaking()([0, 0, 0]).array
    array([0.25, 0.25, 0.25, 0.25], dtype=float32)
    """

    codomain = constraints.simplex
    _added_entries = 1

    def _log_shares(self, x: Variable) -> Variable:
        wide, later = padded(x), counting(x, x.shape[-1], -1, -1)
        log_left = running_sum(node_for(_log_stick_left).over([wide, later], dtype=FLOAT64))
        return node_for(_log_stick_piece).over([wide, later, log_left], dtype=FLOAT64)

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return node_for(precise_exp).over([self._log_shares(x)], dtype=x.dtype)

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        x = self._read(x)
        log_y = self._log_shares(x)
        y = node_for(precise_exp).over([log_y], dtype=x.dtype)
        return y, as_dtype(sum_last(log_y, 1), x.dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        y = self._read(y, "y")
        # Summing from the far end keeps the digits of a short remainder.
        rest = running_sum(as_dtype(y, FLOAT64), backwards=True)
        later = counting(y, y.shape[-1] - 1, -1, -1)
        x = node_for(_stick_breaking_inverse).over([y, rest, later])
        return take(x, slice(None, -1), -1)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        y = self._read(y, "y")
        return self.inverse(y), negative(sum_last(safe_log(y), 1))

    def _point(self, x: Variable) -> Shares:
        return Shares(self._log_shares(x), x.dtype)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return None if isinstance(x, Point) else (self._point(x), None)

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        return (_from_log_shares(y.free, y.dtype), None) if isinstance(y, Shares) else None


class LogStickBreaking(StickBreaking):
    """The logarithm of :class:`StickBreaking`. Its volumes are those of ``y[:-1] - y[-1]``."""

    codomain = constraints.log_simplex
    _carry, _carry_back = Transform._carry, Transform._carry_back

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return as_dtype(self._log_shares(x), x.dtype)

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        y = self.forward(x)
        return y, zero_log_det(y, 1)

    def inverse(self, y: ArrayLike) -> Variable:
        y = self._read(y, "y")
        return _from_log_shares(y, y.dtype)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        x = self.inverse(y)
        return x, zero_log_det(x, 1)


@formula
def _ordered_gap(x: Expr, position: Expr) -> Expr:
    return ops.where(position == 0, x, positive_exp(x))


@formula
def _visible_gap(gap: Expr, y: Expr, position: Expr, eps: Expr) -> Expr:
    return ops.where(position == 0, gap, ops.maximum(gap, 2 * eps * abs(y)))


_visible_gap.partials(lambda gap, y, position, eps: (1, 0, 0, 0))


@formula
def _ordered_inverse(y: Expr, previous: Expr, position: Expr) -> Expr:
    return ops.where(position == 0, y, ops.log(y - previous))


@formula
def _ordered_log_det(x: Expr, position: Expr) -> Expr:
    return ops.where(position == 0, 0, x)


class Ordered(_OfVectors, Saturating):
    """Maps onto increasing vectors: ``y[0] = x[0]`` and ``y[i] = y[i - 1] + exp(x[i])``.

    A gap that rounding would close is kept open.

    >>> chainprob.transforms.Ordered()([-1, 0, 0]).array
    array([-1.,  0.,  1.], dtype=float32)
    """

    codomain = constraints.increasing
    _first = 0  # the entry at position 0 is no gap

    def _positions(self, like: Variable) -> Variable:
        return counting(like, self._first, self._first + like.shape[-1])

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        position = self._positions(x)
        gaps = as_dtype(node_for(_ordered_gap).over([x, position]), FLOAT64)
        with chainer.no_backprop_mode():
            rough = running_sum(gaps, inclusive=True).array
        eps = Place.of(gaps).put(float(np.finfo(x.dtype).eps))
        gaps = node_for(_visible_gap).over([gaps, rough, position, eps])
        return as_dtype(running_sum(gaps, inclusive=True), x.dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        y = self._read(y, "y")
        previous = take(padded(y, at_start=True), slice(None, -1), -1)
        return node_for(_ordered_inverse).over([y, previous, self._positions(y)])

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return node_for(_ordered_log_det).over([x, self._positions(x)], summed_axes=1)


class PositiveOrdered(Ordered):
    """The running sum of ``exp(x)``."""

    codomain = constraints.positive_increasing
    _first = 1
