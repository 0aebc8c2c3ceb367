"""Draws against exact posteriors, and what happens when things go wrong."""

import importlib
import itertools
import os
import signal
import sys
import warnings

import arviz
import chainer
import chainer.functions as F
import numpy as np
import pandas as pd
import pytest
from chainer.utils.type_check import InvalidType
from scipy import special, stats

import chainprob.distributions as D
from chainprob import constraints, infer
from chainprob import transforms as T
from chainprob._jit.plan import Plan
from chainprob.contraction import einsum

EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
POSITIVE = constraints.positive


def sample(log_density, start, given=None, **options):
    """Warnings about the draws are collected in the result, for the tests that are about them."""
    options = {"seed": 0, "progress": False, "chains": 2, "warmup": 400, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", infer.InferenceWarning)
        fit = infer.nuts(log_density, start, given, **options)
    assert {warning.filename for warning in caught} <= {__file__}
    return fit, "\n".join(str(warning.message) for warning in caught)


def assert_moments(draws, mean, stddev):
    """Within 4.5 Monte Carlo standard errors, which must themselves be small."""
    draws = np.asarray(draws).reshape(*draws.shape[:2], -1)
    mean, stddev = (np.broadcast_to(np.ravel(x), draws.shape[2]) for x in (mean, stddev))
    for x, centre, spread in zip(np.moveaxis(draws, 2, 0), mean, stddev, strict=True):
        for values, expected in (x - centre, 0), ((x - centre) ** 2, spread**2):
            size = float(arviz.ess(values, method="mean"))
            assert size > 150
            assert values.mean() == pytest.approx(expected, abs=4.5 * values.std() / size**0.5)


def standard(p):
    return F.sum(D.Normal(0, 1).log_prob(p["x"]))


def test_conjugate_posteriors():
    counts, rates = np.array([7, 0, 2]), np.array([3, 5, 4])
    points = np.random.default_rng(0).multivariate_normal([0, 0], [[2, 1], [1, 1]], 12)

    def log_density(p):
        assert chainer.get_dtype() == p["rate"].dtype == np.float64
        terms = [
            D.Gamma(2, 1).log_prob(p["rate"]),
            D.Poisson(p["rate"]).log_prob(rates),
            D.Beta(1, 3).log_prob(p["chance"]),
            D.Binomial(10, p["chance"]).log_prob(9),
            D.Dirichlet([1, 1, 2]).log_prob(p["shares"]),
            D.Multinomial(9, p["shares"]).log_prob(counts),
            D.InverseWishart(6, np.eye(2)).log_prob(p["cov"]),
            D.MultivariateNormal([0, 0], p["cov"]).log_prob(points),
        ]
        return sum(map(F.sum, terms))

    start = {"rate": 1, "chance": np.float32(0.5), "shares": [0.3, 0.3, 0.4], "cov": np.eye(2)}
    given = {"rate": T.Softplus(), "chance": constraints.unit_interval}
    given |= {"shares": constraints.simplex, "cov": constraints.positive_definite}
    fit, warned = sample(log_density, start, given, draws=2000)
    assert not warned
    assert list(fit.posterior) == list(start)
    assert fit.posterior["cov"].shape == (2, 2000, 2, 2)
    exact = {
        "rate": stats.gamma(14, scale=1 / 4),
        "chance": stats.beta(10, 4),
        "shares": stats.dirichlet([8, 1, 4]),
        "cov": stats.invwishart(18, np.eye(2) + points.T @ points),
    }
    for name, law in exact.items():
        assert_moments(fit.posterior[name].values, law.mean(), np.sqrt(law.var()))


@pytest.mark.exhaustive
def test_the_constraints_of_models():
    def log_density(p):
        terms = D.Normal(0, 1).log_prob(p["effects"]), D.Exponential(1).log_prob(p["ordered"])
        return sum(map(F.sum, terms)) + 4 * p["direction"][2]  # and flat over correlations

    start = {"effects": np.zeros(4), "ordered": [1, 2], "direction": [1, 0, 0], "r": np.eye(3)}
    kinds = "zero_sum", "positive_increasing", "unit_vector", "correlation"
    given = {name: getattr(constraints, kind) for name, kind in zip(start, kinds, strict=True)}
    posterior = sample(log_density, start, given, draws=3000)[0].posterior
    assert all(given[name].check(posterior[name].values).all() for name in start)
    assert_moments(posterior["effects"].values, 0, 0.75**0.5)
    assert_moments(posterior["ordered"].values, [0.5, 1.5], [0.5, 1.25**0.5])
    height = 1 / np.tanh(4) - 1 / 4
    assert_moments(
        posterior["direction"].values[..., 2], height, (1 - height / 2 - height**2) ** 0.5
    )
    assert_moments(posterior["r"].values[..., [1, 2, 2], [0, 0, 1]], 0, 0.5)


def hyperprior(p):
    return D.Normal(0, 5).log_prob(p["mu"]) + D.HalfCauchy(5).log_prob(p["tau"])


def test_eight_schools_from_draws_to_predictions():
    def likelihood(p):
        return D.Normal(p["mu"] + p["tau"] * p["z"], ERRORS)

    def log_density(p):
        return hyperprior(p) + F.sum(
            D.Normal(0, 1).log_prob(p["z"]) + likelihood(p).log_prob(EFFECTS)
        )

    fit, warned = sample(
        log_density,
        {"mu": 0, "tau": 1, "z": pd.Series(np.zeros(8))},
        {"tau": POSITIVE},
        chains=4,
        derived=lambda p: {"theta": likelihood(p).mean, "is_large": p["tau"].array > 5},
        log_likelihood=lambda p: likelihood(p).log_prob(EFFECTS),
        coords={"school": pd.Index(list("ABCDEFGH"))},
        dims={"z": "school", "theta": ["school"], "y": "school"},
    )
    assert "R-hat" not in warned
    mu, tau, z, theta = (fit.posterior[name].values for name in ("mu", "tau", "z", "theta"))
    assert_moments(mu, 4.41, 3.31)
    assert_moments(tau, 3.60, 3.20)
    np.testing.assert_allclose(theta, mu[..., None] + tau[..., None] * z, atol=1e-12)
    np.testing.assert_array_equal(fit.posterior["is_large"], tau > 5)
    np.testing.assert_allclose(fit.log_likelihood["y"], stats.norm.logpdf(EFFECTS, theta, ERRORS))
    assert "theta[H]" in arviz.summary(fit).index
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # eight observations are too few for its own diagnostics
        assert "-30." in str(arviz.loo(fit))

    checked, again = (
        infer.predictive(likelihood, fit, seed=1, observed=list(EFFECTS), dims={"y": "school"})
        for _ in range(2)
    )
    new = checked.posterior_predictive["y"]
    assert_moments((new.values - theta) / ERRORS, 0, 1)
    assert new.equals(again.posterior_predictive["y"])
    assert checked.observed_data["y"].sel(school="C") == -3
    assert not hasattr(fit, "posterior_predictive")


def test_the_centred_form_warns_of_divergences():
    def log_density(p):
        theta = p["theta"]
        terms = D.Normal(p["mu"], p["tau"]).log_prob(theta) + D.Normal(theta, ERRORS).log_prob(
            EFFECTS
        )
        return hyperprior(p) + F.sum(terms)

    _, warned = sample(log_density, {"mu": 0, "tau": 1, "theta": np.zeros(8)}, {"tau": POSITIVE})
    assert "divergence" in warned
    assert "target_accept" in warned


SERIES = np.array([0.1, 2.2, 1.9, -0.3, 2.6, 0.4])
LOG_MOVES = np.log([[0.8, 0.2], [0.3, 0.7]])
LOG_HALVES = np.log([0.5, 0.5])


def states(x):
    return D.Normal(x * np.array([0.0, 1.0]), 1)


def mixed(x):
    return np.log(0.5 * stats.norm.pdf(SERIES, [[0], [x]]).sum(axis=0)).sum()


def hidden(x):
    forward = LOG_HALVES + stats.norm.logpdf(SERIES[0], [0, x])
    for y in SERIES[1:]:
        forward = special.logsumexp(forward[:, None] + LOG_MOVES, 0) + stats.norm.logpdf(y, [0, x])
    return special.logsumexp(forward)


def walk(x):
    one = np.eye(1)
    noise = D.MultivariateNormal([0], one)
    first = D.MultivariateNormal(F.reshape(x, (1,)), one)
    return D.LinearGaussianSSM(first, one, noise, one, noise).log_prob(SERIES[:, None])


STEPS = np.arange(1, 7)
SUMS = {
    "mixture": (
        lambda x: F.sum(D.MixtureSameFamily(D.Categorical([0.5, 0.5]), states(x)).log_prob(SERIES)),
        mixed,
    ),
    "einsum": (
        lambda x: F.sum(einsum("k,tk->t", LOG_HALVES, states(x).log_prob(SERIES[:, None]))),
        mixed,
    ),
    "HMM": (
        lambda x: D.HiddenMarkovModel(LOG_HALVES, LOG_MOVES, states(x)).log_prob(SERIES),
        hidden,
    ),
    "Kalman": (
        walk,
        lambda x: stats.multivariate_normal.logpdf(
            SERIES - x, cov=np.minimum.outer(STEPS, STEPS) + np.eye(6)
        ),
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SUMS)
def test_sums_over_hidden_states(name):
    ours, reference = SUMS[name]
    fit, warned = sample(lambda p: standard(p) + ours(p["x"]), {"x": 1}, draws=2000)
    assert "recorded" not in warned
    grid = np.linspace(-6, 6, 241)
    weights = special.softmax([reference(x) - x * x / 2 for x in grid])
    mean = weights @ grid
    assert_moments(fit.posterior["x"].values, mean, (weights @ (grid - mean) ** 2) ** 0.5)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_seed_repeats_on_any_number_of_threads(monkeypatch, is_native):
    if not is_native:
        monkeypatch.setattr("chainprob._jit.VectorGradient.callback", lambda *_: None)
        monkeypatch.setattr("chainprob.infer._chains._WORTH_A_THREAD", 0)

    def draws(seed):
        return sample(standard, {"x": [0, 0]}, seed=seed, draws=50)[0].posterior["x"].values

    first = draws(1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    np.testing.assert_array_equal(draws(1), first)
    assert not np.isin(draws(2), first).any()
    assert not np.isin(first[0], first[1]).any()
    np.testing.assert_array_equal(*((np.random.seed(3), draws(None))[1] for _ in range(2)))


@pytest.mark.parametrize(
    "wall",
    [
        lambda x: 0 * D.Normal(0, x).log_prob(0),  # raises
        lambda x: 0 * F.log(x),  # NaN
        lambda x: D.Uniform(0, 50).log_prob(x),  # -inf
    ],
)
def test_an_invalid_point_is_a_divergence(wall):
    eager = []

    def log_density(p):
        eager.extend([p["x"].item()] if type(p["x"].array) is np.ndarray else [])
        return standard(p) + wall(p["x"])

    fit, warned = sample(log_density, {"x": 0.01}, draws=4000)
    assert sum(x > 0 for x in eager) < 10  # valid points stay in machine code, on every thread
    assert "divergence" in warned
    assert_moments(fit.posterior["x"].values, stats.halfnorm.mean(), stats.halfnorm.std())


def test_debug_mode_runs_eagerly_and_survives_a_nan():
    with chainer.using_config("debug", True):
        options = {"chains": 1, "warmup": 30, "draws": 30}
        fit, warned = sample(lambda p: standard(p) + 0 * F.log(p["x"]), {"x": 1}, **options)
    assert (fit.posterior["x"] > 0).all()
    assert "recorded" not in warned


def test_a_prior_that_was_built_in_float32():
    prior = D.Normal(0, 1)
    with pytest.raises(InvalidType, match="Build priors inside log_density"):
        infer.nuts(lambda p: prior.log_prob(p["x"]) + standard(p), {"x": 0})


def test_python_is_not_entered_for_each_gradient():
    entered = []

    def log_density(p):
        entered.append(0)
        return standard(p)

    with pytest.MonkeyPatch.context() as patch:
        run = Plan.run
        patch.setattr(Plan, "run", lambda *args: entered.append(0) or run(*args))
        fit = sample(log_density, {"x": np.zeros(3)})[0]
    assert len(entered) < 50 < 4000 < fit.sample_stats["n_steps"].sum()


@pytest.mark.exhaustive
def test_a_posterior_that_lies_off_the_path_of_its_start():
    calls = []

    def log_density(p):
        calls.append(0)
        # The shares underflow in the posterior alone, and the map then takes its careful branch.
        shares = F.log_softmax(F.stack([0 * p["x"], 0 * p["x"], -p["x"]]), 0)
        free = T.transform_to(constraints.log_simplex).inverse(shares)
        return D.Normal(300, 1).log_prob(p["x"]) + 0 * F.sum(free)

    first, again = (sample(log_density, {"x": 0})[0].posterior["x"].values for _ in range(2))
    assert_moments(first, 300, 1)
    np.testing.assert_array_equal(first, again)
    assert 600 < len(calls) < 1500


def test_a_model_that_cannot_be_recorded_says_why():
    def log_density(p):
        return standard(p) if p["x"].item() < 100 else -p["x"]

    fit, warned = sample(log_density, {"x": 0}, chains=1, warmup=100, draws=100)
    assert "cannot be recorded" in warned
    assert 'p["x"].item()' in warned
    assert 0.6 < fit.posterior["x"].std() < 1.5


def test_chains_that_disagree_or_crawl():
    def two_peaks(p):
        return F.logsumexp(D.Normal([-0.3, 0.3], 0.02).log_prob(p["x"][1])) - p["x"][0] ** 2

    warned = sample(two_peaks, {"x": [0, 0]}, chains=8, draws=500)[1]
    assert "disagree on x[1]: R-hat" in warned
    assert "effective sample size of x[1] is" in warned
    assert "max_depth=1" in sample(standard, {"x": np.zeros(30)}, max_depth=1, draws=50)[1]


def test_draws_that_round_onto_a_bound():
    given = {"x": constraints.unit_interval}
    assert (
        "nearer to its bound"
        in sample(lambda p: D.Beta(2, 0.01).log_prob(p["x"]), {"x": 0.5}, given)[1]
    )


class Counted(chainer.FunctionNode):
    """Runs in Python at every gradient, and acts on the 3000th."""

    def __init__(self, calls, action):
        self.act = lambda: next(calls) != 3000 or action()

    def forward(self, inputs):
        self.act()
        return (inputs[0].copy(),)

    def backward(self, indexes, gradients):
        return gradients


def acting(action):
    calls = itertools.count()  # which two threads can share
    return lambda p: Counted(calls, action).apply([standard(p)])[0]


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_returns_the_draws_so_far():
    fit, warned = sample(acting(interrupt), {"x": 0}, warmup=50, draws=10**5, chains=3)
    assert "was stopped" in warned
    assert 50 < fit.posterior.sizes["draw"] == fit.sample_stats.sizes["draw"] < 10**5
    assert np.isfinite(fit.posterior["x"]).all()
    with pytest.raises(KeyboardInterrupt, match="warm-up"):
        sample(acting(interrupt), {"x": 0}, warmup=10**5)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_stops_machine_code_too():
    refusals = itertools.count()

    def log_density(p):  # only the points beyond the wall at 0 reach Python
        if type(p["x"].array) is np.ndarray and p["x"].array < 0 and next(refusals) == 300:
            interrupt()
        return standard(p) + 0 * D.Normal(0, p["x"]).log_prob(0)

    fit, warned = sample(log_density, {"x": 2}, warmup=20, draws=10**5)
    assert "was stopped" in warned
    assert "recorded" not in warned
    assert (fit.posterior["x"] > 0).all()


def test_a_bug_in_the_model_is_raised():
    with pytest.raises(KeyError, match="typo"):
        sample(acting(lambda: {}["typo"]), {"x": 0}, draws=10**5)


class Reversed(T.Affine):
    def forward(self, x):
        return x[::-1]


def scaled(p):
    return D.Normal(p["loc"], p["scale"]).log_prob(1)


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (
            ValueError,
            r"start\['x'\] .* x\[1\] is -2",
            (standard, {"x": [1, -2]}, {"x": POSITIVE}),
            {},
        ),
        (ValueError, r"start\['x'\] .* x is nan", (standard, {"x": np.nan}), {}),
        (ValueError, r"'x'.* sum is 2", (standard, {"x": [1, 1]}, {"x": constraints.simplex}), {}),
        (
            ValueError,
            r"'x'.* \(0, 1\), but x is 0",
            (standard, {"x": 0}, {"x": constraints.unit_interval}),
            {},
        ),
        (ValueError, r"'x'.* edge", (standard, {"x": [0, 1]}, {"x": constraints.simplex}), {}),
        (ValueError, r"'x'.* 1 axes", (standard, {"x": 1}, {"x": constraints.simplex}), {}),
        (ValueError, "Normal: scale.*value of scale mends", (scaled, {"loc": 0, "scale": -1}), {}),
        (
            ValueError,
            "-inf at the start. Another value of y mends",
            (lambda p: standard(p) + D.Gamma(2, 1).log_prob(p["y"]), {"x": 0, "y": -1}),
            {},
        ),
        (ValueError, "gradient for x", (lambda p: F.sqrt(p["x"]), {"x": 0}), {}),
        (ValueError, r"flat in y\[0\], y\[1\]", (standard, {"x": 0, "y": [0, 0]}), {}),
        (ValueError, "must not draw", (lambda p: D.Normal(p["x"], 1).sample(), {"x": 0}), {}),
        (ValueError, "names 'y'", (standard, {"x": 0}, {"y": POSITIVE}), {}),
        (ValueError, "sum over x", (standard, {"x": 0}, {"x": constraints.count}), {}),
        (ValueError, "leading axes", (standard, {"x": [0, 1]}, {"x": Reversed(0, 1)}), {}),
        (ValueError, "bijection", (standard, {"x": 1}, {"x": T.Abs()}), {}),
        (TypeError, "constraint or a transform", (standard, {"x": 1}, {"x": "positive"}), {}),
        (TypeError, "dict by name", (standard, [0]), {}),
        (TypeError, "must return a Variable", (lambda p: 1.0, {"x": 0}), {}),
        (ValueError, r"not shape \(2,\)", (lambda p: -p["x"], {"x": [0, 0]}), {}),
        (ValueError, "draws must be at least 1", (standard, {"x": 0}), {"draws": 0}),
        (ValueError, "target_accept", (standard, {"x": 0}), {"target_accept": 1}),
        (ValueError, "derived returns 'x'", (standard, {"x": 0}), {"derived": dict}),
        (ValueError, "must not sum", (standard, {"x": 0}), {"log_likelihood": standard}),
        (
            ValueError,
            "length 2 in x, but 3 in coords",
            (standard, {"x": [0, 0]}),
            {"dims": {"x": "k"}, "coords": {"k": range(3)}},
        ),
    ],
)
def test_bad_input_is_named(error, message, arguments, options):
    with pytest.raises(error, match=message):
        infer.nuts(*arguments, **options)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nutpie", None)
    monkeypatch.setattr("chainprob.kernels.imported", importlib.import_module)  # has no memory
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'chainprob\[mcmc\]'"):
        infer.nuts(standard, {"x": 0})
