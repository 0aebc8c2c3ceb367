"""The base of families that take a vector of class probabilities or logits."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob._cache import cached_property
from chainprob.distributions._bases.observations import whole_numbers
from chainprob.distributions._core import digits
from chainprob.distributions._core.fused import kl_shape
from chainprob.distributions._core.parametric import Parametric, one_of, parameter
from chainprob.functions import log_softmax, node_for, row_indices, row_totals, safe_exp, safe_log
from chainprob.kernels import FLOAT64, INF, NAN, Expr, cast, formula, ops, relative_entropy


@formula
def _check_simplex(p: Expr, poison: Expr) -> Expr:
    return p * (1 + poison)


@formula
def _renormalised(p: Expr, total: Expr) -> Expr:
    return p / total


@formula(mask=constraints.binary)
def _allowed_p(p: Expr, mask: Expr, poison: Expr) -> Expr:
    return p * (mask + poison)


@formula(mask=constraints.binary)
def _allowed_logit(logit: Expr, mask: Expr) -> Expr:
    return ops.where((mask == 0) & (logit < INF), -INF, logit)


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


class _weights(parameter):
    """Under a mask it is no longer what the user gave, but what the mask leaves of that."""

    def _compute(self, distribution: Parametric) -> Variable:
        if "mask" not in distribution._parameters.given:
            return super()._compute(distribution)
        return digits.moment(distribution, lambda d: d._derive(self))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None and "mask" in instance._parameters.given:
            return cached_property.__get__(self, instance, owner)
        return super().__get__(instance, owner)


def class_mask() -> parameter:
    """Declare ``mask``, for a family whose constructor hands one to ``_weights_from``."""
    return parameter(
        constraints.Independent(constraints.binary, 1),
        "True or 1 for each class that is allowed. ``p`` and ``logit`` then read as what is left.",
        otherwise=lambda d: _arrays.constant(np.ones(d._classes, d._dtype), d._parameters.device),
    )


class ClassWeights(Parametric):
    """Holds ``p`` or ``logit``, and perhaps a ``mask``, with the classes along the last axis."""

    p = _weights(
        constraints.simplex, "The class probabilities.", otherwise=lambda d: d._checked_p()
    )
    logit = _weights(
        constraints.logits,
        "The log-probabilities, up to a constant in each row.",
        otherwise=lambda d: d._fresh_logit() if "logit" in d._parameters.given else d.log_p,
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._counts = cls._counts - {"mask"}  # 0 and 1 need no float64

    def _weights_from(
        self, p: ArrayLike, logit: ArrayLike, mask: ArrayLike, validate_args: bool | None
    ) -> dict[str, ArrayLike]:
        """A constructor's arguments, as parameters. The mask's dtype must not be the result's."""
        weights = one_of(self, p=p, logit=logit)
        if mask is None:
            return weights
        what = f"{type(self).__name__}: mask"
        given = _arrays.read(mask, what)
        if isinstance(given, Variable) and given.dtype.kind == "f":
            check = _arrays.should_validate(validate_args, on_host=False)
            mask = whole_numbers(what, given, 1, _arrays.device_of(given.array), check)
        elif isinstance(given, _arrays.Literal) and given.preferred:
            mask = given.array.tolist()
        return weights | {"mask": mask}

    @cached_property
    def log_p(self) -> Variable:
        """The normalised log-probabilities."""
        return self._fresh_log_p()

    def _fresh_log_p(self) -> Variable:
        if self._given_name == "logit":
            return log_softmax(self._fresh_logit())
        return safe_log(self._checked_p())

    def _fresh_logit(self) -> Variable:
        if "mask" not in self._parameters.given:
            return self.logit
        held = self._parameters.variables()
        return node_for(_allowed_logit).over((held["logit"], held["mask"].array))

    @property
    def _given_name(self) -> str:
        return "p" if "p" in self._parameters.given else "logit"

    @property
    def _classes(self) -> int:
        return self._parameters.given[self._given_name].shape[-1]

    def _check_event_shapes(self) -> None:
        given = self._parameters.given
        if not self._classes:
            shape = given[self._given_name].shape
            raise ValueError(
                f"{type(self).__name__}: {self._given_name} of shape {shape} has no classes"
            )
        if "mask" in given and given["mask"].shape[-1] != self._classes:
            raise ValueError(
                f"{type(self).__name__}: {self._given_name} of shape "
                f"{given[self._given_name].shape} has {self._classes} classes, so mask must end in "
                f"an axis of {self._classes}, but has shape {given['mask'].shape}"
            )

    def _validate(self) -> None:
        super()._validate()
        if "mask" not in self._parameters.given:
            return
        held, name = self._parameters.variables(), self._given_name
        with quietly_on(held["mask"].array):
            allowed = held["mask"].array != 0
            left = (allowed & (held[name].array > (0 if name == "p" else -INF))).any(axis=-1)
            if _arrays.surely(left) or (index := first_index(~left)) is None:
                return
            is_empty = first_index(~allowed.any(axis=-1))
        fault = f"all that it allows have {name} {0 if name == 'p' else -INF}{at_index(index)}"
        if is_empty is not None:
            fault = f"is all false{at_index(is_empty)}"
        raise ValueError(f"{type(self).__name__}: mask must allow a possible class, but {fault}")

    def _in_float64(self, name: str, value: Variable) -> Variable:
        if name != "p":
            return super()._in_float64(name, value)
        with quietly_on(value.array) as xp:
            total = value.array.sum(-1, dtype=FLOAT64)
            total = xp.where(constraints.simplex.holds(value.array), total, NAN)
        return node_for(_renormalised).over((value, total[..., None]), dtype=FLOAT64)

    def _poison(self, p: Variable) -> Any:
        """0 for each row of ``p`` that is on the simplex, and NaN for the others."""
        valid = constraints.simplex.check(p)
        with chainer.backends.cuda.get_device_from_array(valid):
            return self.xp.where(valid, 0, NAN)[..., None]

    def _checked_p(self) -> Variable:
        if self._given_name == "logit":
            return safe_exp(self._fresh_log_p())
        if "mask" not in self._parameters.given:
            return node_for(_check_simplex).over((self.p, self._poison(self.p)))
        held = self._parameters.variables()
        operands = held["p"], held["mask"].array, self._poison(held["p"])
        total = row_totals(_allowed_p, operands, FLOAT64)
        return node_for(_renormalised).over((node_for(_allowed_p).over(operands), total))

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
