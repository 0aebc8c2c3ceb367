"""The negative binomial distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.counts import Counts
from chainprob.distributions._bases.success_probability import SuccessProbability
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.kernels import (
    INF,
    Expr,
    Stream,
    in_float64,
    log_beta_cdf,
    log_binomial_kernel,
    log_gamma_variate,
    ops,
    samplers,
)


def _logit(d: Traced) -> Expr:
    return ops.logit(d.p) if "p" in d.given else -ops.log(d.mu) - ops.log(d.alpha)


class NegativeBinomial(Counts, SuccessProbability):
    r"""The number of failures before the ``n``-th success; ``n`` need not be whole.

    .. math:: P(x) = \frac{\Gamma(x + n)}{x! \, \Gamma(n)} p^n (1 - p)^x

    Give ``n`` and exactly one of ``p`` and ``logit``, or use :meth:`from_mean_dispersion`.

    >>> print(f"{D.NegativeBinomial.from_mean_dispersion(4, 0.5).variance.item():.4f}")
    12.0000
    """

    n = parameter(constraints.positive, "The number of successes.", otherwise=lambda d: 1 / d.alpha)
    p = parameter(
        constraints.Interval(0, 1, "right"),
        "The probability of success.",
        otherwise=lambda d: ops.sigmoid(d.logit),
    )
    logit = parameter(
        constraints.Interval(-INF, INF, "right"), "The log-odds of success.", otherwise=_logit
    )
    mu = parameter(
        constraints.nonnegative, "The mean.", otherwise=lambda d: d.n * d._odds_of_failure
    )
    alpha = parameter(
        constraints.positive, "The dispersion, ``1 / n``.", otherwise=lambda d: 1 / d.n
    )

    def __init__(
        self,
        n: ArrayLike,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"n": n, **one_of(self, p=p, logit=logit)}, validate_args)

    @classmethod
    def from_mean_dispersion(
        cls, mean: ArrayLike, dispersion: ArrayLike, *, validate_args: bool | None = None
    ) -> "NegativeBinomial":
        """The distribution with this mean, and variance ``mean + dispersion * mean**2``."""
        distribution = cls.__new__(cls)
        Counts.__init__(distribution, {"mu": mean, "alpha": dispersion}, validate_args)
        return distribution

    @property
    def _odds_of_failure(self: Traced) -> Expr:
        return self._q / self.p if "p" in self.given else ops.exp(-self.logit)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        some = log_binomial_kernel(self.n, x, *self._shares) - ops.log1p(x / self.n)
        return ops.where(x == 0, self.n * self._log_p, some)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        by_n = ops.digamma_difference(self.n, x) + self._log_p
        if "mu" not in self.given:
            return {"n": by_n, **self._slopes_of_trials(self.n, x)}
        residual = (x - self.mu) * self.p
        by_mu = ops.where(x == 0, -self.p, residual / self.mu)
        # The two terms cancel near the Poisson limit.
        return {"mu": by_mu, "alpha": in_float64(residual - self.n * by_n) * self.n}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.where(x == 0, self.n * self._log_p, log_beta_cdf(self.n, x + 1, self.logit))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(x + 1, self.n, -self.logit)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.mu

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.mu / self.p

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.floor(ops.maximum(self.n - 1, 0) * self._odds_of_failure)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        rate = ops.exp(log_gamma_variate(self.n, Stream(key, element)) - self.logit)
        return samplers.poisson_variate(rate, Stream(key, element, 1))
