"""The Kumaraswamy distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.gamma import log_relative_square
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import Expr, in_float64, log_cdf_from_hazard, log_exprel, ops


class Kumaraswamy(Scalar):
    r"""A Beta-like distribution with an elementary cdf.

    .. math:: p(x) = a b x^{a - 1} (1 - x^a)^{b - 1}, \quad 0 \le x \le 1

    >>> print(f"{D.Kumaraswamy(2, 1).cdf(0.5).item():.4f}")
    0.2500
    """

    a = parameter(constraints.positive, "The shape at 0.")
    b = parameter(constraints.positive, "The shape at 1.")

    domain = constraints.unit_interval
    support = "[0, 1]"

    def __init__(self, a: ArrayLike, b: ArrayLike, *, validate_args: bool | None = None) -> None:
        super().__init__({"a": a, "b": b}, validate_args)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        # x ** a is Beta(1, b), and a power of x shifts log(-log(x)).
        of_power = free_laws.logit_beta_one(self.b).mirrored().as_logit()
        return of_power.shifted(-ops.log(self.a)).as_log_hazard().mirrored()

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        ends = ops.weighted(self.a - 1, ops.log(x))
        ends += ops.weighted(self.b - 1, ops.log1mexp(self.a * ops.log(x)))
        return ops.log(self.a) + ops.log(self.b) + ends

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        log_x = ops.log(x)
        pull = ops.quotient(self.b - 1, abs(ops.expm1(-self.a * log_x)))
        shrink = -log_exprel(-self.a * log_x)
        by_a = ops.where(x == 0, 0, log_x + (self.b * ops.exp(shrink) - ops.expm1(shrink)) / self.a)
        by_b = ops.where(x == 1, 0, 1 / self.b + ops.log1mexp(self.a * log_x))
        by_x = ops.where(x == 0, 1 - self.b, (self.a - 1 - self.a * pull) / x)
        return {"a": by_a, "b": by_b, "x": by_x}

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self.b * ops.log1mexp(self.a * ops.log(x))

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        power = self.a * ops.log(x)
        log_hazard = ops.where(power < -40, power, ops.log(-ops.log1mexp(power)))
        return log_cdf_from_hazard(ops.log(self.b) + log_hazard)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return ops.exp(ops.log1mexp(ops.log1p(-x) / self.b) / self.a)

    def _log_moment(self: Traced, order: int) -> Expr:
        t = order / in_float64(self.a)
        # It is symmetric in t and b, and cancels least with the smaller as the step.
        less, more = ops.where(t < self.b, t, self.b), ops.where(t < self.b, self.b, t)
        return ops.lgamma(1 + less) - ops.lgamma_difference(1 + more, less)

    @fused_property
    def mean(self: Traced) -> Expr:
        return ops.exp(self._log_moment(1))

    @fused_property
    def stddev(self: Traced) -> Expr:
        first, second = self._log_moment(1), self._log_moment(2)
        gap = second - 2 * first
        gap = ops.rarely(gap < 0.01 * (1 - first), log_relative_square(1 / self.a, self.b), gap)
        return ops.exp(0.5 * second) * ops.sqrt(-ops.expm1(-gap))

    @fused_property
    def mode(self: Traced) -> Expr:
        a, b = self.a, self.b
        peak = ops.power((a - 1) / (a - 1 + a * (b - 1)), 1 / a)
        return ops.where((a > 1) & (b > 1), peak, ops.where((a == 1) & (b == 1), 0.5, a > b))

    @fused_property
    def entropy(self: Traced) -> Expr:
        a, b = self.a, self.b
        return 1 - 1 / b + (1 - 1 / a) * ops.digamma_difference(1, b) - ops.log(a) - ops.log(b)
