"""Write a program as the source of one CUDA kernel.

The kernel's arguments are a pointer for each input and output, the length of each axis, and each
input's byte stride along each axis. Outputs are contiguous. A program with row reductions gives
each row a warp; any other gives each element a thread.

A summing kernel has its kept axes first. It also takes each output's stride along each axis, in
elements, then the number of shares that a sum is split into, and whether neighbouring threads take
neighbouring shares rather than neighbouring sums. Each thread writes its share of each sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chainprob.kernels._math import elementary, trigonometric
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Op
from chainprob.kernels._trace.program import Program

KERNEL_NAME = "chainprob_kernel"
WARP = 32

# Each function name has float and double overloads.
_NATIVE: dict[Op, str] = {
    e.ADD: "{} + {}",
    e.SUB: "{} - {}",
    e.MUL: "{} * {}",
    e.DIV: "{} / {}",
    e.NEG: "-{}",
    e.ABS: "fabs({})",
    e.SQRT: "sqrt({})",
    e.FLOOR: "floor({})",
    e.FMA: "fma({}, {}, {})",
    e.LT: "{} < {}",
    e.LE: "{} <= {}",
    e.EQ: "{} == {}",
    e.NE: "{} != {}",
    e.AND: "{} && {}",
    e.OR: "{} || {}",
    e.NOT: "!{}",
    e.WHERE: "{} ? {} : {}",
    elementary.exp: "exp({})",
    elementary.expm1: "expm1({})",
    elementary.log: "log({})",
    elementary.log1p: "log1p({})",
    trigonometric.sin: "sin({})",
    trigonometric.cos: "cos({})",
    trigonometric.atan: "atan({})",
}
_C_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int32": "int",
    "int64": "long long",
    "float32": "float",
    "float64": "double",
}


class Signature(NamedTuple):
    inputs: tuple[np.dtype, ...]
    result: np.dtype
    ndim: int
    summed: tuple[bool, ...] = ()
    """For a summing kernel, whether each output is summed."""
    kept: int = 0
    """The number of axes that the sums keep."""
    whole: bool = False
    """Whether each sum has one share, which is then stored in the result's dtype."""


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"real({value!r})"
    bits = "0x7fc00000" if math.isnan(value) else "0x7f800000"
    return f"real({'-' if value < 0 else ''}__int_as_float({bits}))"


