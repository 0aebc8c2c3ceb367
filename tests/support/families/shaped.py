"""Scalar families with a skew, a tail shape or a mass at 0, and counts beyond the basic ones."""

import numpy as np
from scipy import integrate, optimize, special, stats

import chainprob.distributions as D

from support.families.counts import NOT_COUNTS
from support.families.scalars import LIGHT_TAIL, LOC_SCALE, NEGATIVE, first
from support.rows import POSITIVE, Family, Values, between


def whole(low, high, bad):
    return Values(lambda rng, shape: rng.integers(low, high + 1, shape), bad, count=True)


class CompoundPoisson:
    """Tweedie's definition in SciPy's terms, for a rate of jumps well below 100."""

    def __init__(self, mean, dispersion, power):
        rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
        counts, scale = np.arange(1, 200), mean / (rate * shape)
        self.weights, self.at_zero = stats.poisson.pmf(counts, rate), np.exp(-rate)
        self.sums = stats.gamma(counts * shape, 0, scale)
        self.mean, self.var = mean, rate * shape * (shape + 1) * scale**2
        self.std = np.sqrt(self.var)
        self.logcdf, self.logsf = lambda x: np.log(self.cdf(x)), lambda x: np.log(self.sf(x))
        self.support = lambda: (0, np.inf)

    def logpdf(self, x):
        return np.log(self.weights @ self.sums.pdf(x) if x else self.at_zero)

    def cdf(self, x):
        return self.at_zero * (x >= 0) + self.weights @ self.sums.cdf(x)

    def sf(self, x):
        return self.at_zero * (x < 0) + self.weights @ self.sums.sf(x)

    def ppf(self, q):
        if q <= self.at_zero:
            return 0.0
        return optimize.brentq(lambda x: self.cdf(x) - q, 0, 100 * self.std, xtol=1e-15)

    def entropy(self):
        def term(u):
            return special.entr(self.weights @ self.sums.pdf(np.exp(u))) * np.exp(u)

        edges = np.log(self.mean) + np.array([-80, -3, 0, 5])
        pieces = (integrate.quad(term, *edges[i : i + 2], epsabs=1e-13)[0] for i in range(3))
        return special.entr(self.at_zero) + sum(pieces)


def gompertz(concentration, scale):
    return stats.gompertz(concentration, 0, scale)


def extreme_value(loc, scale, concentration):
    return stats.genextreme(-concentration, loc, scale)


def skew_normal_entropy(skew, loc, scale):
    pdf = stats.skewnorm(skew).pdf
    halves = (integrate.quad(lambda z: special.entr(pdf(z)), 0, end)[0] for end in (-12, 12))
    return sum(map(abs, halves)) + np.log(scale)


def skellam_entropy(lam1, lam2):
    return special.entr(stats.skellam.pmf(np.arange(-80, 80), lam1, lam2)).sum()


ROWS = [
    Family(
        "SkewNormal",
        D.SkewNormal,
        {"skew": between(-4, 4), **LOC_SCALE},
        stats.skewnorm,
        {"entropy": skew_normal_entropy},
    ),
    Family(
        "GeneralizedExtremeValue",
        D.GeneralizedExtremeValue,
        {**LOC_SCALE, "concentration": between(-0.3, 0.1)},
        extreme_value,
    ),
    Family(
        "InverseGaussian",
        D.InverseGaussian,
        {"mean": POSITIVE, "concentration": between(3, 9, 0)},
        lambda mean, concentration: stats.invgauss(mean / concentration, 0, concentration),
        outside=(-1, 0, np.inf),
    ),
    Family(
        "AsymmetricLaplace",
        D.AsymmetricLaplace,
        {**LOC_SCALE, "asymmetry": between(0.5, 2, 0)},
        lambda loc, scale, kappa: stats.laplace_asymmetric(kappa, loc, scale),
        {"mode": first},
    ),
    Family(
        "GeneralizedNormal",
        D.GeneralizedNormal,
        {**LOC_SCALE, "power": between(1.2, 4, 0)},
        lambda loc, scale, power: stats.gennorm(power, loc, scale),
        {"mode": first},
    ),
    Family(
        "Triangular",
        D.Triangular,
        {
            "low": between(0.31, 0.35, np.inf),
            "peak": between(0.4, 0.5, np.inf),
            "high": between(0.55, 0.59, np.inf),
        },
        lambda low, peak, high: stats.triang((peak - low) / (high - low), low, high - low),
        {"mode": lambda low, peak, high: peak},
        outside=(0, 1),
    ),
    Family(
        "LogLogistic",
        D.LogLogistic,
        {"k": LIGHT_TAIL, "scale": POSITIVE},
        lambda k, scale: stats.fisk(k, 0, scale),
        outside=NEGATIVE,
    ),
    Family(
        "Gompertz",
        D.Gompertz,
        {"concentration": between(0.05, 0.6, 0), "scale": POSITIVE},
        gompertz,
        outside=NEGATIVE,
    ),
    Family(
        "Tweedie",
        D.Tweedie,
        {"mean": POSITIVE, "dispersion": between(1, 2, 0), "power": between(1.3, 1.6, 2)},
        CompoundPoisson,
        lacks=("mode",),
        outside=NEGATIVE,
        has_rsample=False,
        waits=("entropy",),
    ),
    Family(
        "Skellam",
        D.Skellam,
        {"lam1": between(0.5, 4, 0), "lam2": between(0.5, 4, 0)},
        stats.skellam,
        {"entropy": skellam_entropy},
        outside=(-np.inf, 1.5, np.inf),
    ),
    Family(
        "Hypergeometric",
        D.Hypergeometric,
        # One of these plus 2 is prime, so that the mode is never a tie.
        {
            "total": Values(lambda rng, shape: rng.choice([15, 17, 21], shape), 2.5, count=True),
            "successes": whole(4, 12, -1),
            "draws": whole(4, 9, 2.5),
        },
        lambda *counts: stats.hypergeom(*map(int, counts)),
        outside=(10, *NOT_COUNTS),
    ),
    Family(
        "DiscreteUniform",
        D.DiscreteUniform,
        {"low": whole(-4, 1, 0.5), "high": whole(3, 9, np.inf)},
        lambda low, high: stats.randint(low, high + 1),
        {"mode": lambda low, high: (low + high) // 2},
        outside=(-5, 10, 1.5, np.inf),
    ),
]
