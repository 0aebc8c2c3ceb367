"""The continuous Bernoulli distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.scalar import Scalar, log_tail
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.kernels import Expr, in_float64, log1p_over_x, log_exprel, log_exprel_slope, ops


def _log_mass_below(logit: Expr, x: Expr, rest: Expr) -> Expr:
    """The log-probability of [0, x], where ``rest`` is ``1 - x``."""
    size = ops.where(logit > 0, -logit, logit)
    return (
        ops.log(x) + log_exprel(x * size) - log_exprel(size) + ops.where(logit > 0, rest * size, 0)
    )


class ContinuousBernoulli(Scalar):
    r"""The Bernoulli's formula, normalised as a density on [0, 1].

    .. math:: p(x) = C(p) \, p^x (1 - p)^{1 - x}

    Give exactly one of ``p`` and ``logit``. It is smooth through :math:`p = 1/2`.

    >>> D.ContinuousBernoulli(0.5).log_prob(0.3).item()
    0.0
    """

    p = parameter(
        constraints.Interval(0, 1, "neither"),
        "The shape.",
        otherwise=lambda d: ops.sigmoid(d.logit),
    )
    logit = parameter(
        constraints.real, "The slope of the log-density.", otherwise=lambda d: ops.logit(d.p)
    )

    domain = constraints.unit_interval
    support = "[0, 1]"

    def __init__(
        self, p: ArrayLike = None, logit: ArrayLike = None, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(one_of(self, p=p, logit=logit), validate_args)

    @property
    def _falling(self: Traced) -> Expr:
        """The logit of this distribution or its mirror image, whichever decreases."""
        return ops.where(self.logit > 0, -self.logit, self.logit)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.smooth(self)

    def _is_smooth(self: Traced, u: Expr) -> bool:
        return True

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return ops.where(self.logit > 0, 1 - x, x) * self._falling - log_exprel(self._falling)

    def _log_tails(self: Traced, x: Expr) -> tuple[Expr, Expr]:
        return _log_mass_below(self.logit, x, 1 - x), _log_mass_below(-self.logit, 1 - x, x)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        below, above = self._log_tails(x)
        return log_tail(below, above)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        below, above = self._log_tails(x)
        return log_tail(above, below)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        logit = self.logit
        gentle = x * ops.exp(log_exprel(logit)) * log1p_over_x(x * ops.expm1(logit))
        rising = 1 + ops.log(x + (1 - x) * ops.exp(-logit)) / logit
        return ops.clip(ops.where(logit > 30, rising, gentle), 0, 1)

    @fused_property
    def mean(self: Traced) -> Expr:
        return log_exprel_slope(self.logit)

    @fused_property
    def variance(self: Traced) -> Expr:
        return log_exprel_slope.slope(0, (in_float64(self._falling),))

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.where(self.logit == 0, 0.5, self.logit > 0)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return log_exprel(self._falling) - self._falling * log_exprel_slope(self._falling)


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return -in_float64(p.entropy) - q.log_prob(p.mean)
