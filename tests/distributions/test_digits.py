"""Plain numbers and float64 data keep their digits: only a result is rounded to its dtype."""

import pickle

import chainer
import numpy as np
import pytest
from scipy import stats

import chainprob
import chainprob.distributions as D
import chainprob.transforms as T

from support import host, leaf, slopes
from support.cases import Case, call, every_family

TD = D.TransformedDistribution
ONE_ROUNDING = 1.3e-7
NEAR, LEVEL = 1e6 + 0.02, 1 - 1e-9
SCORE = stats.norm(1e6, 0.01).logpdf(NEAR)
LARGE, SMALL = np.array(1e6, "f"), np.array(2.0**-7, "f")


def check(found, expected, rtol=ONE_ROUNDING):
    assert found.dtype == np.float32
    np.testing.assert_allclose(host(found), expected, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize(
    "as_data", [np.array, np.float64, float, lambda x: chainer.Variable(np.array(x))]
)
def test_a_normal_of_plain_numbers(as_data, cpu):
    check(D.Normal(1e6, 0.01).log_prob(as_data(NEAR)), 1.686232, 1e-6)
    check(D.Normal(0, 1).icdf(as_data(LEVEL)), 5.997807, 1e-6)
    check(D.Normal(np.zeros((), "f"), 1).icdf(as_data(LEVEL)), 5.997807, 1e-6)


def random_walk(loc, scale):
    noise = D.MultivariateNormal([0], scale_tril=[[scale]])
    return D.LinearGaussianSSM(D.MultivariateNormal([loc], [[1e-30]]), [[1]], noise, [[1]], noise)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: D.Normal([0, 1e6], 0.01)[1], ()),
        (lambda: pickle.loads(pickle.dumps(D.Normal(1e6, 0.01))), ()),
        (lambda: D.Independent(D.Normal([1e6], 0.01), 1), (1,)),
        (lambda: D.MultivariateNormal([1e6], [[1e-4]]), (1,)),
        (lambda: D.MultivariateNormal([1e6], precision_matrix=[[1e4]]), (1,)),
        (lambda: D.LowRankMultivariateNormal([1e6], [[0.006]], [0.008**2]), (1,)),
        (lambda: D.MatrixNormal([[1e6]], [[1e-4]], [[1]]), (1, 1)),
        (lambda: TD(D.Normal(0, 1), T.Affine(1e6, 0.01)), ()),
        (lambda: TD(D.Normal(1e6 + 0.5, 0.01), T.Affine(0.5, 1).inv), ()),
        (lambda: D.HiddenMarkovModel([0], [[0]], D.Normal([1e6], 0.01)), (1,)),
        (lambda: random_walk(1e6, 0.01), (1, 1)),
        (lambda: D.Masked(D.Normal(1e6, 0.01), True), ()),
        (lambda: D.Censored(D.Normal(1e6, 0.01), high=1e6 + 0.03), ()),
        (lambda: D.Mixture(D.Categorical([0.3, 0.7]), [D.Normal(1e6, 0.01)] * 2), ()),
        (lambda: TD(D.Truncated(D.Normal(0, 1), -40, 40), T.Affine(1e6, 0.01)), ()),
    ],
)
def test_that_normal_in_other_forms(build, shape, device):
    check(build().log_prob(device.send(np.full(shape, NEAR))), SCORE)


def test_float32_arrays_beside_float64_data(device):
    loc, scale, x = leaf(LARGE, "f", device), leaf(SMALL, "f", device), leaf(NEAR, "d", device)
    z = (NEAR - 1e6) * 2**7
    score = D.Normal(loc, scale).log_prob(x)
    check(score, stats.norm(1e6, 2.0**-7).logpdf(NEAR))
    by_loc, by_scale, by_x = slopes(score, loc, scale, x)
    check(by_loc, z * 2**7)
    check(by_scale, (z * z - 1) * 2**7)
    assert by_x.dtype == np.float64
    check(T.Affine(loc, scale).inverse(x), z)
    check(slopes(T.Affine(loc, scale).inverse(x), scale)[0], -z * 2**7)
    check(TD(D.Normal(0, 1), T.Affine(loc, scale)).log_prob(x), host(score))
    check(T.Cdf(D.Normal(loc, scale))(x), stats.norm.cdf(z))


def test_a_score_that_overflows_has_no_gradient():
    loc = leaf(0)
    score = D.Normal(loc, 1).log_prob(np.array(1e30))
    assert (score.item(), slopes(score, loc)) == (-np.inf, [0])


def with_more_digits(case):
    """Parameters that float32 cannot hold."""
    for name, value in case.parameters.items():
        case.parameters[name] = value if case.family.parameters[name].count else value * (1 + 4e-8)
    case.x = host(case.family.make(**case.parameters).sample(2, np.random.default_rng(0)))
    return case


