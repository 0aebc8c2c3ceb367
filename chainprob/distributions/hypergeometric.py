"""The hypergeometric distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.counts import FiniteCounts, summed_entropy
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    Expr,
    Stream,
    formula,
    in_float64,
    iterate,
    log_hypergeometric_mass,
    number,
    ops,
    samplers,
)


@formula(float64=True)
def _log_mass(x: Expr, total: Expr, successes: Expr, draws: Expr) -> Expr:
    low, high = ops.maximum(draws - (total - successes), 0), ops.minimum(successes, draws)
    value = ops.where(low == high, 0, log_hypergeometric_mass(x, total, successes, draws))
    return ops.where((x < low) | (x > high), -INF, ops.minimum(value, 0))


def _log_mass_from(first: Expr, total: Expr, successes: Expr, draws: Expr) -> Expr:
    """The log-probability of ``first`` or more, where that is past the mean."""

    def step(
        sum_: Expr, term: Expr, x: Expr, successes: Expr, draws: Expr, spare: Expr
    ) -> list[Expr]:
        term = term * ((successes - x) / (x + 1) * ((draws - x) / (spare + x + 1)))
        return [sum_ + term, term, x + 1]

    start = _log_mass(first, total, successes, draws)
    state, fixed = [number(1), start > -INF, first], [successes, draws, total - successes - draws]
    sum_ = iterate(step, state, fixed, lambda sum_, term, *_: term > 1e-18 * sum_, 2**31 - 1)[0]
    return start + ops.log(sum_)


class Hypergeometric(FiniteCounts):
    r"""Successes among draws without replacement.

    .. math:: P(x) = \frac{\binom{K}{x} \binom{N - K}{n - x}}{\binom{N}{n}}

    The cdf and its inverse are sums, whose cost grows with the standard deviation.

    >>> print(f"{D.Hypergeometric(52, 4, 5).prob(2).item():.4f}")
    0.0399
    """

    total = parameter(constraints.count, "The size of the population, :math:`N`.")
    successes = parameter(constraints.count, "How many of them are successes, :math:`K`.")
    draws = parameter(constraints.count, "How many of them are drawn, :math:`n`.")

    _at_most = (("successes", "total"), ("draws", "total"))
    support = "{max(0, draws + successes - total), ..., min(successes, draws)}"

    def __init__(
        self,
        total: ArrayLike,
        successes: ArrayLike,
        draws: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"total": total, "successes": successes, "draws": draws}, validate_args)

    @fused_property
    def _least(self: Traced) -> Expr:
        return ops.maximum(self.draws - (in_float64(self.total) - self.successes), 0)

    @fused_property
    def _most(self: Traced) -> Expr:
        return ops.minimum(self.successes, self.draws)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self._least, self._most, integer=True)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_mass(x, self.total, self.successes, self.draws)

    def _log_far_tail(self: Traced, x: Expr) -> tuple[Expr, Expr]:
        """Whether it is the upper one, and its value. The lower one is the failures' upper."""
        upper = x + 0.5 > self.mean
        first = ops.where(upper, x + 1, self.draws - x)
        counted = ops.where(upper, self.successes, self.total - self.successes)
        return upper, _log_mass_from(first, self.total, counted, self.draws)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        upper, far = self._log_far_tail(x)
        return ops.where(upper, ops.log1mexp(far), far)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        upper, far = self._log_far_tail(x)
        return ops.where(upper, far, ops.log1mexp(far))

    @fused_property
    def mean(self: Traced) -> Expr:
        mean = self.draws * ops.quotient(self.successes, self.total)
        return ops.clip(mean, self._least, self._most)  # a certain count is exact

    @fused_property
    def variance(self: Traced) -> Expr:
        total = in_float64(self.total)
        failing = ops.quotient(total - self.successes, total)
        return self.mean * failing * ((total - self.draws) / ops.maximum(total - 1, 1))

    @fused_property
    def mode(self: Traced) -> Expr:
        peak = ops.floor((self.draws + 1) * (self.successes + 1) / (self.total + 2))
        return ops.clip(peak, self._least, self._most)

    @fused_property
    def entropy(self: Traced) -> Expr:
        value = summed_entropy(_log_mass, self, [self.total, self.successes, self.draws])
        return ops.where(self._least == self._most, 0, value)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        moments, fixed = (
            (self.mean, self.variance, self.mode),
            [self.total, self.successes, self.draws],
        )
        return samplers.log_concave_variate(_log_mass, moments, Stream(key, element), fixed)
