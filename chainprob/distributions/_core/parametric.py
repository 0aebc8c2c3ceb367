"""The base of families that are defined by a few named arrays."""

from __future__ import annotations

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._cache import CACHE, cached_property, reachable
from chainprob._chainer_internals import array_of
from chainprob._distribution import Distribution, summarise
from chainprob._random import Noise
from chainprob.constraints import Constraint
from chainprob.distributions._core import digits
from chainprob.distributions._core.parameter_set import ParameterSet
from chainprob.functions import as_dtype
from chainprob.kernels import FLOAT64, Shape

_PICKLE_FORMAT = 1


class parameter(cached_property[Variable]):
    """Declare a parameter of a family, as a class attribute.

    Args:
        constraint: The values that it may take.
        doc: What it means.
        otherwise: Derives it from the distribution, for when the user gives another in its place.
    """

    def __init__(
        self, constraint: Constraint, doc: str = "", otherwise: Callable[[Any], Any] | None = None
    ) -> None:
        super().__init__(self._compute)
        self.constraint, self.otherwise, self.__doc__ = constraint, otherwise, doc

    def _compute(self, distribution: Parametric) -> Variable:
        if self.name in distribution._parameters.given:
            return distribution._parameters.variables()[self.name]
        return digits.moment(distribution, lambda d: d._derive(self))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> parameter: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Variable: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is not None:
            held = instance._parameters
            if self.name in held.given and not held.selections:
                return held.variables()[self.name]
        return super().__get__(instance, owner)


def one_of(owner: object, **choices: ArrayLike) -> dict[str, ArrayLike]:
    """The one keyword that is not None."""
    given = {name: value for name, value in choices.items() if value is not None}
    if len(given) != 1:
        raise ValueError(
            f"{type(owner).__name__}: give exactly one of {' and '.join(choices)}, "
            f"not {' and '.join(given) or 'none'}"
        )
    return given


def _naming_keywords(init: Callable[..., None]) -> Callable[..., None]:
    """Make a constructor answer an unknown keyword, such as PyTorch's ``logits``, with its own."""

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **named: Any) -> None:
        try:
            init(self, *args, **named)
        except TypeError:
            known = list(inspect.signature(init).parameters)[1:]
            unknown = next((name for name in named if name not in known), None)
            if unknown is None:
                raise
            close = [name for name in known if unknown.startswith(name)][-1:]
            close = close or difflib.get_close_matches(unknown, known, 1)
            raise TypeError(
                f"{type(self).__name__} got an unexpected keyword argument {unknown!r}: "
                + "".join(f"did you mean {name!r}? " for name in close)
                + f"Its arguments are {', '.join(known)}"
            ) from None

    return __init__


