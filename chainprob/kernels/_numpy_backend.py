"""Run a program as a sequence of NumPy calls: no compiler, and the reference for the others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from chainprob.kernels._fork import imported
from chainprob.kernels._layout import Shape, sum_to
from chainprob.kernels._math import elementary, gaussian, trigonometric
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Op
from chainprob.kernels._trace.program import Program
from chainprob.kernels._trace.rare_branches import rare_branch_guard

NATIVE: dict[Op, str] = {
    e.ADD: "{} + {}",
    e.SUB: "{} - {}",
    e.MUL: "{} * {}",
    e.DIV: "{} / {}",
    e.NEG: "-{}",
    e.ABS: "abs({})",
    e.SQRT: "np.sqrt({})",
    e.FLOOR: "np.floor({})",
    e.FMA: "{} * {} + {}",
    e.LT: "{} < {}",
    e.LE: "{} <= {}",
    e.EQ: "{} == {}",
    e.NE: "{} != {}",
    e.AND: "{} & {}",
    e.OR: "{} | {}",
    e.NOT: "~{}",
    e.WHERE: "np.where({}, {}, {})",
    e.PHILOX: "philox({}, {}, {}, {}, {}, {})",
    e.ROW_SUM: "row_sum({}, shape)",
    e.ROW_MAX: "np.maximum.reduce(widen({}, shape), -1, keepdims=True, initial=-np.inf)",
    elementary.maximum: "np.maximum({}, {})",
    elementary.minimum: "np.minimum({}, {})",
    elementary.exp: "np.exp({})",
    elementary.expm1: "np.expm1({})",
    elementary.log: "np.log({})",
    elementary.log1p: "np.log1p({})",
    elementary.log1p_of_fraction: "np.log1p({})",
    trigonometric.sin: "np.sin({})",
    trigonometric.cos: "np.cos({})",
    trigonometric.atan: "np.arctan({})",
    gaussian.erfcx: "special.erfcx({})",
    gaussian.ndtri: "special.ndtri({})",
}


def _widen(x: Any, shape: Shape) -> Any:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _row_sum(x: Any, shape: Shape) -> Any:
    return np.add.reduce(_widen(x, shape), -1, np.float64, keepdims=True).astype(x.dtype)


def _philox(*words: Any) -> list[Any]:
    k0, k1, c0, c1, c2, c3 = (np.asarray(x).astype(np.uint64) for x in words)
    low, half, *numbers = map(np.uint64, (2**32 - 1, 32, *e.PHILOX_FACTORS, *e.PHILOX_STEPS))
    for _ in range(e.PHILOX_ROUNDS):
        p0, p1 = (c0 & low) * numbers[0], (c2 & low) * numbers[1]
        c0, c1, c2, c3 = (p1 >> half) ^ c1 ^ k0, p1, (p0 >> half) ^ c3 ^ k1, p0
        k0, k1 = k0 + numbers[2], k1 + numbers[3]
    return [(x & low).astype(np.float64) for x in (c0, c1, c2, c3)]


class _Writer:
    """Writes a lowered program as the text of a Python function."""

    def __init__(self, working: np.dtype) -> None:
        self.working = working
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {
            "np": np,
            "widen": _widen,
            "row_sum": _row_sum,
            "philox": _philox,
        }
        self.names = (f"v{index}" for index in itertools.count())

    def write(self, roots: Sequence[Expr], known: dict[Expr, str], indent: str) -> list[str]:
        for expr in e.schedule(roots, known, e.eager_args):
            name = next(self.names)
            if expr.op is e.CONSTANT:
                # A typed 0-d array keeps the dtype under both NumPy 1 and NumPy 2 promotion.
                self.scope[name] = np.array(expr.payload).astype(self.working)
            elif expr.op is e.RARELY:
                test, ordinary = (known[arg] for arg in e.eager_args(expr))
                self.lines += [
                    f"{indent}{name} = {ordinary}",
                    f"{indent}if np.count_nonzero({test}):",
                ]
                (careful,) = self.write([expr.args[1]], dict(known), indent + " ")
                self.lines.append(f"{indent} {name} = np.where({test}, {careful}, {ordinary})")
            elif isinstance(expr.op, e.Loop):
                self._loop(expr.op, name, [known[arg] for arg in expr.args], indent)
            elif expr.op is e.ITEM:
                part = "[{}]" if expr.args[0].op is e.PHILOX else "_{}"
                name = known[expr.args[0]] + part.format(expr.payload)
            else:
                call = NATIVE[expr.op].format(*(known[arg] for arg in expr.args))
                self.lines.append(f"{indent}{name} = {call}")
            known[expr] = name
        return [known[root] for root in roots]

    def write_ordinary(self, roots: Sequence[Expr], known: dict[Expr, str]) -> None:
        """Return the results at once if no element needs a rare branch."""
        steps = e.schedule(roots, known, e.eager_args)
        finite, tests = rare_branch_guard(steps, self.working)
        if not (finite or tests) or any(isinstance(x.op, e.Loop) for x in steps):
            return
        plain: dict[Expr, Expr] = {}
        for x in steps:
            args = [plain.get(arg, arg) for arg in e.eager_args(x)]
            plain[x] = args[1] if x.op is e.RARELY else e.node(x.op, *args, payload=x.payload)

        def names(group: Iterable[Expr]) -> list[str]:
            return self.write([plain.get(x, x) for x in group], known, " ")

        # On short arrays, searching a mask's bytes is several times as fast as any() or all().
        checks = [f"0 in np.isfinite({name}).tobytes()" for name in names(finite)]
        masks = zip(names(test for test, _ in tests), tests, strict=True)
        checks += [f"{int(wanted)} in {name}.tobytes()" for name, (_, wanted) in masks]
        results = ", ".join(names(roots))
        self.lines.append(f" if not ({' or '.join(checks)}): return [{results}]")

    def _loop(self, loop: e.Loop, name: str, initial: list[str], indent: str) -> None:
        state = [f"{name}_{index}" for index in range(len(initial))]
        self.lines.append(f"{indent}{', '.join(state)} = {', '.join(initial)}")
        self.lines.append(f"{indent}for _ in range({loop.cap}):")
        known, indent = dict(zip(loop.state, state, strict=True)), indent + " "
        (running,) = self.write([loop.running], known, indent)
        self.lines.append(f"{indent}if not np.count_nonzero({running}): break")
        new = self.write([loop.updates[i] for i in loop.changing], known, indent)
        old = [state[i] for i in loop.changing]
        kept = (f"np.where({running}, {a}, {b})" for a, b in zip(new, old, strict=True))
        self.lines.append(f"{indent}{', '.join(old)} = {', '.join(kept)}")


def _build(program: Program, dtype: np.dtype) -> tuple[np.dtype, Callable[..., Any]]:
    working = program.working_dtype(dtype)
    inputs = {x: f"x{x.payload}" for x in e.placeholders(program.arity)}
    writer = _Writer(working)
    outputs, known = program.lower(NATIVE, working, dtype).outputs, dict(inputs)
    writer.write_ordinary(outputs, known)
    results = writer.write(outputs, known, " ")
    header = f"def kernel(shape, {', '.join(inputs.values())}):"
    source = "\n".join([header, *writer.lines, f" return [{', '.join(results)}]"])
    if "special." in source:
        writer.scope["special"] = imported("scipy.special")
    exec(compile(source, "<chainprob kernel>", "exec"), writer.scope)
    return working, writer.scope["kernel"]


def run(
    program: Program, arrays: Sequence[Any], dtype: np.dtype, shape: Shape, targets: Sequence[Shape]
) -> list[Any]:
    with np.errstate(all="ignore"):
        if dtype not in program.built:
            program.built[dtype] = _build(program, dtype)
        working, kernel = program.built[dtype]
        inputs = [np.asarray(array, working) for array in arrays]
        results, taken = kernel(shape, *inputs), list(map(id, inputs))
        for index, result in enumerate(results):
            target = targets[index]
            if target != shape and not program.per_row[index]:
                results[index] = np.asarray(sum_to(_widen(result, shape), target), order="C")
            elif result.shape != target or not target or id(result) in taken:
                # Inputs, constants and repeated outputs are copied: the caller owns what it gets.
                results[index] = np.array(_widen(result, target), order="C")
            taken.append(id(result))
        return results
