"""The Poisson distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.counts import Counts, average
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import (
    INF,
    LOG_SQRT_2PI,
    Expr,
    Stream,
    bessel_ratio,
    deviance,
    exp_excess,
    in_float64,
    log_factorial_excess,
    log_gamma_cdf,
    log_gamma_sf,
    log_i0e,
    ops,
    samplers,
)

_NEARLY_NORMAL = 1e4


def _log_mass(x: Expr, lam: Expr, log_lam: Expr) -> Expr:
    return -log_factorial_excess(x) - deviance(x, lam, log_lam)


class Poisson(Counts):
    r"""The number of events at a constant rate.

    .. math:: P(x) = \frac{\lambda^x e^{-\lambda}}{x!}

    Give exactly one of ``lam`` and ``log_lam``. The second suits a regression or a network: its
    scores and gradients stay exact where the rate itself would underflow.

    >>> print(f"{D.Poisson(1e7).log_prob(1e7).item():.4f}")
    -8.9780
    >>> D.Poisson(log_lam=-200).log_prob(1).item()
    -200.0
    """

    lam = parameter(
        constraints.nonnegative,
        r"The mean, :math:`\lambda`.",
        otherwise=lambda d: ops.exp(d.log_lam),
    )
    log_lam = parameter(
        constraints.Interval(-INF, INF, "left"),
        "The logarithm of the mean.",
        otherwise=lambda d: ops.log(d.lam),
    )

    def __init__(
        self,
        lam: ArrayLike = None,
        *,
        log_lam: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(one_of(self, lam=lam, log_lam=log_lam), validate_args)

    @property
    def _is_certain(self: Traced) -> Expr:
        return self.log_lam == -INF

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_mass(x, self.lam, self.log_lam)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return {"lam": ops.where(x == 0, -1, (x - self.lam) / self.lam), "log_lam": x - self.lam}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.where(x == 0, -self.lam, log_gamma_sf(x + 1, self.log_lam))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_gamma_cdf(x + 1, self.log_lam)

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
    def stddev(self: Traced) -> Expr:
        return ops.sqrt(self.lam) if "lam" in self.given else ops.exp(0.5 * self.log_lam)

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.floor(self.lam)

    @fused_property
    def entropy(self: Traced) -> Expr:
        def term(x: Expr, lam: Expr, log_lam: Expr) -> Expr:
            log_mass = _log_mass(x, lam, log_lam)
            return ops.where(log_mass == -INF, 0, -ops.exp(log_mass) * log_mass)

        summed = ops.minimum(self.lam, _NEARLY_NORMAL)
        total = average(term, summed, ops.sqrt(summed), INF, [self.lam, self.log_lam])
        r = ops.exp(-self.log_lam)
        series = 0.5 * self.log_lam + (0.5 + LOG_SQRT_2PI) - r * (30 + r * (15 + 19 * r)) / 360
        return ops.where(self.lam > _NEARLY_NORMAL, series, total)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        return samplers.poisson_variate(self.lam, Stream(key, element))


@register_kl(Poisson, Poisson)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    if "lam" in p.given and "lam" in q.given:
        return deviance(p.lam, q.lam, q.log_lam)
    gap = in_float64(q.log_lam - p.log_lam)
    # As a multiple of the larger rate, which alone can overflow.
    above = q.lam * (1 - ops.times(ops.exp(-gap), 1 + gap))
    below = ops.where(gap == -INF, INF, ops.times(p.lam, exp_excess(gap)))
    return ops.where(p._is_certain, q.lam, ops.where(gap > 1, above, below))


@_kl.partials
def _(p: Traced, q: Traced) -> tuple[dict[str, Expr], dict[str, Expr]]:
    if "lam" in p.given and "lam" in q.given:
        finite = (q.lam > 0) | (p.lam == 0)
        by_p = ops.where(finite & (p.lam > 0), ops.log_ratio(p.lam, q.lam), 0)
        return {"lam": by_p}, {"lam": ops.where(finite, 1 - ops.quotient(p.lam, q.lam), 0)}
    gap = in_float64(q.log_lam - p.log_lam)
    finite = (p._is_certain | ~q._is_certain) & (ops.maximum(p.lam, q.lam) < INF)
    by_p = ops.where(finite & ~p._is_certain, -gap, 0)
    by_q = ops.where(p._is_certain, 1, -ops.expm1(-gap))
    by_log_q = ops.where(gap < 0, p.lam * ops.expm1(gap), q.lam * by_q)
    return (
        {"lam": by_p, "log_lam": ops.times(p.lam, by_p)},
        {"lam": ops.where(finite, by_q, 0), "log_lam": ops.where(finite, by_log_q, 0)},
    )
