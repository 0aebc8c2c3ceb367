"""Find a cheap test of whether a program needs any of its rare branches.

The test may err on the safe side, because the general code is right for every element. So the many
checks for NaN and infinities shrink to a few values that must be finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr

# The arguments that must be finite if the result is.
_CARRIED = dict.fromkeys((e.ADD, e.SUB, e.MUL, e.FMA, e.NEG, e.ABS, e.FLOOR), slice(None))
_CARRIED |= {e.DIV: slice(1), e.RARELY: slice(2, None)}


def _causes(test: Expr, wanted: bool = True) -> Iterator[tuple[Expr, bool]]:
    """Conditions and truth values, one of which is met whenever ``test`` has the ``wanted`` one."""
    if test.op is e.NOT:
        yield from _causes(test.args[0], not wanted)
    elif test.op is (e.OR if wanted else e.AND):
        for part in test.args:
            yield from _causes(part, wanted)
    else:
        yield test, wanted


def _unless_finite(test: Expr, wanted: bool, largest: float) -> Expr | None:
    """A value that is not finite whenever this cause is met, if there is one."""
    if test.op not in (e.EQ, e.NE, e.LT, e.LE):
        return None
    x, bound = test.args
    if x is bound:
        return x if test.op is (e.NE if wanted else e.EQ) else None
    limit = bound.payload if bound.op is e.CONSTANT else 0
    if test.op is e.LT:
        is_met_only_there = limit <= -largest if wanted else limit == math.inf
    else:
        is_met_only_there = test.op is e.EQ and wanted and math.isinf(limit)
    return (x.args[0] if x.op is e.ABS else x) if is_met_only_there else None


def _exponent_tested(test: Expr) -> Sequence[Expr]:
    """``[x]``, if the test is ``abs(exponent of x) > constant``."""
    if test.op is e.LT and test.args[0].op is e.CONSTANT and test.args[1].op is e.ABS:
        (inner,) = test.args[1].args
        return inner.args if inner.op is e.EXPONENT else ()
    return ()


def _without_implied(values: Sequence[Expr]) -> list[Expr]:
    def carried(x: Expr) -> Sequence[Expr]:
        return x.args[_CARRIED.get(x.op, slice(0))]

    implied = set(e.schedule([arg for x in values for arg in carried(x)], needs=carried))
    return [x for x in dict.fromkeys(values) if x not in implied]


class Guard(NamedTuple):
    """The ordinary formula is right if all of ``finite`` are, and no test has its truth value."""

    finite: list[Expr]
    tests: list[tuple[Expr, bool]]


def rare_branch_guard(steps: Iterable[Expr], working: np.dtype) -> Guard:
    causes = {
        (id(test), wanted): test
        for expr in steps
        if expr.op is e.RARELY
        for test, wanted in _causes(expr.args[0])
    }
    largest, finite, tests = float(np.finfo(working).max), [], []
    # A logarithm's own test of the exponent passes only positive, finite numbers.
    positive = {x for (_, wanted), test in causes.items() if wanted for x in _exponent_tested(test)}
    for (_, wanted), test in causes.items():
        if (
            not wanted
            and test.op in (e.LT, e.LE)
            and test.args[0].is_constant(0)
            and test.args[1] in positive
        ):
            continue
        if (subject := _unless_finite(test, wanted, largest)) is None:
            tests.append((test, wanted))
        else:
            finite.append(subject)
    return Guard([x for x in _without_implied([*finite, *positive]) if x not in positive], tests)
