"""A Chain that registers every Link and Parameter inside a nested value."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer import Parameter, Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._cache import CACHE, Holder
from chainprob._chainer_internals import persistent_names
from chainprob._nesting import _copy_link
from chainprob.distributions import ParameterSet, TransformedDistribution

Path = tuple[str, ...]


def contents(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[Any]:
    """Yield ``(path, item)`` once for each item in ``value``, without entering Links."""
    seen = set() if seen is None else seen
    if isinstance(value, int | float | str | _arrays.Literal) or id(value) in seen:
        return
    seen.add(id(value))
    yield path, value
    for key, child in _named_children(value):
        yield from contents(child, (*path, str(key)), seen)


def _named_children(value: Any) -> Iterator[tuple[Any, Any]]:
    """These names end up in saved files, so they follow what is public."""
    if isinstance(value, chainer.Link):
        return
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif type(value) is TransformedDistribution:
        yield from {"base": value.base, "transforms": value.transforms}.items()
    elif isinstance(value, chainer.Distribution | Holder):
        for name, child in vars(value).items():
            if isinstance(child, ParameterSet):
                yield from child.given.items()
            elif name in ("_given", "_parts") and isinstance(child, dict):
                yield from child.items()
            elif name != CACHE:
                yield name.split("__")[-1].lstrip("_"), child


def is_registered(item: Any) -> bool:
    return isinstance(item, chainer.Link | Parameter)


def rebuilt(value: Any, replacements: dict[int, Any]) -> Any:
    """A deep copy that shares the Links and Parameters, and swaps other items by their id."""
    shared = {id(item): item for _, item in contents(value) if is_registered(item)}
    return copy.deepcopy(value, shared | replacements)


def own_copy(owner: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """``arguments``, with copies of whatever ``to_device`` will have to replace."""
    constants = {}
    for path, item in contents(arguments):
        if isinstance(item, Variable) and not isinstance(item, Parameter):
            if item.requires_grad and item.creator_node is not None:
                raise ValueError(
                    f"{owner}: {'/'.join(path)} was computed from other Variables, and would not "
                    "follow their updates; give a Parameter, or pass it when calling the Link"
                )
            array = _arrays.read(item, f"{owner}: {'/'.join(path)}").array
            with cuda.get_device_from_array(array):
                constants[id(item)] = Variable(array.copy(), requires_grad=False)
    return rebuilt(arguments, constants)


def settle_numbers(value: Any, device: Any) -> None:
    """Have distributions that were given only plain numbers draw on ``device``."""
    for _, item in contents(value):
        if isinstance(item, chainer.Distribution):
            held = vars(item).get("_parameters")
            if isinstance(held, ParameterSet):
                item._parameters = held.adopting(held.dtype, device)


def _movable(value: dict[str, Any]) -> Iterator[Any]:
    """The constants to move. This library's own bare arrays are indices, and stay on the host."""
    for _, item in contents(value):
        if isinstance(item, Variable) and not isinstance(item, Parameter):
            yield item
        elif isinstance(item, chainer.Distribution | Holder) and not (
            is_registered(item) or type(item).__module__.startswith("chainprob.")
        ):
            yield from (array for array in _bare_arrays(vars(item)) if array.dtype.kind == "f")
    yield from _bare_arrays(value)


def _bare_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | cuda.ndarray):
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _bare_arrays(item)


class NestedChain(chainer.Chain):
    """Keeps a dict of nested values in step with the Links and Parameters registered from it."""

    _held: dict[str, Any]

    def _found(self) -> dict[str, Any]:
        return {"/".join(path): item for path, item in contents(self._held) if is_registered(item)}

    def _register(self) -> None:
        found = self._found()
        for name in found:
            if hasattr(self, name):
                raise ValueError(
                    f"{type(self).__name__}: the argument name {name!r} is taken by the Link itself"
                )
        with self.init_scope():
            for name, item in found.items():
                setattr(self, name, item)
        for parameter in self.params(include_uninit=False):
            if not callable(parameter.initializer):  # copy("init") fails on one made from an array
                start = cuda.to_cpu(parameter.array).copy()
                parameter.initializer = chainer.initializers.Constant(start, start.dtype)

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        # An optimizer would update a tied Parameter once for each time that it appeared.
        seen = set()
        for name, parameter in super().namedparams(include_uninit):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield name, parameter

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.namedparams(include_uninit))

    def addgrads(self, link: chainer.Link) -> None:
        theirs = dict(link.namedparams())
        for name, parameter in self.namedparams():
            parameter.addgrad(theirs[name])

    def copy(self, mode: str = "share") -> Any:
        # Chain.copy copies each child apart, which would leave the nested values on the old ones.
        if mode not in ("share", "copy", "init"):
            raise ValueError(f"mode must be 'share', 'copy' or 'init', not {mode!r}")
        memo: dict[int, Any] = {}
        if mode == "share":
            for parameter in self.params():
                memo[id(parameter)] = copy.copy(parameter)
                memo[id(parameter)].grad = None
            for link in self.links():
                kept = [getattr(link, name) for name in persistent_names(link)]
                memo.update((id(value), value) for value in kept)
        other = _copy_link(self, memo)
        other.name = None
        if mode == "init":
            for parameter in other.params(include_uninit=False):
                parameter.initialize(parameter.shape)
        return other

    def device_resident_accept(self, visitor: Any) -> None:
        super().device_resident_accept(visitor)
        moved = {}
        for item in _movable(self._held):
            array = visitor.visit_array(chainer.as_array(item))
            is_variable = isinstance(item, Variable)
            moved[id(item)] = Variable(array, requires_grad=False) if is_variable else array
        self._held = rebuilt(self._held, moved)
