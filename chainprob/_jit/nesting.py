"""Find the arrays inside an object, and make copies of it around others."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import chainer

from chainprob._tracing import Unrecordable

Build = Callable[[Sequence[Any]], Any]
_KEPT_ATTRIBUTES = "_node", "_owned_node", "_chainprob_cache"


def _has_parts(value: Any) -> bool:
    """Whether its attributes may hold arrays of this call."""
    kinds = chainer.Distribution, chainer.FunctionNode, chainer.Function
    is_ours = any(base.__module__.startswith("chainprob.") for base in type(value).__mro__)
    is_formula = type(value).__module__.startswith("chainprob.kernels")
    return isinstance(value, kinds) or (is_ours and not is_formula and hasattr(value, "__dict__"))


def template(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Build]:
    """The distinct leaves, and a function that builds ``value`` anew around as many others."""
    leaves: list[Any] = []
    seen: dict[int, Build | None] = {}
    alive = []

    def visit(item: Any) -> Build:
        if id(item) not in seen:
            seen[id(item)] = None
            alive.append(item)
            seen[id(item)] = describe(item)
        if (build := seen[id(item)]) is None:
            raise Unrecordable(f"a {type(item).__name__} contains itself")
        return build

    def describe(item: Any) -> Build:
        kind = type(item)
        if is_leaf(item):
            index = len(leaves)
            leaves.append(item)
            return operator.itemgetter(index)
        if isinstance(item, tuple | list):
            parts, make = list(map(visit, item)), getattr(kind, "_make", kind)
            return lambda new: make([part(new) for part in parts])
        if isinstance(item, dict):
            named, empty = {key: visit(part) for key, part in item.items()}, item.copy()
            if kind is dict:
                return lambda new: {key: part(new) for key, part in named.items()}
            empty.clear()
            return lambda new: _filled(empty.copy(), named, new)
        if not _has_parts(item) or isinstance(item, chainer.Link | type):
            return lambda new: item
        named = {k: visit(part) for k, part in vars(item).items() if k not in _KEPT_ATTRIBUTES}

        def build(new: Sequence[Any]) -> Any:
            copy = object.__new__(kind)
            _filled(vars(copy), named, new)
            return copy

        return build

    build = visit(value)
    seen.clear()
    alive.clear()
    return leaves, build


def _filled(mapping: Any, parts: dict[Any, Build], leaves: Sequence[Any]) -> Any:
    for key, part in parts.items():
        mapping[key] = part(leaves)
    return mapping
