"""Textbook formulas in mpmath, and extreme but meaningful arguments to try them on."""

import functools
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


def skew_normal_log_prob(x, skew, loc, scale):
    z = (x - loc) / scale
    return log(2 * mp.npdf(z) / scale) + log(mp.ncdf(skew * z))


def as_gumbel(x, loc, scale, concentration):
    return mp.log1p(concentration * (x - loc) / scale) / concentration


def inverse_gaussian_tail(x, mean, concentration, side):
    root = mp.sqrt(concentration / x)
    mirrored = mp.exp(2 * concentration / mean) * mp.ncdf(-root * (x / mean + 1))
    return log(mp.ncdf(side * root * (x / mean - 1)) + side * mirrored)


def asymmetric_laplace_log_cdf(x, loc, scale, asymmetry):
    z, square = (x - loc) / scale, asymmetry**2
    if z < 0:
        return z / asymmetry + log(square / (1 + square))
    return mp.log1p(-mp.exp(-z * asymmetry) / (1 + square))


def triangular_log_cdf(x, low, peak, high):
    end = low if x < peak else high
    outer = (x - end) ** 2 / abs(peak - end) / (high - low)
    return log(outer if x < peak else 1 - outer)


def tweedie_log_prob(x, mean, dispersion, power):
    """Dunn and Smyth's series, term by term."""
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    if x == 0:
        return -rate
    size = x * rate * shape / mean
    base, likeliest = log(rate) + shape * log(size), float(rate * (x / mean) ** (2 - power))
    reach = 13 * (likeliest * float(power - 1)) ** 0.5 + 14
    counts = range(max(int(likeliest - reach), 1), int(likeliest + reach))
    terms = (mp.exp(j * base - log_factorial(j) - lgamma(j * shape)) for j in counts)
    return log(mp.fsum(terms) / x) - rate - size


@functools.cache
def log_factorial(n):
    with mp.workdps(130):
        return lgamma(n + 1)


def skellam_log_prob(x, lam1, lam2):
    bessel = mp.besseli(abs(x), 2 * mp.sqrt(lam1 * lam2), maxterms=10**6)
    return x / 2 * log(lam1 / lam2) - lam1 - lam2 + log(bessel)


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
    Exact(
        D.SkewNormal,
        {"skew": signed(-6, 6), "loc": signed(-3, 4), "scale": SCALE},
        {"log_prob": skew_normal_log_prob},
        scales_away(1.8),
    ),
    Exact(
        D.GeneralizedExtremeValue,
        {"loc": signed(-3, 0), "scale": decades(-1, 9), "concentration": signed(-9, 0.3)},
        {
            "log_prob": lambda *args: (
                -(1 + args[3]) * as_gumbel(*args) - mp.exp(-as_gumbel(*args)) - log(args[2])
            ),
            "log_survival_function": lambda *args: log(-mp.expm1(-mp.exp(-as_gumbel(*args)))),
        },
    ),
    Exact(
        D.InverseGaussian,
        {"mean": decades(-6, 7), "concentration": SHAPE},
        {
            "log_prob": lambda x, mean, lam: (
                log(lam / (2 * mp.pi * x**3)) / 2 - lam * (x - mean) ** 2 / (2 * mean**2 * x)
            ),
            "log_cdf": functools.partial(inverse_gaussian_tail, side=1),
            "log_survival_function": functools.partial(inverse_gaussian_tail, side=-1),
            "entropy": lambda mean, lam: (
                log(2 * mp.pi * mp.e * mean**3 / lam) / 2
                - 1.5 * mp.exp(2 * lam / mean) * mp.e1(2 * lam / mean)
            ),
        },
        lambda rng, **p: typical(D.InverseGaussian)(rng, **p) * rng.choice([1, 1, 1e-4, 1e6]),
    ),
    Exact(
        D.AsymmetricLaplace,
        {"loc": signed(-3, 4), "scale": SCALE, "asymmetry": SHAPE},
        {
            "log_prob": lambda x, loc, scale, kappa: (
                min((x - loc) / kappa, (loc - x) * kappa) / scale - log(scale * (kappa + 1 / kappa))
            ),
            "log_cdf": asymmetric_laplace_log_cdf,
        },
        # At the kink itself the gradient is a convention.
        lambda rng, loc, scale, **_: scales_away(9)(rng, max(scale, abs(loc) / 1000), loc),
    ),
    Exact(
        D.GeneralizedNormal,
        {"loc": signed(-3, -1), "scale": decades(-1, 9), "power": decades(-1, 3)},
        {
            "log_prob": lambda x, loc, scale, power: (
                log(power / (2 * scale)) - lgamma(1 / power) - abs((x - loc) / scale) ** power
            ),
        },
    ),
    Exact(
        D.Triangular,
        {"low": lambda rng: -decades(-2, 9)(rng), "peak": signed(-9, -2.1), "high": decades(-2, 9)},
        {
            "log_prob": lambda x, low, peak, high: log(
                2 * min((x - low) / (peak - low), (high - x) / (high - peak)) / (high - low)
            ),
            "log_cdf": triangular_log_cdf,
        },
    ),
    Exact(
        D.LogLogistic,
        {"k": decades(-1, 4), "scale": decades(-6, 7)},
        {
            "log_prob": lambda x, k, scale: (
                log(k / x) + k * log(x / scale) - 2 * mp.log1p((x / scale) ** k)
            ),
            "log_cdf": lambda x, k, scale: -mp.log1p((x / scale) ** -k),
        },
        lambda rng, k, scale: scale * np.exp(signed(-7, 1.7)(rng)),
    ),
    Exact(
        D.Gompertz,
        {"concentration": decades(-30, 7), "scale": decades(-6, 7)},
        {
            "log_prob": lambda x, c, scale: log(c / scale) + x / scale - c * mp.expm1(x / scale),
            "log_cdf": lambda x, c, scale: log(-mp.expm1(-c * mp.expm1(x / scale))),
            "entropy": lambda c, scale: 1 + log(scale / c) - mp.exp(c) * mp.e1(c),
        },
    ),
    Exact(
        D.Tweedie,
        {
            "mean": decades(-4, 1),
            "dispersion": decades(-0.5, 3),
            "power": lambda rng: 1 + 1 / (1 + decades(-2, 4)(rng)),
        },
        {"log_prob": tweedie_log_prob},
        lambda rng, mean, **_: mean * decades(-6, 0.5)(rng),
    ),
    Exact(D.Skellam, {"lam1": SHAPE, "lam2": decades(-6, 2)}, {"log_prob": skellam_log_prob}),
    Exact(
        D.Hypergeometric,
        {"total": whole(6.5, 12), "successes": whole(0, 6.5), "draws": whole(4, 6.5)},
        {
            "log_prob": lambda x, total, successes, draws: (
                log_choose(successes, x)
                + log_choose(total - successes, draws - x)
                - log_choose(total, draws)
            )
        },
    ),
    Exact(
        D.DiscreteUniform,
        {"low": lambda rng: -whole(0, 7)(rng), "high": whole(0, 7)},
        {
            "log_prob": lambda x, low, high: -log(high - low + 1),
            "log_cdf": lambda x, low, high: log((x - low + 1) / (high - low + 1)),
        },
    ),
]
