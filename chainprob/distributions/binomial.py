"""The binomial distribution."""

from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.counts import Trials, binomial_average
from chainprob.distributions._bases.success_probability import SuccessProbability, kl_of_one_trial
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import one_of
from chainprob.kernels import INF, Expr, Stream, log_beta_cdf, log_binomial_kernel, ops, samplers


class Binomial(Trials, SuccessProbability):
    r"""The number of successes in ``n`` trials.

    .. math:: P(x) = \binom{n}{x} p^x (1 - p)^{n - x}

    Give ``n`` and exactly one of ``p`` and ``logit``.

    >>> print(f"{D.Binomial(4e6, logit=-7).log_prob(3650).item():.4f}")
    -5.0244
    """

    def __init__(
        self,
        n: ArrayLike,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"n": n, **one_of(self, p=p, logit=logit)}, validate_args)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        # At either end one product keeps the digits of a log-probability near 0.
        ends = ops.weighted(self.n, ops.where(x == 0, self._log_q, self._log_p))
        between = log_binomial_kernel(x, self.n - x, *self._shares)
        return ops.where((x == 0) | (x == self.n), ends, between)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return self._slopes_of_trials(x, self.n - x)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.where(x == 0, self.n * self._log_q, log_beta_cdf(self.n - x, x + 1, -self.logit))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return log_beta_cdf(x + 1, self.n - x, self.logit)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.n * self.p

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.n * self.p * self._q

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.minimum(ops.floor((self.n + 1) * self.p), self.n)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return binomial_average(
            lambda x, log_mass, n: 0 - log_mass, self.n, self._log_p, self._log_q
        )

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        # Counting the rarer outcome keeps a probability near 1 from rounding to it.
        rarer = samplers.binomial_variate(
            self.n, ops.minimum(self.p, self._q), Stream(key, element)
        )
        return ops.where(self.logit > 0, self.n - rarer, rarer)


@register_kl(Binomial, Binomial)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    def fewer_ways(x: Expr, log_mass: Expr, n: Expr, extra: Expr) -> Expr:
        return ops.lgamma_difference(n - x + 1, extra) - ops.lgamma_difference(n + 1, extra)

    extra, same_trials = q.n - p.n, ops.weighted(p.n, kl_of_one_trial(p, q))
    ways = binomial_average(fewer_ways, p.n, p._log_p, p._log_q, [ops.maximum(extra, 0)])
    more_trials = ops.where(
        p._log_p == -INF,
        -ops.weighted(q.n, q._log_q),
        ops.where(extra < 0, INF, same_trials + ways - extra * q._log_q),
    )
    unequal = ops.where(p._log_q == -INF, -q.log_prob(p.n), more_trials)
    return ops.rarely(extra != 0, unequal, same_trials)
