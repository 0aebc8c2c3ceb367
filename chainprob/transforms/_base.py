"""The base class of transforms, and the inverse of any of them."""

from __future__ import annotations

import copy
from typing import Any, TypeAlias

import chainer
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._cache import Holder
from chainprob.constraints import Constraint
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import FLOAT64, Expr, Shape, formula
from chainprob.transforms import _supports
from chainprob.transforms._placement import Place
from chainprob.transforms._points import Point, is_own

Carried: TypeAlias = "tuple[Any, Variable | None] | None"
"""A Variable or a Point, and the log-determinant between their coordinates, with None for 0."""


@formula
def _negative(x: Expr) -> Expr:
    return -x


def negative(x: Variable) -> Variable:
    return node_for(_negative).over([x])


def _wide_copy(value: Any) -> Any:
    if isinstance(value, Variable):
        return as_dtype(value, FLOAT64) if value.dtype.kind == "f" else value
    if isinstance(value, dict):
        return {key: _wide_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_wide_copy, value))
    if not isinstance(value, Transform | chainer.Distribution):
        return value
    if isinstance(value, Inverse) and value.base._has_rounded_bounds:
        raise NotImplementedError  # they would no longer be those of a widened distribution
    if type(value).__module__.startswith("chainprob.transforms."):
        other = copy.copy(value)
        vars(other).update(_wide_copy(vars(value)))
        return other
    wide = getattr(value, "_widened", lambda: value)()
    if wide is value and not (hasattr(value, "_dtype") and value._dtype == FLOAT64):
        raise NotImplementedError
    return wide


class Transform(Holder):
    """A differentiable map, with its inverse and the determinant of its Jacobian.

    A subclass defines either :meth:`forward`, :meth:`inverse` and :meth:`log_det_jacobian`, or
    :meth:`forward_and_log_det` and :meth:`inverse_and_log_det`. It may be a ``chainer.Link`` too.
    No value is ever cached.
    """

    domain: Constraint = constraints.real
    """The inputs. Its ``event_ndim`` is the number of trailing axes that are mapped together."""

    codomain: Constraint = constraints.real
    """The outputs."""

    bijective: bool = True
    """Whether every output has exactly one input."""

    sign: Any = None
    """For a monotone map of scalars, 1 if it rises and -1 if it falls, or an array of those."""

    _is_affine = False
    _only_rearranges = False
    _has_rounded_bounds = False

    def forward(self, x: ArrayLike) -> Variable:
        """Map ``x``."""
        self._require("forward_and_log_det", "forward")
        return self.forward_and_log_det(x)[0]

    def __call__(self, x: ArrayLike) -> Variable:
        return self.forward(x)

    def inverse(self, y: ArrayLike) -> Variable:
        """The input that maps to ``y``."""
        self._require("inverse_and_log_det", "inverse")
        return self.inverse_and_log_det(y)[0]

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        """``log|det dy/dx|`` at ``x``, with one value for each event."""
        self._require("forward_and_log_det", "log_det_jacobian")
        return self.forward_and_log_det(x)[1]

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        """:meth:`forward` and :meth:`log_det_jacobian` together."""
        return self.forward(x), self.log_det_jacobian(x)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        """:meth:`inverse`, and ``log|det dx/dy|`` at ``y``."""
        x = self.inverse(y)
        return x, negative(self.log_det_jacobian(x))

    @property
    def inv(self) -> Transform:
        """The inverse map, which shares this one's parameters."""
        return Inverse(self)

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the output. Override it if axes change, or parameters broadcast."""
        return tuple(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the inverse of an array of ``shape``."""
        return tuple(shape)

    @property
    def _ranks(self) -> tuple[int, int]:
        """The event ranks of input and output."""
        return self.domain.event_ndim, self.codomain.event_ndim

    def _image(self, support: Constraint, place: Place) -> Constraint | None:
        """Where ``support`` lands, if that is known. An interval stands for every element."""
        if _supports.covers(support, self.domain):
            return _supports.of_elements(self.codomain)
        if isinstance(support, constraints.Interval) and self._ranks == (0, 0):
            return _supports.monotone_image(self, support, place)
        return None

    def _map_end(self, x: Variable) -> Variable:
        """Map an end of an interval, which may land on an end of the codomain."""
        return self.forward(x)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        """Map ``x`` so that nothing is lost near a bound, or return None. Call :func:`carried`."""
        return None

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        """The same for the inverse."""
        return None

    @property
    def _may_saturate(self) -> bool:
        """Whether it, or its inverse, may round onto a bound when it makes no Point."""
        return not is_own(type(self))

    def _spread(self, stddev: Variable) -> Variable:
        """For an affine map, the standard deviation of the output."""
        return self.forward(stddev)

    def _in_float64(self) -> Any:
        """This map on float64 copies of its arrays, or None for a Link or a user's class."""
        try:
            return _wide_copy(self)
        except NotImplementedError:
            return None

    def _require(self, source: str, wanted: str) -> None:
        if getattr(type(self), source) is getattr(Transform, source):
            raise NotImplementedError(
                f"{type(self).__name__} defines neither {wanted} nor {source}"
            )

    def _read(self, value: ArrayLike, name: str = "x") -> Variable:
        """An input (``"x"``) or an output (``"y"``) as a float Variable of a shape that fits."""
        (variable,) = _arrays.as_floats(type(self).__name__, {name: value})
        (self.forward_shape if name == "x" else self.inverse_shape)(variable.shape)
        return variable

    def _split_shape(self, shape: Shape, ndim: int) -> tuple[Shape, Shape]:
        """The batch part and the event part of a shape."""
        if len(shape) < ndim:
            raise ValueError(
                f"{type(self).__name__} maps events of rank {ndim}, but the shape is {tuple(shape)}"
            )
        return tuple(shape[: len(shape) - ndim]), tuple(shape[len(shape) - ndim :])

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def carried(transform: Transform, x: Variable | Point, scored: bool) -> Carried:
    """``_carry``, unless a user's subclass may have changed the map."""
    return transform._carry(x, scored) if is_own(type(transform)) else None


