"""The mathematical functions that general kernels call, so that each is compiled once.

Compiling takes time in proportion to the code, and most of a kernel would be copies of these.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm import machine_code
from chainprob.kernels._llvm.builder import I1
from chainprob.kernels._llvm.simd import Vectors, subroutine_identity
from chainprob.kernels._math import elementary, gamma, gaussian, logistic, near_zero
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr
from chainprob.kernels._trace.formula import Formula
from chainprob.kernels._trace.program import Program

# None of these iterates, or depends on the dtype of the result.
CALLED = frozenset(
    (
        *(elementary.exp, elementary.expm1, elementary.log, elementary.log1p),
        *(logistic.sigmoid, logistic.softplus, logistic.log1mexp, logistic.log_ratio),
        *(gaussian.erfcx, gaussian.ndtr, gaussian.log_ndtr, gaussian.ndtri, gaussian.erf),
        *(gaussian.normal_hazard, near_zero.log_exprel, near_zero.log_softplus),
        *(gamma.lgamma, gamma.digamma, gamma.log_factorial_excess, gamma.deviance),
        *(gamma.lgamma_difference, gamma.digamma_difference, gamma.lbeta),
    )
)


def _calls(roots: Sequence[Expr]) -> Iterator[Formula]:
    for expr in e.schedule(roots):
        if isinstance(expr.op, e.Loop):
            yield from _calls([*expr.op.updates, expr.op.running])
        elif isinstance(expr.op, Formula):
            yield expr.op


def load_for(program: Program, working: np.dtype, lanes: int) -> None:
    """Load what a lowered program calls, which must come before its own code."""
    for function in dict.fromkeys(_calls(program.outputs)):
        _load(function, working, lanes)


@functools.cache
def _load(function: Formula, working: np.dtype, lanes: int) -> None:
    arity = len(function.arguments)
    body = Program.trace(function, arity).lower(CALLED - {function}, working, working)
    load_for(body, working, lanes)

    def write(module: ir.Module, name: str) -> None:
        v = Vectors(ir.IRBuilder(), working, lanes)
        defined = ir.Function(module, ir.FunctionType(v.real, [v.real] * arity), name)
        defined.attributes.add("nounwind")
        v.builder.position_at_end(defined.append_basic_block())
        known = dict(zip(e.placeholders(arity), defined.args, strict=True))
        v.builder.ret(*v.evaluate(body.outputs, known, v.constant(v.of(I1), 1)))

    machine_code.address_of(subroutine_identity(function, working, lanes), write)
