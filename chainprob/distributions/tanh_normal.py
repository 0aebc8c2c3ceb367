"""A normal draw squashed into an interval."""

from collections.abc import Callable
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import MissingKLError, kl_divergence, register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scored_noise import ScoredByNoise
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property, kl_shape
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.distributions.normal import Normal
from chainprob.kernels import (
    LOG_SQRT_2PI,
    Expr,
    Operand,
    Shape,
    atanh,
    frozen,
    log_sech_squared,
    number,
    ops,
    repeat,
    tanh,
)
from chainprob.transforms import strictly_within

_DEFAULT_BOUNDS = {"low": -1.0, "high": 1.0}
_FAR = 40
"""In scales. The normal density underflows before this."""
_NARROWEST, _WIDEST = 1e-20, 1e20
"""Beyond these scales the moments only scale, to within rounding."""


class _Node(NamedTuple):
    """A point of the quadrature, ``u = loc + scale * z``."""

    u: Expr
    z: Expr
    loc: Expr
    scale: Expr


def _asinh(x: Expr) -> Expr:
    size = ops.log1p(abs(x) + x * x / (1 + ops.sqrt(1 + x * x)))
    return ops.where(x < 0, -size, size)


def _averages(loc: Expr, scale: Expr, *functions: Callable[[_Node], Expr]) -> list[Expr]:
    """The means of some functions of a normal draw with ``loc >= 0``, by the trapezoid rule.

    Steps are even in ``asinh(u)``, which resolves both the bend of tanh and a wide normal. If the
    bend is out of reach, they are even in ``z``. Derivatives hold ``z`` still, as a draw's do.
    """

    def step(*state: Expr) -> list[Expr]:
        *totals, mass, t, h, far, fixed_loc, fixed_scale, loc, scale = state
        rise = ops.expm1(abs(t))
        sinh = ops.where(t < 0, -0.5, 0.5) * (rise + rise / (1 + rise))
        u = ops.where(far > 0, fixed_loc + fixed_scale * t, sinh)
        z = ops.where(far > 0, t, (u - fixed_loc) / fixed_scale)
        weight = ops.exp(-0.5 * z * z) * ops.where(far > 0, 1, 1 + rise - abs(sinh))
        node = _Node(u + ((loc - fixed_loc) + (scale - fixed_scale) * z), z, loc, scale)
        terms = zip(totals, functions, strict=True)
        return [*(total + weight * f(node) for total, f in terms), mass + weight, t + h]

    coarse, distance = ops.limit("eps") > 1e-10, loc / scale
    reach, far = ops.where(coarse, 7, 9.5), distance > _FAR
    # A saturated tanh has its variance from the draws nearest to 0, up to 4 scale**2 below loc.
    below = ops.minimum(ops.sqrt(distance**2 + reach**2), ops.minimum(4 * scale + reach, _FAR))
    first = ops.where(far, -below, _asinh(loc - below * scale))
    last = ops.where(far, reach, _asinh(loc + reach * scale))
    h = ops.where(far, 0.6, 0.55 * scale / ops.sqrt(1 + (loc + 5 * scale) ** 2))
    h = h * ops.where(coarse, 1.4, 1)
    steps = (last - first) / h + 1
    state: list[Operand] = [*[0] * len(functions), 0, frozen(first)]
    constants = [*map(frozen, (h, number(far), loc, scale)), loc, scale]
    *totals, mass, _ = repeat(step, ops.where(steps < 1e5, steps, 0), state, constants)
    return [total / mass for total in totals]


def _odd_part(at: _Node) -> Expr:
    """Has the mean of ``tanh(u)``. Near ``loc = 0`` each ``u`` is set against ``-u`` first."""
    distance = at.loc / at.scale
    paired = -0.5 * ops.expm1(-2 * distance * (distance + at.z))
    return tanh(at.u) * ops.where(distance < 0.01, paired, 1)


def _deviation(at: _Node) -> Expr:
    """``tanh(u) - tanh(loc)`` in units of ``min(scale, 1)``, with nothing to cancel."""
    # Any centre gives the same variance. Derivatives cancel least if only a narrow one's moves.
    centre = ops.where(at.scale < 1, at.loc, frozen(at.loc))
    gap = at.scale * at.z + ops.where(at.scale < 1, 0, at.loc - centre)
    sign = ops.where(gap < 0, -2, 2)
    change = ops.sigmoid(sign * at.u) * ops.sigmoid(-sign * centre) * ops.expm1(-sign * gap)
    return -sign * change / ops.minimum(at.scale, 1)


