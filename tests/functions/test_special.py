import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import chainprob.distributions as D
from chainprob import functions
from chainprob.functions import elementwise
from chainprob.kernels import ops
from chainprob.testing import check_equivalent, check_grads

from support import leaf, slopes

SHAPES = np.array([0.03, 0.7, 1, 2.5, 40, 99.5, 120, 3e4])[:, None]
LEVELS = np.array([1e-8, 0.01, 0.4, 0.6, 0.999])


def test_incomplete_functions(device):
    x = special.gammaincinv(SHAPES, LEVELS)
    b = SHAPES[::-1] + 1
    y = special.betaincinv(SHAPES, b, LEVELS)
    a, b, x, y = arrays = [SHAPES, b, x, y]
    expected = special.gammainc(a, x), special.gammaincc(a, x), special.betainc(a, b, y)
    a, b, x, y = device.send(arrays)
    found = functions.gammainc(a, x), functions.gammaincc(a, x), functions.betainc(a, b, y)
    check_equivalent(found, expected, rtol=1e-11)


@pytest.mark.exhaustive
def test_incomplete_functions_are_differentiable_in_their_shapes():
    a = np.array([0.3, 2, 3, 150, 150])
    check_grads(functions.gammaincc, a, np.array([0.2, 5, 2, 140, 160]), order=2)
    check_grads(
        functions.betainc, a, a[::-1] + 120 * (a > 99), np.array([0.01, 0.03, 0.6, 0.5, 0.6])
    )


def test_limits_and_bad_arguments():
    x = [0, np.inf, -1, np.nan]
    check_equivalent(functions.gammainc(2, x), np.array([0, 1, np.nan, np.nan]))
    check_equivalent(functions.betainc([2, 2, 0], 3, [0, 1, 0.5]), np.array([0, 1, np.nan]))


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (functions.log_i0, lambda x: mp.log(mp.besseli(0, x))),
        (functions.log_i1, lambda x: mp.log(mp.besseli(1, x))),
        (lambda x: functions.lbeta(x, 0.3), lambda x: mp.log(mp.beta(x, 0.3))),
        (elementwise(ops.lgamma), mp.loggamma),
        (elementwise(ops.digamma), mp.digamma),
        (elementwise(ops.sin), mp.sin),
        (elementwise(ops.cos), mp.cos),
        (elementwise(ops.atan), mp.atan),
    ],
)
def test_against_mpmath_over_many_decades(function, exact, device):
    x = 10 ** np.random.default_rng(0).uniform(-9, 9, 200)
    with mp.workdps(60):
        expected = np.array([float(exact(mp.mpf(point))) for point in x])
    check_equivalent(function(device.send(x)), expected, rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [functions.log_i0, functions.log_i1, elementwise(ops.lgamma), elementwise(ops.atan)],
)
@pytest.mark.exhaustive
def test_third_derivatives(function):
    check_grads(function, np.array([0.05, 1, 2, 7, 300]), order=3)


@given(st.sampled_from([None, 0, -1, 1, (0, 2), (2, 1), ()]), st.booleans())
def test_logsumexp(axis, keepdims):
    x = np.random.default_rng(0).normal(size=(2, 3, 4)) * 300
    expected = np.logaddexp.reduce(x, axis=axis, keepdims=keepdims)
    check_equivalent(functions.logsumexp(x, axis, keepdims), expected, rtol=1e-14)


@pytest.mark.parametrize("axis", [2, (0, 0), (1, -1)])
def test_logsumexp_refuses_a_bad_axis(axis):
    with pytest.raises(ValueError, match=r"axis .* \(2, 3\)"):
        functions.logsumexp(np.zeros((2, 3)), axis)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-7), ("float64", 1e-13)])
def test_upper_tails_keep_their_digits_at_tiny_shapes(dtype, rtol, cpu):
    a, x = np.array([[1e-9], [1e-5], [0.009], [0.011]], dtype), np.array([1e-6, 0.02, 0.2], dtype)
    with mp.workdps(60):
        pairs = [[(mp.mpf(float(k)), mp.mpf(float(y))) for y in x] for k in a[:, 0]]
        gamma = [[float(mp.gammainc(k, y, regularized=True)) for k, y in row] for row in pairs]
        beta = [[float(mp.betainc(k, 3, y, 1, True)) for k, y in row] for row in pairs]
    check_equivalent(functions.gammaincc(a, x), np.array(gamma), rtol=rtol)
    check_equivalent(D.Beta(a, 3).survival_function(x), np.array(beta), rtol=10 * rtol)


@pytest.mark.parametrize(
    ("name", "shapes", "x", "slope"),
    [
        ("gammainc", {"a": 1}, 0, 1),
        ("gammaincc", {"a": 1}, 0, -1),
        ("betainc", {"a": 1, "b": 3}, 0, 3),
        ("betainc", {"a": 2, "b": 1}, 1, 2),
    ],
)
def test_slopes_at_the_end_of_the_range(name, shapes, x, slope):
    x = leaf(x)
    assert slopes(getattr(functions, name)(x=x, **shapes), x) == [slope]


def test_bessel_functions_at_infinity():
    for function in functions.log_i0, functions.log_i1:
        assert function(np.inf).item() == np.inf


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match=r"xlogy takes .* and z"):
        functions.xlogy(1, z=2)
