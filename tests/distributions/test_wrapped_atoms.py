"""Wrappers on atoms that are not whole numbers, on lenient scores, in depth and in heavy tails."""

import tracemalloc

import chainer
import chainer.functions as F
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import chainprob
import chainprob.distributions as D
import chainprob.transforms as T
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.stacks import share
from support.wrapped import Rayleigh, check_slopes

TD, INF = D.TransformedDistribution, np.inf
SHARE, QUARTERS = share(0.5), [0, 0.25, 0.5, 0.75, 1]
HALVES = D.Categorical([0.5, 0.5])


def f64(value):
    return np.array(value, np.float64)


def draws(dist, count=300):
    return host(dist.sample(count, np.random.default_rng(0)))


def test_a_scaled_count_in_each_wrapper():
    check_equivalent(D.Truncated(SHARE, 0.25, 0.75).prob(QUARTERS), f64([0, 2, 3, 2, 0]) / 7)
    check_equivalent(D.Censored(SHARE, high=0.5).prob(0.5), 0.6875)
    for dist in D.Masked(SHARE, True), D.Mixture(HALVES, [SHARE] * 2), D.Hurdle(SHARE, 0.0625):
        check_equivalent(dist.cdf(QUARTERS), f64([0.0625, 0.3125, 0.6875, 0.9375, 1]))
    assert set(draws(D.Truncated(SHARE, 0.25, 1))) == {0.25, 0.5, 0.75, 1}
    check_equivalent(D.ZeroInflated(SHARE, p=0.2).icdf([0.3, 0.5, 0.9]), f64([0.25, 0.5, 0.75]))


def test_a_shifted_grid():
    shifted = TD(D.Discretized(D.Normal(0, 1)), T.Affine(0.3, 1))
    masses = np.diff(stats.norm.cdf([-1.5, -0.5, 0.5, 1.5]))
    check_equivalent(D.Truncated(shifted, -0.7, 1.3).prob([-0.7, 0.3, 1.3]), masses / masses.sum())


def test_a_censored_bound_between_counts_is_an_atom():
    dist = D.Truncated(D.Censored(D.Poisson(2), high=2.7), low=2.3)
    check_equivalent(dist.log_prob(draws(dist, 5)), np.zeros(5), atol=1e-7)


def test_truncated_draws_stay_off_the_poles_of_a_mixture():
    dist = D.Truncated(D.Mixture(HALVES, [D.Beta(0.01, 0.01), D.Normal(0, 1)]), -1, 2)
    assert np.isfinite(host(dist.log_prob(draws(dist, 50)))).all()


def test_a_users_class_on_other_atoms_than_integers():
    class HalfSteps(chainprob.constraints.Constraint):
        discrete = True

        def holds(self, x):
            return 2 * x % 1 == 0

    class Halved(chainprob.Distribution):
        domain, counts = HalfSteps(), D.Poisson(2)

        def log_prob(self, x):
            return self.counts.log_prob(2 * x)

        def cdf(self, x):
            return self.counts.cdf(2 * x)

        def sample_n(self, n):
            return self.counts.sample_n(n) / 2

    dist, masses = D.Truncated(Halved(), 0.5, 1.5), stats.poisson.pmf([1, 2, 3], 2)
    check_equivalent(dist.prob([0.5, 1, 1.5]), masses / masses.sum(), 1e-5)
    assert set(draws(dist, 50)) == {0.5, 1, 1.5}
    with pytest.raises(NotImplementedError, match="not known to be evenly spaced"):
        _ = dist.mean


def test_bernoulli_gives_only_0_and_1_in_a_mixture():
    dist = D.Mixture(HALVES, [D.Bernoulli(0.8), D.Poisson(3)])
    check_equivalent(dist.prob(5), stats.poisson.pmf(5, 3) / 2)
    check_equivalent(dist.responsibilities(5), f64([0, 1]))
    coins = D.MixtureSameFamily(HALVES, D.Masked(D.Bernoulli([[0.8, 0.7]] * 2), True))
    vectors = [D.Independent(d, 1) for d in (coins, D.Poisson([3, 3]))]
    check_equivalent(D.Mixture(HALVES, vectors).prob([5, 5]), stats.poisson.pmf(5, 3) ** 2 / 2)
    assert host(TD(vectors[0], T.Affine(0, 2)).log_prob([1, 2])) == -INF


