"""The distribution of a weighted sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, Literal, as_int, quietly_on
from chainprob._distribution import Distribution
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import check_comparable, real_vector
from chainprob.distributions._core.parametric import Parametric, parameter
from chainprob.distributions._laws import methods
from chainprob.distributions._laws.law import Context, weighted_by
from chainprob.distributions._laws.sampled import Sampled, gated
from chainprob.distributions._ranks import count_leading, order_by, picked, reordered
from chainprob.functions import algebra as la
from chainprob.functions import (
    as_dtype,
    gate_from,
    log_softmax,
    logsumexp_last,
    node_for,
    plus,
    replaced,
    subtract,
    times,
)
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, formula, ops


@formula
def _weighted_square(x: Expr, mean: Expr, log_p: Expr) -> Expr:
    return weighted_by((x - mean) * (x - mean), log_p)


@formula
def _deviation(variance: Expr) -> Expr:
    return ops.where(variance == 0, 0, ops.sqrt(variance))  # equal samples get a gradient of 0


@formula
def _surprise(log_mass: Expr, log_p: Expr) -> Expr:
    return weighted_by(0 - log_mass, log_p)


@formula
def _log_odds(p_log_mass: Expr, q_log_mass: Expr, log_p: Expr) -> Expr:
    return weighted_by(p_log_mass - q_log_mass, log_p)


@formula
def _unless_infinite(value: Expr) -> Expr:
    return ops.where(value == INF, INF, value)


@formula
def _mismatch(samples: Expr, x: Expr) -> Expr:
    return ops.where(x == x, samples != x, NAN)


@formula
def _where_matched(log_p: Expr, mismatches: Expr) -> Expr:
    return ops.where(mismatches > 0, -INF, log_p + mismatches)


class _Samples(constraints.Constraint):
    """The values to which an :class:`Empirical` gives any mass."""

    discrete = True

    def __init__(self, owner: Empirical) -> None:
        self.owner, self.event_ndim = owner, len(owner.event_shape)
        self.varies = bool(owner.batch_shape)

    def holds(self, x: Any) -> Any:
        with chainer.no_backprop_mode(), quietly_on(x):
            return self.owner.log_prob(x).array > -INF

    def _end(self, side: int) -> Any:
        if self.event_ndim:
            raise AttributeError("only a set of scalars has bounds")
        with chainer.no_backprop_mode(), self.owner._context() as context:
            return self.owner._law(context).ends()[side]

    low = property(lambda self: self._end(0))
    high = property(lambda self: self._end(1))

    def __repr__(self) -> str:
        return f"the {self.owner._size} samples"


def _tail(name: str) -> Any:
    def method(self: Empirical, x: ArrayLike) -> Variable:
        return self._by_law(name, x, lambda law, x: methods.tail(law, name, x, self._dtype))

    method.__name__, method.__doc__ = name, getattr(Distribution, name).__doc__
    return method


def _moved(value: ArrayLike, what: str, source: int, target: int) -> ArrayLike:
    given = _arrays.read(value, what)
    if not isinstance(given, Literal):
        with chainer.force_backprop_mode():
            return F.moveaxis(given, source, target)
    moved = np.moveaxis(given.array, source, target)
    return moved if given.preferred else moved.tolist()


class Empirical(Parametric):
    r"""The distribution that picks one of some samples: an ensemble, or weighted particles.

    .. math:: P(x) = \sum_{i: x_i = x} w_i, \quad w_i \propto \exp(l_i)

    The samples run along the last axis before the event's own, as classes and components do. For
    the result of another distribution's ``sample(n)``, pass ``axis=0``. The moments, ``icdf``,
    ``crps`` and the draws have gradients by the samples. Only scalars have a cdf, and their mode
    is the least of the likeliest values.

    Args:
        axis: Where ``samples`` has its samples, if elsewhere. The same goes for ``log_weights``,
            unless that is a vector.
        event_ndim: The number of last axes that make up one sample.

    >>> d = D.Empirical([3, 1, 1, 7])
    >>> d.prob(1).item(), d.cdf(3).item(), d.icdf(0.9).item(), d.crps(2).item()
    (0.5, 0.75, 7.0, 0.75)
    """

    samples = parameter(real_vector, "The values :math:`x_i`, which may repeat.")
    log_weights = parameter(
        constraints.logits,
        "Their log-weights :math:`l_i`, along the last axis. By default all are equal.",
        otherwise=lambda d: _arrays.constant(np.zeros(d._size, d._dtype), d._parameters.device),
    )

    support = "{samples}"
    _rounding_moves_atoms = True

    def __init__(
        self,
        samples: ArrayLike,
        log_weights: ArrayLike = None,
        *,
        axis: int | None = None,
        event_ndim: int = 0,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        self._event_ndim = as_int(event_ndim, f"{owner}: event_ndim", least=0)
        given = {"samples": samples} | ({} if log_weights is None else {"log_weights": log_weights})
        if axis is not None:
            shapes = {k: _arrays.read(v, f"{owner}: {k}").shape for k, v in given.items()}
            ndim = len(shapes["samples"])
            source, target = as_int(axis, f"{owner}: axis", least=-ndim), ndim - 1 - event_ndim
            source += ndim * (source < 0)
            if source > target or len(shapes.get("log_weights", [0])) not in (1, target + 1):
                listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
                raise ValueError(
                    f"{owner}: axis={axis} and event_ndim={event_ndim} do not fit {listed}"
                )
            for name, value in given.items():
                if source != target and len(shapes[name]) > 1:
                    given[name] = _moved(value, f"{owner}: {name}", source, target)
        super().__init__(given, validate_args)

    def _event_ndims(self) -> dict[str, int]:
        return {"samples": 1 + self._event_ndim, "log_weights": 1}

    def _check_event_shapes(self) -> None:
        owner, given = type(self).__name__, self._parameters.given
        if not self._size:
            raise ValueError(f"{owner}: samples of shape {given['samples'].shape} has no samples")
        if "log_weights" in given and given["log_weights"].shape[-1] != self._size:
            raise ValueError(
                f"{owner}: log_weights must end in an axis of {self._size}, as samples has shape "
                f"{given['samples'].shape}, but has shape {given['log_weights'].shape}"
            )

    @property
    def _size(self) -> int:
        return self._parameters.given["samples"].shape[-1 - self._event_ndim]

    @property
    def event_shape(self) -> Shape:
        shape = self._parameters.given["samples"].shape
        return shape[len(shape) - self._event_ndim :]

    domain: Any = property(_Samples, doc=Distribution.domain.__doc__)
    has_rsample: Any = property(
        lambda self: "log_weights" not in self._parameters.given,
        doc="Whether there are no ``log_weights``, by which a draw has no gradient.",
    )

    def _checked(self) -> tuple[Variable, Variable | None, Any]:
        """In float64: harmless samples, any log-probabilities, and a gate to restore the NaN."""
        given, ndim = self._parameters.variables(), 1 + self._event_ndim
        values, log_p = as_dtype(given["samples"], FLOAT64), given.get("log_weights")
        with quietly_on(values.array) as xp:
            ok = xp.isfinite(values.array).all(axis=tuple(range(-ndim, 0)))
            values = replaced(values, ok, 0, ndim)
            if log_p is not None:
                weighs = constraints.logits.holds(log_p.array)
                log_p = log_softmax(replaced(as_dtype(log_p, FLOAT64), weighs, 0, 1))
                ok = ok & weighs
            return values, log_p, gate_from(ok, ok, FLOAT64)

    def _by_entry(self) -> tuple[Variable, Variable, Any]:
        """The same with a row of samples for each entry of the event, and always with weights."""
        values, log_p, gate = self._checked()
        batch = values.shape[: -1 - self._event_ndim]
        rows = la.transposed(la.reshape(values, (*batch, self._size, math.prod(self.event_shape))))
        if log_p is None:
            with quietly_on(gate) as xp:
                log_p = Variable(xp.full(self._size, -math.log(self._size)), requires_grad=False)
        return rows, log_p, gate

    def _result(self, flat: Variable, gate: Any, event: Shape, dtype: Any = None) -> Variable:
        """A result whose last axis is ``event``, flattened."""
        operands, dtype = (flat, gate[..., None]), dtype or self._dtype
        value = node_for(gated).over(operands, (*self._batch_shape, 1), dtype=dtype)
        return la.reshape(value, value.shape[:-1] + event)

    def _context(self, *data: Variable) -> Any:
        return methods.context_of(self._dtype, self._parameters.device, *data)

    def _law(self, context: Context) -> Sampled:
        return Sampled(self, context)

    def _by_law(self, name: str, x: ArrayLike, answer: Callable[..., Variable]) -> Variable:
        if self._event_ndim:
            raise NotImplementedError(f"{type(self).__name__} defines {name} only for scalars")
        d, x = self._read_points(x, name)
        with d._context(x) as context:
            law = d._law(context.wide if name == "crps" else context)
            return methods.finished(law, answer(law, x), d._dtype)

    def log_prob(self, x: ArrayLike) -> Variable:
        if not self._event_ndim:
            return self._by_law("log_prob", x, lambda law, x: law.score(x).value)
        d, x = self._read_points(x)
        rows, log_p, gate = d._by_entry()
        with quietly_on(x.array):
            coarse = min(d._dtype, x.dtype) if x.dtype.kind == "f" else d._dtype
            flat = x.array.reshape(*x.shape[: x.ndim - d._event_ndim], 1, rows.shape[-2])
            pair = (as_dtype(a, coarse) for a in (la.transposed(rows.array), flat))
            mismatches = la.each(_mismatch, *pair, summed=1)
        log_mass = logsumexp_last(la.each(_where_matched, log_p, mismatches))
        return d._result(la.with_axis(log_mass, 0), gate, ())

    cdf = _tail("cdf")
    log_cdf = _tail("log_cdf")
    survival_function = _tail("survival_function")
    log_survival_function = _tail("log_survival_function")

    def icdf(self, x: ArrayLike) -> Variable:
        return self._by_law("icdf", x, Sampled.inverse)

    def crps(self, x: ArrayLike) -> Variable:
        """The continuous ranked probability score of ``x``, ``E|X - x| - E|X - X'| / 2``.

        It takes one sort of the samples, and a bisection for each point.
        """
        return self._by_law("crps", x, Sampled.crps)

    def _centred(self) -> tuple[Variable, Variable, Variable, Any]:
        """The rows, their means and their log-probabilities, all lined up; and the gate."""
        rows, log_p, gate = self._by_entry()
        log_p = la.with_axis(log_p, 1)
        # Measured from one of them, equal samples have a mean that is exactly theirs.
        with quietly_on(gate):
            origin = picked(rows.array, log_p.array.argmax(-1))[..., None]
        shift = la.each(weighted_by, la.each(subtract, rows, origin), log_p, summed=1)
        return rows, plus(la.with_axis(shift, 0), origin), log_p, gate

    @property
    def mean(self) -> Variable:
        _, mean, _, gate = self._centred()
        return self._result(la.reshape(mean, mean.shape[:-1]), gate, self.event_shape)

    @property
    def variance(self) -> Variable:
        *operands, gate = self._centred()
        return self._result(la.each(_weighted_square, *operands, summed=1), gate, self.event_shape)

    @property
    def stddev(self) -> Variable:
        *operands, gate = self._centred()
        variance = la.each(_weighted_square, *operands, summed=1)
        return self._result(la.each(_deviation, variance), gate, self.event_shape)

    @property
    def covariance(self) -> Variable:
        """The covariance of the flattened event."""
        if not self._event_ndim:
            return self.variance
        rows, mean, log_p, gate = self._centred()
        scaled = la.each(weighted_by, la.each(subtract, rows, mean), log_p * 0.5)
        matrix = la.gram(la.transposed(scaled))
        flat = la.reshape(matrix, (*matrix.shape[:-2], rows.shape[-2] ** 2))
        return self._result(flat, gate, matrix.shape[-2:])

    @property
    def mode(self) -> Variable:
        rows, log_p, gate = self._by_entry()
        with quietly_on(gate):
            order, mass = _masses(rows.array, log_p.array, ties=[-log_p.array])
            # Sums of equal weights may differ in their last digits.
            is_best = mass.array >= mass.array.max(-1, keepdims=True) - 1e-14
            best = picked(order, self.xp.where(is_best, 1.0, 0.0).argmax(-1))
        return self._result(picked(rows, best[..., None]), gate, self.event_shape)

    @property
    def entropy(self) -> Variable:
        rows, log_p, gate = self._by_entry()
        with quietly_on(gate):
            order, mass = _masses(rows.array, log_p)
        total = la.each(_surprise, mass, reordered(log_p, order), summed=1)
        return self._result(la.with_axis(total, 0), gate, ())

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        rows, log_p, gate = self._by_entry()
        with quietly_on(gate) as xp:
            reached = xp.exp(log_p.array).cumsum(axis=-1)
            target = noise.uniform(shape) * reached[..., -1]
            index = count_leading(reached, lambda total: total < target)
        return self._result(picked(rows, index[..., None]), gate, self.event_shape)


def _masses(rows: Any, *log_ps: Any, ties: Sequence[Any] = ()) -> tuple[Any, ...]:
    """An order in which equal samples are adjacent; and in it, for each weighting, their mass."""
    order = order_by(*(rows[..., i, :] for i in range(rows.shape[-2])), *ties)
    ordered = reordered(rows, order[..., None, :])
    is_new = _arrays.module_of(rows).zeros(order.shape)
    is_new[..., 1:] = (ordered[..., 1:] != ordered[..., :-1]).any(axis=-2)
    label = is_new.cumsum(axis=-1)

    def of_labels(log_p: Any) -> Empirical:
        weights = la.with_axis(reordered(log_p, order), 1)
        return Empirical(label[..., None, :], weights, validate_args=False)

    return order, *(of_labels(log_p).log_prob(label) for log_p in log_ps)


@register_kl(Empirical, Empirical)
def _kl(p: Empirical, q: Empirical) -> Variable:
    shape, parts = check_comparable(p, q), (p._by_entry(), q._by_entry())
    (p_rows, log_p, p_gate), (q_rows, log_q, q_gate) = parts
    with quietly_on(p_gate) as xp:
        batch = np.broadcast_shapes(p_rows.shape[:-1], q_rows.shape[:-1])
        both = [xp.broadcast_to(rows.array, batch + rows.shape[-1:]) for rows in (p_rows, q_rows)]

        def nothing(like: Variable, size: int) -> Any:
            return xp.full((*like.shape[:-1], size), -INF)

        log_p = F.concat([log_p, nothing(log_p, q._size)], -1)
        log_q = F.concat([nothing(log_q, p._size), log_q], -1)
        order, *masses = _masses(xp.concatenate(both, axis=-1), log_p, log_q)
        gate = xp.asarray(p_gate * q_gate)
    total = la.each(
        _unless_infinite, la.each(_log_odds, *masses, reordered(log_p, order), summed=1)
    )
    return as_dtype(times(total, gate), p._dtype, shape)
