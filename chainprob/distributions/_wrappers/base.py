"""The base of distributions that are built from others, their parts."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._batch_view import BatchView
from chainprob._cache import reachable
from chainprob._distribution import Distribution, draw, require_distribution, summarise
from chainprob.distributions._core import digits
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.distributions._core.parametric import Parametric
from chainprob.distributions._foreign import Adopted, adopted, first_array
from chainprob.distributions._laws.law import Context
from chainprob.distributions._laws.methods import context_of
from chainprob.distributions.independent import Independent
from chainprob.distributions.transformed_distribution import TransformedDistribution
from chainprob.kernels import FLOAT64, Shape
from chainprob.transforms import own_variables


def arrays_in(part: Any, name: str) -> dict[str, Variable]:
    """The arrays that fix a part's dtype and device. Plain numbers do not."""
    while isinstance(part, Independent | BatchView | Adopted):
        part = part.distribution if isinstance(part, Independent) else part.base
    held = getattr(part, "_parameters", None)
    if not isinstance(held, ParameterSet):
        found = first_array(part)
        return {} if found is None else {name: found}
    arrays = {f"{name}.{key}": v for key, v in held.given.items() if isinstance(v, Variable)}
    if isinstance(part, TransformedDistribution):
        moving = own_variables(part._chain)
        return arrays_in(part.base, name) | {f"{name}.{key}": v for key, v in moving.items()}
    for key, inner in getattr(part, "_parts", {}).items():
        arrays |= arrays_in(inner, f"{name}.{key}")
    if not arrays and held.has_own_device:  # it keeps its arrays in some other way
        found = first_array(part)
        return {} if found is None else {name: found}
    return arrays


class _BesideParts(ParameterSet):
    """Parameters whose dtype and device the arrays of the parts decide too."""

    def __init__(self, own: ParameterSet, parts: Mapping[str, Any]) -> None:
        arrays: dict[str, Variable] = {}
        dtypes = [own.dtype] if own.given else []
        for name, part in parts.items():
            arrays |= arrays_in(part, name)
            if isinstance(held := getattr(part, "_parameters", None), ParameterSet):
                dtypes.append(held.dtype)
        # A read-only view, which caches do not search: they reach these through the parts.
        self._anchors = types.MappingProxyType(arrays)
        dtype = max(dtypes, default=own.dtype)
        super().__init__(own.owner, own.given, own.event_ndims, own.counts, dtype)
        self.selections = own.selections

    def _resolve(self) -> None:
        arrays = {**self._anchors, **self.given}
        dtype = _arrays.common_dtype(self.owner, arrays)
        device = _arrays.common_device(self.owner, arrays)
        self._fallback = dtype or self._fallback[0], device or self._fallback[1]
        super()._resolve()
        self.has_own_dtype, self.has_own_device = dtype is not None, device is not None
        self._seen = types.MappingProxyType({k: v.array for k, v in self._anchors.items()})

    def _refresh(self) -> None:
        if any(self._anchors[name].array is not array for name, array in self._seen.items()):
            self._resolve()
        super()._refresh()


