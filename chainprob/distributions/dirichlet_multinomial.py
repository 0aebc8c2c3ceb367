"""The Dirichlet-multinomial distribution."""

import chainer
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.constraints import CountVectors, count
from chainprob.distributions._bases.concentrations import Concentrations, total_of
from chainprob.distributions._bases.count_vectors import as_count_draws, count_penalty, split_trials
from chainprob.distributions._bases.vectors import column, penalised
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions.beta_binomial import beta_binomial_average
from chainprob.functions import safe_exp
from chainprob.kernels import Expr, Shape, formula, log_polya_part, log_polya_whole, ops


@formula(float64=True, n=count)
def _term(alpha: Expr, total: Expr, x: Expr, n: Expr, part: Expr) -> Expr:
    return log_polya_part(x, alpha, n, total) + part * log_polya_whole(n, total)


_term.partials(
    lambda alpha, total, x, n, part: (
        ops.digamma_difference(alpha, x),
        -part * ops.digamma_difference(total, n),
        0,
        0,
        0,
    )
)


@formula(n=count)
def _dirichlet_multinomial_log_prob(
    alpha: Expr, total: Expr, x: Expr, n: Expr, part: Expr, penalty: Expr
) -> Expr:
    return penalised(_term(alpha, total, x, n, part), penalty, total)


@formula(float64=True, n=count)
def _dirichlet_multinomial_mean(alpha: Expr, total: Expr, n: Expr) -> Expr:
    return n * (alpha / total)


@formula(float64=True, n=count)
def _dirichlet_multinomial_covariance(
    row: Expr, other: Expr, same: Expr, total: Expr, rest: Expr, n: Expr
) -> Expr:
    second = ops.where(same != 0, rest, -other)
    return n * (row / total) * (second / total) * ((total + n) / (total + 1))


@formula
def _dirichlet_multinomial_variance(alpha: Expr, total: Expr, rest: Expr, n: Expr) -> Expr:
    return _dirichlet_multinomial_covariance(alpha, alpha, 1, total, rest, n)


@formula(n=count)
def _dirichlet_multinomial_entropy(alpha: Expr, total: Expr, n: Expr, part: Expr) -> Expr:
    def share(x: Expr, log_mass: Expr, n: Expr, a: Expr, b: Expr) -> Expr:
        return log_polya_part(x, a, n, a + b)

    # Each count alone is beta-binomial, unless its class is the only one.
    own = beta_binomial_average(share, n, alpha, total - alpha)
    own = ops.where(total == alpha, log_polya_part(n, alpha, n, total), own)
    return -own - part * log_polya_whole(n, total)


class DirichletMultinomial(Concentrations):
    r"""Counts of ``n`` trials whose common class probabilities are a Dirichlet draw.

    .. math:: P(x) = \frac{n! \, \Gamma(\alpha_0)}{\Gamma(n + \alpha_0)}
        \prod_i \frac{\Gamma(x_i + \alpha_i)}{x_i! \, \Gamma(\alpha_i)}

    >>> print(f"{D.DirichletMultinomial(2, [1, 1, 1]).prob([0, 1, 1]).item():.4f}")
    0.1667
    """

    n = parameter(count, "The number of trials.")

    support = "counts that sum to n"
    has_rsample = False

    def __init__(
        self, n: ArrayLike, alpha: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"n": n, "alpha": alpha}, validate_args)

    @property
    def domain(self) -> constraints.Constraint:
        return CountVectors(self.n.array)

    def _trials(self) -> Variable:
        return column(Variable(self.n.array, requires_grad=False))

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        rest = x.array, d._trials(), d._class_share(), count_penalty(x, d.n.array)
        return d._each(_dirichlet_multinomial_log_prob, d.alpha, total_of(d.alpha), *rest, summed=1)

    @property
    def mean(self) -> Variable:
        return self._each(
            _dirichlet_multinomial_mean, self.alpha, total_of(self.alpha), self._trials()
        )

    @property
    def variance(self) -> Variable:
        return self._each(
            _dirichlet_multinomial_variance, self.alpha, *self._total_and_rest(), self._trials()
        )

    @property
    def covariance(self) -> Variable:
        return self._each_pair(
            _dirichlet_multinomial_covariance, self.alpha, *self._total_and_rest(), self._trials()
        )

    @property
    def entropy(self) -> Variable:
        operands = self.alpha, total_of(self.alpha), self._trials(), self._class_share()
        return self._each(_dirichlet_multinomial_entropy, *operands, summed=1)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            p, n = safe_exp(self._log_shares(shape, noise)).array, self.n.array
        return as_count_draws(split_trials(n, p, shape, noise), n, p, self._parameters.dtype)
