"""Small inputs on which other libraries give NaN or a wrong number. float32 unless said."""

import itertools

import chainer
import chainer.functions as F
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import chainprob
import chainprob.distributions as D
from chainprob.optimize import value_and_grad
from chainprob.testing import check_equivalent

from support import host, leaf, slopes

INF = np.inf


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: D.Poisson(0).log_prob(0), 0),
        (lambda: D.Geometric(1).log_prob(1), 0),
        (lambda: D.Gamma(1, 1).log_prob(0), 0),
        (lambda: D.Beta(1, 3).log_prob(0), 1.098612),
        (lambda: D.Geometric(0.75).log_prob(0), -INF),
        (lambda: D.Poisson(1).log_prob(1.5), -INF),
        (lambda: D.Dirichlet([2, 2]).log_prob([3, 3]), -INF),
        (lambda: D.Dirichlet([1, 3]).log_prob([0, 1]), 1.098612),
        (lambda: D.Exponential(3).cdf(-1), 0),
        (lambda: D.Laplace(0, 1).cdf(-20), 1.030577e-9),
        (lambda: D.Laplace(0, 1).icdf(1e-9), -20.03012),
        (lambda: D.TruncatedNormal(0, 1, 16, INF).log_prob(17), -13.72354),
        (lambda: D.Binomial(4e6, logit=-7).log_prob(3650), -5.024356),
        (lambda: D.Poisson(1e7).log_prob(1e7), -8.977986),
        (lambda: D.Binomial(2049, np.float16(1)).log_prob([2048, 2049]), np.array([-INF, 0])),
    ],
)
def test_values(compute, expected, cpu):
    check_equivalent(compute(), expected, rtol=2e-6)


def test_a_window_fifty_deviations_out(cpu):
    dist = D.TruncatedNormal(np.array(0.0), 1, -60, -50)
    check_equivalent(dist.log_prob(-51), -46.5875773938, rtol=1e-11)


AT_THE_EDGE = [
    (D.Poisson, [0], stats.poisson),
    (D.Geometric, [1], stats.geom),
    *[(D.Binomial, [n, p], stats.binom) for n in (0, 2) for p in (0, 1)],
    (D.NegativeBinomial, [2.5, 1], stats.nbinom),
    (D.BetaBinomial, [0, 2, 3], stats.betabinom),
    *[(D.Gamma, [k, 2], lambda k, theta: stats.gamma(k, 0, theta)) for k in (0.5, 1, 2)],
    *[(D.Weibull, [k, 2], lambda k, s: stats.weibull_min(k, 0, s)) for k in (0.5, 1, 2)],
    *[(D.Beta, list(ab), stats.beta) for ab in itertools.product((0.5, 1, 2), repeat=2)],
    *[(D.Kumaraswamy, [a, 1], stats.beta) for a in (0.5, 1, 2)],
    *[(D.Kumaraswamy, [1, b], stats.beta) for b in (0.5, 2)],
    *[
        (D.GeneralizedPareto, [0, -c, c], lambda m, s, c: stats.genpareto(c, m, s))
        for c in (-2, -1, -0.5)
    ],
    (D.FisherSnedecor, [2, 5], stats.f),
    (D.TruncatedNormal, [0, 1, 0, INF], lambda *_: stats.halfnorm()),
    (D.TruncatedNormal, [0, 1, -INF, INF], lambda *_: stats.norm()),
    (D.StudentT, [3, 0, 1], stats.t),
    (D.HalfCauchy, [1], lambda s: stats.halfcauchy(0, s)),
]


