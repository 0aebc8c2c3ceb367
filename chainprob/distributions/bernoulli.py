"""The Bernoulli distribution."""

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise, as_int64
from chainprob.distributions._bases.success_probability import SuccessProbability, kl_of_one_trial
from chainprob.distributions._core.fused import Traced, fused, fused_kl, fused_property
from chainprob.distributions._core.parametric import one_of
from chainprob.distributions._core.ranked import fused_crps
from chainprob.functions import BernoulliLogProb, check_extreme_grad, without_slope_at_zero
from chainprob.kernels import INF, Expr, Shape, in_float64, ops


class Bernoulli(SuccessProbability):
    r"""The distribution of one coin flip.

    .. math:: P(x) = p^x (1 - p)^{1 - x}

    Give exactly one of ``p`` and ``logit``.

    Args:
        binary_check: Score any ``x`` but 0 and 1 as ``-inf``. Without it ``x`` may be fractional.
        extreme_grad: The gradient of ``log_prob`` at an infinite logit or a refused ``x``:
            ``"nan"``, as in Chainer, or ``"limit"``.

    >>> D.Bernoulli(logit=[-100, 0]).log_prob(1).array
    array([-100.       ,   -0.6931472], dtype=float32)
    """

    domain = constraints.binary
    support = "{0, 1}"
    has_rsample = False

    def __init__(
        self,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        binary_check: bool = False,
        extreme_grad: str = "nan",
        *,
        validate_args: bool | None = None,
    ) -> None:
        check_extreme_grad(extreme_grad)
        super().__init__(one_of(self, p=p, logit=logit), validate_args)
        self.binary_check, self.extreme_grad = binary_check, extreme_grad

    @property
    def params(self) -> dict[str, Variable]:
        return {"logit": self.logit}

    def _score(self, x: ArrayLike, summed_axes: int) -> Variable:
        d, x = self._read_data(x, "log_prob")
        ((name, value),) = d._parameters.variables().items()
        node = BernoulliLogProb(self.binary_check, self.extreme_grad, given=name)
        return node.over((value, x), self._batch_shape, summed_axes)

    def log_prob(self, x: ArrayLike) -> Variable:
        return self._score(x, 0)

    def _summed_log_prob(self, x: ArrayLike, ndim: int) -> Variable:
        if type(self).log_prob is not Bernoulli.log_prob:
            return super()._summed_log_prob(x, ndim)
        total = self._score(x, ndim)
        # The gradient by a logit follows its own rules at -inf.
        return total if "logit" in self._parameters.given else without_slope_at_zero(total)

    def _strict(self) -> Any:
        other = self._with(self._parameters, self._batch_shape)
        other.binary_check = True
        return other

    def prob(self, x: ArrayLike) -> Variable:
        """``x * p + (1 - x) * (1 - p)``, as in Chainer."""
        return self._checked_prob(x) if self.binary_check else self._prob(x)

    @fused
    def _prob(self: Traced, x: Expr) -> Expr:
        return x * self.p + (1 - x) * self._q

    @fused
    def _checked_prob(self: Traced, x: Expr) -> Expr:
        return ops.where((x != 0) & (x != 1) & (x == x), 0, self._prob(x))

    def _mass_at(self: Traced, x: Expr) -> Expr:
        return self._checked_prob(x)

    # The edges of the support are added to these four, which leaves only 0 <= x < 1.
    @fused
    def cdf(self: Traced, x: Expr) -> Expr:
        return in_float64(self._q)

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return self._log_q

    @fused
    def survival_function(self: Traced, x: Expr) -> Expr:
        return self.p

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return self._log_p

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        at_top = (x == 1) & (self._log_p > -INF)
        # A level that was rounded from the cdf at 0 counts as reached.
        return (
            (x * (1 - 0.5 * ops.limit("eps")) > in_float64(self._q))
            | at_top
            | (self._log_q == -INF)
        )

    @fused_crps
    def crps(self: Traced, x: Expr) -> Expr:
        return x * self._q**2 + (1 - x) * self.p**2

    crps.partials(lambda self, x: {"x": self._q - self.p})

    @fused_property
    def mean(self: Traced) -> Expr:
        return self.p

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.logit > 0

    @fused_property
    def variance(self: Traced) -> Expr:
        return self.p * self._q

    @fused_property
    def stddev(self: Traced) -> Expr:
        if "p" in self.given:
            return ops.sqrt(self.variance)
        return ops.exp(0.5 * (self._log_p + self._log_q))

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 0 - (ops.weighted(self.p, self._log_p) + ops.weighted(self._q, self._log_q))

    @entropy.partials
    def _(self: Traced) -> dict[str, Expr]:
        by_p = ops.where(ops.isinf(self.logit), 0, -self.logit)
        return {"p": by_p, "logit": by_p * self.p * self._q}

    def enumerate_support(self, expand: bool = True) -> Variable:
        """0 and 1 along a new first axis; without ``expand``, the batch axes have length 1."""
        return self._enumerated(np.arange(2), expand)

    @fused
    def _flip(self: Traced, uniform: Expr) -> Expr:
        return in_float64(uniform) < self.p

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with chainer.no_backprop_mode():
            return as_int64(self._flip(noise.uniform(shape)).array)


@register_kl(Bernoulli, Bernoulli)
@fused_kl
def _kl_bernoulli_bernoulli(p: Traced, q: Traced) -> Expr:
    return kl_of_one_trial(p, q)


@_kl_bernoulli_bernoulli.partials
def _(p: Traced, q: Traced) -> tuple[dict[str, Any], dict[str, Any]]:
    gap = ops.where(ops.isinf(p.logit), 0, p.logit - q.logit)
    by_p = {"p": gap, "logit": p.p * p._q * gap}
    by_q = {
        "p": ops.quotient(p._q, q._q) - ops.quotient(p.p, q.p),
        "logit": q.p * p._q - p.p * q._q,
    }
    infinite = ((q._log_p == -INF) & (p._log_p > -INF)) | ((q._log_q == -INF) & (p._log_q > -INF))
    return (
        {name: ops.where(infinite, 0, slope) for name, slope in by_p.items()},
        {name: ops.where(infinite, 0, slope) for name, slope in by_q.items()},
    )
