"""Properties that are computed once, and again whenever that could change the answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar, overload

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import fingerprint
from chainprob._tracing import local

T = TypeVar("T")
CACHE = "_chainprob_cache"


class _Cache(dict[Any, "_Entry"]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # a copy starts empty, because a copied value has lost its graph


class Holder:
    """Marks a part of a distribution that keeps arrays, so that caches watch them."""

    def forget(self) -> None:
        """Drop whatever was derived from the arrays."""


class _Source(NamedTuple):
    """An array that a cached value may have come from, as it stood then."""

    name: str
    holder: Any
    array: Any
    version: tuple[Any, ...]
    checksum: int | None


class _Entry(NamedTuple):
    value: Any
    had_graph: bool
    sources: list[_Source]


def reachable(
    value: Any, name: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield the Variables, arrays and distributions that an object holds, each with its name."""
    if isinstance(value, Variable | np.ndarray | cuda.ndarray):
        yield name, value
        return
    children: Any = ()
    if isinstance(value, chainer.Link):
        children = ((path[1:], parameter) for path, parameter in value.namedparams())
    elif isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        if value and not isinstance(value[0], int | float):
            children = ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif seen is None or isinstance(value, chainer.Distribution | Holder):
        children = vars(value).items()
        yield name, value
    seen = set() if seen is None else seen
    if children and id(value) not in seen:
        seen.add(id(value))
        for key, child in children:
            if key != CACHE:
                yield from reachable(child, str(key), seen)


def _survey(owner: Any) -> list[_Source]:
    debug, sources = chainer.is_debug(), []
    for name, holder in reachable(owner):
        array, watched = holder, debug
        version: tuple[Any, ...] = ()
        if isinstance(holder, Variable):
            array, version = holder.array, (holder.requires_grad,)
        if not isinstance(array, np.ndarray | cuda.ndarray):
            continue
        if isinstance(holder, chainer.Parameter):
            # Serializers and copyparams also write to Parameters, and count no update. On a GPU,
            # where looking would force a sync, the version matches no other.
            watched = debug or isinstance(array, np.ndarray)
            rule = holder.update_rule
            version += (rule, getattr(rule, "t", 0)) if watched else (object(),)
        sources.append(
            _Source(name, holder, array, version, fingerprint(array) if watched else None)
        )
    return sources


def _has_graph(value: Any) -> bool:
    return isinstance(value, Variable) and value.creator_node is not None


class cached_property(Generic[T]):
    """A read-only property whose value is kept until it could be stale.

    The value is computed again after an optimizer, a serializer or ``to_device`` changes a
    Parameter that the object holds, and separately inside and outside ``no_backprop_mode``. After
    writing into any other array, call ``clear_cache()``; in debug mode, forgetting to raises
    ``RuntimeError``.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "")
        self.__doc__ = function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> cached_property[T]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if local.tape:  # an older value would be frozen into the recording
            return local.tape.cached(self.function, instance)
        cache = vars(instance).get(CACHE)
        if type(cache) is not _Cache:
            cache = vars(instance)[CACHE] = _Cache()
        key = (self, chainer.config.enable_backprop)
        entry = cache.get(key)
        if entry is None or not self._is_current(instance, entry):
            value = self.function(instance)
            entry = cache[key] = _Entry(value, _has_graph(value), _survey(instance))
        return entry.value

    def __set__(self, instance: Any, value: Any) -> NoReturn:
        raise AttributeError(f"{type(instance).__name__}.{self.name} is read-only")

    def _is_current(self, instance: Any, entry: _Entry) -> bool:
        sources = _survey(instance)
        # unchain_backward cuts the graph behind a cached value.
        if len(sources) != len(entry.sources) or entry.had_graph != _has_graph(entry.value):
            return False
        pairs = list(zip(entry.sources, sources, strict=True))
        for old, new in pairs:
            if old.holder is not new.holder or old.array is not new.array:
                return False
            if old.version != new.version:
                return False
        for old, new in pairs:
            if new.checksum is not None and old.checksum != new.checksum:
                if old.checksum is not None and chainer.is_debug():
                    raise RuntimeError(
                        f"{type(instance).__name__}.{self.name} is cached, but {new.name} has "
                        "since been overwritten in place: call clear_cache() after such a write"
                    )
                return False
        return True