class _Writer:
    def __init__(self, program: Program, signature: Signature) -> None:
        self.program, self.signature = program, signature
        self.lines: list[str] = []
        self.names = (f"v{index}" for index in itertools.count())

    def values(self, roots: Sequence[Expr], known: dict[Expr, str]) -> list[str]:
        for expr in e.schedule(roots, known, e.eager_args):
            name = next(self.names)
            args = [known[arg] for arg in e.eager_args(expr)]
            if expr.op is e.CONSTANT:
                name = _literal(expr.payload)
            elif expr.op is e.INPUT:
                self.lines.append(f"const real {name} = {self._load(expr.payload)};")
            elif expr.op is e.RARELY:
                self.lines += [f"real {name} = {args[1]};", f"if ({args[0]}) {{"]
                (careful,) = self.values([expr.args[1]], dict(known))
                self.lines += [f"{name} = {careful};", "}"]
            elif isinstance(expr.op, e.Loop):
                self._loop(expr.op, name, args)
            elif expr.op is e.PHILOX:
                self._philox(name, args)
            elif expr.op is e.ITEM:
                name = f"{args[0]}_{expr.payload}"
            else:
                kind = "bool" if expr.op.boolean else "real"
                self.lines.append(f"const {kind} {name} = {_NATIVE[expr.op].format(*args)};")
            known[expr] = name
        return [known[root] for root in roots]

    def _loop(self, loop: e.Loop, name: str, initial: list[str]) -> None:
        state = [f"{name}_{index}" for index in range(len(initial))]
        self.lines += [f"real {a} = {b};" for a, b in zip(state, initial, strict=True)]
        self.lines += [
            "#pragma unroll 1",
            f"for (int {name} = 0; {name} < {loop.cap}; {name}++) {{",
        ]
        known = dict(zip(loop.state, state, strict=True))
        (running,) = self.values([loop.running], known)
        self.lines.append(f"if (!{running}) break;")
        new = self.values([loop.updates[i] for i in loop.changing], known)
        # Through temporaries, because one update may read what another overwrites.
        for i, value in zip(loop.changing, new, strict=True):
            self.lines.append(f"const real next_{state[i]} = {value};")
        self.lines += [*(f"{state[i]} = next_{state[i]};" for i in loop.changing), "}"]

    def _philox(self, name: str, words: list[str]) -> None:
        pairs = zip(("k0", "k1", "c0", "c1", "c2", "c3"), words, strict=True)
        self.lines += [
            f"real {', '.join(f'{name}_{index}' for index in range(4))};",
            "{ unsigned " + ", ".join(f"{word} = (unsigned){value}" for word, value in pairs) + ";",
            f"for (int turn = 0; turn < {e.PHILOX_ROUNDS}; turn++) {{",
            "const unsigned long long p0 = c0 * {}ull, p1 = c2 * {}ull;".format(*e.PHILOX_FACTORS),
            "c0 = unsigned(p1 >> 32) ^ c1 ^ k0; c1 = unsigned(p1);",
            "c2 = unsigned(p0 >> 32) ^ c3 ^ k1; c3 = unsigned(p0);",
            "k0 += {}u; k1 += {}u; }}".format(*e.PHILOX_STEPS),
            " ".join(f"{name}_{index} = c{index};" for index in range(4)) + " }",
        ]

    def _load(self, slot: int) -> str:
        offset = " + ".join(f"i{axis} * s{slot}_{axis}" for axis in range(self.signature.ndim))
        kind = _C_TYPES[self.signature.inputs[slot].name]
        return f"real(*(const {kind}*)(x{slot} + {offset}))"

    def _open_loop(self, axes: int, threads_each: int) -> None:
        """Loop ``item`` over the first ``axes`` axes, and split it into their indices."""
        count = " * ".join(f"n{axis}" for axis in range(axes))
        first = f"((long long)blockIdx.x * blockDim.x + threadIdx.x) / {threads_each}"
        step = f"(long long)gridDim.x * blockDim.x / {threads_each}"
        self.lines.append(f"for (long long item = {first}; item < {count}; item += {step}) {{")
        self._split_index("item", range(axes))

    def _split_index(self, flat: str, axes: range) -> None:
        first = f"i{axes[0]}"
        self.lines.append(f"long long {first} = {flat};")
        for axis in reversed(axes[1:]):
            self.lines.append(f"const long long i{axis} = {first} % n{axis}; {first} /= n{axis};")

    def write_sums(self) -> None:
        axes, split = range(self.signature.ndim), self.signature.kept
        sums = [slot for slot, summed in enumerate(self.signature.summed) if summed]
        count, terms = (" * ".join(f"n{a}" for a in part) for part in (axes[:split], axes[split:]))
        self.lines += [
            f"const long long count = {count}, terms = {terms};",
            "const long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
            "const long long threads = (long long)gridDim.x * blockDim.x;",
            "for (long long t = first; t < count * shares; t += threads) {",
            "const long long share = by_shares ? t % shares : t / count;",
            *(f"double total{slot} = 0;" for slot in sums),
        ]
        self._split_index("by_shares ? t / shares : t % count", axes[:split])
        self.lines.append("for (long long term = share; term < terms; term += shares) {")
        self._split_index("term", axes[split:])
        for slot, value in enumerate(self.values(self.program.outputs, {})):
            place = " + ".join(f"i{axis} * t{slot}_{axis}" for axis in axes)
            store = f"total{slot} += {value};" if slot in sums else f"y{slot}[{place}] = {value};"
            self.lines.append(store)
        self.lines += ["}", *(f"y{slot}[t] = total{slot};" for slot in sums), "}"]

    def write_elementwise(self) -> None:
        self._open_loop(self.signature.ndim, 1)
        values = self.values(self.program.outputs, {})
        self.lines += [*(f"y{slot}[item] = {value};" for slot, value in enumerate(values)), "}"]

    def write_rows(self) -> None:
        last = self.signature.ndim - 1
        i, n = f"i{last}", f"n{last}"
        sweep = f"for (long long {i} = threadIdx.x % {WARP}; {i} < {n}; {i} += {WARP}) {{"
        self._open_loop(last, WARP)
        known: dict[Expr, str] = {}
        for reduction in self.program.reductions:
            total = next(self.names)
            if reduction.op is e.ROW_SUM:
                start, combine = f"double {total} = 0;", f"{total} += {{}};"
            else:
                start = f"real {total} = {_literal(-math.inf)};"
                combine = f"{total} = fmax({total}, {{}});"
            self.lines += [start, sweep]
            self.lines += [combine.format(*self.values(reduction.args, dict(known))), "}"]
            self.lines.append(f"for (int gap = {WARP // 2}; gap > 0; gap /= 2)")
            self.lines.append(combine.format(f"__shfl_xor_sync(0xffffffffu, {total}, gap)"))
            known[reduction] = f"real({total})"
        outputs = list(enumerate(zip(self.program.outputs, self.program.per_row, strict=True)))
        for slot, (output, per_row) in outputs:
            if per_row:
                (value,) = self.values([output], known)
                self.lines.append(f"if (threadIdx.x % {WARP} == 0) y{slot}[item] = {value};")
        self.lines.append(sweep)
        for slot, (output, per_row) in outputs:
            if not per_row:
                (value,) = self.values([output], known)
                self.lines.append(f"y{slot}[item * {n} + {i}] = {value};")
        self.lines += ["}", "}"]


def source(program: Program, signature: Signature) -> str:
    working = program.working_dtype(signature.result)
    stored = _C_TYPES[np.promote_types(signature.result, np.float32).name]
    writer = _Writer(program.lower(_NATIVE, working, signature.result), signature)
    if program.reductions:
        writer.write_rows()
    elif signature.summed:
        writer.write_sums()
    else:
        writer.write_elementwise()
    inputs, axes = range(program.arity), range(signature.ndim)
    kinds = ["double" if s and not signature.whole else stored for s in signature.summed]
    kinds = kinds or [stored] * len(program.outputs)
    parameters = [
        *(f"const char* __restrict__ x{slot}" for slot in inputs),
        *(f"{kind}* __restrict__ y{slot}" for slot, kind in enumerate(kinds)),
        *(f"long long n{axis}" for axis in axes),
        *(f"long long s{slot}_{axis}" for slot in inputs for axis in axes),
    ]
    if signature.summed:
        parameters += [f"long long t{slot}_{axis}" for slot in range(len(kinds)) for axis in axes]
        parameters += ["long long shares", "long long by_shares"]
    head = f'extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}) {{'
    return "\n".join([f"typedef {_C_TYPES[working.name]} real;", head, *writer.lines, "}", ""])
