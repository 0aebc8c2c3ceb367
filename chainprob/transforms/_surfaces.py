"""Maps onto vectors that sum to 0, and onto the sphere."""

from __future__ import annotations

import math
from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, module_of
from chainprob.functions import algebra, as_dtype, linear, node_for
from chainprob.kernels import FLOAT64, Expr, formula, ops
from chainprob.transforms._compose import zero_log_det
from chainprob.transforms._placement import Place
from chainprob.transforms._vectors import _OfVectors

# Of the log length. A thinner shell needs short steps, and a thicker one is a funnel.
SHELL = 0.2


def _reflected(a: Any) -> Any:
    size, total = a.shape[-1] + 1, a.sum(axis=-1, keepdims=True)
    parts = a - total / (size + math.sqrt(size)), -total / math.sqrt(size)
    return module_of(a).concatenate(parts, axis=-1)


def _reflected_back(a: Any) -> Any:
    size, head = a.shape[-1], a[..., :-1]
    total = head.sum(axis=-1, keepdims=True)
    return head - total / (size + math.sqrt(size)) - a[..., -1:] / math.sqrt(size)


class ZeroSum(_OfVectors):
    """A reflection that lays ``n - 1`` axes in the plane of zero sums. It keeps all distances."""

    codomain = constraints.zero_sum
    _added_entries = 1

    def forward(self, x: ArrayLike) -> Variable:
        return linear("ZeroSum", _reflected, _reflected_back, self._read(x))

    def inverse(self, y: ArrayLike) -> Variable:
        return linear("ZeroSum", _reflected_back, _reflected, self._read(y, "y"))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return zero_log_det(self._read(x), 1)


@formula(float64=True)
def _direction(x: Expr, square: Expr) -> Expr:
    return x / ops.sqrt(square)


@formula(float64=True)
def _shell_weight(square: Expr, size: Expr) -> Expr:
    log_length = 0.5 * ops.log(square)
    peak = -math.log(SHELL * math.sqrt(2 * math.pi))
    return peak - 0.5 * (log_length / SHELL) * (log_length / SHELL) - size * log_length


class Normalize(_OfVectors):
    """``y = x / |x|``. No bijection covers a sphere, so the length is one number to spare.

    In place of a log-determinant it gives the weight under which ``log|x|`` is normal, and ``y``
    has the sphere's own measure.
    """

    codomain = constraints.unit_vector
    bijective = False

    def _square(self, x: Variable) -> Variable:
        return node_for(algebra.square).over([as_dtype(x, FLOAT64)], summed_axes=1)

    def forward(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        return node_for(_direction).over([x, algebra.with_axis(self._square(x), 0)])

    def inverse(self, y: ArrayLike) -> Variable:
        return self._read(y, "y")

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        x = self._read(x)
        square = self._square(x)
        weight = node_for(_shell_weight).over([square, Place.of(square).put(x.shape[-1])])
        return as_dtype(weight, x.dtype)

    def off_sphere(self, x: Variable) -> Variable:
        """The part of that weight which holds ``x`` near length 1, up to a constant."""
        square = self._square(x)
        return node_for(_shell_weight).over([square, Place.of(square).put(0)])
