"""One function's value and gradient at vector after vector, as samplers and optimisers ask."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob._chainer_internals import configured, is_observed, settings
from chainprob._jit.escapes import JitError
from chainprob._jit.function import ValueAndGrad
from chainprob._jit.patches import RunsEagerly
from chainprob._jit.recorder import MOST_PATHS
from chainprob._jit.recording import Recording, record
from chainprob.kernels import use_compiled

_FIRST_PATIENCE = 50  # eager calls, which take about as long as a recording


class VectorGradient:
    """Any thread may call it, and ``function`` sees the config of the one that made it.

    Such callers stray to many invalid points. So a point that no recording fits runs eagerly, and
    only a path on which finite results keep coming is recorded.
    """

    def __init__(self, function: Callable[..., Any], caller: str) -> None:
        self._inner, self._config = ValueAndGrad(function, caller), settings()
        self._recordings: list[Recording] = []
        self._misses, self._patience = 0, _FIRST_PATIENCE

    @property
    def is_recorded(self) -> bool:
        return bool(self._recordings)

    def record(self, x: np.ndarray) -> str:
        """Returns the reason, if the function is at fault for staying eager. May raise JitError."""
        with configured(self._config):
            if is_observed() or not use_compiled():
                return ""
            try:
                new = record(self._inner._traced, ((x,), {}), self._inner._finish, [])
            except RunsEagerly as reason:
                return "" if reason.is_expected else str(reason)
        self._recordings = [new, *self._recordings][:MOST_PATHS]
        return ""

    @property
    def may_draw(self) -> bool:
        return not self._recordings or self._recordings[0].has_effects

    def callback(self, x: np.ndarray, threads: int, fallback: Any) -> Any:
        """The first recording as a C function of float64 vectors like ``x``, or None."""
        if not self._recordings or (reached := self._recordings[0].outside.inputs()) is None:
            return None
        return self._recordings[0].plan.callback(x, reached, threads, fallback)

    def fork(self) -> VectorGradient:
        """A twin that records further paths by itself, so no other thread sways its rounding."""
        return copy.copy(self)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """``x`` is contiguous, and of the shape and dtype that were recorded."""
        for recording in self._recordings:
            plan, reached = recording.plan, recording.outside.inputs()
            if reached is None:
                continue
            frame, slots = plan.borrow_frame(), plan.slots_for([x], reached)
            if plan.is_native:
                results = plan.run(frame, 0, slots)
            else:
                with configured(self._config), np.errstate(all="ignore"):
                    results = plan.run(frame, 0, slots)
            plan.give_back(frame)
            if results is not None:
                return results[0].item(), results[1]
        value, gradient = self.eagerly(x)
        self._misses += bool(self._recordings and np.isfinite(value))
        if self._misses == self._patience:
            self._misses, self._patience = 0, 2 * self._patience
            with contextlib.suppress(JitError), np.errstate(all="ignore"):
                self.record(x)
        return value, gradient

    def eagerly(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        with configured(self._config), np.errstate(all="ignore"):
            value, gradient = self._inner._eagerly(x)
        return value.item(), gradient
