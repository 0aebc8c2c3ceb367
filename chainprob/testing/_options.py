"""Refuses the options under which a check would mean nothing."""

from __future__ import annotations

import math
import numbers
from typing import Any


def check_call(caller: str, f: Any, args: tuple[Any, ...], step: float | None) -> None:
    """Rejects a call that could check nothing."""
    if not callable(f):
        raise TypeError(f"{caller}: f must be callable, not {type(f).__name__}")
    if not args:
        raise ValueError(
            f"{caller}: no arguments were given for f, so there is nothing to differentiate"
        )
    if step is not None and not 0 < step < math.inf:
        raise ValueError(f"{caller}: step must be finite and positive, not {step}")


def check_tolerances(caller: str, **tolerances: float) -> None:
    """Rejects tolerances under which a check would always pass, or always fail."""
    for name, value in tolerances.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{caller}: {name} must be finite and at least 0, not {value}")


def check_order(caller: str, order: Any) -> None:
    if not isinstance(order, numbers.Integral) or order < 1:
        raise ValueError(f"{caller}: order must be a positive integer, not {order!r}")
