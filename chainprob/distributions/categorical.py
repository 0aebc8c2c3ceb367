"""The categorical distribution."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.class_weights import (
    ClassWeights,
    class_mask,
    kl_between_classes,
)
from chainprob.distributions._bases.scalar import log_tail_given_far, tail_given_far
from chainprob.functions import CategoricalLogProb, Labels, Pick, logsumexp_last, node_for, safe_log
from chainprob.kernels import INF, NAN, Expr, Formula, Shape, formula, ops


@formula
def _categorical_log_prob(p: Expr, penalty: Expr, poison: Expr) -> Expr:
    impossible = ((p == 0) & (penalty == penalty)) | (penalty == -INF)
    return ops.where(impossible & (poison == 0), -INF, ops.log(p * (1 + poison)) + penalty)


@formula
def _categorical_mean(p: Expr, label: Expr) -> Expr:
    return p * label


@formula
def _categorical_shift(p: Expr, label: Expr, mode: Expr) -> Expr:
    return p * (label - mode)


@formula
def _categorical_variance(p: Expr, label: Expr, mode: Expr, shift: Expr) -> Expr:
    return p * (label - mode - shift) ** 2


def _side(name: str, *, upper: bool, absent: float) -> Formula:
    """Keeps the classes on one side of ``x``."""

    def body(weight: Expr, label: Expr, x: Expr) -> Expr:
        kept = ops.where(label > x if upper else label <= x, weight, absent)
        return ops.where((x == x) & (weight == weight), kept, NAN)

    return Formula(body, name=name)


_P_SIDES = (
    _side("categorical_cdf", upper=False, absent=0),
    _side("categorical_survival_function", upper=True, absent=0),
)
_LOG_P_SIDES = (
    _side("categorical_log_cdf", upper=False, absent=-INF),
    _side("categorical_log_survival_function", upper=True, absent=-INF),
)


@formula
def _categorical_icdf(label: Expr, q: Expr) -> Expr:
    return ops.where((q >= 0) & (q <= 1) & (label >= 0), label, NAN)


class Categorical(ClassWeights):
    r"""The distribution of one label out of :math:`0, \dots, K - 1`.

    .. math:: P(x = k) = p_k

    Give exactly one of ``p`` and ``logit``, with the classes along the last axis. A false entry
    of ``mask`` forbids its class, as a logit of ``-inf`` does, and the others share its
    probability. Each row must keep a class. Samples and the mode are int64.

    >>> policy = D.Categorical(logit=[0, 1, 5], mask=[True, True, False])
    >>> policy.log_prob([1, 2]).array, policy.mode.item()
    (array([-0.3132617,       -inf], dtype=float32), 1)
    """

    mask = class_mask()

    has_rsample = False

    def __init__(
        self,
        p: ArrayLike = None,
        *,
        logit: ArrayLike = None,
        mask: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(self._weights_from(p, logit, mask, validate_args), validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"p": self.p}

    @property
    def domain(self) -> constraints.Constraint:
        return constraints.Interval(0, self._classes - 1, integer=True)

    @property
    def support(self) -> str:
        return f"{{0, ..., {self._classes - 1}}}"

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, "log_prob")
        _arrays.broadcast_shape(
            "Categorical.log_prob", {"x": x.shape, "batch shape": d.batch_shape}
        )
        if d._given_name == "logit":
            return self._to_batch(CategoricalLogProb().apply((d._fresh_logit(), x))[0])
        p = d.p
        labels = Labels(x.array, p.shape, "Categorical.log_prob")
        (picked,) = Pick(labels).apply((p,))
        operands = picked, labels.penalty, d._poison(p)[..., 0]
        return node_for(_categorical_log_prob).over(operands, self._batch_shape)

    def _label_range(self) -> Variable:
        return _arrays.constant(np.arange(self._classes), self._parameters.device)

    def _over_classes(self, rule: Formula, weight: Variable, *rest: Any) -> Variable:
        operands = weight, self._label_range(), *rest
        return node_for(rule).over(operands, (*self._batch_shape, 1), 1, self._parameters.dtype)

    @property
    def mean(self) -> Variable:
        return self._over_classes(_categorical_mean, self._checked_p())

    @property
    def variance(self) -> Variable:
        # Measured from the mode, the mean keeps its digits even where it is nearly a label.
        p, mode = self._checked_p(), self._likeliest()[..., None]
        shift = self._over_classes(_categorical_shift, p, mode)
        return self._over_classes(_categorical_variance, p, mode, shift[..., None])

    @property
    def entropy(self) -> Variable:
        return self._entropy_of_one_draw()

    @property
    def mode(self) -> Variable:
        return self._to_batch(Variable(self._likeliest(), requires_grad=False))

    def _tail(self, x: ArrayLike, method: str, *, upper: bool, log: bool) -> Variable:
        d, x = self._read_data(x, method)
        _arrays.broadcast_shape(f"Categorical.{method}", {"x": x.shape, "batch": d.batch_shape})
        p, cut = d._checked_p(), x.array[..., None]
        # A tail near 1 is known best from the other, small one.
        far = d._over_classes(_P_SIDES[not upper], p, cut)
        if not log:
            return node_for(tail_given_far).over((d._over_classes(_P_SIDES[upper], p, cut), far))
        if "p" in d._parameters.given:
            log_near = safe_log(d._over_classes(_P_SIDES[upper], p, cut))
        else:
            kept = node_for(_LOG_P_SIDES[upper]).over((d._fresh_log_p(), d._label_range(), cut))
            log_near = logsumexp_last(kept)
        return node_for(log_tail_given_far).over((log_near, far))

    def cdf(self, x: ArrayLike) -> Variable:
        return self._tail(x, "cdf", upper=False, log=False)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._tail(x, "log_cdf", upper=False, log=True)

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._tail(x, "survival_function", upper=True, log=False)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._tail(x, "log_survival_function", upper=True, log=True)

    def icdf(self, x: ArrayLike) -> Variable:
        d, q = self._read_data(x, "icdf")
        shape = _arrays.broadcast_shape("Categorical.icdf", {"x": q.shape, "batch": d.batch_shape})
        with chainer.backends.cuda.get_device_from_array(q.array):
            label = d._quantile(d.xp.broadcast_to(q.array, shape))
        return node_for(_categorical_icdf).over((label, q), dtype=d._parameters.dtype)

    def enumerate_support(self, expand: bool = True) -> Variable:
        """Every label along a new first axis; without ``expand``, the batch axes have length 1."""
        return self._enumerated(np.arange(self._classes), expand)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with noise.context:
            return Variable(self._quantile(noise.uniform(shape)), requires_grad=False)


register_kl(Categorical, Categorical)(kl_between_classes)
