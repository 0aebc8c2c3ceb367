"""The matrices of each kind of component."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from chainer import Variable

from chainprob.functions import kalman, times

Constant: TypeAlias = Callable[[Any], Variable]
"""Puts host numbers in the model's dtype, on its device."""
Pieces: TypeAlias = list[tuple[tuple[int, int], Variable]]
"""Blocks of a matrix, each with its corner. Those with a batch have a time axis."""


@dataclasses.dataclass
class Matrices:
    transition: Pieces
    noise: Pieces
    observation: Pieces
    diffuse: int
    """The number of states that start diffuse. They come first."""
    stationary: int = 0


def entry(scale: Variable) -> Variable:
    return scale[..., None, None, None] if scale.ndim else scale


def _row(vector: Variable) -> Variable:
    return vector[..., None, None, :]


def _column(vector: Variable) -> Variable:
    return vector[..., None, :, None]


def trend(constant: Constant, **scales: Variable) -> Matrices:
    """Each state is a random walk, pushed by the next."""
    n, one = len(scales), constant([[1]])
    noise = [((i, i), entry(scale)) for i, scale in enumerate(scales.values())]
    return Matrices([((0, 0), constant(np.eye(n) + np.eye(n, k=1)))], noise, [((0, 0), one)], n)


def dummy_seasonal(constant: Constant, period: int, scale: Variable) -> Matrices:
    """The effects of the last ``period - 1`` steps. The next completes a sum of about 0."""
    transition, one = np.eye(period - 1, k=-1), constant([[1]])
    transition[0] = -1
    noise = [((0, 0), entry(scale))]
    return Matrices([((0, 0), constant(transition))], noise, [((0, 0), one)], period - 1)


def waves(constant: Constant, period: float, harmonics: int, scale: Variable) -> Matrices:
    """A rotating pair for each harmonic. One that only alternates in sign needs no partner."""
    n = 2 * harmonics - (2 * harmonics == period)
    transition = np.zeros((2 * harmonics, 2 * harmonics))
    for k in range(harmonics):
        angle = 2 * math.pi * (k + 1) / period
        cos, sin = math.cos(angle), math.sin(angle)
        transition[2 * k : 2 * k + 2, 2 * k : 2 * k + 2] = [[cos, sin], [-sin, cos]]
    noise, reading = times(entry(scale), constant(np.eye(n))), constant([np.arange(n) % 2 == 0])
    pieces = [[((0, 0), x)] for x in (constant(transition[:n, :n]), noise, reading)]
    return Matrices(pieces[0], pieces[1], pieces[2], n)


def regression(constant: Constant, regressors: Variable, scale: Variable) -> Matrices:
    regressors = regressors[:, None] if regressors.ndim == 1 else regressors
    identity = constant(np.eye(regressors.shape[-1]))
    noise = times(_row(scale) if scale.ndim else scale, identity)
    reading = regressors[..., None, :]
    return Matrices([((0, 0), identity)], [((0, 0), noise)], [((0, 0), reading)], len(identity))


def _lags(short: Variable, seasonal: Variable, period: int, sign: int) -> Variable:
    """The c for which ``1 + sign * c(L)`` is the product of the two such polynomials."""
    short, seasonal = (x if x.ndim else x[None] for x in (short, seasonal))
    terms = [((0,), short)]
    for k in range(seasonal.shape[-1]):
        at, weight = (k + 1) * period, seasonal[..., k : k + 1]
        terms += [((at - 1,), weight), ((at,), times(weight * sign, short))]
    size = short.shape[-1] + period * seasonal.shape[-1]
    return kalman.placed((size,), terms) if len(terms) > 1 else short


def arma(
    constant: Constant,
    period: int,
    differences: int,
    seasonal_differences: int,
    ar: Variable,
    ma: Variable,
    seasonal_ar: Variable,
    seasonal_ma: Variable,
    scale: Variable,
) -> Matrices:
    """The values that differencing looks back on, and then the ARMA in Harvey's form."""
    polynomial = np.ones(1)
    for lag in [1] * differences + [period] * seasonal_differences:
        polynomial = np.convolve(polynomial, [1, *[0] * (lag - 1), -1])
    ar, ma = _lags(ar, seasonal_ar, period, -1), _lags(ma, seasonal_ma, period, 1)
    d, r = len(polynomial) - 1, max(ar.shape[-1], ma.shape[-1] + 1)
    reading, shifts = np.append(-polynomial[1:], 1), np.zeros((d + r, d + r))
    shifts[:d, :d], shifts[d:, d:] = np.eye(d, k=-1), np.eye(r, k=1)
    shifts[: min(d, 1), : d + 1] = reading
    transition, noise = [((0, 0), constant(shifts))], [((d, 0), entry(scale))]
    transition += [((d, d), _column(ar))] if ar.shape[-1] else []
    noise += [((d + 1, 0), times(entry(scale), _column(ma)))] if ma.shape[-1] else []
    return Matrices(transition, noise, [((0, 0), constant([reading]))], d, r)
