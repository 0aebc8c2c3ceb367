"""Check that steps agree, and find the time and memory that they take."""

import math
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from contenders import Step, to_host
from workloads import Workload

ROUNDS = 9
SECONDS_PER_ROUND = 0.15
PAUSE = 0.05  # lets the last contender's threads stop spinning
AGREEMENT = 1e-3  # of the largest entry: loose enough for the peers' float32 rounding
COMPARED = 1 << 22  # entries of one array; fetching all from a GPU would take seconds


def _some_of(array: Any) -> Any:
    return array.reshape(-1)[:: math.prod(array.shape) // COMPARED | 1]


def check_agreement(workload: Workload, steps: dict[str, Step]) -> None:
    value, gradients = steps["chainprob"]()
    for name, step in steps.items():
        their_value, their_gradients = step()
        pairs = list(zip([value, *gradients], [their_value, *their_gradients], strict=True))
        for pair in pairs[workload.random :]:  # one random number has no standard error
            ours, theirs = (to_host(_some_of(x)) for x in pair)
            error = np.abs(ours - theirs).max() / np.abs(ours).max()
            if workload.random:  # within five standard errors
                gap = abs(ours.mean() - theirs.mean())
                error = AGREEMENT * gap / (5 * ours.std() * np.sqrt(2 / ours.size))
            if tuple(pair[0].shape) != tuple(pair[1].shape) or not error <= AGREEMENT:
                raise SystemExit(f"{workload.title}: chainprob and {name} disagree by {error:.2g}")


def milliseconds(steps: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Median times. The contenders take turns, so that a slow spell falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(PAUSE)
            step()
            end = time.perf_counter() + SECONDS_PER_ROUND
            while (start := time.perf_counter()) < end:
                step()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def release_memory(device: Any) -> None:
    """Each library keeps what it frees on a GPU, where the next may need it."""
    if device.xp is not np:
        device.xp.get_default_memory_pool().free_all_blocks()
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()


def peak_megabytes(step: Step, device: Any) -> float:
    """The most that is allocated during a step, its results included."""
    if device.xp is not np:
        pool = device.xp.get_default_memory_pool()
        pool.free_all_blocks()
        before = pool.total_bytes()
        step()
        return (pool.total_bytes() - before) / 1e6
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6
