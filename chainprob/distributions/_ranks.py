"""Sorting, searching and picking along the last axis of a batch of rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob._arrays import module_of, quietly_on
from chainprob.functions import algebra, linear


def picked(table: Any, index: Any) -> Any:
    """Each row's entry at ``index``, which broadcasts against the rows. A Variable gives one."""
    shape, size = table.shape, math.prod(table.shape)
    with quietly_on(algebra.array_of(table)) as xp:
        flat = xp.asarray(xp.arange(size // shape[-1]).reshape(shape[:-1]) * shape[-1] + index)

    def read(a: Any) -> Any:
        with quietly_on(a):
            return a.reshape(size)[flat.reshape(flat.size)].reshape(flat.shape)

    def add_up(a: Any) -> Any:
        total = module_of(a).zeros(size, a.dtype)
        module_of(a).add.at(total, flat.reshape(flat.size), a.reshape(flat.size))
        return total.reshape(shape)

    return linear("Picked", read, add_up, table)


def reordered(rows: Any, order: Any) -> Any:
    """Each row's entries at a row of indices."""
    return picked(algebra.with_axis(rows, 1), order)


def order_by(*keys: Any) -> Any:
    """The indices that sort each row by the first key, and its ties by the later ones."""
    xp, order = module_of(keys[0]), None
    for key in reversed(keys):
        if order is None:
            order = xp.argsort(key, axis=-1)
        else:
            order = reordered(order, xp.argsort(reordered(key, order), axis=-1, kind="stable"))
    return order


def count_leading(table: Any, passes: Callable[[Any], Any]) -> Any:
    """How many entries of each row pass a test, if those that do come first. By bisection."""
    xp, size = module_of(table), table.shape[-1]
    count = xp.zeros((), np.int64)
    for bit in reversed(range(size.bit_length())):
        further = xp.minimum(count + (1 << bit), size)
        count = xp.where(passes(picked(table, further - 1)), further, count)
    return count
