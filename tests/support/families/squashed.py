"""Families that are made by transforms, against SciPy's and their published densities."""

import numpy as np
from scipy import special, stats

import chainprob.distributions as D

from support.rows import METHODS, MOMENTS, PROBABILITY, REAL, Family, between

ONLY_DENSITY = tuple(method for method in METHODS if method not in ("log_prob", "prob"))


class Squashed:
    """A SciPy distribution under ``low + (high - low) * expit(x)``."""

    def __init__(self, base, low=0, high=1):
        def inverse(y):
            return np.log(y - low) - np.log(high - y)

        for name in ("cdf", "logcdf", "sf", "logsf"):
            setattr(self, name, lambda y, name=name: getattr(base, name)(inverse(y)))
        self.logpdf = lambda y: base.logpdf(inverse(y)) + np.log(1 / (y - low) + 1 / (high - y))
        self.support = lambda: (low, high)
        self.pdf = lambda y: np.exp(self.logpdf(y))
        self.ppf = lambda q: low + (high - low) * special.expit(base.ppf(q))

        def average(f):
            return base.expect(f, lb=base.ppf(1e-16), ub=base.isf(1e-16), epsabs=1e-13)

        def log_slope(x):
            return np.log(high - low) + special.log_expit(x) + special.log_expit(-x)

        self.mean = lambda: low + (high - low) * average(special.expit)
        self.var = lambda: (
            average(lambda x: (low + (high - low) * special.expit(x)) ** 2) - self.mean() ** 2
        )
        self.std = lambda: np.sqrt(self.var())
        self.entropy = lambda: base.entropy() + average(log_slope)


def concrete_log_density(x, logit, temperature):
    size = len(logit)
    weights = np.exp(logit) * x**-temperature
    density = special.gamma(size) * temperature ** (size - 1) * np.prod(weights / x / weights.sum())
    return np.log(density)


def broken_stick_log_density(x, loc, scale):
    left = np.cumsum(x[::-1])[::-1][1:]  # of the stick, after each piece
    normals = np.log(x[:-1] / left * np.arange(len(loc), 0, -1))
    return stats.norm.logpdf(normals, loc, scale).sum() - np.log(x).sum()


OFF_SIMPLEX = ([0.5, 0.5, 0.5], [1.5, -0.25, -0.25], [np.inf, 0, 0])
CONCRETE = {"logit": between(-1, 1, event_shape=(3,)), "temperature": between(1.5, 2.5, bad=0)}

ROWS = [
    Family(
        "TanhNormal",
        D.TanhNormal,
        {"loc": between(-0.7, 0.7), "scale": between(0.3, 0.7, bad=-1)},
        lambda loc, scale: Squashed(stats.norm(2 * loc, 2 * scale), -1, 1),
        lacks=("mode",),
        outside=(-1, 1, 2, np.inf),
    ),
    Family(
        "RelaxedBernoulli",
        D.RelaxedBernoulli,
        {"p": PROBABILITY, "temperature": between(1.5, 2.5, bad=0)},
        lambda p, t: Squashed(stats.logistic(special.logit(p) / t, 1 / t)),
        lacks=MOMENTS,
        outside=(-0.1, 1.1),
    ),
    Family(
        "RelaxedOneHotCategorical",
        D.RelaxedOneHotCategorical,
        CONCRETE,
        None,
        expected={"log_prob": concrete_log_density},
        lacks=ONLY_DENSITY,
        outside=OFF_SIMPLEX,
    ),
    Family(
        "LogitRelaxedBernoulli",
        D.LogitRelaxedBernoulli,
        {"logit": REAL, "temperature": between(1.5, 2.5, bad=0)},
        lambda logit, t: stats.logistic(logit / t, 1 / t),
        outside=(),
    ),
    Family(
        "ExpRelaxedOneHotCategorical",
        D.ExpRelaxedOneHotCategorical,
        CONCRETE,
        None,
        expected={"log_prob": lambda x, **p: concrete_log_density(np.exp(x), **p) + x.sum()},
        lacks=ONLY_DENSITY,
        outside=([0, 0, 0], [-3, -3, -3], [np.inf, -1, -1]),
    ),
    Family(
        "LogisticNormal",
        D.LogisticNormal,
        {"loc": between(-1, 1, event_shape=(2,)), "scale": between(0.3, 0.8, -1, (2,))},
        None,
        expected={"log_prob": broken_stick_log_density},
        lacks=ONLY_DENSITY,
        outside=OFF_SIMPLEX,
    ),
]
