"""Continuous scalar families."""

import numpy as np
from scipy import integrate, optimize, special, stats

import chainprob.distributions as D

from support.rows import POSITIVE, PROBABILITY, REAL, Family, between

LOC_SCALE = {"loc": REAL, "scale": POSITIVE}
SHAPE = between(1.5, 4, bad=0)
LIGHT_TAIL = between(9, 12, bad=-1)
NEGATIVE, UNIT = (-1, np.inf), (-0.1, 1.1)


def zero(**parameters):
    return 0.0


def first(**parameters):
    return next(iter(parameters.values()))


class ByQuadrature:
    """A family on [0, 1] that SciPy lacks, from its unnormalised density alone."""

    def __init__(self, weight):
        self.pdf = lambda x: weight(x) / self.integral(weight)
        self.logpdf = lambda x: np.log(self.pdf(x)) if 0 <= x <= 1 else -np.inf
        self.cdf = lambda x: self.integral(weight, high=x) / self.integral(weight)
        self.sf = lambda x: self.integral(weight, low=x) / self.integral(weight)
        self.logcdf, self.logsf = lambda x: np.log(self.cdf(x)), lambda x: np.log(self.sf(x))
        self.expect = lambda f: self.integral(lambda x: f(x) * weight(x)) / self.integral(weight)
        self.mean = lambda: self.expect(lambda x: x)
        self.var = lambda: self.expect(lambda x: x * x) - self.mean() ** 2
        self.std = lambda: np.sqrt(self.var())
        self.entropy = lambda: (
            np.log(self.integral(weight)) - self.expect(lambda x: np.log(weight(x)))
        )
        self.ppf, self.support = np.vectorize(self.invert), lambda: (0, 1)

    @staticmethod
    def integral(function, low=0, high=1):
        return integrate.quad(function, low, high, epsabs=1e-13, epsrel=1e-12, limit=200)[0]

    def invert(self, q):
        return (
            float(q)
            if q in (0, 1)
            else optimize.brentq(lambda x: self.cdf(x) - q, 0, 1, xtol=1e-14)
        )


class Certain:
    """SciPy's stand-in for a point mass."""

    def __init__(self, value):
        self.cdf, self.sf = lambda x: float(x >= value), lambda x: float(x < value)
        self.logcdf, self.logsf = lambda x: np.log(self.cdf(x)), lambda x: np.log(self.sf(x))
        self.logpdf, self.ppf = lambda x: np.log(float(x == value)), lambda q: value
        self.mean, self.var, self.std, self.entropy = value, 0.0, 0.0, 0.0
        self.support = lambda: (value, value)


def truncated(loc, scale, low, high):
    return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)


def entropy_by_quadrature(frozen):
    low, high = frozen.support()
    return integrate.quad(lambda x: -frozen.pdf(x) * frozen.logpdf(x), low, high, epsrel=1e-13)[0]


def von_mises_mass(low, high, concentration):
    return integrate.quad(stats.vonmises(concentration).pdf, low, high, epsrel=1e-13)[0]


def circular_variance(concentration):
    return 1 - special.i1(concentration) / special.i0(concentration)


