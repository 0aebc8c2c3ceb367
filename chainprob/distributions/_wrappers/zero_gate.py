"""The base of wrappers that add a mass at 0."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._core.parametric import one_of, parameter
from chainprob.distributions._domains import Union, bounds_of
from chainprob.distributions._foreign import Adopted
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Level,
    Nearby,
    Score,
    log_add,
    once,
)
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.scalar_wrapper import ScalarWrapper
from chainprob.functions import add, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Formula, formula, in_float64, ops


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


@gated
def _gated_log_prob(gate: Gate, log_rest: Expr, log_kept: Expr, counts_zero: Expr) -> Expr:
    log_rest = log_rest - log_kept
    without = gate.log_q + log_rest
    without = ops.where((gate.log_q == -INF) | (log_rest == -INF), -INF, without)
    value = ops.where(counts_zero != 0, _log_with_zero(gate.given)(gate.value, log_rest), without)
    return ops.where(ops.isnan(log_rest), NAN, value)


@formula
def _unless(log_prob: Expr, dropped: Expr) -> Expr:
    return ops.where(dropped != 0, -INF, log_prob)


def _factor(gate: Gate, log_kept: Expr) -> Expr:
    """What the base's probabilities away from 0 are multiplied by."""
    return gate.q * ops.exp(-in_float64(log_kept))


@gated
def _gated_mean(gate: Gate, log_kept: Expr, mean: Expr) -> Expr:
    return ops.weighted(_factor(gate, log_kept), mean)


@gated
def _gated_average(gate: Gate, at_zero: Expr, rest: Expr) -> Expr:
    return ops.weighted(gate.p, at_zero) + ops.weighted(gate.q, rest)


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


class Gated(Law):
    """An atom at 0, and the rest: ``base``, which this class takes whole."""

    def __init__(self, d: ZeroGate, context: Context, base: Law) -> None:
        super().__init__(d, context, base)
        self.has_atoms, self.zero = True, self.variable(0)
        is_wide = context.dtype == FLOAT64
        ((self.given, self.gate),) = (
            d._unrounded() if is_wide else d._parameters.variables()
        ).items()

    def through(self, rule: Any, *operands: Any, dtype: np.dtype = FLOAT64) -> Variable:
        return self.run(rule(self.given), self.gate, *operands, dtype=dtype)

    def log_kept(self) -> Variable:
        """The logarithm of the share of the base that the rest keeps."""
        return self.zero

    def spans(self, a: Cut | None, b: Cut | None) -> list[tuple[Cut | None, Cut | None]]:
        """The intervals of the base that the rest keeps."""
        return [(a, b)]

    def keeps_at_zero(self, is_mass: Any) -> Any:
        return is_mass

    @once
    def base_at_zero(self) -> Variable:
        if not self.base.has_atoms:
            return self.variable(-INF)
        value, is_mass = self.base.score(self.zero)
        return self.either(is_mass | (value.array != value.array), value, -INF)

    def score(self, x: Variable) -> Score:
        x = self.snapped(x)
        is_zero = x.array == 0
        if isinstance(self.base.part, Adopted) and not self.base.has_atoms:  # it may be NaN at 0
            x = self.either(is_zero, -INF, x)
        value, is_mass = self.base.score(x)
        if (keeps := self.keeps_at_zero(is_mass)) is not True:
            dropped = is_zero & (keeps ^ True) & (value.array == value.array)
            value = self.run(_unless, value, dropped, dtype=value.dtype)
        operands = value, self.log_kept(), is_zero
        value = self.through(_gated_log_prob, *operands, dtype=self.context.dtype)
        return Score(value, is_mass is True or is_zero | is_mass)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        a, b = (cut and self.snapped_cut(cut) for cut in (a, b))
        first, *second = (self.base.between(*span) for span in self.spans(a, b))
        rest = self.run(log_add, first, *second) if second else first
        return self.through(_gated_log_prob, rest, self.log_kept(), self.is_between(0, a, b))

    def locate(self, x: Any) -> Nearby:
        return self.merged([self.base.locate(x), self.around(x, self.zero.array, x == 0)])

    def tracked(self, atom: Any) -> Variable:
        return self.either(atom == 0, 0, self.base.tracked(atom))

    def ends(self) -> tuple[Any, Any]:
        low, high = self.base.ends()
        return self.xp.minimum(low, 0), self.xp.maximum(high, 0)

    def breaks(self) -> list[Variable]:
        return [*self.base.breaks(), self.zero]

    def guess(self, level: Level) -> Any:
        return self.base.guess(level)

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        a, b = (cut and self.snapped_cut(cut) for cut in (a, b))
        inner = self.divided(integrand, self.log_kept())
        first, *second = (self.base.expect(inner, *span) for span in self.spans(a, b))
        at_zero = self.at_atom(integrand, self.zero, self.either(self.is_between(0, a, b), 0, -INF))
        return self.through(
            _gated_average, at_zero, self.run(add, first, *second) if second else first
        )

    def moment(self, name: str) -> Variable:
        base, log_kept = self.base, self.log_kept()
        if name == "entropy":
            operands = base.moment(name), self.base_at_zero(), self.score(self.zero).value
            return self.through(_gated_entropy, log_kept, *operands)
        if self.turn is not None:
            raise NotImplementedError(
                f"a {type(self.part).__name__} of angles has no {name}: "
                "average the sine and cosine of sample(n)"
            )
        if name == "mean":
            return self.through(_gated_mean, log_kept, base.moment(name))
        return self.through(_gated_variance, log_kept, base.moment("mean"), base.moment(name))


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

    def _law(self, context: Context) -> Gated:
        return Gated(self, context, law_of(self._part("base"), context))

    def _draw_rest(self, law: Gated, n: int, rng: Any) -> Variable:
        return self._draw_from("base", n, rng)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with chainer.no_backprop_mode(), self._context() as context:
            law = self._law(context)
            rest = self._draw_rest(law, n, rng)
            uniform = Noise(context.device, rng).uniform(rest.shape)
            return law.variable(law.through(_gated_draw, rest, uniform, dtype=self._dtype).array)
