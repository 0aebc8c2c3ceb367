"""A copy of any distribution around constant copies of its arrays."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import types
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._cache import CACHE
from chainprob._chainer_internals import Private, array_of, new_variable, persistent_names

_ARRAYS = np.ndarray, cuda.ndarray
_SHARED = type, types.ModuleType, _arrays.Literal, chainer.Optimizer, chainer.FunctionNode
_MAPPINGS = dict, types.MappingProxyType


def _is_recorded(item: Any) -> bool:
    """A function from ``jit`` is copied as it is pickled, without its recordings."""
    return type(item).__module__.startswith("chainprob._jit") and hasattr(item, "__wrapped__")


def _children(item: Any) -> dict[Any, Any]:
    """What ``item`` refers to. A user's class may keep its network in a closure or a method."""
    if isinstance(item, _SHARED) or type(item).__module__.startswith("chainprob.kernels"):
        return {}
    if isinstance(item, _MAPPINGS):
        return dict(item)
    if isinstance(item, list | tuple):
        return dict(enumerate(item))
    if _is_recorded(item):
        return dict(enumerate(item.__reduce__()[1]))
    if isinstance(item, types.MethodType):
        return {"self": item.__self__}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, "keywords": item.keywords}
    if isinstance(item, types.FunctionType):
        found: dict[Any, Any] = {"defaults": item.__defaults__, "named": item.__kwdefaults__}
        for index, cell in enumerate(item.__closure__ or ()):
            with contextlib.suppress(ValueError):  # an empty cell
                found[index] = cell.cell_contents
        return found
    own = {name: value for name, value in getattr(item, "__dict__", {}).items() if name != CACHE}
    if isinstance(item, chainer.Link):  # a recording sees persistent arrays only as attributes
        own |= {name: getattr(item, name) for name in persistent_names(item)}
    return own


class _Copier:
    """Copies whatever leads to an array, and shares all the rest."""

    def __init__(self, root: Any) -> None:
        self.children: dict[int, dict[Any, Any]] = {}
        self.copies: dict[int, Any] = {}
        parents, leaves, waiting = collections.defaultdict(list), {}, [root]
        while waiting:
            item = waiting.pop()
            if isinstance(item, (Variable, *_ARRAYS)):
                leaves[id(item)] = item
            elif id(item) not in self.children:
                self.children[id(item)] = _children(item)
                for child in self.children[id(item)].values():
                    if not isinstance(child, int | float | str | None):
                        parents[id(child)].append(id(item))
                        waiting.append(child)
        # Variables go first: under jit, only they know that a bare array is a Parameter's.
        for leaf in sorted(leaves.values(), key=lambda leaf: not isinstance(leaf, Variable)):
            self._add_leaf(leaf)
        self.changed, waiting = {id(root)}, list(leaves)
        while waiting:
            new = set(parents[waiting.pop()]) - self.changed
            self.changed |= new
            waiting += new

    def _add_leaf(self, leaf: Any) -> None:
        is_variable = isinstance(leaf, Variable)
        source = array_of(leaf) if is_variable else leaf
        if source is None:  # the copy of a lazy Link will make weights of its own
            self.copies[id(leaf)] = copy.deepcopy(leaf)
            return
        if id(source) not in self.copies:
            with _arrays.on_device_of(source):
                self.copies[id(source)] = chainer.as_array(leaf).copy()
        if is_variable:
            self.copies[id(leaf)] = new_variable(self.copies[id(source)], False)

    def __call__(self, item: Any) -> Any:
        if id(item) not in self.copies and id(item) in self.changed:
            self.copies[id(item)] = self._copy(item)
        return self.copies.get(id(item), item)

    def _copy(self, item: Any) -> Any:
        kind = type(item)

        def parts(started: Any = None) -> dict[Any, Any]:
            if started is not None:  # its parts may refer back to it
                self.copies[id(item)] = started
            return {key: self(child) for key, child in self.children[id(item)].items()}

        if isinstance(item, tuple):
            return getattr(kind, "_make", kind)(parts().values())
        if isinstance(item, types.MappingProxyType):
            return types.MappingProxyType(parts())
        if isinstance(item, dict | list):
            other: Any = copy.copy(item)
            for key, part in parts(other).items():
                other[key] = part
            return other
        if _is_recorded(item):
            return item.__reduce__()[0](*parts().values())
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, parts()["self"])
        if isinstance(item, functools.partial):
            new = parts()
            return functools.partial(new["func"], *new["args"], **new["keywords"])
        if isinstance(item, types.FunctionType):
            cells = tuple(types.CellType() for _ in item.__closure__ or ())
            other = types.FunctionType(item.__code__, item.__globals__, item.__name__, None, cells)
            new = parts(other)
            other.__defaults__, other.__kwdefaults__ = new.pop("defaults"), new.pop("named")
            for index, content in new.items():
                cells[index].cell_contents = content
            return other
        try:
            other = object.__new__(kind)
        except TypeError:  # it has a base that is written in C
            other = copy.copy(item)
        vars(other).update(parts(other))
        if isinstance(item, chainer.Link):  # these are constants now, and no longer its state
            vars(other)[Private.PERSISTENT] = set()
        return other


def detached(d: Any) -> Any:
    return _Copier(d)(d)
