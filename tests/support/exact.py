"""Textbook formulas in mpmath, and extreme but meaningful arguments to try them on."""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

import chainprob.distributions as D

lgamma, log, psi = mp.loggamma, mp.log, mp.digamma


def lbeta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def log_choose(n, x):
    return lgamma(n + 1) - lgamma(x + 1) - lgamma(n - x + 1)


def decades(low, high):
    return lambda rng: 10 ** rng.uniform(low, high)


def signed(low, high):
    return lambda rng: rng.choice([-1, 1]) * 10 ** rng.uniform(low, high)


def whole(low, high):
    return lambda rng: np.ceil(10 ** rng.uniform(low, high))


def probability(rng):
    return 10 ** rng.uniform(-30, -0.1) if rng.random() < 0.5 else 1 - 10 ** rng.uniform(-6, -0.1)


def typical(make):
    """A draw from the distribution itself, where large parameters cancel most."""
    return lambda rng, **p: make(**{k: np.array(v) for k, v in p.items()}).sample(rng=rng).item()


def scales_away(high, sign=(-1, 1)):
    return lambda rng, scale, loc=0, **_: loc + scale * rng.choice(sign) * decades(-3, high)(rng)


class Exact(NamedTuple):
    make: type
    parameters: dict[str, Callable]
    methods: dict[str, Callable]
    """``f(x, **parameters)``, ``f(**parameters)`` for the entropy, or ``f(*p, *q)`` for the KL."""
    data: Callable | None = None


def gamma_log_prob(x, k, theta):
    return (k - 1) * log(x) - x / theta - lgamma(k) - k * log(theta)


def gamma_log_cdf(x, k, theta):
    y = x / theta
    return k * log(y) - y - lgamma(k + 1) + log(mp.hyp1f1(1, k + 1, y, maxterms=10**7))


def beta_kl(a, b, c, d):
    digammas = (a - c) * psi(a) + (b - d) * psi(b) + (c - a + d - b) * psi(a + b)
    return lbeta(c, d) - lbeta(a, b) + digammas


def student_log_prob(x, df, loc, scale):
    fall = (df + 1) / 2 * mp.log1p(((x - loc) / scale) ** 2 / df)
    return -lbeta(df / 2, 0.5) - log(df) / 2 - log(scale) - fall


def truncated_mass(loc, scale, low, high):
    a, b = (low - loc) / scale, (high - loc) / scale
    return mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)


def standardised(make, reach, log_prob, **tails):
    methods = {name: lambda x, loc, scale, f=f: f((x - loc) / scale) for name, f in tails.items()}
    methods["log_prob"] = lambda x, loc, scale: log_prob((x - loc) / scale) - log(scale)
    return Exact(make, {"loc": signed(-3, 4), "scale": SCALE}, methods, scales_away(reach))


SCALE, SHAPE = decades(-20, 20), decades(-6, 7)

