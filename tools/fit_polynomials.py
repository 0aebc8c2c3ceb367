"""Derive the polynomials behind the elementary and special functions.

``python tools/fit_polynomials.py`` rewrites ``chainprob/kernels/_math/coefficients.py``. Each fit
is the shortest Chebyshev interpolant whose error is within a fraction of the format's epsilon.
"""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

TARGET = Path(__file__).parents[1] / "chainprob" / "kernels" / "_math" / "coefficients.py"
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


def stirling_error(t: mp.mpf, order: int) -> mp.mpf:
    x = 8 / (1 - t) - 3
    if order == 0:
        return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)
    return x * x * (mp.digamma(x) - mp.log(x) + 1 / (2 * x))


def scaled_bessel(t: mp.mpf, *, gap: bool) -> mp.mpf:
    x = 6 * (1 + t) / (1 - t)
    value = (mp.besseli(0, x) - mp.besseli(1, x)) * (1 + x) if gap else mp.besseli(0, x)
    return value * mp.exp(-x) * mp.sqrt(1 + x)


def of_root(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    return lambda w: function(mp.sqrt(w))


NEAR_0, NEAR_1 = 2.0**-40, 1 - 2.0**-40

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
        NEAR_1,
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
    Fit(
        "SIN",
        "(sin(r) - r) / r^3 in r^2, for |r| <= pi / 4",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        NEAR_0,
        0.62,
        0.5,
    ),
    Fit(
        "COS",
        "(cos(r) - 1) / r^2 in r^2, for |r| <= pi / 4",
        of_root(lambda r: (mp.cos(r) - 1) / r**2),
        NEAR_0,
        0.62,
        0.5,
    ),
    Fit(
        "ATAN",
        "(atan(x) - x) / x^3 in x^2, for |x| <= 1",
        of_root(lambda x: (mp.atan(x) - x) / x**3),
        NEAR_0,
        1,
        0.5,
    ),
    Fit(
        "LOG_SINHC",
        "log(sinh(h) / h) / h^2 in h^2, for |h| <= 1",
        of_root(lambda h: mp.log(mp.sinh(h) / h) / h**2),
        NEAR_0,
        1,
        0.01,
    ),
    Fit(
        "LGAMMA",
        "lgamma(1 + x) / (x (x - 1)) in x - 1/2, for 0 <= x <= 1",
        lambda u: mp.loggamma(1.5 + u) / (u * u - 0.25),
        0.5 - NEAR_1,
        NEAR_1 - 0.5,
        0.3,
    ),
    Fit(
        "DIGAMMA",
        "digamma(1 + x) in x - 1/2, for 0 <= x <= 1",
        lambda u: mp.digamma(1.5 + u),
        -0.5,
        0.5,
        0.3,
    ),
    Fit(
        "STIRLING",
        "x times the error of Stirling's formula, in (x - 5) / (x + 3), for x >= 1",
        lambda t: stirling_error(t, 0),
        -1,
        NEAR_1,
        0.2,
    ),
    Fit(
        "STIRLING_SLOPE",
        "x^2 times that error's derivative",
        lambda t: stirling_error(t, 1),
        -1,
        NEAR_1,
        0.2,
    ),
    Fit(
        "BESSEL",
        "sqrt(1 + x) exp(-x) I0(x) in (x - 6) / (x + 6), for x >= 0",
        lambda t: scaled_bessel(t, gap=False),
        -1,
        NEAR_1,
        0.5,
    ),
    Fit(
        "BESSEL_GAP",
        "the same with (1 + x) (I0(x) - I1(x)) for I0(x)",
        lambda t: scaled_bessel(t, gap=True),
        -1,
        NEAR_1,
        0.5,
    ),
]


def shortest(fit: Fit, epsilon: float) -> list[float]:
    """Return the coefficients, highest power first."""
    for terms in range(2, 60):
        coefficients, error = mp.chebyfit(fit.function, [fit.low, fit.high], terms, error=True)
        if error <= fit.allowance * epsilon:
            return [float(c) for c in coefficients]
    raise RuntimeError(f"no polynomial reaches {epsilon} for {fit.name}")


def rows(coefficients: list[float]) -> list[str]:
    text = " ".join(f"{c!r}," for c in coefficients)
    return [
        "    (",
        *(f"        {line}" for line in textwrap.wrap(text, 92, break_on_hyphens=False)),
        "    ),",
    ]


def render() -> str:
    lines = [
        '"""Written by tools/fit_polynomials.py: (float32, float64) pairs, highest power first."""',
        "",
        "# fmt: off",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.meaning}", f"{fit.name} = ("]
        for epsilon in EPSILONS:
            lines += rows(shortest(fit, epsilon))
        lines.append(")")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TARGET.write_text(render())
