"""The beta distribution."""

import math

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.beta import BetaBase, beta_entropy
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, Expr, gamma_divergence, in_float64, log_binomial_kernel, ops


class Beta(BetaBase):
    r"""The distribution of a probability.

    .. math:: p(x) = \frac{x^{a - 1} (1 - x)^{b - 1}}{B(a, b)}, \quad 0 \le x \le 1

    Without an interior peak, the mode is the end with the smaller shape.

    >>> print(f"{D.Beta(1, 3).prob(0).item():.4f}")
    3.0000
    """

    a = parameter(constraints.positive, "The shape at 0.")
    b = parameter(constraints.positive, "The shape at 1.")

    domain = constraints.unit_interval
    support = "[0, 1]"

    _a = property(lambda self: self.a)
    _b = property(lambda self: self.b)

    def __init__(self, a: ArrayLike, b: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"a": a, "b": b}, validate_args)

    def _to_logit(self: Traced, x: Expr) -> Expr:
        return ops.logit(x)

    def _from_logit(self: Traced, t: Expr) -> Expr:
        return ops.sigmoid(t)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        a, b, log_x, log_y = self.a, self.b, ops.log(x), ops.log1p(-x)
        kernel = log_binomial_kernel(a, b, x, 1 - x, log_x, log_y)
        inside = kernel + ops.log(a / (a + b) * b) - log_x - log_y
        near, far = ops.where(x == 0, a, b), ops.where(x == 0, b, a)
        at_end = ops.where(near < 1, INF, ops.where(near == 1, ops.log(far), -INF))
        return ops.rarely((x == 0) | (x == 1), at_end, inside)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        a, b = self.a, self.b
        by_a = ops.where(x == 0, 0, ops.log(x) + ops.digamma_difference(a, b))
        by_b = ops.where(x == 1, 0, ops.log1p(-x) + ops.digamma_difference(b, a))
        return {"a": by_a, "b": by_b, "x": ops.quotient(a - 1, x) - ops.quotient(b - 1, 1 - x)}

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        a, b, inside = in_float64(self.a), self.b, (x > 0) & (x < 1)
        kernel = log_binomial_kernel(a, b, x, 1 - x, ops.log(x), ops.log1p(-x))
        peak = ops.where(inside, 2 * ops.exp(kernel) * (a / (a + b) * b), 0)
        first, second, both = (ops.lgamma_difference(shape, 0.5) for shape in (a, b, a + b))
        half_gap = ops.exp(first + second - both) / math.sqrt(math.pi)
        offset = x * b - (1 - x) * a  # from the mean, which may round onto 1
        return (offset * (2 * self.cdf(x) - 1) + peak - half_gap) / (a + b)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.a / (self.a + self.b)

    @fused_property
    def variance(self: Traced) -> Expr:
        total = self.a + self.b
        return self.mean * (self.b / total) / (total + 1)

    @fused_property
    def mode(self: Traced) -> Expr:
        a, b = self.a, self.b
        at_end = ops.where((a == 1) & (b == 1), 0.5, a > b)
        return ops.where((a > 1) & (b > 1), (a - 1) / (a + b - 2), at_end)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return beta_entropy(self.a, self.b)

    @property
    def _mean_log(self: Traced) -> Expr:
        return -ops.digamma_difference(self.a, self.b)


@register_kl(Beta, Beta)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    # With scales that equate the two totals' means, no term is much larger than the answer.
    mine, theirs = in_float64(p.a) + p.b, q.a + q.b
    scales = theirs / mine, ops.log_ratio(theirs, mine)
    parts = gamma_divergence(p.a, q.a, *scales) + gamma_divergence(p.b, q.b, *scales)
    return parts - gamma_divergence(mine, theirs, *scales)
