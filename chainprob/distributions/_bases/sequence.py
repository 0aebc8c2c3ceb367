"""What the sequence models share: parts with a time axis, and data with gaps."""

from __future__ import annotations

import copy
import types
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, as_int, first_index, quietly_on
from chainprob._batch_view import indexable
from chainprob._cache import reachable
from chainprob._distribution import Distribution, require_distribution, summarise
from chainprob.distributions._bases.observations import Observations, read_observations
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.distributions._core.parametric import Parametric
from chainprob.functions import concatenated, kept_where
from chainprob.kernels import Shape


class Axes(NamedTuple):
    """How to read an argument's shape or, for a distribution, its batch shape."""

    own: int
    """The number of axes after time."""
    lag: int | None
    """How many fewer entries than steps its time axis has; None if it cannot vary."""

    def split(self, shape: Shape) -> int:
        """The number of batch axes."""
        return max(0, len(shape) - self.own - (self.lag is not None))

    def entries(self, shape: Shape) -> int:
        """The length of the time axis, which is 1 for a constant."""
        return 1 if self.lag is None or len(shape) <= self.own else shape[-self.own - 1]


def _arrays_in(part: chainer.Distribution) -> Mapping[str, Any]:
    held = getattr(part, "_parameters", None)
    if isinstance(held, ParameterSet):
        return held.given
    # Only Variables are sure to be parameters: a bare array may be a table of indices.
    return {name: value for name, value in reachable(part) if isinstance(value, Variable)}


def _with_gap(xp: Any, marks: Any, ndim: int) -> Any:
    """One more step, of False. Time has ``ndim`` axes after it."""
    if marks is None:
        return None
    axis = marks.ndim - ndim - 1
    gap = xp.zeros((*marks.shape[:axis], 1, *marks.shape[axis + 1 :]), bool)
    return xp.concatenate([marks, gap], axis=axis)