@pytest.mark.parametrize(
    "wrap",
    [
        lambda d: D.Truncated(d, -5, 5),
        lambda d: D.Censored(d, -5, 5),
        lambda d: D.Hurdle(d, 0.5),
        lambda d: D.ZeroInflated(d, 0.5),
        lambda d: TD(d, T.Affine(0, 1)),
    ],
)
def test_bernoulli_gives_only_0_and_1_in_a_wrapper(wrap):
    coin = D.Bernoulli(0.8)
    for base in coin, D.Masked(coin, True), D.MixtureSameFamily(HALVES, coin.expand(2)):
        assert (host(wrap(base).log_prob([-1, 0.5, 3])) == -INF).all()


def test_grey_pixels_still_score():
    coin, expected = D.Bernoulli(0.8), 0.25 * np.log(0.8) + 0.75 * np.log(0.2)
    pair = coin.expand(2)
    for dist in coin, D.Masked(coin, True), D.MixtureSameFamily(HALVES, pair):
        check_equivalent(dist.log_prob(0.25), expected)
    check_equivalent(D.Independent(pair, 1).log_prob([0.25, 0.25]), 2 * expected)


def test_the_component_with_more_atoms_at_a_point_takes_it():
    normal = D.Normal([0, 0], 1)
    parts = [D.Independent(d, 1) for d in (D.ZeroInflated(normal, 0.2), normal)]
    found = D.Mixture(HALVES, parts).prob([[0, 1], [1, 1]])
    height = stats.norm.pdf(1)
    check_equivalent(found, f64([0.2 * 0.8 * height, (0.64 + 1) * height**2]) / 2)


def test_a_mask_inside_a_wrapper_hides_the_member():
    rate, x = leaf([2, 2]), np.array([1, np.nan], np.float32)
    hidden = D.Masked(D.Poisson(rate), [True, False])
    for wrap in lambda d: D.Truncated(d, 1), lambda d: D.Hurdle(d, 0.3):
        found, expected = (
            wrap(hidden).log_prob(x),
            wrap(D.Poisson(rate)).log_prob(1) * np.float32([1, 0]),
        )
        check_equivalent([found, slopes(found, rate)], [expected, slopes(expected, rate)])


def test_a_mask_over_classes_warns():
    policy = D.Categorical(logit=np.zeros((1, 3)))
    with pytest.warns(UserWarning, match="give it the mask as mask="):
        D.Masked(policy, [True, False, True])
    assert D.Masked(policy.expand(3), [True, False, True]).batch_shape == (3,)


def test_an_error_names_no_private_class():
    mixed = D.Mixture(HALVES, [Rayleigh(np.float32([1])), D.Normal(0, 1)])
    with pytest.raises(NotImplementedError, match=r"^a Truncated of a mixture of densities has no"):
        _ = D.Truncated(mixed, 1).entropy


class Counted(D.Normal):
    calls = 0

    def log_cdf(self, x):
        Counted.calls += 1
        return super().log_cdf(x)


LAYERS = {
    "Truncated": lambda d, k: D.Truncated(d, -3 + k / 20, 3 - k / 20),
    "Censored": lambda d, k: D.Censored(d, -3 + k / 20, 3 - k / 20),
    "ZeroInflated": lambda d, k: D.ZeroInflated(d, 0.1),
    "Hurdle": lambda d, k: D.Hurdle(d, 0.1),
    "Discretized": lambda d, k: D.Discretized(d, 0.1),
    "Mixture": lambda d, k: D.Mixture(D.Categorical([1.0]), [d]),
}


@pytest.mark.parametrize("names", [*([name] for name in LAYERS), ["Truncated", "Hurdle"]], ids=str)
def test_nesting_is_linear_in_depth(names):
    counts, dist = [], Counted(0, 1)
    for depth in range(12):
        dist, Counted.calls = LAYERS[names[depth % len(names)]](dist, depth), 0
        if depth in (5, 11):
            assert np.isfinite([host(dist.log_prob(0.5)), host(dist.cdf(0.5))]).all()
            counts.append(Counted.calls)
    assert 0 < counts[1] <= 2.5 * counts[0]


