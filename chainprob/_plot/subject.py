"""What a picture needs to know of a distribution, as arrays on the host."""

from __future__ import annotations

import math
from typing import Any

import chainer
import numpy as np
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._cache import reachable
from chainprob._nesting import to_host
from chainprob.distributions import adopted, is_atom
from chainprob.kernels import FLOAT64

_DRAWS, _FEWEST_PER_MEMBER = 4000, 200
_SEED = 0x9E3779B97F4A  # unlike any that made the data
_AT_ONCE = 2**21  # elements


class Subject:
    """It has a generator of its own, so a picture repeats, and disturbs no other draws."""

    def __init__(self, dist: Any) -> None:
        self.dist, self.rng = adopted(dist), np.random.default_rng(_SEED)
        self.batch, self.event = tuple(dist.batch_shape), tuple(dist.event_shape)
        self.members = math.prod(self.batch)
        if not self.members:
            raise ValueError(f"plot: the batch is empty, with shape {self.batch}")
        with cuda.get_device_from_array(*(chainer.as_array(x) for _, x in reachable(dist))):
            self._draw_rng = self.dist.xp.random.default_rng(_SEED + 1)
        drawn = self._sample(-(-_DRAWS // self.members))
        self._device = chainer.backend.get_device_from_array(drawn)
        self._dtype = drawn.dtype if drawn.dtype.kind == "f" else FLOAT64
        self.draws: np.ndarray = to_host(drawn).astype(FLOAT64).reshape(-1, *self.event)
        self.is_discrete: bool = self.dist.domain.discrete

    def _sample(self, count: int) -> Any:
        return self.dist.sample(count, self._draw_rng).array

    def _call(self, method: str, x: np.ndarray) -> np.ndarray:
        return to_host(getattr(self.dist, method)(self._device.send(x)).array).astype(FLOAT64)

    def read(self, data: Any) -> np.ndarray:
        """Observations, each of which lines up with a member of the batch."""
        x, shape = to_host(_arrays.read(data, "plot: data").array), self.batch + self.event
        try:
            whole = np.broadcast_shapes(x.shape, shape)
        except ValueError:
            whole = None
        if whole is None or x.shape[max(x.ndim - len(self.event), 0) :] != self.event:
            raise ValueError(f"plot: data of shape {x.shape} do not fit draws of shape {shape}")
        return np.broadcast_to(x, whole).astype(FLOAT64)

    def is_mass(self, x: np.ndarray) -> Any:
        if self.is_discrete or self.event:
            return self.is_discrete
        found = is_atom(self.dist, chainer.as_variable(self._device.send(x.astype(self._dtype))))
        return to_host(found) if hasattr(found, "shape") else found

    def average(self, points: np.ndarray, *, of_mass: bool) -> np.ndarray:
        """The mean over the batch of the mass, or else the density, at each point."""
        lined_up = points.reshape(len(points), *[1] * len(self.batch), *self.event)
        found = []
        for x in np.array_split(lined_up, 1 + points.size * self.members // _AT_ONCE):
            heights = np.where(self.is_mass(x) == of_mass, np.exp(self._call("log_prob", x)), 0)
            found.append(heights.reshape(len(x), self.members).mean(axis=1))
        return np.concatenate(found)

    def levels(self, x: np.ndarray) -> np.ndarray:
        """The probability integral transform, which is uniform if the data are draws.

        An atom's share is spread at random. A vector is ranked by its density.
        """
        is_missing = np.isnan(x).any(axis=tuple(range(x.ndim - len(self.event), x.ndim)))
        try:
            upper, tied = self._ranks(x) if self.event else self._tails(x)
        except NotImplementedError:
            upper, tied = self._ranks(x)
        return (upper - tied * self.rng.random(upper.shape))[~is_missing]

    def _tails(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._call("cdf", x), np.where(self.is_mass(x), np.exp(self._call("log_prob", x)), 0)

    def _ranks(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same from draws, among which the observation counts as one more."""
        count = max(5 * _DRAWS // self.members, _FEWEST_PER_MEMBER)
        drawn = to_host(self._sample(count)).astype(FLOAT64)
        if self.event:
            x, drawn = self._call("log_prob", x), self._call("log_prob", drawn)
        member = np.broadcast_to(np.arange(self.members).reshape(self.batch), x.shape)
        # Complex numbers sort by their real part first, so one search serves every member.
        ordered = np.sort(np.ravel(_pairs(np.arange(self.members).reshape(self.batch), drawn)))
        below, upto = (
            np.searchsorted(ordered, _pairs(member, x), side) - count * member
            for side in ("left", "right")
        )
        return (upto + 1) / (count + 1), (upto - below + 1) / (count + 1)


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    pairs = np.empty(second.shape, complex)
    pairs.real, pairs.imag = first, second
    return pairs
