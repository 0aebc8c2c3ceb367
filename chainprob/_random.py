"""Random numbers on a device, from a given Generator or the library's global state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import surely, type_name
from chainprob.kernels import FLOAT64, Shape, in_parts

_WORTH_A_FASTER_GENERATOR = 20000
_WORTH_THREADS = 50000
_ABOVE_ZERO = 2.0**-55  # too small to round a uniform draw up to 1

# The generators' own samplers go wrong at large parameters: their acceptance tests cancel, and
# CuPy's binomial has 32-bit integers. From these sizes on, an expansion is right to about 1e-8.
_NEARLY_NORMAL = 2.0**20  # a variance
_MOST_TRIALS = 2.0**24
_LARGE_SHAPE = 1e8


def _is_cupy_generator(rng: Any) -> bool:
    return cuda.available and isinstance(rng, cuda.cupy.random.Generator)


def _check_type(rng: Any) -> None:
    if not (isinstance(rng, np.random.Generator) or _is_cupy_generator(rng)):
        raise TypeError(
            "rng must be a NumPy or CuPy Generator, such as numpy.random.default_rng(0), "
            f"not {type_name(type(rng))}"
        )


class Noise:
    """Draws standard variates on one device."""

    def __init__(self, device: Any, rng: Any = None, size: int = 0) -> None:
        self.xp = device.xp
        on_host = self.xp is np
        self.context = cuda.DummyDevice if on_host else device.device
        if rng is None:
            # A Generator over the global bits obeys numpy.random.seed, with the faster samplers.
            rng = self.xp.random
            rng = np.random.Generator(rng.get_bit_generator()) if on_host else rng
            if on_host and size >= _WORTH_A_FASTER_GENERATOR:
                rng = np.random.Generator(np.random.SFC64(rng.integers(2**63, size=2)))
        else:
            _check_type(rng)
            if isinstance(rng, np.random.Generator) != on_host:
                kind = "CuPy" if on_host else "NumPy"
                raise TypeError(
                    f"rng is a {kind} Generator, but the parameters are on {device.name}"
                )
        self.rng = rng

    def normal(self, shape: Shape, dtype: np.dtype) -> Any:
        with self.context:
            return self.rng.standard_normal(shape, dtype=np.promote_types(dtype, np.float32))

    def uniform(self, shape: Shape) -> Any:
        """float64 in [0, 1): float32 would draw events of probability 1e-10 far too often."""
        with self.context:
            return self.rng.random(shape, dtype=np.float64)

    def open_uniform(self, shape: Shape) -> Any:
        """float64 in (0, 1)."""
        with self.context:
            return self.xp.asarray(self.uniform(shape) + _ABOVE_ZERO)

    def _usable(self, array: Any, low: float, high: float) -> Any:
        """float64 within bounds. A generator would raise or hang on a bad parameter."""
        array = array.astype(np.float64)
        if self.xp is np and array.size and low <= array.min() and array.max() <= high:
            return array
        return self.xp.fmin(self.xp.fmax(array, low), high)

    def boosted_gamma(self, k: Any, shape: Shape) -> tuple[Any, Any]:
        """A Gamma(k + 1) draw ``g`` and a uniform ``u``: ``g * u**(1 / k)`` is then Gamma(k)."""
        with self.context:
            boosted = self.xp.asarray(self._usable(k, 0, 1e300) + 1)
            if self.xp is np and math.prod(shape) >= _WORTH_THREADS:
                draws, uniform = self._gamma_on_threads(np.broadcast_to(boosted, shape))
            else:
                draws = self.rng.standard_gamma(boosted, size=shape)
                uniform = self.open_uniform(shape)
            if surely(boosted < _LARGE_SHAPE):
                return draws, uniform
            z = self.normal(shape, FLOAT64)
            expanded = boosted + (self.xp.sqrt(boosted) * z + (z * z - 1) / 3)
            return self.xp.where(boosted < _LARGE_SHAPE, draws, expanded), uniform

    def _gamma_on_threads(self, k: np.ndarray) -> tuple[Any, Any]:
        """Each part has a stream of its own, so the draws do not depend on the threads."""
        flat, draws, uniform = k.reshape(-1), np.empty(k.size), np.empty(k.size)
        seed = self.rng.integers(2**63, size=2).tolist()

        def fill(start: int, stop: int) -> None:
            rng = np.random.Generator(np.random.SFC64([*seed, start]))
            rng.standard_gamma(flat[start:stop], out=draws[start:stop])
            rng.random(out=uniform[start:stop])
            uniform[start:stop] += _ABOVE_ZERO

        in_parts(fill, k.size, min(16, k.size // (_WORTH_THREADS // 2)))
        return draws.reshape(k.shape), uniform.reshape(k.shape)

    def von_mises(self, concentration: Any, shape: Shape) -> Any:
        """On the host only."""
        return self.rng.vonmises(0, self._usable(concentration, 0, 1e300), size=shape)

    def _near_normal(self, mean: Any, variance: Any, skew: Any, shape: Shape) -> Any:
        """Counts by the Cornish-Fisher expansion. ``skew * variance`` is the third cumulant."""
        z = self.normal(shape, FLOAT64)
        offset = self.xp.sqrt(self.xp.fmin(variance, 1e308)) * z + skew * (z * z - 1) / 6
        return self.xp.floor(mean + (offset + 0.5))

    def poisson(self, rate: Any, shape: Shape) -> Any:
        with self.context, np.errstate(all="ignore"):
            rate = self._usable(rate, 0, np.inf)
            wide = rate >= _NEARLY_NORMAL
            if surely(~wide):
                return self.rng.poisson(rate, size=shape)
            counts = self.rng.poisson(self.xp.where(wide, 0.0, rate), size=shape)
            return self.xp.where(wide, self._near_normal(rate, rate, 1, shape), counts)

    def binomial(self, n: Any, p: Any, shape: Shape) -> Any:
        """``p`` is at most 1/2, because a probability near 1 has lost its digits."""
        with self.context, np.errstate(all="ignore"):
            xp, n, p = self.xp, self._usable(n, 0, 1e308), self._usable(p, 0, 1)
            if surely(n <= _MOST_TRIALS):
                return self.rng.binomial(n.astype(np.int64), p, size=shape)
            mean, variance = n * p, n * p * (1 - p)
            wide = variance >= _NEARLY_NORMAL
            # Otherwise p is small. Fewer trials and a Poisson draw then add up to the same mean
            # and variance, and to the same skewness within 2e-6.
            kept = xp.where(wide, 0.0, xp.minimum(n, _MOST_TRIALS))
            each = xp.where(wide, 0.0, p * xp.sqrt(xp.maximum(n / _MOST_TRIALS, 1)))
            counts = self.rng.binomial(kept.astype(np.int64), each, size=shape)
            counts = counts + self.poisson(xp.where(wide, 0.0, mean - kept * each), shape)
            return xp.where(wide, self._near_normal(mean, variance, 1 - 2 * p, shape), counts)


def as_int64(draws: Any) -> Variable:
    """Whole-number draws as int64. Bad parameters give NaN, which becomes -1."""
    with cuda.get_device_from_array(draws):
        whole = cuda.get_array_module(draws).where(draws == draws, draws, -1)
        return Variable(whole.astype(np.int64), requires_grad=False)


@contextlib.contextmanager
def global_state_from(rng: Any) -> Iterator[None]:
    """Let ``rng`` decide the draws of code that knows only the global state, then restore it."""
    _check_type(rng)
    seed = int(cuda.to_cpu(rng.integers(0, 2**31 - 1, size=1))[0])
    library, get, put = np.random, "get_bit_generator", "set_bit_generator"
    fresh: Any = np.random.MT19937(seed)
    if _is_cupy_generator(rng):
        library, get, put = cuda.cupy.random, "get_random_state", "set_random_state"
        fresh = library.RandomState(seed)
    saved = getattr(library, get)()
    getattr(library, put)(fresh)
    try:
        yield
    finally:
        getattr(library, put)(saved)
