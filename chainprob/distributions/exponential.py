"""The exponential distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import EULER, Expr, exp_excess, ops, precise_log_ratio


class Exponential(Scalar):
    r"""The waiting time at a constant rate.

    .. math:: p(x) = \lambda e^{-\lambda x}, \quad x \ge 0

    >>> D.Exponential(3).log_survival_function([-1, 100]).array.tolist()
    [0.0, -300.0]
    """

    lam = parameter(constraints.positive, r"The rate, :math:`\lambda`.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(self, lam: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"lam": lam}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.LOG_EXPONENTIAL.shifted(-ops.log(self.lam))

    def _is_smooth(self: Traced, u: Expr) -> bool:
        return True

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return ops.log(self.lam) + self._log_prob_bulk(x)

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        return -self.lam * x

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return {"lam": 1 / self.lam - x, "x": -self.lam}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        hazard = self.lam * x
        return ops.rarely(hazard < 1e-30, ops.log(self.lam) + ops.log(x), ops.log1mexp(-hazard))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -self.lam * x

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return -ops.log1p(-x) / self.lam

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        return x + (2 * ops.exp(-self.lam * x) - 1.5) / self.lam

    @crps.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        above = ops.exp(-self.lam * x)
        by_scale = 2 * ops.weighted(above, 1 + self.lam * x) - 1.5
        return {"x": 1 - 2 * above, "lam": -by_scale / self.lam / self.lam}

    @fused_property
    def mean(self: Traced) -> Expr:
        return 1 / self.lam

    @fused_property
    def stddev(self: Traced) -> Expr:
        return 1 / self.lam

    @fused_property
    def mode(self: Traced) -> Expr:
        return 0 * self.lam

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 1 - ops.log(self.lam)

    @property
    def _mean_log(self: Traced) -> Expr:
        return -EULER - ops.log(self.lam)

    def _log_mgf(self: Traced, t: Expr) -> Expr:
        return -ops.log1p(-t / self.lam)


@register_kl(Exponential, Exponential)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return exp_excess(precise_log_ratio(q.lam, p.lam))
