"""Runs nutpie's chains on a model's free vector."""

from __future__ import annotations

import contextlib
import math
import os
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob._jit import VectorGradient
from chainprob.infer._draws import Arrays, needed
from chainprob.infer._model import INVALID, Model
from chainprob.infer._space import listed
from chainprob.infer._warnings import warn
from chainprob.kernels import FLOAT64

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]

_FARTHEST_DROP = 1000  # in log density, and 10 more for each number
_WORTH_A_THREAD = 15e-6  # seconds for a gradient; below it, threads only queue for the GIL

# Each of nutpie's statistics under the name that ArviZ looks for.
_STATISTICS = {
    "depth": "tree_depth",
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "maxdepth_reached": "reached_max_treedepth",
    "mean_tree_accept": "acceptance_rate",
    "n_steps": "n_steps",
    "step_size": "step_size",
}


class Chains:
    def __init__(self, model: Model) -> None:
        self._space, self._gradient = model.space, model.recorded()
        self._failures: list[Exception] = []
        size = model.space.start.size
        self._floor = self._gradient(model.space.start)[0] - _FARTHEST_DROP - 10 * size
        self._check_slopes()

    def _density(self) -> Density:
        """For one chain. nutpie takes a value that is not finite for a divergence."""
        gradient: VectorGradient = self._gradient.fork()

        def density(x: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                if not self._failures:
                    return gradient(x)
            except INVALID:
                pass
            except Exception as error:  # nutpie would panic, or let the other chains run on
                self._failures.append(error)
            return -math.inf, np.zeros_like(x)

        return density

    def _jittered(self, seed: int) -> np.ndarray:
        """Up to 1 from the start, and nearer if the density there is none or hopeless."""
        rng, start, density = np.random.default_rng(seed), self._space.start, self._density()
        for radius in 0.7 ** np.arange(100):
            x = start + rng.uniform(-radius, radius, start.size)
            value, gradient = density(x)
            if self._floor <= value < math.inf and np.isfinite(gradient).all():
                return x
        return start.copy()

    def _check_slopes(self) -> None:
        """nutpie scales its first steps by the gradient, and cannot start where that is 0."""
        density, is_flat = self._density(), np.ones(self._space.start.size, bool)
        for seed in range(20):
            is_flat &= density(self._jittered(seed))[1] == 0
            self._raise_failure()
            if not is_flat.any():
                return
        names = listed(map(self._space.name_at, np.flatnonzero(is_flat)))
        raise ValueError(
            f"nuts: log_density is flat in {names}. Give it a prior, or if that prior is uniform, "
            "a constraint"
        )

    def _is_worth_threads(self) -> bool:
        """No draw depends on the answer."""
        gradient, x = self._gradient.fork(), self._space.start
        quickest = min(timeit.repeat(lambda: gradient(x), number=1, repeat=5))
        return gradient.is_recorded and quickest > _WORTH_A_THREAD

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures[0]

    def _wait_for(self, sampler: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Mm]ore chains")  # than draws, says ArviZ
            try:
                while not self._failures:
                    with contextlib.suppress(TimeoutError):
                        return sampler.wait(timeout=0.1)
                sampler.cancel()
            except KeyboardInterrupt:
                return sampler.abort()
            finally:
                self._raise_failure()

    def run(self, chains: int, draws: int, **settings: Any) -> tuple[np.ndarray, Arrays]:
        """The free draws and their statistics, by chain and draw."""
        nutpie, size = needed("nutpie", "nuts"), self._space.start.size
        compiled = needed("nutpie.compiled_pyfunc", "nuts").from_pyfunc(
            size,
            self._density,
            lambda *seeds: lambda x: {"free": x},
            [FLOAT64],
            [(size,)],
            ["free"],
            make_initial_point_fn=self._jittered,
        )
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = min(chains, cpus or 1)
        settings |= {"chains": chains, "draws": draws, "save_warmup": False}
        with needed("threadpoolctl", "nuts").threadpool_limits((cpus or 1) // cores, "blas"):
            threads = cores if self._is_worth_threads() else 1
            trace = self._wait_for(
                nutpie.sample(compiled, cores=threads, blocking=False, **settings)
            )
        free = trace.posterior["free"].values
        kept = _finished(np.isfinite(free).all(axis=2).sum(axis=1), chains, draws)
        stats = {new: trace.sample_stats[old].values[kept] for old, new in _STATISTICS.items()}
        return free[kept], stats


def _finished(lengths: np.ndarray, chains: int, draws: int) -> tuple[np.ndarray, slice]:
    """After Ctrl-C the chains differ in length. This selects the largest block of equal ones."""
    if not lengths.any():
        raise KeyboardInterrupt("nuts was stopped during warm-up, with no draws yet")
    length = max(lengths, key=lambda n: n * np.sum(lengths >= n))
    (rows,) = np.nonzero(lengths >= length)
    if (len(rows), length) != (chains, draws):
        warn(f"nuts was stopped, and returns {length} draws from {len(rows)} of {chains} chains")
    return rows, slice(length)
