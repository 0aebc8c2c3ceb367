"""Guesses, from the pattern of a wrong gradient, which mistake made it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy
from numpy import ndarray

from chainprob.testing._target import Port

_MATCH = 1e-4  # How closely a pattern must hold before it is named.


def constant_factor(
    claim: ndarray, value: ndarray, error: ndarray, ports: Sequence[Port], single: bool = False
) -> str:
    """Describes `claim` as a multiple of `value`, or returns "" if it is none.

    A `single` number is always some multiple of another, so its factor is not called constant.
    """
    clear = abs(value) > 1000 * error
    if not clear.any():
        return ""
    best = numpy.argmin(numpy.where(clear, error / abs(value), numpy.inf))
    factor = float(claim.flat[best] / value.flat[best])
    slack = _MATCH + float(error.flat[best] / abs(value.flat[best]))
    if not (abs(claim - factor * value) <= abs(factor) * (slack * abs(value) + error)).all():
        return ""
    if factor == 0:
        return "Backward gives zero throughout."
    if not numpy.isfinite([factor, 1 / factor]).all():
        return ""
    sign = "-" if factor < 0 else ""
    ratio = max(abs(factor), 1 / abs(factor))
    whole = round(ratio)
    if abs(ratio - whole) > min(slack * ratio, 0.01) or (whole == 1 and factor > 0):
        constant = "" if single else "off by a constant factor: "
        return f"Backward is {constant}{factor:.6g}x the finite differences."
    if whole == 1:
        return "Backward is exactly -1x the finite differences: the sign is flipped."
    times = f"{sign}{whole}x" if abs(factor) > 1 else f"{sign}1/{whole} of"
    return f"Backward is exactly {times} the finite differences.{_axes_of_length(whole, ports)}"


def _axes_of_length(length: int, ports: Sequence[Port]) -> str:
    found = [
        f"axis {axis} of {port.path}"
        for port in ports
        for axis, size in enumerate(port.value.shape)
        if size == length
    ] or [f"all of {port.path}" for port in ports if port.value.size == length]
    if not found:
        return ""
    return (
        f" {length} is the length of {' and of '.join(found[:4])}: is a broadcast reduced wrongly?"
    )


def misplaced(claim: ndarray, value: ndarray) -> str:
    """Says whether `claim` is `value` rearranged, or returns "" if it is not."""
    gap_when_sorted = abs(numpy.sort(claim, axis=None) - numpy.sort(value, axis=None)).max()
    if gap_when_sorted < _MATCH * abs(claim - value).max():
        return "Backward has the right values in the wrong places: is it transposed or permuted?"
    return ""
