"""The triangular distribution."""

import math

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, formula, frozen, horner, in_float64, log1p_over_x, ops
from chainprob.transforms import intervals


def _log_share(part: Expr, rest: Expr) -> Expr:
    """``log(part / (part + rest))``, which keeps its digits near 0."""
    return ops.where(rest < part, -ops.log1p(rest / part), ops.log_ratio(part, part + rest))


class Triangular(Scalar):
    r"""A density that rises in a straight line to a peak, and falls in another.

    .. math:: p(x) = \frac{2}{h - l}
        \begin{cases} (x - l) / (m - l) & l \le x < m \\
        (h - x) / (h - m) & m \le x \le h \end{cases}

    The peak may lie on either bound.

    >>> D.Triangular(0, 1, 4).cdf([1, 4]).array.tolist()
    [0.25, 1.0]
    """

    low = parameter(constraints.real, "The lower bound.")
    peak = parameter(constraints.real, "The mode, :math:`m`.")
    high = parameter(constraints.real, "The upper bound.")

    ordered = ("low", "high")
    _at_most = (("low", "peak"), ("peak", "high"))
    _has_kink = True  # at the mode, where a wrapper's quadrature then splits
    support = "[low, high]"

    def __init__(
        self, low: ArrayLike, peak: ArrayLike, high: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"low": low, "peak": peak, "high": high}, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.low, self.high)

    def _rises(self: Traced, is_before_peak: Expr) -> Expr:
        """Whether to read the left side. A side of no width is never read."""
        return is_before_peak | (self.peak == self.high)

    def _log_side(self: Traced, rises: Expr) -> Expr:
        """The logarithm of that side's mass, which is also its share of the width."""
        left, right = self.peak - self.low, self.high - self.peak
        return _log_share(ops.where(rises, left, right), ops.where(rises, right, left))

    @property
    def _peak_logit(self: Traced) -> Expr:
        return ops.log_ratio(self.peak - self.low, self.high - self.peak)

    def _log_reach(self: Traced, rises: Expr, below: Expr, above: Expr) -> Expr:
        """The log distance of a quantile from that side's bound, as a share of the width."""
        return 0.5 * (ops.where(rises, below, above) + self._log_side(rises))

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        def side(u: Expr) -> tuple[Expr, Expr]:
            rises = self._rises(u < self._peak_logit)
            return rises, -ops.softplus(ops.where(rises, -u, u))

        def logit(rises: Expr, log_share: Expr) -> Expr:
            return ops.where(rises, 1, -1) * (log_share - ops.log1mexp(log_share))

        def log_density(u: Expr) -> Expr:
            rises, reach = side(u)
            return math.log(2) + (reach - self._log_side(rises)) + intervals.log_sigmoid_slope(u)

        def logit_cdf(u: Expr) -> Expr:
            rises, reach = side(u)
            # Where the peak is on a bound, the mass beside it is twice a distance that underflows.
            beside = u - ops.where(rises, math.log(2), -math.log(2))
            return ops.where(
                reach > -1e-30, beside, logit(rises, 2 * reach - self._log_side(rises))
            )

        def quantile(t: Expr) -> Expr:
            rises = self._rises(t < self._peak_logit)
            reach = self._log_reach(rises, -ops.softplus(-t), -ops.softplus(t))
            beside = t + ops.where(rises, math.log(2), -math.log(2))
            return ops.where(reach > -1e-30, beside, logit(rises, reach))

        return free_laws.Law(log_density, logit_cdf, quantile)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        end = ops.where(self._rises(x < self.peak), self.low, self.high)
        height = ops.log_ratio(abs(x - end), abs(self.peak - end))
        return height - ops.log(0.5 * self.high - 0.5 * self.low)

    def _log_outer_tail(self: Traced, x: Expr) -> tuple[Expr, Expr]:
        """Whether ``x`` is on the left side, and the log mass from there to that side's bound."""
        rises, below, above = self._rises(x < self.peak), x - self.low, self.high - x
        reach = _log_share(ops.where(rises, below, above), ops.where(rises, above, below))
        return rises, 2 * reach - self._log_side(rises)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        rises, tail = self._log_outer_tail(x)
        return ops.where(rises, tail, ops.log1mexp(tail))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        rises, tail = self._log_outer_tail(x)
        return ops.where(rises, ops.log1mexp(tail), tail)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        rises = self._rises(ops.logit(x) < self._peak_logit)
        reach = self._log_reach(rises, ops.log(x), ops.log1p(-x))
        near, far = ops.where(rises, self.low, self.high), ops.where(rises, self.high, self.low)
        from_far = far + (far - near) * ops.expm1(reach)
        value = ops.where(reach < -0.7, near + (far - near) * ops.exp(reach), from_far)
        return ops.where(reach == -INF, near, value)

    def _inside(self: Traced, x: Expr) -> Expr:
        """Keep a draw from rounding onto a bound, where the density is 0."""
        low, high = (
            frozen(ops.limit("eps") * abs(end) + ops.limit("tiny")) for end in (self.low, self.high)
        )
        low, high = ops.minimum(self.low + low, self.peak), ops.maximum(self.high - high, self.peak)
        return ops.clip(x, low, high)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.peak + ((self.low - self.peak) + (self.high - self.peak)) / 3

    @fused_property
    def stddev(self: Traced) -> Expr:
        width = self.high - self.low
        left = (self.peak - self.low) / width
        return width * ops.sqrt((1 - left * (1 - left)) / 18)

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.peak

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 0.5 + ops.log(0.5 * self.high - 0.5 * self.low)


