"""Truncated, Censored, Discretized, ZeroInflated, Hurdle and Masked, against outside values."""

import chainer
import chainer.functions as F
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.wrapped import Coin, Rayleigh, check_slopes

INF = np.inf
STANDARD = D.Normal(np.array(0.0), 1)


def log_normal_mass(a, b):
    a, b = (-b, -a) if a > 0 else (a, b)
    with mpmath.workdps(60):
        return float(mpmath.log(mpmath.ncdf(b) - mpmath.ncdf(a)))


def test_truncation_far_into_both_tails():
    check_equivalent(D.Truncated(STANDARD, -60, -50).log_prob(-51), -46.5875773938, 1e-11)
    check_equivalent(D.Truncated(D.Normal(0, 1), 16, INF).log_prob(17), -13.72354)
    check_equivalent(D.Truncated(D.Normal(0, 1), -60, -50).log_prob(-51), -46.5875773938, 1e-7)


@settings(max_examples=15)
@given(st.floats(-40, 40), st.floats(-12, 2), st.floats(0.1, 0.9))
def test_truncated_normals_of_any_width(low, digits, share):
    high = low + 10**digits
    dist, x = D.Truncated(STANDARD, low, high), low + share * (high - low)
    total = log_normal_mass(low, high)
    found = [dist.log_prob(x), dist.log_cdf(x), dist.log_survival_function(x)]
    expected = stats.norm.logpdf(x), log_normal_mass(low, x), log_normal_mass(x, high)
    check_equivalent(found, [value - total for value in expected], 1e-12, 1e-9)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-1, INF, np.float64),
        (40, INF, np.float32),
        (-INF, -40, np.float64),
        (2, 2 + 2**-16, np.float32),
    ],
)
def test_truncated_draws_and_their_gradients(low, high, dtype):
    """TruncatedNormal draws from the same uniform numbers, by formulas of its own."""
    leaves = loc, scale, *bounds = [leaf(value, dtype) for value in (0, 1, low, high)]
    found, expected = (
        dist.rsample(20, np.random.default_rng(0))
        for dist in (D.Truncated(D.Normal(loc, scale), *bounds), D.TruncatedNormal(*leaves))
    )
    assert ((low <= host(found)) & (host(found) <= high)).all()
    rtol = 1e-5 if dtype is np.float32 else 1e-10
    check_equivalent(found, expected, rtol)
    check_equivalent(slopes(found, *leaves), slopes(expected, *leaves), 1e3 * rtol, 1e3 * rtol)


def test_second_derivatives_of_draws_in_a_tail():
    def draws(loc, low):
        return D.Truncated(D.Normal(loc, 1), low).rsample(2, np.random.default_rng(0))

    check_slopes(draws, 0.3, 12.0)


def test_gradients_in_the_bounds():
    def score(low, width):
        return D.Truncated(STANDARD, low, low + width).log_prob(low + 0.25 * width)

    check_slopes(score, 1.0, np.array([2, 2e-4]))
    leaves = loc, low, high = leaf(1), leaf(-INF), leaf(INF)
    for wrap in D.Truncated, D.Censored:
        dist = wrap(D.Normal(loc, 1), low, high)
        check_equivalent(slopes(dist.log_prob(3), *leaves), [2, 0, 0])
        check_equivalent(slopes(dist.rsample(), *leaves), [1, 0, 0])


@pytest.mark.parametrize(
    ("base", "frozen", "low", "high"),
    [
        (D.Gamma(np.array(3.0), 2), stats.gamma(3, scale=2), 200, INF),
        (D.StudentT(np.array(3.0)), stats.t(3), -INF, -1e4),
        (D.Beta(np.array(0.5), 2), stats.beta(0.5, 2), -1, 1e-12),
        (D.VonMises(np.array(0.5), 2), stats.vonmises(2, 0.5), -1, 2),
        (chainer.distributions.Normal(np.array(0.0), np.array(1.0)), stats.norm(), 9, INF),
    ],
    ids=lambda value: type(value).__name__,
)
def test_truncated_quantiles(base, frozen, low, high):
    q = np.array([0.01, 0.5, 0.99])
    dist = D.Truncated(base, low, high)
    if low > 0:
        mass, x = frozen.sf(low), frozen.isf((1 - q) * frozen.sf(low))
    else:
        mass = frozen.cdf(high) - frozen.cdf(low)
        x = frozen.ppf(frozen.cdf(low) + q * mass)
    check_equivalent([dist.icdf(q), dist.cdf(x), dist.prob(x)], [x, q, frozen.pdf(x) / mass], 1e-7)


