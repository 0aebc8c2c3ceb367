"""The base of families that take a vector of class probabilities or logits."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import quietly_on
from chainprob._cache import cached_property
from chainprob.distributions._core.fused import kl_shape
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.functions import log_softmax, node_for, row_indices, safe_exp, safe_log
from chainprob.kernels import FLOAT64, INF, NAN, Expr, cast, formula, ops, relative_entropy


@formula
def _check_simplex(p: Expr, poison: Expr) -> Expr:
    return p * (1 + poison)


@formula
def _widen_simplex(p: Expr, total: Expr) -> Expr:
    return p / total


@formula
def _entropy_from_p(p: Expr) -> Expr:
    return ops.where(p == 0, 0, 0 - p * ops.log(p))


@formula
def _entropy_from_log_p(log_p: Expr) -> Expr:
    return ops.where(log_p == -INF, 0, 0 - ops.exp(log_p) * log_p)


@formula
def _kl_from_log_p(log_p: Expr, log_q: Expr) -> Expr:
    return relative_entropy(log_p, log_q)


@formula
def _kl_from_p(p: Expr, log_p: Expr, log_q: Expr) -> Expr:
    never = (log_p == -INF) & (log_q == log_q)
    unbounded = (log_q == -INF) & (log_p == log_p)
    return ops.where(never, 0, ops.where(unbounded, INF, p * (log_p - log_q)))


class ClassWeights(Parametric):
    """Holds ``p`` or ``logit``, with the classes along the last axis."""

    p = parameter(
        constraints.simplex, "The class probabilities.", otherwise=lambda d: d._checked_p()
    )
    logit = parameter(
        constraints.logits,
        "The log-probabilities, up to a constant in each row.",
        otherwise=lambda d: d.log_p,
    )

    @cached_property
    def log_p(self) -> Variable:
        """The normalised log-probabilities."""
        return self._fresh_log_p()

    def _fresh_log_p(self) -> Variable:
        if self._given_name == "logit":
            return log_softmax(self._fresh_logit())
        return safe_log(self._checked_p())

    def _fresh_logit(self) -> Variable:
        return self.logit

    @property
    def _given_name(self) -> str:
        return "p" if "p" in self._parameters.given else "logit"

    @property
    def _classes(self) -> int:
        return self._parameters.given[self._given_name].shape[-1]

    def _check_event_shapes(self) -> None:
        if not self._classes:
            shape = self._parameters.given[self._given_name].shape
            raise ValueError(
                f"{type(self).__name__}: {self._given_name} of shape {shape} has no classes"
            )

    def _in_float64(self, name: str, value: Variable) -> Variable:
        if name != "p":
            return super()._in_float64(name, value)
        with quietly_on(value.array) as xp:
            total = value.array.sum(-1, dtype=FLOAT64)
            total = xp.where(constraints.simplex.holds(value.array), total, NAN)
        return node_for(_widen_simplex).over((value, total[..., None]), dtype=FLOAT64)

    def _poison(self) -> Any:
        """0 for each row of ``p`` that is on the simplex, and NaN for the others."""
        valid = constraints.simplex.check(self.p)
        with chainer.backends.cuda.get_device_from_array(valid):
            return self.xp.where(valid, 0, NAN)[..., None]

    def _checked_p(self) -> Variable:
        if self._given_name == "logit":
            return safe_exp(self._fresh_log_p())
        return node_for(_check_simplex).over((self.p, self._poison()))

    def _entropy_of_one_draw(self) -> Variable:
        if self._given_name == "p":
            rule, weight = _entropy_from_p, self._checked_p()
        else:
            rule, weight = _entropy_from_log_p, self._fresh_log_p()
        return node_for(rule).over([weight], (*self._batch_shape, 1), 1)

    def _likeliest(self) -> Any:
        """The first most probable class, or -1 for a bad row."""
        weights = self.p if self._given_name == "p" else self._fresh_logit()
        valid = self.arg_constraints[self._given_name].check(weights)
        with chainer.backends.cuda.get_device_from_array(weights.array):
            return cast(self.xp.where(valid, weights.array.argmax(-1), -1), np.dtype(np.int64))

    def _quantile(self, q: Any) -> Any:
        """The first class of positive mass whose cdf reaches ``q``, or -1 for a bad row."""
        xp = self.xp
        with chainer.no_backprop_mode():
            p = self._checked_p().array
        cumulative = xp.cumsum(p, axis=-1, dtype=np.float64)
        total, rows = cumulative[..., -1], row_indices(xp, p.shape[:-1])
        with np.errstate(all="ignore"):
            target = xp.maximum(cast(q, np.dtype(np.float64)) * total, 5e-324)
        # Bisect every row at once: log2(classes) steps, and no (draws, classes) array.
        label, last = xp.zeros(q.shape, np.int64), self._classes - 1
        for bit in reversed(range(last.bit_length())):
            further = xp.minimum(label + (1 << bit), last)
            label = xp.where(cumulative[(*rows, further - 1)] < target, further, label)
        return xp.where(total == total, label, -1)


def kl_between_classes(p: ClassWeights, q: ClassWeights) -> Variable:
    """The divergence of one draw."""
    if p._classes != q._classes:
        raise ValueError(f"kl_divergence: p has {p._classes} classes but q has {q._classes}")
    shape = (*kl_shape(p, q), 1)
    logs = p._fresh_log_p(), q._fresh_log_p()
    if p._given_name == q._given_name == "logit":
        return node_for(_kl_from_log_p).over(logs, shape, 1, p._parameters.dtype)
    return node_for(_kl_from_p).over((p._checked_p(), *logs), shape, 1, p._parameters.dtype)
