"""Four posteriors, each as priors and a likelihood that both libraries can read.

A prior is a family's name, its arguments, and a start. ``lib`` holds what differs between the two.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Posterior(NamedTuple):
    title: str
    priors: dict[str, tuple[str, tuple[Any, ...], Any]]
    log_likelihood: Callable[[Any, dict[str, Any]], Any]


def _schools() -> Posterior:
    y, error = np.array([[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18.0]])
    priors = {
        "mu": ("Normal", (0.0, 5.0), 0.0),
        "tau": ("HalfCauchy", (5.0,), 1.0),
        "z": ("Normal", (0.0, 1.0), np.zeros(8)),
    }
    return Posterior(
        "Eight schools",
        priors,
        lambda lib, p: lib.sum(lib.D.Normal(p["mu"] + p["tau"] * p["z"], error).log_prob(y)),
    )


def _regression() -> Posterior:
    rng = np.random.default_rng(0)
    group, x = rng.integers(0, 85, 1000), 1.0 * (rng.random(1000) < 0.2)
    y = rng.normal(1.5, 0.3, 85)[group] - 0.7 * x + 0.7 * rng.normal(size=1000)
    priors = {
        "mu": ("Normal", (0.0, 10.0), 0.0),
        "slope": ("Normal", (0.0, 10.0), 0.0),
        "tau": ("HalfCauchy", (5.0,), 1.0),
        "sigma": ("HalfCauchy", (5.0,), 1.0),
        "z": ("Normal", (0.0, 1.0), np.zeros(85)),
    }

    def log_likelihood(lib: Any, p: dict[str, Any]) -> Any:
        mean = (p["mu"] + p["tau"] * p["z"])[group] + p["slope"] * x
        return lib.sum(lib.D.Normal(mean, p["sigma"]).log_prob(y))

    return Posterior("Regression, 85 groups, 1000 rows", priors, log_likelihood)


def _gaussian_process() -> Posterior:
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 100)
    y, squares = np.sin(x) + 0.3 * rng.normal(size=100), (x[:, None] - x) ** 2
    priors = dict.fromkeys(["height", "length", "noise"], ("LogNormal", (0.0, 1.0), 1.0))

    def log_likelihood(lib: Any, p: dict[str, Any]) -> Any:
        kernel = p["height"] ** 2 * lib.exp(-0.5 / p["length"] ** 2 * squares)
        covariance = kernel + p["noise"] ** 2 * np.eye(100)
        return lib.D.MultivariateNormal(np.zeros(100), covariance).log_prob(y)

    return Posterior("Gaussian process, 100 points", priors, log_likelihood)


def _hmm() -> Posterior:
    rng, states, means = np.random.default_rng(0), [0], np.array([-3.0, 0, 3])
    for _ in range(499):
        states.append(rng.choice(3, p=0.05 + 0.85 * np.eye(3)[states[-1]]))
    y = rng.normal(means[states])
    priors = {
        "moves": ("Dirichlet", (np.ones(3),), np.full((3, 3), 1 / 3)),
        "means": ("Normal", (means, 1.0), means),
        "scale": ("LogNormal", (0.0, 1.0), 1.0),
    }
    return Posterior(
        "HMM, 3 states, 500 steps",
        priors,
        lambda lib, p: lib.hmm(lib.log(p["moves"]), lib.D.Normal(p["means"], p["scale"]), y),
    )


POSTERIORS = {"schools": _schools, "regression": _regression, "gp": _gaussian_process, "hmm": _hmm}
