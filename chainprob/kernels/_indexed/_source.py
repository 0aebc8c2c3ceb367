"""Read an indexed loop as plain loops and conditions."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any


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


def lowered(function: Callable[..., None]) -> tuple[list[str], list[ast.stmt]]:
    """The names of the arrays, and the body."""
    tree: Any = _Lower().visit(ast.parse(inspect.getsource(function)).body[0])
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    return [argument.arg for argument in tree.args.args[1:]], body


@functools.cache
def written_by(function: Callable[..., None]) -> list[int]:
    """The positions of the arrays that it assigns to."""
    arrays, body = lowered(function)
    nodes = (node for statement in body for node in ast.walk(statement))
    stores = (x for x in nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
    names = {ast.unparse(store.value) for store in stores}
    return [index for index, name in enumerate(arrays) if name in names]


def to_python(function: Callable[..., None]) -> Any:
    """A function of ``(count, *arrays, **sizes)`` that does the items one by one, on scalars."""
    (arrays, body), namespace = lowered(function), dict(function.__globals__)
    lines = [f"def run(s_count, {', '.join(arrays + sizes_of(function))}):"]
    lines += ["    for s in range(s_count):"]
    lines += [f"        {line}" for node in body for line in ast.unparse(node).splitlines()]
    exec(compile("\n".join(lines), f"<{function.__name__}>", "exec"), namespace)
    return namespace["run"]