@every_family
def test_every_family_of_plain_numbers(family):
    case = with_more_digits(Case(family, (3,)))
    parameters = case.parameters
    plain = family.make(**{name: value.tolist() for name, value in parameters.items()})
    with chainer.using_config("dtype", np.dtype("float64")):
        exact = family.make(**parameters)
    for method in family.methods:
        data = case.data(method)
        expected = host(call(exact, method, data))
        if expected.dtype.kind == "f":
            check(call(plain, method, data), expected, 1e-5 if loose(family, method) else 2e-7)


def loose(family, method):
    """Results that are made of other results, each of which has been rounded."""
    return method in ("prob", "stddev") or family.name.startswith(("Hidden", "Independent"))


@every_family
def test_every_family_on_float64_data(family):
    case = Case(family, (3,))
    for method in [m for m in ("log_prob", "cdf", "icdf") if m in family.methods]:
        narrow, wide = case.leaves(np.float32), case.leaves()
        found, expected = (
            call(family.make(**v), method, case.data(method)) for v in (narrow, wide)
        )
        check(found, host(expected), 1e-5 if loose(family, method) else 2e-7)
        if method == "log_prob":
            for a, b in zip(
                slopes(found, *narrow.values()), slopes(expected, *wide.values()), strict=True
            ):
                assert (a is None and b is None) or np.allclose(a, b, 1e-4, 1e-5)


def test_moments_and_divergences_of_plain_numbers():
    check(D.Bernoulli(LEVEL).variance, LEVEL * (1 - LEVEL))
    check(D.Bernoulli(LEVEL).logit, np.log(LEVEL / (1 - LEVEL)))
    check(D.Binomial(10**9, LEVEL).log_prob(np.array(10**9)), 1e9 * np.log(LEVEL))
    gap = (NEAR - 1e6) ** 2 / 2e-4
    check(chainprob.kl_divergence(D.Normal(1e6, 0.01), D.Normal(NEAR, 0.01)), gap)
    p, q = (D.MultivariateNormal([loc], [[1e-4]]) for loc in (1e6, NEAR))
    check(chainprob.kl_divergence(p, q), gap)
    p, q = (D.Independent(D.Normal([loc], 0.01), 1) for loc in (1e6, NEAR))
    check(chainprob.cross_entropy(p, q), gap + stats.norm(0, 0.01).entropy(), 1e-6)


def test_wrappers_of_plain_numbers():
    near = D.Truncated(D.Normal(1e6, 0.01), low=1e6 - 0.01)
    check(near.log_prob(np.array([NEAR, 1e6 - 0.02])), [SCORE - stats.norm.logcdf(1), -np.inf])
    check(D.ZeroInflated(D.Poisson(1), p=LEVEL).log_prob(np.ones(())), np.log(1 - LEVEL) - 1)
    pair = D.MixtureSameFamily(D.Categorical([0.5, 0.5]), D.Normal([1e6, NEAR], 0.01))
    check(pair.variance, 2e-4)
    shifted = TD(D.Poisson(3), T.Affine(1e9, 1))
    check(shifted.log_prob(1e9 + np.array([2, 2.5])), stats.poisson(3).logpmf([2, 2.5]))
    check(shifted.cdf(np.array(1e9 + 2.5)), stats.poisson(3).cdf(2))
    check(shifted.log_interval_prob(1e9 + 1, 1e9 + 2), stats.poisson(3).logpmf(2))
    bins = D.Discretized(D.Logistic(1e8 + 0.3, 1))
    check(bins.log_prob(np.array(1e8)), np.log(np.diff(stats.logistic(0.3).cdf([-0.5, 0.5]))[0]))


@pytest.mark.parametrize("as_given", [float, lambda x: np.array(x, "f")])
@pytest.mark.parametrize("edge", [0.1, 0.7])
def test_a_censored_point_is_at_its_bound_in_either_dtype(edge, as_given):
    d = D.Censored(D.Normal(0, 1), high=as_given(edge))
    check(d.log_prob(np.array([edge, np.float32(edge)])), stats.norm.logsf(edge), 1e-6)


def test_posteriors_of_plain_numbers():
    joint = D.MultivariateNormal([1e6 + 0.01, 0], [[1e-4, 1e-4], [1e-4, 2e-4]])
    check(joint.condition([0], np.array([NEAR])).mean, [0.01])
    noise = D.MultivariateNormal([0], [[1]])
    model = D.LinearGaussianSSM(
        noise, [[1]], noise, [[1]], D.MultivariateNormal([1e6 + 0.01], [[1]])
    )
    for method in (model.filter, model.smooth):
        check(method(np.array([[NEAR]])).mean, [[0.005]])


