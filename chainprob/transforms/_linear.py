"""Affine maps that mix the entries of a vector."""

from __future__ import annotations

import math
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, Literal, quietly_on
from chainprob._distribution import summarise
from chainprob.functions import (
    algebra,
    as_dtype,
    as_stack,
    gate_from,
    is_triangular,
    matrix_checks,
    node_for,
    replaced,
    subtract,
    times,
    working_dtype,
)
from chainprob.kernels import FLOAT64, Expr, Shape, formula, ops
from chainprob.transforms._base import Inverse, Transform
from chainprob.transforms._compose import zero_log_det
from chainprob.transforms._supports import real_vector
from chainprob.transforms._vectors import _OfVectors, differences, running_sum

_LONG = 2.0**300


class MixesEntries(NotImplementedError):
    """The spread of an output does not follow from those of the inputs alone."""


def stddev_through(chain: Transform, covariance: Variable, event: Shape, batch: Shape) -> Variable:
    """That of each output of an affine map, from the covariance of its flattened events."""
    size, wide = math.prod(event), chain._in_float64()
    with quietly_on(covariance.array) as xp:
        # So long that no shift costs their images a digit.
        axes = (_LONG * xp.eye(size)).reshape(size, *[1] * len(batch), *event)
        image = algebra.each(subtract, wide.forward(axes), wide.forward(0 * axes[:1]))
    outer, inner = image.shape[: 1 + len(batch)], image.shape[1 + len(batch) :]
    rows = F.moveaxis(algebra.reshape(image, (*outer, math.prod(inner))), 0, -1) * (1 / _LONG)
    variance = times(algebra.matmul(rows, as_dtype(covariance, FLOAT64)), rows, summed_axes=1)
    stddev = node_for(algebra.square_root).over([variance], dtype=FLOAT64)
    return as_dtype(algebra.reshape(stddev, stddev.shape[:-1] + inner), covariance.dtype)


class _Mixing(_OfVectors):
    codomain = real_vector
    _is_affine = True

    @property
    def inv(self) -> Transform:
        return _Unmixing(self)

    def _spread(self, stddev: Variable) -> Variable:
        raise MixesEntries(f"{self!r} mixes entries, so their stddev needs a covariance")


class _Unmixing(Inverse):
    _is_affine = True
    _spread: Any = _Mixing._spread


