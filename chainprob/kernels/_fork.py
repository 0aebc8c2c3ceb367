"""Keep locks usable in a forked child, which has lost the threads that held them."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# A fork takes the newest locks first. These two guard their own, which an import may need.
importlib.import_module("logging")
importlib.import_module("concurrent.futures.thread")

_leaf_locks: list[Any] = []

no_fork = threading.RLock()
"""Held while importing or compiling. Both take locks that a child would wait on for ever."""


def new_lock() -> Any:
    """A lock that a fork waits for. Nothing may import or compile while it is held."""
    with no_fork:
        _leaf_locks.append(threading.RLock())
        return _leaf_locks[-1]


def _acquire_all() -> None:
    no_fork.acquire()
    for lock in _leaf_locks:
        lock.acquire()


def _release_all() -> None:
    for lock in (*_leaf_locks, no_fork):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all
    )


@functools.cache
def imported(name: str) -> Any:
    """A module that is too slow to import before it is needed. No function imports otherwise."""
    with no_fork:
        return importlib.import_module(name)


def cached_attribute(method: Callable[[Any], T]) -> "functools.cached_property[T]":
    """``functools.cached_property``, without the lock that it holds before Python 3.12."""
    attribute = functools.cached_property(method)
    vars(attribute)["lock"] = contextlib.nullcontext()
    return attribute
