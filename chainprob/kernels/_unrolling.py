"""Turn reductions along very short rows into arithmetic on their columns.

A vector then holds many rows, instead of waiting on the sums and maxima across its own lanes.
"""

import functools
import math
from collections.abc import Sequence

from chainprob.kernels import _expr as e
from chainprob.kernels._expr import Expr
from chainprob.kernels._formula import where
from chainprob.kernels._program import Program


def _sum_in_pairs(terms: Sequence[Expr]) -> Expr:
    half = len(terms) // 2
    return _sum_in_pairs(terms[:half]) + _sum_in_pairs(terms[half:]) if half else terms[0]


def _maximum(terms: Sequence[Expr]) -> Expr:
    """It passes over NaN, as ``row_max`` does in compiled code."""
    return functools.reduce(lambda a, b: where(b > a, b, a), terms, e.constant(-math.inf))


@functools.lru_cache(maxsize=256)
def unrolled(program: Program, length: int) -> Program:
    """For a program whose outputs are all per row. It takes each column of each input in turn."""
    inputs, columns = e.placeholders(program.arity), e.placeholders(program.arity * length)
    totals: dict[Expr, Expr] = {}
    for reduction in program.reductions:
        terms = [
            e.substitute(
                reduction.args, totals | dict(zip(inputs, columns[j::length], strict=True))
            )[0]
            for j in range(length)
        ]
        totals[reduction] = (_sum_in_pairs if reduction.op is e.ROW_SUM else _maximum)(terms)
    return Program(len(columns), e.substitute(program.outputs, totals))
