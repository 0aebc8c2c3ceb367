"""Families of vectors and matrices as priors, each under its own domain."""

import numpy as np
import pytest

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host
from support.families.structured import GRAPH
from support.posteriors import sample

PRIORS = {
    "direction": lambda: D.VonMisesFisher([0.6, 0, 0.8], 5),
    "correlation": lambda: D.LKJ(3, 2),
    "effects": lambda: D.ZeroSumNormal(2, 3),
    "walk": lambda: D.GaussianRandomWalk(0.5, 3),
    "field": lambda: D.CAR(1, 0.8, 2, GRAPH),
    "pair": lambda: D.GaussianCopula(D.Exponential([1, 2]), [[1, 0], [0.6, 0.8]]),
}


@pytest.mark.exhaustive
def test_nuts_draws_each_with_its_moments():
    priors = {name: make() for name, make in PRIORS.items()}
    start = {name: host(d.sample(rng=np.random.default_rng(0))) for name, d in priors.items()}

    def log_density(values):
        return sum(make().log_prob(values[name]) for name, make in PRIORS.items())

    fit, _ = sample(log_density, start, {name: d.domain for name, d in priors.items()})
    for name, d in priors.items():
        draws, spread = np.asarray(fit.posterior[name]), host(d.stddev)
        assert (abs(draws.mean((0, 1)) - host(d.mean)) <= 0.2 * spread + 1e-6).all(), name
        check_equivalent(draws.std((0, 1)), spread, 0.2, 1e-6, name=name)
