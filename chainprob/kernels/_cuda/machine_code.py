"""Compile a CUDA kernel once for each user and kind of card, and launch it.

``cupy.RawKernel`` would do both, but it always flushes float32 subnormals to zero. A probability
of 1e-40 would then score as impossible, on a GPU only.
"""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from chainprob.kernels._fork import no_fork
from chainprob.kernels._llvm.cache_folder import cached_code, entry_name


def compile_for(architecture: str, source: str) -> bytes:
    return cupy.cuda.compiler.compile_using_nvrtc(source, ("-ftz=false",), architecture)[0]


@functools.cache
def _loaded(source: str, name: str, device: int) -> Any:
    architecture = cupy.cuda.Device(device).compute_capability
    with no_fork:
        identity = source, architecture, cupy.__version__, cupy.cuda.nvrtc.getVersion()
        code = cached_code(entry_name(repr(identity)), lambda: compile_for(architecture, source))
        module = cupy.cuda.Module()
        module.load(code)
        return module.get_function(name)


def launch(
    source: str, name: str, blocks: int, threads: int, arrays: Sequence[Any], sizes: Sequence[int]
) -> None:
    with arrays[0].device as device:
        _loaded(source, name, device.id)((blocks,), (threads,), (*arrays, *map(np.int64, sizes)))
