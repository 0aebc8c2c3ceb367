"""The coordinate-wise monotone maps of flow layers, as a few fused kernels.

Each takes ``x`` of shape (rows, coordinates) and ``raw`` of shape (rows, coordinates, size), is the
identity at ``raw = 0``, and returns the image with the log-determinant of each row.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob.functions import algebra, node_for
from chainprob.kernels import Expr, formula, ops
from chainprob.links._network import check_size

_LOG_LIMIT = 5.0


def _apply(function: Callable[..., Any], summed: Sequence[bool], *inputs: Any) -> Any:
    return tuple(algebra.several(function, summed, inputs[0].dtype, *inputs))


@formula
def _limited(raw: Expr) -> Expr:
    """A logarithm held smoothly within the limit, so that one bad step cannot overflow."""
    return raw / ops.sqrt(1 + (raw / _LOG_LIMIT) ** 2)


@_limited.partials
def _(raw: Expr) -> Expr:
    shrink = 1 / ops.sqrt(1 + (raw / _LOG_LIMIT) ** 2)
    return shrink * shrink * shrink


def _affine_forward(x: Expr, shift: Expr, raw_scale: Expr) -> tuple[Expr, Expr]:
    log_scale = _limited(raw_scale)
    return shift + x * ops.exp(log_scale), log_scale


def _affine_inverse(y: Expr, shift: Expr, raw_scale: Expr) -> tuple[Expr, Expr]:
    log_scale = _limited(raw_scale)
    return (y - shift) * ops.exp(-log_scale), -log_scale


class AffineMap:
    """``raw`` holds the shift, then the logarithm of the scale."""

    size = 2

    def __call__(self, x: Variable, raw: Variable, inverse: bool) -> tuple[Variable, Variable]:
        function = _affine_inverse if inverse else _affine_forward
        return _apply(function, (False, True), x, *F.separate(raw, axis=2))


@formula
def _spline_positive(raw: Expr) -> Expr:
    return ops.exp(_limited(raw))


def _spline_bin(width: Expr, height: Expr, offset: Expr) -> tuple[Expr, ...]:
    """Summed, for each axis: the size of the bins before the chosen one, its own, and of all."""
    return tuple(
        part
        for size in (width, height)
        for part in (ops.where(offset < 0, size, 0), ops.where(offset == 0, size, 0), size)
    )


def _spline_slopes(slope: Expr, offset: Expr) -> tuple[Expr, Expr]:
    """Summed: how far the slopes at the chosen bin's two knots exceed 1, as the end knots' is."""
    return ops.where(offset == -1, slope - 1, 0), ops.where(offset == 0, slope - 1, 0)


@formula
def _fraction(x: Expr, bound: Expr, before: Expr, size: Expr, total: Expr) -> Expr:
    """How far through its bin ``x`` lies. Only rounding can put it outside."""
    return _within_bin(((x + bound) / (2 * bound) * total - before) / size)


@formula
def _within_bin(fraction: Expr) -> Expr:
    return ops.clip(fraction, 0, 1)


_within_bin.partials(lambda fraction: 1)


@formula
def _place(fraction: Expr, bound: Expr, before: Expr, size: Expr, total: Expr) -> Expr:
    return bound * (2 * (before + fraction * size) / total - 1)


@formula
def _rise(t: Expr, mean: Expr, left: Expr, right: Expr) -> Expr:
    """The fraction of a bin's height reached at fraction ``t`` of its width."""
    risen = t * (mean * t + left * (1 - t))
    return risen / (risen + (1 - t) * (mean * (1 - t) + right * t))


@formula
def _run_for(rise: Expr, mean: Expr, left: Expr, right: Expr) -> Expr:
    """The inverse of ``_rise``: a quadratic's root, in the form that does not cancel."""
    lean = left * (1 - rise) - right * rise
    spread = 4 * mean * mean * rise * (1 - rise)
    root = ops.sqrt(lean * lean + spread)
    rest = ops.where(lean > 0, lean + root, spread / (root - lean))
    return 2 * mean * rise / (2 * mean * rise + rest)


@formula
def _log_slope(t: Expr, mean: Expr, left: Expr, right: Expr) -> Expr:
    both = t * (1 - t)
    scale = mean / (mean * (1 - 2 * both) + (left + right) * both)
    return ops.log(scale * scale * (right * t * t + 2 * mean * both + left * (1 - t) * (1 - t)))


def _spline(x: Expr, bound: Expr, bins: Sequence[Expr], by_root: bool) -> tuple[Expr, Expr]:
    across, up = bins[:3], bins[3:6]
    shape = (up[1] / up[2]) / (across[1] / across[2]), bins[6] + 1, bins[7] + 1
    if by_root:
        t = _run_for(_fraction(x, bound, *up), *shape)
        image, log_slope = _place(t, bound, *across), -_log_slope(t, *shape)
    else:
        t = _fraction(x, bound, *across)
        image, log_slope = _place(_rise(t, *shape), bound, *up), _log_slope(t, *shape)
    outside = abs(x) >= bound
    return ops.where(outside, x, image), ops.where(outside, 0, log_slope)


def _spline_forward(x: Expr, bound: Expr, *bins: Expr) -> tuple[Expr, Expr]:
    return _spline(x, bound, bins, by_root=True)


def _spline_inverse(y: Expr, bound: Expr, *bins: Expr) -> tuple[Expr, Expr]:
    return _spline(y, bound, bins, by_root=False)


class SplineMap:
    """``raw`` holds the logarithms of the bins' widths, their heights, and the inner knots' slopes.

    The rational function is the inverse map, which is the one that a density needs.
    """

    def __init__(self, owner: str, num_bins: int, bound: float) -> None:
        self.num_bins = check_size(owner, "num_bins", num_bins, 2)
        if not (isinstance(bound, numbers.Real) and 0 < bound < np.inf):
            raise ValueError(f"{owner}: bound must be a positive finite number, not {bound!r}")
        self.bound: float = float(bound)
        self.size: int = 3 * self.num_bins - 1

    def __call__(self, x: Variable, raw: Variable, inverse: bool) -> tuple[Variable, Variable]:
        positive = node_for(_spline_positive).over([raw])
        widths, heights, slopes = F.split_axis(positive, [self.num_bins, 2 * self.num_bins], 2)
        with cuda.get_device_from_array(x.array):
            offset = self._offsets(x.array, (widths if inverse else heights).array)
            bound = x.xp.full((), self.bound, np.promote_types(x.dtype, np.float32))
        bins = _apply(_spline_bin, (True,) * 6, widths, heights, offset)
        knots = _apply(_spline_slopes, (True, True), slopes, offset[..., :-1])
        function = _spline_inverse if inverse else _spline_forward
        return _apply(function, (False, True), x, bound, *bins, *knots)

    def _offsets(self, x: Any, sizes: Any) -> Any:
        """Each bin's index, less that of the bin that holds ``x``."""
        xp, dtype = cuda.get_array_module(x), np.promote_types(x.dtype, np.float32)
        ends = xp.cumsum(sizes.astype(dtype), axis=2)
        with np.errstate(all="ignore"):
            reach = (x.astype(dtype)[..., None] + self.bound) / (2 * self.bound) * ends[..., -1:]
        chosen = (ends[..., :-1] <= reach).sum(axis=2, keepdims=True)
        return (xp.arange(self.num_bins) - chosen).astype(x.dtype)
