"""The beta-binomial distribution."""

from collections.abc import Callable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.counts import Trials
from chainprob.distributions._bases.scalar import log_tail
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    Expr,
    Stream,
    in_float64,
    log_gamma_variate,
    log_polya_part,
    log_polya_whole,
    number,
    ops,
    repeat,
    samplers,
)


def _log_mass(x: Expr, n: Expr, a: Expr, b: Expr) -> Expr:
    parts = log_polya_part(x, a, n, a + b) + log_polya_part(n - x, b, n, a + b)
    return in_float64(parts + log_polya_whole(n, a + b))


def _log_step(x: Expr, n: Expr, a: Expr, b: Expr) -> Expr:
    """The log-mass at ``x + 1`` less that at ``x``."""
    return ops.log((n - x) / (x + 1) * ((x + a) / (n - x - 1 + b)))


def _log_mass_from(first: Expr, n: Expr, a: Expr, b: Expr) -> Expr:
    """The log-probability of ``first`` or more."""

    def step(total: Expr, term: Expr, x: Expr, *rest: Expr) -> list[Expr]:
        term = term + _log_step(x, *rest)
        return [total + ops.softplus(term - total), term, x + 1]

    start = _log_mass(first, n, a, b)
    steps = ops.where(first > 0, n - first, 0)  # the edges of the support decide the others
    return repeat(step, steps, [start, start, first], [n, a, b])[0]


def beta_binomial_average(value: Callable[..., Expr], n: Expr, a: Expr, b: Expr) -> Expr:
    """The mean of ``value(x, log_mass, n, a, b)`` over a beta-binomial ``x``."""

    def step(total: Expr, log_mass: Expr, x: Expr, *fixed: Expr) -> list[Expr]:
        log_mass = log_mass + _log_step(x, *fixed)
        return [total + ops.exp(log_mass) * value(x + 1, log_mass, *fixed), log_mass, x + 1]

    zero = number(0)
    start = _log_mass(zero, n, a, b)
    return repeat(step, n, [ops.exp(start) * value(zero, start, n, a, b), start, 0], [n, a, b])[0]


class BetaBinomial(Trials):
    r"""Successes in ``n`` trials whose common probability is a Beta(a, b) draw.

    .. math:: P(x) = \binom{n}{x} \frac{B(x + a, n - x + b)}{B(a, b)}

    The cdf, its inverse and the entropy are sums, so their cost grows with ``n``.

    >>> print(f"{D.BetaBinomial(4, 1, 1).prob(2).item():.4f}")
    0.2000
    """

    a = parameter(constraints.positive, "The prior count of successes.")
    b = parameter(constraints.positive, "The prior count of failures.")

    def __init__(
        self, n: ArrayLike, a: ArrayLike, b: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"n": n, "a": a, "b": b}, validate_args)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_mass(x, self.n, self.a, self.b)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        whole = ops.digamma_difference(in_float64(self.a) + self.b, self.n)
        by_a, by_b = ops.digamma_difference(self.a, x), ops.digamma_difference(self.b, self.n - x)
        return {"a": by_a - whole, "b": by_b - whole}

    def _log_tails(self: Traced, x: Expr) -> tuple[Expr, Expr]:
        n, a, b = self.n, self.a, self.b
        return _log_mass_from(n - x, n, b, a), _log_mass_from(x + 1, n, a, b)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        below, above = self._log_tails(x)
        return log_tail(below, above)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        below, above = self._log_tails(x)
        return log_tail(above, below)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.n * (self.a / (self.a + self.b))

    @fused_property
    def variance(self: Traced) -> Expr:
        total = self.a + self.b
        return self.mean * (self.b / total) * ((total + self.n) / (total + 1))

    @fused_property
    def mode(self: Traced) -> Expr:
        n, a, b = self.n, self.a, self.b
        peak = ops.minimum(ops.floor((n + 1) * (a - 1) / (a + b - 2)), n)
        return ops.where((a > 1) & (b > 1), peak, ops.where(a > b, n, 0))

    @fused_property
    def entropy(self: Traced) -> Expr:
        return beta_binomial_average(lambda x, log_mass, *_: 0 - log_mass, self.n, self.a, self.b)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        logit = log_gamma_variate(self.a, Stream(key, element))
        logit -= log_gamma_variate(self.b, Stream(key, element, 1))
        rarer = samplers.binomial_variate(self.n, ops.sigmoid(-abs(logit)), Stream(key, element, 2))
        return ops.where(logit > 0, self.n - rarer, rarer)
