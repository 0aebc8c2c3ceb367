"""The von Mises-Fisher distribution against mpmath, from the circle to 100,000 coordinates."""

import chainer
import chainer.functions as F
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.links import plain_numpy  # noqa: F401


def axis(size, index=0, dtype=float):
    return (np.arange(size) == index).astype(dtype)


def exact(size, kappa):
    """The log-density at the mode, the mean cosine and the cosine's variance."""
    half, kappa = mp.mpf(size) / 2, mp.mpf(float(kappa))
    log_area = mp.log(2) + half * mp.log(mp.pi) - mp.loggamma(half)
    if not kappa:
        return -log_area, kappa, 1 / (2 * half)
    own, above = (mp.hyp0f1(half + i, kappa**2 / 4, maxterms=10**6) for i in (0, 1))
    cosine = kappa / size * above / own
    return kappa - log_area - mp.log(own), cosine, 1 - cosine**2 - (size - 1) * cosine / kappa


def check_against_mpmath(size, kappas, dtype, rtol):
    kappa, loc = leaf(kappas, dtype), axis(size, 0, dtype)
    d = D.VonMisesFisher(loc, kappa)
    peak = d.log_prob(loc)
    found = peak, slopes(peak, kappa)[0], d.mean[:, 0], d.variance[:, :2], d.entropy
    rows = []
    with mp.workdps(130):
        for k in host(kappa).tolist():
            top, cosine, along = exact(size, k)
            across = cosine / k if k else along
            rows.append([top, 1 - cosine, cosine, along, across, k * (1 - cosine) - top])
    found, rows = np.column_stack(list(map(host, found))), np.array(rows, float)
    floor = [rtol, 0, 0, 0, 0, rtol] + np.finfo(dtype).tiny * np.ones(6)
    assert (abs(found - rows) <= rtol * abs(rows) + floor).all(), found / rows - 1


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 2e-7), ("float64", 2e-11)])
@pytest.mark.parametrize("size", [2, 3, 10, 101, 102, 1000])
def test_values_at_any_concentration(size, dtype, rtol):
    kappas = [0, 1e-30, 1e-8, 0.009, 0.011, 1, 14, 45, 49.9, 50.1, 300, 3e3, 1e8, 1e15, 1e30]
    check_against_mpmath(size, kappas, dtype, rtol)


def test_a_hundred_thousand_coordinates():
    check_against_mpmath(100_000, [0, 1e-3, 440, 450, 2e4, 1e20], "float64", 2e-11)


@settings(max_examples=15)
@given(st.integers(2, 200), st.floats(-3, 4))
def test_any_size_and_concentration(size, log_kappa):
    check_against_mpmath(size, [10**log_kappa], "float64", 2e-11)


def test_a_tight_density_keeps_its_digits_beside_the_mode():
    angle = np.float32(1e-5)
    x = np.float32([1, angle, 0])
    found = D.VonMisesFisher(axis(3, 0, "f"), 1e10).log_prob(x)
    check_equivalent(found, np.log(1e10 / (2 * np.pi)) - 0.5e10 * float(angle) ** 2, rtol=2e-7)


@pytest.mark.parametrize("size", [2, 3, 200])
def test_divergences(size):
    pairs = [(1e-6, 0), (0, 3), (2, 5), (60, 70), (1e9, 2e9), (1e9, 0), (0.5, 1e12)]
    other, expected = 0.6 * axis(size) + 0.8 * axis(size, 1), []
    with mp.workdps(100):
        for p, q in pairs:
            (mine, cosine, _), theirs = exact(size, p), exact(size, q)[0]
            aligned = mine - theirs + (q - mp.mpf(p)) * (1 - cosine)
            expected.append([aligned, aligned + q * cosine * mp.mpf("0.4")])
    p, q = np.array(pairs).T[..., None]
    found = chainprob.kl_divergence(
        D.VonMisesFisher(axis(size), p), D.VonMisesFisher(np.stack([axis(size), other]), q)
    )
    check_equivalent(found, np.array(expected, float), rtol=1e-11)


@pytest.mark.exhaustive
def test_the_divergence_and_the_covariance_have_two_orders_of_gradients():
    def both(a, b, p, q):
        p, q = (D.VonMisesFisher(F.normalize(v, 0), k) for v, k in ((a, p), (b, q)))
        return chainprob.kl_divergence(p, q), p.covariance

    a, b = np.random.default_rng(0).normal(size=(2, 2, 3))
    check_grads(both, a, b, np.array([0.7, 80]), np.array([60, 2.0]), order=2)