def test_truncated_counts():
    x = np.arange(200, 260)
    log_mass = special.log_softmax(stats.geom.logpmf(x, 0.985))
    dist = D.Truncated(D.Geometric(np.array(0.985)), 199.5)
    check_equivalent([dist.log_prob(x), dist.mean], [log_mass, np.exp(log_mass) @ x], 1e-10)
    assert host(dist.icdf([0, 0.5, 0.99, 1])).tolist() == [200, 200, 201, INF]
    assert set(host(dist.sample(300, np.random.default_rng(0)))) <= {200, 201, 202}
    check_equivalent(D.Truncated(D.Poisson(3), 2, 2).prob([1, 2, 3]), np.array([0, 1, 0]))
    odd = D.Truncated(D.Geometric(np.float16(0.5)), 2049)  # float16 cannot hold the bound
    check_equivalent(odd.prob([2048, 2049]), np.array([0, 0.5]), 1e-3)
    labels = D.Truncated(D.Categorical([0.1, 0.3, 0.6]), 0.5)
    check_equivalent(labels.prob([0, 1, 2]), np.array([0, 1 / 3, 2 / 3]))
    check_equivalent(D.Truncated(D.Bernoulli(0.3), 0.5, 2).prob(1), 1)


def test_truncation_between_the_modes_of_a_mixture():
    modes = D.MixtureSameFamily(D.Categorical([0.3, 0.7]), D.Normal([-20, 20], 1))
    expected = stats.norm.logpdf(20) - log_normal_mass(19, 21)
    check_equivalent(D.Truncated(modes, -1, 1).log_prob(0), expected)


def test_truncated_moments():
    low, high = np.array([30, -INF, -1]), np.array([INF, 0, 2])
    ours, exact = D.Truncated(STANDARD, low, high), D.TruncatedNormal(0, 1, low, high)
    check_equivalent(*([d.mean, d.variance, d.entropy] for d in (ours, exact)), rtol=1e-9)
    heavy = D.Truncated(D.Cauchy(0, 1), [0, -INF, -INF, 0], [INF, 0, INF, 1])
    check_equivalent(heavy.mean, np.array([INF, -INF, np.nan, 2 * np.log(2) / np.pi]))
    check_equivalent(heavy.variance[:3], np.full(3, INF))
    check_equivalent(D.Truncated(D.Pareto(1, 1.25), 2).mean, 10)
    with pytest.raises(NotImplementedError, match="too many"):
        _ = D.Discretized(D.Cauchy(0, 1)).mean


def test_draws_stay_off_the_edge_of_the_bases_support():
    for dist in D.Truncated(D.Gamma(0.01, 1), high=1), D.Truncated(D.Beta(1, 0.01), 0.5):
        assert np.isfinite(host(dist.sample_and_log_prob(50, np.random.default_rng(0))[1])).all()


@pytest.mark.parametrize(
    ("base", "low", "high"),
    [
        (D.Exponential(1), -2, -1),
        (D.Normal(0, 1), 1, 1),
        (D.Poisson(1), 0.25, 0.75),
        (D.Poisson(1), 2, 1),
        (Rayleigh(np.array(1.0)), -2, -1),
    ],
)
def test_an_interval_with_no_mass(base, low, high):
    bounds = [0, low], [3, high]
    with pytest.raises(ValueError, match=rf"no mass in \[{low}, {high}\] at index \(1,\).*\(2,\)"):
        D.Truncated(base, *bounds)
    dist = D.Truncated(base, *bounds, validate_args=False)
    for value in dist.log_prob(1), dist.cdf(9), dist.sample(), dist.icdf(0.5):
        assert np.isnan(host(value)).tolist() == [False, True]


def test_other_bad_bounds():
    with pytest.raises(ValueError, match=r"Truncated: low must hold .* but is nan"):
        D.Truncated(STANDARD, np.nan)
    with pytest.raises(ValueError, match=r"Censored: low must be below high.* index \(1,\)"):
        D.Censored(STANDARD, [0, 2], 2)
    assert np.isnan(host(D.Censored(STANDARD, 3, 2, validate_args=False).log_prob(2)))
    with pytest.raises(ValueError, match="VonMises must be within pi of its mean"):
        D.Truncated(D.VonMises(3, 1), -1, 1)
    with pytest.raises(NotImplementedError, match="Coin does not define cdf"):
        D.Truncated(Coin(np.array(0.5)), 0, 0)


