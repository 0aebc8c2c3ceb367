"""Derive the polynomials behind the compiled exp, log and error functions.

``python tools/fit_polynomials.py`` rewrites ``chainprob/kernels/_coefficients.py``. Each fit is
the shortest Chebyshev interpolant whose error is within a fraction of the format's epsilon.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

TARGET = Path(__file__).parents[1] / "chainprob" / "kernels" / "_coefficients.py"
EPSILONS = (2.0**-23, 2.0**-52)
mp.mp.dps = 80


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    low: float
    high: float
    allowance: float  # absolute error, in epsilons


def scaled_erfcx(t: mp.mpf) -> mp.mpf:
    x = 3 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x)


FITS = [
    Fit(
        "EXP",
        "(exp(r) - 1 - r) / r^2 for |r| <= log(2) / 2",
        lambda r: mp.hyp1f1(1, 3, r) / 2,
        -0.3466,
        0.3466,
        0.7,
    ),
    Fit(
        "LOG",
        "(2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 3 - 2 sqrt(2)",
        lambda w: 2 * mp.hyp2f1(1, 1.5, 2.5, w) / 3,
        0,
        0.02944,
        8,
    ),
    Fit(
        "LOG_WIDE",
        "the same, for |s| <= 1/3",
        lambda w: 2 * mp.hyp2f1(1, 1.5, 2.5, w) / 3,
        0,
        0.11112,
        4,
    ),
    Fit(
        "ERFCX",
        "(1 + 2 x) erfcx(x) in (x - 3) / (x + 3), for x >= 0",
        scaled_erfcx,
        -1,
        1 - 2.0**-40,
        0.25,
    ),
    Fit(
        "NDTRI",
        "ndtri(1/2 + u) / u in u^2, for |u| <= 1/4",
        lambda w: mp.sqrt(2 / w) * mp.erfinv(2 * mp.sqrt(w)),
        2.0**-100,
        0.0625,
        0.5,
    ),
]


def shortest(fit: Fit, epsilon: float) -> list[float]:
    """Return the coefficients, highest power first."""
    for terms in range(2, 40):
        coefficients, error = mp.chebyfit(fit.function, [fit.low, fit.high], terms, error=True)
        if error <= fit.allowance * epsilon:
            return [float(c) for c in coefficients]
    raise RuntimeError(f"no polynomial reaches {epsilon} for {fit.name}")


def render() -> str:
    lines = [
        '"""Written by tools/fit_polynomials.py: (float32, float64) pairs, highest power first."""',
    ]
    for fit in FITS:
        lines += ["", f"# {fit.meaning}", f"{fit.name} = ("]
        for epsilon in EPSILONS:
            lines += ["    (", *(f"        {c!r}," for c in shortest(fit, epsilon)), "    ),"]
        lines.append(")")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render())
