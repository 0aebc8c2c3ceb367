"""Capped loops inside a formula: series, quadrature and root finding.

A loop runs in float64, and is differentiated by carrying derivatives through its steps. Its step
function sees only its arguments, so every traced value that it needs must be passed in.
"""

import math
from collections.abc import Callable, Sequence

from chainprob.kernels._math.elementary import INF, NAN, clip, exp, floor, limit, log, maximum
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


def exponential_average(function: Callable[..., Expr], constants: Sequence[Operand]) -> Expr:
    """The mean of ``function(log(E), *constants)`` over a standard exponential ``E``.

    The trapezoid rule gives it to rounding, for a smooth function that grows no faster than E**2.
    """

    def step(total: Expr, t: Expr, *rest: Expr) -> list[Expr]:
        return [total + exp(t - exp(t)) * function(t, *rest), t - 3 / 16]

    return 3 / 16 * repeat(step, 240, [0, 4], constants)[0]


def log_peaked_sum(
    log_term: Callable[..., Expr],
    centre: Expr,
    spread: Expr,
    bounds: tuple[Operand, Operand],
    constants: Sequence[Operand],
) -> Expr:
    """The logarithm of the sum of ``exp(log_term(j, *constants))`` over whole ``j`` in ``bounds``.

    The terms have one peak, near ``centre``, and are as smooth as a Poisson mass whose deviation is
    ``spread``. Of a wide peak every few terms, weighted up, give the same sum, so the cost is
    bounded. The sum runs up from the centre and then down, each until a term is negligible.
    """

    def step(
        total: Expr,
        top: Expr,
        j: Expr,
        stride: Expr,
        start: Expr,
        first: Expr,
        last: Expr,
        *rest: Expr,
    ) -> list[Expr]:
        term = log_term(j, *rest)
        rises = term > top
        share = exp(where(rises, top - term, term - top))
        top = where(rises, term, top)
        # Beside a huge logarithm the differences are rounding, and the rest does not show.
        depth = where(limit("eps") > 1e-10, 22, 40) - 1e-13 * abs(top)
        goes_on = (term > top - depth) & (j + stride != j) & (j + stride <= last)
        turned = where(goes_on, stride, where(stride > 0, -stride, 0))
        j = where(goes_on, j, start) + turned
        return [where(rises, total * share + 1, total + share), top, j, where(j < first, 0, turned)]

    def running(total: Expr, top: Expr, j: Expr, stride: Expr, *_: Expr) -> Expr:
        return abs(stride) > 0

    start = frozen(clip(floor(centre + 0.5), *bounds))
    stride = frozen(maximum(floor(spread / 3), 1))
    fixed = [start, *map(frozen, bounds), *constants]
    total, top, _, left = iterate(step, [0, -1e308, start, stride], fixed, running, 10**5)
    is_lost = (left != 0) | ((abs(start) > 1e14 * stride) & (top > -1e15))
    return top + log(total * stride) + where(is_lost, NAN, 0)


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


class Inverse:
    """Inverts ``rising(u, *parameters)``, which maps the whole line onto itself."""

    def __init__(self, rising: Formula) -> None:
        self._rising = rising

        def slopes(t: Expr, *rest: Expr) -> list[Expr]:
            *parameters, u = rest
            by_u, *others = (rising.slope(i, (u, *parameters)) for i in range(len(rest)))
            return [where(abs(u) == INF, 0, x / by_u) for x in (number(1), *(-x for x in others))]

        self._root = implicit(f"{rising.name}_inverse", ("t", *rising.arguments[1:], "u"), slopes)

    def __call__(self, t: Expr, start: Expr, *parameters: Expr) -> Expr:
        """The ``u`` that gives ``t``, by Newton's method, and by bisection where that stalls."""

        def step(u: Expr, low: Expr, high: Expr, last: Expr, t: Expr, *rest: Expr) -> list[Expr]:
            miss = self._rising(u, *rest) - t
            low, high = where(miss < 0, u, low), where(miss > 0, u, high)
            reach, change = 1 + abs(u), -miss / self._rising.slope(0, (u, *rest))
            trusted = (abs(change) < reach) & (u + change >= low) & (u + change <= high)
            # One more step squares the error.
            close = abs(miss) < where(limit("eps") > 1e-10, 1e-6, 1e-9) * (1 + abs(t))
            is_closed = high - low < INF
            quick = trusted & (close | ~is_closed | (abs(miss) < 0.5 * last))
            safe = where(is_closed, 0.5 * (low + high), where(miss < 0, u + reach, u - reach))
            new = where(quick, u + change, where(close, u, safe))
            done = close | (new == u)
            return [where(miss == miss, new, NAN), low, high, where(done, 0, abs(miss))]

        state: list[Operand] = [start, -INF, INF, where(abs(t) < INF, INF, 0)]
        u, _, _, miss = iterate(step, state, [t, *parameters], lambda *x: x[3] > 0, 200)
        return self._root(t, *parameters, frozen(where(abs(t) < INF, where(miss == 0, u, NAN), t)))

    def following(self, u: Expr, *parameters: Expr) -> Expr:
        """``u``, as the root that it is: a draw gets its pathwise gradient from its cdf."""
        return self._root(0, *parameters, frozen(u))
