"""A strict stand-in for CuPy, which lets the GPU code run where there is no GPU.

Chainer takes it for the real thing. Its arrays refuse to mix with NumPy's or to reach the host
except through ``get``, and must be on the current device (see ``_device``). Its arithmetic flushes
float32 subnormals, its modules run CUDA source on the host, and ``counts`` records launches,
uploads and synchronisations. It has the limits of the oldest supported CuPy, and offers only the
functions in ``MIRRORED``, which a test checks against the real one.
"""

import functools
import types

import numpy

from cupy import _util, cuda, linalg, random  # noqa: F401
from cupy._array import mirror, ndarray, wrap
from cupy._device import counts, current

__version__ = "13.6.0"
IS_DOUBLE = True

MIRRORED = """
abs add all any arange arcsinh argmax argmin argsort ascontiguousarray atleast_1d broadcast_arrays
broadcast_to clip concatenate copyto cos cumprod cumsum diagonal einsum empty empty_like exp
expand_dims expm1 eye flip floor fmax fmin full full_like hypot isfinite isinf isnan log log1p
logaddexp logical_and logical_not logical_or matmul max maximum min minimum moveaxis multiply
nextafter ones ones_like prod reshape rollaxis sign sin sort sqrt squeeze stack subtract sum
swapaxes take take_along_axis tanh tensordot trace transpose tril triu where zeros zeros_like
""".split()
globals().update({name: mirror(getattr(numpy, name)) for name in MIRRORED})
add.at = mirror(numpy.add.at)  # noqa: F821
float16, float32, float64, newaxis = numpy.float16, numpy.float32, numpy.float64, None
inf = numpy.inf


def split(array, sections, axis=0):
    """The cut points stay on the host, as in CuPy."""
    return wrap(numpy.split(array._host, sections, axis), array.device.id)


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        a = a if a.device.id == current() else a.copy()
        return a if dtype is None else a.astype(dtype, copy=False)
    counts["uploads"] += 1
    return wrap(numpy.array(a, dtype, order="C"))


def array(a, dtype=None, copy=True):
    return asarray(a, dtype).copy() if copy else asarray(a, dtype)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else numpy.asarray(a)


def get_array_module(*arrays):
    import cupy

    return cupy if ndarray in map(type, arrays) else numpy


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=lambda: None)


def get_default_pinned_memory_pool():
    return None


def memoize(for_each_device=False):
    return functools.cache


def ElementwiseKernel(inputs, outputs, operation, name, **options):
    """Runs those of Chainer's own kernels whose C is also Python."""

    def run(*args):
        names = [parameter.split()[-1] for parameter in inputs.split(",")]
        scope = dict(zip(names, args, strict=True))
        for statement in operation.split(";"):
            exec(statement.strip(), globals(), scope)
        results = tuple(scope[parameter.split()[-1]] for parameter in outputs.split(","))
        return results if len(results) > 1 else results[0]

    return run


def fuse(*args, **options):
    return lambda function: function
