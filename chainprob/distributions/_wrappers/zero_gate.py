"""The base of wrappers that add a mass at 0."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import chainer
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._core.parametric import Parametric, one_of, parameter
from chainprob.distributions._domains import Union, bounds_of
from chainprob.distributions._wrappers.intervals import (
    has_atoms,
    is_atomic,
    log_atom,
    number_beside,
)
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.functions import kept_where, node_for
from chainprob.kernels import INF, NAN, Expr, Formula, in_float64, ops


class Gate(NamedTuple):
    """The traced probability of the added zero, from the parameter that was given."""

    value: Expr
    given: str

    @property
    def p(self) -> Expr:
        return self.value if self.given == "p" else ops.sigmoid(self.value)

    @property
    def q(self) -> Expr:
        return 1 - self.value if self.given == "p" else ops.sigmoid(-self.value)

    @property
    def log_p(self) -> Expr:
        return ops.log(self.value) if self.given == "p" else -ops.softplus(-self.value)

    @property
    def log_q(self) -> Expr:
        return ops.log1p(-self.value) if self.given == "p" else -ops.softplus(self.value)


def gated(function: Any) -> Any:
    """Decorate ``function(gate, *values)``; the result makes its formula for "p" or "logit"."""

    @functools.cache
    def make(given: str) -> Formula:
        allowed = constraints.unit_interval if given == "p" else constraints.extended_real
        return Formula(
            lambda value, *rest: function(Gate(value, given), *rest),
            name=function.__name__,
            arguments=[given, *function.__code__.co_varnames[1 : function.__code__.co_argcount]],
            domain={given: allowed},
        )

    return make


@functools.cache
def _log_with_zero(given: str) -> Formula:
    """``log(p + (1 - p) * exp(log_rest))``."""

    def body(value: Expr, log_rest: Expr) -> Expr:
        gate = Gate(value, given)
        a, b, shortfall = gate.log_p, gate.log_q + log_rest, gate.q * ops.expm1(log_rest)
        total = ops.where(b == -INF, a, ops.maximum(a, b) + ops.log1p(ops.exp(-abs(a - b))))
        return ops.where(shortfall > -0.5, ops.log1p(shortfall), total)

    log_with_zero = Formula(body, name="log_with_zero")

    @log_with_zero.partials
    def _(value: Expr, log_rest: Expr) -> list[Expr]:
        gate, total = Gate(value, given), log_with_zero(value, log_rest)
        by_rest = ops.exp(gate.log_q + log_rest - total)
        if given == "p":  # not through log(p) or log(1 - p), whose slopes are infinite at an end
            by_gate, by_rest = ops.exp(-total), ops.weighted(gate.q, ops.exp(log_rest - total))
        else:
            by_gate = ops.exp(gate.log_p + gate.log_q - total)
        return [ops.where(total == -INF, 0, s) for s in (-ops.expm1(log_rest) * by_gate, by_rest)]

    return log_with_zero


def _either(gate: Gate, counts_zero: Expr, log_rest: Expr, x: Expr) -> Expr:
    without = gate.log_q + log_rest
    without = ops.where((gate.log_q == -INF) | (log_rest == -INF), -INF, without)
    value = ops.where(counts_zero, _log_with_zero(gate.given)(gate.value, log_rest), without)
    return ops.where(ops.isnan(x) | ops.isnan(log_rest), NAN, value)


@gated
def _gated_log_prob(gate: Gate, log_prob: Expr, log_atom: Expr, log_kept: Expr, x: Expr) -> Expr:
    log_rest = ops.where((x == 0) & (log_prob == log_prob), log_atom, log_prob) - log_kept
    return _either(gate, x == 0, log_rest, x)


@gated
def _gated_log_cdf(gate: Gate, log_rest: Expr, x: Expr) -> Expr:
    return _either(gate, x >= 0, log_rest, x)


@gated
def _gated_log_survival_function(gate: Gate, log_rest: Expr, x: Expr) -> Expr:
    return _either(gate, x < 0, log_rest, x)


def _factor(gate: Gate, log_kept: Expr) -> Expr:
    """What the base's probabilities away from 0 are multiplied by."""
    return gate.q * ops.exp(-in_float64(log_kept))


@gated
def _gated_mean(gate: Gate, log_kept: Expr, mean: Expr) -> Expr:
    return ops.weighted(_factor(gate, log_kept), mean)


@gated
def _gated_variance(gate: Gate, log_kept: Expr, mean: Expr, variance: Expr) -> Expr:
    complement = gate.p - gate.q * ops.expm1(-log_kept)
    spread = ops.where(variance == INF, INF, variance + complement * mean * mean)
    return ops.weighted(_factor(gate, log_kept), spread)


