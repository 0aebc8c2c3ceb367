"""The Pareto distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, Expr, exp_excess, in_float64, log_exprel, ops, precise_log_ratio


class Pareto(Scalar):
    r"""A power law above a threshold. Moments that diverge are infinite.

    .. math:: p(x) = \frac{\alpha m^\alpha}{x^{\alpha + 1}}, \quad x \ge m

    >>> D.Pareto(1, [0.5, 2]).mean.array.tolist()
    [inf, 2.0]
    """

    scale = parameter(constraints.positive, "The least value, :math:`m`.")
    alpha = parameter(constraints.positive, "The tail index.")

    support = "[scale, inf]"

    def __init__(
        self, scale: ArrayLike, alpha: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"scale": scale, "alpha": alpha}, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.scale, INF, "left")

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.logit_beta_one(self.alpha).shifted(ops.log(self.scale))

    def _is_smooth(self: Traced, u: Expr) -> Expr:
        return u < ops.log(self.scale) + 10

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return ops.log_ratio(self.alpha, x) - self.alpha * precise_log_ratio(x, self.scale)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        by_alpha = 1 / self.alpha - precise_log_ratio(x, self.scale)
        return {"alpha": by_alpha, "scale": self.alpha / self.scale, "x": -(self.alpha + 1) / x}

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -self.alpha * precise_log_ratio(x, self.scale)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.log1mexp(self.log_survival_function(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.scale * ops.exp(-ops.log1p(-x) / self.alpha)

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        alpha, log_z = in_float64(self.alpha), precise_log_ratio(x, self.scale)
        reached = log_z * ops.exp(log_exprel((1 - alpha) * log_z))
        value = (x - self.scale) + self.scale * (1 / (2 * alpha - 1) - 2 * reached)
        return ops.where(alpha > 0.5, value, INF)

    @crps.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        """Unlike the survival function, this bends at the threshold too."""
        return {"x": 1 - 2 * ops.exp(-self.alpha * precise_log_ratio(x, self.scale))}

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.where(self.alpha > 1, self.scale * (self.alpha / (self.alpha - 1)), INF)

    @fused_property
    def stddev(self: Traced) -> Expr:
        a = self.alpha
        return ops.where(a > 2, self.scale / (a - 1) * ops.sqrt(a / (a - 2)), INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.scale

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log_ratio(self.scale, self.alpha) + 1 / self.alpha + 1

    @property
    def _mean_log(self: Traced) -> Expr:
        return ops.log(self.scale) + 1 / self.alpha


@register_kl(Pareto, Pareto)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    tails = exp_excess(precise_log_ratio(q.alpha, p.alpha))
    return ops.where(p.scale < q.scale, INF, tails + q.alpha * precise_log_ratio(p.scale, q.scale))
