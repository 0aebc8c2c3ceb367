"""What the conformance rows of support/families/shaped.py are too ordinary to reach."""

import functools
import itertools
import math
from fractions import Fraction

import chainer
import mpmath as mp
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import chainprob
import chainprob.distributions as D
from chainprob import transforms as T
from chainprob.testing import check_distribution, check_grads

from support import exact, host, leaf, slopes
from support.families.shaped import CompoundPoisson

INF = np.inf
GEV = D.GeneralizedExtremeValue
exhaustive = pytest.mark.exhaustive


def check(ours, reference, *point, rtol=1e-11, digits=50):
    """The value and each slope in float64, against central differences in mpmath."""
    leaves = [leaf(value, "d") for value in point]
    value = ours(*leaves)
    with mp.workdps(digits):
        at, h = list(map(mp.mpf, point)), mp.mpf(10) ** -(digits // 3)
        expected = reference(*at)
        assert value.item() == pytest.approx(float(expected), rtol, 0)
        for i, found in enumerate(slopes(value, *leaves)):
            size = abs(at[i]) or 1
            up, down = (reference(*at[:i], at[i] + s * size, *at[i + 1 :]) for s in (h, -h))
            slope, floor = float((up - down) / (2 * h * size)), float(abs(expected) / max(size, 1))
            assert found == pytest.approx(slope, 100 * rtol, rtol * floor), i


def through_zero(function):
    """With the digits that dividing by a tiny shape takes."""
    return mp.workdps(250)(lambda xi: function(xi or mp.mpf(10) ** -25))


GEV_METHODS = {
    "log_prob": (
        lambda d: d.log_prob(2.5),
        lambda xi: (y := mp.log1p(2.5 * xi) / xi) * (-1 - xi) - mp.exp(-y),
    ),
    "log_cdf": (lambda d: d.log_cdf(-1.5), lambda xi: -((1 - 1.5 * xi) ** (-1 / xi))),
    "icdf": (lambda d: d.icdf(0.875), lambda xi: ((-mp.log(0.875)) ** -xi - 1) / xi),
    "mean": (lambda d: d.mean, lambda xi: (mp.gamma(1 - xi) - 1) / xi),
    "variance": (
        lambda d: d.variance,
        lambda xi: (mp.gamma(1 - 2 * xi) - mp.gamma(1 - xi) ** 2) / xi**2,
    ),
    "mode": (lambda d: d.mode + 1, lambda xi: ((1 + xi) ** -xi - 1) / xi + 1),
}


@pytest.mark.parametrize("method", GEV_METHODS)
def test_extreme_values_are_smooth_through_a_shape_of_zero(method):
    ours, reference = GEV_METHODS[method]
    for xi in (0, 1e-14, -1e-7, 1e-3, -0.0499, 0.0501, -0.3):
        check(lambda xi: ours(GEV(0, 1, xi)), through_zero(reference), xi, digits=130)
    xi = leaf(0, "d")
    (first,) = chainer.grad([ours(GEV(0, 1, xi))], [xi], enable_double_backprop=True)
    with mp.workdps(130):
        second = mp.diff(reference, mp.mpf(10) ** -20, 2, h=mp.mpf(10) ** -25)
    assert slopes(first, xi)[0] == pytest.approx(float(second), 1e-10)


@exhaustive
def test_a_far_bound_costs_extreme_values_no_digits():
    xi = np.float32([0, 1e-9, -1e-9, 1e-4, -0.04, 0.06, -0.5])
    d, frozen = GEV(1, 2, xi), stats.genextreme(-xi.astype(float), 1, 2)
    q = np.float32([[0.01], [0.5], [0.99]])
    np.testing.assert_allclose(host(T.Cdf(d).inv(q)), frozen.ppf(q), 1e-5)
    uniform = D.TransformedDistribution(d, T.Cdf(d))
    np.testing.assert_allclose(host(uniform.log_prob(q)), 0, atol=1e-4)
    for squashed in (D.TransformedDistribution(d, T.Sigmoid()), uniform):
        y, log_prob = squashed.sample_and_log_prob(500, np.random.default_rng(0))
        x = host(squashed.transforms[0].inv(y)).astype(float)
        assert stats.kstest(frozen.cdf(x).ravel(), "uniform").pvalue > 1e-3
        assert np.isfinite(host(log_prob)).all()


def test_the_ends_of_extreme_values():
    d = GEV(0, 1, np.array([0.5, -0.5, -1, -2]))
    np.testing.assert_array_equal(host(d.icdf([[0], [1]])), [[-2, *[-INF] * 3], [INF, 2, 1, 0.5]])
    np.testing.assert_array_equal(host(d.log_prob([-2, 2, 1, 0.5])), [-INF, -INF, 0, INF])
    np.testing.assert_array_equal(host(d.log_prob([-3, 3, 3, 3])), -INF)
    np.testing.assert_array_equal(host(d.mode)[2:], [1, 0.5])
    heavy = GEV(0, 1, [0.5, 1])
    assert host(heavy.variance).tolist() == [INF, INF]
    assert host(heavy.mean)[1] == INF


def gompertz_variance(c):
    mean = mp.exp(c) * mp.e1(c)
    spread = mp.quad(
        lambda e: (mp.log1p(e / c) / mean - 1) ** 2 * mp.exp(-e), [0, 1e-9, 1e-4, 1, 80]
    )
    return spread * mean**2


def log_logistic_variance(k):
    return 2 * (b := mp.pi / k) / mp.sin(2 * b) - (b / mp.sin(b)) ** 2


def skew_normal_mode(skew):
    def balance(w):
        return mp.log(w * mp.ncdf(w) / (skew**2 * mp.npdf(w)))

    return mp.findroot(balance, (min(skew**2 / 9, 0.1), 9), solver="anderson") / skew


MOMENTS = {
    "LogLogistic.mean": (
        lambda k: D.LogLogistic(k, 1).mean,
        lambda k: 1 / mp.sincpi(1 / k),
        1 + 1e-9,
        1e9,
    ),
    "LogLogistic.variance": (
        lambda k: D.LogLogistic(k, 1).variance,
        log_logistic_variance,
        2 + 1e-9,
        1e9,
    ),
    "Gompertz.mean": (lambda c: D.Gompertz(c, 1).mean, lambda c: mp.exp(c) * mp.e1(c), 1e-30, 1e12),
    "Gompertz.variance": (lambda c: D.Gompertz(c, 1).variance, gompertz_variance, 1e-9, 1e12),
    "GeneralizedNormal.variance": (
        lambda b: D.GeneralizedNormal(0, 1, b).variance,
        lambda b: mp.gamma(3 / b) / mp.gamma(1 / b),
        0.02,
        1e9,
    ),
    "InverseGaussian.mode": (
        lambda lam: D.InverseGaussian(1, lam).mode,
        lambda lam: mp.sqrt(1 + (1.5 / lam) ** 2) - 1.5 / lam,
        1e-10,
        1e9,
    ),
    "SkewNormal.mode": (lambda skew: D.SkewNormal(skew).mode, skew_normal_mode, 1e-3, 1e7),
}


@exhaustive
@pytest.mark.parametrize("name", MOMENTS)
def test_moments_at_extreme_shapes(name):
    ours, reference, *shapes = MOMENTS[name]
    for shape in shapes:
        check(ours, reference, shape, rtol=1e-12, digits=24 if name == "Gompertz.variance" else 66)


def skew_normal_log_cdf(z, skew):
    """Owen's integral over the skew, from an infinite one."""
    if z > 0:
        return mp.log1p(-mp.exp(skew_normal_log_cdf(-z, -skew)))
    if skew < 0:
        return mp.log(2 * mp.ncdf(z) - mp.exp(skew_normal_log_cdf(z, -skew)))
    unit = 1 / (z * z * skew - z + 1 / (1 + skew))

    def height(s):
        return mp.exp(-z * z * s * unit * (skew + s * unit / 2)) / (1 + (skew + s * unit) ** 2)

    area = mp.quad(lambda s: height(s) * (1 + skew**2), [0, 4, 60, mp.inf]) * unit / (1 + skew**2)
    return mp.log(area / mp.pi) - z * z * (1 + skew**2) / 2


@pytest.mark.parametrize(
    ("z", "skew"),
    [(-30, 5), (0.5, 0)]
    + [
        pytest.param(*point, marks=exhaustive)
        for point in [(-1e4, 300), (-1e-7, 1e6), (1e-5, 1e6), (-40, -2), (7, 3), (3, -4), (0, 2)]
    ],
)
def test_skew_normal_tails(z, skew):
    check(lambda z, a: D.SkewNormal(a).log_cdf(z), skew_normal_log_cdf, z, skew, digits=27)


def test_skew_normal_limits():
    d = D.SkewNormal(np.array([0, 1e15, -1e15]))
    limits = stats.norm.entropy(), *[stats.halfnorm.entropy()] * 2
    np.testing.assert_allclose(host(d.entropy), limits, 1e-13)
    half = stats.halfnorm.ppf
    np.testing.assert_allclose(host(d.icdf(0.25)), [special.ndtri(0.25), half(0.25), -half(0.75)])
    np.testing.assert_allclose(host(d.mode), 0, atol=1e-13)


@exhaustive
@pytest.mark.parametrize(
    "point",
    [(1e-3, 1, 1e3), (1e9, 1, 1), (3, 1, 1e-14), (1e8, 1, 1e-6), (1.001, 1, 1e6), (1, 1, 2)],
)
def test_inverse_gaussian_tails_and_their_gradients(point):
    for side, method in (1, "log_cdf"), (-1, "log_survival_function"):
        with mp.workdps(90):
            is_far = exact.inverse_gaussian_tail(*map(mp.mpf, point), side) < -1e-30
        if is_far:
            check(
                lambda x, *p, method=method: getattr(D.InverseGaussian(*p), method)(x),
                lambda *args, side=side: exact.inverse_gaussian_tail(*args, side),
                *point,
                digits=90,
            )


@pytest.mark.parametrize("peak", [1, 4])
def test_a_triangle_with_its_peak_on_a_bound(peak):
    leaves = [leaf(value, "d") for value in (1, peak, 4)]
    d, frozen = D.Triangular(*leaves), stats.triang((peak - 1) / 3, 1, 3)
    x, q = np.array([1, 1.5, 3.9, 4]), np.array([0, 0.2, 0.9, 1])
    with np.errstate(divide="ignore"):
        pairs = (d.log_prob(x), frozen.logpdf(x)), (d.cdf(x), frozen.cdf(x))
    for found, expected in [*pairs, (d.icdf(q), frozen.ppf(q))]:
        np.testing.assert_allclose(host(found), expected, 1e-13)
        assert np.isfinite(slopes(found, *leaves)).all()
    # The mass within exp(-500) of the tall end is twice that.
    free = D.TransformedDistribution(d, T.transform_to(d.domain).inv)
    tail = free.log_cdf(-500) if peak == 1 else free.log_survival_function(500)
    assert tail.item() == pytest.approx(math.log(2) - 500, 1e-14)


@exhaustive
def test_a_wrapper_integrates_across_the_peak_of_a_triangle():
    def exact_mean(peak):
        tail = 1 / (3 * (3 - peak))  # the mass above 2, whose mean is 7/3
        return ((peak + 3) / 3 - tail * 7 / 3) / (1 - tail)

    check(lambda peak: D.Truncated(D.Triangular(0, peak, 3), high=2).mean, exact_mean, 0.75)


@given(st.lists(st.sampled_from([0, 1, 1.01, 2, 3]), min_size=3, max_size=3), st.integers(-2, 8))
@pytest.mark.exhaustive
def test_kl_between_triangles_that_share_corners(corners, peak):
    mine, theirs = sorted(corners), [min(peak / 2, 0), peak / 2, max(peak / 2, 3)]
    assume(mine[0] < mine[2])
    p, q = (stats.triang((m - a) / (b - a), a, b - a) for a, m, b in (mine, theirs))
    knots = sorted({*mine, np.clip(theirs[1], mine[0], mine[2])})
    expected = sum(
        integrate.quad(lambda x: special.rel_entr(p.pdf(x), q.pdf(x)), a, b, epsabs=1e-10)[0]
        for a, b in itertools.pairwise(knots)
    )
    found = chainprob.kl_divergence(*(D.Triangular(*np.float64(c)) for c in (mine, theirs)))
    assert found.item() == pytest.approx(expected, abs=1e-8)


@exhaustive
@pytest.mark.parametrize("peak", [-0.5, 0.9, 1, 2])
def test_gradients_of_the_kl_between_triangles(peak):
    def kl(*corners):
        return chainprob.kl_divergence(D.Triangular(*corners[:3]), D.Triangular(*corners[3:]))

    check_grads(kl, 0.0, 1.0, 3.0, -1.0, float(peak), 3.5)


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        (D.Triangular, (0, [1, -1], 2), "low must be at most peak"),
        (D.Triangular, (0, [1, 3], 2), "peak must be at most high"),
        (D.Triangular, (1, 1, [2, 1]), "low must be below high"),
        (D.Hypergeometric, (5, [5, 6], 2), "successes must be at most total"),
        (D.Hypergeometric, (5, 2, [5, 6]), "draws must be at most total"),
        (D.DiscreteUniform, ([3, 4], 3), "low must be at most high"),
    ],
)
def test_parameters_out_of_order(family, arguments, message):
    with pytest.raises(ValueError, match=rf"{family.__name__}: {message}.* at index \(1,\)"):
        family(*arguments)
    d = family(*arguments, validate_args=False)
    for value in d.log_prob(99), d.cdf(-99), d.mean, d.sample():
        assert np.isnan(host(value)).tolist() == [False, True]


