"""The way of a value through a chain of transforms, in either direction, with nothing rounded off.

A map that can saturate makes a Point, which later maps and the base read exactly. One that cannot
read it gets the rounded value, and its result is NaN if the rounding would show.
"""

from __future__ import annotations

import contextlib
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob.constraints import Interval
from chainprob.functions import node_for
from chainprob.kernels import NAN, Expr, formula, ops
from chainprob.transforms import (
    Between,
    Compose,
    ElementwiseTransform,
    Place,
    Point,
    Rounded,
    Transform,
    carried,
    supports,
    with_log_det,
)

SATURATED = 0.5
"""Only a drift this large spoils a draw. Less than that merely rounds it."""


@formula
def _back_inside(x: Expr, y: Expr, low: Expr, high: Expr, y_low: Expr, y_high: Expr) -> Expr:
    on_bound = (y == y_low) | (y == y_high)
    return ops.where(on_bound, ops.clip(x, low, high), supports.strictly_within(x, low, high))


_back_inside.partials(lambda x, y, low, high, y_low, y_high: (1, 0, 0, 0, 0, 0))


@formula
def _nan_or_zero(x: Expr) -> Expr:
    return ops.where(x == x, 0, NAN)


@formula
def _error_of_inverse(image: Expr, y: Expr, log_det: Expr) -> Expr:
    """What the rounding of ``y`` explains is no error."""
    miss = ops.maximum(abs(image - y) - 4 * ops.limit("eps") * abs(y), 0)
    return ops.weighted(miss, ops.exp(-log_det))


