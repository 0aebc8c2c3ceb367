"""Directions, correlations, structured Gaussians, rankings and samples."""

import functools
import itertools

import numpy as np
from scipy import integrate, special, stats

import chainprob.distributions as D

from support.families.multivariate import NO_TAILS, OUTSIDE, Vine
from support.families.wrappers import tabulated
from support.rows import POSITIVE, Family, Values, between

# A triangle with a tail, and one weight that is not 1.
GRAPH = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 0.5], [0, 0, 0.5, 0]])


def _signs(rng, shape):
    return rng.choice([-1, 1], shape)


def _directions(rng, shape):
    """Of length 1 in every dtype."""
    return _signs(rng, shape) * rng.permuted(np.broadcast_to([3, 2, 1, 1, 1], shape), axis=-1) / 4


def _unit_rows(rng, shape):
    """Likewise, which no row of two or three entries can be unless one of them is 1."""
    lower = np.zeros(shape) + np.eye(5)
    lower[..., 3, :4] = 0.5
    lower[..., 4, :] = [0.25, 0.5, 0.25, 0.25, 0.75]
    return np.where(np.eye(5), lower, lower * _signs(rng, shape))


def sphere_moment(power, concentration, size=5):
    def weight(angle):
        return np.exp(concentration * np.cos(angle)) * np.sin(angle) ** (size - 2)

    moment = integrate.quad(lambda a: np.cos(a) ** power * weight(a), 0, np.pi, epsabs=1e-13)[0]
    return moment / integrate.quad(weight, 0, np.pi, epsabs=1e-13)[0]


def sphere_variance(loc, concentration):
    first, second = sphere_moment(1, concentration), sphere_moment(2, concentration)
    return (second - first**2) * loc**2 + (1 - second) * (1 - loc**2) / 4


def with_stddev(variance, **others):
    return {"variance": variance, "stddev": lambda **given: np.sqrt(variance(**given)), **others}


def centred(name, make, parameters, covariance, outside):
    def reference(*given):
        loc = given[0] if "loc" in parameters else None
        return stats.multivariate_normal(loc, covariance(*given), allow_singular=True)

    def mode(**given):
        return reference(*given.values()).mean

    expected = with_stddev(lambda **given: np.diag(covariance(*given.values())), mode=mode)
    return Family(name, make, parameters, reference, expected, NO_TAILS, outside)


class Correlations(Vine):
    """The Jacobian from a factor of size 3 to its matrix is the middle of its diagonal."""

    def logpdf(self, matrix):
        lower = np.linalg.cholesky(matrix)
        return super().logpdf(lower) - np.log(lower[1, 1])

    def entropy(self):
        return super().entropy() + self._expect(0, lambda x: 0.5 * np.log1p(-x * x))

    def mean(self):
        return np.eye(3)

    def var(self):
        return self.parts[0].var() * (1 - np.eye(3))


class LogMultivariateNormal:
    def __init__(self, mu, sigma, lower):
        self.normal = stats.multivariate_normal(mu, sigma**2 * lower @ lower.T)
        marginals = stats.lognorm(sigma, scale=np.exp(mu))
        self.mean, self.var, self.std = marginals.mean, marginals.var, marginals.std

    def logpdf(self, x):
        return self.normal.logpdf(np.log(x)) - np.log(x).sum()

    def entropy(self):
        return self.normal.entropy() + self.normal.mean.sum()


def log_normal_copula(mu, correlation_cholesky, validate_args=None):
    marginals = D.LogNormal(mu, 0.25, validate_args=validate_args)
    return D.GaussianCopula(marginals, correlation_cholesky, validate_args=validate_args)


def ranking_log_prob(x, logit):
    """One choice after another, among the items that remain."""
    order = np.asarray(x, int)
    return sum(special.log_softmax(logit[order[i:]])[0] for i in range(len(order)))


def likeliest_ranking(logit):
    rankings = itertools.permutations(range(len(logit)))
    return np.array(max(rankings, key=lambda x: ranking_log_prob(x, logit)), float)


