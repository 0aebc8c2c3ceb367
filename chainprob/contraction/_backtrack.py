"""Choose a joint assignment by undoing the eliminations, last first. Arrays only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chainprob._random import Noise
from chainprob.contraction._elimination import Axes, Problem
from chainprob.contraction._limit import check_size
from chainprob.kernels import FLOAT64


def best(scores: Any) -> Any:
    return scores.argmax(axis=-1)


def draw(noise: Noise, scores: Any) -> Any:
    """An index along the last axis, with probability in proportion to ``exp(scores)``."""
    running = noise.xp.exp(scores - scores.max(axis=-1, keepdims=True)).cumsum(axis=-1)
    # The threshold is above 0 and at most the total, so a weight of 0 is never chosen.
    threshold = (1 - noise.uniform((*scores.shape[:-1], 1))) * running[..., -1:]
    return (running < threshold).sum(axis=-1)


def check_fits(owner: str, problem: Problem, count: int) -> None:
    check_size(owner, problem.trace.largest)
    for step in problem.eliminations:
        check_size(owner, count * problem.size([*problem.homes[step.summed[0]], *step.summed]))


def backtrack(
    xp: Any, problem: Problem, sides: Sequence[Any], count: int, choose: Callable[[Any], Any]
) -> dict[int, Any]:
    """For each variable, ``count`` values for every slice of its plates, in order of their axes.

    Each elimination's other variables were eliminated later, so they already have values. That
    keeps the assignment consistent, even among ties.
    """
    chosen: dict[int, Any] = {}

    def flat_index(axes: Axes, plates: Sequence[int]) -> Any:
        index = xp.zeros((count, *(problem.sizes[plate] for plate in plates)), np.int64)
        for axis in axes:
            is_plate = axis in problem.plates
            value = xp.arange(problem.sizes[axis])[None] if is_plate else chosen[axis]
            own = {axis} if is_plate else problem.homes[axis]
            shape = (len(value), *(problem.sizes[p] if p in own else 1 for p in plates))
            index = index * problem.sizes[axis] + value.reshape(shape)
        return index

    steps = list(zip(problem.eliminations, sides[::2], sides[1::2], strict=True))
    for step, left, right in reversed(steps):
        plates = sorted(problem.homes[step.summed[0]])
        n, i, j = (flat_index(axes, plates) for axes in (step.batch, step.rows, step.columns))
        with np.errstate(all="ignore"):
            index = choose(xp.add(left[n, i], right.swapaxes(1, 2)[n, j], dtype=FLOAT64))
        for axis in reversed(step.summed):
            index, chosen[axis] = index // problem.sizes[axis], index % problem.sizes[axis]
    return chosen
