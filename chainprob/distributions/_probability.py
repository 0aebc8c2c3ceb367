"""The base of scalar families that take a probability or its logit."""

from chainprob import constraints
from chainprob.distributions._fused import ElementwiseDistribution, Traced
from chainprob.distributions._parametric import parameter
from chainprob.kernels import Expr, ops


class SuccessProbability(ElementwiseDistribution):
    """Offers formulas both outcomes' probabilities, each from the parameter that was given."""

    p = parameter(
        constraints.unit_interval,
        "The probability of success.",
        otherwise=lambda d: ops.sigmoid(d.logit),
    )
    logit = parameter(
        constraints.extended_real, "The log-odds of success.", otherwise=lambda d: ops.logit(d.p)
    )

    @property
    def _q(self: Traced) -> Expr:
        return 1 - self.p if "p" in self.given else ops.sigmoid(-self.logit)

    @property
    def _log_p(self: Traced) -> Expr:
        return ops.log(self.p) if "p" in self.given else -ops.softplus(-self.logit)

    @property
    def _log_q(self: Traced) -> Expr:
        return ops.log1p(-self.p) if "p" in self.given else -ops.softplus(self.logit)