@pytest.mark.parametrize(("make", "values", "reference"), AT_THE_EDGE)
def test_the_ends_of_the_support_and_of_the_parameters(make, values, reference):
    leaves, x = [leaf(value, float) for value in values], np.array([-1.0, 0, 1, 2])
    dist, frozen = make(*leaves), reference(*values)
    density = frozen.logpmf if dist.domain.discrete else frozen.logpdf
    for method, exact in [
        ("log_prob", density),
        ("cdf", frozen.cdf),
        ("survival_function", frozen.sf),
    ]:
        value = getattr(dist, method)(x)
        with np.errstate(all="ignore"):
            check_equivalent(value, exact(x), rtol=1e-12, atol=1e-14, name=method)
        for gradient in slopes(value, *leaves, upstream=np.isfinite(host(value))):
            assert gradient is None or np.isfinite(gradient), method
    ends = host(dist.icdf([0, 0.5, 1]))
    assert ends[0] <= ends[1] <= ends[2]
    assert np.isfinite(host(dist.sample_and_log_prob(50, np.random.default_rng(0))[1])).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: D.Uniform(low=4096, high=4100),
        lambda: D.Uniform(loc=0.1, scale=0.7),
        lambda: D.Gamma(0.01, 1),
        lambda: D.Chisquare(0.002),
        lambda: D.InverseGamma(0.01, 1),
        lambda: D.Dirichlet([0.01] * 5),
        lambda: D.Beta(0.001, 0.001),
        lambda: D.Kumaraswamy(0.01, 0.01),
        lambda: D.FisherSnedecor(0.01, 0.01),
        lambda: D.StudentT(0.01),
        lambda: D.Pareto(1, 0.001),
        lambda: D.Weibull(0.01, 1),
        lambda: D.LogNormal(0, 300),
        lambda: D.GeneralizedPareto(0.1, 0.7, [-3, -0.9, 20]),
        lambda: D.TruncatedNormal(0, 1, [100, -0.001], [INF, 0.001]),
        lambda: D.ContinuousBernoulli(logit=[-1e4, 1e4]),
        lambda: D.NegativeBinomial(0.01, 0.01),
        lambda: D.BetaBinomial(5, 0.001, 0.001),
        lambda: D.DirichletMultinomial(5, [0.001] * 3),
    ],
)
def test_own_samples_score_finite(build, dtype):
    with chainer.using_config("dtype", np.dtype(dtype)):
        dist = build()
    x, log_prob = dist.sample_and_log_prob(3000, np.random.default_rng(0))
    assert x.dtype == dtype
    assert np.isfinite(host(log_prob)).all(), dist


@pytest.mark.parametrize(
    ("make", "values"),
    [
        (D.Poisson, [0]),
        (D.Geometric, [1]),
        (lambda p: D.Binomial(5, p), [0, 1]),
        (lambda logit: D.Binomial(5, logit=logit), [-INF, INF]),
        (lambda p: D.Multinomial(3, p), [0, 1]),
        (lambda logit: D.Multinomial(3, logit=logit), [-INF, 0]),
        (D.OneHotCategorical, [0, 1]),
    ],
)
def test_certain_outcomes_breed_no_nan(make, values):
    parameter = leaf(values)
    certain, spread = make(parameter), make(np.full(len(values), 0.5, np.float32))
    check_equivalent(certain.entropy, np.zeros(certain.batch_shape), atol=1e-12)
    divergences = [
        chainprob.kl_divergence(*pair) for pair in [(certain, spread), (spread, certain)]
    ]
    assert np.isfinite(host(divergences[0])).all()
    assert (host(divergences[1]) == INF).all()
    for value in certain.entropy, certain.variance, *divergences:
        assert np.isfinite(slopes(value, parameter)).all()


def test_a_unit_interval_at_the_limit_of_float32():
    _, log_prob = D.Uniform(low=4096, high=4097).sample_and_log_prob(
        50000, np.random.default_rng(0)
    )
    assert (host(log_prob) == 0).all()


def test_dirichlet_with_tiny_concentrations():
    x = host(D.Dirichlet([1e-4] * 3).sample(200_000, np.random.default_rng(0)))
    assert np.isfinite(x).all()
    assert (x.max(axis=1) > 0.9).mean() == pytest.approx(0.99956, abs=2e-4)


def test_a_dirichlet_factor_of_zero_outweighs_an_infinite_one(device):
    alpha = leaf([[0.5, 2, 1], [2, 0.5, 3], [0.5, 1, 2], [1, 1, 2]], device=device)
    x = leaf([0, 0, 1], device=device)
    value = D.Dirichlet(alpha).log_prob(x)
    check_equivalent(value, np.array([-INF, -INF, INF, np.log(6)]))
    gradients = slopes(value, alpha, x, upstream=[1, 1, 0, 0])
    check_equivalent(gradients, [np.zeros((4, 3)), np.zeros(3)])


def test_a_dirichlet_corner_still_shows_nan():
    dist = D.Dirichlet([[0.5, 2, 1], [0.5, 2, -1], [0.5, np.nan, 1]], validate_args=False)
    value = dist.log_prob([[[0, 0, 1]], [[0, 0, np.nan]]])
    check_equivalent(value, np.array([[-INF, np.nan, np.nan], [np.nan] * 3]))


