"""Random variates as formulas, from the counter-based generator Philox4x32-10.

A draw is a pure function of a key and of the element's index. So it is the same on any number of
threads and on any backend, and a gradient's kernel can make it again. No draw has a derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chainprob.kernels._math.elementary import INF, clip, exp, floor, log, log1p, sqrt
from chainprob.kernels._math.gamma import log_binomial_kernel, log_poisson_mass
from chainprob.kernels._math.iteration import iterate
from chainprob.kernels._math.trigonometric import atan, cos, sin
from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Operand, node, number
from chainprob.kernels._trace.formula import frozen, rarely, where

_WORD = 2.0**32
_ATTEMPTS = 100  # each succeeds 3 times in 5, or nearly 1 in 4 for a count that is all but certain
_SEARCHED_MEAN = 10  # below this the hats of the counts do not hold, and a search is as quick


def philox(key: Sequence[Operand], counter: Sequence[Operand]) -> list[Expr]:
    """Four 32-bit words, from the two of a key and the four of a counter."""
    block = node(e.PHILOX, *map(number, (*key, *counter)))
    return [node(e.ITEM, block, payload=index) for index in range(4)]


def _two_words(x: Expr) -> tuple[Expr, Expr]:
    high = floor(x * (1 / _WORD))
    return x - high * _WORD, high


class Stream(NamedTuple):
    """One element's random numbers. Draws that share a formula need a ``branch`` each."""

    key: Expr
    """In [0, 1)."""
    element: Expr
    branch: int = 0

    def words(self, attempt: Operand = 0) -> list[Expr]:
        key = _two_words(frozen(self.key) * _WORD**2)
        return philox(key, (*_two_words(frozen(self.element)), attempt, self.branch))


def _fine(high: Expr, low: Expr) -> Expr:
    """A uniform draw of 52 bits, which is never 0 or 1."""
    return (high * 2.0**20 + floor(low * 2.0**-12) + 0.5) * 2.0**-52


def _coarse(word: Expr) -> Expr:
    return (word + 0.5) * (1 / _WORD)


def uniforms(stream: Stream) -> list[Expr]:
    words = stream.words()
    return [_fine(*words[:2]), _fine(*words[2:])]


def _box_muller(uniform: Expr, turns: Expr) -> list[Expr]:
    radius, angle = sqrt(-2 * log(uniform)), 2 * math.pi * turns
    return [radius * cos(angle), radius * sin(angle)]


def normals(stream: Stream) -> list[Expr]:
    return _box_muller(*uniforms(stream))


def single_normals(stream: Stream) -> list[Expr]:
    """Four for float32, from 24 bits for each angle and 40 for each radius, which reach 7.5."""
    words, draws = stream.words(), []
    for first, second in words[:2], words[2:]:
        angle = floor(second * 2.0**-8)
        uniform = (first * 2.0**8 + (second - angle * 2.0**8) + 0.5) * 2.0**-40
        draws += _box_muller(uniform, (angle + 0.5) * 2.0**-24)
    return draws


def _by_rejection(
    propose: Callable[..., tuple[Expr, Expr]],
    stream: Stream,
    constants: Sequence[Operand],
    wanted: Operand = 1,
) -> Expr:
    """``propose(words, *constants)`` gives a value and whether to reject it, as NaN must not."""

    def step(_: Expr, __: Expr, attempt: Expr, key: Expr, element: Expr, *rest: Expr) -> list[Expr]:
        words = Stream(key, element, stream.branch).words(attempt)
        return [*propose(words, *rest), attempt + 1]

    fixed = stream.key, stream.element, *constants
    return iterate(step, [0, wanted, 1], fixed, lambda _, again, *__: again > 0, _ATTEMPTS)[0]


def log_gamma_variate(k: Expr, stream: Stream) -> Expr:
    """The logarithm of a Gamma(k, 1) draw, by Marsaglia and Tsang's method."""

    def propose(words: list[Expr], d: Expr, spread: Expr) -> tuple[Expr, Expr]:
        w = spread * _box_muller(_fine(*words[:2]), _coarse(words[2]))[0]
        # Their bound, less the terms that cancel. At a large shape even these do.
        bound = 3 * d * where(d < 1e10, log1p(w) - w * (1 - w * (0.5 - w / 3)), -0.25 * w**4)
        return 3 * log1p(w), (w <= -1) | (log(_coarse(words[3])) > bound)

    d = where(k < 1, k + 1, k) - 1 / 3
    t = log(d) + _by_rejection(propose, stream, [d, 1 / (3 * sqrt(d))])
    return frozen(rarely(k < 1, t + log(uniforms(stream)[0]) / k, t))