class Wrapper(Parametric):
    """Joins parts and parameters into one batch, with one dtype and device."""

    # A float64 copy has to know which roundings its data and its parameters may carry.
    _rounds_to = FLOAT64
    _given_dtypes: Any = None

    def __init__(
        self,
        parts: Mapping[str, Any],
        parameters: Mapping[str, ArrayLike],
        validate_args: bool | None,
    ) -> None:
        owner = type(self).__name__
        for name, part in parts.items():
            require_distribution(owner, name, part)
        self._parts = {name: adopted(part) for name, part in parts.items()}
        self._validate_args = validate_args
        super().__init__(parameters, False)
        self._parameters = _BesideParts(self._parameters, self._parts)
        shapes = {
            name: value.shape[: len(value.shape) - self._event_ndims()[name]]
            for name, value in self._parameters.given.items()
        }
        for name, part in self._parts.items():
            shape = part.batch_shape
            shapes[f"{name} with batch"] = shape[: len(shape) - self._inner_axes(name)]
        self._batch_shape = _arrays.broadcast_shape(owner, shapes)
        if self._checks_values:
            self._validate()

    @property
    def _checks_values(self) -> bool:
        return _arrays.should_validate(self._validate_args, self._parameters.device is _arrays.CPU)

    def _inner_axes(self, name: str) -> int:
        """How many of a part's last batch axes are not among this distribution's."""
        return 0

    def _part(self, name: str) -> Any:
        """A part that follows the library's rules, with its plain numbers matched to the rest."""
        part = self._parts[name]
        return part._matched_to(self) if hasattr(part, "_matched_to") else part

    def _as_given(self, name: str) -> Any:
        part = self._part(name)
        return part.base if isinstance(part, Adopted) else part

    def _spread(self, name: str) -> Any:
        """A part with a member of its own for each of this distribution's."""
        part = self._part(name)
        inner = part.batch_shape[len(part.batch_shape) - self._inner_axes(name) :]
        shape = self._batch_shape + inner
        return part if part.batch_shape == shape else part.expand(shape)

    def _draw_from(self, name: str, n: int, rng: Any) -> Variable:
        return draw(self._spread(name), (n,), rng)

    def _read_data(self, x: ArrayLike, method: str) -> tuple[Any, Variable]:
        """Also checks the shape, so that an error speaks of this class and not of a part."""
        owner, event = f"{type(self).__name__}.{method}", self.event_shape
        d, x = super()._read_data(x, method)
        if self._parameters.has_own_device and d is not self:
            _arrays.common_device(owner, {**arrays_in(self, "its"), "x": x})
        name = "batch and event shape" if event else "batch shape"
        _arrays.broadcast_shape(owner, {"x": x.shape, name: self._batch_shape + event})
        return d, x

    def _context(self, *data: Variable) -> AbstractContextManager[Context]:
        return context_of(self._dtype, self._parameters.device, *data, coarse=self._rounds_to)

    def _unrounded(self) -> dict[str, Variable]:
        return self._parameters.unrounded(self.arg_constraints)

    def _widened(self) -> Any:
        own = {k: v for k, v in self._other_attributes().items() if k != "_parts"}
        if self._dtype == FLOAT64 or any(True for _ in reachable(own)):
            return self
        parts = {name: digits.widened(self._part(name)) for name in self._parts}
        if None in parts.values():
            return self
        wide = self._with_wide_parameters()
        wide._parts, wide._rounds_to, wide._given_dtypes = parts, self._dtype, self._dtypes_given()
        wide._parameters = _BesideParts(wide._parameters, parts).adopting(
            FLOAT64, self._parameters.device
        )
        return wide

    def _dtypes_given(self) -> list[np.dtype]:
        """That of each parameter, in which plain numbers count as float64."""
        return self._given_dtypes or [value.dtype for value in self._unrounded().values()]

    @property
    def params(self) -> dict[str, Variable]:
        """Its own parameters, and those of each part as ``"part.name"``."""
        found = dict(self._parameters.variables())
        for name in self._parts:
            found |= {f"{name}.{key}": v for key, v in self._as_given(name).params.items()}
        return found

    def _expanded(self, shape: Shape) -> Distribution:
        return self._with(copy.copy(self._parameters), shape)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        other = self._with(self._parameters.selecting(self._batch_shape, index), shape)
        other._parts = {
            name: self._spread(name)[(*index, *[slice(None)] * self._inner_axes(name))]
            for name in self._parts
        }
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parts = {name: adopted(part) for name, part in self._parts.items()}
        self._parameters = _BesideParts(self._parameters, self._parts)

    def _shown_parts(self) -> list[str]:
        return [repr(self._as_given(name)) for name in self._parts]

    def __repr__(self) -> str:
        with chainer.no_backprop_mode():
            own = [f"{name}={summarise(v)}" for name, v in self._parameters.variables().items()]
        batch = [f"batch_shape={self._batch_shape}"] if self._batch_shape else []
        return f"{type(self).__name__}({', '.join([*self._shown_parts(), *own, *batch])})"


def float64_copy(d: Any) -> Any:
    """``d`` in float64, with its numbers as its own dtype rounds them; None if that cannot be."""
    if not isinstance(d, Wrapper) and (not isinstance(d, Parametric) or d._holds_other_arrays()):
        wide = digits.widened(d)
        return wide if getattr(wide, "_dtype", None) == FLOAT64 else None
    held = d._parameters
    if held.dtype == FLOAT64:
        return d
    given: dict[str, Any] = {k: d._in_float64(k, v) for k, v in held.variables().items()}
    own = ParameterSet(held.owner, given, held.event_ndims, held.counts, FLOAT64)
    wide = d._with(own, d.batch_shape)
    if isinstance(d, Wrapper):
        wide._parts = {name: float64_copy(d._part(name)) for name in d._parts}
        if any(part is None for part in wide._parts.values()):
            return None
        wide._parameters = _BesideParts(own, wide._parts)
    return wide