class Route:
    """``supports[k]`` holds the values that enter transform ``k``; the last, those that leave."""

    parts: tuple[Transform, ...]
    supports: list[Any]
    known: list[bool]
    ranks: list[int]
    place: Place
    discrete: bool

    def _bounds(self, k: int) -> list[Variable]:
        return [self.place.put(bound) for bound in (self.supports[k].low, self.supports[k].high)]

    def is_bounded(self, k: int) -> bool:
        support = self.supports[k]
        return isinstance(support, Interval) and not supports.is_unbounded(support)

    def _narrows(self, k: int) -> bool:
        """Whether transform ``k`` meets bounds that it does not know, and could round past them."""
        part = self.parts[k]
        if self.discrete or part._only_rearranges or not self.is_bounded(k):
            return False
        fills = supports.covers(self.supports[k], part.domain)
        return self.known[k] and not fills and isinstance(self.supports[k + 1], Interval)

    def _inside(self, x: Variable, k: int) -> Variable:
        if self.discrete or not self.is_bounded(k):
            return x
        return node_for(supports.strictly_within).over([x, *self._bounds(k)])

    def _add(self, total: Any, log_det: Variable | None, x: Any, k: int, ndim: int) -> Any:
        if log_det is None:
            return total
        return with_log_det(total, log_det, x.shape[: len(x.shape) - ndim], self.ranks[k] - ndim)

    def _back(self, x: Variable, y: Variable, k: int) -> Variable:
        if not self._narrows(k):
            return x
        return node_for(_back_inside).over([x, y, *self._bounds(k), *self._bounds(k + 1)])

    @property
    def last_to_magnify(self) -> int:
        """The last transform whose domain has an edge, which it may stretch without end; or -1."""
        bounded = (k for k, part in enumerate(self.parts) if not supports.is_unbounded(part.domain))
        return -1 if self.discrete else max(bounded, default=-1)

    @property
    def wants_points(self) -> bool:
        """Whether a map would show that draws of the base had been rounded."""
        return self.last_to_magnify >= 0 and not supports.is_unbounded(self.supports[0])

    def _carry(self, x: Any, source: int, target: int, total: Any, scored: bool) -> Any:
        """``x`` in the next or the previous support, and the new total; None if no Point helps."""
        k = min(source, target)
        part = self.parts[k] if source < target else self.parts[k].inv
        if self.discrete or (result := carried(part, x, scored)) is None:
            return None
        y, log_det = result
        total = self._add(total, log_det, y, target, part._ranks[1])
        if self._narrows(k) and not isinstance(y, Point):
            y = self._inside(y, target) if source > target else y
        elif self._narrows(k) and part._is_affine and x.spans(self.supports[source]):
            y = y.pinned(self.supports[target])
        return y, total

    def _exact_image(self, k: int, image: Any) -> Any:
        """The image under transform ``k``, free of any rounding of its ends by the maps before."""
        start = k
        while start and self._narrows(start - 1) and self.parts[start - 1]._ranks == (0, 0):
            start -= 1
        magnifies = isinstance(image, Interval) and not supports.is_unbounded(self.parts[k].domain)
        if not magnifies or all(part._is_affine for part in self.parts[start:k]):
            return image
        run = Compose(self.parts[start : k + 1])
        with chainer.no_backprop_mode():
            ends = [carried(run, end, False) for end in self._bounds(start)]
            if ends[0] is None or ends[1] is None:
                return image
            values = [
                end.value() if isinstance(end, Point) else end for end, _ in (ends[0], ends[1])
            ]
            low, high = (node_for(pick).over(values).array for pick in (ops.minimum, ops.maximum))
        return Interval(supports.plain(low), supports.plain(high), image.closed)

    def rounded(self, x: Variable, k: int) -> Rounded | None:
        """An input of transform ``k`` as a value that may have rounded onto a bound, if any."""
        for allowed in map(supports.of_elements, (self.supports[k], self.parts[k].domain)):
            is_simplex = isinstance(allowed, type(constraints.simplex))
            hull = constraints.positive if is_simplex else supports.hull(allowed)
            if isinstance(hull, Interval) and not (self.discrete or supports.is_unbounded(hull)):
                return Rounded(x, hull.low, hull.high)
        return None

    def _doubted(self, x: Variable, y: Variable, k: int) -> Rounded | None:
        """The inverse ``x`` of ``y`` under transform ``k``, if that may have saturated."""
        part = self.parts[k]
        point = self.rounded(x, k) if part._may_saturate else None
        if point is not None and part._ranks == (0, 0):
            quietly = np.errstate(all="ignore")
            with contextlib.suppress(NotImplementedError), chainer.no_backprop_mode(), quietly:
                image, log_det = part.forward_and_log_det(x)
                point.error = node_for(_error_of_inverse).over([image, y, log_det]).array
        return point

    def push(
        self, x: Variable | Point, scored: bool, start: int = 0, *, inside: bool = True
    ) -> tuple[Variable, Variable | None]:
        """Map values of the base, and if asked sum the log-determinants on the way.

        With ``inside``, none is left on a bound.
        """
        total, last = None, self.last_to_magnify
        for k in range(start, len(self.parts) + 1):
            if isinstance(x, Between) and k == last:
                domain = supports.of_elements(self.parts[k].domain)
                if isinstance(domain, Interval):  # no later map will miss the narrower bounds
                    x, log_det = x.within(domain, scored)
                    total = self._add(total, log_det, x, k, 0)
            wanted = k <= last if isinstance(x, Point) else k < last
            if wanted and (result := self._carry(x, k, k + 1, total, scored)):
                x, total = result
                x = self._inside(x, k + 1) if inside and not isinstance(x, Point) else x
                continue
            if isinstance(x, Point):
                if scored:
                    total = self._add(total, x.log_det(self.ranks[k]), x, k, self.ranks[k])
                if k <= last:
                    return self._push_rounded(x, scored, k, total, inside)
                x = x.value()
                x = self._inside(x, k) if inside else x
            if k == len(self.parts):
                break
            part = self.parts[k]
            x, log_det = part.forward_and_log_det(x) if scored else (part.forward(x), None)
            total = self._add(total, log_det, x, k + 1, part._ranks[1])
            if inside and (self._narrows(k) or not isinstance(part, ElementwiseTransform)):
                x = self._inside(x, k + 1)
            if k < last and part._may_saturate and (point := self.rounded(x, k + 1)):
                return self._push_rounded(point, scored, k + 1, total, inside)
        return x, total

    def _push_rounded(
        self, point: Point, scored: bool, k: int, total: Any, inside: bool
    ) -> tuple[Variable, Variable | None]:
        y, log_det = self.push(point.value(), scored, k, inside=inside)
        end, ndim = len(self.parts), self.ranks[-1]
        checked = point.checked(
            lambda x: self.push(x, False, k)[0], self.ranks[k], y, least=SATURATED, trailing=ndim
        )
        total = self._add(total, log_det, y, end, ndim)
        if scored and checked is not y:
            total = self._add(total, node_for(_nan_or_zero).over([checked.array]), y, end, 0)
        return checked, total