def test_censoring():
    dist = D.Censored(D.Normal(0, 1), -40, 0.1)
    expected = [-INF, stats.norm.logcdf(-40), stats.norm.logpdf(0), stats.norm.logsf(0.1), -INF]
    check_equivalent(dist.log_prob([-41, -40, 0, 0.1, 0.2]), np.array(expected))
    counts = D.Censored(D.Poisson(np.array(2.0)), high=40)
    check_equivalent(counts.log_prob(40), stats.poisson.logsf(39, 2), 1e-12)
    rectified = D.Censored(STANDARD, 0)
    check_equivalent([rectified.mean, rectified.variance], [(2 * np.pi) ** -0.5, 0.5 - 0.5 / np.pi])
    hidden = D.Censored(D.Exponential(1), high=-1)
    check_equivalent([hidden.mean, hidden.variance, hidden.prob(-1)], [-1, 0, 1])


def test_censored_draws_are_pathwise():
    loc, high = leaf(0), leaf(0.5)
    x = D.Censored(D.Normal(loc, 1), high=high).rsample(50, np.random.default_rng(0))
    clipped = (host(x) == 0.5).sum()
    assert 0 < clipped < 50
    assert slopes(x, loc, high) == [50 - clipped, clipped]


class PlainLogistic(D.Logistic):
    """Takes the route of any other base."""


@pytest.mark.parametrize("family", [D.Logistic, PlainLogistic])
@pytest.mark.parametrize(("loc", "scale"), [(0.25, 0.125), (-3, 2.0**-10), (0.5, 2.0**20)])
def test_pixels(family, loc, scale):
    with mpmath.workdps(60):
        # Every edge is above -3, so the upper tails are the ones that keep their digits.
        edges = [-INF, *(mpmath.mpf(2 * k - 1) / 255 - 1 for k in range(1, 256)), INF]
        above = np.array([1 / (1 + mpmath.exp((edge - loc) / scale)) for edge in edges])
        expected = np.array([float(mpmath.log(mass)) for mass in -np.diff(above)])
    for dtype, rtol in (np.float32, 2e-6), (np.float64, 1e-12):
        dist = D.Discretized(family(np.array(loc, dtype), scale), 2 / 255, -1, 1)
        x = np.arange(256, dtype=np.float32) / 127.5 - 1
        check_equivalent(dist.log_prob(x), expected, rtol, 1e-50)
        check_equivalent(dist.log_prob([-1 - 2 / 255, 0, 1 + 2 / 255]), np.full(3, -INF))
    check_equivalent(D.Independent(dist.expand(256), 1).log_prob(x), expected.sum(), 1e-12)


def test_pixels_in_half_precision():
    x = (np.arange(256) / 127.5 - 1).astype(np.float16)
    for dtype in np.float16, np.float32:
        dist = D.Discretized(D.Normal(np.array(0, dtype), 0.5), 2 / 255, -1, 1)
        assert host(dist.prob(x)).sum(dtype=float) == pytest.approx(1, abs=2e-3)


def test_discretized_far_in_a_tail_and_in_narrow_bins():
    check_equivalent(D.Discretized(STANDARD).log_prob(50), log_normal_mass(49.5, 50.5), 1e-13)
    narrow = D.Discretized(STANDARD, 2.0**-30)
    check_equivalent(narrow.log_prob(1), log_normal_mass(1 - 2.0**-31, 1 + 2.0**-31), 1e-13)


@pytest.mark.parametrize("family", [D.Logistic, D.Normal])
def test_gradients_in_the_grid(family):
    def results(scale, width, low):
        dist = D.Discretized(family(0.3, scale), width, low)
        return dist.log_prob(host(low) + np.arange(3) * host(width))

    check_slopes(results, 0.7, 0.5, -0.25)


def test_bad_grids():
    with pytest.raises(ValueError, match="Discretized: width must hold positive"):
        D.Discretized(STANDARD, 0)
    for high in 2.5, 0, -1:
        with pytest.raises(ValueError, match="whole, positive number of widths above low"):
            D.Discretized(STANDARD, 1, 0, high)
        for base in STANDARD, D.Logistic(0, 1):
            dist = D.Discretized(base, 1, 0, high, validate_args=False)
            assert np.isnan([host(v) for v in (dist.log_prob(0), dist.cdf(0), dist.sample())]).all()


