"""Lets a doctest's floats differ in their last digits, as they do between processors."""

import doctest
import math
import re
from typing import Any

FLOAT = re.compile(r"(?<![\w.])(-?\d+(?:\.(?!\.\.)\d*(?:e[-+]?\d+)?|e[-+]?\d+))")
RTOL = 2e-6  # a few roundings in float32


class Checker(doctest.OutputChecker):
    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        if super().check_output(want, got, optionflags):
            return True
        wanted, found = FLOAT.split(want), FLOAT.split(got)
        if len(wanted) == 1 or len(wanted) != len(found):
            return False
        numbers = zip(map(float, wanted[1::2]), map(float, found[1::2]), strict=True)
        # NumPy pads every number in an array to the width of the longest.
        texts = ["".join("0".join(parts[::2]).split()) for parts in (wanted, found)]
        return texts[0] == texts[1] and all(math.isclose(*pair, rel_tol=RTOL) for pair in numbers)


def setup(app: Any) -> None:
    doctest.OutputChecker = Checker  # Sphinx has no setting for it