def tweedie_at_three_halves(x, mean, dispersion):
    """The jumps are exponential, so the series is a Bessel function's."""
    rate, size = 2 * mp.sqrt(mean) / dispersion, 2 * x / (dispersion * mp.sqrt(mean))
    root = mp.sqrt(rate * size)
    return mp.log(root / x * mp.besseli(1, 2 * root)) - rate - size


@pytest.mark.parametrize(
    "point", [(1, 1.001, 1e-7), (1e12, 3, 1), (1e100, 1, 1), (1e-200, 2, 1), (5, 1e9, 1e-3)]
)
def test_tweedie_far_from_where_the_series_starts(point):
    x, *parameters = point
    reference = functools.partial(tweedie_at_three_halves, mp.mpf(x))
    check(lambda *p: D.Tweedie(*p, 1.5).log_prob(x), reference, *parameters, rtol=1e-12, digits=150)


@exhaustive
@pytest.mark.parametrize(
    "point", [(900, 1000, 0.05, 1.4), (3.01, 3, 1, 1.0001), (0.2, 1, 2, 1.999), (0, 3, 2, 1.7)]
)
def test_tweedie_gradient_by_its_power(point):
    x, *parameters = point
    reference = functools.partial(exact.tweedie_log_prob, mp.mpf(x))
    check(lambda *p: D.Tweedie(*p).log_prob(x), reference, *parameters, digits=45)