def test_numbers_that_are_valid_only_in_float64():
    minute = pickle.loads(pickle.dumps(D.Uniform(1.7e9, 1.7e9 + 60)))
    check(minute.log_prob(1.7e9 + np.array([-1, 30, 61])), [-np.inf, -np.log(60), -np.inf])
    check(minute.cdf(np.array(1.7e9, "f")), 0)
    check(minute.variance, 300)
    check(chainprob.kl_divergence(minute, D.Uniform(np.array(0, "f"), 2e9)), np.log(2e9 / 60))
    with pytest.raises(ValueError, match=r"cannot draw float32 samples.*chainer\.config\.dtype"):
        minute.sample()


def test_what_is_valid_within_float32_rounding_stays_valid():
    third, lopsided = [0.33333] * 3, [[1, 0.5], [0.5001, 1]]
    for as_given in (list, np.float32):
        check(D.Categorical(as_given(third)).log_prob(np.array(1.0)), -np.log(3), 1e-4)
        normal = D.MultivariateNormal([0, 0], as_given(lopsided))
        check(normal.log_prob(np.ones(2)), host(normal.log_prob(np.ones(2, "f"))), 1e-5)
    check(D.Bernoulli(1 + 1e-12).log_prob(np.ones(())), 0)
    check(D.Dirichlet([1, 1, 1]).log_prob(np.array(third)), np.log(2), 1e-4)


def test_what_is_not_valid_stays_nan():
    options = {"validate_args": False}
    assert np.isnan(D.Categorical([0.3, 0.3], **options).log_prob(np.zeros(())).item())
    normal = D.MultivariateNormal([0, 0], [[1, 0], [0.5, 1]], **options)
    assert np.isnan(normal.log_prob(np.ones(2)).item())


@pytest.mark.parametrize("as_given", [float, lambda x: np.array(x, "f")])
@pytest.mark.parametrize(
    "build",
    [
        D.Delta,
        lambda c: D.Pareto(c, 1e9),
        lambda c: D.Independent(D.Pareto(c, [1e9]), 1),
        lambda c: TD(D.Binomial(4, 0.5), T.Affine(0, c)),
    ],
)
def test_draws_score_the_same_in_float64(build, as_given):
    for edge in (0.1, 0.7):  # one rounds up, and one down
        d = build(as_given(edge))
        x = host(d.sample(20, np.random.default_rng(0)))
        assert np.isfinite(host(d.log_prob(x.astype("d")))).all()
        if d.domain.discrete or isinstance(d, D.Delta):
            check(d.cdf(x.astype("d")), host(d.cdf(x)), 1e-6)


def test_a_point_is_not_rounded_into_the_support():
    assert D.Uniform(0, 1).log_prob(np.array(1 + 1e-9)).item() == -np.inf
    assert D.Poisson(3).log_prob(np.array(2 + 1e-9)).item() == -np.inf
    assert D.Binomial(1e9, np.array(0.5, "f")).log_prob(np.array(1e9 + 1)).item() == -np.inf


@pytest.mark.parametrize("as_data", [float, np.float32, np.float64])
@pytest.mark.parametrize(
    "build",
    [
        lambda p: D.Poisson(20 * p),
        lambda p: D.Binomial(30, p),
        D.Geometric,
        D.Bernoulli,
        lambda p: D.Bernoulli(logit=p),
    ],
)
def test_icdf_undoes_the_cdf_of_a_count(build, as_data):
    for p in np.linspace(0.11, 0.87, 9).tolist():
        d = build(p)
        k = 0 if isinstance(d, D.Bernoulli) else d.mode.item()
        level = d.cdf(as_data(k))
        assert d.icdf(level).item() == d.icdf(level.item()).item() == k


@pytest.mark.parametrize("dtype", ["e", "f", "d"])
@pytest.mark.parametrize("given", ["p", "logit"])
def test_straight_through_one_hot_data(given, dtype, device):
    p = np.array([0.25, 0.75, 0])
    with np.errstate(divide="ignore"):
        d = D.OneHotCategorical(**{given: leaf(p if given == "p" else np.log(p), "f", device)})
    soft = leaf(np.random.default_rng(0).dirichlet([1, 1, 1], 50), dtype, device)
    x = device.send(np.array([0, 1, 0], dtype)) + soft - soft.array
    assert (host(x)[:, 1] != 1).any()
    for data in (x, x.array):
        check(d.log_prob(data), np.log(0.75), 1e-6)
    check(slopes(d.log_prob(x), soft)[0][0, :2].astype("f"), np.log(p[:2]), 1e-3)
    assert host(d.domain.check(x)).all()
    assert (host(d.log_prob(x * 0.99)) == -np.inf).all()


def test_one_hot_data_within_rounding():
    check(D.OneHotCategorical([0.25, 0.75]).log_prob([0, 1 - 6e-8]), -0.2876821, 1e-6)
    check(D.OneHotCategorical(logit=[-1e9, 0]).log_prob(leaf([1e-7, 1])), 0)
