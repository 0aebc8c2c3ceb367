"""Write an indexed loop of float64 and int64 arrays as a CUDA kernel."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chainprob.kernels._indexed._source import lowered, sizes_of

KERNEL_NAME = "chainprob_recursion"

_PRELUDE = """\
typedef long long Int;
#define INF ((double)__int_as_float(0x7f800000))
__device__ inline Int least(Int a, Int b) { return a < b ? a : b; }
"""
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.USub: "-",
}
_FUNCTIONS = {"exp": "exp", "log": "log", "sqrt": "sqrt", "min": "least"}


class _Cuda:
    def __init__(self, constants: Mapping[str, Any]) -> None:
        self.constants = constants

    def value(self, node: Any) -> str:
        match node:
            case ast.Constant(value=int(number)):
                return f"{number}LL"
            case ast.Constant(value=float(number)):
                return repr(number)
            case ast.Name(id=name):
                known = self.constants.get(name)
                return repr(known) if type(known) is float and math.isfinite(known) else name
            case ast.UnaryOp(op=op, operand=operand):
                return f"({_OPERATORS[type(op)]}{self.value(operand)})"
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return f"({self.value(left)} {_OPERATORS[type(op)]} {self.value(right)})"
            case ast.IfExp(test, body, orelse):
                return f"({self.value(test)} ? {self.value(body)} : {self.value(orelse)})"
            case ast.Call(func=ast.Name(id=name), args=args):
                return f"{_FUNCTIONS[name]}({', '.join(map(self.value, args))})"
            case ast.Subscript(ast.Attribute(ast.Name(id=name), "shape"), ast.Constant(int(axis))):
                return f"{name}_{axis}"
            case ast.Subscript(value=ast.Name(id=name), slice=index):
                first, *rest = map(self.value, getattr(index, "elts", [index]))
                for axis, item in enumerate(rest, 1):
                    first = f"({first} * {name}_{axis} + {item})"
                return f"{name}[{first}]"
        raise NotImplementedError(f"an indexed loop cannot use {ast.unparse(node)}")

    def block(self, body: Sequence[Any], outer: set[str]) -> list[str]:
        """A name belongs to the block that first assigns it."""
        known, lines = set(outer), []
        for node in body:
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=value) if name not in known:
                    known.add(name)
                    lines.append(f"auto {name} = {self.value(value)};")
                case ast.Assign(targets=[target], value=value):
                    lines.append(f"{self.value(target)} = {self.value(value)};")
                case ast.AugAssign(target, op, value):
                    sign = _OPERATORS[type(op)]
                    lines.append(f"{self.value(target)} {sign}= {self.value(value)};")
                case ast.If(test=test, body=inner, orelse=[]):
                    lines += [f"if ({self.value(test)}) {{", *self.block(inner, known), "}"]
                case ast.For(target=ast.Name(id=name), iter=ast.Call(args=args), body=inner):
                    lines += [self.header(name, args), *self.block(inner, known | {name}), "}"]
                case _:
                    raise NotImplementedError(f"an indexed loop cannot use {ast.unparse(node)}")
        return [f"  {line}" for line in lines]

    def header(self, name: str, args: Sequence[Any]) -> str:
        start, stop, *step = ["0"] * (len(args) == 1) + list(map(self.value, args))
        if step not in ([], ["(-1LL)"]):
            raise NotImplementedError("an indexed loop goes up or down by 1")
        test, move = (">", "--") if step else ("<", "++")
        return f"for (Int {name} = {start}; {name} {test} {stop}; {name}{move}) {{"


def to_cuda(function: Callable[..., None], kinds: Sequence[tuple[str, int]]) -> str:
    """A kernel of the arrays, their shapes, the sizes and the count: one thread an item."""
    names, body = lowered(function)
    arrays = list(zip(names, kinds, strict=True))
    parameters = [f"{'double' if kind == 'f' else 'Int'}* {name}" for name, (kind, _) in arrays]
    parameters += [f"Int {name}_{axis}" for name, (_, ndim) in arrays for axis in range(ndim)]
    parameters += [f"Int {name}" for name in (*sizes_of(function), "sequences")]
    lines = [
        f'extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}) {{',
        "  const Int s = (Int)blockIdx.x * blockDim.x + threadIdx.x;",
        "  if (s >= sequences) return;",
        *_Cuda(function.__globals__).block(body, set()),
        "}",
    ]
    return _PRELUDE + "\n".join(lines) + "\n"
