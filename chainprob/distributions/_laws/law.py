"""What a wrapper may ask of a distribution of scalars."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._chainer_internals import new_variable
from chainprob.functions import add, as_dtype, node_for, subtract
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Shape, cast, formula, ops


class Context(NamedTuple):
    """What the laws of one call share. They work in it quietly, with its device current."""

    device: Any
    dtype: np.dtype
    """That of scores. With float64, the innermost distributions compute in float64 too."""
    coarse: np.dtype
    """The least precise dtype that data or parameters were rounded to."""

    @property
    def wide(self) -> Context:
        return self._replace(dtype=FLOAT64)


class Cut:
    """The place just after ``x``, or just before it. None stands for either end of the line."""

    def __init__(self, x: Variable, after: Any = True, *, is_snapped: bool = False) -> None:
        self.x, self.after, self.is_snapped = x, after, is_snapped
        self.known: dict[Any, Any] = {}

    def is_above(self, point: Any) -> Any:
        return (self.x.array > point) | ((self.x.array == point) & self.after)


class Score(NamedTuple):
    value: Variable
    is_mass: Any
    """Where the value is the logarithm of a mass, and not of a density."""


class Nearby(NamedTuple):
    """The possible atoms on each side of a number, and the one that it stands for, or NaN."""

    below: Any
    above: Any
    atom: Any


class Level(NamedTuple):
    """The log-probability that is to lie on each side of a quantile."""

    below: Variable
    above: Variable


class Integrand(NamedTuple):
    """``function(points) * exp(log_scale)``. The points have leading axes, and then ``shape``."""

    function: Callable[[Variable], Variable]
    log_scale: Variable
    shape: Shape
    name: str


def once(method: Callable[..., Any]) -> Any:
    """Keep a law's answer, on the cut that it is about if there is one."""

    @functools.wraps(method)
    def remembered(law: Law, *args: Any) -> Any:
        known = args[0].known if args else law.known
        key = law.token, method, args[1:], chainer.config.enable_backprop
        if key not in known:
            known[key] = method(law, *args)
        return known[key]

    return remembered


@formula
def _stand_in(x: Expr, value: Expr) -> Expr:
    return ops.where(value == value, value, x)


_stand_in.partials(lambda x, value: (1, 0))


@formula
def within(x: Expr, low: Expr, high: Expr) -> Expr:
    return ops.where(x <= low, low, ops.where(x >= high, high, x))


@formula
def log_add(a: Expr, b: Expr) -> Expr:
    """``log(exp(a) + exp(b))``."""
    total = ops.where(a > b, a + ops.log1p(ops.exp(b - a)), b + ops.log1p(ops.exp(a - b)))
    return ops.where(a == -INF, b, ops.where(b == -INF, a, total))


@formula
def weighted_by(value: Expr, log_weight: Expr) -> Expr:
    """``value * exp(log_weight)``, in which only a weight of exactly 0 silences an infinity."""
    is_infinite = ops.isinf(value) & (log_weight == log_weight)
    return ops.where(
        log_weight == -INF, 0, ops.where(is_infinite, value, value * ops.exp(log_weight))
    )


@formula
def _squared_gap(x: Expr, mean: Expr) -> Expr:
    return (x - mean) * (x - mean)


@formula
def _surprise(log_prob: Expr) -> Expr:
    # A point of negligible weight can round onto an edge of the support.
    return ops.where(ops.isinf(log_prob), 0, -log_prob)