@settings(max_examples=12)
@given(st.floats(-30, 30), st.floats(-20, 5))
def test_gates_against_scipy(logit, log_rate):
    rate, x = np.exp(log_rate), np.arange(4)
    log_p, log_q = special.log_expit([logit, -logit])
    rest = log_q + stats.poisson.logpmf(x, rate)
    inflated = np.where(x == 0, np.logaddexp(log_p, rest), rest)
    hurdle = np.where(x == 0, log_p, rest - np.log(-np.expm1(-rate)))
    for wrap, expected in (D.ZeroInflated, inflated), (D.Hurdle, hurdle):
        dist = wrap(D.Poisson(np.array(rate)), logit=logit)
        check_equivalent(dist.log_prob(x), expected, 1e-12, 1e-14)
        check_equivalent(dist.p, special.expit(logit), 1e-12)


@pytest.mark.parametrize("wrap", [D.ZeroInflated, D.Hurdle])
@pytest.mark.parametrize("given", ["p", "logit"])
def test_gradients_in_the_gate(wrap, given):
    def results(gate, rate):
        dist = wrap(D.Poisson(rate), **{given: gate})
        return F.concat([dist.log_prob([0, 2]), dist.log_cdf([0, 2]), dist.variance[None]], 0)

    check_slopes(results, 0.3, 1.5)


def test_gates_that_are_certain():
    p, rate = leaf([0, 1]), leaf([2, 2])
    dist = D.ZeroInflated(D.Poisson(rate), p)
    check_equivalent(dist.log_prob(0), np.array([-2, 0]))
    expected = [np.array([np.expm1(2), -np.expm1(-2)]), np.array([-1, 0])]
    check_equivalent(slopes(dist.log_prob(0), p, rate), expected)
    check_equivalent(slopes(dist.log_prob(1), p, rate), [np.array([-1, 0]), np.array([-0.5, 0])])
    logit = leaf([-INF, INF])
    for wrap in D.ZeroInflated, D.Hurdle:
        dist = wrap(D.Poisson(2), logit=logit)
        assert (slopes(dist.log_prob([[0], [1]]), logit)[0] == 0).all()
        assert host(dist.entropy)[1] == host(dist.variance)[1] == 0
    with pytest.raises(ValueError, match="Hurdle: give exactly one of p and logit"):
        D.Hurdle(D.Poisson(2))
    with pytest.raises(ValueError, match=r"ZeroInflated: p must hold .* but is 1\.5"):
        D.ZeroInflated(D.Poisson(2), 1.5)
    assert np.isnan(host(D.ZeroInflated(D.Poisson(2), 1.5, validate_args=False).sample()))


def test_a_density_adds_nothing_to_the_mass_at_zero():
    k = leaf(0.5)
    for wrap in D.ZeroInflated, D.Hurdle:
        y = wrap(D.Gamma(k, 1), 0.25).log_prob(0)
        check_equivalent([y, slopes(y, k)], [np.log(0.25), [0]])


def test_a_users_class_that_declares_no_support():
    class Undeclared(Rayleigh):
        support = None

    scale = leaf(2, float)
    y = D.ZeroInflated(Undeclared(scale), 0.25).log_prob([0, 1])
    expected = np.log([0.25, 0.75 * stats.rayleigh.pdf(1, scale=2)])
    check_equivalent([y, slopes(y, scale)], [expected, [-0.875]])
    y = D.Truncated(Undeclared(scale), 0.5).log_prob([-1, 1])
    check_equivalent([y[0], slopes(y, scale)], [-INF, [-0.875 - 0.5**2 / 2**3]])


def test_a_zero_that_a_grid_reaches_only_within_rounding():
    dist = D.Hurdle(D.Discretized(D.Logistic(0, 0.015), 0.1, -1, 1), 0.25)
    check_equivalent(dist.prob(np.float32(0.1) * 10.0 - 1 + np.array([0, 1e-7])), np.full(2, 0.25))
    check_equivalent(dist.icdf([0.2, 0.5, 0.8]), np.array([-0.1, 0, 0.1]))
    x = host(dist.sample(400, np.random.default_rng(0)))
    check_equivalent(np.unique(x[abs(x) < 0.15]), np.array([-0.1, 0, 0.1]))
    assert 60 < (x == 0).sum() < 140


def test_a_hurdle_whose_base_is_almost_always_zero():
    dist = D.Hurdle(D.Poisson(1e-20), 0.5)
    check_equivalent([dist.prob(1), dist.mean, dist.variance, dist.cdf(1)], [0.5, 0.5, 0.25, 1])
    assert set(host(dist.sample(50, np.random.default_rng(0)))) == {0, 1}
    with pytest.raises(ValueError, match=r"Poisson has no mass but at 0 at index \(1,\)"):
        D.Hurdle(D.Poisson([1, 0]), 0.5)
    unchecked = D.Hurdle(D.Poisson(0), 0.5, validate_args=False)
    assert np.isnan([host(unchecked.sample()), host(unchecked.log_prob(1))]).all()