# The means over s in [0, 1] of (1 - s) log(h) and of s log(h), as h falls from 1 to ``left``.


@formula
def _near_mean_log(left: Expr) -> Expr:
    r = 1 - left
    series = horner(r, [-1 / (n * (n + 1) * (n + 2)) for n in range(17, 0, -1)])
    return ops.where(r < 0.1, r * series, ops.xlogy(left**2, left) / (2 * r * r) + 0.5 / r - 0.75)


@formula
def _far_mean_log(left: Expr) -> Expr:
    return -1 - _near_mean_log(left) + ops.where(left == 0, 0, log1p_over_x((1 - left) / left))


@formula
def _mean_log_of_ramp(top: Expr, foot: Expr, at_top: Expr, at_foot: Expr) -> Expr:
    """The mean of ``w * log(h)``, as both run in straight lines from ``top`` down to ``foot``."""
    near, far = _near_mean_log(foot / top), _far_mean_log(foot / top)
    return 0.5 * (at_top + at_foot) * ops.log(top) + at_top * near + at_foot * far


@register_kl(Triangular, Triangular)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    def piece(inner: Expr, outer: Expr, p_end: Expr, q_end: Expr) -> Expr:
        """Between two knots, of which ``inner`` is nearer to q's peak. Each side has its end."""
        mine, theirs = (
            [(x - end) / (d.peak - end) for x in (inner, outer)]
            for d, end in ((p, p_end), (q, q_end))
        )
        length = ops.where(q_end < q.peak, inner - outer, outer - inner)
        value = length * _mean_log_of_ramp(*theirs, *mine)
        return ops.where((p.peak == p_end) | (q.peak == q_end), 0, value)

    cut = ops.clip(in_float64(q.peak), p.low, p.high)
    is_first = cut < p.peak
    first, second = ops.where(is_first, cut, p.peak), ops.where(is_first, p.peak, cut)
    ends = ops.where(is_first, p.low, p.high), ops.where(is_first, q.high, q.low)
    total = piece(first, p.low, p.low, q.low) + piece(second, p.high, p.high, q.high)
    total += piece(cut, p.peak, *ends)
    value = q.entropy - p.entropy - 0.5 - 2 * total / (p.high - p.low)
    return ops.where((p.low < q.low) | (p.high > q.high), INF, value)
