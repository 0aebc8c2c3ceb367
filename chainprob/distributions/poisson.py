"""The Poisson distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.counts import Counts, average
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    INF,
    Expr,
    Stream,
    bessel_ratio,
    deviance,
    in_float64,
    log_factorial_excess,
    log_gamma_cdf,
    log_gamma_sf,
    log_i0e,
    ops,
    samplers,
)


def _log_mass(x: Expr, lam: Expr) -> Expr:
    return -log_factorial_excess(x) - deviance(x, lam, ops.log(lam))


class Poisson(Counts):
    r"""The number of events at a constant rate.

    .. math:: P(x) = \frac{\lambda^x e^{-\lambda}}{x!}

    >>> print(f"{D.Poisson(1e7).log_prob(1e7).item():.4f}")
    -8.9780
    """

    lam = parameter(constraints.nonnegative, r"The mean, :math:`\lambda`.")

    def __init__(self, lam: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"lam": lam}, validate_args)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_mass(x, self.lam)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return {"lam": ops.where(x == 0, -1, (x - self.lam) / self.lam)}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.where(x == 0, -self.lam, log_gamma_sf(x + 1, ops.log(self.lam)))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_gamma_cdf(x + 1, ops.log(self.lam))

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.lam

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        lam, lean = in_float64(self.lam), 2 * self.cdf(x) - 1
        log_gap = log_i0e(2 * lam) + ops.log1p(bessel_ratio(2 * lam))  # half the mean gap, over lam
        usual = (x - lam) * lean + lam * (2 * self._mass_at(ops.floor(x)) - ops.exp(log_gap))
        at_zero = lam * lam * (1 - lam * (1 - 5 / 6 * lam))
        return ops.where((x < 1) & (lam < 1e-4), x * lean + at_zero, usual)

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.lam

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.floor(self.lam)

    @fused_property
    def entropy(self: Traced) -> Expr:
        def term(x: Expr, lam: Expr) -> Expr:
            log_mass = _log_mass(x, lam)
            return ops.where(log_mass == -INF, 0, -ops.exp(log_mass) * log_mass)

        return average(term, self.lam, ops.sqrt(self.lam), INF, [self.lam])

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        return samplers.poisson_variate(self.lam, Stream(key, element))


@register_kl(Poisson, Poisson)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return deviance(p.lam, q.lam, ops.log(q.lam))


@_kl.partials
def _(p: Traced, q: Traced) -> tuple[dict[str, Expr], dict[str, Expr]]:
    finite = (q.lam > 0) | (p.lam == 0)
    by_p = ops.where(finite & (p.lam > 0), ops.log_ratio(p.lam, q.lam), 0)
    return {"lam": by_p}, {"lam": ops.where(finite, 1 - ops.quotient(p.lam, q.lam), 0)}
