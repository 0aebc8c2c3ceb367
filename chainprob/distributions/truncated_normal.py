"""The truncated normal distribution."""

from typing import NamedTuple

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar, log_tail
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, implicit, ops, tail_moment, tail_quantile
from chainprob.transforms import intervals


class _Window(NamedTuple):
    """An interval of a normal density, seen from its highest point, in units of the scale."""

    peak: Expr
    offset: Expr
    """How far the peak is from the normal's own."""
    left: Expr
    right: Expr

    @classmethod
    def of(cls, loc: Expr, scale: Expr, low: Expr, high: Expr) -> "_Window":
        peak = ops.where(loc < low, low, ops.where(loc > high, high, loc))
        offset = ops.where(loc < low, low - loc, ops.where(loc > high, loc - high, 0))
        return cls(peak, offset / scale, (peak - low) / scale, (high - peak) / scale)

    def moment(self, order: int) -> Expr:
        """An unnormalised moment about the peak."""
        left, right = (tail_moment(order)(self.offset, side) for side in (self.left, self.right))
        return right - left if order % 2 else right + left

    def fall(self, distance: Expr) -> Expr:
        """The drop in log-density at a distance from the peak."""
        return distance * (self.offset + 0.5 * distance)


def _log_density(loc: Expr, scale: Expr, low: Expr, high: Expr, from_peak: Expr) -> Expr:
    window = _Window.of(loc, scale, low, high)
    steps = from_peak / scale
    fall = window.fall(ops.where(loc > high, -steps, steps))
    return -fall - ops.log(window.moment(0)) - ops.log(scale)


def _quantile_slopes(loc: Expr, scale: Expr, low: Expr, high: Expr, q: Expr, x: Expr) -> list[Expr]:
    def pull(bound: Expr, share: Expr) -> Expr:
        thinning = (x - bound) / scale * (0.5 * (x + bound) - loc) / scale
        return ops.where(ops.isinf(bound), 0, ops.weighted(share, ops.exp(thinning)))

    by_low, by_high = pull(low, 1 - q), pull(high, q)
    spread = (x - loc) - ops.weighted(by_low, low - loc) - ops.weighted(by_high, high - loc)
    by_q = ops.exp(-_log_density(loc, scale, low, high, x - ops.clip(loc, low, high)))
    return [1 - by_low - by_high, spread / scale, by_low, by_high, by_q]


_quantile = implicit(
    "truncated_normal_quantile", ("loc", "scale", "low", "high", "q", "x"), _quantile_slopes
)


class TruncatedNormal(Scalar):
    r"""A normal distribution confined to [low, high]. Either bound may be infinite.

    .. math:: p(x) = \frac{\phi(z)}{\sigma (\Phi(z_h) - \Phi(z_l))}, \quad
        z = \frac{x - \mu}{\sigma}

    The bounds are in the units of ``x``, not in standard deviations.

    >>> print(f"{D.TruncatedNormal(0, 1, 16, np.inf).log_prob(17).item():.4f}")
    -13.7235
    """

    loc = parameter(constraints.real, "The mean before truncation.")
    scale = parameter(constraints.positive, "The standard deviation before truncation.")
    low = parameter(constraints.extended_real, "The lower bound.")
    high = parameter(constraints.extended_real, "The upper bound.")

    ordered = ("low", "high")
    support = "[low, high]"

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike,
        low: ArrayLike,
        high: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"loc": loc, "scale": scale, "low": low, "high": high}, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.low, self.high)

    @property
    def _window(self: Traced) -> _Window:
        return _Window.of(self.loc, self.scale, self.low, self.high)

    _limit_point = property(lambda self: self._window.peak)

    def _at_zero_scale(self: Traced, method: str, value: Expr, *args: Expr) -> Expr:
        # The window is measured in scales, so its formulas fail. Inside it, this is a normal.
        spread = ops.where((self.low < self.loc) & (self.loc < self.high), self.scale, 0)
        if method == "icdf":
            return self._limit_point + spread * ops.ndtri(*args)
        return {"mean": self._limit_point, "stddev": spread}.get(method, value)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        law = free_laws.smooth(self)
        mirror = free_laws.smooth(self._rebound([-self.loc, self.scale, -self.high, -self.low]))
        return law._replace(
            quantile=lambda t: ops.rarely(t > 7, -mirror.quantile(-t), law.quantile(t))
        )

    def _is_smooth(self: Traced, u: Expr) -> bool:
        return True

    def _plain_log_prob(self: Traced, x: intervals.Offset) -> Expr:
        loc, low, high = self.loc, self.low, self.high
        value = _log_density(loc, self.scale, low, high, x.minus(self._window.peak))
        return ops.where((x.minus(low) < 0) | (x.minus(high) > 0), -INF, value)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_density(self.loc, self.scale, self.low, self.high, x - self._window.peak)

    def _log_mass(self: Traced, low: Expr, high: Expr) -> Expr:
        whole, part = self._window, _Window.of(self.loc, self.scale, low, high)
        rise = part.offset - whole.offset
        apart = ops.where(part.peak < whole.peak, -1, 1) * (part.peak - whole.peak) / self.scale
        distance = ops.where(whole.offset > 0, apart, rise)
        return ops.log_ratio(part.moment(0), whole.moment(0)) - whole.fall(distance)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return log_tail(self._log_mass(self.low, x), self._log_mass(x, self.high))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_tail(self._log_mass(x, self.high), self._log_mass(self.low, x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        window = self._window
        left, right = (tail_moment(0)(window.offset, side) for side in (window.left, window.right))
        below, above = x * (left + right), (1 - x) * (left + right)
        beyond = x * right - (1 - x) * left  # the mass between the peak and the answer
        is_left = (beyond < 0) | (right == 0)
        width, outer = (
            ops.where(is_left, window.left, window.right),
            ops.where(is_left, below, above),
        )
        steps = tail_quantile(window.offset, width, abs(beyond), outer)
        root = window.peak + self.scale * ops.where(is_left, -steps, steps)
        root = ops.clip(root, self.low, self.high)
        root = ops.where(x == 0, self.low, ops.where(x == 1, self.high, root))
        return _quantile(self.loc, self.scale, self.low, self.high, x, root)

    def _about_peak(self: Traced, order: int) -> Expr:
        return self._window.moment(order) / self._window.moment(0)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self._window.peak + self.scale * self._about_peak(1)

    @fused_property
    def stddev(self: Traced) -> Expr:
        return self.scale * ops.sqrt(self._about_peak(2) - self._about_peak(1) ** 2)

    @fused_property
    def mode(self: Traced) -> Expr:
        return self._window.peak

    @fused_property
    def entropy(self: Traced) -> Expr:
        lean = (self._window.peak - self.loc) / self.scale
        fall = lean * self._about_peak(1) + 0.5 * self._about_peak(2)
        return fall + ops.log(self._window.moment(0)) + ops.log(self.scale)


@register_kl(TruncatedNormal, TruncatedNormal)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    # q's log-density is quadratic, so its average needs only p's mean and variance.
    average = q.log_prob(p.mean) - 0.5 * (p.stddev / q.scale) ** 2
    return ops.where((p.low < q.low) | (p.high > q.high), INF, -p.entropy - average)
