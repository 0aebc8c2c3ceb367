"""The supports of mixtures and wrappers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer

from chainprob._arrays import quietly_on
from chainprob.constraints import Constraint, Interval
from chainprob.functions import node_for
from chainprob.kernels import FLOAT64, INF, Expr, formula, frozen, ops


def bounds_of(domain: Constraint) -> tuple[Any, Any]:
    """The least and the greatest value, as numbers or arrays."""
    return getattr(domain, "low", -INF), getattr(domain, "high", INF)


def varies(domain: Any) -> bool:
    """Whether a constraint can differ between the members of a batch."""
    if hasattr(domain, "varies"):
        return domain.varies
    return any(
        varies(v) if isinstance(v, Constraint | list) else getattr(v, "ndim", 0)
        for v in (domain if isinstance(domain, list) else vars(domain).values())
    )


def _extreme(name: str, *bounds: Any) -> Any:
    with chainer.backends.cuda.get_device_from_array(*bounds):
        return functools.reduce(getattr(chainer.backend.get_array_module(*bounds), name), bounds)


class Union(Constraint):
    """The values in any of some sets. With ``stacked``, their bounds end in an axis of sets."""

    def __init__(self, members: Sequence[Constraint], stacked: bool = False) -> None:
        self.members, self.stacked = list(members), stacked
        self.event_ndim = members[0].event_ndim
        self.discrete = all(member.discrete for member in members)

    def holds(self, x: Any) -> Any:
        if self.stacked:
            x = x[(..., None, *[slice(None)] * self.event_ndim)]
        inside = functools.reduce(lambda a, b: a | b, (m.holds(x) for m in self.members))
        return inside.any(axis=-1) if self.stacked else inside

    def _hull(self, side: int, name: str) -> Any:
        bound = _extreme(f"{name}imum", *(bounds_of(member)[side] for member in self.members))
        is_stacked = self.stacked and len(getattr(bound, "shape", ())) > 0
        return getattr(bound, name)(axis=-1) if is_stacked else bound

    low = property(lambda self: self._hull(0, "min"))
    high = property(lambda self: self._hull(1, "max"))

    def __repr__(self) -> str:
        return " or ".join(map(repr, self.members)) + ", for some component" * self.stacked


class Within(Interval):
    """The values of ``base`` between two bounds; with ``ends``, the bounds themselves too."""

    eps = 0.0
    """How far, in proportion, rounding can have moved an atom from the bound that it equals."""

    def __init__(
        self, base: Constraint, low: Any, high: Any, eps: float, *, ends: bool = False
    ) -> None:
        hull = (_extreme("minimum", _extreme("maximum", low, b), high) for b in bounds_of(base))
        super().__init__(*hull, integer=base.discrete)
        self.base, self.eps, self.ends = base, eps, ends

    def holds(self, x: Any) -> Any:
        with quietly_on(x):
            gaps = (abs(x - end) <= self.eps * abs(x) for end in (self.low, self.high))
            at_an_end = functools.reduce(operator.or_, gaps)
            inside = self.base.holds(x) | (at_an_end & self.ends)
            return inside & (((x >= self.low) & (x <= self.high)) | at_an_end) & (abs(x) < INF)

    def __repr__(self) -> str:
        return f"{self.base}, {'clipped to' if self.ends else 'within'} [{self.low}, {self.high}]"


class Bins(NamedTuple):
    """Traced bins of one width, whose centres are numbered from a finite bound, or else from 0."""

    width: Expr
    low: Expr
    high: Expr
    eps: Expr
    """The precision to which the data and the parameters were rounded."""

    @property
    def origin(self) -> Expr:
        return ops.where(self.low > -INF, self.low, ops.where(self.high < INF, self.high, 0))

    def position(self, x: Expr) -> Expr:
        return frozen((x - self.origin) / self.width)

    def nearest(self, x: Expr) -> Expr:
        """The number of the bin that holds ``x``. A bin includes its upper edge."""
        return -ops.floor(0.5 - self.position(x))

    def centre(self, index: Expr) -> Expr:
        return self.origin + ops.weighted(index, self.width)

    def value(self, index: Expr) -> Expr:
        """A centre, in which the last one and whole numbers are exact."""
        centre = ops.where(index == self.last, self.high, self.centre(index))
        whole, allowed = ops.floor(centre + 0.5), self.tolerance(centre) * self.width
        rounding = ops.minimum(self.eps * (abs(centre) + abs(self.origin)), allowed)
        return ops.where(
            abs(centre - whole) <= ops.where(whole == 0, allowed, rounding), whole, centre
        )

    def tolerance(self, x: Expr) -> Expr:
        """How far from a centre, in bins, rounding can have put ``x``."""
        return frozen(ops.clip(2 * self.eps * (abs(x) + abs(self.origin)) / self.width, 1e-3, 0.3))

    def is_centre(self, x: Expr) -> Expr:
        return abs(self.position(x) - self.nearest(x)) <= self.tolerance(x)

    @property
    def first(self) -> Expr:
        return self.nearest(self.low)

    @property
    def last(self) -> Expr:
        return self.nearest(self.high)

    def holds(self, x: Expr) -> Expr:
        return self.is_centre(x) & (self.nearest(x) >= self.first) & (self.nearest(x) <= self.last)

    @property
    def valid(self) -> Expr:
        reaches_high = (self.high == INF) | self.is_centre(self.high)
        return (self.width > 0) & (self.width < INF) & (self.low < self.high) & reaches_high


@formula
def _on_grid(x: Expr, width: Expr, low: Expr, high: Expr, eps: Expr) -> Expr:
    return ops.where(Bins(width, low, high, eps).holds(x), 1, 0)


class Grid(Interval):
    """The centres of equal bins, to within rounding."""

    def __init__(self, width: Any, low: Any, high: Any, eps: Any) -> None:
        super().__init__(low, high, integer=True)
        self.width, self.eps = width, eps

    def holds(self, x: Any) -> Any:
        operands = x, self.width, self.low, self.high, self.eps
        return node_for(_on_grid).over(operands, dtype=FLOAT64).array != 0

    def __repr__(self) -> str:
        return f"numbers {self.width} apart in [{self.low}, {self.high}]"