def tweedie_tail(x, mean, dispersion, power, upper):
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    size = x * rate * shape / mean
    ends = (size, mp.inf) if upper else (0, size)
    terms = (
        rate**j / mp.factorial(j) * mp.gammainc(j * shape, *ends, regularized=True)
        for j in range(1, 130)
    )
    return mp.log(mp.fsum(terms) + (not upper)) - rate


@exhaustive
@pytest.mark.parametrize(
    ("point", "upper"),
    [((400, 2, 1, 1.55), True), ((1e-3, 9, 0.1, 1.3), False), ((1e-9, 1, 1e9, 1.9), True)],
)
def test_tweedie_tails(point, upper):
    def ours(x, *parameters):
        return getattr(D.Tweedie(*parameters), "log_survival_function" if upper else "log_cdf")(x)

    check(ours, lambda *args: tweedie_tail(*args, upper), *point, digits=27)


TWEEDIE = np.array([1.5, 2, 1.625])


def test_tweedie_has_a_mass_at_zero():
    d, frozen = D.Tweedie(*TWEEDIE), CompoundPoisson(*TWEEDIE)
    zero = frozen.at_zero
    np.testing.assert_allclose(host(d.cdf([-1e-300, 0])), [0, zero])
    np.testing.assert_allclose(host(d.survival_function([-1e-300, 0])), [1, 1 - zero])
    np.testing.assert_allclose(host(d.icdf([0, zero / 2, d.cdf(0).item(), 1])), [0, 0, 0, INF])
    assert d.log_interval_prob(-1, 0).item() == pytest.approx(np.log(zero))
    small = np.log(frozen.weights @ frozen.sums.cdf(1e-60))
    assert d.log_interval_prob(0, 1e-60).item() == pytest.approx(small, 1e-12)
    assert D.Tweedie([1, 2], [[1], [2], [3]], 1.5).mean.shape == (3, 2)


