"""The Skellam distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.counts import INTEGERS, Counts, summed_entropy
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import (
    INF,
    Expr,
    Stream,
    formula,
    in_float64,
    log_gamma_cdf,
    log_gamma_sf,
    log_peaked_sum,
    log_poisson_mass,
    ops,
    samplers,
)


def _peak(gap: Expr, lam1: Expr, lam2: Expr) -> tuple[Expr, Expr]:
    """The centre and the spread of the smaller count, given that the other is ``gap`` more."""
    middle = ops.sqrt(lam1) * ops.sqrt(lam2)
    ratio = 0.5 * gap / middle
    share = 1 / (ratio + ops.sqrt(1 + ratio * ratio))
    return middle * share, ops.sqrt(middle * share / (1 + share * share))


@formula
def _log_mass(x: Expr, lam1: Expr, lam2: Expr) -> Expr:
    def log_term(j: Expr, gap: Expr, a: Expr, log_a: Expr, b: Expr, log_b: Expr) -> Expr:
        return log_poisson_mass(j + gap, a, log_a) + log_poisson_mass(j, b, log_b)

    a, b = ops.where(x < 0, lam2, lam1), ops.where(x < 0, lam1, lam2)
    fixed = [abs(x), a, ops.log(a), b, ops.log(b)]
    return log_peaked_sum(log_term, *_peak(abs(x), lam1, lam2), (0, INF), fixed)


def _is_upper(x: Expr, lam1: Expr, lam2: Expr) -> Expr:
    return x + 0.5 > lam1 - lam2


@formula
def _log_far_tail(x: Expr, lam1: Expr, lam2: Expr) -> Expr:
    """A sum over the smaller count, of its mass times a tail of the larger."""

    def log_term(j: Expr, gap: Expr, beyond: Expr, log_a: Expr, b: Expr, log_b: Expr) -> Expr:
        k = j + gap + 0.5
        tail = ops.where(beyond > 0, log_gamma_cdf(k, log_a), log_gamma_sf(k, log_a))
        return log_poisson_mass(j, b, log_b) + tail

    a, b = ops.where(x < 0, lam2, lam1), ops.where(x < 0, lam1, lam2)
    gap, beyond = abs(x + 0.5), ops.where(_is_upper(x, lam1, lam2), x >= 0, x < 0)
    fixed = [gap, beyond, ops.log(a), b, ops.log(b)]
    return log_peaked_sum(log_term, *_peak(gap, lam1, lam2), (0, INF), fixed)


@_log_far_tail.partials
def _(x: Expr, lam1: Expr, lam2: Expr) -> tuple[Expr | int, ...]:
    sign, tail = ops.where(_is_upper(x, lam1, lam2), 1, -1), _log_far_tail(x, lam1, lam2)
    rising, falling = (ops.exp(_log_mass(at, lam1, lam2) - tail) for at in (x, x + 1))
    return 0, sign * rising, -sign * falling


class Skellam(Counts):
    r"""The difference of two independent Poisson counts.

    .. math:: P(x) = e^{-\lambda_1 - \lambda_2} \left(\frac{\lambda_1}{\lambda_2}\right)^{x / 2}
        I_{|x|}\left(2 \sqrt{\lambda_1 \lambda_2}\right)

    >>> print(f"{D.Skellam(1.6, 1.1).survival_function(0).item():.4f}")
    0.4896
    """

    lam1 = parameter(constraints.positive, "The mean of the count that is added.")
    lam2 = parameter(constraints.positive, "The mean of the count that is subtracted.")

    domain = INTEGERS
    support = "integer"

    def __init__(
        self, lam1: ArrayLike, lam2: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"lam1": lam1, "lam2": lam2}, validate_args)

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return _log_mass(x, self.lam1, self.lam2)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        far = _log_far_tail(x, self.lam1, self.lam2)
        return ops.where(_is_upper(x, self.lam1, self.lam2), ops.log1mexp(far), far)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        far = _log_far_tail(x, self.lam1, self.lam2)
        return ops.where(_is_upper(x, self.lam1, self.lam2), far, ops.log1mexp(far))

    def _below_quantile(self: Traced, q: Expr) -> Expr:
        depth = -ops.log(q)  # by Bernstein's inequality
        return ops.floor(self.mean - self.stddev * ops.sqrt(2 * depth) - depth)

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.lam1 - self.lam2

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.lam1 + self.lam2

    @fused_property
    def mode(self: Traced) -> Expr:
        below = ops.floor(in_float64(self.mean))
        return below + (self.log_prob(below + 1) > self.log_prob(below))

    @fused_property
    def entropy(self: Traced) -> Expr:
        return summed_entropy(_log_mass, self, [self.lam1, self.lam2])

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        added = samplers.poisson_variate(self.lam1, Stream(key, element))
        return added - samplers.poisson_variate(self.lam2, Stream(key, element, 1))