class Cumsum(_Mixing):
    """``y[i] = x[0] + ... + x[i]``, which turns independent steps into a random walk.

    >>> chainprob.transforms.Cumsum()([1, 2, 3]).array
    array([1., 3., 6.], dtype=float32)
    """

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return as_dtype(running_sum(as_dtype(x, FLOAT64), inclusive=True), x.dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        return differences(self._read(y, "y"))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return zero_log_det(self._read(x), 1)


@formula
def _shifted(offset: Expr, loc: Expr, gate: Expr) -> Expr:
    return (loc + offset) * gate


@formula
def _unshifted(y: Expr, loc: Expr, gate: Expr) -> Expr:
    return (y - loc) * gate


@formula
def _triangle_log_det(diagonal: Expr, gate: Expr) -> Expr:
    return ops.log(abs(diagonal)) * gate


def _is_invertible(matrix: Any) -> Any:
    """Whether each is finite, lower triangular and free of zeros on its diagonal."""
    stack = as_stack(as_dtype(matrix, working_dtype(matrix.dtype)))
    ok = is_triangular(stack, positive=False) & (stack.diagonal(0, 1, 2) != 0).all(axis=1)
    return ok.reshape(matrix.shape[:-2])


class TriangularAffine(_Mixing):
    """``y = loc + scale_tril @ x``, which gives independent entries a covariance.

    Args:
        loc: A number, or vectors of shape ``(..., n)``.
        scale_tril: Lower triangular matrices of shape ``(..., n, n)``. The diagonal may be
            negative, but not 0. The batches broadcast.

    >>> chainprob.transforms.TriangularAffine([0, 10], [[2, 0], [1, 3]])([1, 1]).array
    array([ 2., 14.], dtype=float32)
    """

    def __init__(
        self, loc: ArrayLike, scale_tril: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        owner, named = type(self).__name__, {"loc": loc, "scale_tril": scale_tril}
        given = {name: _arrays.read(value, f"{owner}: {name}") for name, value in named.items()}
        matrix_checks.check_square(f"{owner}: scale_tril", given["scale_tril"].shape)
        # Plain numbers stay plain arrays, and adopt the dtype of the data.
        self._given = {k: v.array if isinstance(v, Literal) else v for k, v in given.items()}
        self.forward_shape(given["scale_tril"].shape[-1:])
        _arrays.common_dtype(owner, given)
        device = _arrays.common_device(owner, given) or _arrays.CPU
        if _arrays.should_validate(validate_args, device is _arrays.CPU):
            shift, matrix = (_arrays.as_float(v, FLOAT64, device).array for v in given.values())
            with quietly_on(matrix) as xp:
                what, ok = f"{owner}: scale_tril", _is_invertible(matrix)
                matrix_checks.require(ok, what, matrix, "lower triangular")
                index = _arrays.first_index(~xp.isfinite(shift))
            if index is not None:
                raise ValueError(
                    f"{owner}: loc must be finite, but is not{_arrays.at_index(index)}"
                )

    def _parameters(self) -> dict[str, _arrays.Given]:
        return {k: v if isinstance(v, Variable) else Literal(v) for k, v in self._given.items()}

    loc = property(lambda self: self._both()[0], doc="The shift.")
    scale_tril = property(lambda self: self._both()[1], doc="The matrix.")

    def _both(self) -> list[Variable]:
        given = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in self._given.items()}
        return _arrays.as_floats(type(self).__name__, given)

    def _operands(self, value: ArrayLike, name: str) -> tuple[Any, ...]:
        """The value, ``loc``, the matrix, a gate that is NaN where they are bad, and the dtype."""
        owner, parameters = type(self).__name__, self._parameters()
        data = {name: _arrays.read(value, f"{owner}: {name}")}
        self.forward_shape(data[name].shape)
        device = _arrays.common_device(owner, data | parameters) or _arrays.CPU
        dtype = (
            _arrays.common_dtype(owner, parameters)
            or _arrays.common_dtype(owner, data)
            or _arrays.default_dtype(data)
        )
        working = FLOAT64 if _arrays.is_float64(data[name]) else working_dtype(dtype)
        x, loc, matrix = (
            as_dtype(_arrays.as_float(given, working, device), working)
            for given in (data | parameters).values()
        )
        with quietly_on(x.array) as xp:
            ok = _is_invertible(matrix.array)
            valid = ok & xp.atleast_1d(xp.isfinite(loc.array)).all(axis=-1)
            gate = gate_from(valid, valid, working)[..., None]
            if not _arrays.surely(ok):
                matrix = replaced(matrix, ok, algebra.identity_like(matrix).array, 2)
        return x, loc, matrix, gate, dtype

    def forward(self, x: ArrayLike) -> Variable:
        x, loc, matrix, gate, dtype = self._operands(x, "x")
        offset = algebra.matvec(algebra.tril(matrix), x)
        return as_dtype(algebra.each(_shifted, offset, loc, gate), dtype)

    def inverse(self, y: ArrayLike) -> Variable:
        y, loc, matrix, gate, dtype = self._operands(y, "y")
        return as_dtype(algebra.solve(matrix, algebra.each(_unshifted, y, loc, gate)), dtype)

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x, _, matrix, gate, dtype = self._operands(x, "x")
        total = node_for(_triangle_log_det).over((algebra.diagonal(matrix), gate), summed_axes=1)
        return as_dtype(total, dtype, self.forward_shape(x.shape)[:-1])

    def forward_shape(self, shape: Shape) -> Shape:
        owner, (loc, matrix) = type(self).__name__, (v.shape for v in self._given.values())
        batch, event = self._split_shape(shape, 1)
        if event != matrix[-1:] or loc[-1:] not in ((), (1,), event):
            raise ValueError(
                f"{owner}: scale_tril of shape {matrix} does not fit loc of shape {loc} and "
                f"values of shape {tuple(shape)}"
            )
        batches = {"values' batch": batch, "loc's": loc[:-1], "scale_tril's": matrix[:-2]}
        return _arrays.broadcast_shape(owner, batches) + event

    inverse_shape = forward_shape

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={summarise(value)}" for name, value in self._given.items())
        return f"{type(self).__name__}({shown})"