def test_wrappers_tell_tweedies_mass_from_its_density():
    d, frozen = D.Tweedie(*TWEEDIE), CompoundPoisson(*TWEEDIE)
    zero, height, x = frozen.at_zero, np.exp(frozen.logpdf(1)), np.array([0.0, 1])
    halves, normal = D.Categorical([0.5, 0.5]), stats.norm.pdf(1)
    cases = [
        (D.ZeroInflated(d, 0.25), [0.25 + 0.75 * zero, 0.75 * height]),
        (D.Hurdle(d, 0.25), [0.25, 0.75 * height / (1 - zero)]),
        (D.Truncated(d, 0, 2), np.array([zero, height]) / frozen.cdf(2)),
        (D.Censored(d, high=1), [zero, frozen.sf(1)]),
        (D.Discretized(d), [frozen.cdf(0.5), frozen.cdf(1.5) - frozen.cdf(0.5)]),
        (D.Mixture(halves, [d, D.Normal(0, 1)]), [zero / 2, (height + normal) / 2]),
    ]
    for wrapped, expected in cases:
        np.testing.assert_allclose(host(wrapped.prob(x)), expected, 1e-10, err_msg=repr(wrapped))
    doubled = D.TransformedDistribution(d, T.Affine(3, 2))
    np.testing.assert_allclose(host(doubled.prob(3 + 2 * x)), [zero, height / 2], 1e-10)


