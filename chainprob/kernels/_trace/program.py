"""Programs: the outputs that one kernel computes, and their lowering for a backend."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from chainprob.kernels._fork import cached_attribute
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Op, Operand, node
from chainprob.kernels._trace.formula import Formula, derivative, weighted

ROW_OPS = (e.ROW_SUM, e.ROW_MAX)


class Program:
    """Traced outputs over ``arity`` inputs."""

    def __init__(self, arity: int, outputs: Sequence[Operand]) -> None:
        self.arity = arity
        self.outputs = tuple(map(e.number, outputs))
        # What the backends build from this program lives as long as it does.
        self.built: dict[Any, Any] = {}

    @classmethod
    def trace(cls, function: Callable[..., Any], arity: int) -> Program:
        outputs = function(*e.placeholders(arity))
        return cls(arity, outputs if isinstance(outputs, tuple | list) else [outputs])

    def pullback(self, wanted: tuple[int, ...], upstream: tuple[int, ...]) -> Program:
        """Return the program for the gradients of inputs ``wanted``.

        It takes this program's inputs, then the gradients of outputs ``upstream``.
        """
        key = ("pullback", wanted, upstream)
        if key not in self.built:
            inputs = e.placeholders(self.arity + len(upstream))
            gradients = []
            for index in wanted:
                total = e.constant(0)
                for weight, output in zip(inputs[self.arity :], upstream, strict=True):
                    slope = derivative(self.outputs[output], inputs[index])
                    if not slope.is_constant(0):
                        total += weighted(weight, slope)
                gradients.append(total)
            self.built[key] = Program(len(inputs), gradients)
        return self.built[key]

    @cached_attribute
    def _operations(self) -> set[Op]:
        """Every operation, those inside formulas included."""
        seen: set[Expr] = set()
        pending = list(self.outputs)
        while pending:
            for expr in e.schedule([pending.pop()], seen):
                seen.add(expr)
                if isinstance(expr.op, Formula):
                    pending.append(expr.op.expand(*e.placeholders(len(expr.args))))
        return {expr.op for expr in seen}

    @cached_attribute
    def iterates(self) -> bool:
        return any(isinstance(op, e.Loop) for op in self._operations)

    @cached_attribute
    def needs_float64(self) -> bool:
        # Rounding errors add up over an iteration's steps.
        return self.iterates or any(
            op is e.PHILOX or (isinstance(op, Formula) and op.float64) for op in self._operations
        )

    @cached_attribute
    def reductions(self) -> list[Expr]:
        """The reductions along the last axis, each after those it needs."""
        return [expr for expr in e.schedule(self.outputs) if expr.op in ROW_OPS]

    @cached_attribute
    def per_row(self) -> list[bool]:
        """For each output, whether it has one value per row."""
        reduced = set(self.reductions)
        return [
            bool(reduced) and all(expr.op is not e.INPUT for expr in e.schedule([output], reduced))
            for output in self.outputs
        ]

    def working_dtype(self, dtype: np.dtype) -> np.dtype:
        return np.dtype("float64" if dtype.itemsize == 8 or self.needs_float64 else "float32")

    def lower(self, native: Container[Op], working: np.dtype, result: np.dtype) -> Program:
        """Expand every formula that the backend lacks, and settle what depends on the dtype."""
        lowered: dict[Expr, Expr] = {}
        loops: dict[Op, e.Loop] = {}
        choice = int(working.itemsize == 8)

        def needs(expr: Expr) -> Sequence[Expr]:
            return [expr.args[choice]] if expr.op is e.BY_PRECISION else expr.args

        def lower_loop(loop: e.Loop) -> e.Loop:
            if loop not in loops:
                *updates, running = _share_loops([*map(visit, loop.updates), visit(loop.running)])
                parent = loop.parent and lower_loop(loop.parent)
                new = e.Loop(updates, running, loop.cap, parent=parent)
                loops[loop] = loops[new] = new
            return loops[loop]

        def visit(root: Expr) -> Expr:
            for expr in e.schedule([root], lowered, needs):
                args = [lowered[arg] for arg in needs(expr)]
                if expr.op is e.BY_PRECISION:
                    new = args[0]
                elif expr.op is e.LIMIT:
                    new = e.constant(getattr(np.finfo(result), expr.payload))
                elif expr.op is e.NEG:
                    new = -args[0]
                elif isinstance(expr.op, e.Loop):
                    new = node(lower_loop(expr.op), *args)
                elif isinstance(expr.op, Formula) and expr.op not in native:
                    new = visit(expr.op.expand(*args))
                else:
                    new = node(expr.op, *args, payload=expr.payload)
                lowered[expr] = lowered[new] = new
            return lowered[root]

        return Program(self.arity, _share_loops([visit(output) for output in self.outputs]))

    def listing(self) -> str:
        """A text that identifies a lowered program across processes."""
        return repr((self.arity, _listing(self.outputs)))


def _listing(roots: Sequence[Expr]) -> Any:
    def describe(expr: Expr) -> Any:
        if isinstance(expr.op, e.Loop):
            return expr.op.cap, _listing([*expr.op.updates, expr.op.running])
        return expr.op.name, expr.payload

    order = e.schedule(roots)
    line = {expr: index for index, expr in enumerate(order)}
    steps = [(describe(expr), [line[arg] for arg in expr.args]) for expr in order]
    return steps, [line[root] for root in roots]


def _share_loops(roots: list[Expr]) -> list[Expr]:
    """A loop that carries derivatives also has the values, so its parent need not run."""
    replacements = {}
    for expr in e.schedule(roots):
        if isinstance(expr.op, e.Loop) and (parent := expr.op.parent):
            replacements[node(parent, *expr.args[: len(parent.state)])] = expr
    return e.substitute(roots, replacements) if replacements else roots
