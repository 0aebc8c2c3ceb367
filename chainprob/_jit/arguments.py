"""Sort a call's arguments into inputs, and what chooses the recording."""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob._arrays import type_name
from chainprob._chainer_internals import array_of

_PLAIN = int, bool, str, bytes, type(None), np.integer, np.bool_, np.dtype, enum.Enum, range
_FIXED = chainer.Link, chainer.Distribution, type(np), type(...)
_ndarray, _Generator = np.ndarray, np.random.Generator


class NotOnHost(Exception):
    """An argument is a CuPy array, or another kind that only eager code handles."""


class _Same:
    """Compares by identity, and keeps its object alive so that the identity stays its own."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.thing is self.thing


class Arguments:
    __slots__ = ("generators", "inputs", "key", "variables")

    def __init__(self, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.key: list[Any] = []
        self.inputs: list[Any] = []
        """Contiguous arrays, and Generators."""
        self.variables: dict[int, Variable] = {}
        """Those that want a gradient, by their place among the inputs."""
        self.generators: list[Any] = []
        self._add(args)
        if named:
            self.key.append((..., *named))
            self._add(named.values())

    def _add(self, values: Any) -> None:
        key, inputs = self.key, self.inputs
        for value in values:
            kind = type(value)
            if kind is _ndarray:
                key += value.shape, value.dtype
                inputs.append(value if value.flags.carray else np.require(value, None, ["C", "A"]))
            elif isinstance(value, dict):
                key.append((kind, *value))
                self._add(value.values())
            elif isinstance(value, (tuple, list)):
                key += kind, len(value)
                self._add(value)
            elif isinstance(value, Variable):
                if type(array_of(value)) is not _ndarray or value.layout is not None:
                    raise NotOnHost
                key.append(_WITH_GRADIENT if value.requires_grad else Variable)
                if value.requires_grad:
                    self.variables[len(inputs)] = value
                self._add((array_of(value),))
            elif isinstance(value, (float, np.floating)):
                key.append(kind)
                inputs.append(np.array(value))
            elif kind is _Generator:
                key.append(kind)
                inputs.append(value)
                self.generators.append(value)
            else:
                key.append(_chooser(value))


_WITH_GRADIENT = object()


def _chooser(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, slice):
        return slice, *map(_chooser, (value.start, value.stop, value.step))
    if hasattr(value, "__self__") and hasattr(value, "__func__"):  # a new object at each look-up
        return _Same(value.__self__), value.__func__
    if isinstance(value, _FIXED) or callable(value):
        return _Same(value)
    if isinstance(value, chainer.get_array_types()) or type(value).__module__.startswith("cupy"):
        raise NotOnHost
    hint = ": pass its to_numpy()" if hasattr(value, "to_numpy") else ""
    raise TypeError(
        "a recorded function takes arrays, Variables, numbers, strings, None, Links, Generators, "
        f"and tuples, lists and dicts of them, not {type_name(type(value))}{hint}"
    )


def rebuilder(value: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that builds ``value`` around other inputs, given in the order of ``Arguments``."""
    if isinstance(value, dict):
        parts, empty = {name: rebuilder(item) for name, item in value.items()}, copy.copy(value)
        empty.clear()

        def build(inputs: Iterator[Any]) -> Any:
            new = copy.copy(empty)
            new.update({name: part(inputs) for name, part in parts.items()})
            return new

        if type(value) is dict:
            return lambda inputs: {name: part(inputs) for name, part in parts.items()}
        return build
    if isinstance(value, tuple | list):
        items, make = list(map(rebuilder, value)), getattr(type(value), "_make", type(value))
        return lambda inputs: make([item(inputs) for item in items])
    if isinstance(value, _ndarray | Variable | float | np.floating | _Generator):
        return next
    return lambda inputs: value


def inputs_in(value: Any) -> Iterator[Any]:
    """The inputs as the user gave them, in the same order."""
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from inputs_in(item)
    elif rebuilder(value) is next:
        yield value