EXACT = [
    standardised(D.Normal, 1.8, lambda z: log(mp.npdf(z)), log_cdf=lambda z: log(mp.ncdf(z))),
    standardised(
        D.Laplace,
        12,
        lambda z: -abs(z) - log(2),
        log_cdf=lambda z: z - log(2) if z < 0 else mp.log1p(-mp.exp(-z) / 2),
    ),
    standardised(
        D.Cauchy,
        17,
        lambda z: -log(mp.pi * (1 + z * z)),
        log_cdf=lambda z: log(mp.atan2(1, -z) / mp.pi),
    ),
    standardised(
        D.Gumbel,
        1.5,
        lambda z: -z - mp.exp(-z),
        log_survival_function=lambda z: log(-mp.expm1(-mp.exp(-z))),
    ),
    standardised(
        D.Logistic,
        12,
        lambda z: -z - 2 * mp.log1p(mp.exp(-z)),
        log_cdf=lambda z: -mp.log1p(mp.exp(-z)),
    ),
    Exact(
        D.Bernoulli,
        {"p": probability},
        {
            "log_prob": lambda x, p: log(p) if x else mp.log1p(-p),
            "entropy": lambda p: -p * log(p) - (1 - p) * mp.log1p(-p),
            "kl": lambda p, q: p * log(p / q) + (1 - p) * (mp.log1p(-p) - mp.log1p(-q)),
        },
        lambda rng, p: rng.integers(2),
    ),
    Exact(
        D.Binomial,
        {"n": whole(0, 7), "p": probability},
        {"log_prob": lambda x, n, p: log_choose(n, x) + x * log(p) + (n - x) * mp.log1p(-p)},
    ),
    Exact(
        D.Poisson,
        {"lam": SHAPE},
        {
            "log_prob": lambda x, lam: x * log(lam) - lam - lgamma(x + 1),
            "kl": lambda a, b: a * log(a / b) - a + b,
        },
    ),
    Exact(
        D.Geometric,
        {"p": probability},
        {
            "log_prob": lambda x, p: log(p) + (x - 1) * mp.log1p(-p),
            "entropy": lambda p: -log(p) - (1 - p) * mp.log1p(-p) / p,
            "kl": lambda p, q: log(p / q) + (1 - p) / p * (mp.log1p(-p) - mp.log1p(-q)),
        },
        lambda rng, p: whole(0, 7)(rng),
    ),
    Exact(
        D.NegativeBinomial,
        {"n": decades(-3, 6.5), "p": decades(-0.6, -0.01)},
        {
            "log_prob": lambda x, n, p: (
                lgamma(x + n) - lgamma(n) - lgamma(x + 1) + n * log(p) + x * mp.log1p(-p)
            )
        },
    ),
    Exact(
        D.BetaBinomial,
        {"n": whole(0, 3), "a": SHAPE, "b": SHAPE},
        {"log_prob": lambda x, n, a, b: log_choose(n, x) + lbeta(x + a, n - x + b) - lbeta(a, b)},
    ),
    Exact(
        D.LogNormal,
        {"mu": signed(-2, 1.5), "sigma": decades(-3, 0.5)},
        {
            "log_prob": lambda x, mu, sigma: log(mp.npdf(log(x), mu, sigma) / x),
            "log_cdf": lambda x, mu, sigma: log(mp.ncdf(log(x), mu, sigma)),
        },
    ),
    Exact(
        D.StudentT,
        {"df": decades(-1, 8), "loc": signed(-3, 4), "scale": decades(-1, 1)},
        {
            "log_prob": student_log_prob,
            "entropy": lambda df, loc, scale: (
                (df + 1) / 2 * (psi((df + 1) / 2) - psi(df / 2))
                - student_log_prob(loc, df, loc, scale)
            ),
        },
        lambda rng, **p: scales_away(rng.choice([1, 25]))(rng, **p),
    ),
    Exact(
        D.Exponential,
        {"lam": SCALE},
        {
            "log_prob": lambda x, lam: log(lam) - lam * x,
            "log_cdf": lambda x, lam: log(-mp.expm1(-lam * x)),
            "kl": lambda a, b: log(a / b) + b / a - 1,
        },
        lambda rng, lam: decades(-12, 3)(rng) / lam,
    ),
    Exact(
        D.Gamma,
        {"k": SHAPE, "theta": decades(-6, 7)},
        {
            "log_prob": gamma_log_prob,
            "log_cdf": gamma_log_cdf,
            "log_survival_function": lambda x, k, theta: log(-mp.expm1(gamma_log_cdf(x, k, theta))),
            "entropy": lambda k, theta: k + log(theta) + lgamma(k) + (1 - k) * psi(k),
            "kl": lambda k, s, j, t: (
                (k - j) * psi(k) - lgamma(k) + lgamma(j) + j * log(t / s) + k * (s / t - 1)
            ),
        },
        lambda rng, k, theta: theta * (decades(-25, 1)(rng) if k < 0.1 else rng.gamma(k)),
    ),
    Exact(D.Chisquare, {"k": SHAPE}, {"log_prob": lambda x, k: gamma_log_prob(x, k / 2, 2)}),
    Exact(
        D.InverseGamma,
        {"k": SHAPE, "scale": decades(-6, 6)},
        {"log_prob": lambda x, k, scale: gamma_log_prob(1 / x, k, 1 / scale) - 2 * log(x)},
        lambda rng, k, scale: scale / max(rng.gamma(k), 1e-28),
    ),
    Exact(
        D.Beta,
        {"a": SHAPE, "b": SHAPE},
        {
            "log_prob": lambda x, a, b: (a - 1) * log(x) + (b - 1) * mp.log1p(-x) - lbeta(a, b),
            "entropy": lambda a, b: -beta_kl(a, b, 1, 1),
            "kl": beta_kl,
        },
        lambda rng, a, b: np.clip(rng.beta(a, b), 1e-30, 1 - 1e-7),
    ),
    Exact(
        D.FisherSnedecor,
        {"df1": decades(-1, 7), "df2": decades(-0.5, 7)},
        {
            "log_prob": lambda x, df1, df2: (
                (df1 * log(df1 * x) + df2 * log(df2) - (df1 + df2) * log(df1 * x + df2)) / 2
                - log(x)
                - lbeta(df1 / 2, df2 / 2)
            ),
        },
    ),
    Exact(
        D.Kumaraswamy,
        {"a": decades(-4, 2), "b": decades(-6, 6)},
        {
            "log_prob": lambda x, a, b: log(a * b) + (a - 1) * log(x) + (b - 1) * mp.log1p(-(x**a)),
            "log_cdf": lambda x, a, b: log(-mp.expm1(b * mp.log1p(-(x**a)))),
        },
        lambda rng, a, b: probability(rng),
    ),
    Exact(
        D.Pareto,
        {"scale": SCALE, "alpha": SHAPE},
        {
            "log_prob": lambda x, scale, alpha: (
                log(alpha) + alpha * log(scale) - (alpha + 1) * log(x)
            )
        },
        lambda rng, scale, alpha: scale * (1 + decades(-6, 12)(rng)),
    ),
    Exact(
        D.Weibull,
        {"k": decades(-1.3, 2.5), "scale": decades(-6, 7)},
        {
            "log_prob": lambda x, k, scale: (
                log(k / scale) + (k - 1) * log(x / scale) - (x / scale) ** k
            ),
            "log_cdf": lambda x, k, scale: log(-mp.expm1(-((x / scale) ** k))),
        },
    ),
    Exact(
        D.HalfNormal,
        {"scale": SCALE},
        {
            "log_prob": lambda x, scale: log(2 * mp.npdf(x, 0, scale)),
            "log_cdf": lambda x, scale: log(mp.erf(x / scale / mp.sqrt(2))),
        },
        scales_away(1.8, [1]),
    ),
    Exact(
        D.HalfCauchy,
        {"scale": SCALE},
        {
            "log_prob": lambda x, scale: log(2 / mp.pi * scale / (x * x + scale * scale)),
            "log_survival_function": lambda x, scale: log(2 / mp.pi * mp.atan(scale / x)),
        },
        scales_away(17, [1]),
    ),
    Exact(
        D.VonMises,
        {"loc": signed(-2, 0.4), "concentration": SHAPE},
        {
            "log_prob": lambda x, loc, concentration: (
                concentration * mp.cos(x - loc) - log(2 * mp.pi * mp.besseli(0, concentration))
            )
        },
    ),
    Exact(
        D.ContinuousBernoulli,
        {"logit": signed(-8, 4)},
        {
            "log_prob": lambda x, logit: x * logit + log(logit / mp.expm1(logit)),
            "log_cdf": lambda x, logit: log(mp.expm1(x * logit) / mp.expm1(logit)),
        },
        lambda rng, logit: probability(rng),
    ),
    Exact(
        D.GeneralizedPareto,
        {"loc": signed(-3, 0), "scale": decades(-1, 9), "concentration": signed(-9, -0.5)},
        {
            "log_prob": lambda x, loc, scale, concentration: (
                -(1 / concentration + 1) * mp.log1p(concentration * (x - loc) / scale) - log(scale)
            ),
        },
    ),
    Exact(
        D.TruncatedNormal,
        {
            "loc": signed(-2, 1.8),
            "scale": decades(-0.5, 2),
            "low": lambda rng: -decades(-4, 1)(rng),
            "high": decades(-4, 1),
        },
        {
            "log_prob": lambda x, loc, scale, low, high: log(
                mp.npdf(x, loc, scale) / truncated_mass(loc, scale, low, high)
            ),
            "log_cdf": lambda x, loc, scale, low, high: log(
                truncated_mass(loc, scale, low, x) / truncated_mass(loc, scale, low, high)
            ),
        },
    ),
]
