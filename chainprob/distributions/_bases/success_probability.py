"""The base of scalar families that take a probability or its logit."""

from chainprob import constraints
from chainprob.distributions._bases.scalar import Scalar
from chainprob.distributions._core.fused import Traced
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import Expr, ops, relative_entropy


class SuccessProbability(Scalar):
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

    def _slopes_of_trials(self: Traced, successes: Expr, failures: Expr) -> dict[str, Expr]:
        """The derivatives of ``successes * log(p) + failures * log(1 - p)``."""
        by_p = ops.quotient(successes, self.p) - ops.quotient(failures, self._q)
        return {"p": by_p, "logit": successes * self._q - failures * self.p}

    @property
    def _shares(self: Traced) -> tuple[Expr, Expr, Expr, Expr]:
        return self.p, self._q, self._log_p, self._log_q


def kl_of_one_trial(p: Traced, q: Traced) -> Expr:
    return relative_entropy(p._log_p, q._log_p) + relative_entropy(p._log_q, q._log_q)
