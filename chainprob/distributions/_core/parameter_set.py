"""The parameters of one distribution: as given, and as Variables that agree in dtype and device."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import Given, Literal, at_index, first_index, quietly_on
from chainprob._cache import Holder
from chainprob._chainer_internals import array_of
from chainprob._distribution import summarise
from chainprob.constraints import Constraint, pass_together
from chainprob.kernels import FLOAT64, Shape, cast

Selection = tuple[Shape, tuple[Any, ...]]


class ParameterSet(Holder):
    """Keeps what the user gave, and converts, moves and indexes it only on demand.

    That is how a distribution built once, and its slices, follow the Parameters they came from.
    """

    def __init__(
        self,
        owner: str,
        given: dict[str, Given],
        event_ndims: Mapping[str, int],
        counts: Container[str] = (),
        dtype: np.dtype | None = None,
    ) -> None:
        self.owner, self.given, self.event_ndims = owner, given, event_ndims
        self.counts = counts
        self.selections: tuple[Selection, ...] = ()
        self._fallback = dtype, _arrays.CPU
        self._resolve()
        self._fallback = dtype or self.dtype, _arrays.CPU

    def _is_ready(self) -> bool:
        """Whether all are NumPy Variables of one float dtype, with nothing to convert."""
        arrays = [array_of(x) for x in self.given.values() if isinstance(x, Variable)]
        if not arrays or len(arrays) < len(self.given) or self.counts:
            return False
        dtype = getattr(arrays[0], "dtype", None)
        for array in arrays:
            if type(array) is not np.ndarray or array.dtype is not dtype:
                return False
        self.dtype, self._resolved_from = arrays[0].dtype, arrays
        return self.dtype.kind == "f"

    def _resolve(self) -> None:
        self._variables: dict[str, Any]
        if self._is_ready():
            self.has_own_dtype = self.has_own_device = True
            self._device, self._variables = _arrays.CPU, self.given
            return
        dtype = _arrays.common_dtype(self.owner, self.given)
        device = _arrays.common_device(self.owner, self.given)
        self.has_own_dtype, self.has_own_device = dtype is not None, device is not None
        self.dtype = dtype or self._fallback[0] or _arrays.default_dtype(self.given)
        self._device = device or self._fallback[1]
        self._variables = {
            name: _arrays.as_float(value, self._dtype_of(name), self._device)
            for name, value in self.given.items()
        }
        self._resolved_from = [
            x.array if isinstance(x, Literal) else array_of(x) for x in self.given.values()
        ]

    def _dtype_of(self, name: str) -> np.dtype:
        # A count keeps every digit: float16 cannot even hold 2049.
        return np.dtype(np.float64) if name in self.counts else self.dtype

    def forget(self) -> None:
        self._resolve()

    def _refresh(self) -> None:
        for value, array in zip(self.given.values(), self._resolved_from, strict=True):
            # to_device replaces a Parameter's array.
            if not isinstance(value, Literal) and array_of(value) is not array:
                self._resolve()
                return

    @property
    def device(self) -> Any:
        self._refresh()
        return self._device

    def variables(self) -> dict[str, Variable]:
        self._refresh()
        if not self.selections:
            return self._variables
        return {name: self._select(name, value) for name, value in self._variables.items()}

    def _select(self, name: str, value: Variable) -> Variable:
        ndim = self.event_ndims[name]
        if value.ndim == ndim:
            return value
        event = value.shape[value.ndim - ndim :]
        for shape, index in self.selections:
            value = F.broadcast_to(value, shape + event)[(*index, *[slice(None)] * ndim)]
        return value

    def batch_shape(self) -> Shape:
        batches = set()
        for name, array in zip(self.given, self._resolved_from, strict=True):
            kept = array.ndim - self.event_ndims[name]
            batches.add(array.shape[:kept] if kept >= 0 else None)
        if len(batches) == 1 and (only := batches.pop()) is not None:
            return only
        shapes = {}
        for name, value in self.given.items():
            kept = len(value.shape) - self.event_ndims[name]
            if kept < 0:
                raise ValueError(
                    f"{self.owner}: {name} needs at least {self.event_ndims[name]} axes, "
                    f"but has shape {value.shape}"
                )
            label = name if kept == len(value.shape) else f"{name} {value.shape} with batch"
            shapes[label] = value.shape[:kept]
        return _arrays.broadcast_shape(self.owner, shapes)

    def selecting(self, shape: Shape, index: tuple[Any, ...]) -> ParameterSet:
        other = copy.copy(self)
        other.selections = (*self.selections, (shape, index))
        return other

    def adopting(self, dtype: np.dtype, device: Any) -> ParameterSet:
        """These parameters, with ``dtype`` and ``device`` wherever no array of theirs decides."""
        same_dtype = self.has_own_dtype or dtype == self.dtype
        if same_dtype and (self.has_own_device or device == self.device):
            return self
        other = copy.copy(self)
        other._fallback = dtype, device
        other._resolve()
        return other

    def _unrounded(self, name: str, constraint: Constraint) -> Given:
        """A parameter as it was given, unless it is numbers that only rounding makes valid."""
        value = self.given[name]
        if isinstance(value, Variable):
            return value
        exact = cast(value.array, FLOAT64)
        with np.errstate(all="ignore"):
            valid = constraint.holds_everywhere(exact)
        return Literal(exact if valid else cast(exact, self._dtype_of(name)))

    def unrounded(self, constraints: Mapping[str, Constraint]) -> dict[str, Variable]:
        """The same as :meth:`variables`, but with numbers and integers in float64."""
        found = {
            name: _arrays.as_float(self._unrounded(name, constraints[name]), FLOAT64, self.device)
            for name in self.given
        }
        return {k: self._select(k, v) for k, v in found.items()} if self.selections else found

    def widened(
        self, constraints: Mapping[str, Constraint], widen: Callable[[str, Variable], Variable]
    ) -> ParameterSet:
        """These parameters in float64, to which ``widen(name, value)`` brings a narrower float."""
        given = {name: self._unrounded(name, constraints[name]) for name in self.given}
        for name, value in given.items():
            if value.array.dtype.kind != "f" or value.array.dtype == FLOAT64:
                continue
            if isinstance(value, Literal):
                given[name] = Literal(widen(name, _arrays.constant(value.array, _arrays.CPU)).array)
            else:
                given[name] = widen(name, value)
        other = ParameterSet(self.owner, given, self.event_ndims, self.counts, FLOAT64)
        other.selections = self.selections
        return other.adopting(FLOAT64, self.device)

    def validate(self, constraints: Mapping[str, Constraint]) -> None:
        arrays = {name: value.raw_array for name, value in self._variables.items()}
        if arrays and pass_together([constraints[name] for name in arrays], list(arrays.values())):
            return
        for name, array in arrays.items():
            if not constraints[name].holds_everywhere(array):
                found = describe_violation(name, array, constraints[name])
                given = self.given[name]
                if isinstance(given, Literal) and constraints[name].check(given.array).all():
                    found += f" (once rounded to {array.dtype})"
                raise ValueError(f"{self.owner}: {found}")

    def to_state(self) -> dict[str, Any]:
        """Plain containers only: this is a stored format."""
        values = {
            name: value.array if isinstance(value, Literal) else value
            for name, value in self.given.items()
        }
        return {"values": values, "dtype": self.dtype.name, "selections": self.selections}

    @classmethod
    def from_state(
        cls,
        owner: str,
        state: dict[str, Any],
        event_ndims: Mapping[str, int],
        counts: Container[str],
    ) -> ParameterSet:
        given = {
            name: value if isinstance(value, Variable) else Literal(value)
            for name, value in state["values"].items()
        }
        restored = cls(owner, given, event_ndims, counts, np.dtype(state["dtype"]))
        restored.selections = state["selections"]
        return restored


def describe_violation(name: str, array: Any, constraint: Constraint) -> str:
    with quietly_on(array):
        index = first_index(~constraint.holds(array)) or ()
    value = np.asarray(chainer.backends.cuda.to_cpu(array)[index])
    with np.errstate(all="ignore"):
        why = constraint._fault(value)
    found = summarise(value, precision=None)
    return f"{name} must hold {constraint}, but is {found}{at_index(index)}{why and ': '}{why}"
