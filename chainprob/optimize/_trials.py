"""Evaluates trial points, and steers an optimiser back from those that have no usable loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer
import numpy as np

from chainprob.optimize._objective import Objective

# A rise this many times the slope's forecast wrecks a line search's interpolation, as inf does.
_HOPELESS = 1e10


class Point(NamedTuple):
    x: np.ndarray
    loss: float
    grad: np.ndarray


class Trials:
    """The objective within a box. It counts its calls and remembers the best point."""

    def __init__(
        self, objective: Objective, args: tuple[Any, ...], low: np.ndarray, high: np.ndarray
    ) -> None:
        self.objective, self.args, self.low, self.high = objective, args, low, high
        self.count, self.refusal = 1, ""
        x = self.clip(objective.start)
        self.first = self.best = self._last = Point(x, *objective(x, *args))
        self._highest = self.first.loss
        if fault := self._fault(self.first):
            raise ValueError(
                f"minimize: {fault} at the start. Start where the parameters are valid and every "
                "observation has a positive density"
            )
        self._first_size = abs(self.first.loss) + abs(self.first.grad) @ np.maximum(abs(x), 1)

    def clip(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, self.low, self.high)

    def unit(self, point: Point) -> float:
        """What tolerances are relative to: 1, as suits a log-likelihood, unless losses are tiny."""
        return min(1.0, max(self._first_size, abs(point.loss))) or 1.0

    def noise(self, point: Point) -> float:
        """A change in the loss that rounding could explain."""
        return 16 * self.objective.eps * max(abs(point.loss), self.unit(point))

    def at(self, x: np.ndarray) -> Point | None:
        """The loss and gradient at `x`, or None if they are not finite or `func` refuses `x`."""
        if not np.isfinite(x).all():
            return None
        self.count += 1
        try:
            with np.errstate(all="ignore"):
                point = Point(x.copy(), *self.objective(x, *self.args))
        except (ValueError, ArithmeticError, RuntimeError) as error:
            # In debug mode, Chainer raises a RuntimeError for a NaN.
            if isinstance(error, RuntimeError) and not (chainer.is_debug() and "NaN" in str(error)):
                raise
            self.refusal = f"func raised {error!r}"
            return None
        if fault := self._fault(point):
            self.refusal = fault
            return None
        if point.loss <= self.best.loss and (x == self.clip(x)).all():
            self.best = point
        return point

    def for_scipy(self, x: np.ndarray, *, descends: bool) -> tuple[float, np.ndarray]:
        """The loss and gradient, or in place of unusable ones, those of a steep bowl.

        SciPy's methods each fail in their own way on inf and NaN, but all retreat from a rise.
        `descends` says that no iterate is worse than the start, which constraints can break.
        """
        point = self._last if np.array_equal(x, self._last.x) else self.at(x)
        best = self.best
        ceiling = self.first.loss if descends else self._highest
        with np.errstate(all="ignore"):
            step = np.nan_to_num(x - best.x)
            rise = min(abs(best.grad @ step), 1e100) + self.noise(best)
            if point is not None and point.loss - ceiling <= _HOPELESS * (rise + abs(ceiling)):
                self._last, self._highest = point, max(self._highest, point.loss)
                return point.loss, point.grad.copy()
            # Quasi-Newton updates need the gradient to differ from point to point along a line.
            steepness = (4 + np.arctan(step @ step)) * rise / (step @ step)
            return ceiling + rise, best.grad + np.nan_to_num(steepness * step)

    def _fault(self, point: Point) -> str:
        if not np.isfinite(point.loss):
            return f"the loss is {'NaN' if np.isnan(point.loss) else f'infinite ({point.loss})'}"
        bad = np.flatnonzero(~np.isfinite(point.grad))
        if bad.size:
            return f"the gradient of {self.objective.path_at(bad[0])} is {point.grad[bad[0]]}"
        return ""
