"""Stacking and concatenating distributions of one family, by joining their parameters."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import Given, Literal
from chainprob._batch_view import BatchView, indexable
from chainprob._cache import CACHE, reachable
from chainprob._distribution import Distribution, require_distribution
from chainprob.distributions._bases.sequence import SequenceModel
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.distributions._core.parametric import Parametric
from chainprob.distributions._foreign import Adopted, adopted
from chainprob.distributions._joined import Joined
from chainprob.distributions._wrappers.base import Wrapper, _BesideParts, arrays_in
from chainprob.distributions.independent import Independent
from chainprob.distributions.transformed_distribution import (
    TransformedDistribution,
    _is_shared_by_the_batch,
    _same,
)
from chainprob.kernels import Shape
from chainprob.transforms import Compose, ElementwiseTransform

_NOT_SETTINGS = (CACHE, "_parts", "_ndims", "_validate_args", "_needs_float64")


def stack(distributions: Iterable[chainer.Distribution], axis: int = 0) -> Any:
    """Join distributions of one family and one batch shape along a new batch axis.

    Gradients reach the parameters of each. As with ``chainer.functions.stack``, the result is
    computed from those parameters as they are now, so stack again after an update.

    Args:
        distributions: Of one class, each given the same choice of parameters.
        axis: The place of the new axis in the batch shape. A negative one counts from its end.

    >>> chainprob.stack([D.Normal(0, 1), D.Normal(5, 2)])
    Normal(loc=[0., 5.], scale=[1., 2.], batch_shape=(2,))
    """
    return _Join("stack", distributions, axis).result()


def concatenate(distributions: Iterable[chainer.Distribution], axis: int = 0) -> Any:
    """The same as :func:`stack`, along a batch axis that exists and whose length may differ.

    >>> chainprob.concatenate([D.Poisson([1, 2]), D.Poisson([3])]).mean.array.tolist()
    [1.0, 2.0, 3.0]
    """
    return _Join("concatenate", distributions, axis).result()


def _family(d: Any) -> type:
    while isinstance(d, BatchView | Adopted | Joined):
        d = d.parts[0] if isinstance(d, Joined) else d.base
    return type(d)


def _settings(d: Any) -> dict[str, Any]:
    """What a family keeps besides its parameters and parts."""
    return {
        name: value
        for name, value in d._other_attributes().items()
        # A cached_attribute leaves its value there too.
        if name not in _NOT_SETTINGS and not hasattr(getattr(type(d), name, None), "attrname")
    }


def _as_given(held: ParameterSet, name: str) -> Given:
    """A parameter with the indexing done, and plain numbers still plain."""
    value, ndim = held.given[name], held.event_ndims[name]
    if isinstance(value, Variable):
        return held._select(name, value)
    array = value.array
    event = array.shape[array.ndim - ndim :]
    for shape, index in held.selections if array.ndim > ndim else ():
        array = np.asarray(np.broadcast_to(array, shape + event)[(*index, *[slice(None)] * ndim)])
    return value._replace(array=array)


def _is_one(a: Given, b: Given) -> bool:
    """Whether two parameters are equal, now and after any write."""
    if isinstance(a, Literal) or isinstance(b, Literal):
        return type(a) is type(b) and a.shape == b.shape and bool((a.array == b.array).all())
    return a is b or (a.array is b.array and not (a.requires_grad or b.requires_grad))


def _own_shape(d: Any, name: str, shape: Shape, ndim: int) -> Shape:
    """The axes after the batch. In a sequence model with a batch, the first of them is time."""
    if not isinstance(d, SequenceModel):
        return shape[len(shape) - ndim :]
    axes = d._axes[name.partition("[")[0]]
    own = shape[axes.split(shape) :]
    return (1,) * (axes.own + (axes.lag is not None) - len(own)) + own


class _Join:
    def __init__(self, caller: str, distributions: Any, axis: Any) -> None:
        if isinstance(distributions, chainer.Distribution) or not isinstance(
            distributions, Iterable
        ):
            found = _arrays.type_name(type(distributions))
            raise TypeError(f"{caller} takes a list of distributions, not one {found}")
        self.caller, self.adds_axis, self.members = caller, caller == "stack", list(distributions)
        if not self.members:
            raise ValueError(f"{caller} needs at least one distribution")
        for index, d in enumerate(self.members):
            require_distribution(caller, f"distributions[{index}]", d)
        self.batches = [tuple(d.batch_shape) for d in self.members]
        if not isinstance(axis, numbers.Integral) or isinstance(axis, bool):
            raise TypeError(f"{caller}: axis must be an int, not {axis!r}")
        ndim = len(self.batches[0]) + self.adds_axis
        if not -ndim <= int(axis) < ndim:
            raise ValueError(
                f"{caller}: axis {axis} is out of range for batch shape {self.batches[0]}"
                + "; use stack to add an axis" * (not ndim)
            )
        self.axis = at = int(axis) % ndim
        shapes = [(*b[:at], 1, *b[at:]) if self.adds_axis else b for b in self.batches]
        others = [(len(shape), shape[:at], shape[at + 1 :]) for shape in shapes]
        what = "batch shape" + f" off axis {at}" * (not self.adds_axis)
        self.require_equal(what, others, self.batches)
        self.shape = (*shapes[0][:at], sum(shape[at] for shape in shapes), *shapes[0][at + 1 :])

    def result(self) -> Any:
        arrays: dict[str, Variable] = {}
        for index, d in enumerate(self.members):
            arrays |= arrays_in(d, f"distributions[{index}]")
        self.device = _arrays.common_device(self.caller, arrays) or _arrays.CPU
        self.dtype = _arrays.common_dtype(self.caller, arrays)
        return self.distributions(self.members, "")

    def require_equal(
        self, what: str, keys: Sequence[Any], shown: Any = None, error: type = ValueError
    ) -> None:
        for index, key in enumerate(keys):
            if key != keys[0]:
                first, other = ((shown or keys)[i] for i in (0, index))
                raise error(
                    f"{self.caller}: the distributions must agree in {what}, but "
                    f"distributions[0] has {first} and distributions[{index}] has {other}"
                )

    def distributions(self, members: Sequence[Any], path: str) -> Any:
        """Join parts whose batch shapes start with those of the members."""
        members = [d.base if isinstance(d, Adopted) else d for d in members]
        first, families = members[0], list(map(_family, members))
        names = list(map(_arrays.type_name, families))
        self.require_equal(f"{path}family", families, names, TypeError)
        if not isinstance(first, SequenceModel):  # which may have no length
            self.require_equal(f"{path}event shape", [tuple(d.event_shape) for d in members])
        found = None
        if all(type(d) is Independent for d in members):
            self.require_equal(f"{path}number of joined axes", [d._ndims for d in members])
            inner = self.distributions([d.distribution for d in members], path)
            found = Independent(inner, first._ndims)
        elif all(isinstance(d, TransformedDistribution) for d in members):
            found = self._transformed(members, path)
        elif all(isinstance(d, Parametric) for d in members):
            found = self._parametric(members, path)
        return self._side_by_side(members) if found is None else found

    def _side_by_side(self, members: Sequence[Any]) -> Distribution:
        if self.adds_axis:
            members = [indexable(d)[(*[slice(None)] * self.axis, None)] for d in members]
        return Joined(members, self.axis)

    def _shape_for(self, first: Any) -> Shape:
        return self.shape + tuple(first.batch_shape)[len(self.batches[0]) :]

    def _parts(self, parts: Sequence[Any], shapes: Sequence[Shape], path: str) -> Any:
        """Join parts, each broadcast to its shape. One that all share may stay as it is."""
        if all(part is parts[0] for part in parts) and (
            len(parts[0].batch_shape) <= len(shapes[0]) - len(self.batches[0])
        ):
            return parts[0]
        inner = [shape[len(batch) :] for shape, batch in zip(shapes, self.batches, strict=True)]
        self.require_equal(f"{path}last batch axes", inner)
        parts = [part.base if isinstance(part, Adopted) else part for part in parts]
        spread = [
            part if tuple(part.batch_shape) == shape else indexable(part).expand(shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]
        return self.distributions(spread, path)

    def _values(self, values: Sequence[Given], shapes: Sequence[Shape]) -> Given:
        """Join one parameter, each broadcast to its shape. One that all share stays as it is."""
        first = values[0]
        if len(first.shape) <= len(shapes[0]) - len(self.batches[0]) and all(
            _is_one(first, value) for value in values
        ):
            return first
        pairs = list(zip(values, shapes, strict=True))
        if all(isinstance(value, Literal) for value in values):
            arrays = [np.broadcast_to(value.array, shape) for value, shape in pairs]
            return Literal((np.stack if self.adds_axis else np.concatenate)(arrays, self.axis))
        dtype = self._dtype_for(values)
        variables = [F.broadcast_to(_arrays.as_float(v, dtype, self.device), to) for v, to in pairs]
        with chainer.using_device(self.device):
            return (F.stack if self.adds_axis else F.concat)(variables, self.axis)

    def _dtype_for(self, values: Sequence[Given]) -> np.dtype:
        """Whole numbers stay integers, which keep every digit and leave the dtype open."""
        for value in values:
            array = value.array
            is_plain = isinstance(value, Literal)
            if array.dtype.kind == "f" and not (
                is_plain and ((array == np.floor(array)) & (abs(array) < 2**62)).all()
            ):
                return self.dtype or chainer.get_dtype()
        return np.dtype(np.int64)

    def _parametric(self, members: Sequence[Any], path: str) -> Any:
        first, sets = members[0], [d._parameters for d in members]
        settings = list(map(_settings, members))
        if any(True for _ in reachable(settings)):
            return None
        self.require_equal(f"{path}choice of parameters", [sorted(held.given) for held in sets])
        for name in dict.fromkeys(name for own in settings for name in own):
            found = [own.get(name, getattr(type(first), name, None)) for own in settings]
            self.require_equal(path + name.lstrip("_"), found)
        given, ndims = {}, dict(sets[0].event_ndims)
        for name in sets[0].given:
            values = [_as_given(held, name) for held in sets]
            own = [
                _own_shape(d, name, value.shape, held.event_ndims[name])
                for d, held, value in zip(members, sets, values, strict=True)
            ]
            self.require_equal(f"the last axes of {path}{name}", own)
            given[name] = self._values(values, [d.batch_shape + own[0] for d in members])
            if given[name] is not values[0]:
                ndims[name] = len(own[0])
        dtype = self.dtype or max(held.dtype for held in sets)
        held = ParameterSet(sets[0].owner, given, ndims, sets[0].counts, dtype)
        joined = first._with(held, self._shape_for(first))
        if any(d._needs_float64 for d in members):
            joined._needs_float64 = True
        if isinstance(first, SequenceModel):
            joined._ndims = ndims
        if "_parts" in vars(first):
            joined._parts = self._named_parts(members, path)
        if isinstance(first, Wrapper):
            joined._parts = {name: adopted(part) for name, part in joined._parts.items()}
            joined._parameters = _BesideParts(held, joined._parts)
        return joined

    def _named_parts(self, members: Sequence[Any], path: str) -> Mapping[str, Any]:
        self.require_equal(f"{path}parts", [list(d._parts) for d in members])
        found = {}
        for name, first in members[0]._parts.items():
            parts = [d._parts[name] for d in members]
            kinds = ["a distribution" if hasattr(p, "batch_shape") else repr(p) for p in parts]
            self.require_equal(path + name, kinds)
            found[name] = first
            if hasattr(first, "batch_shape"):
                ndim = members[0]._inner_axes(name) if isinstance(members[0], Wrapper) else 0
                shapes = [
                    d.batch_shape + _own_shape(d, name, tuple(part.batch_shape), ndim)
                    for d, part in zip(members, parts, strict=True)
                ]
                found[name] = self._parts(parts, shapes, f"{path}{name}'s ")
        return found

    def _transformed(self, members: Sequence[Any], path: str) -> Any:
        kinds = [[type(part).__name__ for part in d.transforms] for d in members]
        self.require_equal(f"{path}transforms", kinds)
        first, chain = members[0], []
        if any(d._adds_arrays() for d in members):
            return None
        self.require_equal(f"{path}base's event shape", [d.base.event_shape for d in members])
        event = tuple(first.base.event_shape)
        for parts in zip(*(d.transforms for d in members), strict=True):
            part = joined = parts[0]
            if isinstance(part, ElementwiseTransform):
                joined = self._elementwise(parts, [d.batch_shape + event for d in members])
            elif not (_is_shared_by_the_batch(part, event) and all(_same(part, p) for p in parts)):
                joined = None
            if joined is None:
                return None
            chain.append(joined)
            mapped = tuple(part.forward_shape(event))
            event = mapped[len(mapped) - len(event) + part._ranks[0] - part._ranks[1] :]
        shapes = [d.batch_shape for d in members]
        base = self._parts([d.base for d in members], shapes, f"{path}base's ")
        joined = first._with(base, self._shape_for(first))
        joined._chain = Compose(chain)
        return joined

    def _elementwise(self, parts: Sequence[Any], shapes: Sequence[Shape]) -> Any:
        given = [part._parameters() for part in parts]
        rest = [
            {k: v for k, v in vars(part).items() if k not in ("_given", "_selections")}
            for part in parts
        ]
        if any(g.keys() != given[0].keys() for g in given) or not _same(
            rest, [rest[0]] * len(rest)
        ):
            return None
        values = {name: self._values([g[name] for g in given], shapes) for name in given[0]}
        joined = copy.copy(parts[0])
        joined._given = {k: v.array if isinstance(v, Literal) else v for k, v in values.items()}
        joined._selections = ()
        return joined