def test_the_moments_of_a_truncated_hurdle():
    x = np.arange(60)
    mass = np.where(x == 0, 0.3, 0.7 * stats.poisson.pmf(x, 2) / -np.expm1(-2)) * (x <= 4)
    check_equivalent(D.Truncated(D.Hurdle(D.Poisson(2), 0.3), high=4).mean, mass @ x / mass.sum())
    dist = D.Truncated(D.Hurdle(D.Gamma(f64(2), 1), 0.3), high=3)
    first, second = (0.7 * stats.gamma.cdf(3, 2 + k) * m for k, m in ((1, 2), (2, 6)))
    total = 0.3 + 0.7 * stats.gamma.cdf(3, 2)
    expected = [first / total, second / total - (first / total) ** 2]
    check_equivalent([dist.mean, dist.variance], expected, 1e-10)


@pytest.mark.parametrize("alpha", [2.001, 2.01, 2.5, 8])
def test_heavy_tailed_moments(alpha):
    """Above 2, a Pareto is the Pareto that starts there."""
    a = leaf(alpha, float)
    exact = D.Pareto(2, a)
    for base in D.Pareto(1, a), TD(D.Exponential(a), T.Exp()):
        dist = D.Truncated(base, low=2)
        for name in "mean", "variance", "entropy":
            found, expected = getattr(dist, name), getattr(exact, name)
            check_equivalent([found, slopes(found, a)], [expected, slopes(expected, a)], 1e-7)
    check_equivalent(D.Truncated(D.Pareto(1, f64(2.01)), low=2).variance, 788.158)


def test_second_derivatives_of_a_mean_whose_base_has_no_ends():
    """By the location, the k-th derivative is the next cumulant."""
    loc = leaf(0.1, float)
    mean = D.Truncated(D.Normal(loc, 1), -0.8, 1.1).mean
    (slope,) = chainer.grad([mean], [loc], enable_double_backprop=True)
    variance, skewness = stats.truncnorm(-0.9, 1).stats("vs")
    check_equivalent([slope, *slopes(slope, loc)], [variance, skewness * variance**1.5], 1e-7)


def test_a_mean_that_two_exponentials_make_infinite():
    assert host(D.Truncated(TD(D.Normal(0, 0.25), [T.Exp(), T.Exp()])).mean) == INF


def test_other_hard_moments():
    halved = D.Truncated(D.StudentT(f64(2.01)), 0)
    check_equivalent(halved.variance + halved.mean**2, 201, 1e-8)
    wide = D.Truncated(D.Cauchy(f64(0), 1), 0, 1e30)
    check_equivalent(wide.mean, np.log(1e60) / np.pi, 1e-9)
    poles = D.Gamma(f64([0.01, 1e-4]), 1), D.Beta(f64([1, 0.01, 0.1]), [0.01, 0.01, 0.1])
    for base in *poles, D.LogNormal(f64(0), 5):
        whole = D.Truncated(base)
        check_equivalent(*([d.mean, d.variance, d.entropy] for d in (whole, base)), rtol=1e-6)
    assert host(D.Truncated(D.Pareto(1, 1.5), 2).variance) == INF
    # Its variance, exp(1600), is past any float, so nothing finite may come back.
    assert not np.isfinite(host(D.Truncated(D.LogNormal(f64(0), 30), 1).variance))


def test_a_sum_follows_a_map_that_outgrows_the_masses():
    dist = D.Truncated(TD(D.Poisson(f64(3)), T.Exp()))
    first, second = np.exp(3 * np.expm1([1, 2]))
    check_equivalent([dist.mean, dist.variance], [first, second - first**2], 1e-10)


@pytest.mark.exhaustive
def test_a_heavy_tailed_sum():
    """The mean square is the sum of (2k - 1) P(X >= k), and here that tail is (k - 1/2)**-3."""
    dist = D.Discretized(D.Pareto(f64(0.5), 3))
    check_equivalent(dist.variance + dist.mean**2, float(mpmath.zeta(2, 0.5)) / 4, 1e-8)


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: D.Truncated(D.Uniform(a - 1, b), 0.1, 9),
        lambda a, b: D.Truncated(D.Laplace(a, 1), -1, b),
        lambda a, b: D.Censored(TD(D.Binomial(4, 0.4), T.Affine(a, 0.5)), high=b),
        lambda a, b: D.Truncated(D.Censored(D.Normal(0, 1), a, b), high=3),
    ],
)
def test_moments_and_quantiles_follow_what_moves_a_support(make):
    def results(a, b):
        dist = make(a, b)
        return F.concat([dist.variance[None], dist.icdf(f64([0.2, 0.7, 0.999]))], 0)

    check_slopes(results, 0.3, 1.6)


