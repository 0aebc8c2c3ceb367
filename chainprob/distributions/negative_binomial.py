"""The negative binomial distribution."""

from types import MappingProxyType

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.counts import Counts
from chainprob.distributions._bases.success_probability import SuccessProbability
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.kernels import (
    INF,
    NAN,
    Expr,
    Stream,
    exp_excess,
    frozen,
    gamma_entropy,
    in_float64,
    log_beta_cdf,
    log_binomial_kernel,
    log_factorial_excess,
    log_gamma_variate,
    ops,
    repeat,
    samplers,
)

_STEP = 0.2
_NEARLY_GAMMA = 50
"""The log-odds of failure past which only the mass near 0 tells the counts from a Gamma draw."""


def _log_n(d: Traced) -> Expr:
    return ops.log(d.n) if "n" in d.given else -ops.log(d.alpha)


def _logit(d: Traced) -> Expr:
    return ops.logit(d.p) if "p" in d.given else _log_n(d) - d.log_mean


def _mean(d: Traced) -> Expr:
    return ops.exp(d.log_mean) if "log_mean" in d.given else d.n * d._odds_of_failure


def _log_mean(d: Traced) -> Expr:
    return ops.log(d.mu) if "mu" in d.given else _log_n(d) - d.logit


def _entropy(n: Expr, log_odds: Expr) -> Expr:
    """Malmstén's integral for ``lgamma`` turns its mean into one of the generating function.

    That is integrated over ``log t`` by the trapezoid rule. So that all terms are positive, from
    ``n = 1`` on it is only the excess over ``-log_prob`` at the mean.
    """

    def step(total: Expr, v: Expr, start: Expr, n: Expr, odds: Expr) -> list[Expr]:
        squeeze = ops.exp(-v)  # hurries through the small t, where the integrand is a power
        t = start * ops.exp(v - squeeze)
        u, shortfall, mean = -ops.expm1(-t), exp_excess(-t), n * odds
        log_base, few = ops.log1p(odds * u), n < 1
        between = ops.exp(-ops.where(few, n, 1) * t) * -ops.expm1(-ops.where(few, 1 - n, n - 1) * t)
        spread = -ops.expm1(-mean * shortfall - n * exp_excess(log_base))
        gap = ops.where(few, -ops.expm1(-n * log_base), ops.exp(-n * log_base) * spread)
        stirling = ops.where(few, 0, shortfall / t * ops.exp(-n * t) * -ops.expm1(-mean * t))
        return [total + (between * gap + stirling) / u * (1 + squeeze), v + _STEP]

    odds = ops.exp(log_odds)
    mean, start = n * odds, frozen(0.1 / (1 + n) / (1 + odds))
    steps = (ops.log(45 / start) - ops.log(ops.minimum(n, 1)) + 4) / _STEP
    total = repeat(step, ops.where(steps < 1e4, steps, 0), [0, -3.8], [start, n, odds])[0]
    linear = n * ops.softplus(log_odds) + mean * ops.softplus(-log_odds)
    rest = ops.where(n < 1, linear, log_factorial_excess(mean))
    return ops.where(mean == 0, 0, rest + ops.where(steps < 1e4, _STEP * total, NAN))


class NegativeBinomial(Counts, SuccessProbability):
    r"""The number of failures before the ``n``-th success; ``n`` need not be whole.

    .. math:: P(x) = \frac{\Gamma(x + n)}{x! \, \Gamma(n)} p^n (1 - p)^x

    Give ``n`` and exactly one of ``p``, ``logit`` and ``log_mean``, or use
    :meth:`from_mean_dispersion`. ``log_mean`` suits a regression or a network: its scores and
    gradients stay exact where the mean itself would underflow.

    >>> print(f"{D.NegativeBinomial.from_mean_dispersion(4, 0.5).variance.item():.4f}")
    12.0000
    >>> D.NegativeBinomial(3, log_mean=-200).log_prob(1).item()
    -200.0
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
    mu = parameter(constraints.nonnegative, "The mean.", otherwise=_mean)
    log_mean = parameter(
        constraints.Interval(-INF, INF, "left"), "The logarithm of the mean.", otherwise=_log_mean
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
        log_mean: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        given = {"n": n, **one_of(self, p=p, logit=logit, log_mean=log_mean)}
        super().__init__(given, validate_args)

    @classmethod
    def from_mean_dispersion(
        cls,
        mean: ArrayLike = None,
        dispersion: ArrayLike = None,
        *,
        log_mean: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> "NegativeBinomial":
        """The distribution with this mean, and variance ``mean + dispersion * mean**2``.

        Give ``dispersion`` and exactly one of ``mean`` and ``log_mean``.
        """
        if dispersion is None:
            raise TypeError(f"{cls.__name__}.from_mean_dispersion needs a dispersion")
        distribution = cls.__new__(cls)
        one_of(distribution, mean=mean, log_mean=log_mean)
        centre = {"mu": mean} if log_mean is None else {"log_mean": log_mean}
        Counts.__init__(distribution, {**centre, "alpha": dispersion}, validate_args)
        return distribution

    # This is where Trainable looks for the arguments to train.
    from_mean_dispersion.__func__.arg_constraints = MappingProxyType(  # type: ignore[attr-defined]
        {"mean": mu.constraint, "dispersion": alpha.constraint, "log_mean": log_mean.constraint}
    )

    @property
    def _is_certain(self: Traced) -> Expr:
        return self.logit == INF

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
        slopes = self._slopes_of_trials(self.n, x)
        if "log_mean" in self.given:
            by_log_n = in_float64(self.n * by_n + slopes["logit"])  # cancels near the Poisson limit
            by_size = {"n": by_log_n / self.n, "alpha": -by_log_n * self.n}
            return {"log_mean": -slopes["logit"], **by_size}
        if "mu" not in self.given:
            return {"n": by_n, **slopes}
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
    def stddev(self: Traced) -> Expr:
        if "p" in self.given or "mu" in self.given:
            return ops.sqrt(in_float64(self.variance))
        return ops.exp(0.5 * in_float64(self.log_mean - self._log_p))

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.floor(ops.weighted(ops.maximum(self.n - 1, 0), self._odds_of_failure))

    @fused_property
    def entropy(self: Traced) -> Expr:
        near = _entropy(self.n, ops.minimum(-self.logit, _NEARLY_GAMMA))
        # Further out, the excess over a Gamma's entropy decays as the mass at 0 does.
        beyond, excess = -self.logit - _NEARLY_GAMMA, near - _NEARLY_GAMMA - gamma_entropy(self.n)
        return ops.where(beyond > 0, near + beyond + ops.expm1(-self.n * beyond) * excess, near)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        rate = ops.exp(log_gamma_variate(self.n, Stream(key, element)) - self.logit)
        return samplers.poisson_variate(rate, Stream(key, element, 1))
