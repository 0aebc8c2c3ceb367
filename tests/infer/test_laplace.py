"""Estimates and standard errors against statsmodels, SciPy and closed forms."""

import pickle

import chainer.functions as F
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_hess

import chainprob.distributions as D
from chainprob import constraints, infer

POSITIVE = constraints.positive
X = sm.add_constant(np.random.default_rng(0).normal(size=(400, 2)) * [1, 300])
ETA = X @ [0.5, 0.8, -0.002]
ZEROS = np.zeros(3)


def linear(beta, x=X):
    return F.matmul(x, beta[:, None])[:, 0]


def assert_like(fit, theirs):
    estimates, errors = (np.hstack(list(x.values())) for x in (fit.estimates, fit.standard_errors))
    assert_allclose((estimates - theirs.params) / errors, 0, atol=1e-5)
    assert_allclose(errors, theirs.bse, rtol=1e-4)
    assert_allclose(
        fit.covariance / np.outer(errors, errors),
        theirs.cov_params() / np.outer(errors, errors),
        atol=2e-4,
    )
    assert fit.log_density == pytest.approx(theirs.llf, abs=1e-7)


def test_logistic_regression():
    y = np.random.default_rng(1).random(len(X)) < special.expit(ETA)
    fit = infer.laplace(
        lambda p: F.sum(D.Bernoulli(logit=linear(p["b"])).log_prob(y)), {"b": ZEROS}
    )
    theirs = sm.Logit(y, X).fit(disp=False)
    assert_like(fit, theirs)
    assert_allclose(np.transpose(fit.interval(0.9)["b"]), theirs.conf_int(0.1), rtol=1e-5)
    assert fit.names == ["b[0]", "b[1]", "b[2]"]
    assert f"{theirs.params[1]:.4g}" in str(fit).splitlines()[2]


def test_negative_binomial_regression():
    y = np.random.default_rng(1).negative_binomial(2, 2 / (2 + np.exp(ETA)))

    def log_likelihood(p):
        logit = -F.log(p["alpha"]) - linear(p["b"])
        return F.sum(D.NegativeBinomial(1 / p["alpha"], logit=logit).log_prob(y))

    fit = infer.laplace(log_likelihood, {"b": ZEROS, "alpha": 1}, {"alpha": POSITIVE})
    start = [0.5, 0.8, -0.002, 0.5]
    assert_like(fit, sm.NegativeBinomial(y, X).fit(start, method="newton", disp=False))


def test_ordinal_regression():
    x = X[:, 1:] / [1, 300]
    y = np.digitize(ETA + np.random.default_rng(1).logistic(size=len(X)), [-1, 0.5, 2])
    fit = infer.laplace(
        lambda p: F.sum(D.OrderedLogistic(linear(p["b"], x), p["cuts"]).log_prob(y)),
        {"b": [0, 0], "cuts": [-1, 0, 1]},
        {"cuts": constraints.increasing},
    )
    theirs = OrderedModel(y, x, distr="logit").fit(method="newton", disp=False)
    # Its thresholds are the first one, and the logarithms of the gaps.
    slopes = np.eye(5)
    slopes[2:, 2:] = np.tril(np.tile([1, *np.exp(theirs.params[3:])], (3, 1)))
    assert_allclose(fit.estimates["b"], theirs.params[:2], atol=1e-6)
    cuts = theirs.model.transform_threshold_params(theirs.params)[1:-1]
    assert_allclose(fit.estimates["cuts"], cuts, atol=1e-6)
    assert_allclose(fit.covariance, slopes @ theirs.cov_params() @ slopes.T, atol=1e-6)


def test_zero_inflated_regression():
    rng, x = np.random.default_rng(1), X / [1, 1, 300]
    y = rng.poisson(np.exp(ETA)) * (rng.random(len(X)) > 0.3)

    def log_likelihood(p):
        counts = D.Poisson(F.exp(linear(p["b"], x)))
        return F.sum(D.ZeroInflated(counts, logit=p["gate"]).log_prob(y))

    fit, model = (
        infer.laplace(log_likelihood, {"gate": 0, "b": ZEROS}),
        sm.ZeroInflatedPoisson(y, x),
    )
    theirs = model.fit(method="bfgs", gtol=1e-9, maxiter=500, disp=False)
    assert_allclose(np.hstack(list(fit.estimates.values())), theirs.params, atol=1e-6)
    # Its own Hessian leaves out the terms between gate and counts, so its bse is up to 8% too low.
    curvature = -approx_hess(theirs.params, model.loglike)
    assert_allclose(fit.covariance, np.linalg.inv(curvature), rtol=1e-4, atol=1e-8)


def test_censored_weibull():
    times = np.minimum(stats.weibull_min(1.7, scale=900).rvs(150, random_state=0), 1000)
    fit = infer.laplace(
        lambda p: F.sum(D.Censored(D.Weibull(**p), high=1000).log_prob(times)),
        {"k": 1, "scale": 100},
        {"k": POSITIVE, "scale": POSITIVE},
    )
    k, _, scale = stats.weibull_min.fit(
        stats.CensoredData.right_censored(times, times == 1000), floc=0
    )
    assert_allclose(list(fit.estimates.values()), [k, scale], rtol=1e-4)

    def reference(p):
        law = stats.weibull_min(p[0], scale=p[1])
        return np.where(times == 1000, law.logsf(times), law.logpdf(times)).sum()

    assert_allclose(fit.covariance, np.linalg.inv(-approx_hess([k, scale], reference)), rtol=1e-3)