def test_the_memory_of_a_truncated_mean():
    k = leaf(np.linspace(0.5, 5, 500))
    F.sum(D.Truncated(D.Gamma(k, 1), 0.5).mean).backward()  # compiles
    tracemalloc.start()
    try:
        mean = D.Truncated(D.Gamma(k, 1), 0.5).mean
        F.sum(mean).backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    shape = f64(host(k))
    check_equivalent(mean, shape * stats.gamma.sf(0.5, shape + 1) / stats.gamma.sf(0.5, shape))
    assert peak < 20_000 * k.size


@pytest.mark.parametrize(
    ("dist", "frozen"),
    [
        (D.Normal(f64(1), 2), stats.norm(1, 2)),
        (D.Poisson(f64(3)), stats.poisson(3)),
        (TD(D.Normal(f64(0), 1), T.Exp()), stats.lognorm(1)),
        (Rayleigh(f64(2)), stats.rayleigh(scale=2)),
        (D.Independent(chainer.distributions.Normal(f64(0), f64(1)), 0), stats.norm()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_probability_of_an_interval(dist, frozen):
    low, high = f64([-INF, 1, 0.5, 2, 2, 3, np.nan]), f64([1, 3, 2.5, INF, 2, 1, 1])
    expected = np.maximum(frozen.cdf(high) - frozen.cdf(low), 0)
    check_equivalent(np.exp(host(dist.log_interval_prob(low, high))), expected, 1e-12)


def test_an_interval_keeps_its_digits():
    normal = D.Normal(0, 1)
    with mpmath.workdps(50):
        far = float(mpmath.log(mpmath.ncdf(-40) - mpmath.ncdf(-41)))
    assert normal.log_interval_prob(40, 41).dtype == np.float32
    check_equivalent(normal.log_interval_prob(40, 41), far)
    check_equivalent(normal.log_interval_prob(1, 1 + 2**-40), stats.norm.logpdf(1) - 40 * np.log(2))
    rare = D.Categorical(f64([0.5, 1e-30, 2e-30, 0.5]))
    check_equivalent(rare.log_interval_prob(0, 2), np.log(3e-30), 1e-12)
    check_slopes(lambda k, a, b: D.Gamma(k, 1).log_interval_prob(a, b), 2.0, 0.5, f64([0.6, 9]))


def test_intervals_of_vectors_and_under_masks():
    low, high = f64([0, np.nan]), f64([1, 2])
    masked = D.Masked(D.Normal(f64([0, 1]), 1), [True, False])
    one = integrate.quad(stats.norm.pdf, 0, 1)[0]
    check_equivalent(D.Independent(masked, 1).log_interval_prob(low, high), np.log(one))
    boxes = D.MixtureSameFamily(HALVES, D.Independent(D.Normal(f64([[0, 0], [1, 1]]), 1), 1))
    check_equivalent(boxes.log_interval_prob([0, 0], [1, 1]), 2 * np.log(one))
    with pytest.raises(NotImplementedError, match="Dirichlet does not define log_interval_prob"):
        D.Dirichlet([1, 1]).log_interval_prob(0, 1)
    with pytest.raises(ValueError, match=r"log_interval_prob: .*low \(3,\).*batch shape \(2,\)"):
        masked.base.log_interval_prob([0, 0, 0], 1)


def test_plain_bounds_and_numbers_keep_their_digits():
    base, x = D.Normal(1e6, 0.01), f64(1e6 + 0.01)
    expected = stats.norm.logpdf(1) + np.log(100)
    check_equivalent(D.Censored(base, high=1e6 + 0.02).log_prob(x), expected)
    found = D.Truncated(base, high=1e6 + 0.02).log_prob(x)
    check_equivalent(found, expected - stats.norm.logcdf(2))


def test_a_view_of_chainers_class_has_a_domain():
    inner = chainer.distributions.Laplace(np.zeros(2), np.ones(2))
    assert D.Independent(inner, 1).expand(3).domain.check(np.zeros((3, 2))).all()