EVENTS = {
    "scalars": (lambda a: D.Gamma(a, 1), ()),
    "independent": (lambda a: D.Independent(D.Normal(0, F.stack([a, a])), 1), (2,)),
    "gaussian": (lambda a: D.MultivariateNormal([0, 0], a * np.eye(2)), (2,)),
    "matrices": (lambda a: D.Wishart(3, a * np.eye(2)), (2, 2)),
    "simplex": (lambda a: D.Dirichlet(F.stack([a, a])), (2,)),
    "user's": (Rayleigh, ()),
    "chainer's": (lambda a: chainer.distributions.Normal(a, a), ()),
}


@pytest.mark.parametrize(("make", "event"), EVENTS.values(), ids=list(EVENTS))
def test_what_is_under_a_mask_reaches_nothing(make, event):
    a = leaf(0.7, float)
    np.random.seed(0)
    seen = host(make(a).sample(1))
    x = chainer.Variable(np.concatenate([seen, np.full((2, *event), np.nan)]))
    x.array[2] = -INF

    def results(dist, x):
        y = F.sum(dist.log_prob(x))
        by_a, by_x = chainer.grad([y], [a, x], enable_double_backprop=True)
        return [y, by_a, by_x[0], slopes(by_a, a)], host(by_x)[1:]

    with chainer.using_config("debug", True):
        found, hidden = results(D.Masked(make(a), [True, False, False]), x)
    check_equivalent(found, results(make(a), chainer.Variable(seen))[0], 1e-12, 1e-14)
    assert (hidden == 0).all()


def test_masks_inside_an_event():
    x = np.array([[1, np.nan], [np.nan, np.nan]])
    dist = D.Independent(D.Masked(STANDARD, ~np.isnan(x)), 1)
    check_equivalent(dist.log_prob(x), np.array([stats.norm.logpdf(1), 0]))
    check_equivalent(dist.cdf(x), np.array([stats.norm.cdf(1), 1]))
    check_equivalent(dist.entropy, np.array([stats.norm.entropy(), 0]))
    padded = D.Masked(chainer.distributions.Categorical(np.array([0.25, 0.75])), [1, 0])
    check_equivalent(padded.prob(np.array([1, -100])), np.array([0.75, 1]))


def test_kl_with_masks():
    high = leaf([2, 0.5, 2])
    p, q = D.Uniform(0, 1), D.Uniform(0, high)
    first, second = D.Masked(p, [1, 0, 1]), D.Masked(q, [1, 0, 0])
    for pair, kept in (
        ((first, q), [1, 0, 1]),
        ((p, second), [1, 0, 0]),
        ((first, second), [1, 0, 0]),
    ):
        kl = chainprob.kl_divergence(*pair)
        check_equivalent([kl, slopes(kl, high)], [np.log(2) * np.array(kept), [np.array(kept) / 2]])
    with pytest.raises(NotImplementedError, match="from Normal to Cauchy"):
        chainprob.kl_divergence(D.Masked(STANDARD, True), D.Cauchy(0, 1))


def test_kinds_of_mask():
    for mask in [1, 0], np.array([1.0, 0]), np.array([1, 0], np.uint8), leaf([1, 0], np.float16):
        y = D.Masked(D.Exponential(1), mask).log_prob(2)
        assert (y.dtype, host(y).tolist()) == (np.float32, [-2, 0])
    for mask in [1, 2], np.array([1, 0.5]):
        with pytest.raises(ValueError, match=r"Masked: mask must hold .* at index \(1,\)"):
            D.Masked(STANDARD, mask)
    with pytest.raises(ValueError, match=r"mask \(3,\), base with batch \(2,\)"):
        D.Masked(STANDARD.expand(2), [1, 0, 1])


def test_searching_and_drawing_on_a_gpu(gpu):
    normal, rng = D.Normal(leaf(0, float, gpu), 1), gpu.xp.random.default_rng(0)
    mixed = D.Mixture(D.Categorical([0.5, 0.5]), [normal, normal])
    with chainer.no_backprop_mode():
        check_equivalent(mixed.icdf(0.9), stats.norm.ppf(0.9), 1e-12)
        x = host(D.Censored(mixed, 0).sample(50, rng))
    assert 10 < (x == 0).sum() < 40
