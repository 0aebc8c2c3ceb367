"""Every continuous family, pulled back to free numbers, against mpmath far past saturation."""

import chainer
import chainer.functions as F
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D
from chainprob.transforms import Cdf, Sigmoid, transform_to

from support import host, leaf, slopes
from support.pulled_back import REAL, ROWS, SCALARS, vector

REACH = {"float32": 80, "float64": 700}
TOLERANCE = {"float32": 3e-5, "float64": 1e-11}
GRID = [-1, -0.6, -0.25, -0.05, -0.004, 0, 0.001, 0.03, 0.11, 0.3, 0.7, 1]


WITH_ATOMS = """
    Bernoulli BetaBinomial Binomial Categorical Censored Delta DirichletMultinomial Discretized
    Geometric Hurdle Multinomial NegativeBinomial OneHotCategorical OneHotCategoricalStraightThrough
    OrderedLogistic Poisson ZeroInflated Empirical LinearChainCRF PlackettLuce
    DiscreteUniform Hypergeometric Skellam Tweedie
""".split()
WITH_NO_BIJECTION = ["VonMisesFisher"]


def test_no_continuous_family_is_left_out():
    classes = {name for name in D.__all__ if name[0].isupper()} - {"ElementwiseDistribution"}
    assert classes == {*WITH_ATOMS, *WITH_NO_BIJECTION, *(row.family.__name__ for row in ROWS)}


def rows(chosen):
    return pytest.mark.parametrize("row", chosen, ids=lambda row: row.name)


def pulled_back(row, dtype, device=None):
    leaves = [leaf(value, dtype, device) for value in row.parameters]
    d = (row.make or row.family)(*leaves)
    return D.TransformedDistribution(d, transform_to(d.domain).inv), leaves


def points(row, dtype, shares):
    """Each share of the reach in one entry, then in all of them with either sign."""
    middle, found = np.linspace(-0.75, 0.5, row.size), []
    for far in np.multiply(shares, REACH[dtype]):
        found += [np.where(np.arange(row.size) == i, far, middle) for i in range(row.size)]
        if row.size > 1:
            found += [np.full(row.size, far), far * (-1.0) ** np.arange(row.size)]
    return np.array(found, dtype)


def reference(row, u, second):
    """The value, its gradient by the point and the parameters, and that of the first slope."""
    sizes = [np.shape(value) for value in row.parameters]

    def log_prob(flat):
        rest = iter(flat[row.size :])
        parameters = [[next(rest) for _ in range(*size)] if size else next(rest) for size in sizes]
        x, log_det = row.onto(flat[: row.size])
        return row.log_prob(x, *parameters) + log_det

    # The digits that saturation takes. The maps of arrays are written so that they lose none.
    lost = int(np.abs(u).max() / np.log(10)) if row.saturates else 0
    step = mp.mpf(10) ** -(25 + lost * row.moves_bounds)

    def slope(function, index):
        def moved(flat, by):
            return function([x + by * (i == index) for i, x in enumerate(flat)])

        return lambda flat: (moved(flat, step) - moved(flat, -step)) / (2 * step)

    with mp.workdps(100 + lost * (1 + 2 * row.moves_bounds)):
        at = [mp.mpf(float(x)) for x in (*u, *np.hstack(row.parameters))]
        functions = [log_prob, *(slope(log_prob, i) for i in range(len(at)))]
        functions += [slope(f, 0) for f in functions[1:]] if second else []
        return np.array([float(f(at)) for f in functions])


def check_against_mpmath(row, dtype, shares, second, device=None):
    dist, leaves = pulled_back(row, dtype, device)
    largest = float(np.finfo(dtype).max)
    for u in points(row, dtype, shares):
        expected = reference(row, u, second)
        if row.family is D.InverseWishart and -largest < expected[0] < -(largest**0.75):
            assert dist.log_prob(u).item() == pytest.approx(expected[0], TOLERANCE[dtype])
            continue  # the gradient by a tiny diagonal entry overflows on its way to the point
        inputs = [leaf(u.reshape(dist.event_shape), dtype, device), *leaves]
        value = dist.log_prob(inputs[0])
        assert value.dtype == dtype
        first = chainer.grad([value], inputs, enable_double_backprop=second)
        found = [value, *first, *(slopes(F.flatten(first[0])[0], *inputs) if second else ())]
        shapes = [value, *inputs, *inputs]
        found = np.hstack(
            [
                np.zeros(x.size) if g is None else host(g).ravel()
                for g, x in zip(found, shapes, strict=False)
            ]
        )
        if expected[0] < -largest:
            assert found[0] == -np.inf, u
            assert not found[1 : 1 + sum(x.size for x in inputs)].any(), u
            continue
        held = np.abs(expected) < largest
        # The entries of one array's gradient are sums of terms as large as the value.
        floor = max(1, abs(expected[0])) if row.size > 1 else 1
        tolerance = TOLERANCE[dtype]
        np.testing.assert_allclose(
            found[held], expected[held], tolerance, tolerance * floor, err_msg=str(u)
        )


