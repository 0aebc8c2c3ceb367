"""Arguments that count something."""

import numbers
from typing import Any


def as_int(value: Any, what: str, least: int) -> int:
    """Check ``value``, which ``what`` names in errors."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{what} must be an int, not {value!r}")
    if value < least:
        bound = f"be at least {least}" if least else "not be negative"
        raise ValueError(f"{what} must {bound}, but is {value}")
    return int(value)
