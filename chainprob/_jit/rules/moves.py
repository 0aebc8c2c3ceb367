"""Rules for NumPy's conversions, joins and indexing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chainprob._jit.builder import INT64, NotNative
from chainprob._jit.graph import View
from chainprob._jit.rules.table import rule
from chainprob._jit.traced import is_traced, plain, varies
from chainprob._tracing import Unrecordable
from chainprob.kernels import FLOAT64, LOADABLE, Expr, Program, ops

VIEWS = frozenset(
    """array asarray asanyarray ascontiguousarray require astype reshape ravel getitem real
    transpose swapaxes moveaxis rollaxis expand_dims squeeze broadcast_to diagonal flip fliplr
    flipud split array_split hsplit vsplit dsplit atleast_1d atleast_2d atleast_3d""".split()
)
"""These may return views of their first argument, whatever numbers it holds."""

_SHORTEST_RUN = 8


@rule("array asarray asanyarray ascontiguousarray astype copy require")
def _converted(tape: Any, result: Any, x: Any, *args: Any, **named: Any) -> View:
    if isinstance(x, list | tuple):
        return _stack(tape, result, x)
    return tape.graph.cast(tape.view(x), result.dtype)


@rule("reshape ravel flatten")
def _reshaped(tape: Any, result: Any, x: Any, *args: Any, **named: Any) -> View:
    if any(isinstance(arg, str) and arg != "C" for arg in (*args, *named.values())):
        raise NotNative
    return tape.view(x)


def _joined(tape: Any, result: Any, parts: Sequence[View], axis: int) -> View:
    whole, start = View.new(result.shape, result.dtype), 0
    for part in parts:
        if part.size:
            whole = tape.graph.renewed(whole) if start else whole
            place = whole._replace(shape=part.shape, offset=start * whole.strides[axis])
            tape.graph.store(part, place)
            start += part.shape[axis]
    return whole


@rule("concatenate")
def _concatenate(tape: Any, result: Any, arrays: Any, axis: int | None = 0) -> View:
    if axis is None:
        raise NotNative
    return _joined(tape, result, list(map(tape.view, arrays)), axis)


@rule("stack")
def _stack(tape: Any, result: Any, arrays: Any, axis: int = 0) -> View:
    axes: list[int | None] = list(range(result.ndim - 1))
    axes.insert(axis % result.ndim, None)
    return _joined(tape, result, [tape.view(x).permuted(axes) for x in arrays], axis)


def _gather(s: Any, out: Any, source: Any, offsets: Any, *, run: int) -> None:
    for i in range(offsets.shape[0]):
        for j in range(run):
            out[i * run + j] = source[offsets[i] + j]


def _scatter(s: Any, out: Any, source: Any, offsets: Any, *, run: int) -> None:
    for i in range(offsets.shape[0]):
        for j in range(run):
            out[offsets[i] + j] = source[i * run + j]


def _scatter_add(s: Any, out: Any, source: Any, offsets: Any, *, run: int) -> None:
    for i in range(offsets.shape[0]):
        for j in range(run):
            out[offsets[i] + j] += source[i * run + j]


def _flat(x: View) -> View:
    return View.of(x.value, (x.value.size,))


def _move(tape: Any, loop: Any, out: View, source: View, offsets: View, run: int) -> None:
    if out.dtype not in LOADABLE:
        raise NotNative
    operands = [_flat(out), _flat(source), _flat(tape.graph.whole(offsets))]
    tape.graph.loop(loop, 1, 1, operands, {"run": run}, specialise=True)


def is_basic(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    kinds = int, np.integer, slice, type(None), type(...)
    return all(isinstance(x, kinds) and not isinstance(x, bool) and not varies(x) for x in items)


def part_of(x: Any, key: Any) -> Any:
    """``x[key]`` for a basic key, as a view even if it is one element."""
    items = key if isinstance(key, tuple) else (key,)
    return x[items if any(item is ... for item in items) else (*items, ...)]


def _index_items(tape: Any, key: Any, ndim: int) -> tuple[list[Any], bool]:
    """A slice, None or a view of integers for each axis, and whether those views are adjacent."""
    items: list[Any] = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is ... or isinstance(item, slice):
            items.append(item)
        elif (index := tape.view(item)).dtype.kind in "iu":
            items.append(index)
        elif varies(item) or not index.shape:
            raise NotNative
        else:
            items += map(tape.view, np.nonzero(plain(item)))
    places = [place for place, item in enumerate(items) if isinstance(item, View)]
    rest = [slice(None)] * (ndim - sum(item is not None and item is not ... for item in items))
    at = next((place for place, item in enumerate(items) if item is ...), len(items))
    return items[:at] + rest + items[at + 1 :], not places or places[-1] - places[0] < len(places)


def _offsets(tape: Any, x: View, key: Any) -> tuple[View, int, tuple[int, ...]]:
    """Where each run of elements of ``x[key]`` starts, the length of the runs, and its shape."""
    (items, is_adjacent), axes = _index_items(tape, key, len(x.shape)), iter(range(len(x.shape)))
    start, indices, before = x.offset, [], 0
    plain_axes: list[tuple[int, int]] = []
    for item in items:
        axis = None if item is None else next(axes)
        length, stride = (1, 0) if axis is None else (x.shape[axis], x.strides[axis])
        if isinstance(item, View):
            indices.append((item, length, stride))
            before = len(plain_axes) * is_adjacent
        else:
            span = range(length)[item or slice(None)]
            start += span.start * stride
            plain_axes.append((len(span), span.step * stride))
    common = np.broadcast_shapes(*(index.shape for index, *_ in indices))
    layout = [*plain_axes[:before], *[(1, 0)] * len(common), *plain_axes[before:]]
    shape = [length for length, _ in layout]
    shape[before : before + len(common)] = common
    run = 1
    if len(plain_axes) > before and layout[-1][1] == 1 and layout[-1][0] >= _SHORTEST_RUN:
        run = layout.pop()[0]
    grids = np.ix_(*(np.arange(length) * stride for length, stride in layout))
    after = [None] * (len(layout) - before - len(common))
    views = [index.permuted([*range(len(index.shape)), *after]) for index, *_ in indices]
    table = sum(grids, np.asarray(start))
    for view, (_, length, stride) in zip(views, indices, strict=True):
        if view.value.constant is not None:
            table = table + view.on(view.value.constant).astype(INT64) % length * stride
    offsets = tape.graph.constant(table, is_dense=True)
    for view, (_, length, stride) in zip(views, indices, strict=True):
        if view.value.constant is None:
            sizes = [tape.view(float(length)), tape.view(float(stride))]
            tape.graph.require(_is_index, [view, sizes[0]], FLOAT64)
            reads = [offsets, view, *sizes]
            extent = np.broadcast_shapes(offsets.shape, view.shape)
            (offsets,) = tape.graph.run(_ADVANCE, reads, FLOAT64, INT64, extent)
    return offsets, run, tuple(shape)


def _is_index(index: Expr, length: Expr) -> Expr:
    return (index >= -length) & (index < length)


def _advance(offset: Expr, index: Expr, length: Expr, stride: Expr) -> Expr:
    """An index that fails its guard still must not lead outside the array."""
    wrapped = ops.where(index < 0, index + length, index)
    return offset + ops.where(_is_index(index, length), wrapped, 0) * stride


_ADVANCE = Program.trace(_advance, 4)


@rule("getitem")
def _getitem(tape: Any, result: Any, x: Any, key: Any) -> View:
    if is_basic(key):  # one element
        return tape.view(part_of(x, key) if x.ndim else x)
    source, out = tape.view(x), View.new(result.shape, result.dtype)
    _move(tape, _gather, out, source, *_offsets(tape, source, key)[:2])
    return out


@rule("take")
def _take(tape: Any, result: Any, x: Any, indices: Any, axis: int | None = None) -> View:
    source, out = tape.view(x), View.new(result.shape, result.dtype)
    if tape.view(indices).dtype.kind == "b":
        raise NotNative
    if axis is None:
        source, axis = tape.graph.reshape(source, (source.size,)), 0
    key = (*[slice(None)] * (axis % len(source.shape)), indices)
    _move(tape, _gather, out, source, *_offsets(tape, source, key)[:2])
    return out


def scatter(tape: Any, place: View, key: Any, values: Any, *, adds: bool) -> View:
    """``place[key] = values``, or ``numpy.add.at``. Returns ``place`` in its new value."""
    graph, (offsets, run, shape) = tape.graph, _offsets(tape, place, key)
    if not math.prod(shape) or (adds and place.dtype.kind != "f"):
        raise NotNative
    source = graph.whole(graph.cast(tape.view(values), place.dtype).broadcast(shape))
    new = graph.renewed(place)
    _move(tape, _scatter_add if adds else _scatter, new, source, offsets, run)
    return new


class Selection(np.lib.mixins.NDArrayOperatorsMixin):
    """``x[mask]`` in a node that only changes those elements and puts them back, as ELU does.

    The whole of ``x`` is changed, so no shape depends on the data. Any other use fails, and the
    node then stays in Python.
    """

    def __init__(self, whole: Any, mask: Any) -> None:
        self.whole, self.mask = whole, mask

    @staticmethod
    def under(mask: Any, value: Any) -> Any:
        if isinstance(value, Selection) and value.mask._storage.value is mask._storage.value:
            return value.whole
        if np.ndim(value):
            raise Unrecordable("a shape depends on the data")
        return value

    def __array__(self, *args: Any, **named: Any) -> Any:
        raise Unrecordable("a shape depends on the data")

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, out: Any = ()) -> Any:
        if method != "__call__" or ufunc.signature or not isinstance((*out, self)[0], Selection):
            return NotImplemented
        result = out[0] if out else Selection(None, self.mask)
        result.whole = ufunc(*(self.under(self.mask, x) for x in args))
        return result


def is_mask_for(tape: Any, x: Any, key: Any) -> bool:
    is_mask = varies(key) and key._array.dtype == bool and tape.view(key).is_whole
    return is_mask and key.shape == x.shape


def _rearrangement(function: Any) -> Any:
    """For a function that only copies elements: find where it takes each from."""

    def rearranged(tape: Any, result: Any, x: Any, *args: Any, **named: Any) -> View:
        if not is_traced(x) or any(map(varies, (*args, *named.values()))):
            raise NotNative
        source, out = tape.graph.whole(tape.view(x)), View.new(result.shape, result.dtype)
        table = function(np.arange(source.size).reshape(source.shape), *args, **named)
        _move(tape, _gather, out, source, tape.graph.constant(table, is_dense=True), 1)
        return out

    return rearranged


for _function in np.tile, np.repeat, np.roll:
    rule(_function.__name__)(_rearrangement(_function))


def _triangle(function: Any) -> Any:
    def masked(tape: Any, result: Any, x: Any, k: int = 0) -> View:
        reads = [tape.view(function(np.ones(result.shape[-2:], np.float32), k)), tape.view(x)]
        return tape.graph.apply(lambda keep, x: ops.where(keep != 0, x, 0), reads, result.dtype)

    return masked


for _side in np.tril, np.triu:
    rule(_side.__name__)(_triangle(_side))
