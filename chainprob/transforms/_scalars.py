"""Maps of scalars. A finite input never rounds onto an end of an open codomain."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike, Literal
from chainprob.functions import node_for
from chainprob.kernels import (
    FLOAT64,
    INF,
    NAN,
    Expr,
    Formula,
    atanh,
    formula,
    in_float64,
    log_sech_squared,
    log_softplus,
    log_softplus_inverse,
    log_softplus_log_slope,
    ops,
    tanh,
)
from chainprob.transforms._base import Carried, Inverse, Transform, negative
from chainprob.transforms._elementwise import ElementwiseTransform
from chainprob.transforms._intervals import (
    by_bounds,
    into_interval,
    into_interval_inverse,
    into_interval_log_det,
    log_sigmoid_slope,
    positive_exp,
)
from chainprob.transforms._placement import Place
from chainprob.transforms._points import Between, Point, enter, summed
from chainprob.transforms._supports import is_fixed, open_range, open_unit_interval, plain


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


@formula
def _affine_free(u: Expr, low: Expr, high: Expr, sign: Expr, log_det: Expr, y: Expr) -> Expr:
    return by_bounds(low, high, sign * u, sign * (u + log_det), sign * (u - log_det), y)


@formula
def _affine_free_log_det(log_det: Expr, low: Expr, high: Expr) -> Expr:
    return by_bounds(low, high, 0, 0, 0, log_det)


@formula
def by_sign(sign: Expr, rising: Expr, falling: Expr) -> Expr:
    return ops.where(sign > 0, rising, falling)


def _carry_affine(self: Transform, x: Variable | Point, scored: bool) -> Carried:
    if not isinstance(x, Between):
        return None
    sign, log_det = Place.of(x.free).put(self.sign), self.log_det_jacobian(x.bounds[0])
    ends = [self.forward(bound) for bound in x.bounds]
    low, high = (node_for(by_sign).over([sign, *pair]) for pair in (ends, ends[::-1]))
    bounded = any(isinstance(bound, float) and abs(bound) < INF for bound in (x.low, x.high))
    y = sign if bounded else self.forward(x.free)  # read only on the whole line
    point = Between(node_for(_affine_free).over([x.free, *x.bounds, sign, log_det, y]), low, high)
    if bounded or not scored:
        return point, None
    return point, node_for(_affine_free_log_det).over([log_det, *x.bounds])


class Affine(ElementwiseTransform):
    """``y = loc + scale * x``. The scale may be negative, but not 0.

    >>> chainprob.transforms.Affine(1, [2, -3])(1).array
    array([ 3., -2.], dtype=float32)
    """

    _forward, _inverse = _affine, _affine_inverse
    _log_det, _inverse_log_det = _affine_log_det, _affine_inverse_log_det
    _is_affine = True
    _carry = _carry_affine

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
    _carry = _carry_affine


class _OntoInterval(ElementwiseTransform):
    """A rising map from the whole line, whose input gives the output's free coordinate."""

    sign = 1
    _to_free: ClassVar[tuple[Formula, Formula, Formula] | None] = None
    """Unless the two are the same: that map, its inverse and its log-determinant."""

    def _point(self, free: Variable) -> Between:
        codomain: Any = self.codomain
        return Between(free, codomain.low, codomain.high)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        if isinstance(x, Point):
            return None
        if self._to_free is None:
            return self._point(x), None
        free, _, log_det = self._to_free
        return self._point(node_for(free).over([x])), node_for(log_det).over(
            [x]
        ) if scored else None

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        entered = enter(y, self._point(y.free), scored) if isinstance(y, Point) else None
        if entered is None:
            return None
        y, log_det = entered
        if self._to_free is None:
            return y.free, log_det
        x = node_for(self._to_free[1]).over([y.free])
        return x, summed(
            log_det, negative(node_for(self._to_free[2]).over([x]))
        ) if scored else None


@formula
def _exp_log_det(x: Expr) -> Expr:
    return x


@formula
def _exp_inverse(y: Expr) -> Expr:
    return ops.log(y)


@formula
def _exp_inverse_log_det(y: Expr) -> Expr:
    return -ops.log(y)


class Exp(_OntoInterval):
    """``y = exp(x)``."""

    codomain = constraints.positive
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


@_power_formula
def _power_free(u: Expr, exponent: Expr) -> Expr:
    return u * exponent


@_power_formula
def _power_inverse_free(u: Expr, exponent: Expr) -> Expr:
    return u / exponent


@_power_formula
def _power_free_log_det(u: Expr, exponent: Expr) -> Expr:
    return ops.log(abs(exponent))


@_power_formula
def _power_inverse_free_log_det(u: Expr, exponent: Expr) -> Expr:
    return -ops.log(abs(exponent))


class Power(ElementwiseTransform):
    """``y = x ** exponent`` for ``x >= 0``. The exponent may be negative, but not 0."""

    domain = codomain = constraints.nonnegative
    _forward, _inverse = _power, _power_inverse
    _log_det, _inverse_log_det = _power_log_det, _power_inverse_log_det

    def __init__(self, exponent: ArrayLike, *, validate_args: bool | None = None) -> None:
        self._hold({"exponent": exponent}, validate_args)

    exponent = property(lambda self: self._parameter("exponent"), doc="The power.")
    sign: Any = property(lambda self: self._sign_of("exponent"))

    def _carry_by(self, free: Formula, slope: Formula, x: Any, scored: bool) -> Carried:
        if (entered := enter(x, self.domain, scored)) is None:
            return None
        u, log_det = entered[0].free, entered[1]
        point = Between(self._apply(free, u), 0, INF)
        return point, summed(log_det, self._apply(slope, Place.of(u).put(0))) if scored else None

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return self._carry_by(_power_free, _power_free_log_det, x, scored)

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        return self._carry_by(_power_inverse_free, _power_inverse_free_log_det, y, scored)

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
def _sigmoid_inverse_log_det(y: Expr) -> Expr:
    return -(ops.log(y) + ops.log1p(-y))