class TanhNormal(ScoredByNoise):
    r"""A normal draw :math:`u` squashed between two bounds, as a policy's actions are.

    .. math:: x = c + h \tanh u, \qquad
        p(x) = \frac{\mathcal{N}(u \mid \mu, \sigma)}{h\,(1 - \tanh^2 u)}

    Here :math:`c` is the centre of the bounds and :math:`h` half their distance. Give ``loc`` and
    exactly one of ``scale`` and ``log_scale``.

    ``sample_and_log_prob`` scores :math:`u` itself, so its value and gradients stay exact where
    :math:`\tanh` saturates. Draws stay strictly inside the bounds, which score ``-inf``. The
    mean, variance and entropy are differentiable quadratures, of some dozens of points each.
    :attr:`median` is the usual greedy action.

    >>> policy = D.TanhNormal(0, 10, low=0, high=4)
    >>> action, log_prob = policy.sample_and_log_prob(1000)
    >>> bool(np.isfinite(log_prob.array).all()), policy.median.item()
    (True, 2.0)
    >>> print(f"{D.TanhNormal(0, 1).entropy.item():.4f}")
    0.6698
    """

    loc = parameter(constraints.real, r"The mean before squashing, :math:`\mu`.")
    scale = parameter(
        constraints.positive,
        r"The standard deviation before squashing, :math:`\sigma`.",
        otherwise=lambda d: ops.exp(d.log_scale),
    )
    log_scale = parameter(
        constraints.real, "The logarithm of the scale.", otherwise=lambda d: ops.log(d.scale)
    )
    low = parameter(constraints.real, "The lower bound; -1 by default.", otherwise=lambda d: -1.0)
    high = parameter(constraints.real, "The upper bound; 1 by default.", otherwise=lambda d: 1.0)

    ordered = ("low", "high")
    support = "(low, high)"

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike = None,
        low: ArrayLike = None,
        high: ArrayLike = None,
        *,
        log_scale: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        given = {"loc": loc, **one_of(self, scale=scale, log_scale=log_scale)}
        if low is not None or high is not None:  # otherwise the kernels have two operands fewer
            given |= {"low": -1 if low is None else low, "high": 1 if high is None else high}
        super().__init__(given, validate_args)

    def _derive(self, wanted: parameter) -> Variable:
        if wanted.name not in _DEFAULT_BOUNDS:
            return super()._derive(wanted)
        held = self._parameters
        return _arrays.constant(np.array(_DEFAULT_BOUNDS[wanted.name], held.dtype), held.device)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.low, self.high, "neither")

    _in_scales = Normal._in_scales
    _zero_scales = Normal._zero_scales
    _limit_point = property(lambda self: self._squashed(self.loc))

    @property
    def _half_width(self: Traced) -> Any:
        return 0.5 * self.high - 0.5 * self.low

    @property
    def _log_half_width(self: Traced) -> Any:
        return ops.log(self._half_width) if "low" in self.given else 0

    def _stretched(self: Traced, unit: Expr) -> Expr:
        return (0.5 * self.low + 0.5 * self.high) + self._half_width * unit

    def _standardised(self: Traced, x: Expr) -> Expr:
        bounded = "low" in self.given
        u = 0.5 * ops.log_ratio(x - self.low, self.high - x) if bounded else atanh(x)
        return self._in_scales(u - self.loc)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.NORMAL.scaled(2 * self.scale).shifted(2 * self.loc)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        z = self._standardised(x)
        log_slope = ops.log(x - self.low) + ops.log(self.high - x) - self._log_half_width
        return -0.5 * z * z - log_slope - (self.log_scale + LOG_SQRT_2PI)

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return ops.ndtr(self._standardised(x))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(self._standardised(x))

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return ops.ndtr(-self._standardised(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return ops.log_ndtr(-self._standardised(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self._stretched(tanh(self.loc + self.scale * ops.ndtri(x)))

    def _squashed(self: Traced, u: Expr) -> Expr:
        unit = strictly_within(tanh(u), -1, 1)
        if "low" not in self.given:
            return unit
        return strictly_within(self._stretched(unit), self.low, self.high)

    @fused_property
    def median(self: Traced) -> Expr:
        """``loc``, squashed."""
        return self._squashed(self.loc)

    @property
    def _folded(self: Traced) -> tuple[Expr, Expr, Expr]:
        """``|loc|`` and the scale within the quadrature's range, and the factor they shrank by."""
        factor = ops.maximum(self.scale / _WIDEST, 1)
        size = ops.where(self.loc < 0, -self.loc, self.loc)
        return size / factor, ops.clip(self.scale, _NARROWEST, _WIDEST), factor

    @fused_property
    def mean(self: Traced) -> Expr:
        loc, scale, _ = self._folded
        unit, gap = _averages(loc, scale, _odd_part, lambda at: 2 * ops.sigmoid(-2 * at.u))
        inward = self._half_width * gap
        from_bound = ops.where(self.loc < 0, self.low + inward, self.high - inward)
        return ops.where(
            gap < 0.5, from_bound, self._stretched(ops.where(self.loc < 0, -unit, unit))
        )

    @property
    def _spread(self: Traced) -> tuple[Expr, Expr]:
        """A unit of length, and the variance in it."""
        loc, scale, _ = self._folded
        first, second = _averages(loc, scale, _deviation, lambda at: _deviation(at) ** 2)
        return self._half_width * ops.minimum(self.scale, 1), second - first**2

    @fused_property
    def variance(self: Traced) -> Expr:
        unit, variance = self._spread
        return unit * (unit * variance)

    @fused_property
    def stddev(self: Traced) -> Expr:
        unit, variance = self._spread
        return unit * ops.sqrt(variance)

    @fused_property
    def entropy(self: Traced) -> Expr:
        loc, scale, factor = self._folded
        (log_slope,) = _averages(loc, scale, lambda at: log_sech_squared(at.u))
        return factor * log_slope + self.log_scale + self._log_half_width + (0.5 + LOG_SQRT_2PI)

    def _unsquashed(self: Traced, noise: Expr) -> Expr:
        return ops.finite(self.loc + ops.weighted(noise, self.scale))

    def _noise(self, shape: Shape, noise: Noise) -> Any:
        return noise.normal(shape, self._parameters.dtype)

    @fused
    def _from_noise(self: Traced, noise: Expr) -> Expr:
        return self._squashed(self._unsquashed(noise))

    @fused
    def _free_from_noise(self: Traced, noise: Expr) -> Expr:
        return ops.finite(2 * self._unsquashed(noise))

    def _draw_free(self, shape: Shape, noise: Noise) -> Variable:
        return self._free_from_noise(self._noise(shape, noise))

    @fused
    def _log_prob_from_noise(self: Traced, noise: Expr) -> Expr:
        constant = self.log_scale + self._log_half_width + LOG_SQRT_2PI
        return ops.finite(
            -0.5 * noise * noise - log_sech_squared(self._unsquashed(noise)) - constant
        )

    def _before_squashing(self) -> Normal:
        given = self._parameters.variables()
        kept = {name: value for name, value in given.items() if name not in _DEFAULT_BOUNDS}
        return Normal(**kept, validate_args=False)


def _same_bound(p: TanhNormal, q: TanhNormal, name: str) -> bool:
    given = [d._parameters.given.get(name) for d in (p, q)]
    if given[0] is given[1] and not (p._parameters.selections or q._parameters.selections):
        return True
    # Plain numbers are compared where they are, so that a GPU need not be waited for.
    bounds = [
        _DEFAULT_BOUNDS[name]
        if value is None
        else (getattr(d, name) if d._parameters.selections else value).array
        for d, value in zip((p, q), given, strict=True)
    ]
    if bounds[0] is bounds[1]:
        return True
    first, second = (
        np.asarray(
            b if isinstance(b, float) else chainer.backends.cuda.to_cpu(b), p._parameters.dtype
        )
        for b in bounds
    )
    return bool((first == second).all())


@register_kl(TanhNormal, TanhNormal)
def _kl(p: TanhNormal, q: TanhNormal) -> Variable:
    shape = kl_shape(p, q)
    if not all(_same_bound(p, q, name) for name in _DEFAULT_BOUNDS):
        raise MissingKLError(
            "the KL divergence from TanhNormal to TanhNormal is known only for equal bounds: "
            "estimate it from samples"
        )
    return kl_divergence(p._before_squashing().expand(shape), q._before_squashing())
