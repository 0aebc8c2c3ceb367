"""The discrete uniform distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.counts import INTEGERS, FiniteCounts, lenient
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, Stream, in_float64, ops, precise_log_ratio, samplers


class DiscreteUniform(FiniteCounts):
    r"""Equal mass on each whole number between two bounds, both included.

    .. math:: P(x) = \frac{1}{h - l + 1}, \quad x = l, \dots, h

    It is SciPy's ``randint(low, high + 1)``. The mode is taken to be the midpoint, rounded down.

    >>> D.DiscreteUniform(1, 8).cdf([0, 2, 8]).array.tolist()
    [0.0, 0.25, 1.0]
    """

    low = parameter(INTEGERS, "The least value.")
    high = parameter(INTEGERS, "The greatest value.")

    _at_most = (("low", "high"),)
    support = "{low, ..., high}"

    def __init__(
        self, low: ArrayLike, high: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"low": low, "high": high}, validate_args)

    @property
    def domain(self) -> constraints.Interval:
        return constraints.Interval(self.low, self.high, integer=True)

    @property
    def _size(self: Traced) -> Expr:
        return (in_float64(self.high) - self.low) + 1

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return 0 - ops.log(self._size)

    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return (x - self.low + 1) / self._size

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return (self.high - x) / self._size

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return precise_log_ratio(x - self.low + 1, self._size)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return precise_log_ratio(self.high - x, self._size)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        reached = ops.maximum(-ops.floor(-lenient(x) * self._size), 1)
        return ops.where(x == 1, self.high, self.low + (reached - 1))

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.low + 0.5 * (self._size - 1)

    @fused_property
    def variance(self: Traced) -> Expr:
        return (self._size - 1) * (self._size + 1) / 12

    @fused_property
    def mode(self: Traced) -> Expr:
        return ops.floor(self.mean)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log(self._size)

    def _count_from(self: Traced, key: Expr, element: Expr) -> Expr:
        return self.low + ops.floor(samplers.uniforms(Stream(key, element))[0] * self._size)


@register_kl(DiscreteUniform, DiscreteUniform)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    uncovered = (p.low < q.low) | (p.high > q.high)
    return ops.where(uncovered, INF, precise_log_ratio(q._size, p._size))
