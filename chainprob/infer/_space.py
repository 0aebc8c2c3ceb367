"""A model's named, constrained values as one vector of free numbers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, _nesting
from chainprob._flatten import Layout
from chainprob.constraints import Constraint, real
from chainprob.functions import as_dtype
from chainprob.kernels import FLOAT64
from chainprob.transforms import Normalize, Transform, transform_to

Params = dict[str, Variable]


@contextlib.contextmanager
def once() -> Iterator[None]:
    """For maps that run once, and sooner on NumPy than a kernel could compile."""
    with (
        chainer.using_config("chainprob_cpu_backend", "numpy"),
        chainer.using_config("dtype", FLOAT64),
        chainer.no_backprop_mode(),
    ):
        yield


def entry_name(name: str, index: Iterable[int]) -> str:
    inside = ", ".join(map(str, index))
    return f"{name}[{inside}]" if inside else name


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


class Space:
    """Build and use it with ``chainer.config.dtype`` at float64."""

    def __init__(self, caller: str, start: Any, constraints: Any) -> None:
        constraints = {} if constraints is None else constraints
        for what, given in ("start", start), ("constraints", constraints):
            if not isinstance(given, Mapping):
                kind = _arrays.type_name(type(given))
                raise TypeError(f"{caller}: {what} must be a dict by name, not {kind}")
        if unknown := [name for name in constraints if name not in start]:
            raise ValueError(
                f"{caller}: constraints names {unknown[0]!r}, but start has only {list(start)}"
            )
        self.caller = caller
        self.values = {name: self._read(name, value) for name, value in start.items()}
        self.maps = {name: self._map(name, constraints.get(name, real)) for name in start}
        with once():
            self.free = {name: self._unconstrained(name) for name in start}
        leaves, structure = _nesting.split(list(self.free.values()), "start", caller)
        self.layout = Layout(leaves, structure)
        self.start: np.ndarray = self.layout.join(leaves)
        self.slots = dict(zip(start, self.layout.slots, strict=True))
        if not self.start.size:
            raise ValueError(f"{caller}: start holds no numbers that are free to vary")

    def _read(self, name: Any, value: Any) -> np.ndarray:
        if not isinstance(name, str):
            raise TypeError(f"{self.caller}: the names in start must be strings, not {name!r}")
        array = _arrays.read(value, f"{self.caller}: start[{name!r}]").array
        if not isinstance(array, np.ndarray):
            raise ValueError(f"{self.caller} runs on the CPU, but start[{name!r}] is on a GPU")
        return np.array(array, FLOAT64)

    def _map(self, name: str, given: Any) -> Transform:
        where = f"{self.caller}: constraints[{name!r}]"
        if not isinstance(given, Constraint | Transform):
            raise TypeError(f"{where} must be a constraint or a transform, not {given!r}")
        if isinstance(given, Constraint) and given.discrete:
            raise ValueError(f"{where} is discrete: sum over {name} inside log_density instead")
        onto = transform_to(given) if isinstance(given, Constraint) else given
        if not (onto.bijective or isinstance(onto, Normalize)):
            raise ValueError(f"{where} must be a bijection, which {onto!r} is not")
        return onto._in_float64() or onto

    def _unconstrained(self, name: str) -> np.ndarray:
        value, onto = self.values[name], self.maps[name]
        where, allowed = f"{self.caller}: start[{name!r}]", onto.codomain
        try:
            inside = allowed.check(value)
        except ValueError as error:
            raise ValueError(f"{where} does not fit its constraint: {error}") from None
        if (index := _arrays.first_index(~inside)) is not None:
            bad = np.broadcast_to(
                value, inside.shape + value.shape[value.ndim - allowed.event_ndim :]
            )
            fault = allowed._fault(bad[index]) or f"{entry_name(name, index)} is {bad[index]}"
            raise ValueError(f"{where} must hold {allowed}, but {fault}")
        free = np.array(onto.inverse(value).array, FLOAT64)
        if not np.isfinite(free).all():
            raise ValueError(f"{where} is on the edge of {allowed}: start strictly inside")
        other = np.asarray(free + 0.1 + np.arange(free.size).reshape(free.shape) % 3 / 10)
        inputs = np.stack([free, other]), free, other
        together, *apart = (onto(Variable(x)).array for x in inputs)
        if together.shape != np.shape(apart) or not np.allclose(together, apart, equal_nan=True):
            raise ValueError(f"{self.caller}: the map of {name} must treat leading axes as a batch")
        self.values[name] = np.broadcast_to(value, onto.forward_shape(free.shape))
        return free

    def split(self, x: Variable) -> Params:
        return dict(zip(self.maps, self.layout.cut(x), strict=True))

    def constrained(self, free: Params) -> Params:
        return {name: as_dtype(onto(free[name]), FLOAT64) for name, onto in self.maps.items()}

    def arrays(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """The values at a stack of free vectors."""
        free = {
            name: Variable(x[..., slot.start : slot.stop].reshape(x.shape[:-1] + slot.shape))
            for name, slot in self.slots.items()
        }
        with once():
            return {name: np.array(y.array) for name, y in self.constrained(free).items()}

    def with_log_dets(self, free: Params) -> tuple[Params, list[Variable]]:
        params, log_dets = {}, []
        for name, onto in self.maps.items():
            value, log_det = onto.forward_and_log_det(free[name])
            params[name] = as_dtype(value, FLOAT64)
            log_dets.append(F.sum(as_dtype(log_det, FLOAT64)))
        return params, log_dets

    def name_at(self, position: Any) -> str:
        """The entry that a free number stands for, or else its variable."""
        name, slot = next(item for item in self.slots.items() if position < item[1].stop)
        is_entry = slot.shape == self.values[name].shape and not self.maps[name]._ranks[0]
        return entry_name(name, np.unravel_index(position - slot.start, slot.shape) * is_entry)

    def entries(self) -> list[str]:
        """The name of each constrained number."""
        shapes = ((name, value.shape) for name, value in self.values.items())
        return [entry_name(name, index) for name, shape in shapes for index in np.ndindex(shape)]