def test_the_covariance_is_that_of_scipys_draws():
    loc = np.array([0.6, 0, -0.8])
    theirs = stats.vonmises_fisher(loc, 3).rvs(100_000, random_state=0)
    check_equivalent(D.VonMisesFisher(loc, 3).covariance, np.cov(theirs.T), 0, 3e-3)


def angles(d, count, seed=0):
    x = host(d.sample(count, np.random.default_rng(seed))).astype(float)
    return np.arctan2(np.linalg.norm(x[:, 1:], axis=1), x[:, 0])


@pytest.mark.parametrize("kappa", [0, 0.5, 30, 1e12])
def test_angles_follow_their_cdf(kappa):
    circle = stats.vonmises(kappa) if kappa < 1e6 else stats.norm(0, kappa**-0.5)
    levels = 2 * circle.cdf(angles(D.VonMisesFisher(axis(2), kappa), 20000)) - 1
    assert stats.kstest(levels, "uniform").pvalue > 1e-3
    drop = np.sin(angles(D.VonMisesFisher(axis(3), kappa), 20000) / 2) ** 2
    levels = np.expm1(-2 * kappa * drop) / np.expm1(-2 * kappa) if kappa else drop
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("size", "kappa"), [(2, 0), (2, 18), (3, 1e-3), (3, 1e9), (5, 25), (400, 1), (400, 500)]
)
def test_a_draws_gradient_holds_its_cdf_fixed(size, kappa):
    kappas = leaf([kappa] * 4, float)
    x = D.VonMisesFisher(axis(size), kappas).sample(rng=np.random.default_rng(1))
    found, expected = slopes(x[:, 0], kappas)[0], []
    with mp.workdps(40):
        cosine, width = exact(size, kappa)[1], 1 / mp.sqrt(kappa + size)
        for point in host(x):
            at = mp.atan2(np.linalg.norm(point[1:]), point[0])

            def pull(t, at=at):
                ratio = mp.exp(kappa * (mp.cos(t) - mp.cos(at))) * (mp.sin(t) / mp.sin(at)) ** (
                    size - 2
                )
                return (mp.cos(t) - cosine) * ratio

            expected.append(mp.sin(at) * mp.quad(pull, mp.linspace(max(at - 20 * width, 0), at, 5)))
    check_equivalent(found, np.array(expected, float), rtol=1e-9)


@pytest.mark.parametrize("loc", [[1, 0], [-1, 0, 0], [0, 0, 1], [-0.8, 0.6, 0]], ids=str)
def test_pathwise_gradients_are_unbiased_at_every_pole(loc):
    count, rng = 20000, np.random.default_rng(0)
    free, kappa = leaf([loc] * count, float), leaf([2] * count, float)
    d, weights = D.VonMisesFisher(F.normalize(free, 0), kappa), rng.normal(size=len(loc))
    found, stated = (slopes(y, free, kappa, upstream=weights) for y in (d.rsample((), rng), d.mean))
    for each, whole in zip(found, stated, strict=True):
        assert (abs(each.mean(0) - whole[0]) <= 4.5 * each.std(0) / count**0.5 + 1e-12).all()
        assert abs(each).max() < 50


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [2, 700])
def test_draws_score_finite_with_finite_gradients(size, dtype):
    loc = leaf(stats.uniform_direction(size).rvs(random_state=0), dtype)
    kappa = leaf([0, 1, 1e4, min(float(np.finfo(dtype).max), 1e300)], dtype)
    x, log_prob = D.VonMisesFisher(loc, kappa).sample_and_log_prob(20, np.random.default_rng(0))
    assert np.isfinite(host(log_prob)).all()
    assert all(np.isfinite(g).all() for g in slopes(x[..., 0], loc, kappa))


@pytest.mark.exhaustive
def test_check_distribution_sees_a_wrong_normaliser_on_a_surface():
    for family, arguments in (D.VonMisesFisher, ([0, 1], 300)), (D.ZeroSumNormal, (2, 4)):

        class Inflated(family):
            def log_prob(self, x):
                return super().log_prob(x) + 0.3

        check_distribution(family(*arguments), samples=4000)
        with pytest.raises(AssertionError, match=r"not normalised|do not follow"):
            check_distribution(Inflated(*arguments), samples=4000)


def test_bad_input():
    with pytest.raises(ValueError, match="its length is 5"):
        D.VonMisesFisher([3, 4], 1)
    with pytest.raises(ValueError, match=r"at least 2 coordinates.*\(1,\)"):
        D.VonMisesFisher([1], 1)
    with pytest.raises(ValueError, match=r"event shape \(2,\)"):
        D.VonMisesFisher([1, 0], 1).log_prob(chainer.Variable(axis(3)))