class SequenceModel(Parametric):
    """A family built from arrays and from other distributions, its parts."""

    _axes: ClassVar[dict[str, Axes]]
    """For each argument of the constructor, in order."""

    def _axes_of(self, name: str) -> Axes:
        """A part that is one of several in an argument is named like ``initial[1]``."""
        return self._axes[name.partition("[")[0]]

    def _arguments(self) -> dict[str, Any]:
        return {**self._parameters.variables(), **self._parts}

    def __init__(
        self,
        arrays: Mapping[str, ArrayLike],
        parts: Mapping[str, chainer.Distribution],
        num_steps: int | None,
        validate_args: bool | None,
    ) -> None:
        owner = type(self).__name__
        for name, part in parts.items():
            require_distribution(owner, name, part)
        shapes = {name: _arrays.read(v, f"{owner}: {name}").shape for name, v in arrays.items()}
        self._ndims = {
            name: max(self._axes_of(name).own, len(shape) - self._axes_of(name).split(shape))
            for name, shape in shapes.items()
        }
        self._parts, self._validate_args = dict(parts), validate_args
        shapes |= {name: part.batch_shape for name, part in parts.items()}
        super().__init__(arrays, validate_args)
        self._varying = [n for n, shape in shapes.items() if self._axes_of(n).entries(shape) != 1]
        self._num_steps = self._count_steps(shapes, num_steps)
        batches = {
            f"{name} {shape} with batch": shape[: self._axes_of(name).split(shape)]
            for name, shape in shapes.items()
        }
        self._batch_shape = _arrays.broadcast_shape(owner, batches)
        self._aligned()

    def _event_ndims(self) -> dict[str, int]:
        return self._ndims

    def _count_steps(self, shapes: Mapping[str, Shape], num_steps: Any) -> int | None:
        owner, claims = type(self).__name__, {}
        if num_steps is not None:
            claims["num_steps"] = as_int(num_steps, f"{owner}: num_steps", least=1)
        for name in self._varying:
            axes = self._axes_of(name)
            claims[f"{name} {shapes[name]}"] = axes.entries(shapes[name]) + (axes.lag or 0)
        if len(set(claims.values())) > 1 or 0 in claims.values():
            listed = ", ".join(f"{name} gives {steps}" for name, steps in claims.items())
            raise ValueError(
                f"{owner}: there must be one positive number of steps, but {listed}; the axis "
                "after the batch and before a parameter's own is time, with one entry for each "
                "observation, one fewer for transitions, or 1 for a constant"
            )
        return next(iter(claims.values()), None)

    @property
    def num_steps(self) -> int | None:
        """The length of a sequence, or None if the model scores any length."""
        return self._num_steps

    @property
    def _steps(self) -> int:
        if self._num_steps is None:
            raise ValueError(
                f"{type(self).__name__}: this model scores sequences of any length; give it "
                "num_steps to have an event shape, samples and moments"
            )
        return self._num_steps

    @property
    def _observation_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def event_shape(self) -> Shape:
        return (self._steps, *self._observation_shape)

    @property
    def params(self) -> dict[str, Variable]:
        model = self._aligned()
        found = dict(model._parameters.variables())
        for name, part in model._parts.items():
            found |= {f"{name}.{key}": value for key, value in part.params.items()}
        return found

    @property
    def xp(self) -> Any:
        return self._aligned()._parameters.device.xp

    def _aligned(self, x: Any = None) -> Any:
        """This model, with all its plain numbers in the dtype and on the device of its arrays."""
        mine = self._parameters
        sets: list[Any] = [getattr(part, "_parameters", None) for part in self._parts.values()]
        place = _arrays.device_of(x.array) if isinstance(x, Variable) else mine.device
        if all(
            isinstance(held, ParameterSet) and held.device == place and held.dtype == mine.dtype
            for held in [mine, *sets]
        ):
            return self
        given = dict(mine.given)
        for name, part in self._parts.items():
            given |= {f"{name}.{key}": value for key, value in _arrays_in(part).items()}
        anchor = ParameterSet(mine.owner, given, {})
        if isinstance(x, Variable):
            _arrays.common_device(mine.owner, {**given, "x": x})
            anchor = anchor.adopting(anchor.dtype, place)
        if not anchor.has_own_dtype:
            widest = max(held.dtype for held in [mine, *sets] if isinstance(held, ParameterSet))
            anchor = anchor.adopting(widest, anchor.device)
        other = self._with(mine.adopting(anchor.dtype, anchor.device), self._batch_shape)
        beside = types.SimpleNamespace(_parameters=anchor)
        other._parts = {
            name: part._matched_to(beside) if hasattr(part, "_matched_to") else part
            for name, part in self._parts.items()
        }
        return other

    @property
    def _dtype(self) -> np.dtype:
        return self._aligned()._parameters.dtype

    @property
    def _is_plain(self) -> bool:
        parts = self._parts.values()
        return super()._is_plain and all(getattr(part, "_is_plain", False) for part in parts)

    def _observe(
        self, method: str, x: ArrayLike, lengths: ArrayLike, mask: ArrayLike, observed: ArrayLike
    ) -> tuple[Any, Observations]:
        """Return this model and the checked data, on one device."""
        owner = f"{type(self).__name__}.{method}"
        given = _arrays.read(x, f"{owner}: x")
        model = self._aligned(given)
        if isinstance(given, _arrays.Literal):
            given = _arrays.constant(given.array, model._parameters.device)
        shapes = self._batch_shape, self._observation_shape
        gaps = lengths, mask, observed
        data = read_observations(owner, given, *gaps, *shapes, self._validate_args)
        if method != "forecast" and self._num_steps not in (None, data.steps):
            why = f" (time is an axis of {' and '.join(self._varying)})" if self._varying else ""
            raise ValueError(
                f"{owner}: x of shape {given.shape} has {data.steps} steps, "
                f"but the model has {self._num_steps}{why}"
            )
        return model, data

    def _require_possible(self, method: str, impossible: Any) -> None:
        """Refuse to condition on evidence of probability 0. On a GPU this waits for the answer."""
        fault = (
            "x is impossible under the model{place}: its log_prob is -inf, so it has no posterior"
        )
        self._refuse(method, impossible, fault)

    def _refuse(self, method: str, is_bad: Any, fault: str, *, waits: bool = True) -> None:
        """Raise for the first bad member. ``waits`` makes that the default on a GPU too."""
        on_host = waits or isinstance(is_bad, np.ndarray | np.generic)
        checks = is_bad is not None and _arrays.should_validate(self._validate_args, on_host)
        if checks and (index := first_index(is_bad)) is not None:
            step, index = (index[-1], index[:-1]) if "{step}" in fault else (None, index)
            fault = fault.format(place=f" at batch index {index}" if index else "", step=step)
            raise ValueError(f"{type(self).__name__}.{method}: {fault}")

    def _window(self, start: int, stop: int, **replaced: Any) -> Any:
        """The model of the steps from ``start`` to ``stop``, with some arguments replaced."""
        arguments = self._arguments() | replaced
        for name in self._varying:
            own, lag = self._axes_of(name)
            whole = indexable(arguments[name]) if name in self._parts else arguments[name]
            arguments[name] = whole[(..., slice(start, stop - (lag or 0)), *[slice(None)] * own)]
        kind: Any = next(base for base in type(self).__mro__ if "_axes" in vars(base))
        model = kind(**arguments, num_steps=stop - start, validate_args=False)
        model._validate_args = self._validate_args
        return model.expand(np.broadcast_shapes(model.batch_shape, self._batch_shape))

    def _start_at(self, data: Observations, step: Any) -> dict[str, Any]:
        """The constructor's argument for the state at ``step``, given the data before it."""
        raise NotImplementedError

    def forecast(
        self,
        x: ArrayLike,
        steps: int = 1,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Any:
        """The joint distribution of the next ``steps`` observations: a model of the same kind.

        With ``lengths``, each forecast starts at the end of its own sequence. Parameters that vary
        in time must cover both ``x`` and the steps after it.
        """
        model, data = self._observe("forecast", x, lengths, mask, observed)
        owner, past = f"{type(self).__name__}.forecast", data.steps
        steps = as_int(steps, f"{owner}: steps", least=1)
        if self._varying and lengths is not None:
            raise ValueError(
                f"{owner}: {self._varying[0]} varies in time, so all forecasts must start at the "
                "same step; give mask instead of lengths"
            )
        if self._varying and past + steps > self._steps:
            raise ValueError(
                f"{owner}: {self._varying[0]} covers {self._steps} steps, "
                f"but x has {past} and {steps} more are wanted"
            )
        # One more step, with nothing observed, carries the state past the end of the data.
        x, ndim = data.x, len(self._observation_shape)
        if data.seen is not None and x.dtype.kind == "f":  # debug mode would refuse a NaN in a gap
            x = kept_where(x, data.entries(ndim))
        axis = x.ndim - ndim - 1
        last = x[(*[slice(None)] * axis, slice(past - 1, past))]
        with quietly_on(data.x.array) as xp:
            seen = xp.ones(past, bool) if data.seen is None else data.seen
            seen, entries = _with_gap(xp, seen, 0), _with_gap(xp, data.observed, ndim)
        x = concatenated(x, last, axis)
        longer = data._replace(x=x, seen=seen, observed=entries, steps=past + 1)
        start = model._window(0, past + 1)._start_at(longer, data.ends())
        return model._window(past, past + steps, **start)

    def _expanded(self, shape: Shape) -> Distribution:
        return self._with(copy.copy(self._parameters), shape)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        other = self._with(self._parameters.selecting(self._batch_shape, index), shape)
        other._parts = dict(self._parts)
        for name, part in self._parts.items():
            if split := self._axes_of(name).split(part.batch_shape):
                own = part.batch_shape[split:]
                whole = indexable(part).expand(self._batch_shape + own)
                other._parts[name] = whole[(*index, *[slice(None)] * len(own))]
        return other

    def __repr__(self) -> str:
        with chainer.no_backprop_mode():
            texts = {name: summarise(value) for name, value in self._arguments().items()}
        shown = [f"{name}={texts[name]}" for name in self._axes]
        shown += [f"num_steps={self._num_steps}"] * (self._num_steps is not None)
        shown += [f"batch_shape={self._batch_shape}"] * bool(self._batch_shape)
        return f"{type(self).__name__}({', '.join(shown)})"