@rows(ROWS)
def test_the_ends_match_mpmath(row):
    check_against_mpmath(row, "float32", [-1, 1], second=False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", REACH)
@rows(ROWS)
def test_the_grid_matches_mpmath(row, dtype):
    check_against_mpmath(row, dtype, GRID if row.size == 1 else [-1, -0.2, 0, 0.03, 1], second=True)


BOUNDED = [row for row in SCALARS if row.onto is not REAL]


def log_tail_by_quadrature(row, u, side):
    """The mass beyond ``u``, from the density that the tests above have checked."""
    dist, _ = pulled_back(row, "float64")
    at = dist.log_prob(u).item()
    nodes = np.arange(-40, 16, 1 / 64)
    return at + np.log(
        np.exp(host(dist.log_prob(u + side * np.exp(nodes))) - at + nodes).sum() / 64
    )


def check_tails(row, dtype, shares):
    dist, _ = pulled_back(row, dtype)
    for u in np.multiply(shares, REACH[dtype]):
        near, far = ("survival_function", "cdf")[:: 1 if u < 0 else -1]
        if dist.log_prob(u).item() < -1e5:  # too steep for the quadrature
            assert getattr(dist, f"log_{far}")(u).item() < -1e4
            continue
        expected = log_tail_by_quadrature(row, float(np.asarray(u, dtype)), np.sign(u))
        tolerance, at = 10 * TOLERANCE[dtype], leaf(u, dtype)
        found = getattr(dist, f"log_{far}")(at)
        assert found.item() == pytest.approx(expected, tolerance, tolerance)
        assert getattr(dist, near)(u).item() == pytest.approx(-np.expm1(expected), abs=tolerance)
        hazard = np.exp(pulled_back(row, "float64")[0].log_prob(at.item()).item() - expected)
        assert slopes(found, at)[0] == pytest.approx(-np.sign(u) * hazard, 100 * tolerance)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", REACH)
@rows(BOUNDED)
def test_tails_match_the_integrated_density(row, dtype):
    check_tails(row, dtype, [-1, -0.3, -0.02, -0.002, 0.002, 0.02, 0.3, 1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", REACH)
@rows([row for row in SCALARS if row.family is not D.VonMises])
def test_quantiles_invert_both_tails(row, dtype):
    dist, leaves = pulled_back(row, dtype)
    logit = D.TransformedDistribution(dist.base, [Cdf(dist.base), Sigmoid().inv])
    at = leaf(np.multiply([-1, -0.3, -0.02, 0, 0.002, 0.05, 0.3, 1], REACH[dtype] * 0.9), dtype)
    value = logit.log_prob(at)
    tolerance = 10 * TOLERANCE[dtype]
    np.testing.assert_allclose(host(value), stats.logistic.logpdf(host(at)), tolerance, tolerance)
    by_point, *by_parameter = slopes(value, at, *leaves)
    np.testing.assert_allclose(by_point, -np.tanh(host(at) / 2), atol=30 * tolerance)
    np.testing.assert_allclose(np.hstack(by_parameter), 0, atol=tolerance * REACH[dtype] ** 2)
    q = np.array([1e-30, 1e-6, 0.3, 0.5, 0.9, 1 - 2**-20], dtype)
    np.testing.assert_allclose(host(dist.cdf(dist.icdf(q))), q, 10 * tolerance)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.quick(when=lambda row, dtype: dtype == "float32" and row in ROWS[::3])
@rows([row for row in ROWS if row.onto not in (REAL, vector)])
def test_draws_follow_the_density_and_score_finite(row, dtype):
    dist, _ = pulled_back(row, dtype)
    draws = 30000  # at a shape of 1e-3, one draw in a thousand makes the slope's variance
    u, log_prob = dist.sample_and_log_prob(draws, np.random.default_rng(0))
    assert u.dtype == log_prob.dtype == dtype
    assert np.isfinite(host(log_prob)).all()
    np.testing.assert_array_equal(host(dist.sample(draws, np.random.default_rng(0))), host(u))
    at = leaf(host(u), dtype)
    score = dist.log_prob(at)
    np.testing.assert_allclose(host(score), host(log_prob), 0.01, 0.01)
    # Stein's identities: under the density, its slope has mean 0 and the slope times u mean -1.
    slope, centred = slopes(score, at)[0].astype(float), host(u) - np.median(host(u), axis=0)
    for terms in (slope, slope * centred + 1):
        assert (abs(terms.mean(axis=0)) < 4.5 * terms.std(axis=0) / np.sqrt(draws)).all()
    if row.size == 1:
        assert stats.kstest(host(dist.cdf(u)), "uniform").pvalue > 1e-3
