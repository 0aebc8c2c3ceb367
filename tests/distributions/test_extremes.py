"""Extreme parameters against mpmath.

An answer is right within 1e-5 (float32) or 1e-12 (float64) of its scale: its size, plus how far it
moves when each real input moves by its own size, with a floor of 1, or 1 / |parameter| for the
gradient by a large parameter. That forgives rounding which the inputs force, but no cancellation.
Set CHAINPROB_TEST_DRAWS for a longer search.
"""

import os

import chainer
import mpmath as mp
import numpy as np
import pytest

import chainprob

from support import host, leaf, slopes
from support.exact import EXACT, typical

DRAWS = int(os.environ.get("CHAINPROB_TEST_DRAWS", "12"))
TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
STEP = mp.mpf(10) ** -20


def stretch(function, index):
    """The derivative by the logarithm of one argument."""

    def derivative(*args):
        up, down = (
            [*args[:index], args[index] * (1 + h), *args[index + 1 :]] for h in (STEP, -STEP)
        )
        return (function(*up) - function(*down)) / (2 * STEP)

    return derivative


def with_scale(function, args, real, floor):
    value = function(*args)
    moved = sum(abs(stretch(function, index)(*args)) for index in real)
    return float(value), float(max(abs(value) + moved, floor))


def draw(row, method, rng):
    def parameters():
        return {name: float(np.float32(source(rng))) for name, source in row.parameters.items()}

    first = parameters()
    if method in ("entropy", "kl"):
        return [*first.values(), *(parameters().values() if method == "kl" else ())]
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        x = float(np.float32((row.data or typical(row.make))(rng, **first)))
    return [max(x, 1e-35) if 0 <= x < 1e-35 and row.make.has_rsample else x, *first.values()]


def references(row, method, points):
    """For each point, the value and any gradients, each with its scale."""
    names = list(row.parameters) * (2 if method == "kl" else 1)
    names = names if method in ("entropy", "kl") else ["x", *names]
    allowed = row.make.arg_constraints
    counts = {name for name in allowed if allowed[name].discrete}
    real = [
        i for i, n in enumerate(names) if n not in counts and (n != "x" or row.make.has_rsample)
    ]
    wrt = [i for i in real if names[i] != "x"] if method == "log_prob" else []
    function, table = row.methods[method], []
    with mp.workdps(110):
        for point in points:
            args = list(map(mp.mpf, point))
            table.append([with_scale(function, args, real, 1)])
            for i in wrt:

                def slope(*args, i=i):
                    return stretch(function, i)(*args) / args[i]

                table[-1].append(with_scale(slope, args, real, 1 / max(1, abs(args[i]))))
    return wrt, np.array(table)


def evaluate(row, method, columns):
    def build(values):
        return row.make(**dict(zip(row.parameters, values, strict=True)))

    if method == "kl":
        half = len(columns) // 2
        return chainprob.kl_divergence(build(columns[:half]), build(columns[half:]))
    if method == "entropy":
        return build(columns).entropy
    return getattr(build(columns[1:]), method)(columns[0])


CASES = [pytest.param(r, m, id=f"{r.make.__name__}.{m}") for r in EXACT for m in r.methods]


@pytest.mark.parametrize(("row", "method"), CASES)
@pytest.mark.quick(
    when=lambda row: row.make.__name__ in ("Bernoulli", "Poisson", "Normal", "Gamma")
)
def test_against_mpmath(row, method):
    rng = np.random.default_rng(DRAWS)
    points = np.array([draw(row, method, rng) for _ in range(DRAWS)])
    wrt, table = references(row, method, points)
    # Leave out answers that float32 cannot hold.
    kept = (np.abs(table) < 1e37).all(axis=(1, 2))
    assert kept.sum() >= DRAWS / 3
    points, table = points[kept], table[kept]
    for backend in ("numpy", "compiled"):
        for dtype, tolerance in TOLERANCE.items():
            columns = [leaf(column, dtype) for column in points.T]
            with chainer.using_config("chainprob_cpu_backend", backend):
                value = evaluate(row, method, columns)
                found = [host(value), *(slopes(value, *(columns[i] for i in wrt)) if wrt else ())]
            error = np.abs(np.transpose(found) - table[..., 0]) / table[..., 1] / tolerance
            at = np.unravel_index(np.argmax(np.nan_to_num(error, nan=np.inf)), error.shape)
            assert error[at] <= 1, (
                f"{backend} {dtype}, output {at[1]} at {points[at[0]].tolist()}: "
                f"{found[at[1]][at[0]]} is not {table[at][0]}"
            )