@settings(max_examples=5)
@given(seed=st.integers(0, 1000), log_unit=st.integers(-6, 6))
def test_a_normal_is_its_own_approximation(seed, log_unit):
    rng, units = np.random.default_rng(seed), 10.0 ** np.array([0, log_unit, -log_unit / 2])
    loc, root = rng.normal(size=3) * units, rng.normal(size=(3, 5)) * units[:, None]
    normal = D.MultivariateNormal(loc, root @ root.T)
    fit = infer.laplace(lambda p: normal.log_prob(p["x"]) + 3, {"x": ZEROS})
    assert_allclose(fit.estimates["x"] / units, loc / units, atol=1e-6)
    assert_allclose(fit.covariance, root @ root.T, rtol=1e-7)
    assert fit.log_evidence == pytest.approx(3, abs=1e-8)


def test_the_jacobian_moves_the_mode_and_draws_obey_the_constraint():
    def fit(jacobian):
        return infer.laplace(
            lambda p: D.LogNormal(1, 0.5).log_prob(p["x"]),
            {"x": 1},
            {"x": POSITIVE},
            jacobian=jacobian,
        )

    assert fit(False).estimates["x"] == pytest.approx(np.exp(0.75))
    exact, law = pickle.loads(pickle.dumps(fit(True))), stats.lognorm(0.5, scale=np.e)
    assert (exact.estimates["x"], exact.log_evidence) == pytest.approx((np.e, 0), abs=1e-7)
    assert exact.interval()["x"] == pytest.approx(law.interval(0.95))
    assert stats.kstest(exact.sample(2000, np.random.default_rng(0))["x"], law.cdf).pvalue > 0.01


def test_shares_and_directions():
    counts, pull = np.array([30, 50, 120]), np.array([0, 300, -400.0])
    fit = infer.laplace(
        lambda p: D.Multinomial(200, p["p"]).log_prob(counts),
        {"p": np.ones(3) / 3},
        {"p": constraints.simplex},
    )
    p = counts / 200
    assert_allclose(fit.covariance, (np.diag(p) - np.outer(p, p)) / 200, rtol=1e-6)
    fit = infer.laplace(
        lambda p: F.sum(p["u"] * pull), {"u": [1, 0, 0]}, {"u": constraints.unit_vector}
    )
    assert_allclose(fit.estimates["u"], pull / 500, atol=1e-7)
    assert_allclose(fit.covariance, (np.eye(3) - np.outer(pull, pull) / 500**2) / 500, atol=1e-9)
    assert fit.log_evidence == pytest.approx(500 + np.log(2 * np.pi / 500))


def test_an_error_that_is_a_tiny_share_of_its_estimate():
    data = np.random.default_rng(0).normal(1e6, 1e-4, 4000)
    fit = infer.laplace(
        lambda p: F.sum(D.Normal(**p).log_prob(data)), {"loc": 0, "scale": 1}, {"scale": POSITIVE}
    )
    assert fit.standard_errors["loc"] == pytest.approx(data.std() / 4000**0.5, rel=1e-4)


def test_a_model_that_cannot_be_recorded():
    fit = infer.laplace(lambda p: -((p["x"] - 2) ** 2) * (1 + (p["x"].item() > 9)), {"x": 0})
    assert (fit.estimates["x"], fit.standard_errors["x"]) == pytest.approx((2, 0.5**0.5))


def near(x, *data):
    return F.sum(D.Normal(x, 1).log_prob(data))


@pytest.mark.parametrize(
    ("names", "log_density", "constrained"),
    [
        (r"moves a, b\.", lambda a, b, c: near(a + 1000 * b, 1, 2) + near(c, 0), ""),
        (r"moves a, c\.", lambda a, b, c: near(a * c, 2) + near(b, 0), ""),
        (r"moves b\.", lambda a, b, c: near(a, 1) + near(c, 0), ""),
        (  # a variance of 0
            r"moves c\.",
            lambda a, b, c: F.sum(D.Normal(a, F.sqrt(1 + c)).log_prob([0, 0.1])) + near(b, 0),
            "c",
        ),
        (  # perfect separation
            r"(moves|with) b\.",
            lambda a, b, c: near(a, 0) + near(c, 0) + D.Bernoulli(logit=b).log_prob(1),
            "",
        ),
        (r"(moves|with) b\.", lambda a, b, c: near(a, 0) + near(c, 0) - abs(b), ""),
        (r"no mode.* with c\.", lambda a, b, c: near(a, 0) + near(b, 0) + c, ""),
    ],
)
def test_a_flat_direction_is_named(names, log_density, constrained):
    with pytest.raises(ValueError, match=names):
        infer.laplace(
            lambda p: log_density(**p),
            dict.fromkeys("abc", 1),
            dict.fromkeys(constrained, POSITIVE),
        )
