"""Random numbers on a device, from a given Generator or the library's global state."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob.kernels import Shape, in_parts

_WORTH_A_FASTER_GENERATOR = 20000
_WORTH_THREADS = 50000
_ABOVE_ZERO = 2.0**-55  # too small to round a uniform draw up to 1


def _is_cupy_generator(rng: Any) -> bool:
    return cuda.available and isinstance(rng, cuda.cupy.random.Generator)


def _check_type(rng: Any) -> None:
    if not (isinstance(rng, np.random.Generator) or _is_cupy_generator(rng)):
        raise TypeError(
            "rng must be a NumPy or CuPy Generator, such as numpy.random.default_rng(0), "
            f"not {type(rng).__name__}"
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
                return self._gamma_on_threads(np.broadcast_to(boosted, shape))
            return self.rng.standard_gamma(boosted, size=shape), self.open_uniform(shape)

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

    def poisson(self, rate: Any, shape: Shape) -> Any:
        with self.context:
            counts = self.rng.poisson(self._usable(rate, 0, 1e18), size=shape)
            # Beyond what int64 holds, the spread is a billionth of the mean.
            return self.xp.where(rate.astype(np.float64) > 1e18, rate, counts)

    def binomial(self, n: Any, p: Any, shape: Shape) -> Any:
        with self.context:
            trials = self._usable(n, 0, 2.0**62).astype(np.int64)
            return self.rng.binomial(trials, self._usable(p, 0, 1), size=shape)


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
