"""Transforms applied in turn, and transforms whose events are joined."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import chainer
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._chainer_internals import new_variable
from chainprob.constraints import Constraint
from chainprob.functions import node_for
from chainprob.kernels import Expr, Shape, formula
from chainprob.transforms import _supports
from chainprob.transforms._base import Carried, Transform, carried
from chainprob.transforms._placement import Place, own_variables, place_of
from chainprob.transforms._points import Point


@formula
def _log_det(log_det: Expr) -> Expr:
    return log_det


@formula
def _add_log_det(total: Expr, log_det: Expr) -> Expr:
    return total + log_det


def zero_log_det(x: Variable, ndim: int) -> Variable:
    """A constant 0 for each event of rank ``ndim``."""
    with chainer.backends.cuda.get_device_from_array(x.array):
        return new_variable(x.xp.zeros(x.shape[: x.ndim - ndim], x.dtype), False)


def with_log_det(total: Variable | None, log_det: Variable, events: Shape, ndim: int) -> Variable:
    """Add a log-determinant that broadcasts to ``events``, summed over the last ``ndim`` axes."""
    if ndim or log_det.shape != events:
        log_det = node_for(_log_det).over([log_det], events, ndim)
    return log_det if total is None else node_for(_add_log_det).over([total, log_det])


def carried_or_mapped(transform: Transform, x: Variable | Point, scored: bool) -> Carried:
    """:func:`carried`, or for a Variable that the map cannot saturate, the ordinary result."""
    result = carried(transform, x, scored)
    if result is not None or isinstance(x, Point) or transform._may_saturate:
        return result
    return transform.forward_and_log_det(x) if scored else (transform.forward(x), None)


def flattened(transforms: Any, owner: str) -> Iterator[Transform]:
    if type(transforms) is Compose:
        yield from transforms.parts
    elif isinstance(transforms, Transform):
        yield transforms
    elif isinstance(transforms, list | tuple | chainer.ChainList):
        for item in transforms:
            yield from flattened(item, owner)
    elif isinstance(transforms, type) and issubclass(transforms, Transform):
        raise TypeError(f"{owner} takes instances, not classes: call {transforms.__name__}()")
    else:
        raise TypeError(f"{owner} takes transforms, not {_arrays.type_name(type(transforms))}")


def read_for(transform: Transform, value: ArrayLike, name: str) -> Variable:
    """Data for a transform made of others. Numbers and integers go where its Variables are."""
    given = _arrays.read(value, f"{type(transform).__name__}: {name}")
    if isinstance(given, Variable) and given.dtype.kind == "f":
        return given
    floats = [v for v in own_variables(transform).values() if v.dtype.kind == "f"]
    if floats:
        return _arrays.as_float(given, *Place.of(floats[0]))
    return _arrays.as_float(given, _arrays.default_dtype({name: given}), _arrays.CPU)


class Compose(Transform):
    """Applies transforms in turn, first to last. With none it is the identity.

    Args:
        transforms: Transforms, in lists nested to any depth.

    >>> T = chainprob.transforms
    >>> T.Compose([T.Exp(), T.Affine(1, 2)]).codomain
    numbers in (1.0, inf)
    """

    parts: tuple[Transform, ...]
    """The transforms, with lists and inner compositions flattened."""

    def __init__(self, transforms: Any = ()) -> None:
        self.parts = tuple(flattened(transforms, type(self).__name__))
        changing = [part for part in self.parts if not part._only_rearranges]
        for first, second in itertools.pairwise(changing):
            gives, takes = first.codomain, second.domain
            if first.bijective and second.bijective and not _supports.alike(gives, takes):
                raise ValueError(
                    f"{type(self).__name__}: {second!r} is a map of {takes}, of event rank "
                    f"{takes.event_ndim}, but {first!r} gives {gives}, of rank {gives.event_ndim}"
                )

    @property
    def _ranks(self) -> tuple[int, int]:
        needed = change = 0
        for takes, gives in (part._ranks for part in self.parts):
            needed = max(needed, takes - change)
            change += gives - takes
        return needed, needed + change

    @property
    def domain(self) -> Constraint:  # type: ignore[override]
        return Compose([part.inv for part in reversed(self.parts)]).codomain

    @property
    def codomain(self) -> Constraint:  # type: ignore[override]
        support: Constraint = constraints.real
        place = place_of(self)
        for part in self.parts:
            support = part._image(support, place) or _supports.of_elements(part.codomain)
        return _supports.with_rank(support, self._ranks[1])

    bijective: Any = property(lambda self: all(part.bijective for part in self.parts))
    _is_affine: Any = property(lambda self: all(part._is_affine for part in self.parts))
    _may_saturate: Any = property(lambda self: any(part._may_saturate for part in self.parts))

    @property
    def sign(self) -> Any:
        signs = [part.sign for part in self.parts]
        if any(sign is None for sign in signs):
            return None
        total = 1
        for sign in signs:
            factor = sign if isinstance(sign, int) else place_of(self).put(sign).array
            with chainer.backends.cuda.get_device_from_array(factor, total):
                total = total * factor
        return total

    @property
    def inv(self) -> Transform:
        return Compose([part.inv for part in reversed(self.parts)])

    def forward(self, x: ArrayLike) -> Variable:
        x = read_for(self, x, "x")
        for part in self.parts:
            x = part.forward(x)
        return x

    def inverse(self, y: ArrayLike) -> Variable:
        y = read_for(self, y, "y")
        for part in reversed(self.parts):
            y = part.inverse(y)
        return y

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        x, total = read_for(self, x, "x"), None
        shape = self.forward_shape(x.shape)
        rank = self._ranks[0]
        self._split_shape(x.shape, rank)
        if rank:  # an event that a later part broadcasts would be counted too few times
            check_keeps_events(self, x.shape, shape, rank)
        for part in self.parts:
            takes, gives = part._ranks
            x, log_det = part.forward_and_log_det(x)
            total = with_log_det(total, log_det, x.shape[: x.ndim - gives], rank - takes)
            rank += gives - takes
        return x, zero_log_det(x, 0) if total is None else total

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self.inv.forward_and_log_det(y)

    def _carry(self, x: Any, scored: bool) -> Carried:
        total, rank = None, self._ranks[0]
        for part in self.parts:
            if (result := carried_or_mapped(part, x, scored)) is None:
                return None
            (x, log_det), (takes, gives) = result, part._ranks
            if log_det is not None:
                total = with_log_det(total, log_det, x.shape[: len(x.shape) - gives], rank - takes)
            rank += gives - takes
        return x, total

    def forward_shape(self, shape: Shape) -> Shape:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return tuple(shape)

    def _image(self, support: Constraint, place: Place) -> Constraint | None:
        image: Constraint | None = support
        for part in self.parts:
            image = image and part._image(image, place)
        return image

    def _spread(self, stddev: Variable) -> Variable:
        for part in self.parts:
            stddev = part._spread(stddev)
        return stddev

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.parts)})"


def check_keeps_events(transform: Transform, shape: Shape, mapped: Shape, ndim: int) -> Shape:
    """Return the broadcast shape of the input, or raise if parameters would enlarge its events."""
    wide = tuple(transform.inverse_shape(mapped))
    event, widened = shape[len(shape) - ndim :], wide[len(wide) - ndim :]
    if event != widened:
        raise ValueError(
            f"the parameters of {transform!r} broadcast event shape {event} to {widened}, "
            "which no bijection can do"
        )
    return wide


class Independent(Transform):
    """Joins more trailing axes into the events of a transform, and sums its log-determinant.

    Args:
        base: A transform, or a list of them.
        reinterpreted_batch_ndims: How many axes to join.
    """

    def __init__(self, base: Any, reinterpreted_batch_ndims: int) -> None:
        ndims = reinterpreted_batch_ndims
        if not isinstance(ndims, numbers.Integral):
            raise TypeError(f"Independent: reinterpreted_batch_ndims must be an int, not {ndims!r}")
        if ndims < 0:
            raise ValueError(f"Independent: reinterpreted_batch_ndims is negative: {ndims}")
        self.base: Transform = as_one(base, "Independent")
        self.reinterpreted_batch_ndims: int = int(ndims)

    domain: Any = property(lambda self: _supports.with_rank(self.base.domain, self._ranks[0]))
    codomain: Any = property(lambda self: _supports.with_rank(self.base.codomain, self._ranks[1]))
    bijective: Any = property(lambda self: self.base.bijective)
    sign: Any = property(lambda self: self.base.sign)
    inv: Any = property(lambda self: Independent(self.base.inv, self.reinterpreted_batch_ndims))
    _is_affine: Any = property(lambda self: self.base._is_affine)
    _only_rearranges: Any = property(lambda self: self.base._only_rearranges)
    _may_saturate: Any = property(lambda self: self.base._may_saturate)

    @property
    def _ranks(self) -> tuple[int, int]:
        takes, gives = self.base._ranks
        return takes + self.reinterpreted_batch_ndims, gives + self.reinterpreted_batch_ndims

    def _checked(self, value: ArrayLike, side: int) -> Variable:
        value = read_for(self, value, "xy"[side])
        self._split_shape(value.shape, self._ranks[side])
        return value

    def forward(self, x: ArrayLike) -> Variable:
        return self.base.forward(self._checked(x, 0))

    def inverse(self, y: ArrayLike) -> Variable:
        return self.base.inverse(self._checked(y, 1))

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        y, log_det = self.base.forward_and_log_det(self._checked(x, 0))
        events = y.shape[: y.ndim - self.base._ranks[1]]
        return y, with_log_det(None, log_det, events, self.reinterpreted_batch_ndims)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self.inv.forward_and_log_det(y)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        result = carried(self.base, x, scored)
        if result is None or result[1] is None:
            return result
        y, log_det = result
        events = y.shape[: len(y.shape) - self.base._ranks[1]]
        return y, with_log_det(None, log_det, events, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Shape) -> Shape:
        self._split_shape(shape, self._ranks[0])
        return self.base.forward_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        self._split_shape(shape, self._ranks[1])
        return self.base.inverse_shape(shape)

    def _image(self, support: Constraint, place: Place) -> Constraint | None:
        return self.base._image(support, place)

    def _spread(self, stddev: Variable) -> Variable:
        return self.base._spread(stddev)

    def __repr__(self) -> str:
        return f"Independent({self.base!r}, {self.reinterpreted_batch_ndims})"


def as_one(transforms: Any, owner: str) -> Transform:
    if isinstance(transforms, Transform):
        return transforms
    return Compose(list(flattened(transforms, owner)))
