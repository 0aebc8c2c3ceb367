"""A factor graph's variables, and the reading of values given for them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike, at_index, first_index
from chainprob._chainer_internals import new_variable
from chainprob.contraction._elimination import Names
from chainprob.contraction._limit import check_size
from chainprob.functions import Labels, Pick
from chainprob.kernels import Shape

_BATCH = ("batch",)  # no name of the user's, which are strings


def as_names(names: Any, what: str) -> tuple[str, ...]:
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a string, or a tuple or list of strings, not {names!r}")
    return tuple(names)


class Layout:
    """The size of every name, and the plates that each variable is local to."""

    def __init__(
        self,
        owner: str,
        factors: Iterable[Sequence[str]],
        plates: tuple[str, ...],
        sizes: Mapping[Hashable, int],
    ) -> None:
        self.plates, self.sizes = plates, sizes
        for plate in plates:
            if plate not in sizes:
                raise ValueError(f"{owner}: no factor has the plate {plate!r}")
            if plates.count(plate) > 1:
                raise ValueError(f"{owner}: the plate {plate!r} is listed twice")
        self.homes: dict[str, tuple[str, ...]] = {}
        for names in factors:
            for name in names:
                if name not in plates:
                    self.homes[name] = tuple(p for p in self.homes.get(name, plates) if p in names)
                    if not sizes[name]:
                        raise ValueError(f"{owner}: the variable {name!r} has no states")

    def shape(self, names: Iterable[Hashable]) -> Shape:
        return tuple(self.sizes[name] for name in names)

    def table_names(self, name: str) -> Names:
        return (*self.homes[name], name)

    def table_shape(self, name: str) -> Shape:
        return self.shape(self.table_names(name))

    def check_variables(self, owner: str, what: str, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{owner}: {what} must be a dict keyed by variable, not {type(values).__name__}"
            )
        for name in values:
            if name not in self.homes:
                reason = "a plate" if name in self.plates else "in no factor"
                raise ValueError(f"{owner}: {what} names {name!r}, which is {reason}")


def evidence_table(
    owner: str, name: str, value: ArrayLike, mask: ArrayLike, shape: Shape
) -> np.ndarray:
    """A log table of ``shape``: ``-inf`` for each state that the evidence rules out, else 0."""

    def on_host(x: ArrayLike, what: str) -> np.ndarray:
        array = cuda.to_cpu(_arrays.read(x, f"{owner}: {what}").array)
        try:
            return np.broadcast_to(array, shape[:-1])[..., None]
        except ValueError:
            raise ValueError(
                f"{owner}: {what} has shape {array.shape}, but its plates have shape {shape[:-1]}"
            ) from None

    states = on_host(value, f"the evidence for {name!r}")
    observed = on_host(mask, f"the mask for {name!r}")
    if not np.isin(observed, (0, 1)).all():
        raise ValueError(f"{owner}: the mask for {name!r} must hold only True and False")
    allowed = (states == np.arange(shape[-1])) | (observed == 0)
    if (index := first_index(~allowed.any(axis=-1, keepdims=True))) is not None:
        raise ValueError(
            f"{owner}: the evidence for {name!r} is {states[index]:g}{at_index(index[:-1])}, "
            f"but its states are 0 to {shape[-1] - 1}"
        )
    return np.where(allowed, np.float32(0), np.float32(-np.inf))


def read_values(
    owner: str, layout: Layout, assignment: Mapping[str, ArrayLike], like: Variable
) -> tuple[Shape, dict[str, Labels]]:
    """The batch shape, and each variable's values with one batch axis before its plates."""
    given = {name: _arrays.read(x, f"{owner}: {name!r}") for name, x in assignment.items()}
    device = _arrays.common_device(owner, {"the graph": like, **{repr(k): given[k] for k in given}})
    batches = {}
    for name, value in given.items():
        plates = layout.table_shape(name)[:-1]
        cut = max(0, len(value.shape) - len(plates))
        if any(n not in (1, m) for n, m in zip(value.shape[::-1], plates[::-1], strict=False)):
            raise ValueError(
                f"{owner}: {name!r} has shape {value.shape}, but its plates have shape {plates}"
            )
        batches[f"the batch axes of {name!r}"] = value.shape[:cut]
    batch_shape = _arrays.broadcast_shape(owner, batches)
    values = {}
    with chainer.using_device(device):
        for name, value in given.items():
            *sizes, states = layout.table_shape(name)
            x = value if isinstance(value, Variable) else _arrays.constant(value.array, device)
            spread = device.xp.broadcast_to(x.array, (*batch_shape, *sizes))
            values[name] = Labels(spread.reshape(math.prod(batch_shape), *sizes), (states,), owner)
    return batch_shape, values


def fix(
    owner: str,
    layout: Layout,
    names: Sequence[Names],
    tables: Sequence[Variable],
    values: Mapping[Any, Labels],
) -> tuple[list[Names], list[Variable], Hashable]:
    """The factors with ``values`` put in for their variables, and the name of the batch axis."""
    fixed = []
    with chainer.using_device(tables[0].device):
        for axes, table in zip(names, tables, strict=True):
            known = any(name in values for name in axes)
            fixed.append(_fix_table(owner, layout, axes, table, values) if known else (axes, table))
        for name, labels in values.items():
            penalty = labels.xp.broadcast_to(labels.penalty, labels.shape).astype(tables[0].dtype)
            fixed.append(((_BATCH, *layout.homes[name]), new_variable(penalty, False)))
    return [axes for axes, _ in fixed], [table for _, table in fixed], _BATCH


def _fix_table(
    owner: str, layout: Layout, axes: Names, table: Variable, values: Mapping[Any, Labels]
) -> tuple[Names, Variable]:
    """Read the table through a flat index, which also serves a name that it repeats."""
    free = [
        name for name in dict.fromkeys(axes) if name not in values and name not in layout.plates
    ]
    kept = (*(plate for plate in layout.plates if plate in axes), *free)
    count = next(iter(values.values())).shape[0]
    check_size(owner, count * math.prod(layout.shape(kept)))
    index = table.xp.zeros((count, *layout.shape(kept)), np.int64)
    for name in axes:
        own: Any = layout.homes[str(name)] if name in values else (name,)
        value = values[name].labels if name in values else table.xp.arange(layout.sizes[name])[None]
        shape = (len(value), *(layout.sizes[axis] if axis in own else 1 for axis in kept))
        index = index * layout.sizes[name] + value.reshape(shape)
    if not index.size:
        return (_BATCH, *kept), F.reshape(F.flatten(table)[:0], index.shape)
    return (_BATCH, *kept), Pick(Labels(index, (table.size,), owner)).apply((F.flatten(table),))[0]
