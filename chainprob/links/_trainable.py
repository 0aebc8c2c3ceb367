"""The trainable form of any family."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import chainer
import numpy as np
from chainer import Parameter, Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.constraints import Constraint
from chainprob.links._holding import (
    Holding,
    contents,
    is_registered,
    own_copy,
    rebuilt,
    settle_numbers,
)
from chainprob.links._layer import FlowLayer
from chainprob.links._unconstrained import Unconstrained, declared_constraints
from chainprob.transforms import Transform


class Trainable(Holding):
    """Keeps a family's parameters unconstrained, and returns a distribution when called.

    Each continuous argument ``name`` becomes a Parameter ``raw_name`` in the shape of its initial
    value, less the entries that its constraint determines. Counts, infinite entries, options and
    arguments left at their defaults are not trained.

    Args:
        family: A Distribution class, or any function that returns a distribution.
        *args: The arguments of ``family``, as initial values. They may also be, or hold at any
            depth, Parameters and Links; each ``Trainable`` among them is called for its result.
        fixed: The names of arguments to leave as they are.
        constraints: A Constraint or a Transform by argument name, in place of the family's own.
        dtype: The Parameters' dtype; by default that of the arrays given.
        **kwargs: More arguments of ``family``.

    >>> link = chainprob.links.Trainable(D.Gamma, k=2, theta=[1, 3])
    >>> [name for name, _ in link.namedparams()]
    ['/raw_k', '/raw_theta']
    >>> link().mean.array.round(3)
    array([2., 6.], dtype=float32)
    """

    def __init__(
        self,
        family: Callable[..., Any],
        /,
        *args: Any,
        fixed: str | Iterable[str] = (),
        constraints: Mapping[str, Constraint | Transform] | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if not callable(family) or isinstance(family, chainer.Link):
            raise TypeError(
                f"{type(self).__name__} takes a family and then its arguments, as in "
                f"{type(self).__name__}(Normal, loc=0, scale=1), "
                f"not a {type(family).__name__} object"
            )
        self.family = family
        arguments = self._bind(args, kwargs)
        fixed = self._names("fixed", fixed, arguments)
        for name in fixed:
            if any(is_registered(item) for _, item in contents(arguments[name])):
                raise ValueError(f"{self._title}: {name} is fixed, but holds a Parameter or a Link")
        free = self._choose_free(arguments, fixed, constraints or {})
        device, starts = self._start(free, arguments, dtype)
        kept = own_copy(self._title, {k: v for k, v in arguments.items() if k not in free})
        if not (free or fixed or any(is_registered(item) for _, item in contents(kept))):
            raise ValueError(
                f"{self._title} has nothing to train: name the trainable arguments, as in "
                "constraints={'scale': chainprob.constraints.positive}"
            )
        with self.init_scope():
            for name, start in starts.items():
                raw = Parameter(chainer.initializers.Constant(start, start.dtype), start.shape)
                raw.cleargrad()
                setattr(self, f"raw_{name}", raw)
        self._hold({**kept, **own_copy(self._title, free)})
        if device is not None and device.xp is not np:
            self.to_device(device)
        if self._is_complete():
            with chainer.no_backprop_mode():
                self._build(None, {})  # the family reports its own errors now, not at first use

    @property
    def _title(self) -> str:
        return f"{type(self).__name__}({getattr(self.family, '__name__', self.family)})"

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name."""
        signature = inspect.signature(self.family)
        try:
            bound = signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._title}: {error}") from None
        arguments = {}
        for name, value in bound.items():
            kind = signature.parameters[name].kind
            if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
                raise TypeError(f"{self._title}: {name} must be an argument that has a keyword")
            arguments.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
        return {name: _as_lists(value) for name, value in arguments.items()}

    def _names(self, option: str, names: str | Iterable[str], among: Iterable[str]) -> list[str]:
        listed = [names] if isinstance(names, str) else list(names)
        for name in listed:
            if name not in among:
                raise ValueError(
                    f"{self._title}: {option} names {name!r}, which is not among {list(among)}"
                )
        return listed

    def _choose_free(
        self, arguments: dict[str, Any], fixed: list[str], chosen: Mapping[str, Any]
    ) -> dict[str, Unconstrained]:
        for name in self._names("constraints", chosen, arguments):
            if not isinstance(chosen[name], Constraint | Transform):
                raise TypeError(
                    f"{self._title}: constraints[{name!r}] must be a Constraint or a Transform, "
                    f"not {type(chosen[name]).__name__}"
                )
        free = {}
        for name, allowed in (declared_constraints(self.family, arguments) | dict(chosen)).items():
            value = arguments.get(name)
            if is_registered(value) and name in chosen:
                raise ValueError(
                    f"{self._title}: {name} is a {type(value).__name__}, which is used as it is; "
                    "to constrain it, give an initial value instead"
                )
            left_alone = value is None or name in fixed or is_registered(value)
            if not (left_alone or getattr(allowed, "discrete", False)):
                free[name] = Unconstrained(allowed)
        low, high = getattr(self.family, "ordered", None) or ("", "")
        if all(arguments.get(name) is not None for name in (low, high)):
            if high in free and high not in chosen:
                free[high] = free.pop(high)  # it is computed after its bound
                free[high].bound = low, 1
            elif low in free and low not in chosen:
                free[low] = free.pop(low)
                free[low].bound = high, -1
        return free

    def _start(
        self, free: dict[str, Unconstrained], arguments: dict[str, Any], dtype: Any
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """The device of the initial values, and the Parameters' own on the host."""
        title = self._title
        names = [*free, *(each.bound[0] for each in free.values() if each.bound)]
        declared = declared_constraints(self.family, arguments)
        names += [n for n in declared if hasattr(arguments.get(n), "dtype")]
        given = {name: _arrays.read(arguments[name], f"{title}: {name}") for name in names}
        if dtype is None:
            dtype = _arrays.common_dtype(title, given) or _arrays.default_dtype(given)
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"{title}: dtype must be a float type, not {np.dtype(dtype)}")
        with np.errstate(over="ignore"):
            values = {name: cuda.to_cpu(value.array).astype(dtype) for name, value in given.items()}
        starts = {
            name: each.start(title, name, values[name], each.bound and values[each.bound[0]])
            for name, each in free.items()
        }
        return _arrays.common_device(title, given), starts

    def _is_complete(self) -> bool:
        """Whether the family has all its arguments, with no context."""
        try:
            inspect.signature(self.family).bind(**self._held)
        except TypeError:
            return False
        inside = (item for _, item in contents(self._held))
        return all(item._is_complete() for item in inside if isinstance(item, Trainable))

    def _takes_context(self) -> bool:
        return any(
            item._takes_context() if isinstance(item, Trainable) else item.context_size > 0
            for _, item in contents(self._held)
            if isinstance(item, Trainable | FlowLayer)
        )

    def forward(self, context: ArrayLike = None, **arguments: Any) -> Any:
        """Return the distribution.

        Args:
            context: The input of every head and conditional flow layer inside.
            **arguments: Further arguments of the family, or replacements, for this call alone.
        """
        if (context is None) == self._takes_context():
            problem = "needs an input" if context is None else "takes no input, only keywords"
            raise TypeError(f"{self._title} {problem}")
        return self._build(context, arguments)

    def _raw(self, name: str, context: ArrayLike) -> Variable:
        return getattr(self, f"raw_{name}")

    def _build(self, context: ArrayLike, extra: dict[str, Any]) -> Any:
        on_host = self.xp is np
        if not on_host:
            settle_numbers(self._held, self.device)
        arguments, made = dict(extra), {}
        for name, value in self._held.items():
            if name in extra:
                continue
            if isinstance(value, Unconstrained):
                raw, edge = self._raw(name, context), None
                if value.bound:
                    what = f"{self._title}: {value.bound[0]}"
                    edge = _arrays.read(arguments[value.bound[0]], what)
                    edge = _arrays.as_float(edge, raw.dtype, self.device)
                arguments[name] = value(raw, edge)
            else:
                arguments[name] = _resolved(value, context, made)
        result = self.family(**arguments)
        if not on_host:
            settle_numbers(result, self.device)
        return result


def _as_lists(value: Any) -> Any:
    """``value`` with lists in place of ChainLists, whose members would otherwise not be called."""
    if type(value) is chainer.ChainList or type(value) is list:
        return [_as_lists(item) for item in value]
    return value


def _resolved(value: Any, context: ArrayLike, made: dict[int, Any]) -> Any:
    """``value``, with each Trainable called and each conditional layer given the context."""
    pending = False
    for _, item in contents(value):
        conditional = isinstance(item, FlowLayer) and item.context_size and context is not None
        if isinstance(item, Trainable) or conditional:
            pending = True
            if id(item) not in made:
                made[id(item)] = item.given(context) if conditional else _called(item, context)
    if not pending:
        return value
    if id(value) in made:
        return made[id(value)]
    if type(value) in (list, tuple):  # spares the other items a deep copy
        return type(value)(_resolved(item, context, made) for item in value)
    return rebuilt(value, made)


def _called(link: Trainable, context: ArrayLike) -> Any:
    if not link._takes_context():
        return link()
    return link._build(None, {}) if context is None else link(context)
