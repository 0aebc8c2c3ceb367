"""Compares two nested values."""

from __future__ import annotations

from typing import Any

import numpy

from chainprob import _nesting
from chainprob.testing._options import check_tolerances

_CALLER = "check_equivalent"


def check_equivalent(
    a: Any, b: Any, rtol: float = 1e-6, atol: float = 0.0, *, name: str = "args"
) -> None:
    """Checks that `a` and `b` have the same structure and shapes, and close values.

    Finite elements are close if ``abs(a - b) <= atol + rtol * abs(b)``, so `b` is the reference.
    At any tolerance an infinity matches only the same infinity, NaN only NaN, and ``None`` only
    ``None``. Nothing broadcasts. The dtype and the device do not matter, nor whether a leaf is an
    array, a Variable or a number. A Link counts as the dict of its named parameters.

    Args:
        a: The value under test.
        b: The expected value.
        rtol: Relative tolerance.
        atol: Absolute tolerance.
        name: What the paths in a failure start with.

    Raises:
        AssertionError: Naming the path, the worst index and both values there.
    """
    check_tolerances(_CALLER, rtol=rtol, atol=atol)
    a_leaves, a_structure = _nesting.split(a, name, _CALLER)
    b_leaves, b_structure = _nesting.split(b, name, _CALLER)
    for (path, left), (_, right) in zip(a_structure.outline(), b_structure.outline(), strict=True):
        if left != right:
            raise AssertionError(f"{path} differs in structure: {left} against {right}")
    # Tied parameters are one leaf, so pair the leaves by position in the structure.
    a_order, b_order = a_structure.leaf_order(), b_structure.leaf_order()
    for i, j in zip(a_order, b_order, strict=True):
        _check_leaf(a_leaves[i], b_leaves[j], a_structure.paths[i], rtol, atol)


def index_of(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the index, in plain ints, of the element at `position` in C order."""
    return tuple(int(i) for i in numpy.unravel_index(position, shape))


def _check_leaf(a: Any, b: Any, path: str, rtol: float, atol: float) -> None:
    if a is None or b is None:
        if a is not b:
            raise AssertionError(f"{path} is None only in the {'first' if a is None else 'second'}")
        return
    a, b = (_nesting.to_host(_nesting.as_array(leaf, f"{_CALLER}: {path}")) for leaf in (a, b))
    shape = a.shape
    if shape != b.shape:
        raise AssertionError(f"{path} differs in shape: {shape} against {b.shape}")
    a, b = a.ravel(), b.ravel()
    x, y = a.astype(numpy.float64), b.astype(numpy.float64)
    with numpy.errstate(all="ignore"):
        if a.dtype.kind in "iu" and b.dtype.kind in "iu":
            # float64 cannot tell large integers apart.
            gap = numpy.abs(a.astype(object) - b.astype(object)).astype(numpy.float64)
        else:
            gap = numpy.abs(x - y)
        allowed = atol + rtol * numpy.abs(y)
        finite = numpy.isfinite(x) & numpy.isfinite(y)
        same = (x == y) | (numpy.isnan(x) & numpy.isnan(y))
        bad = numpy.where(finite, gap > allowed, ~same)
        if not bad.any():
            return
        excess = numpy.where(finite, gap / allowed, numpy.inf)
    # The gap breaks the ties among elements that were allowed none.
    order = numpy.lexsort((numpy.where(finite, gap, numpy.inf)[bad], excess[bad]))
    worst = int(numpy.flatnonzero(bad)[order[-1]])
    where = f" at index {index_of(worst, shape)}" if shape else ""
    raise AssertionError(
        f"{path} differs{where}: {a[worst].item()!r} against {b[worst].item()!r} "
        f"({int(bad.sum())} of {bad.size} elements are outside rtol={rtol:g}, atol={atol:g})"
    )
