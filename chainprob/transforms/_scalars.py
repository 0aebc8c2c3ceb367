"""Maps of scalars. A finite input never rounds onto an end of an open codomain."""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.functions import node_for
from chainprob.kernels import INF, NAN, Expr, atanh, formula, log_sech_squared, ops, tanh
from chainprob.transforms._base import Inverse, Transform
from chainprob.transforms._elementwise import ElementwiseTransform
from chainprob.transforms._placement import Place
from chainprob.transforms._supports import is_fixed, open_range, open_unit_interval


class _Nonzero(constraints.Constraint):
    def holds(self, x: Any) -> Any:
        return (x != 0) & (abs(x) < INF)

    def __repr__(self) -> str:
        return "finite numbers other than 0"


_affine_formula = formula(loc=constraints.real, scale=_Nonzero())
_power_formula = formula(exponent=_Nonzero())


@_affine_formula
def _affine(x: Expr, loc: Expr, scale: Expr) -> Expr:
    return open_range(loc + scale * x, x, -INF, INF)


@_affine_formula
def _affine_inverse(y: Expr, loc: Expr, scale: Expr) -> Expr:
    return (y - loc) / scale


@_affine_formula
def _affine_log_det(x: Expr, loc: Expr, scale: Expr) -> Expr:
    return ops.log(abs(scale))


@_affine_formula
def _affine_inverse_log_det(y: Expr, loc: Expr, scale: Expr) -> Expr:
    return -ops.log(abs(scale))


@formula
def _affine_stddev(stddev: Expr, log_det: Expr) -> Expr:
    return stddev * ops.exp(log_det)


class Affine(ElementwiseTransform):
    """``y = loc + scale * x``. The scale may be negative, but not 0.

    >>> chainprob.transforms.Affine(1, [2, -3])(1).array
    array([ 3., -2.], dtype=float32)
    """

    _forward, _inverse = _affine, _affine_inverse
    _log_det, _inverse_log_det = _affine_log_det, _affine_inverse_log_det
    _is_affine = True

    def __init__(
        self, loc: ArrayLike = 0, scale: ArrayLike = 1, *, validate_args: bool | None = None
    ) -> None:
        self._hold({"loc": loc, "scale": scale}, validate_args)

    loc = property(lambda self: self._parameter("loc"), doc="The shift.")
    scale = property(lambda self: self._parameter("scale"), doc="The factor.")
    sign: Any = property(lambda self: self._sign_of("scale"))

    @property
    def inv(self) -> Transform:
        return _AffineInverse(self)

    def _spread(self, stddev: Variable) -> Variable:
        return node_for(_affine_stddev).over([stddev, self.log_det_jacobian(stddev)])


class _AffineInverse(Inverse):
    _is_affine = True
    _spread: Any = Affine._spread


@formula
def positive_exp(x: Expr) -> Expr:
    return open_range(ops.exp(x), x, 0, INF)


positive_exp.partials(positive_exp)


@formula
def _exp_log_det(x: Expr) -> Expr:
    return x


@formula
def _exp_inverse(y: Expr) -> Expr:
    return ops.log(y)


@formula
def _exp_inverse_log_det(y: Expr) -> Expr:
    return -ops.log(y)


class Exp(ElementwiseTransform):
    """``y = exp(x)``."""

    codomain = constraints.positive
    sign = 1
    _forward, _inverse = positive_exp, _exp_inverse
    _log_det, _inverse_log_det = _exp_log_det, _exp_inverse_log_det


def _raised(x: Expr, exponent: Expr) -> Expr:
    return ops.where(x == 0, ops.where(exponent > 0, 0, INF), ops.power(x, exponent))


def _power_log_slope(x: Expr, exponent: Expr) -> Expr:
    return ops.where(x < 0, NAN, ops.log(abs(exponent)) + ops.xlogy(exponent - 1, x))


@_power_formula
def _power(x: Expr, exponent: Expr) -> Expr:
    y = _raised(x, exponent)
    return ops.where(x == 0, y, open_range(y, x, 0, INF))


@_power_formula
def _power_inverse(y: Expr, exponent: Expr) -> Expr:
    return _raised(y, 1 / exponent)


_power.partials(lambda x, exponent: (exponent * ops.power(x, exponent - 1), None))
_power_inverse.partials(lambda y, exponent: (ops.power(y, 1 / exponent - 1) / exponent, None))


@_power_formula
def _power_log_det(x: Expr, exponent: Expr) -> Expr:
    return _power_log_slope(x, exponent)


@_power_formula
def _power_inverse_log_det(y: Expr, exponent: Expr) -> Expr:
    return _power_log_slope(y, 1 / exponent)


class Power(ElementwiseTransform):
    """``y = x ** exponent`` for ``x >= 0``. The exponent may be negative, but not 0."""

    domain = codomain = constraints.nonnegative
    _forward, _inverse = _power, _power_inverse
    _log_det, _inverse_log_det = _power_log_det, _power_inverse_log_det

    def __init__(self, exponent: ArrayLike, *, validate_args: bool | None = None) -> None:
        self._hold({"exponent": exponent}, validate_args)

    exponent = property(lambda self: self._parameter("exponent"), doc="The power.")
    sign: Any = property(lambda self: self._sign_of("exponent"))

    def _image(self, support: Any, place: Place) -> constraints.Constraint | None:
        above_zero = is_fixed(support) and support.low == 0 and support.closed == "neither"
        return support if above_zero and support.high == INF else super()._image(support, place)