@exhaustive
def test_moments_of_a_wrapped_tweedie():
    d, frozen = D.Tweedie(*TWEEDIE), CompoundPoisson(*TWEEDIE)
    capped = integrate.quad(frozen.sf, 0, 2, epsabs=1e-12)[0]
    assert D.Censored(d, high=2).mean.item() == pytest.approx(capped, 1e-9)
    positive = D.Hurdle(d, 0)
    assert positive.mean.item() == pytest.approx(1.5 / (1 - frozen.at_zero), 1e-12)
    assert positive.icdf(0.5).item() == pytest.approx(frozen.ppf(0.5 + frozen.at_zero / 2), 1e-9)


@pytest.mark.parametrize(
    "rates",
    [(0.01, 1e-9), *(pytest.param(r, marks=exhaustive) for r in [(3e3, 2e3), (2, 900), (60, 70)])],
)
def test_skellam_against_a_convolution(rates):
    d, counts = D.Skellam(*np.float64(rates)), np.arange(6000 if max(rates) > 1 else 100)
    first, second = (stats.poisson.logpmf(counts, rate) for rate in rates)
    centre, spread = round(rates[0] - rates[1]), math.ceil(sum(rates) ** 0.5)
    x = centre + np.arange(-14 * spread, 14 * spread + 1)
    log_mass = np.array(
        [
            special.logsumexp(first[k:] + second[: len(counts) - k])
            if k >= 0
            else special.logsumexp(first[:k] + second[-k:])
            for k in x
        ]
    )
    below = np.logaddexp.accumulate(log_mass)
    above = np.logaddexp.accumulate(log_mass[::-1])[::-1]
    some = np.arange(5, 24) * spread
    np.testing.assert_allclose(host(d.log_prob(x)), log_mass, 1e-11)
    np.testing.assert_allclose(host(d.log_cdf(x[some])), below[some], 1e-10, 1e-11)
    np.testing.assert_allclose(
        host(d.log_survival_function(x[some] - 1)), above[some], 1e-10, 1e-11
    )
    assert d.entropy.item() == pytest.approx(-np.exp(log_mass) @ log_mass, 1e-10)
    assert d.mode.item() == x[log_mass.argmax()]
    q = np.array([1e-20, 0.3, 1 - 1e-6])
    np.testing.assert_array_equal(host(d.icdf(q)), x[np.searchsorted(below, np.log(q))])
    assert host(d.icdf([0, 1])).tolist() == [-INF, INF]


def test_skellam_with_huge_rates():
    check(
        lambda *p: D.Skellam(*p).log_prob(3),
        lambda *p: exact.skellam_log_prob(3, *p),
        1e9,
        1.0001e9,
    )


@given(st.integers(0, 60).flatmap(lambda n: st.tuples(st.just(n), *[st.integers(0, n)] * 2)))
def test_hypergeometric_against_fractions(counts):
    total, successes, draws = counts
    with chainer.using_config("dtype", np.dtype("d")):
        d = D.Hypergeometric(*counts)
    x = host(d.enumerate_support()).astype(int)
    ways = [math.comb(successes, k) * math.comb(total - successes, draws - k) for k in x]
    assert all(ways)
    assert sum(ways) == math.comb(total, draws)
    mass = np.array([Fraction(w, sum(ways)) for w in ways])
    np.testing.assert_allclose(host(d.prob(x)), mass.astype(float), 1e-12)
    np.testing.assert_allclose(host(d.cdf(x)), mass.cumsum().astype(float), 1e-12)
    np.testing.assert_allclose(
        host(d.survival_function(x)), (1 - mass.cumsum()).astype(float), 1e-12
    )
    assert d.variance.item() == pytest.approx(float(mass @ (x - mass @ x) ** 2), 1e-12, 0)
    assert d.entropy.item() == pytest.approx(special.entr(mass.astype(float)).sum(), 1e-12, 0)
    assert mass[int(d.mode.item()) - x[0]] == mass.max()
    assert host(d.icdf([0, 1])).tolist() == [x[0], x[-1]]


