"""The trainable form of any family."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Parameter, Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.constraints import Constraint
from chainprob.distributions import Independent, Parametric, TransformedDistribution, Wrapper
from chainprob.kernels import cast
from chainprob.links._layer import FlowLayer
from chainprob.links._nested_chain import (
    NestedChain,
    contents,
    is_registered,
    own_copy,
    rebuilt,
    settle_numbers,
)
from chainprob.links._unconstrained import (
    Enclosed,
    Unconstrained,
    declared_constraints,
    ordered_pair,
    settings,
)
from chainprob.transforms import Transform


class Trainable(NestedChain):
    """Keeps a family's parameters unconstrained, and returns a distribution when called.

    Each continuous argument ``name`` becomes a Parameter ``raw_name`` in the shape of its initial
    value, less the entries that its constraint determines. Counts, infinite entries and arguments
    left at their defaults are not trained. Nor, unless ``free`` names them, are settings: a
    ``temperature``, a ``width``, an ``adjacency``, and a ``low`` or ``high`` other than Uniform's.

    Args:
        family: A Distribution class, or any function that returns a distribution.
        *args: The arguments of ``family``, as initial values. They may also be, or hold at any
            depth, Parameters and Links; each ``Trainable`` among them is called for its result.
        fixed: The names of arguments to leave as they are.
        free: The names of settings to train after all.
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
        free: str | Iterable[str] = (),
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
        wanted = [*self._names("free", free, arguments), *(constraints or {})]
        fixed += [name for name in settings(family) if name in arguments and name not in wanted]
        maps = self._choose_maps(arguments, fixed, constraints or {})
        for name in wanted:
            if name not in maps:
                raise ValueError(
                    f"{self._title}: {name} cannot be trained: it must be given as numbers, have a "
                    "continuous constraint, and not be fixed"
                )
        if dtype is not None:
            arguments |= self._fixed_in_dtype(arguments, fixed, dtype)
        device, starts = self._start(maps, arguments, dtype)
        kept = {name: value for name, value in arguments.items() if name not in maps}
        self._held = own_copy(self._title, kept | maps)
        if not (maps or fixed or self._found()):
            raise ValueError(
                f"{self._title} has nothing to train: give it a Link or a Parameter, or name its "
                "trainable arguments, as in constraints={'scale': chainprob.constraints.positive}"
            )
        with self.init_scope():
            for name, start in starts.items():
                raw = Parameter(chainer.initializers.Constant(start, start.dtype), start.shape)
                raw.cleargrad()
                setattr(self, f"raw_{name}", raw)
        devices = [device, *(item.device for item in self._found().values())]
        if gpus := [each for each in devices if each is not None and each.xp is not np]:
            self.to_device(gpus[0])
        self._takes_context = any(map(_takes_context, self._found().values()))
        self._try_out()
        self._register()

    def __repr__(self) -> str:
        return self._title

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
        arguments: dict[str, Any] = {}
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

    def _choose_maps(
        self, arguments: dict[str, Any], fixed: list[str], chosen: Mapping[str, Any]
    ) -> dict[str, Unconstrained]:
        for name in self._names("constraints", chosen, arguments):
            if not isinstance(chosen[name], Constraint | Transform):
                raise TypeError(
                    f"{self._title}: constraints[{name!r}] must be a Constraint or a Transform, "
                    f"not {type(chosen[name]).__name__}"
                )
        maps = {}
        for name, allowed in (declared_constraints(self.family, arguments) | dict(chosen)).items():
            value = arguments.get(name)
            left_alone = value is None or name in fixed or is_registered(value)
            if not (left_alone or getattr(allowed, "discrete", False)):
                maps[name] = Unconstrained(allowed)
        low, high = ordered_pair(self.family)
        if all(arguments.get(name) is not None for name in (low, high)):
            if high in maps and high not in chosen:
                maps[high] = maps.pop(high)  # it is computed after its bound
                maps[high].bound = low, 1
            elif low in maps and low not in chosen:
                maps[low] = maps.pop(low)
                maps[low].bound = high, -1
            pairs = getattr(self.family, "_at_most", ())
            for name in [n for n in maps if n not in chosen and {(low, n), (n, high)} <= {*pairs}]:
                del maps[name]  # it is computed after both
                maps[name] = Enclosed(low, high)
        return maps

    def _fixed_in_dtype(
        self, arguments: dict[str, Any], fixed: list[str], dtype: Any
    ) -> dict[str, Any]:
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"{self._title}: dtype must be a float type, not {np.dtype(dtype)}")
        constants = [name for name in fixed if not is_registered(arguments[name])]
        arrays = {name: chainer.as_array(arguments[name]) for name in constants}
        floats = {k: v for k, v in arrays.items() if hasattr(v, "astype") and v.dtype.kind == "f"}
        return {name: cast(array, np.dtype(dtype)) for name, array in floats.items()}

    def _start(
        self, maps: dict[str, Unconstrained], arguments: dict[str, Any], dtype: Any
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """The device of the initial values, and the Parameters' own on the host."""
        title = self._title
        names = [*maps, *(edge for each in maps.values() for edge in each.edges)]
        declared = declared_constraints(self.family, arguments)
        names += [n for n in declared if hasattr(arguments.get(n), "dtype") and n != "adjacency"]
        given = {name: _arrays.read(arguments[name], f"{title}: {name}") for name in names}
        if dtype is None:
            typed = {name: value for name, value in given.items() if name != "mask"}
            dtype = _arrays.common_dtype(title, typed) or _arrays.default_dtype(typed)
        for name, each in maps.items():
            _arrays.broadcast_shape(title, {n: given[n].shape for n in (*each.edges, name)})
        with np.errstate(over="ignore"):
            values = {name: cuda.to_cpu(value.array).astype(dtype) for name, value in given.items()}
        starts = {
            name: each.start(title, name, values[name], *(values[edge] for edge in each.edges))
            for name, each in maps.items()
        }
        return _arrays.common_device(title, given), starts

    def _try_out(self) -> None:
        """Let the family report its errors now, and note the batch rank of each argument."""
        self._batch_rank, self._ranks = 0, dict.fromkeys(self._held, 0)
        inside = (item for item in self._found().values() if isinstance(item, Trainable))
        self._is_complete: bool = all(item._is_complete for item in inside)
        try:
            inspect.signature(self.family).bind(**self._held)
        except TypeError:  # the rest come with each call
            self._is_complete = False
        if self._is_complete:
            with chainer.no_backprop_mode():
                result = self._build(None, {})
            if isinstance(result, Parametric | TransformedDistribution):
                self._batch_rank = len(result.batch_shape)
                inner = result._inner_axes if isinstance(result, Wrapper) else lambda name: 0
                self._ranks = {name: self._batch_rank + inner(name) for name in self._held}
            elif isinstance(result, Independent):
                self._batch_rank = len(result.batch_shape)

    def forward(self, context: ArrayLike = None, **arguments: Any) -> Any:
        """Return the distribution.

        Args:
            context: The input of every head and conditional flow layer inside.
            **arguments: Further arguments of the family, or replacements, for this call alone.
        """
        if (context is None) == self._takes_context:
            problem = "needs an input" if context is None else "takes no input, only keywords"
            raise TypeError(f"{self._title} {problem}")
        return self._build(context, arguments)

    def _raw(self, name: str, context: ArrayLike) -> Variable:
        return getattr(self, f"raw_{name}")

    def _build(self, context: ArrayLike, extra: dict[str, Any]) -> Any:
        on_host = self.xp is np
        if not on_host:
            settle_numbers(self._held, self.device)
        arguments = dict(extra)
        made: dict[int, Any] = {}
        for name, value in self._held.items():
            if name in extra:
                continue
            if isinstance(value, Unconstrained):
                raw = self._raw(name, context)
                read = (_arrays.read(arguments[n], f"{self._title}: {n}") for n in value.edges)
                edges = (_arrays.as_float(edge, raw.dtype, self.device) for edge in read)
                arguments[name] = value(raw, *edges)
            else:
                arguments[name] = _resolved(value, context, self._ranks[name], made)
        result = self.family(**arguments)
        if not on_host:
            settle_numbers(result, self.device)
        return result


def _as_lists(value: Any) -> Any:
    """``value`` with lists in place of ChainLists, whose members would otherwise not be called."""
    if type(value) is chainer.ChainList or type(value) is list:
        return [_as_lists(item) for item in value]
    return value


def _takes_context(item: Any) -> bool:
    if isinstance(item, FlowLayer):
        return item.context_size > 0
    return isinstance(item, Trainable) and item._takes_context


def _resolved(value: Any, context: ArrayLike, rank: int, made: dict[int, Any]) -> Any:
    """``value``, with each Trainable called and each conditional layer given the context.

    The context's axes go in front of the ``rank`` batch axes that ``value`` stands for.
    """
    pending = False
    for _, item in contents(value):
        if isinstance(item, Trainable) or (context is not None and _takes_context(item)):
            pending = True
            if id(item) not in made:
                made[id(item)] = _called(item, context, rank)
    if not pending:
        return value
    if id(value) in made:
        return made[id(value)]
    if type(value) in (list, tuple):  # spares the other items a deep copy
        return type(value)(_resolved(item, context, rank, made) for item in value)
    return rebuilt(value, made)


def _called(link: Any, context: ArrayLike, rank: int) -> Any:
    if not _takes_context(link):
        return link()
    if context is None:
        return link._build(None, {})
    if isinstance(link, FlowLayer):
        return link.given(_padded(context, rank))
    return link(_padded(context, rank - link._batch_rank))


def _padded(context: ArrayLike, count: int) -> ArrayLike:
    if count <= 0:
        return context
    given = _arrays.read(context, "the input")
    shape = (*given.shape[:-1], *(1,) * count, *given.shape[-1:])
    return (
        F.reshape(given, shape)
        if isinstance(given, Variable)
        else given.array.reshape(shape).tolist()
    )