@gated
def _gated_entropy(
    gate: Gate, log_kept: Expr, entropy: Expr, base_at_zero: Expr, at_zero: Expr
) -> Expr:
    def surprise(log_p: Expr) -> Expr:
        return ops.where(log_p == -INF, 0, -ops.exp(log_p) * log_p)

    elsewhere = entropy - surprise(base_at_zero) + ops.expm1(base_at_zero) * (gate.log_q - log_kept)
    return surprise(at_zero) + ops.where(gate.q == 0, 0, _factor(gate, log_kept) * elsewhere)


@gated
def _gated_draw(gate: Gate, x: Expr, uniform: Expr) -> Expr:
    return ops.where((in_float64(uniform) < gate.p) & (x == x), 0, x)


@gated
def _gate_p(gate: Gate) -> Expr:
    return gate.p


@gated
def _gate_logit(gate: Gate) -> Expr:
    return ops.logit(gate.value)


class ZeroGate(ScalarWrapper):
    """0 with probability ``p``, and otherwise a draw from the rest, which a subclass describes."""

    p = parameter(
        constraints.unit_interval,
        "The probability that the gate gives 0.",
        otherwise=lambda d: node_for(_gate_p("logit")).over([d.logit]),
    )
    logit = parameter(
        constraints.extended_real,
        "The log-odds that the gate gives 0.",
        otherwise=lambda d: node_for(_gate_logit("p")).over([d.p]),
    )

    has_rsample = False
    _has_atoms = True

    def __init__(
        self,
        base: chainer.Distribution,
        p: ArrayLike = None,
        *,
        logit: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(base, one_of(self, p=p, logit=logit), validate_args)

    @property
    def support(self) -> str:
        return f"0 or {self._part('base').support}"

    @property
    def domain(self) -> constraints.Constraint:
        inner = self._part("base").domain
        if type(inner) is constraints.Interval and inner.closed in ("both", "left"):
            low = bounds_of(inner)[0]
            if isinstance(low, int | float) and low == 0:
                return inner
        return Union([constraints.Interval(0, 0, integer=True), inner])

    def _gate(self) -> tuple[str, Variable]:
        ((name, value),) = self._parameters.variables().items()
        return name, value

    def _through_gate(self, rule: Any, *operands: Any) -> Variable:
        name, value = self._gate()
        return self._result(rule(name), value, *operands)

    def _constant(self, value: float) -> Variable:
        return number_beside(value, self._gate()[1])

    def _log_kept(self) -> Variable:
        """The logarithm of the share of the base that the rest keeps."""
        return self._constant(0)

    def _rest_at_zero(self, log_prob: Variable) -> Variable:
        """The base's log mass at 0 that the rest keeps, given its ``log_prob`` of the data."""
        base = self._part("base")
        return log_prob if is_atomic(base) else log_atom(base, self._constant(0))

    def _rest_tail(self, method: str, x: Variable) -> Variable:
        return getattr(self._part("base"), method)(x)

    def _draw_rest(self, n: int, rng: Any) -> Variable:
        return self._draw_from("base", n, rng)

    def _score(self, log_prob: Variable, x: Variable) -> Variable:
        operands = log_prob, self._rest_at_zero(log_prob), self._log_kept(), x.array
        return self._through_gate(_gated_log_prob, *operands)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_prob")
        base, points = d._part("base"), x
        if not (isinstance(base, Parametric) or has_atoms(base)):  # its density at 0 may be NaN
            points = kept_where(x, x.array, d._constant(-INF).array)
        return d._score(base.log_prob(points), x)

    def _log_atom(self, x: Variable) -> Variable:
        x = self._comparable(x)
        return self._score(log_atom(self._part("base"), x), x)

    def log_cdf(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_cdf")
        return d._through_gate(_gated_log_cdf, d._rest_tail("log_cdf", x), x.array)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        d, x = self._read_exactly(x, "log_survival_function")
        log_rest = d._rest_tail("log_survival_function", x)
        return d._through_gate(_gated_log_survival_function, log_rest, x.array)

    def _base_mean(self, wanted: str) -> Variable:
        if self._part("base").is_circular:
            raise NotImplementedError(f"a {type(self).__name__} of angles has no {wanted}")
        return self._wide_base.mean

    @property
    def mean(self) -> Variable:
        return self._through_gate(_gated_mean, self._log_kept(), self._base_mean("mean"))

    @property
    def variance(self) -> Variable:
        moments = self._base_mean("variance"), self._wide_base.variance
        return self._through_gate(_gated_variance, self._log_kept(), *moments)

    @property
    def entropy(self) -> Variable:
        base, zero = self._wide_base, self._constant(0)
        operands = self._log_kept(), base.entropy, log_atom(base, zero), self._log_atom(zero)
        return self._through_gate(_gated_entropy, *operands)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with chainer.no_backprop_mode():
            rest = self._draw_rest(n, rng)
            uniform = Noise(self._parameters.device, rng).uniform(rest.shape)
            x = self._through_gate(_gated_draw, rest, uniform)
        return Variable(x.array, requires_grad=False)
