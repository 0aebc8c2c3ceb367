"""The log-logistic distribution."""

import math

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, horner, ops, precise_log_ratio, tanh
from chainprob.transforms import intervals

# (sin(b) - b cos(b)) / b**3 in powers of b**2, which is enough up to pi / 2.
_SINE_GAP = [(-1) ** (n + 1) * 2 * n / math.factorial(2 * n + 1) for n in range(12, 0, -1)]


class LogLogistic(Scalar):
    r"""The exponential of a logistic draw: a lifetime whose odds are a power of age.

    .. math:: p(x) = \frac{k z^{k - 1}}{s (1 + z^k)^2}, \quad z = \frac{x}{s} \ge 0

    It is SciPy's ``fisk``. The mean is infinite for :math:`k \le 1`, and the variance up to 2.

    >>> print(f"{D.LogLogistic(2, 1).cdf(3).item():.4f}")
    0.9000
    """

    k = parameter(constraints.positive, "The shape.")
    scale = parameter(constraints.positive, "The median.")

    domain = constraints.nonnegative
    support = "positive"

    def __init__(
        self, k: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        super().__init__({"k": k, "scale": scale}, validate_args)

    def _log_odds(self: Traced, x: Expr) -> Expr:
        return self.k * precise_log_ratio(x, self.scale)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        return free_laws.LOGISTIC.scaled(1 / self.k).shifted(ops.log(self.scale))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        at_zero = ops.where(self.k == 1, -ops.log(self.scale), ops.where(self.k < 1, INF, -INF))
        value = ops.log_ratio(self.k, x) + intervals.log_sigmoid_slope(self._log_odds(x))
        return ops.rarely(x == 0, at_zero, value)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        k, log_z = self.k, precise_log_ratio(x, self.scale)
        pull = tanh(0.5 * k * log_z)
        by_k = ops.where(x == 0, 0, 1 / k - log_z * pull)
        # Far below the scale, -k * pull and 1 cancel at k = 1.
        by_x = ops.where(x == 0, -2 / self.scale, (k - 1 - 2 * k * ops.sigmoid(k * log_z)) / x)
        return {"k": by_k, "scale": k * pull / self.scale, "x": by_x}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(-self._log_odds(x))

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return -ops.softplus(self._log_odds(x))

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.scale * ops.exp(ops.logit(x) / self.k)

    @fused_property
    def mean(self: Traced) -> Expr:
        k, angle = self.k, math.pi / self.k
        sine = ops.sin(ops.where(k < 2, (k - 1) * angle, angle))
        return ops.where(k > 1, self.scale * (angle / sine), INF)

    @fused_property
    def stddev(self: Traced) -> Expr:
        # Over the squared mean, the variance is tan(b) / b - 1.
        k, angle = self.k, math.pi / self.k
        share = horner(angle * angle, _SINE_GAP) / ops.sin((0.5 * k - 1) * angle)
        return ops.where(k > 2, self.mean * angle * ops.sqrt(share), INF)

    @fused_property
    def mode(self: Traced) -> Expr:
        k = self.k
        return ops.where(k > 1, self.scale * ops.exp(-ops.log1p(2 / (k - 1)) / k), 0)

    @fused_property
    def entropy(self: Traced) -> Expr:
        return ops.log_ratio(self.scale, self.k) + 2

    @property
    def _mean_log(self: Traced) -> Expr:
        return ops.log(self.scale)