@formula
def _either(test: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return ops.where(test != 0, if_true, if_false)


class Law:
    """A distribution of scalars as it stands for one call: its atoms, and its density.

    A wrapper's law asks its base's law each question once, so that nesting stays cheap. Places and
    all results but scores are float64. What a subclass does not define is that of its ``base``.
    """

    has_atoms = False
    has_density = True
    is_exact = True
    """False if rounding can leave a number beside the atom that it stands for."""
    is_smooth = True
    """False if the density can jump between the ends."""
    moves_together = False
    """Whether evenly spaced atoms, apart from :meth:`breaks`, stay so as the parameters change."""
    eps = float(np.finfo(FLOAT64).eps)
    """The precision of the innermost distributions."""
    kept: Any = None
    """Under ``Masked``, the members that count."""
    turn: Any = None
    """For angles, the range in which the density, which repeats, agrees with the cdf."""

    def __init__(self, part: Any, context: Context, base: Any = None) -> None:
        self.part, self.context, self.base, self.xp = part, context, base, context.device.xp
        self.shape: Shape = tuple(part.batch_shape)
        self.known: dict[Any, Any] = {}
        self.token = object()  # not the law itself, which would leave cycles for the collector
        if base is not None:
            self.has_atoms, self.has_density = base.has_atoms, base.has_density
            self.is_exact, self.is_smooth, self.eps = base.is_exact, base.is_smooth, base.eps
            self.kept, self.turn, self.moves_together = base.kept, base.turn, base.moves_together

    def score(self, x: Variable) -> Score:
        """The log mass at an atom, and the log density elsewhere."""
        return self.base.score(x)

    def between(self, a: Cut | None, b: Cut | None) -> Variable:
        """The log mass from ``a`` up to ``b``, which is ``-inf`` if they are out of order."""
        return self.base.between(a, b)

    def ends(self) -> tuple[Any, Any]:
        """The least and the greatest value."""
        return self.base.ends()

    def locate(self, x: Any) -> Nearby:
        """The atoms around an array. Some may have no mass."""
        return self.base.locate(x)

    def tracked(self, atom: Any) -> Variable:
        """An array of atoms, as a function of the parameters."""
        return self.base.tracked(atom)

    def breaks(self) -> list[Variable]:
        """Where the cdf may not be smooth, as functions of the parameters. Counts are left out."""
        return list(map(self.variable, self.ends())) if self.base is None else self.base.breaks()

    def expect(self, integrand: Integrand, a: Cut | None, b: Cut | None) -> Variable:
        """The integral from ``a`` up to ``b``."""
        return self.base.expect(integrand, a, b)

    def moment(self, name: str) -> Variable:
        """The ``"mean"``, ``"variance"`` or ``"entropy"``."""
        return getattr(self.part, name)

    def inverse(self, q: Variable) -> Variable | None:
        """The quantile, if it needs no search."""
        return None

    def guess(self, level: Level) -> Any:
        """An array from which to search for a quantile, or NaN."""
        x = self.inverse(self.run(ops.exp, level.below))
        return NAN if x is None else cast(x.array, FLOAT64)

    def numerical(self, name: str) -> Variable:
        """A moment, by way of :meth:`expect`."""

        def average(function: Callable[[Variable], Variable]) -> Variable:
            return self.expect(Integrand(function, self.variable(0), self.shape, name), None, None)

        if name == "entropy":
            if not self.is_smooth:
                raise NotImplementedError(
                    f"a {type(self.part).__name__} of a mixture of densities has no entropy: "
                    "estimate it from samples"
                )
            return average(lambda x: self.run(_surprise, self.score(x).value))
        mean = average(lambda x: x)
        if name == "mean":
            return mean
        centre = self.either(abs(mean.array) < INF, mean, 0)
        return average(lambda x: self.run(_squared_gap, x, centre))

    def at_atom(self, integrand: Integrand, x: Variable, log_mass: Variable) -> Variable:
        """One atom's share of an integral."""
        value = integrand.function(as_dtype(x, FLOAT64, integrand.shape))
        return self.run(weighted_by, value, self.run(add, log_mass, integrand.log_scale))

    def divided(self, integrand: Integrand, log_mass: Variable) -> Integrand:
        return integrand._replace(log_scale=self.run(subtract, integrand.log_scale, log_mass))

    def tails(self, cut: Cut) -> tuple[Variable, Variable]:
        return self.between(None, cut), self.between(cut, None)

    def snapped(self, x: Variable) -> Variable:
        """``x``, with each number that stands for an atom made equal to it."""
        return x if self.is_exact else self.moved(x, self.locate(self.array(x)).atom)

    def snapped_cut(self, cut: Cut) -> Cut:
        return cut if self.is_exact or cut.is_snapped else self._snapped_cut(cut)

    @once
    def _snapped_cut(self, cut: Cut) -> Cut:
        return Cut(self.snapped(cut.x), cut.after, is_snapped=True)

    def moved(self, x: Variable, value: Any) -> Variable:
        """``value`` wherever it is not NaN, with the gradient of ``x``."""
        return self.run(_stand_in, x, value)

    def clipped(self, cut: Cut, low: Cut | None, high: Cut | None) -> Cut:
        x, after = cut.x.array, cut.after
        if self.has_atoms and low is not None:
            after = (after & (x >= low.x.array)) | (low.after & (x <= low.x.array))
        if self.has_atoms and high is not None:
            after = (after | (x > high.x.array)) & (high.after | (x < high.x.array))
        bounds = -INF if low is None else low.x, INF if high is None else high.x
        return Cut(self.run(within, cut.x, *bounds), after, is_snapped=cut.is_snapped)

    def part_of(
        self, a: Cut | None, b: Cut | None, low: Cut | None, high: Cut | None
    ) -> tuple[Cut | None, Cut | None]:
        """What lies of one interval in another."""
        return low if a is None else self.clipped(
            a, low, high
        ), high if b is None else self.clipped(b, low, high)

    def is_between(self, x: Any, a: Cut | None, b: Cut | None) -> Any:
        return (a is None or ~a.is_above(x)) & (b is None or b.is_above(x))

    def stands_for(self, x: Any, point: Any, dtype: np.dtype) -> Any:
        """Whether ``x`` is ``point``, a rounding of it, or what was rounded to it in ``dtype``."""
        x, point = self.xp.asarray(x), self.xp.asarray(point)
        found = cast(x, dtype) == point
        return (
            found
            if dtype == self.context.coarse
            else found | (x == cast(point, self.context.coarse))
        )

    def around(self, x: Any, point: Any, on_it: Any) -> Nearby:
        """The place of ``x`` beside a single atom."""
        where = self.xp.where
        return Nearby(
            where(point <= x, point, -INF), where(point > x, point, INF), where(on_it, point, NAN)
        )

    def merged(self, places: Sequence[Nearby]) -> Nearby:
        extremes = self.xp.maximum, self.xp.minimum, self.xp.fmax
        return Nearby(*map(functools.reduce, extremes, zip(*places, strict=True)))

    def variable(self, value: Any) -> Variable:
        if isinstance(value, int | float | np.generic):
            dtype = getattr(value, "dtype", FLOAT64)
            return _arrays.constant(np.array(value, dtype), self.context.device)
        return value if isinstance(value, Variable) else new_variable(value, False)

    def array(self, value: Any) -> Any:
        return cast(self.variable(value).array, FLOAT64)

    def run(self, rule: Any, *operands: Any, dtype: np.dtype = FLOAT64) -> Variable:
        """Apply a formula to Variables, arrays and numbers."""
        numbers = int, float, np.generic
        inputs = [self.variable(x) if isinstance(x, numbers) else x for x in operands]
        return node_for(rule).over(inputs, dtype=dtype)

    def masked(self, value: Variable, otherwise: float = 0) -> Variable:
        return value if self.kept is None else self.either(self.kept, value, otherwise)

    def either(self, test: Any, if_true: Any, if_false: Any) -> Variable:
        return self.run(_either, test, if_true, if_false)
