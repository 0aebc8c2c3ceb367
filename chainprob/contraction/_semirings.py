"""The three semirings."""

import math
from typing import NamedTuple


class Semiring(NamedTuple):
    name: str
    zero: float
    one: float

    @property
    def is_additive(self) -> bool:
        """Whether the semiring's product is ``+``."""
        return self.one == 0


LOG = Semiring("log", -math.inf, 0.0)
MAX = Semiring("max", -math.inf, 0.0)
REAL = Semiring("real", 0.0, 1.0)


def semiring_named(owner: str, name: str) -> Semiring:
    for semiring in (LOG, MAX, REAL):
        if isinstance(name, str) and name == semiring.name:
            return semiring
    raise ValueError(f"{owner}: semiring must be 'log', 'max' or 'real', not {name!r}")