def merged(samples, log_weights=0):
    values, index = np.unique(samples, return_inverse=True)
    return tabulated(values, np.bincount(index, np.exp(log_weights + 0 * samples)))


SAMPLES = Values(
    lambda rng, shape: rng.permuted(np.broadcast_to([-1, 0, 0, 0, 1, 2, 2], shape), axis=-1),
    np.inf,
    (7,),
    count=True,
)

ROWS = [
    Family(
        "VonMisesFisher",
        D.VonMisesFisher,
        {"loc": Values(_directions, 1, (5,)), "concentration": between(1, 6, -1)},
        lambda loc, concentration: stats.vonmises_fisher(loc, float(concentration)),
        with_stddev(
            sphere_variance,
            mean=lambda loc, concentration: loc * sphere_moment(1, concentration),
            mode=lambda loc, concentration: loc,
        ),
        NO_TAILS,
        (np.zeros(5), np.ones(5), [np.inf, 0, 0, 0, 0]),
    ),
    Family(
        "LKJ",
        functools.partial(D.LKJ, 3),
        {"concentration": between(1.5, 3, -1)},
        Correlations,
        with_stddev(
            lambda concentration: Correlations(concentration).var(),
            mode=lambda concentration: np.eye(3),
        ),
        NO_TAILS,
        (np.tri(3), 2 * np.eye(3), 2 * np.eye(3) - 1, np.ones((3, 3)), np.full((3, 3), np.inf)),
    ),
    centred(
        "ZeroSumNormal",
        functools.partial(D.ZeroSumNormal, size=3),
        {"scale": POSITIVE},
        lambda scale: scale**2 * (np.eye(3) - 1 / 3),
        (*OUTSIDE, [1, 1, 1]),
    ),
    centred(
        "GaussianRandomWalk",
        functools.partial(D.GaussianRandomWalk, num_steps=3),
        {"scale": POSITIVE},
        lambda scale: scale**2 * np.tri(3) @ np.tri(3).T,
        (*OUTSIDE, [np.inf] * 3),
    ),
    centred(
        "CAR",
        functools.partial(D.CAR, adjacency=GRAPH),
        {
            "loc": between(-2, 2, event_shape=(4,)),
            "correlation": between(-0.9, 0.9, 1),
            "precision": POSITIVE,
        },
        lambda loc, alpha, tau: np.linalg.inv(tau * (np.diag(GRAPH.sum(1)) - alpha * GRAPH)),
        ([0, np.inf, 0, 0], [-np.inf, np.inf, 1, np.inf]),
    ),
    Family(
        "GaussianCopula",
        log_normal_copula,
        {
            "mu": between(-0.5, 0.5, event_shape=(5,)),
            "correlation_cholesky": Values(_unit_rows, 2 * np.eye(5), (5, 5)),
        },
        lambda mu, lower: LogMultivariateNormal(mu, 0.25, lower),
        {},
        (*NO_TAILS, "mode"),
        ([1, 1, -1, 1, 1], [1, 1, 1, 1, 0], [np.inf, 1, 1, 1, 1]),
    ),
    Family(
        "PlackettLuce",
        D.PlackettLuce,
        {"logit": between(-1, 1, np.inf, (4,))},
        None,
        {"log_prob": ranking_log_prob, "mode": likeliest_ranking},
        (*NO_TAILS, "mean", "variance", "stddev", "entropy"),
        ([0, 1, 2, 2], [1, 2, 3, 4], [0.5, 1, 2, 3], [-1, 0, 1, 2], [np.inf, 0, 1, 2]),
    ),
    Family(
        "Empirical",
        D.Empirical,
        {"samples": SAMPLES},
        merged,
        outside=(-np.inf, 0.5, 3, np.inf),
        has_rsample=True,
    ),
    Family(
        "Empirical-log_weights",
        D.Empirical,
        {"samples": SAMPLES, "log_weights": between(-1, 1, np.inf, (7,))},
        merged,
        outside=(-np.inf, 0.5, 3, np.inf),
    ),
]