@pytest.mark.parametrize("size", [1e-6, 1e-9])
def test_the_dirichlet_gradient_where_total_times_x_underflows(size):
    alpha, x = leaf([size] * 3), np.float32([1.2e-38, 1.2e-38, 1])
    wide = host(alpha).astype(float)
    expected = np.log(x.astype(float)) + special.digamma(wide.sum()) - special.digamma(wide)
    check_equivalent(slopes(D.Dirichlet(alpha).log_prob(x), alpha), [expected])


@pytest.mark.parametrize(
    "dist",
    [
        D.Dirichlet(np.ones((2, 3))),
        D.DirichletMultinomial(1, np.ones((2, 3))),
        D.Multinomial(1, logit=np.ones((2, 3))),
        D.OneHotCategorical(logit=np.ones((2, 3))),
    ],
)
def test_vectors_of_the_wrong_shape_are_named(dist):
    owner = f"{type(dist).__name__}.log_prob: "
    with pytest.raises(ValueError, match=owner + r".* event shape \(3,\), but has shape \(2,\)"):
        dist.log_prob([0, 1])
    with pytest.raises(ValueError, match=owner + r".* x \(4, 3\) .* batch shape \(2,\)"):
        dist.log_prob(np.ones((4, 3)))


def test_the_slope_of_the_f_density_at_zero():
    x, exact = leaf(0, float), stats.f(2, 5).logpdf
    expected = (exact(2e-7) - exact(1e-7)) / 1e-7
    check_equivalent(slopes(D.FisherSnedecor(2, leaf(5, float)).log_prob(x), x), [expected])


