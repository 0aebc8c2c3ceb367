"""A quick test that none of many attributes has been set to another object."""

from __future__ import annotations

from collections.abc import Iterable
from operator import getitem, is_
from typing import Any

import chainer
import numpy as np

from chainprob._chainer_internals import Private, members_of, persistent_names, slot_of


class Watch:
    """It runs on every call, so it leaves its loops to C."""

    def __init__(self) -> None:
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._items: list[Any] = []

    def add(self, owner: Any, *keys: Any) -> None:
        """Entries of a dict or a list."""
        self._owners += [owner] * len(keys)
        self._keys += keys
        self._items += [owner[key] for key in keys]

    def add_length(self, collection: Any) -> None:
        self._sized.append(collection)
        self._lengths.append(len(collection))

    def add_array(self, x: chainer.Variable) -> None:
        self.add(vars(x), Private.SLOT)
        self.add(slot_of(x), 0)

    def add_links(self, links: Iterable[chainer.Link]) -> None:
        """Their Parameters, children and persistent numbers."""
        for link in links:
            own = vars(link)
            self.add(own, *(k for k in persistent_names(link) if type(own[k]) is not np.ndarray))
            for members in members_of(link):
                self.add_length(members)
                if isinstance(members, list):
                    self.add(members, *range(len(members)))
                else:
                    self.add(own, *members)

    def holds(self) -> bool:
        try:
            is_same = all(map(is_, map(getitem, self._owners, self._keys), self._items))
        except LookupError:
            return False
        return is_same and list(map(len, self._sized)) == self._lengths
