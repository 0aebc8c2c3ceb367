"""Central differences along a line, with error bars and a step chosen for each output.

No one step serves every function: log(x) at 1e-9 needs a tiny one, 1e9 + x a large one. So `slope`
climbs a ladder of steps. The lowest rungs show how noisy the function is. Each higher rung is less
noisy than the last, and is believed for as long as it agrees with all those below it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy
from numpy import ndarray

_RATIO = 3.87  # Between rungs. A power of two would round alike on every rung and hide the noise.
_SAFETY = 8.0  # Error bars, in units of the largest rounding error seen.


class Slope(NamedTuple):
    """The derivative of each output, NaN where it has none, and a bound on its error."""

    value: ndarray
    error: ndarray


class Line:
    """A vector-valued function of one number, near `x`.

    Args:
        at: Evaluates the function, with NaN outside its domain.
        x: Where to differentiate.
        y: The value at `x`.
        eps: The relative precision of each output.
        x_eps: The relative precision with which the function reads its argument.
        unit: How far along the line the inputs have moved by at most 1.
    """

    def __init__(
        self,
        at: Callable[[float], ndarray],
        x: float,
        y: ndarray,
        eps: ndarray,
        x_eps: float,
        unit: float = 1.0,
    ):
        self.at, self.x, self.y, self.eps, self.x_eps = at, x, y, eps, x_eps
        self.unit = unit
        self.usual_step = x_eps ** (1 / 3) * (abs(x) or 1.0)
        self.large_step = max(abs(x), 1.0) / 128

    def central(self, step: float) -> Slope:
        """Takes one central difference. Its error bar covers only the outputs' last digit."""
        step = self._exact(step)
        above, below = self.at(self.x + step), self.at(self.x - step)
        # An infinity that stays put is a constant.
        fixed = numpy.isinf(self.y) & (above == self.y) & (below == self.y)
        value = (above - below) / (2 * step)
        value[~numpy.isfinite(value) | numpy.isinf(self.y)] = numpy.nan
        error = self.eps * numpy.maximum(abs(above), abs(below)) / step
        value[fixed] = error[fixed] = 0
        return Slope(value, error)

    def extrapolated(self, step: float) -> ndarray:
        """Combines two central differences so that their leading errors cancel."""
        near, far = self._exact(step), self._exact(step * _RATIO)
        return _extrapolate(self.central(near).value, self.central(far).value, near / far)

    def slope(self) -> Slope:
        """Returns the best estimate that any step gives. It costs about 50 evaluations."""
        ladder = self._ladder()
        rungs = []
        for step in ladder:
            rungs.append(self.central(step))
            if numpy.isnan(rungs[-1].value).all():
                break
        if len(rungs) < 4:
            return Slope(*numpy.full((2, self.y.size), numpy.nan))
        steps = numpy.array(ladder[: len(rungs)])[:, None]
        plain = numpy.array([rung.value for rung in rungs])
        values = _extrapolate(plain[:-1], plain[1:], steps[:-1] / steps[1:])
        noise = self._noise(plain, values, steps)
        rounding = numpy.array([rung.error for rung in rungs])
        errors = _SAFETY * numpy.maximum(noise / steps, rounding)[:-1]

        low = numpy.maximum.accumulate(values - errors)
        high = numpy.minimum.accumulate(values + errors)
        believed = (low <= high).sum(axis=0)
        # The last rung believed may be biased by as much as its bar; the one below it is not.
        chosen = numpy.maximum(believed - 2, 0), numpy.arange(self.y.size)
        value = numpy.where(believed > 0, values[chosen], numpy.nan)
        return Slope(value, numpy.where(numpy.isinf(self.y), 0.0, errors[chosen]))

    def _noise(self, plain: ndarray, values: ndarray, steps: ndarray) -> ndarray:
        """Measures each output's rounding error, which cancellation makes exceed its last digit."""
        limit = self.x_eps ** (1 / 3) * min(self._size(), self.unit)
        count = max(int((steps <= limit).sum()) - 2, 3)
        wobble = abs(numpy.diff(values, axis=0)) * steps[:-2]
        # Curvature, unlike noise, grows steeply from rung to rung. Stop where it sets in.
        steep = wobble[1:] > _RATIO**3.7 * wobble[:-1]
        curved = numpy.zeros(wobble.shape, bool)
        curved[1:-1] = numpy.logical_or.accumulate(steep[:-1] & steep[1:])
        curved[:3] = False
        noise = numpy.fmax.reduce(numpy.where(curved, 0, wobble)[:count], axis=0)
        # A jump at x looks like noise on every rung, and would excuse any gradient.
        travel = numpy.fmax.reduce(abs(plain) * steps, axis=0)
        large = noise > numpy.sqrt(self.eps) * numpy.maximum(abs(self.y), 1.0)
        noise[large & (noise > travel / 100)] = numpy.nan
        # An output that has hardly moved shows little. It may be a difference of ordinary numbers.
        still = ~(abs(plain[: count - 1]) > 0).any(axis=0)
        return numpy.where(still, numpy.maximum(noise, self.eps * max(abs(self.x), 1.0)), noise)

    def _size(self) -> float:
        return abs(self.x) or 1e-6  # Zero has no scale, so allow for a small one.

    def _ladder(self) -> list[float]:
        size = self._size()
        steps = []
        step = max(4 * self.x_eps * size, 4 * math.ulp(0.0))
        while step < max(size, 1.0) / 2:
            steps.append(self._exact(step))
            step *= _RATIO
            if size < step < self.x_eps:  # Skip the decades between a tiny x and ordinary numbers.
                step = self.x_eps
        return steps

    def _exact(self, step: float) -> float:
        """Rounds `step` so that x + step and x - step are both exact."""
        return (abs(self.x) + step) - abs(self.x)


def _extrapolate(near: ndarray, far: ndarray, ratio: ndarray | float) -> ndarray:
    return near + (near - far) * (ratio**2 / (1 - ratio**2))


def confirms(
    line: Line, claim: ndarray, project: Callable[[Slope], Slope], rtol: float, atol: float
) -> tuple[bool, Slope]:
    """Whether two or four evaluations show that `claim` is the projected slope, and what they saw.

    False is no verdict: only `Line.slope` can refute a claim.
    """
    usual = project(line.central(line.usual_step))
    # A difference lost in rounding supports no claim but zero, and a larger step may find it.
    lost = abs(usual.value) <= _SAFETY * usual.error
    close = abs(claim - usual.value) <= atol + rtol * abs(usual.value)
    if not (close | lost).all():
        return False, usual
    if not lost.any():
        return True, usual
    large = project(line.central(line.large_step))
    bound = atol + _SAFETY * large.error
    zero = (abs(large.value) <= bound) & (abs(claim) <= bound)
    return bool(zero[lost].all()), usual