def test_von_mises_with_tiny_concentration():
    x = host(D.VonMises(0, 1e-6).sample(20000, np.random.default_rng(0)))
    assert stats.kstest(x, stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-3


def test_logsumexp_of_nothing():
    logsumexp = chainprob.functions.logsumexp
    assert logsumexp([-INF, -INF]).item() == -INF
    u = leaf([-INF, -INF, 1])
    check_equivalent(slopes(logsumexp(F.stack([logsumexp(u[:2]), u[2]])), u), [np.array([0, 0, 1])])


def test_variational_gamma_finds_the_conjugate_posterior():
    counts = np.array([3, 5, 4, 6, 2])[:, None]

    def negative_elbo(raw):
        posterior = D.Gamma(F.exp(raw[0]), F.exp(raw[1]) / F.exp(raw[0]))
        rate = posterior.rsample(2000, rng)
        likelihood = F.mean(F.sum(D.Poisson(rate).log_prob(counts), axis=0))
        return chainprob.kl_divergence(posterior, D.Gamma(2, 1)) - likelihood

    rng, raw = np.random.default_rng(0), leaf([1, 1])
    for step in range(150):
        (gradient,) = slopes(negative_elbo(raw), raw)
        raw.array -= np.clip(np.array([1, 0.03]) * gradient * min(1, 20 / (step + 1)), -0.5, 0.5)
    k, mean = np.exp(raw.array)
    check_equivalent([k, mean / k], [22, 1 / 6], rtol=0.03)


def maximise(log_likelihood, start):
    objective, unflatten, x0 = value_and_grad(lambda values: -log_likelihood(values), start)
    result = optimize.minimize(objective, x0, jac=True, method="BFGS", options={"gtol": 1e-6})
    return -result.fun, unflatten(result.x)


def design(frame):
    return np.column_stack([stats.zscore(frame.to_numpy(float)), np.ones(len(frame))])


def test_logistic_regression_on_spector():
    data = sm.datasets.spector.load_pandas()
    x = design(data.exog)
    best, _ = maximise(
        lambda w: F.sum(D.Bernoulli(logit=F.matmul(x, w)[:, 0]).log_prob(data.endog)),
        np.zeros((4, 1)),
    )
    assert best == pytest.approx(-12.889634, abs=1e-6)


def test_negative_binomial_regression_on_rand_hie():
    data = sm.datasets.randhie.load_pandas()
    x = design(data.exog)

    def log_likelihood(p):
        mean = F.exp(F.matmul(x, p["w"])[:, 0])
        dist = D.NegativeBinomial.from_mean_dispersion(mean, F.exp(p["log_alpha"]))
        return F.mean(dist.log_prob(data.endog))

    best, fitted = maximise(log_likelihood, {"w": np.zeros((x.shape[1], 1)), "log_alpha": 0.0})
    assert best * len(x) == pytest.approx(-43383.662077, abs=1e-5)
    assert np.exp(fitted["log_alpha"]) == pytest.approx(1.292953, abs=2e-5)


def derivative(function, x):
    near, far = (function(x * (1 + h)) - function(x * (1 - h)) for h in (1e-5, 2e-5))
    return (8 * near - far) / (12e-5 * x)


class Window:
    """A normal about 0 on [-1, 3]. SciPy's truncnorm loses digits when the scale is large."""

    def __init__(self, scale):
        def rise(x):
            return special.erf(x / scale / np.sqrt(2)) / 2

        mass = rise(3) - rise(-1)
        self.cdf = lambda x: (rise(x) - rise(-1)) / mass
        self.sf = lambda x: (rise(3) - rise(x)) / mass
        self.pdf = lambda x: stats.norm.pdf(x, 0, scale) / mass


def ratio_of_variances(df1, df2):
    """The F distribution. In SciPy 1.11 its own cdf rounds to 0 at tiny values."""
    return stats.betaprime(df1 / 2, df2 / 2, scale=df2 / df1)


SHAPES = np.repeat(10.0 ** np.arange(-2, 6), 25)


@pytest.mark.parametrize(
    ("make", "reference"),
    [
        (lambda k: D.Gamma(k, 1), stats.gamma),
        (D.Chisquare, stats.chi2),
        (lambda k: D.InverseGamma(k, 1), stats.invgamma),
        (lambda k: D.Beta(k, 1 + 2 * SHAPES), lambda k: stats.beta(k, 1 + 2 * SHAPES)),
        (lambda k: D.FisherSnedecor(k, 1 + SHAPES), lambda k: ratio_of_variances(k, 1 + SHAPES)),
        (D.StudentT, stats.t),
        (lambda k: D.TruncatedNormal(0, k, -1, 3), Window),
    ],
)
@pytest.mark.quick(when=lambda cpu: cpu == "numpy")
def test_pathwise_gradients_are_those_of_the_inverse_cdf(make, reference, cpu):
    shape = leaf(SHAPES, float)
    x = make(shape).rsample(rng=np.random.default_rng(0))
    (gradient,), x = slopes(x, shape), host(x)
    with np.errstate(all="ignore"):
        # At a fixed cdf, dx/dk = -(dF/dk) / density.
        lower = reference(SHAPES).cdf(x) < 0.5
        shift = derivative(
            lambda k: np.where(lower, -reference(k).cdf(x), reference(k).sf(x)), SHAPES
        )
        expected = shift / reference(SHAPES).pdf(x)
    kept = (abs(x) > 1e-100) & (abs(x) < 1e100)  # beyond that SciPy underflows
    assert kept.mean() > 0.85
    # The second term is the rounding in SciPy's cdf, as the finite difference magnifies it.
    noise = 1e-8 * np.maximum(abs(x[kept]), 1e-300) / SHAPES[kept]
    assert (abs(gradient[kept] - expected[kept]) <= 1e-6 * abs(expected[kept]) + noise).all()


def test_von_mises_pathwise_gradients_are_those_of_the_inverse_cdf(cpu):
    kappa, loc = leaf(SHAPES[::5], float), leaf(np.full(40, 3), float)
    x = D.VonMises(loc, kappa).rsample(rng=np.random.default_rng(0))
    assert (abs(host(x)) <= np.pi).all()
    expected = []
    for k, angle in zip(SHAPES[::5], np.angle(np.exp(1j * (host(x) - 3))), strict=True):
        s, w = (value * angle / 2 for value in np.polynomial.legendre.leggauss(80))
        s, gap = s + angle / 2, 1 - special.i1e(k) / special.i0e(k)
        fall = 2 * np.sin(s / 2) ** 2
        expected.append(-np.sum(w * (gap - fall) * np.exp(k * (2 * np.sin(angle / 2) ** 2 - fall))))
    check_equivalent(slopes(x, kappa, loc), [np.array(expected), np.ones(40)], rtol=1e-7)


def test_large_gamma_draws_are_shared_among_threads_without_repeats():
    k = np.array([0.3, 4.0])

    def draws():
        np.random.seed(0)
        return host(D.Gamma(k, 1).sample(60_000))

    levels = stats.gamma(k).cdf(draws())
    check_equivalent(draws(), draws(), rtol=0)
    assert len(np.unique(levels)) == levels.size
    assert all(stats.kstest(column, "uniform").pvalue > 1e-3 for column in levels.T)
