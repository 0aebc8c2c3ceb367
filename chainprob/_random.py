"""Random numbers on a device. A given Generator, or the global state, only keys the kernels."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import type_name
from chainprob._tracing import Unrecordable, local
from chainprob.kernels import FLOAT64, Program, Shape, Stream, run, samplers

_FLOAT32 = np.dtype(np.float32)
_FIRST_ELEMENTS = 2.0**51  # with the key's 53 bits, too many for two calls ever to share a stream


@functools.cache
def _program(sampler: Callable[..., Any], parameters: int = 0) -> Program:
    return Program.trace(lambda *args: sampler(*args[:-2], Stream(*args[-2:])), parameters + 2)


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

    def __init__(self, device: Any, rng: Any = None) -> None:
        self.xp = device.xp
        on_host = self.xp is np
        self.context = cuda.DummyDevice if on_host else device.device
        if rng is not None:
            _check_type(rng)
            if isinstance(rng, np.random.Generator) != on_host:
                kind = "CuPy" if on_host else "NumPy"
                raise TypeError(
                    f"rng is a {kind} Generator, but the parameters are on {device.name}"
                )
        self.rng = self.xp.random if rng is None else rng

    def stream(self, shape: Shape) -> tuple[Any, Any]:
        """The two arrays from which a formula makes a ``Stream``: a key, and the elements."""
        size = math.prod(shape)
        if local.tape:
            seed = local.tape.uniforms(self.rng, 2)
            elements = np.arange(size, dtype=np.float64).reshape(shape)
            return seed[0, ...], np.asarray(elements + np.floor(seed[1] * _FIRST_ELEMENTS))
        if self.xp is np:
            key, first = self.rng.random(), self.rng.random() * _FIRST_ELEMENTS // 1
            return np.array(key), np.arange(first, first + size).reshape(shape)
        with self.context:  # with no wait for the device
            seed = self.rng.random(2, dtype=np.float64)
            elements = self.xp.arange(size, dtype=np.float64) + self.xp.floor(
                seed[1] * _FIRST_ELEMENTS
            )
            return seed[0], elements.reshape(shape)

    def _standard(self, sampler: Callable[..., Any], shape: Shape, dtype: np.dtype) -> Any:
        """Each element of the kernel makes several draws, so that no random bits go to waste."""
        program, size = _program(sampler), math.prod(shape)
        share = (-(-size // len(program.outputs)),)
        with self.context:
            draws = self.xp.empty((len(program.outputs), *share), dtype)
            rows = list(draws)
            found = run(program, self.stream(share), dtype, share, into=rows)
            if found[0] is not rows[0]:
                draws = self.xp.concatenate(found)
            return draws.reshape(-1)[:size].reshape(shape)

    def normal(self, shape: Shape, dtype: np.dtype) -> Any:
        if dtype == FLOAT64:
            return self._standard(samplers.normals, shape, FLOAT64)
        return self._standard(samplers.single_normals, shape, _FLOAT32)

    def uniform(self, shape: Shape) -> Any:
        """float64 in (0, 1): float32 would draw events of probability 1e-10 far too often."""
        return self._standard(samplers.uniforms, shape, FLOAT64)

    def binomial(self, n: Any, p: Any, shape: Shape) -> Any:
        """float64 counts, for a ``p`` of at most 1/2."""
        program = _program(samplers.binomial_variate, 2)
        return run(program, [n, p, *self.stream(shape)], FLOAT64, shape)[0]


def as_int64(draws: Any) -> Variable:
    """Whole-number draws as int64. Bad parameters give NaN, which becomes -1."""
    with cuda.get_device_from_array(draws):
        whole = cuda.get_array_module(draws).where(draws == draws, draws, -1)
        return Variable(whole.astype(np.int64), requires_grad=False)


@contextlib.contextmanager
def global_state_from(rng: Any) -> Iterator[None]:
    """Let ``rng`` decide the draws of code that knows only the global state, then restore it."""
    _check_type(rng)
    if local.tape:
        raise Unrecordable("it seeds NumPy's global state from a Generator")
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
