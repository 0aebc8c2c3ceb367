"""Turn a recursion into plain loops, as Python that Numba compiles or as CUDA."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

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


def _is_call(node: Any, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


class _Lower(ast.NodeTransformer):
    """Replaces ``grid``, ``sum``, ``where`` and ``rarely`` by loops and conditions."""

    def __init__(self) -> None:
        self.sums = 0
        self.pending: list[ast.stmt] = []

    def visit_For(self, node: Any) -> Any:
        self.generic_visit(node)
        if not _is_call(node.iter, "grid"):
            return node
        body = node.body
        for index, size in reversed(list(zip(node.target.elts, node.iter.args, strict=True))):
            loop: Any = ast.parse(f"for {index.id} in range({ast.unparse(size)}): pass").body[0]
            loop.body, body = body, [loop]
        return body

    def visit_Assign(self, node: Any) -> Any:
        self.generic_visit(node)
        before, self.pending = self.pending, []
        return [*before, node]

    visit_AugAssign = visit_Assign

    def visit_Call(self, node: Any) -> Any:
        self.generic_visit(node)
        if _is_call(node, "where"):
            return ast.IfExp(*node.args)
        if _is_call(node, "rarely"):
            return node.args[0]
        if not _is_call(node, "sum"):
            return node
        self.sums += 1
        name, (clause,) = f"sum_{self.sums}", node.args[0].generators
        index, span, term = map(ast.unparse, (clause.target, clause.iter, node.args[0].elt))
        self.pending += ast.parse(f"{name} = 0.0\nfor {index} in {span}: {name} += {term}").body
        return ast.Name(name, ast.Load())


@functools.cache
def sizes_of(function: Callable[..., None]) -> list[str]:
    return inspect.getfullargspec(function).kwonlyargs


def _lowered(function: Callable[..., None]) -> tuple[list[str], list[ast.stmt]]:
    """The names of the arrays, and the body."""
    tree: Any = _Lower().visit(ast.parse(inspect.getsource(function)).body[0])
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    return [argument.arg for argument in tree.args.args[1:]], body


def to_python(
    function: Callable[..., None], fixed: Mapping[str, int], kinds: Sequence[str] = ()
) -> Any:
    """A function of ``(start, stop, *arrays, *sizes)``, in which the ``fixed`` sizes are known.

    With any of those, ``kinds`` must give the kind of each array's dtype.
    """
    (arrays, body), namespace = _lowered(function), dict(function.__globals__)
    if fixed:
        from chainprob.functions._sequences import _vectorise

        floats = {name for name, kind in zip(arrays, kinds, strict=True) if kind == "f"}
        vectoriser = _vectorise.Vectoriser(fixed, floats)
        body = vectoriser.block(body, set())
        namespace |= vectoriser.operations
    sizes = [f"unused_{name}" if name in fixed else name for name in sizes_of(function)]
    lines = [f"def run(s_from, s_to, {', '.join(arrays + sizes)}):"]
    lines += [f"    {name} = {int(size)}" for name, size in fixed.items()]
    lines += ["    for s in range(s_from, s_to):"]
    lines += [f"        {line}" for node in body for line in ast.unparse(node).splitlines()]
    source = "\n".join(lines)
    exec(compile(source, f"<{function.__name__}>", "exec"), namespace)
    # The disk cache knows a loop by this name and by its module's source.
    vectorising = Path(__file__).with_name("_vectorise.py").read_bytes()
    digest = hashlib.sha256(source.encode() + vectorising).hexdigest()[:16]
    namespace["run"].__qualname__ = f"{function.__name__}_{digest}"
    return namespace["run"]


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
        raise NotImplementedError(f"a recursion cannot use {ast.unparse(node)}")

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
                    raise NotImplementedError(f"a recursion cannot use {ast.unparse(node)}")
        return [f"  {line}" for line in lines]

    def header(self, name: str, args: Sequence[Any]) -> str:
        start, stop, *step = ["0"] * (len(args) == 1) + list(map(self.value, args))
        if step not in ([], ["(-1LL)"]):
            raise NotImplementedError("a recursion's loops go up or down by 1")
        test, move = (">", "--") if step else ("<", "++")
        return f"for (Int {name} = {start}; {name} {test} {stop}; {name}{move}) {{"


def to_cuda(function: Callable[..., None], kinds: Sequence[tuple[str, int]]) -> str:
    """A kernel of the arrays, their shapes, the sizes and the count: one thread a sequence."""
    names, body = _lowered(function)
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