@formula
def open_sigmoid(x: Expr) -> Expr:
    return open_range(ops.sigmoid(x), x, 0, 1)


@formula
def _sigmoid_inverse(y: Expr) -> Expr:
    return ops.logit(y)


@formula
def log_sigmoid_slope(x: Expr) -> Expr:
    return -abs(x) - 2 * ops.softplus(-abs(x))


log_sigmoid_slope.partials(lambda x: -tanh(0.5 * x))


@formula
def _sigmoid_inverse_log_det(y: Expr) -> Expr:
    return -(ops.log(y) + ops.log1p(-y))


class Sigmoid(ElementwiseTransform):
    """``y = 1 / (1 + exp(-x))``."""

    codomain = open_unit_interval
    sign = 1
    _forward, _inverse = open_sigmoid, _sigmoid_inverse
    _log_det, _inverse_log_det = log_sigmoid_slope, _sigmoid_inverse_log_det


@formula
def _softplus(x: Expr) -> Expr:
    return open_range(ops.softplus(x), x, 0, INF)


@formula
def _softplus_inverse(y: Expr) -> Expr:
    return y + ops.log1mexp(-y)


@formula
def _softplus_log_det(x: Expr) -> Expr:
    return -ops.softplus(-x)


@formula
def _softplus_inverse_log_det(y: Expr) -> Expr:
    return -ops.log1mexp(-y)


class Softplus(ElementwiseTransform):
    """``y = log(1 + exp(x))``."""

    codomain = constraints.positive
    sign = 1
    _forward, _inverse = _softplus, _softplus_inverse
    _log_det, _inverse_log_det = _softplus_log_det, _softplus_inverse_log_det


@formula
def _tanh(x: Expr) -> Expr:
    return open_range(tanh(x), x, -1, 1)


@formula
def _tanh_inverse(y: Expr) -> Expr:
    return atanh(y)


@formula
def _tanh_inverse_log_det(y: Expr) -> Expr:
    return -(ops.log1p(y) + ops.log1p(-y))


class Tanh(ElementwiseTransform):
    """``y = tanh(x)``."""

    codomain = constraints.Interval(-1, 1, "neither")
    sign = 1
    _forward, _inverse = _tanh, _tanh_inverse
    _log_det, _inverse_log_det = log_sech_squared, _tanh_inverse_log_det


@formula
def _abs(x: Expr) -> Expr:
    return abs(x)


@formula
def _abs_inverse(y: Expr) -> Expr:
    return ops.where(y < 0, NAN, y)


@formula
def _abs_log_det(x: Expr) -> Expr:
    return ops.where(x == x, 0, NAN)


class Abs(ElementwiseTransform):
    """``y = |x|``. It is not a bijection: the inverse gives the root that is not negative.

    A :class:`~chainprob.distributions.TransformedDistribution` of scalars adds up both roots.
    """

    codomain = constraints.nonnegative
    bijective = False
    _forward, _inverse = _abs, _abs_inverse
    _log_det = _inverse_log_det = _abs_log_det


def _by_bounds(low: Expr, high: Expr, both: Any, above: Any, below: Any, neither: Any) -> Expr:
    return ops.where(
        low > -INF, ops.where(high < INF, both, above), ops.where(high < INF, below, neither)
    )


@formula
def into_interval(x: Expr, low: Expr, high: Expr) -> Expr:
    part = (high - low) * ops.sigmoid(-abs(x))
    between = ops.where(x < 0, low + part, high - part)
    y = _by_bounds(low, high, between, low + ops.exp(x), high - ops.exp(-x), x)
    return open_range(y, x, low, high)


@into_interval.partials
def _(x: Expr, low: Expr, high: Expr) -> tuple[Any, ...]:
    return positive_exp(_into_interval_log_det(x, low, high)), None, None


@formula
def _into_interval_inverse(y: Expr, low: Expr, high: Expr) -> Expr:
    between = ops.log_ratio(y - low, high - y)
    return _by_bounds(low, high, between, ops.log(y - low), -ops.log(high - y), y)


@formula
def _into_interval_log_det(x: Expr, low: Expr, high: Expr) -> Expr:
    return _by_bounds(low, high, ops.log(high - low) + log_sigmoid_slope(x), x, -x, 0)


@formula
def _into_interval_inverse_log_det(y: Expr, low: Expr, high: Expr) -> Expr:
    return -_into_interval_log_det(_into_interval_inverse(y, low, high), low, high)


class IntoInterval(ElementwiseTransform):
    """A rising map onto an interval: a sigmoid between two bounds, an exponential beside one."""

    sign = 1
    _forward, _inverse = into_interval, _into_interval_inverse
    _log_det, _inverse_log_det = _into_interval_log_det, _into_interval_inverse_log_det

    def __init__(self, interval: constraints.Interval) -> None:
        self._hold({"low": interval.low, "high": interval.high}, False)

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        arrays = (given.array for given in self._parameters().values())
        low, high = (a.item() if isinstance(a, np.ndarray) and not a.ndim else a for a in arrays)
        return constraints.Interval(low, high, "neither")