class Saturating(Transform):
    """A map with no parameters, whose outputs are kept as Points that only its inverse reads."""

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return None if isinstance(x, Point) else (Point(self, x), None)

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        return (y.free, None) if isinstance(y, Point) and is_made_by(y, type(self)) else None


def is_made_by(x: Any, kind: type[Transform]) -> bool:
    return type(x) is Point and type(x.onto) is kind


class Inverse(Transform):
    """What :attr:`Transform.inv` returns."""

    def __init__(self, base: Transform) -> None:
        self.base = base

    domain: Any = property(lambda self: self.base.codomain)
    codomain: Any = property(lambda self: self.base.domain)
    bijective: Any = property(lambda self: self.base.bijective)
    sign: Any = property(lambda self: self.base.sign)
    inv: Any = property(lambda self: self.base)
    _ranks: Any = property(lambda self: self.base._ranks[::-1])
    _only_rearranges: Any = property(lambda self: self.base._only_rearranges)
    _may_saturate: Any = property(lambda self: self.base._may_saturate)

    def forward(self, x: ArrayLike) -> Variable:
        return self.base.inverse(x)

    def inverse(self, y: ArrayLike) -> Variable:
        return self.base.forward(y)

    def forward_and_log_det(self, x: ArrayLike) -> tuple[Variable, Variable]:
        return self.base.inverse_and_log_det(x)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self.base.forward_and_log_det(y)

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        return self.base._carry_back(x, scored) if is_own(type(self.base)) else None

    def forward_shape(self, shape: Shape) -> Shape:
        return self.base.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.base.forward_shape(shape)

    def __repr__(self) -> str:
        return f"{self.base!r}.inv"