@pytest.mark.parametrize(
    "counts",
    [(50, 1, 3), (10**9, 4000, 10**6), (400, 390, 380), (10**6, 3 * 10**5, 2000), (2, 1, 1)],
)
def test_hypergeometric_draws(counts):
    x = host(D.Hypergeometric(*counts).sample(100000, np.random.default_rng(0)))
    values = np.arange(x.min(), x.max() + 1)
    log_mass = stats.hypergeom.logpmf(values, *counts)
    found, expected = np.bincount((x - x.min()).astype(int)), len(x) * np.exp(log_mass)
    common = expected > 10
    assert stats.chi2.sf(((found - expected) ** 2 / expected)[common].sum(), common.sum()) > 1e-3


def test_discrete_uniform():
    d = D.DiscreteUniform([-2, 1, 4], [0, 3, 4])
    assert host(d.enumerate_support(False)).ravel().tolist() == list(range(-2, 5))
    np.testing.assert_allclose(host(d.prob(d.enumerate_support())).sum(0), 1, 1e-6)
    die = D.DiscreteUniform(1, 49)
    faces = np.arange(1, 50, dtype="f")
    np.testing.assert_array_equal(host(die.icdf(die.cdf(faces))), faces)
    far = D.DiscreteUniform(np.array(10**12), np.array(10**12 + 3))
    x = 10**12 + np.array([-1, 0, 3, 4])
    assert host(far.prob(x)).round(6).tolist() == [0, 0.25, 0.25, 0]
    np.testing.assert_allclose(
        host(chainprob.kl_divergence(d, D.DiscreteUniform(-1, 4))), [INF, *np.log([2, 6])], 1e-6
    )


@exhaustive
@pytest.mark.parametrize(
    ("family", "sources"),
    [
        (D.SkewNormal, [exact.signed(-8, 8)]),
        (D.InverseGaussian, [exact.decades(-8, 8), exact.decades(-8, 8)]),
        (D.AsymmetricLaplace, [lambda rng: 0, exact.SCALE, exact.decades(-8, 8)]),
        (D.GeneralizedNormal, [lambda rng: 0, exact.SCALE, exact.decades(-1, 6)]),
        (D.Gompertz, [exact.decades(-30, 12), exact.SCALE]),
        (D.Tweedie, [exact.decades(-3, 3), exact.decades(-2, 3), lambda rng: rng.uniform(1.01, 2)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_quantiles_bracket_their_level_at_extreme_parameters(family, sources):
    rng = np.random.default_rng(0)
    d = family(*(np.array([source(rng) for _ in range(200)], float) for source in sources))
    q = np.array([exact.probability(rng) for _ in range(200)])
    x = host(d.icdf(q))
    before, after = (x + side * (1e-13 * abs(x) + 1e-307) for side in (-1, 1))
    assert (host(d.cdf(before)) <= q * (1 + 1e-10)).all()
    assert (host(d.cdf(after)) >= q * (1 - 1e-10)).all()
    assert (host(d.survival_function(before)) >= (1 - q) * (1 - 1e-10)).all()
    assert (host(d.survival_function(after)) <= (1 - q) * (1 + 1e-10)).all()


def test_counts_below_zero_in_wrappers():
    frozen, x = stats.skellam(2, 3), np.arange(-4, 2)
    d = D.Truncated(D.Skellam(np.array(2.0), 3), -4, 1)
    mass = frozen.pmf(x) / frozen.pmf(x).sum()
    np.testing.assert_allclose(host(d.prob(x)), mass, 1e-12)
    assert d.mean.item() == pytest.approx(mass @ x, 1e-12)
    assert D.Hurdle(D.DiscreteUniform(-2, 2), 0.5).cdf(-1).item() == pytest.approx(0.25)


@exhaustive
@pytest.mark.parametrize(
    "d",
    [
        D.Tweedie(2, 1, 1.05),
        D.InverseGaussian(1, 0.5),
        D.SkewNormal(-30, 1, 2),
        D.GeneralizedNormal(0, 1, 0.7),
        GEV(0, 1, 0),
    ],
    ids=repr,
)
def test_conformance_at_less_usual_shapes(d):
    check_distribution(d, samples=4000)
