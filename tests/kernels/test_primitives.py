"""Each primitive, on each backend, against mpmath."""

import mpmath as mp
import numpy as np
import pytest

from chainprob.functions import elementwise
from chainprob.kernels import ops
from chainprob.testing import check_equivalent, check_grads

from support import host

mp.mp.dps = 60
RNG = np.random.default_rng(0)


def spread(low, high, signs=(1,)):
    sizes = np.exp(RNG.uniform(np.log(low), np.log(high), 150))
    return sizes * RNG.choice(signs, 150)


def exact_ndtri(p):
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), -mp.sqrt(-2 * mp.log(p)) / 2)


BOTH = (-1, 1)
UNARY = {
    "exp": (mp.exp, spread(1e-6, 87, BOTH), 2),
    "expm1": (mp.expm1, spread(1e-20, 80, BOTH), 4),
    "log": (mp.log, np.append(spread(1e-37, 1e38), 1 + spread(1e-6, 0.4, BOTH)), 2),
    "log1p": (mp.log1p, np.append(spread(1e-20, 1e20), -spread(1e-20, 0.999)), 3),
    "sigmoid": (lambda x: 1 / (1 + mp.exp(-x)), spread(1e-6, 80, BOTH), 4),
    "softplus": (lambda x: mp.log1p(mp.exp(x)), spread(1e-6, 80, BOTH), 4),
    "logit": (lambda p: mp.log(p / (1 - p)), np.append(spread(1e-30, 0.99), 0.5001), 4),
    "log1mexp": (lambda x: mp.log1p(-mp.exp(x)), -spread(1e-20, 80), 4),
    "ndtr": (mp.ncdf, spread(1e-6, 2, BOTH), 8),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)), -spread(1e-6, 1e6), 6),
    "ndtri": (exact_ndtri, np.append(spread(1e-36, 0.49), RNG.uniform(0.01, 0.99, 50)), 8),
}


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_within_a_few_epsilons(name, dtype, device):
    exact, points, epsilons = UNARY[name]
    x = points.astype(dtype)
    expected = np.array([float(exact(mp.mpf(float(point)))) for point in x])
    found = elementwise(getattr(ops, name))(device.send(x))
    check_equivalent(found, expected, rtol=epsilons * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_values_match_the_c_library(name, dtype, cpu):
    info = np.finfo(dtype)
    edges = [0, 1, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, info.tiny / 9]
    edges += [88.7, 88.8, 95, 104, 709.7, 709.8, 730, 746]
    x = np.array(edges + [-edge for edge in edges], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(dtype)
    found = elementwise(getattr(ops, name))(x)
    check_equivalent(found, expected, 3 * float(info.eps), 2 * float(info.smallest_subnormal))


@pytest.mark.parametrize(
    ("name", "points"),
    [
        *[(name, [-3, -0.5, 0, 2]) for name in ("exp", "expm1", "sigmoid", "softplus", "ndtr")],
        *[(name, [0.01, 0.25, 0.5, 0.9]) for name in ("log", "log1p", "logit", "ndtri")],
        ("log_ndtr", [-40, -8, -1, 0, 3]),
        ("log1mexp", [-5, -0.7, -0.01]),
    ],
)
def test_three_orders_of_derivatives(name, points):
    check_grads(elementwise(getattr(ops, name)), np.array(points, float), order=3)


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "quotient", "log_ratio", "times", "weighted"])
def test_derivatives_of_pairs(name):
    first = [0.5, 2] if name == "log_ratio" else [0, 2]
    check_grads(elementwise(getattr(ops, name)), np.array(first, float), 0.7, order=2)


def test_zero_wins_over_infinity(device):
    for name, other in [("xlogy", 0), ("xlog1py", -1), ("quotient", 0), ("weighted", np.nan)]:
        assert host(elementwise(getattr(ops, name))(device.send(np.zeros(1)), other)) == 0
