"""Replace the inner loops along rows by vector operations.

A loop qualifies if it runs over a known size, and only reads and writes rows of floats at its own
index, with sums and running maxima beside them. Any other loop is left as it is.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Container, Mapping
from typing import Any

from chainprob.kernels import Expr, ops
from chainprob.kernels._indexed import _rows
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.program import Program

_LENGTHS = range(4, 65)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


class _Unsuitable(Exception):
    pass


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _row(node: Any, own: list[str], floats: Container[str], varying: set[str]) -> str:
    """The row or matrix that a subscript walks, if its last indices are ``own``."""
    if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple)):
        raise _Unsuitable
    array, leading, last = (
        ast.unparse(node.value),
        node.slice.elts[: -len(own)],
        node.slice.elts[-len(own) :],
    )
    moves = any(_names(index) & varying for index in leading)
    if moves or array not in floats or list(map(ast.unparse, last)) != own:
        raise _Unsuitable
    return f"({', '.join([array, *map(ast.unparse, leading)])},)"


class _Trace:
    """One pass through a loop's body, as a program."""

    def __init__(self, loop: Any, floats: Container[str], outer: set[str]) -> None:
        self.index, self.floats, self.outer = loop.target.id, floats, outer
        targets = [getattr(s, "targets", [getattr(s, "target", s)])[0] for s in loop.body]
        self.varying = {self.index} | {t.id for t in targets if isinstance(t, ast.Name)}
        self.written = {ast.unparse(t.value) for t in targets if isinstance(t, ast.Subscript)}
        self.inputs: dict[str, Expr] = {}
        self.locals: dict[str, Expr] = {}
        self.stores: dict[str, Expr] = {}
        self.reductions: dict[str, tuple[e.Op, Expr]] = {}
        for statement in loop.body:
            self._execute(statement)

    def _input(self, text: str) -> Expr:
        return self.inputs.setdefault(text, e.node(e.INPUT, payload=len(self.inputs)))

    def _row(self, node: Any) -> str:
        row = _row(node, [self.index], self.floats, self.varying)
        # Stores wait for the end, so another spelling of a stored row would be stale.
        if any(other != row and other.split(",")[0] == row.split(",")[0] for other in self.stores):
            raise _Unsuitable
        return row

    def _value(self, node: Any) -> Any:
        is_test = isinstance(node, ast.Compare) or isinstance(
            getattr(node, "op", None), ast.BitAnd | ast.BitOr
        )
        if not (is_test or _names(node) & (self.varying | self.written)):
            return self._input(ast.unparse(node))
        match node:
            case ast.Name(id=name) if name in self.locals:
                return self.locals[name]
            case ast.Subscript():
                row = self._row(node)
                return self.stores[row] if row in self.stores else self._input(row)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](self._value(left), self._value(right))
            case ast.IfExp(test, body, orelse) if getattr(self._value(test).op, "boolean", False):
                return ops.where(*map(self._value, (test, body, orelse)))
            case ast.Call(func=ast.Name(id="exp"), args=[argument]):
                return ops.exp(self._value(argument))
        raise _Unsuitable

    def _reduce(self, name: str, op: e.Op, term: Any) -> None:
        if name in self.reductions:
            raise _Unsuitable
        self.reductions[name] = op, self._value(term)

    def _execute(self, statement: Any) -> None:
        match statement:
            case ast.Assign([ast.Subscript() as target], value):
                result = self._value(value)
                self.stores[self._row(target)] = result
            case ast.AugAssign(ast.Subscript() as target, op, value):
                self._execute(ast.Assign([target], ast.BinOp(target, op, value)))
            case ast.AugAssign(ast.Name(id=name), ast.Add(), term) if name in self.outer:
                self._reduce(name, e.ROW_SUM, term)
            case ast.Assign([ast.Name(id=name)], value) if name not in self.outer:
                self.locals[name] = self._value(value)
            case ast.Assign([ast.Name(id=name)], ast.IfExp(body=term) as value) if (
                ast.unparse(value)
                == f"{ast.unparse(term)} if {ast.unparse(term)} > {name} else {name}"
            ):
                self._reduce(name, e.ROW_MAX, term)
            case _:
                raise _Unsuitable


class Vectoriser:
    """Rewrites a body, and collects in ``operations`` what the new one calls."""

    def __init__(self, fixed: Mapping[str, int], floats: Container[str]) -> None:
        self.lengths = {f"range({name})": n for name, n in fixed.items() if n in _LENGTHS}
        self.floats = floats
        self.operations: dict[str, Any] = {}

    def block(self, body: list[Any], outer: set[str]) -> list[Any]:
        known = set(outer)
        new: list[Any] = []
        for node in body:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                known.add(node.targets[0].id)
            replacement = self._replace(node, known)
            if replacement is None and isinstance(node, ast.For | ast.If):
                node.body = self.block(node.body, known)
            new += [node] if replacement is None else ast.parse(replacement).body
        return new

    def _replace(self, node: Any, known: set[str]) -> str | None:
        if isinstance(node, ast.For) and (length := self.lengths.get(ast.unparse(node.iter))):
            try:
                return self._product(node, length) or self._elementwise(node, length, known)
            except _Unsuitable:
                pass
        return None

    def _call(self, operation: Any, operands: list[str]) -> str:
        name = f"vector_{len(self.operations)}"
        self.operations[name] = operation
        return f"{name}({', '.join(operands)})"

    def _product(self, loop: Any, length: int) -> str | None:
        """``out[j] = sum(a[i] * m[i, j] for i in ...)``, as it looks once the sum is a loop."""
        match loop.body:
            case [
                ast.Assign([ast.Name(id=total)], ast.Constant(0.0)),
                ast.For(ast.Name(id=i), span, [ast.AugAssign(_, _, ast.BinOp(a, ast.Mult(), m))]),
                ast.Assign([ast.Subscript() as out], ast.Name(id=result)),
            ] if result == total and ast.unparse(span) == ast.unparse(loop.iter):
                j = loop.target.id
                walks = (a, [i]), (m, [i, j]), (out, [j])
                rows = [_row(node, own, self.floats, {i, j}) for node, own in walks]
                if ast.unparse(out.value) not in _names(a) | _names(m):
                    return self._call(_rows.vector_times_matrix(length), rows)
        return None

    def _elementwise(self, loop: Any, length: int, known: set[str]) -> str:
        trace = _Trace(loop, self.floats, known)
        outputs = [*trace.stores.values(), *(term for _, term in trace.reductions.values())]
        kinds = [op for op, _ in trace.reductions.values()]
        operation = _rows.elementwise(length, Program(len(trace.inputs), outputs), kinds)
        found = f"found_{len(self.operations)}"
        lines = [f"{found} = {self._call(operation, [*trace.inputs, *trace.stores])}"]
        for position, (name, kind) in enumerate(zip(trace.reductions, kinds, strict=True)):
            part = f"{found}[{position}]"
            is_sum = kind is e.ROW_SUM
            lines.append(
                f"{name} += {part}" if is_sum else f"{name} = {part} if {part} > {name} else {name}"
            )
        return "\n".join(lines)
