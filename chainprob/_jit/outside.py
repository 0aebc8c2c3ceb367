"""What a function reaches besides its arguments: Parameters, Links and random state."""

from __future__ import annotations

import contextlib
import operator
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import chainer
import numpy as np

from chainprob._chainer_internals import array_of
from chainprob._jit.watch import Watch

Key = tuple[str, int]
_ABSENT = object()


def _index_in(items: list[Any], item: Any) -> int:
    for index, other in enumerate(items):
        if other is item:
            return index
    items.append(item)
    return len(items) - 1


def _layout(array: Any) -> Any:
    return type(array) is np.ndarray and (array.shape, array.dtype)


class Outside:
    def __init__(self) -> None:
        self.variables: list[chainer.Variable] = []
        self.persistents: list[tuple[dict[str, Any], str]] = []
        self.generators: list[np.random.Generator] = []
        self.links: dict[int, chainer.Link] = {}
        self.uses_global_state = False
        self.updated: list[Any] = []
        """What a node may write to: arrays, and the places of persistent ones."""
        self._first: dict[int, Any] = {}
        self._attributes: list[tuple[dict[str, Any], str, Any]] = []
        self._made: dict[int, chainer.Link] = {}
        self._sources: dict[Any, bytes] = {}
        self._disturbed: set[Any] = set()
        self._indices: dict[int, int] = {}
        self._checked: tuple[Watch | None, list[Any]] | None = None

    def variable(self, x: chainer.Variable) -> Key:
        if id(x) not in self._indices:
            self._indices[id(x)] = len(self.variables)
            self.variables.append(x)
        return "variable", self._indices[id(x)]

    def persistent(self, owner: dict[str, Any], name: str) -> Key:
        known = (x for x in self.persistents if x[0] is owner and x[1] == name)
        return "persistent", _index_in(self.persistents, next(known, (owner, name)))

    def generator(self, rng: np.random.Generator) -> Key:
        self.note_first_state(rng)
        return "generator", _index_in(self.generators, rng)

    def may_update(self, target: Any) -> None:
        _index_in(self.updated, target)
        self.note_first_state(target)

    def note_first_state(self, holder: Any) -> None:
        if id(holder) not in self._first:
            self._first[id(holder)] = holder, _state_of(holder)
            if holder is np.random or isinstance(holder, np.random.Generator):
                self._sources[holder] = _fingerprint(holder)

    def _note_disturbed(self) -> None:
        for source, expected in self._sources.items():
            if _fingerprint(source) != expected:
                self._disturbed.add(source)

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Around code whose draws a replay will make too."""
        self._note_disturbed()
        yield
        self._sources = {source: _fingerprint(source) for source in self._sources}

    def repeat_draws(self) -> None:
        """Let the next run take the same path. Draws that went unrecorded will differ, and show."""
        with self.drawing():
            restore([self._first[id(x)] for x in self._sources if x not in self._disturbed])

    def note_attribute(self, link: chainer.Link, name: str) -> None:
        own = vars(link)
        if not own:  # It is being made, so there is nothing to put back.
            self._made[id(link)] = link
        if id(link) in self._made:
            return
        self._attributes.append((own, name, own.get(name, _ABSENT)))

    def rewind(self) -> None:
        """Undo what the runs that made the recording did."""
        while self._attributes:
            own, name, before = self._attributes.pop()
            if before is _ABSENT:
                own.pop(name, None)
            else:
                own[name] = before
        restore(list(self._first.values()))
        self._first.clear()
        self._sources.clear()

    def keys(self) -> list[Key]:
        groups = {"variable": self.variables, "persistent": self.persistents}
        groups["generator"] = self.generators
        return [(kind, index) for kind, group in groups.items() for index in range(len(group))]

    def _arrays(self) -> list[Any]:
        arrays = list(map(array_of, self.variables))
        return arrays + [owner.get(name) for owner, name in self.persistents]

    def settle(self) -> None:
        self._links = Watch()
        self._links.add_links(self.links.values())
        self._layouts = list(map(_layout, self._arrays()))

    def inputs(self) -> list[Any] | None:
        """In the order of ``keys``, or None if they are no longer those that were recorded."""
        checked = self._checked
        if checked and (checked[0] is None or checked[0].holds()):
            return checked[1]
        watch, arrays, count = Watch(), self._arrays(), len(self.variables)
        if not self._links.holds() or list(map(_layout, arrays)) != self._layouts:
            return None
        packed = [np.require(x, None, ["C", "A"]) for x in arrays]
        is_own = list(map(operator.is_, packed, arrays))
        if all(is_own):  # otherwise the next call needs new copies
            watch.add_links(self.links.values())
            for x in self.variables:
                watch.add_array(x)
            for owner, name in self.persistents:
                watch.add(owner, name)
            self._checked = watch if arrays or self.links else None, packed + self.generators
        return packed + self.generators if all(is_own[count:]) else None

    def state(self, generators: Sequence[Any]) -> list[tuple[Any, Any]]:
        """All that a replay may change, given the Generators among its arguments."""
        holders = [*generators, *self.generators, *self.updated]
        if self.uses_global_state:
            holders.append(np.random)
        return [(holder, _state_of(holder)) for holder in holders]


def _state_of(holder: Any) -> Any:
    if holder is np.random:
        return np.random.get_state(legacy=False)
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    return _array_in(holder).copy()


def _fingerprint(source: Any) -> bytes:
    return pickle.dumps(_state_of(source))


def _array_in(holder: Any) -> np.ndarray:
    return holder[0][holder[1]] if isinstance(holder, tuple) else holder


def restore(state: Sequence[tuple[Any, Any]]) -> None:
    for holder, saved in state:
        if holder is np.random:
            np.random.set_state(saved)
        elif isinstance(holder, np.random.Generator):
            holder.bit_generator.state = saved
        else:
            _array_in(holder)[...] = saved


def state_like(state: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The present state of the same things."""
    return [(holder, _state_of(holder)) for holder, _ in state]
