"""Any distribution of scalars, clipped to an interval."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob._arrays import at_index, first_index
from chainprob.distributions._laws.law import (
    Context,
    Cut,
    Integrand,
    Law,
    Level,
    Nearby,
    Score,
    once,
)
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.bounded import Bounded
from chainprob.functions import add
from chainprob.kernels import INF, NAN, Expr, formula, in_float64, ops


@formula
def _censored_log_prob(
    inner: Expr,
    at_low: Expr,
    at_high: Expr,
    on_low: Expr,
    on_high: Expr,
    outside: Expr,
    valid: Expr,
) -> Expr:
    value = ops.where((outside != 0) & (inner == inner), -INF, inner)
    value = ops.where(on_low != 0, at_low, ops.where(on_high != 0, at_high, value))
    return ops.where(valid != 0, value, NAN)


@formula
def _uncensored(x: Expr, above_low: Expr, above_high: Expr, valid: Expr) -> Expr:
    value = ops.where(above_high != 0, INF, ops.where((above_low == 0) & (x == x), -INF, x))
    return ops.where(valid != 0, value, NAN)


@formula
def _censor(x: Expr, low: Expr, high: Expr) -> Expr:
    return ops.where(in_float64(low) < high, ops.clip(x, low, high), NAN)


class _Clipped(Law):
    def __init__(self, d: Censored, context: Context) -> None:
        base = law_of(d._part("base"), context)
        super().__init__(d, context, base)
        self.has_atoms, self.is_exact, self.turn = True, False, None
        self.bounds = self.low, self.high = d._bounds(base)
        self.is_valid = self.low.array < self.high.array
        self.dtypes = d._dtypes_given()
        self.floor, self.ceiling = d._cuts(self.bounds, (True, False))

    def _on_bounds(self, x: Any, atom: Any) -> list[Any]:
        """Where ``x``, which is the base's ``atom`` unless that is NaN, stands for each bound."""
        return [
            ((x == b.array) | ((atom != atom) & self.stands_for(x, b.array, dtype)))
            & (abs(b.array) < INF)
            for b, dtype in zip(self.bounds, self.dtypes, strict=True)
        ]

    def score(self, x: Variable) -> Score:
        atom = self.base.locate(self.array(x)).atom if self.base.has_atoms else NAN
        x = x if self.base.is_exact else self.moved(x, atom)
        (on_low, on_high), (inner, is_mass) = self._on_bounds(x.array, atom), self.base.score(x)
        outside = (x.array < self.low.array) | (x.array > self.high.array)
        at_low = -INF if self.floor is None else self.base.between(None, self.floor)
        at_high = -INF if self.ceiling is None else self.base.between(self.ceiling, None)
        operands = inner, at_low, at_high, on_low, on_high, outside, self.is_valid
        value = self.run(_censored_log_prob, *operands, dtype=self.context.dtype)
        return Score(value, is_mass is True or on_low | on_high | is_mass)

    def locate(self, x: Any) -> Nearby:
        inner = self.base.locate(x)
        on_low, on_high = self._on_bounds(
            self.xp.where(inner.atom == inner.atom, inner.atom, x), inner.atom
        )
        low, high = map(self.array, self.bounds)
        return self.merged([inner, self.around(x, low, on_low), self.around(x, high, on_high)])

    def tracked(self, atom: Any) -> Variable:
        inner = self.either(atom >= self.high.array, self.high, self.base.tracked(atom))
        return self.either(atom <= self.low.array, self.low, inner)

    @once
    def _pulled(self, cut: Cut) -> Cut:
        cut = self.snapped_cut(cut)
        sides = (cut.is_above(bound.array) for bound in self.bounds)
        return Cut(self.run(_uncensored, cut.x, *sides, self.is_valid), cut.after, is_snapped=True)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        return self.base.between(a and self._pulled(a), b and self._pulled(b))

    def ends(self) -> tuple[Any, Any]:
        low, high = (self.run(_censor, end, *self.bounds).array for end in self.base.ends())
        return low, high

    def breaks(self) -> list[Variable]:
        return [*self.base.breaks(), *self.bounds]

    def inverse(self, q: Variable) -> Variable | None:
        x = self.base.inverse(q)
        return x if x is None else self.run(_censor, x, *self.bounds)

    def guess(self, level: Level) -> Any:
        return self.run(_censor, self.base.guess(level), *self.bounds).array

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        a, b, floor, ceiling = (
            a and self._pulled(a),
            b and self._pulled(b),
            self.floor,
            self.ceiling,
        )
        total = self.base.expect(integrand, *self.part_of(a, b, floor, ceiling))
        for bound, span in (self.low, (None, floor)), (self.high, (ceiling, None)):
            if any(span):
                log_mass = self.base.between(*self.part_of(a, b, *span))
                total = self.run(add, total, self.at_atom(integrand, bound, log_mass))
        return self.either(self.is_valid, total, NAN)

    def moment(self, name: str) -> Variable:
        return self.numerical(name)


class Censored(Bounded):
    r"""The distribution of ``clip(X, low, high)``, as in a Tobit model or in survival analysis.

    .. math:: p(x) = \begin{cases} P_\mathrm{base}(X \le l) & x = l \\
        p_\mathrm{base}(x) & l < x < h \\ P_\mathrm{base}(X \ge h) & x = h \end{cases}

    ``log_prob`` is a mass at a bound, and ``-inf`` beyond it: clip the data first.

    Args:
        base: A distribution of scalars with a cdf, continuous or discrete.
        low: Smaller values are recorded as this; by default none are.
        high: Larger values are recorded as this; by default none are.

    >>> D.Censored(D.Exponential(1), high=3).log_prob([2, 3, 4]).array
    array([ -2.,  -3., -inf], dtype=float32)
    """

    def _law(self, context: Context) -> Law:
        return _Clipped(self, context)

    def _check_bounds(self, law: _Clipped) -> None:
        if (index := first_index(~law.is_valid)) is not None:
            raise ValueError(
                f"{type(self).__name__}: low must be below high, but is not{at_index(index)}"
            )

    @property
    def has_rsample(self) -> bool | None:  # type: ignore[override]
        return self._part("base").has_rsample

    @property
    def domain(self) -> constraints.Constraint:
        return self._within(ends=True)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        with self._context() as context:
            law = law_of(self._part("base"), context)
            x = self._draw_unwrapped(self._spread("base"), law, n, rng)
            x = law.run(_censor, x, *self._unrounded().values(), dtype=self._dtype)
        return Variable(x.array, requires_grad=False) if self.has_rsample is False else x
