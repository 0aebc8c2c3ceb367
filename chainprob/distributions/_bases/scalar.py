"""What the library's scalar families share."""

from typing import Any, ClassVar

from chainer import Variable

from chainprob import constraints
from chainprob._random import Noise
from chainprob.distributions._bases.at_points import AtPoints
from chainprob.distributions._core.fused import (
    Traced,
    fused,
    fused_property,
)
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, Shape, formula, frozen, in_float64, ops


class Scalar(AtPoints):
    """A subclass defines the two log tails, ``icdf``, and one of ``variance`` and ``stddev``.

    Unless it says otherwise, it draws by inverting the cdf.
    """

    has_rsample = True
    _zero_scales: ClassVar = {"scale": 0.0}

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return ops.exp(self.log_cdf(x))

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return ops.exp(self.log_survival_function(x))

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.stddev**2

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.sqrt(in_float64(self.variance))  # the variance alone could overflow

    def _mass_at(self: Traced, x: Expr) -> Expr:
        return ops.exp(self.log_prob(x))

    def _inside(self: Traced, x: Expr) -> Expr:
        """Keep a draw from rounding onto 0, 1 or infinity, where its score could be infinite."""
        low, high = self.domain.low, self.domain.high
        least: Any = -ops.limit("max")
        most: Any = ops.limit("max")
        if not isinstance(low, Expr) and low == 0 and not self.domain.discrete:
            least = ops.limit("tiny")
            most = 1 - ops.limit("epsneg") if not isinstance(high, Expr) and high == 1 else most
        return ops.clip(x, least, most)

    def _below_computed_top(self: Traced, x: Expr) -> Expr:
        """Keep a draw from rounding past an upper bound that is itself rounded."""
        low, high = self.domain.low, self.domain.high
        margin = frozen(ops.limit("eps") * (abs(high) + 4 * (high - low)))
        return ops.where(high < INF, ops.maximum(ops.minimum(x, high - margin), low), x)

    @fused
    def _from_uniform(self: Traced, uniform: Expr) -> Expr:
        return self._inside(self.icdf(in_float64(uniform)))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        x = self._from_uniform(noise.uniform(shape))
        return x if self.has_rsample else Variable(x.array, requires_grad=False)


class _mean_parameter(parameter):
    """Read from outside a formula it is the moment, which has the whole batch shape."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else instance._whole_mean


class GivenMean(Scalar):
    """A family of which the mean is a parameter."""

    mean = _mean_parameter(constraints.positive, r"The mean, :math:`\mu`.")

    @fused_property
    def _whole_mean(self: Traced) -> Expr:
        return self.mean


def log_sum(a: Expr, b: Expr) -> Expr:
    """``log(exp(a) + exp(b))``."""
    return ops.where(
        a > b, a + ops.softplus(b - a), ops.where(a == -INF, b, b + ops.softplus(a - b))
    )


def log_tail(log_near: Expr, log_far: Expr) -> Expr:
    """The near tail. Close to 1 it is known best from the far one, which is then small."""
    return ops.where(log_far < -1, ops.log1mexp(log_far), log_near)


@formula
def tail_given_far(near: Expr, far: Expr) -> Expr:
    """The same for tails that are sums over classes or components."""
    return ops.where(far < 0.5, 1 - far, near)


@formula
def log_tail_given_far(log_near: Expr, far: Expr) -> Expr:
    return ops.where(far < 0.5, ops.log1p(-far), log_near)