ROWS = [
    Family("Delta", D.Delta, {"value": REAL}, Certain, {"mode": first}, outside=(-3, 3)),
    Family("Laplace", D.Laplace, LOC_SCALE, stats.laplace, {"mode": first}),
    Family("Logistic", D.Logistic, LOC_SCALE, stats.logistic),
    Family("Gumbel", D.Gumbel, LOC_SCALE, stats.gumbel_r),
    Family("Cauchy", D.Cauchy, LOC_SCALE, stats.cauchy),
    Family("StudentT", D.StudentT, {"df": LIGHT_TAIL, **LOC_SCALE}, stats.t),
    Family(
        "HalfCauchy",
        D.HalfCauchy,
        {"scale": POSITIVE},
        lambda s: stats.halfcauchy(0, s),
        {"mode": zero},
        outside=NEGATIVE,
    ),
    Family(
        "HalfNormal",
        D.HalfNormal,
        {"scale": POSITIVE},
        lambda s: stats.halfnorm(0, s),
        {"mode": zero},
        outside=NEGATIVE,
    ),
    Family(
        "LogNormal",
        D.LogNormal,
        {"mu": between(0, 1), "sigma": between(0.2, 0.5, -1)},
        lambda mu, sigma: stats.lognorm(sigma, 0, np.exp(mu)),
        outside=(-1, 0),
    ),
    Family(
        "Exponential",
        D.Exponential,
        {"lam": POSITIVE},
        lambda lam: stats.expon(0, 1 / lam),
        {"mode": zero},
        outside=NEGATIVE,
    ),
    Family(
        "Uniform-bounds",
        D.Uniform,
        {"low": between(0.1, 0.3, np.inf), "high": between(0.6, 0.9, np.inf)},
        lambda low, high: stats.uniform(low, high - low),
        {"mode": lambda low, high: (low + high) / 2},
        outside=(0, 1),
    ),
    Family(
        "Uniform-loc",
        D.Uniform,
        LOC_SCALE,
        stats.uniform,
        {"mode": lambda loc, scale: loc + scale / 2},
        outside=(-3, 5),
    ),
    Family(
        "Pareto",
        D.Pareto,
        {"scale": between(0.03, 0.09, -1), "alpha": LIGHT_TAIL},
        lambda scale, alpha: stats.pareto(alpha, 0, scale),
        {"mode": first},
        outside=(0, np.inf),
    ),
    Family(
        "GeneralizedPareto",
        D.GeneralizedPareto,
        {**LOC_SCALE, "concentration": between(-0.3, 0.1)},
        lambda loc, scale, c: stats.genpareto(c, loc, scale),
        {"mode": first},
        outside=(-3, np.inf),
    ),
    Family(
        "Weibull",
        D.Weibull,
        {"k": SHAPE, "scale": POSITIVE},
        lambda k, scale: stats.weibull_min(k, 0, scale),
        outside=NEGATIVE,
    ),
    Family(
        "Gamma",
        D.Gamma,
        {"k": SHAPE, "theta": POSITIVE},
        lambda k, theta: stats.gamma(k, 0, theta),
        outside=NEGATIVE,
    ),
    Family("Chisquare", D.Chisquare, {"k": between(3, 8, 0)}, stats.chi2, outside=NEGATIVE),
    Family(
        "InverseGamma",
        D.InverseGamma,
        {"k": LIGHT_TAIL, "scale": between(8, 12, -1)},
        lambda k, scale: stats.invgamma(k, 0, scale),
        outside=(-1, 0),
    ),
    Family("Beta", D.Beta, {"a": SHAPE, "b": SHAPE}, stats.beta, outside=UNIT),
    Family(
        "FisherSnedecor",
        D.FisherSnedecor,
        {"df1": between(4, 8, 0), "df2": between(18, 24, 0)},
        stats.f,
        outside=NEGATIVE,
    ),
    Family(
        "Kumaraswamy",
        D.Kumaraswamy,
        {"a": SHAPE, "b": SHAPE},
        lambda a, b: ByQuadrature(lambda x: x ** (a - 1) * (1 - x**a) ** (b - 1)),
        outside=UNIT,
    ),
    Family(
        "ContinuousBernoulli-p",
        D.ContinuousBernoulli,
        {"p": PROBABILITY},
        lambda p: ByQuadrature(lambda x: p**x * (1 - p) ** (1 - x)),
        {"mode": lambda p: float(p > 0.5)},
        outside=UNIT,
    ),
    Family(
        "ContinuousBernoulli-logit",
        D.ContinuousBernoulli,
        {"logit": between(-5, 5)},
        lambda logit: ByQuadrature(lambda x: np.exp(logit * x)),
        {"mode": lambda logit: float(logit > 0)},
        outside=UNIT,
    ),
    Family(
        "TruncatedNormal",
        D.TruncatedNormal,
        {
            "loc": between(-3, 3),
            "scale": POSITIVE,
            "low": between(-1.5, -0.2),
            "high": between(0.2, 1.5),
        },
        truncated,
        {
            "mode": lambda loc, scale, low, high: np.clip(loc, low, high),
            "entropy": lambda **p: entropy_by_quadrature(truncated(**p)),
        },
        outside=(-2, 2),
    ),
    Family(
        # Away from 0, wrapped samples leave the range of the cdf; test_von_mises.py covers that.
        "VonMises",
        lambda **arguments: D.VonMises(0, **arguments),
        {"concentration": between(0.3, 6, -1)},
        stats.vonmises,
        {
            "variance": circular_variance,
            "stddev": lambda concentration: np.sqrt(circular_variance(concentration)),
            "cdf": lambda x, concentration: von_mises_mass(-np.pi, x, concentration),
            "log_cdf": lambda x, concentration: np.log(von_mises_mass(-np.pi, x, concentration)),
        },
    ),
]
