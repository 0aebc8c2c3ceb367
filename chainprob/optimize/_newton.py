"""Newton's step from differences of gradients, and the tests that a gradient is small.

A gradient's size depends on the parameters' units. The gain, which is the fall in the loss that
Newton's step forecasts, does not.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from chainprob.optimize._trials import Point, Trials

# The curvature is measured in full up to the first size, and up to the second where that costs no
# more than the search has so far. Beyond, conjugate gradients find the directions that matter.
_FEW, _MANY = 100, 1000
_NUMBERS_KEPT = 10_000_000


class Probe(NamedTuple):
    """A short move, the change that it makes in the gradient, and their product."""

    move: np.ndarray
    change: np.ndarray
    bend: float


class Quadratic:
    """The loss around `point`, measured along conjugate directions that no bound blocks."""

    def __init__(self, trials: Trials, point: Point, *, all_free: bool = False) -> None:
        self.trials, self.point, self.noise = trials, point, trials.noise(point)
        x, _, grad = point
        self.size = np.maximum(abs(x), 1)
        held = (x <= trials.low) & (grad >= 0) | (x >= trials.high) & (grad <= 0)
        self.free = trials.low < trials.high if all_free else ~held
        self.step, self.gain = np.zeros_like(x), 0.0
        self._is_blocked = self._has_kink = False
        self.probes: deque[Probe] = deque(maxlen=max(2, _NUMBERS_KEPT // x.size))
        self._measure()

    def _measure(self) -> None:
        axes = np.flatnonzero(self.free)
        in_full = len(axes) <= np.clip(self.trials.count, _FEW, _MANY)
        residual, convex = self.point.grad * self.free, np.zeros_like(self.step)
        gains, straight = [], []
        for axis in axes if in_full else axes[:_FEW]:
            direction = 1.0 * (np.arange(residual.size) == axis) if in_full else residual.copy()
            for earlier in self.probes:
                direction -= (direction @ earlier.change) / earlier.bend * earlier.move
            lead = int(axis if in_full else np.argmax(abs(direction * residual)))
            if not direction[lead]:
                continue
            probe = self._probe(direction if direction @ self.point.grad < 0 else -direction, lead)
            if probe is None:
                self.gain = np.inf
                continue
            # The second term undoes what errors in the earlier probes left in this direction.
            slope = self.point.grad @ probe.move + convex @ probe.change
            if abs(probe.bend) < self.noise:
                straight.append((abs(slope), -np.sign(slope) * probe.move))
                continue
            length = -slope / abs(probe.bend)
            self.step += length * probe.move
            self.probes.append(probe)
            gains.append(-slope * length / 2)
            if probe.bend > 0:
                convex += length * probe.move
                residual += length * probe.change * self.free
            if not in_full and len(gains) > 10 and sum(gains[-10:]) < 1e-3 * sum(gains):
                break
        self.gain += sum(gains) + sum(gain for gain, _ in straight)
        # Redundant parameters would drift without end if every straight direction were followed.
        self.step += sum(move for gain, move in straight if gain > sum(gains) + self.noise)

    def _probe(self, direction: np.ndarray, lead: int) -> Probe | None:
        """Moves just far enough for the curvature to stand out, and for `x[lead]` to change."""
        direction = direction / np.max(abs(direction) / self.size)
        eps = self.trials.objective.eps
        shortest = 2 * eps * abs(self.point.x[lead] / direction[lead])
        length, longest, found = max(8 * eps**0.5, shortest), 1.0, None
        for _ in range(12):
            probe = self._difference(length * direction)
            if probe is None or not probe.move.any():
                self._is_blocked |= probe is None and found is None
                probe = self._difference(-length * direction)
            if probe is None and found:
                break
            excess = np.inf if probe is None else abs(probe.bend) / self.noise
            if excess < 1 and found and abs(found.bend) >= self.noise:
                self._has_kink = True  # All the bending lies between the two lengths.
                break
            found = probe
            if 1 <= excess <= 1000:
                break
            longest = length / 100 if probe is None else longest
            wanted = length * np.sqrt(30 / max(excess, 1e-5)) if probe else longest
            wanted = max(min(wanted, longest), shortest)
            if wanted == length:
                break
            length = wanted
        return found

    def _difference(self, move: np.ndarray) -> Probe | None:
        trials, x = self.trials, self.point.x
        other = trials.at(trials.clip(x + move))
        if other is None:
            return None
        move = trials.objective.rounded(other.x) - trials.objective.rounded(x)
        change = other.grad - self.point.grad
        return Probe(move, change, move @ change) if np.isfinite(move @ change) else None

    def promises_at_most(self, tolerance: float) -> bool:
        """Whether the gain is within `tolerance`, or what the rounding of the loss or `x` hides."""
        hidden = self.noise
        if not self._is_blocked and all(probe.bend > 0 for probe in self.probes):
            x, _, grad = self.point
            hidden += self.trials.objective.eps * abs(grad * self.free) @ abs(x)
        return bool(self.gain <= max(tolerance, hidden) < np.inf)

    def is_smooth(self) -> bool:
        """Whether longer moves bend the loss as a parabola would. A kink bends it less."""
        for probe in self.probes:
            longer = self._difference(8 * probe.move)
            if longer is None:
                return False
            stretch = np.max(abs(longer.move)) / np.max(abs(probe.move))
            if longer.bend / probe.bend < stretch**2 / 2:
                return False
        return not self._has_kink

    def descend(self) -> Point | None:
        """A better point along the step, if there is one."""
        trials, (x, loss, grad), step = self.trials, self.point, self.step
        room = np.where(step > 0, trials.high - x, trials.low - x) / step
        to_bound = np.min(room[room > 0], initial=np.inf) * (1 + 1e-12)
        length = min(1.0, 1e3 / np.max(abs(step) / self.size))
        for _ in range(60):
            target = trials.clip(x + length * step)
            if np.array_equal(trials.objective.rounded(target), trials.objective.rounded(x)):
                break
            trial, slope = trials.at(target), grad @ (target - x)
            if trial is not None and slope < 0:
                # Near the minimum only the gradient still has the digits to show progress.
                flatter = abs(trial.grad @ (target - x)) < -slope / 2
                if trial.loss < loss + slope / 10 or (flatter and trial.loss <= loss + self.noise):
                    return trial
            length = max(length / 3, to_bound) if length > to_bound else length / 3
        return None

    def gain_within(self, constraints: Any) -> float:
        """The gain of the best step that keeps to SciPy's `constraints`."""
        x, _, grad = self.point
        rows = [probe.change / np.sqrt(abs(probe.bend)) for probe in self.probes]
        root, unit = np.reshape(rows, (-1, x.size)), self.trials.unit(self.point)

        def model(target: np.ndarray) -> tuple[float, np.ndarray]:
            bent = root @ (target - x)
            return (grad @ (target - x) + bent @ bent / 2) / unit, (grad + bent @ root) / unit

        low = np.maximum(self.trials.low, x - self.size)
        high = np.minimum(self.trials.high, x + self.size)
        best = scipy.optimize.minimize(
            model,
            x,
            method="SLSQP",
            jac=True,
            bounds=scipy.optimize.Bounds(low, high),
            constraints=constraints,
            tol=1e-12,
        )
        return float(-best.fun * unit)


