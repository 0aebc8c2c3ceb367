import cupy
import numpy
from cupy._array import ndarray, require_current, wrap
from cupy._device import counts


def solve_triangular(a, b, trans=0, lower=False, *, overwrite_b=False):
    """Like cuBLAS, it divides by a zero diagonal in silence. CuPy 14 added stacks."""
    if not (isinstance(a, ndarray) and isinstance(b, ndarray)):
        raise numpy.linalg.LinAlgError("cupy.linalg only supports cupy.ndarray")
    require_current(a, b)
    if a.ndim != 2 and cupy.__version__.startswith("13."):
        raise ValueError("expected square matrix")
    if a.shape[-1] != a.shape[-2] or a.shape[:-1] != b.shape[:-1] or not b.size:
        raise ValueError("incompatible dimensions")
    counts["triangular solves"] += 1
    matrix, x = a._host, b._host.astype(a.dtype)
    if trans in (1, 2, "T", "C"):
        matrix, lower = matrix.swapaxes(-1, -2), not lower
    size = a.shape[-1]
    with numpy.errstate(all="ignore"):
        for i in range(size) if lower else reversed(range(size)):
            known = slice(i) if lower else slice(i + 1, size)
            x[..., i, :] -= (matrix[..., i, None, known] @ x[..., known, :])[..., 0, :]
            x[..., i, :] /= matrix[..., i, i, None]
    if overwrite_b:  # the real one may or may not write there, so no caller may rely on it
        b._host[...] = numpy.nan
    return wrap(x)
