"""The ordered logistic distribution."""

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.constraints import increasing
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions.categorical import Categorical
from chainprob.functions import node_for
from chainprob.kernels import INF, NAN, Expr, formula, ops


@formula(predictor=constraints.real)
def _log_between(predictor: Expr, lower: Expr, upper: Expr, poison: Expr) -> Expr:
    """``log(sigmoid(upper - predictor) - sigmoid(lower - predictor))``, with no cancellation."""
    tails = ops.softplus(predictor - upper) + ops.softplus(lower - predictor)
    return (ops.log1mexp(lower - upper) - tails) * (1 + poison)


class OrderedLogistic(Categorical):
    r"""The number of cutpoints that a logistic draw about ``predictor`` exceeds.

    .. math:: P(x \le k) = \operatorname{sigmoid}(c_k - \eta)

    >>> D.OrderedLogistic([-5, 0, 5], cutpoints=[-1, 1]).mode.array.tolist()
    [0, 1, 2]
    """

    predictor = parameter(constraints.real, r"The location, :math:`\eta`.")
    cutpoints = parameter(
        increasing, "The K - 1 boundaries between K classes, along the last axis."
    )

    def __init__(
        self, predictor: ArrayLike, cutpoints: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        Parametric.__init__(self, {"predictor": predictor, "cutpoints": cutpoints}, validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"predictor": self.predictor, "cutpoints": self.cutpoints}

    @property
    def _classes(self) -> int:
        return self._parameters.given["cutpoints"].shape[-1] + 1

    def _fresh_logit(self) -> Variable:
        cutpoints, xp = self.cutpoints, self.xp
        with chainer.backends.cuda.get_device_from_array(cutpoints.array):
            end = xp.full((*cutpoints.shape[:-1], 1), INF, cutpoints.dtype)
            lower, upper = F.concat([-end, cutpoints], -1), F.concat([cutpoints, end], -1)
            poison = xp.where(increasing.check(cutpoints), 0, NAN)[..., None]
        return node_for(_log_between).over((self.predictor[..., None], lower, upper, poison))