def gradients_cancel(trials: Trials, point: Point, reach: float) -> bool:
    """Whether some average of the gradients near `point` vanishes, as at a minimum on a kink.

    "Near" is a move that changes the loss by about `reach`. Each new gradient is taken where the
    shortest average so far points downhill.
    """
    x, size = point.x, np.maximum(abs(point.x), 1)
    norm = np.linalg.norm(point.grad * size)
    grads = [point.grad * size / norm]
    at_bound = np.flatnonzero((x <= trials.low) | (x >= trials.high))[:_MANY]
    walls = [np.where(x <= trials.low, -1, 1) * (np.arange(x.size) == i) for i in at_bound]
    for _ in range(min(20 + 4 * x.size, _FEW)):
        columns = np.transpose(grads + walls)
        is_gradient = np.arange(columns.shape[1]) < len(grads)
        target = np.append(np.zeros(x.size), 1)
        weights = scipy.optimize.nnls(np.vstack([columns, is_gradient]), target, maxiter=10_000)[0]
        average = columns @ weights / (weights @ is_gradient)
        length = np.linalg.norm(average)
        if length <= max(1e-6, 100 * trials.objective.eps):
            return True
        near = trials.at(trials.clip(x - reach / norm * size * average / length))
        if near is None:
            break
        grads.append(near.grad * size / norm)
    return False
