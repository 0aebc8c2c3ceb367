"""The F distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.beta import BetaBase, beta_entropy
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, deviance, digamma_excess, in_float64, log_beta_kernel, ops


class FisherSnedecor(BetaBase):
    r"""The ratio of two chi-squared draws, each over its degrees of freedom.

    .. math:: p(x) = \frac{1}{x B(d_1 / 2, d_2 / 2)}
        \sqrt{\frac{(d_1 x)^{d_1} d_2^{d_2}}{(d_1 x + d_2)^{d_1 + d_2}}}, \quad x \ge 0

    >>> print(f"{D.FisherSnedecor(3, 10).icdf(0.95).item():.3f}")
    3.708
    """

    df1 = parameter(constraints.positive, "The numerator's degrees of freedom.")
    df2 = parameter(constraints.positive, "The denominator's degrees of freedom.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(
        self, df1: ArrayLike, df2: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"df1": df1, "df2": df2}, validate_args)

    @fused_property
    def _a(self: Traced) -> Expr:
        return 0.5 * self.df1

    @fused_property
    def _b(self: Traced) -> Expr:
        return 0.5 * self.df2

    _free_shift = property(lambda self: ops.log_ratio(self.df2, self.df1))

    def _to_logit(self: Traced, x: Expr) -> Expr:
        return ops.log_ratio(x, self.df2 / self.df1)

    def _from_logit(self: Traced, t: Expr) -> Expr:
        return self.df2 / self.df1 * ops.exp(t)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        at_zero = ops.where(self.df1 < 2, INF, ops.where(self.df1 == 2, 0, -INF))
        inside = log_beta_kernel(self._a, self._b, self._to_logit(x)) - ops.log(x)
        return ops.rarely(x == 0, at_zero, inside)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        a, b, t = self._a, self._b, self._to_logit(x)
        pull = a * ops.sigmoid(-t) - b * ops.sigmoid(t)

        def by_shape(shape: Expr, logit: Expr) -> Expr:
            mean, log_mean = (a + b) * ops.sigmoid(logit), ops.log(a + b) - ops.softplus(-logit)
            excess = digamma_excess(a + b) - digamma_excess(shape)
            return excess - deviance(shape, mean, log_mean) / shape

        by_a, by_b = by_shape(a, t), by_shape(b, -t)
        # At 0 the log-density is finite only for df1 = 2, where it is -(1 + b) * log1p(x / b).
        at_zero = ops.where(a == 1, -1 - 1 / b, 0)
        return {
            "df1": ops.where(x == 0, 0, 0.5 * by_a),
            "df2": ops.where(x == 0, 0, 0.5 * by_b),
            "x": ops.where(x == 0, at_zero, (pull - 1) / x),
        }

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.where(self.df2 > 2, self.df2 / (self.df2 - 2), INF)

    @fused_property
    def variance(self: Traced) -> Expr:
        m, n = self.df1, self.df2
        return ops.where(n > 4, 2 * self.mean**2 * ((m + n - 2) / m) / (n - 4), INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.maximum(self.df1 - 2, 0) / self.df1 * (self.df2 / (self.df2 + 2))

    @fused_property
    def entropy(self: Traced) -> Expr:
        a, b = in_float64(self._a), self._b
        return beta_entropy(a, b) + ops.log_ratio(b, a) + 2 * ops.digamma_difference(b, a)
