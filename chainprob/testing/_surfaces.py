"""A density by area, on a plane or a sphere, as one that the statistical tests can integrate."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainprob import constraints
from chainprob.testing._fit import Evaluate

_SPREAD = 0.2  # of the log length


def with_volume(
    dist: Any, draws: np.ndarray, log_prob: np.ndarray, at: Evaluate, seed: int
) -> tuple[np.ndarray, np.ndarray, Evaluate]:
    """The draws, their log-densities and the evaluator of one member, in such coordinates."""
    domain, size = getattr(dist, "domain", None), draws.shape[-1]
    if isinstance(domain, type(constraints.zero_sum)):
        slant = 0.5 * np.log(size)  # of the plane, against all but one of the axes
        return draws, log_prob + slant, lambda method, x: at(method, x) + slant
    if not isinstance(domain, type(constraints.unit_vector)):
        return draws, log_prob, at

    def along_rays(length: np.ndarray) -> np.ndarray:
        z = np.log(length[:, 0]) / _SPREAD
        return -0.5 * z * z - np.log(_SPREAD * np.sqrt(2 * np.pi)) - size * _SPREAD * z

    def in_space(method: str, x: np.ndarray) -> np.ndarray:
        length = np.linalg.norm(x, axis=-1, keepdims=True)
        return at(method, x / length) + along_rays(length)

    length = np.random.default_rng([seed, 2]).lognormal(0, _SPREAD, (len(draws), 1))
    return draws * length, log_prob + along_rays(length), in_space
