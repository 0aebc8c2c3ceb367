"""cupy.linalg, which by default reports no failure: looking at the status would be a sync."""

import cupyx
import numpy

from cupy._array import mirror, ndarray, require_current, wrap
from cupy._device import counts

LinAlgError = numpy.linalg.LinAlgError


def _checked(a):
    if not isinstance(a, ndarray):
        raise LinAlgError("cupy.linalg only supports cupy.ndarray")
    if a.dtype == numpy.float16:
        raise TypeError("float16 is unsupported in linalg")
    require_current(a)
    return a


def _factorise(a):
    """Stops at the first bad pivot and leaves the rest as it was, which can look like a factor."""
    for j in range(len(a)):
        pivot = a[j, j] - a[j, :j] @ a[j, :j]
        if not pivot > 0:
            return False
        a[j, j] = numpy.sqrt(pivot)
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]
    return True


def cholesky(a):
    counts["factorisations"] += 1
    out = numpy.tril(_checked(a)._host)
    with numpy.errstate(all="ignore"):
        succeeded = [_factorise(out[index]) for index in numpy.ndindex(out.shape[:-2])]
    if cupyx.geterr()["linalg"] == "raise":
        counts["syncs"] += 1
        if not all(succeeded):
            raise LinAlgError("Error reported by potrf in cuSOLVER.")
    return wrap(out)


def eigh(a, UPLO="L"):
    return mirror(numpy.linalg.eigh)(_checked(a), UPLO)


def solve(a, b):
    """Without broadcasting."""
    if a.ndim != b.ndim or a.shape[:-1] != b.shape[:-1]:
        raise ValueError("incompatible dimensions")
    counts["triangular solves"] += 1
    return mirror(numpy.linalg.solve)(_checked(a), _checked(b))


def qr(a, mode="reduced"):
    return mirror(numpy.linalg.qr)(_checked(a), mode)
