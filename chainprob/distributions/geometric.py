"""The geometric distribution."""

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob.distributions._bases.success_probability import SuccessProbability, kl_of_one_trial
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.kernels import INF, Expr, in_float64, log1p_over_x, log_cdf_from_hazard, ops


class Geometric(SuccessProbability):
    r"""The number of the trial that first succeeds, counting from 1.

    .. math:: P(x) = p (1 - p)^{x - 1}

    Give exactly one of ``p`` and ``logit``.

    >>> D.Geometric(1).log_prob([0, 1]).array.tolist()
    [-inf, 0.0]
    """

    p = parameter(
        constraints.Interval(0, 1, "right"),
        "The probability of success.",
        otherwise=lambda d: ops.sigmoid(d.logit),
    )
    logit = parameter(
        constraints.Interval(-INF, INF, "right"),
        "The log-odds of success.",
        otherwise=lambda d: ops.logit(d.p),
    )

    domain = constraints.Interval(1, INF, "left", integer=True)
    support = "positive integer"
    has_rsample = False

    def __init__(
        self, p: ArrayLike = None, logit: ArrayLike = None, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(one_of(self, p=p, logit=logit), validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"p": self.p}

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return self._log_p + ops.weighted(x - 1, self._log_q)

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        return self._slopes_of_trials(1, x - 1)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return x * self._log_q

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return ops.rarely(
            self.p < 1e-30,
            log_cdf_from_hazard(ops.log(x) + self._log_p),
            ops.log1mexp(x * self._log_q),
        )

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        trials = ops.log1p(-in_float64(x)) / self._log_q
        # A level that was rounded from an exact cdf value counts as reached.
        whole = -ops.floor(-trials * (1 - ops.minimum(8 * ops.limit("eps"), 1e-6)))
        return ops.where(self._log_q == -INF, 1, ops.maximum(whole, 1))

    @fused_property
    def mean(self: Traced) -> Expr:
        return 1 / self.p

    @fused_property
    def stddev(self: Traced) -> Expr:
        return ops.sqrt(self._q) / self.p

    @fused_property
    def mode(self: Traced) -> Expr:
        return 1 + 0 * self.p

    @fused_property
    def entropy(self: Traced) -> Expr:
        per_success = ops.where(self.p < 0.5, log1p_over_x(-self.p), -self._log_q / self.p)
        return ops.where(self._q == 0, 0, self._q * per_success) - self._log_p


@register_kl(Geometric, Geometric)
@fused_kl
def _kl(p: Traced, q: Traced) -> Expr:
    return kl_of_one_trial(p, q) / in_float64(p.p)
