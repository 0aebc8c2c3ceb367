"""Draws at parameters beyond what NumPy's and CuPy's samplers can take."""

import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D

from support import host

DRAWS = 20000


def draws(build, parameters, device, dtype="d"):
    d = build(*[device.send(np.array(value, dtype)) for value in parameters])
    return d, d.sample(DRAWS, device.xp.random.default_rng(0))


@pytest.mark.parametrize(
    ("build", "parameters", "mean", "variance"),
    [
        (D.Poisson, [4e15], 4e15, 4e15),
        (D.Poisson, [1e22], 1e22, 1e22),
        (D.Binomial, [1e9, 0.25], 2.5e8, 1.875e8),
        (D.Binomial, [3e9, 0.75], 2.25e9, 5.625e8),
        (D.Binomial, [1e20, 0.25], 2.5e19, 1.875e19),
        (D.Binomial, [1e20, 1e-17], 1e3, 1e3),
        (D.Binomial, [2e7, 0.05], 1e6, 9.5e5),
        (D.NegativeBinomial, [1e18, 0.5], 1e18, 2e18),
        (D.BetaBinomial, [1e18, 1e18, 3e18], 2.5e17, 1.875e17 * 1.25),
        (D.BetaBinomial, [1e12, 1e12, 1e3], 1e12 - 1e3, 2e3),
        (D.Multinomial, [1e20, [0.25, 0.75]], [2.5e19, 7.5e19], 1.875e19),
        (D.DirichletMultinomial, [4e18, [1e18, 3e18]], [1e18, 3e18], 1.5e18),
        (D.Gamma, [1e18, 1], 1e18, 1e18),
    ],
)
def test_mean_and_variance(build, parameters, mean, variance, device):
    d, x = draws(build, parameters, device)
    z = (host(x) - mean) / np.sqrt(variance)
    assert (abs(z.mean(axis=0)) < 4 / np.sqrt(DRAWS)).all()
    assert (abs(z.var(axis=0) - 1) < 4 * np.sqrt(2 / DRAWS)).all()
    assert np.isfinite(host(d.log_prob(x))).all()


def test_a_rare_class_among_very_many_trials(device):
    _, x = draws(D.Multinomial, [1e20, [1, 2e-20]], device)
    assert abs(host(x)[:, 1].mean() - 2) < 4 * np.sqrt(2 / DRAWS)


@pytest.mark.parametrize("build", [D.Multinomial, D.DirichletMultinomial])
def test_counts_that_float32_rounds_are_in_the_support(build, device):
    d, x = draws(build, [1e9, [0.2, 0.3, 0.5]], device, "f")
    assert np.isfinite(host(d.log_prob(x))).all()
    assert host(d.domain.check(x)).all()
    assert (host(d.log_prob(x * 1.001)) == -np.inf).all()


@pytest.mark.parametrize(
    ("build", "parameters", "reference"),
    [
        (D.Poisson, [100], stats.poisson),
        (D.Poisson, [1e5], stats.poisson),
        (D.Binomial, [1000, 0.1], stats.binom),
        (D.Binomial, [1000, 0.03], stats.binom),
        (D.Binomial, [10**12, 2e-12], stats.binom),
    ],
)
def test_draws_against_exact_masses(build, parameters, reference):
    x = host(build(*np.float64(parameters)).sample(400000, np.random.default_rng(0)))
    frozen = reference(*parameters)
    edges = np.arange(frozen.ppf(1e-4), frozen.ppf(1 - 1e-4))
    found = np.bincount(np.searchsorted(edges, x), minlength=len(edges) + 1)
    expected = np.diff([0, *frozen.cdf(edges), 1]) * len(x)
    assert stats.chisquare(found, expected).pvalue > 1e-3


def test_small_and_huge_members_of_one_batch(device):
    n, p = [0, 5, 1e20, 1e20, 1e20], [0.5, 1, 0, 1, 0.5]
    x = host(draws(D.Binomial, [n, p], device)[1])
    assert (x[:, :4] == [0, 5, 0, 1e20]).all()
    np.testing.assert_allclose(x[:, 4], 5e19, 1e-8)
