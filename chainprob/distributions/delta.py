"""A point mass."""

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._core.ranked import fused_crps
from chainprob.kernels import INF, Expr, Shape, ops


class Delta(Scalar):
    """All the probability at one value, where ``log_prob`` is 0.

    >>> D.Delta(2).log_prob([2, 3]).array.tolist()
    [0.0, -inf]
    """

    value = parameter(constraints.real, "The only value.")

    support = "{value}"
    _rounding_moves_atoms = True

    def __init__(self, value: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"value": value}, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.value, self.value)

    # The edges of the support are all there is to these three.
    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return 0 * self.value

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return 0 * self.value

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return 0 * self.value

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.value

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        return 0 * self.value

    crps.partials(lambda self, x: {"x": 0})

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.value

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.value

    @fused_property
    def stddev(self: Traced) -> Expr:
        return 0 * self.value

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 0 * self.value

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self.expand(shape).mean


@register_kl(Delta, Delta)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return ops.where(p.value == q.value, 0, INF)
