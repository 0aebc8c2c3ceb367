"""Draws against exact posteriors."""

import os
import warnings

import arviz
import chainer
import chainer.functions as F
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import chainprob.distributions as D
from chainprob import constraints, infer
from chainprob import transforms as T
from chainprob.contraction import einsum

from support.posteriors import assert_moments, sample, standard

EFFECTS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0])
ERRORS = np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
POSITIVE = constraints.positive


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