def _by_search(
    ratio: Callable[..., Expr], log_first: Expr, wanted: Expr, stream: Stream, *constants: Expr
) -> Expr:
    """Invert the cdf from 0 up. ``ratio(x, *constants)`` is the mass at x + 1 over that at x."""

    def step(x: Expr, left: Expr, mass: Expr, *rest: Expr) -> list[Expr]:
        return [x + 1, left - mass, mass * ratio(x, *rest)]

    def running(x: Expr, left: Expr, mass: Expr, *_: Expr) -> Expr:
        return (left > mass) & (mass > 1e-18)  # rounding may leave a little that no mass covers

    start: list[Operand] = [0, where(wanted, uniforms(stream)[0], 0), exp(log_first)]
    return iterate(step, start, constants, running, 100)[0]


def _under_hat(words: list[Expr], a: Expr, b: Expr, centre: Expr) -> tuple[Expr, Expr]:
    """A count, and a height under Hörmann's hat there, as a multiple of the hat's area."""
    u = _fine(*words[:2]) - 0.5
    margin = 0.5 - abs(u)
    return floor((2 * a / margin + b) * u + centre), _fine(*words[2:]) / (a / margin**2 + b)


def poisson_variate(rate: Expr, stream: Stream) -> Expr:
    """By Hörmann's transformed rejection, with a log-mass that keeps its digits at any rate."""

    def propose(words: list[Expr], rate: Expr, log_rate: Expr, b: Expr) -> tuple[Expr, Expr]:
        x, height = _under_hat(words, 0.02483 * b - 0.059, b, rate + 0.43)
        log_mass = log_poisson_mass(abs(x), rate, log_rate)
        return x, (x < 0) | (log(height * (1.1239 + 1.1328 / (b - 3.4))) > log_mass)

    is_small = rate < _SEARCHED_MEAN
    small = _by_search(lambda x, rate: rate / (x + 1), -rate, is_small, stream, rate)
    large = _by_rejection(propose, stream, [rate, log(rate), 0.931 + 2.53 * sqrt(rate)], ~is_small)
    return frozen(rarely(~is_small, where(rate == INF, INF, large), small))


def binomial_variate(n: Expr, p: Expr, stream: Stream) -> Expr:
    """Likewise. ``p`` is at most 1/2, because a probability near 1 has lost its digits."""

    def log_mass(x: Expr, n: Expr, p: Expr) -> Expr:
        return log_binomial_kernel(x, n - x, p, 1 - p, log(p), log1p(-p))

    def propose(words: list[Expr], n: Expr, p: Expr, b: Expr, log_area: Expr) -> tuple[Expr, Expr]:
        x, height = _under_hat(words, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
        inside = clip(x, 0, n)
        return inside, (x < 0) | (x > n) | (log(height) + log_area > log_mass(inside, n, p))

    def ratio(x: Expr, n: Expr, odds: Expr) -> Expr:
        return (n - x) * odds / (x + 1)

    is_small, spread = n * p < _SEARCHED_MEAN, sqrt(n * p * (1 - p))
    small = _by_search(ratio, n * log1p(-p), is_small, stream, n, p / (1 - p))
    b = 1.15 + 2.53 * spread
    log_area = log((2.83 + 5.1 / b) * spread) + log_mass(floor((n + 1) * p), n, p)
    large = _by_rejection(propose, stream, [n, p, b, log_area], ~is_small)
    return frozen(rarely(~is_small, large, small))


def log_concave_variate(
    log_mass: Callable[..., Expr],
    moments: tuple[Expr, Expr, Expr],
    stream: Stream,
    constants: Sequence[Operand],
) -> Expr:
    """A hypergeometric count or its like, by Stadlober's ratio of uniforms.

    ``moments`` are the mean, the variance and the mode. ``log_mass(x, *constants)`` is ``-inf``
    outside the support.
    """

    def propose(
        words: list[Expr], centre: Expr, width: Expr, mode: Expr, top: Expr, *rest: Expr
    ) -> tuple[Expr, Expr]:
        u = _fine(*words[:2])
        x = floor(centre + width * (_fine(*words[2:]) - 0.5) / u)
        rejected = 2 * log(u) > log_mass(x, *rest) - top
        return where(rejected, mode, x), rejected

    mean, variance, mode = moments
    width = sqrt(8 / math.e * (variance + 0.5)) + (3 - 2 * math.sqrt(3 / math.e))
    fixed = [mean + 0.5, width, mode, log_mass(mode, *constants), *constants]
    return frozen(_by_rejection(propose, stream, fixed))


def von_mises_variate(concentration: Expr, stream: Stream) -> Expr:
    """An angle about 0, by Best and Fisher's method in half angles, where nothing cancels."""

    def propose(words: list[Expr], gap: Expr) -> tuple[Expr, Expr]:
        half = math.pi * (_fine(*words[:2]) - 0.5)
        c = 1 / (gap + 2 * (1 - gap) * cos(half) ** 2)
        return sin(half) / cos(half), log(_fine(*words[2:]) / c) > 1 - c

    k = clip(concentration, 0, 1e300)
    root = where(k < 1e100, sqrt(1 + 4 * k * k), 2 * k)
    gap = (1 + 1 / (root + 2 * k)) / (1 + root)
    return frozen(2 * atan(sqrt(gap / (2 - gap)) * _by_rejection(propose, stream, [gap])))
