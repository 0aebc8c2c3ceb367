"""Capped loops inside a formula: series, quadrature and root finding.

A loop runs in float64, and is differentiated by carrying derivatives through its steps. Its step
function sees only its arguments, so every traced value that it needs must be passed in.
"""

import math
from collections.abc import Callable, Sequence

from chainprob.kernels._math.elementary import exp, floor, limit
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Operand, node, number
from chainprob.kernels._trace.formula import Formula, frozen, unconverged, where

Step = Callable[..., Sequence[Operand]]
_loops: dict[tuple[int, ...], e.Loop] = {}


def iterate(
    step: Step,
    state: Sequence[Operand],
    constants: Sequence[Operand],
    running: Callable[..., Expr],
    cap: int,
    series: Sequence[tuple[int, int]] = (),
) -> list[Expr]:
    """The state after ``step(*state, *constants)`` has been applied while ``running`` held."""
    inputs = e.placeholders(len(state) + len(constants))
    updates = [*map(number, step(*inputs)), *inputs[len(state) :]]
    test = running(*inputs)
    # Equal loops must be one object, or a kernel would run each copy.
    key = (*map(id, updates), id(test), cap)
    loop = _loops.setdefault(key, e.Loop(updates, test, cap, series))
    final = node(loop, *map(number, (*state, *constants)))
    return [node(e.ITEM, final, payload=index) for index in range(len(state))]


def repeat(
    step: Step, count: Operand, state: Sequence[Operand], constants: Sequence[Operand]
) -> list[Expr]:
    """Apply ``step(*state, *constants)`` ``count`` times, and return the final state."""

    def counted(left: Expr, *rest: Expr) -> list[Operand]:
        return [left - 1, *step(*rest)]

    start = [frozen(count), *state]
    return iterate(counted, start, constants, lambda left, *_: left > 0, 2**31 - 1)[1:]


def sum_series(
    step: Step, first: Operand, state: Sequence[Operand], constants: Sequence[Operand], cap: int
) -> Expr:
    """Add terms until they stop mattering. A first term of 0 switches an element off.

    ``step(term, *state, *constants)`` returns the next term and state.
    """

    def adding(total: Expr, *rest: Expr) -> list[Operand]:
        new = step(*rest)
        return [total + new[0], *new]

    def running(total: Expr, term: Expr, *_: Expr) -> Expr:
        return unconverged(term, total)

    return iterate(adding, [first, first, *state], constants, running, cap, [(1, 0)])[0]


def integrate(function: Callable[..., Expr], length: Expr, constants: Sequence[Operand]) -> Expr:
    """Integrate ``function(s, *constants)`` over [0, length] by the tanh-sinh rule.

    It reaches full precision for a smooth function that falls by up to exp(-60) on the way.
    """
    coarse = limit("eps") > 1e-10
    spacing, half = where(coarse, 1 / 10, 1 / 20), where(coarse, 26, 64)

    def step(total: Expr, rise: Expr, growth: Expr, length: Expr, *rest: Expr) -> list[Expr]:
        odds = exp(math.pi / 2 * (1 / rise - rise))
        u = 1 / (1 + odds)
        weight = (rise + 1 / rise) * u * u * odds
        return [total + weight * function(length * u, *rest), rise * growth]

    fixed = [exp(spacing), length, *constants]
    total, _ = repeat(step, 2 * half + 1, [0, exp(-half * spacing)], fixed)
    return total * length * spacing * (math.pi / 2)


def newton(correction: Callable[..., Expr], start: Expr, constants: Sequence[Operand]) -> Expr:
    """Add ``correction(x, *constants)`` to ``x`` until it is negligible. It has no derivative."""

    def step(x: Expr, _: Expr, *rest: Expr) -> list[Expr]:
        change = correction(x, *rest)
        return [x + change, change]

    def running(x: Expr, change: Expr, *_: Expr) -> Expr:
        return abs(change) > 1e-11 * (1 + abs(x))  # the error left is about its square

    return frozen(iterate(step, [start, math.inf], constants, running, 100)[0])


def first_integer(
    reached: Callable[..., Expr], low: Operand, high: Operand, constants: Sequence[Operand]
) -> Expr:
    """The least whole ``x`` in [low, high] with ``reached(x, *constants)``, by bisection."""

    def step(low: Expr, high: Expr, *rest: Expr) -> list[Expr]:
        middle = floor(low + 0.5 * (high - low))
        enough = reached(middle, *rest)
        return [where(enough, low, middle + 1), where(enough, middle, high)]

    return frozen(iterate(step, [low, high], constants, lambda low, high, *_: low < high, 200)[1])


def implicit(name: str, arguments: Sequence[str], slopes: Step) -> Formula:
    """A formula that returns its last argument, a root, as a function of the others.

    ``slopes(*others, root)`` gives its derivatives. They hold at every order, because the root
    that they receive carries them too.
    """
    root = Formula(lambda *args: args[-1], name=name, arguments=arguments)
    root.partials(lambda *args: (*slopes(*args[:-1], root(*args)), 0))
    return root