class Parametric(Distribution):
    """Reads, broadcasts, checks, indexes and pickles the parameters that a subclass declares."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}
    """The constraint on each parameter."""

    _counts: ClassVar[set[str]] = set()
    _declared_ndims: ClassVar[dict[str, int]] = {}

    _needs_float64 = False
    """Whether the parameters are plain numbers that rounding to the dtype makes invalid."""

    _rounding_moves_atoms = False
    """Whether there are point masses at places that depend on the dtype."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.arg_constraints = {
            name: member.constraint
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, parameter)
        }
        cls._counts = {name for name, allowed in cls.arg_constraints.items() if allowed.discrete}
        cls._declared_ndims = {name: c.event_ndim for name, c in cls.arg_constraints.items()}
        if cls.__module__.startswith("chainprob."):  # a user's code may bring arrays of its own
            digits.keep_digits(cls)
            if "__init__" in vars(cls):
                cls.__init__ = _naming_keywords(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, parameters: Mapping[str, ArrayLike], validate_args: bool | None = None):
        owner, given = type(self).__name__, {}
        for name, value in parameters.items():
            if name not in self.arg_constraints:
                raise TypeError(f"{owner} declares no parameter {name!r}")
            given[name] = _arrays.read(value, f"{owner}: {name}")
        self._parameters = ParameterSet(owner, given, self._event_ndims(), self._counts)
        self._batch_shape = self._parameters.batch_shape()
        self._check_event_shapes()
        if _arrays.should_validate(validate_args, self._parameters._device is _arrays.CPU):
            self._check_values()

    def _check_values(self) -> None:
        try:
            self._validate()
        except ValueError:
            if not self._is_valid_unrounded():
                raise
            self._needs_float64 = True

    def _is_valid_unrounded(self) -> bool:
        if not self._is_plain or (wide := self._widened()) is self:
            return False
        try:
            wide._validate()
        except ValueError:
            return False
        return True

    def _event_ndims(self) -> dict[str, int]:
        return self._declared_ndims

    def _check_event_shapes(self) -> None:
        """Raise if the parameters' trailing axes disagree. This runs even without validation."""

    def _validate(self) -> None:
        self._parameters.validate(self.arg_constraints)

    def _derive(self, wanted: parameter) -> Variable:
        if wanted.otherwise is None:
            raise AttributeError(f"this {type(self).__name__} was not given {wanted.name}")
        return wanted.otherwise(self)

    @property
    def batch_shape(self) -> Shape:
        return self._batch_shape

    @property
    def event_shape(self) -> Shape:
        return ()

    @property
    def params(self) -> dict[str, Variable]:
        return dict(self._parameters.variables())

    @property
    def xp(self) -> Any:
        return self._parameters.device.xp

    @property
    def _dtype(self) -> np.dtype:
        return self._parameters.dtype

    @property
    def _is_plain(self) -> bool:
        """Whether no float array decides the dtype."""
        return not self._parameters.has_own_dtype

    def _widened(self) -> Any:
        if self._parameters.dtype == FLOAT64 or self._holds_other_arrays():
            return self
        return self._with_wide_parameters()

    def _with_wide_parameters(self) -> Any:
        wide = self._parameters.widened(self.arg_constraints, self._in_float64)
        return self._with(wide, self._batch_shape)

    def _in_float64(self, name: str, value: Variable) -> Variable:
        """A parameter that is valid to within its own rounding has to stay valid."""
        return as_dtype(value, FLOAT64)

    def _read_data(self, x: ArrayLike, method: str) -> tuple[Any, Variable]:
        """Return this distribution and the data ``x`` on one device."""
        owner = f"{type(self).__name__}.{method}"
        x, held = _arrays.read(x, f"{owner}: x"), self._parameters
        device = held.device
        if isinstance(x, _arrays.Literal):
            return self, _arrays.constant(x.array, device)
        place = _arrays.device_of(array_of(x))
        if place is device or place == device:
            return self, x
        if held.has_own_device:
            _arrays.common_device(owner, {**held.given, "x": x})
        return self._with(held.adopting(held.dtype, place), self._batch_shape), x

    def _read_points(self, x: ArrayLike, method: str = "log_prob") -> tuple[Any, Variable]:
        """The same for events with axes, whose shape is checked."""
        d, x = self._read_data(x, method)
        owner, split = f"{type(self).__name__}.{method}", x.ndim - len(self.event_shape)
        if split < 0 or x.shape[split:] != self.event_shape:
            raise ValueError(
                f"{owner}: x must end in the event shape {self.event_shape}, "
                f"but has shape {x.shape}"
            )
        shapes = {f"x {x.shape} with batch": x.shape[:split], "batch shape": self.batch_shape}
        _arrays.broadcast_shape(owner, shapes)
        return d, x

    def _matched_to(self, other: Any) -> Any:
        """This distribution, with its plain numbers matched to the arrays of ``other``."""
        mine, theirs = self._parameters, getattr(other, "_parameters", None)
        if not isinstance(theirs, ParameterSet) or (mine.has_own_dtype and mine.has_own_device):
            return self
        dtype = theirs.dtype if theirs.has_own_dtype else max(mine.dtype, theirs.dtype)
        adopted = mine.adopting(dtype, theirs.device)
        return self if adopted is mine else self._with(adopted, self._batch_shape)

    def _to_batch(self, value: Variable, event_ndim: int = 0) -> Variable:
        """Broadcast a result over the batch axes that no parameter of its own has."""
        split = value.ndim - event_ndim
        shapes = {"x": value.shape[:split], "batch shape": self._batch_shape}
        shape = _arrays.broadcast_shape(type(self).__name__, shapes) + value.shape[split:]
        return value if shape == value.shape else F.broadcast_to(value, shape)

    def _enumerated(self, values: np.ndarray, expand: bool) -> Variable:
        """Lay out a support, given along the first axis of ``values``, against the batch."""
        event = values.shape[1:]
        column = values.reshape(len(values), *[1] * len(self._batch_shape), *event)
        support = _arrays.constant(column, self._parameters.device)
        shape = (len(values), *self._batch_shape, *event)
        return F.broadcast_to(support, shape) if expand else support

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        """Draw an array whose shape is ``shape``, which ends in the batch, then the event."""
        raise self._lacks("sample_n")

    def _noise_for(self, sample_shape: int | Shape, rng: Any) -> tuple[Shape, Noise]:
        if self._needs_float64 and self._dtype != FLOAT64:
            raise ValueError(
                f"{type(self).__name__} cannot draw {self._dtype} samples, because its parameters "
                'are not valid in that dtype: set chainer.config.dtype = np.dtype("float64")'
            )
        shape = _arrays.as_shape(sample_shape, "sample_shape") + self._batch_shape
        return shape, Noise(self._parameters.device, rng)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self._draw(*self._noise_for(_arrays.as_shape(n, "n"), rng))

    def sample(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        if type(self).sample_n is not Parametric.sample_n:
            return super().sample(sample_shape, rng)
        return self._draw(*self._noise_for(sample_shape, rng))

    def _with(self, parameters: ParameterSet, batch_shape: Shape) -> Any:
        other = object.__new__(type(self))
        other.__dict__.update(self._other_attributes())
        other._parameters, other._batch_shape = parameters, batch_shape
        return other

    def _strict(self) -> Any:
        parts = getattr(self, "_parts", {})
        strict = {name: getattr(p, "_strict", lambda p=p: p)() for name, p in parts.items()}
        if all(strict[name] is part for name, part in parts.items()):
            return self
        other = self._with(self._parameters, self._batch_shape)
        other._parts = strict
        return other

    def _other_attributes(self) -> dict[str, Any]:
        own = (CACHE, "_parameters", "_batch_shape")
        return {name: value for name, value in vars(self).items() if name not in own}

    def _holds_other_arrays(self) -> bool:
        return any(True for _ in reachable(self._other_attributes()))

    def _expanded(self, shape: Shape) -> Distribution:
        if self._holds_other_arrays():
            return super()._expanded(shape)
        return self._with(copy.copy(self._parameters), shape)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        if self._holds_other_arrays():
            return super()._indexed(index, shape)
        return self._with(self._parameters.selecting(self._batch_shape, index), shape)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": _PICKLE_FORMAT,
            "parameters": self._parameters.to_state(),
            "batch_shape": self._batch_shape,
            "attributes": self._other_attributes(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner = type(self).__name__
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(f"this {owner} was saved by a newer chainprob: upgrade to load it")
        self.__dict__.update(state["attributes"])
        self._parameters = ParameterSet.from_state(
            owner, state["parameters"], self._event_ndims(), self._counts
        )
        self._batch_shape = state["batch_shape"]

    def __repr__(self) -> str:
        with chainer.no_backprop_mode():
            shown = [f"{name}={summarise(v)}" for name, v in self._parameters.variables().items()]
        if self._batch_shape:
            shown.append(f"batch_shape={self._batch_shape}")
        return f"{type(self).__name__}({', '.join(shown)})"
