"""TanhNormal's quadratures, against mpmath and their limits."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes

numpy_only = pytest.mark.parametrize("cpu", ["numpy"], indirect=True)
POINTS = [(2**-30, 0.5), (-0.25, 2**-20), (-1.5, 1), (15, 1.5), (-30, 12), (3000, 2**20)]
NORMAL_ENTROPY = 0.5 * np.log(2 * np.pi * np.e)


@functools.cache
def exact(loc, scale):
    """The mean, variance and entropy, each with its derivatives by ``loc`` and ``log_scale``."""
    bends = [(u - loc) / mp.mpf(scale) for u in (-30, -10, -3, 0, 3, 10, 30)]
    edges = sorted({*range(-18, 19, 4), *(z for z in bends if abs(z) < 18)})
    unit = mp.calculus.quadrature.GaussLegendre(mp.mp).calc_nodes(4, 100)
    pairs = itertools.pairwise(edges)
    nodes = [(a + (b - a) * (1 + t) / 2, (b - a) * w / 2) for a, b in pairs for t, w in unit]
    nodes = [(z, w * mp.npdf(z), loc + scale * z) for z, w in nodes]

    def average(values):
        weighted = [(z, w * value) for (z, w, _), value in zip(nodes, values, strict=True)]
        scores = lambda z: 1, lambda z: z / scale, lambda z: z * z - 1
        return np.array([mp.fsum(score(z) * w for z, w in weighted) for score in scores])

    centre = mp.tanh(loc)
    gaps = [mp.tanh(u) - centre for *_, u in nodes]
    shift = average(gaps)
    entropy = average([-2 * mp.log(mp.cosh(u)) for *_, u in nodes])
    return {
        "mean": shift + np.array([centre, 0, 0]),
        "variance": average([(gap - shift[0]) ** 2 for gap in gaps]),
        "entropy": entropy + np.array([NORMAL_ENTROPY + mp.log(scale), 0, 1]),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("cpu", ["numpy", "compiled"], indirect=True)
@pytest.mark.quick(when=lambda cpu: cpu == "numpy")
def test_against_mpmath(cpu, dtype):
    loc, scale = (leaf(column, dtype) for column in zip(*POINTS, strict=True))
    for name in "mean", "variance", "entropy":
        value = getattr(D.TanhNormal(loc, scale), name)
        by_loc, by_scale = slopes(value, loc, scale)
        with mp.workdps(40):
            expected = np.array([exact(*point)[name] for point in POINTS], float).T
        tolerance = 1e-6 if dtype == "float32" else 1e-12
        np.testing.assert_allclose(host(value), expected[0], tolerance, err_msg=name)
        # A derivative may cancel by symmetry, but not against a saturated mean.
        size = np.minimum(abs(expected).max(axis=0), abs(expected[1:]).max(axis=0) * 1e4)
        error = abs(np.array([by_loc, by_scale * scale.array]) - expected[1:])
        assert (error <= tolerance * size).all(), name


@numpy_only
def test_a_narrow_one_is_its_tangent(cpu):
    loc, log_scale = np.array([0, -0.5, 100]), np.array([[-60.0], [-400]])
    dist, slope = D.TanhNormal(loc, log_scale=log_scale), np.cosh(loc) ** -2
    check_equivalent(dist.mean, np.tanh(loc) + 0 * log_scale, rtol=1e-14, atol=0)
    check_equivalent(dist.stddev, slope * np.exp(log_scale), rtol=1e-13, atol=0)
    check_equivalent(dist.entropy, NORMAL_ENTROPY + log_scale + np.log(slope), rtol=1e-14)


@numpy_only
def test_a_wide_one_is_a_coin(cpu):
    scale = leaf([1e15, 1e30, 1e300], "d")
    dist, mean = D.TanhNormal(-scale.array, scale), -float(mp.erf(0.5**0.5))
    folded = float(2 * mp.npdf(1)) - mean
    check_equivalent(dist.mean, np.full(3, mean), rtol=1e-12)
    check_equivalent(dist.variance, np.full(3, 1 - mean**2), rtol=1e-12)
    check_equivalent(dist.entropy, -2 * folded * scale.array, rtol=1e-12)
    check_equivalent(slopes(dist.entropy, scale), [np.full(3, float(-4 * mp.npdf(1)))], rtol=1e-12)


@numpy_only
def test_far_from_zero_the_gap_to_the_bound_is_log_normal(cpu):
    loc, scale = np.array([-60.0, -150, -1e300]), np.array([0.5, 4, 1])
    dist, gap = D.TanhNormal(loc, scale, 0, 3), 3 * np.exp(2 * loc + 2 * scale**2)
    check_equivalent(dist.mean, gap, rtol=1e-12, atol=0)
    check_equivalent(dist.variance, gap**2 * np.expm1(4 * scale**2), rtol=1e-12, atol=0)
    check_equivalent(dist.entropy, NORMAL_ENTROPY + np.log(6 * scale) + 2 * loc, rtol=1e-14)
