"""Runs nutpie's chains on a model's free vector."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import timeit
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob._extras import needed
from chainprob.infer._draws import Arrays
from chainprob.infer._model import INVALID, Model
from chainprob.infer._space import listed
from chainprob.infer._warnings import warn
from chainprob.kernels import FLOAT64

Density = Callable[[np.ndarray], tuple[float, np.ndarray]]

_FARTHEST_DROP = 1000  # in log density, and 10 more for each number
_MOST_DETOURS = 300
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


class _NativeModel:
    """Hands nutpie a C function as it takes one from PyMC. Its public route costs 15 µs a call."""

    def __init__(self, nutpie: Any, public: Any, callback: Any, first_point: Any) -> None:
        self._public, self._lib, size = public, nutpie._lib, public.n_dim
        lib, density = self._lib, (callback.gradient, callback.data, callback)
        expand = lib.ExpandFunc(size, size, callback.identity, callback.data, callback)
        if nutpie.__version__.startswith("0.15."):  # the last for Python 3.10
            parts = size, lib.LogpFunc(size, *density), expand, first_point, [size], ["free"]
            self._model = lib.PyMcModel(*parts)
        else:
            sizes: dict[str, int] = {}  # of the axes, which new_variables fills in
            variables = lib.PyVariable.new_variables(["free"], ["float64"], [(size,)], sizes, {})
            self._model = lib.PyMcModel(
                lib.LogpFunc(*density), expand, variables, size, sizes, {}, first_point, None
            )

    def __getattr__(self, name: str) -> Any:
        """The same model by the public route describes the draws."""
        return getattr(self._public, name)

    def _make_sampler(self, settings: Any, _: Any, cores: int, *rest: Any) -> Any:
        return self._lib.PySampler.from_pymc(settings, cores, self._model, *rest)


class _OtherPaths(Exception):
    """The chains keep leaving the one recorded path that machine code can follow."""


class Chains:
    def __init__(self, model: Model) -> None:
        self._space, self._gradient = model.space, model.recorded()
        self._failures: list[Exception] = []
        self._detours = itertools.count()
        size = model.space.start.size
        self._floor = self._gradient(model.space.start)[0] - _FARTHEST_DROP - 10 * size
        self._check_slopes()

    def _guarded(self, gradient: Density) -> Density:
        """nutpie takes a value that is not finite for a divergence."""

        def density(x: np.ndarray) -> tuple[float, np.ndarray]:
            try:
                if not self._failures:
                    return gradient(x)
            except INVALID:
                pass
            except Exception as error:  # nutpie would panic, or let the other chains run on
                if "NaN is detected" not in str(error):  # by Chainer's debug mode
                    self._failures.append(error)
            return -math.inf, np.zeros_like(x)

        return density

    def _density(self) -> Density:
        """For one chain."""
        return self._guarded(self._gradient.fork())

    def _off_the_path(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = self._gradient.eagerly(x)
        if math.isfinite(value) and next(self._detours) >= _MOST_DETOURS:
            raise _OtherPaths
        return value, gradient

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
        trace = None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "More chains|Found chain dim")  # than draws, to ArviZ
            try:
                while trace is None and not self._failures:
                    with contextlib.suppress(TimeoutError):
                        trace = sampler.wait(timeout=0.1)
                if trace is None:
                    sampler.cancel()
            except KeyboardInterrupt:
                trace = sampler.abort()
                if self._failures:  # these draws are not the model's, and nothing may start again
                    raise
            except RuntimeError:
                if not self._failures:
                    raise
        self._raise_failure()
        return trace

    def _sample(self, cores: int, settings: dict[str, Any]) -> Any:
        nutpie, start = needed("nutpie", "nuts", "mcmc"), self._space.start
        compiled = needed("nutpie.compiled_pyfunc", "nuts", "mcmc").from_pyfunc(
            start.size,
            self._density,
            lambda *seeds: lambda x: {"free": x},
            [FLOAT64],
            [start.shape],
            ["free"],
            make_initial_point_fn=self._jittered,
        )
        # Besides the chains' threads, nutpie has one that directs them and may take its turn.
        if callback := self._gradient.callback(start, cores + 2, self._guarded(self._off_the_path)):
            native = _NativeModel(nutpie, compiled, callback, self._jittered)
            try:
                return self._wait_for(nutpie.sample(native, cores=cores, **settings))
            except _OtherPaths:  # which depends on the seed alone, and not on the threads' timing
                self._failures.clear()
        cores = cores if self._is_worth_threads() else 1
        return self._wait_for(nutpie.sample(compiled, cores=cores, **settings))

    def run(self, chains: int, draws: int, **settings: Any) -> tuple[np.ndarray, Arrays]:
        """The free draws and their statistics, by chain and draw."""
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = min(chains, cpus or 1)
        settings |= {"chains": chains, "draws": draws, "save_warmup": False, "blocking": False}
        with needed("threadpoolctl", "nuts", "mcmc").threadpool_limits(
            (cpus or 1) // cores, "blas"
        ):
            trace = self._sample(cores, settings)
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