class Sigmoid(_OntoInterval):
    """``y = 1 / (1 + exp(-x))``."""

    codomain = open_unit_interval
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


class Softplus(_OntoInterval):
    """``y = log(1 + exp(x))``."""

    codomain = constraints.positive
    _to_free = log_softplus, log_softplus_inverse, log_softplus_log_slope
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


@formula
def _doubled(x: Expr) -> Expr:
    return 2 * x


@formula
def _halved(x: Expr) -> Expr:
    return 0.5 * x


@formula
def _log_two(x: Expr) -> float:
    return math.log(2)


class Tanh(_OntoInterval):
    """``y = tanh(x)``."""

    codomain = constraints.Interval(-1, 1, "neither")
    _to_free = _doubled, _halved, _log_two
    _forward, _inverse = _tanh, _tanh_inverse
    _log_det, _inverse_log_det = log_sech_squared, _tanh_inverse_log_det


@formula
def asinh(x: Expr) -> Expr:
    near = ops.log1p(abs(x) + x * x / (1 + ops.sqrt(1 + x * x)))
    size = ops.rarely(abs(x) > 1e15, ops.log(abs(x)) + math.log(2), near)
    return ops.where(x < 0, -size, size)


@formula
def _sinh(x: Expr) -> Expr:
    half = ops.exp(0.5 * abs(x))
    size = -ops.expm1(-2 * abs(x)) * (0.5 * half) * half
    return ops.where(x < 0, -size, size)


@formula
def _hypot_one(x: Expr) -> Expr:
    return ops.rarely(abs(x) > 1e15, abs(x), ops.sqrt(1 + x * x))


asinh.partials(lambda x: 1 / _hypot_one(x))
_sinh.partials(lambda x: _hypot_one(_sinh(x)))

_bending = formula(skewness=constraints.real, tailweight=constraints.positive)


def _angle(x: Expr) -> Expr:
    return asinh(in_float64(x))  # sinh turns its absolute error into a relative one


def _log_cosh_ratio(a: Expr, b: Expr) -> Expr:
    return 0.5 * (log_sech_squared(b) - log_sech_squared(a))


@_bending
def _sinh_arcsinh(x: Expr, skewness: Expr, tailweight: Expr) -> Expr:
    return open_range(_sinh(tailweight * (_angle(x) + skewness)), x, -INF, INF)


@_bending
def _sinh_arcsinh_inverse(y: Expr, skewness: Expr, tailweight: Expr) -> Expr:
    return _sinh(_angle(y) / tailweight - skewness)


@_bending
def _sinh_arcsinh_log_det(x: Expr, skewness: Expr, tailweight: Expr) -> Expr:
    return _log_cosh_ratio(tailweight * (_angle(x) + skewness), _angle(x)) + ops.log(tailweight)


@_bending
def _sinh_arcsinh_inverse_log_det(y: Expr, skewness: Expr, tailweight: Expr) -> Expr:
    return _log_cosh_ratio(_angle(y) / tailweight - skewness, _angle(y)) - ops.log(tailweight)


class SinhArcsinh(ElementwiseTransform):
    """``y = sinh(tailweight * (arcsinh(x) + skewness))``, which skews a base and bends its tails.

    A positive skewness leans to the right, and a tailweight above 1 makes both tails heavier.

    >>> chainprob.transforms.SinhArcsinh(0, 2)([0, 0.75]).array
    array([0.   , 1.875], dtype=float32)
    """

    sign = 1
    _forward, _inverse = _sinh_arcsinh, _sinh_arcsinh_inverse
    _log_det, _inverse_log_det = _sinh_arcsinh_log_det, _sinh_arcsinh_inverse_log_det

    def __init__(
        self,
        skewness: ArrayLike = 0,
        tailweight: ArrayLike = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._hold({"skewness": skewness, "tailweight": tailweight}, validate_args)

    skewness = property(lambda self: self._parameter("skewness"), doc="The lean.")
    tailweight = property(lambda self: self._parameter("tailweight"), doc="The tails' power.")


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


@formula
def _into_interval_inverse_log_det(y: Expr, low: Expr, high: Expr) -> Expr:
    return -into_interval_log_det(into_interval_inverse(y, low, high), low, high)


class IntoInterval(_OntoInterval):
    """A rising map onto an interval: a sigmoid between two bounds, an exponential beside one."""

    _forward, _inverse = into_interval, into_interval_inverse
    _log_det, _inverse_log_det = into_interval_log_det, _into_interval_inverse_log_det

    def __init__(self, interval: constraints.Interval) -> None:
        self._hold({"low": interval.low, "high": interval.high}, False)

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        low, high = (plain(given.array) for given in self._parameters().values())
        return constraints.Interval(low, high, "neither")

    @property
    def _has_rounded_bounds(self) -> bool:  # type: ignore[override]
        return any(isinstance(v, Variable) and v.dtype != FLOAT64 for v in self._given.values())

    def _point(self, free: Variable) -> Between:
        low, high = (v.array if isinstance(v, Literal) else v for v in self._parameters().values())
        return Between(free, low, high)
