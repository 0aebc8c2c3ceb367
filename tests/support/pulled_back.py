"""Every continuous family in mpmath, with the textbook map from free numbers onto its domain."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

import chainprob.distributions as D
from chainprob.functions import unpack_tril as tril
from chainprob.transforms import Affine, Power

log, exp, INF = mp.log, mp.exp, math.inf


@functools.cache
def lgamma(x):
    with mp.workdps(130):  # it is a small term, and slow at thousands of digits
        return mp.loggamma(x)


def lbeta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def between(low, high):
    def onto(u):
        (u,) = u
        if low > -INF and high < INF:
            x = low + (mp.mpf(high) - low) / (1 + exp(-u))
            return x, log((x - low) * (high - x) / (mp.mpf(high) - low))
        if low > -INF or high < INF:
            return (low + exp(u), u) if low > -INF else (high - exp(-u), -u)
        return u, 0

    return onto


def vector(u):
    return u, 0


def each(onto):
    def joined(u):
        xs, log_dets = zip(*(onto([entry]) for entry in u), strict=True)
        return xs, sum(log_dets)

    return joined


def simplex(u):
    x, left, log_det = [], mp.mpf(1), 0
    for i, entry in enumerate(u):
        odds = exp(entry) / (len(u) - i)
        x.append(left * odds / (1 + odds))
        log_det += log(left * odds / (1 + odds) ** 2)
        left /= 1 + odds
    return [*x, left], log_det


def log_simplex(u):
    return [log(share) for share in simplex(u)[0]], 0


def corr_cholesky(u):
    factor, entries, log_det = mp.eye(3), iter(u), 0
    for i in (1, 2):
        left = mp.mpf(1)
        for j in range(i):
            entry = next(entries)
            factor[i, j] = mp.tanh(entry) * mp.sqrt(left)
            log_det += log(mp.sech(entry) ** 2 * mp.sqrt(left))
            left *= mp.sech(entry) ** 2
        factor[i, i] = mp.sqrt(left)
    return factor, log_det


def lower(entries):
    a, b, c, d, e, f = entries
    return mp.matrix([[a, 0, 0], [b, c, 0], [d, e, f]])


def positive_definite(u):
    """Gives the factor, because its square would need thousands of digits."""
    factor = lower([exp(x) if i in (0, 2, 5) else x for i, x in enumerate(u)])
    return factor, 3 * log(2) + 4 * u[0] + 3 * u[2] + 2 * u[5]


def cofactor(m, i, j):
    (a, b), (c, d) = ((i + 1) % 3, (i + 2) % 3), ((j + 1) % 3, (j + 2) % 3)
    return m[a, c] * m[b, d] - m[a, d] * m[b, c]


def det(m):
    return sum(m[0, j] * cofactor(m, 0, j) for j in range(3))


def relative_trace(a, b):
    """``trace(inverse(a) @ b)`` for symmetric matrices."""
    return sum(cofactor(a, i, j) * b[i, j] for i in range(3) for j in range(3)) / det(a)


def wishart(x, df, tril, sign=1):
    scale = lower(tril)
    below, above = (scale, x)[::sign]
    ratio = mp.matrix([[cofactor(below, j, i) for j in range(3)] for i in range(3)]) * above
    trace = sum(entry**2 for entry in ratio) / det(below) ** 2
    constant = 1.5 * df * log(2) + 1.5 * log(mp.pi) + sum(lgamma((df - i) / 2) for i in range(3))
    return (sign * df - 4) * log(det(x)) - sign * df * log(det(scale)) - trace / 2 - constant


def lkj(factor, eta):
    # Lewandowski, Kurowicka and Joe's constant, for three dimensions.
    constant = 2 * (2 * eta * log(2) + lbeta(eta + 0.5, eta + 0.5))
    constant += (2 * eta - 1) * log(2) + lbeta(eta, eta)
    return (2 * eta - 1) * log(factor[1, 1]) + (2 * eta - 2) * log(factor[2, 2]) - constant


def normal(x, loc, scale):
    return -(((x - loc) / scale) ** 2) / 2 - log(scale * mp.sqrt(2 * mp.pi))


def gamma(x, k, theta):
    return (k - 1) * log(x) - x / theta - lgamma(k) - k * log(theta)


def beta(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log(1 - x) - lbeta(a, b)


def logistic(x, loc, scale):
    z = abs(x - loc) / scale
    return -z - 2 * mp.log1p(exp(-z)) - log(scale)


def student(square, size, df):
    constant = lgamma((df + size) / 2) - lgamma(df / 2) - size * log(df * mp.pi) / 2
    return constant - (df + size) / 2 * log(1 + square / df)


def truncated_normal(x, loc, scale, low, high):
    with mp.workdps(130):
        mass = mp.ncdf(high, loc, scale) - mp.ncdf(low, loc, scale)
    return normal(x, loc, scale) - log(mass)


def tanh_normal(x, loc, scale, low=-1, high=1):
    slope = (high - low) / (2 * (x - low) * (high - x))
    return normal(log((x - low) / (high - x)) / 2, loc, scale) + log(slope)


def generalized_pareto(x, loc, scale, xi):
    z = (x - loc) / scale
    return (-(1 + 1 / xi) * log(1 + xi * z) if xi else -z) - log(scale)


def extreme_value(x, loc, scale, xi):
    y = mp.log1p(xi * (x - loc) / scale) / xi if xi else (x - loc) / scale
    return -(1 + xi) * y - exp(-y) - log(scale)


def inverse_gaussian(x, mean, lam):
    return log(lam / (2 * mp.pi * x**3)) / 2 - lam * (x - mean) ** 2 / (2 * mean**2 * x)


def triangular(x, low, peak, high):
    end = low if x < peak else high
    return log(2 * (x - end) / (peak - end) / (high - low))


def dirichlet(x, alpha):
    terms = ((a - 1) * log(p) - lgamma(a) for a, p in zip(alpha, x, strict=True))
    return lgamma(sum(alpha)) + sum(terms)


def concrete(x, temperature, logit):
    weights = [exp(a) * share**-temperature for a, share in zip(logit, x, strict=True)]
    terms = (log(w / sum(weights) / share) for w, share in zip(weights, x, strict=True))
    return lgamma(len(x)) + (len(x) - 1) * log(temperature) + sum(terms)


def logistic_normal(x, loc, scale):
    free = (log((len(x) - 1 - i) * x[i] / sum(x[i + 1 :])) for i in range(len(x) - 1))
    return sum(map(normal, free, loc, scale)) - sum(map(log, x))


def gaussian(x, loc, covariance):
    offset = mp.matrix(x) - mp.matrix(loc)
    return -(relative_trace(covariance, offset * offset.T) + log(det(2 * mp.pi * covariance))) / 2


def multivariate_t(x, df, loc, tril):
    offset, shape = mp.matrix(x) - mp.matrix(loc), lower(tril) * lower(tril).T
    return student(relative_trace(shape, offset * offset.T), 3, df) - log(det(shape)) / 2


def either(*weighted):
    return log(sum(weight * exp(log_prob) for weight, log_prob in weighted))


class Row(NamedTuple):
    family: type
    parameters: list
    """Numbers and flat lists. The gradient by each is checked."""
    onto: Callable
    log_prob: Callable
    make: Callable | None = None
    size: int = 1
    moves_bounds: bool = False
    """Whether a parameter moves a bound, so that a finite difference needs a far smaller step."""

    @property
    def saturates(self):
        return self.onto not in (
            REAL,
            vector,
            simplex,
            log_simplex,
            corr_cholesky,
            correlation,
            zero_sum,
            positive_definite,
        )

    @property
    def name(self):
        return f"{self.family.__name__}-{'-'.join(map(str, np.hstack(self.parameters)[:4]))}"


REAL, POSITIVE, UNIT = between(-INF, INF), between(0, INF), between(0, 1)
TRIL, LOC = [1.5, 0.25, 0.75, -0.5, 0.125, 2], [0.5, -1, 2]


def bounded(family, parameters, bounds, log_prob, make=None):
    return Row(family, parameters, between(*bounds), log_prob, make, moves_bounds=True)


SCALARS = [
    Row(D.Beta, [0.125, 0.25], UNIT, beta),
    Row(D.Beta, [30, 1], UNIT, beta),
    Row(D.Gamma, [2**-10, 3], POSITIVE, gamma),
    Row(D.Gamma, [200, 0.25], POSITIVE, gamma),
    Row(D.Chisquare, [0.5], POSITIVE, lambda x, k: gamma(x, k / 2, 2)),
    Row(D.Exponential, [0.5], POSITIVE, lambda x, lam: log(lam) - lam * x),
    Row(D.InverseGamma, [0.125, 2], POSITIVE, lambda x, k, s: gamma(1 / x, k, 1 / s) - 2 * log(x)),
    Row(
        D.FisherSnedecor,
        [0.25, 3],
        POSITIVE,
        lambda x, m, n: beta(m * x / (m * x + n), m / 2, n / 2) + log(m * n / (m * x + n) ** 2),
    ),
    Row(D.HalfCauchy, [3], POSITIVE, lambda x, s: log(2 / mp.pi * s / (x * x + s * s))),
    Row(D.HalfNormal, [3], POSITIVE, lambda x, s: log(2) + normal(x, 0, s)),
    Row(D.LogNormal, [1, 40], POSITIVE, lambda x, mu, s: normal(log(x), mu, s) - log(x)),
    Row(
        D.Weibull,
        [2**-6, 3],
        POSITIVE,
        lambda x, k, s: log(k / s) + (k - 1) * log(x / s) - (x / s) ** k,
    ),
    Row(
        D.Kumaraswamy,
        [0.125, 0.25],
        UNIT,
        lambda x, a, b: log(a * b) + (a - 1) * log(x) + (b - 1) * log(1 - x**a),
    ),
    Row(
        D.ContinuousBernoulli,
        [-3],
        UNIT,
        lambda x, logit: x * logit + log(logit / mp.expm1(logit)),
        lambda logit: D.ContinuousBernoulli(logit=logit),
    ),
    Row(
        D.RelaxedBernoulli,
        [2**-5, 0.5],
        UNIT,
        lambda x, t, a: logistic(log(x / (1 - x)), a / t, 1 / t) - log(x * (1 - x)),
        lambda t, logit: D.RelaxedBernoulli(t, logit=logit),
    ),
    Row(D.TanhNormal, [1, 20], between(-1, 1), tanh_normal),
    bounded(D.TanhNormal, [1, 20, 3, 7], (3, 7), tanh_normal),
    bounded(D.Uniform, [-2, 5], (-2, 5), lambda x, low, high: -log(high - low)),
    bounded(D.Pareto, [3, 2**-6], (3, INF), lambda x, m, a: log(a) + a * log(m) - (a + 1) * log(x)),
    bounded(D.GeneralizedPareto, [1, 2, 0.5], (1, INF), generalized_pareto),
    bounded(D.GeneralizedPareto, [1, 2, 0], (1, INF), generalized_pareto),
    bounded(D.GeneralizedPareto, [1, 2, -8], (1, 1.25), generalized_pareto),
    bounded(D.GeneralizedPareto, [1, 2, -0.25], (1, 9), generalized_pareto),
    bounded(D.GeneralizedExtremeValue, [1, 2, 0.5], (-3, INF), extreme_value),
    bounded(D.GeneralizedExtremeValue, [1, 2, -8], (-INF, 1.25), extreme_value),
    bounded(D.Triangular, [-2, 1, 5], (-2, 5), triangular),
    Row(D.InverseGaussian, [2, 0.125], POSITIVE, inverse_gaussian),
    Row(D.Gompertz, [0.125, 3], POSITIVE, lambda x, c, s: log(c / s) + x / s - c * mp.expm1(x / s)),
    Row(
        D.LogLogistic,
        [2**-5, 3],
        POSITIVE,
        lambda x, k, s: logistic(log(x), log(s), 1 / k) - log(x),
    ),
    Row(
        D.AsymmetricLaplace,
        [1.5, 2, 0.5],
        REAL,
        lambda x, m, s, k: min((x - m) / k, (m - x) * k) / s - log(s * (k + 1 / k)),
    ),
    Row(
        D.GeneralizedNormal,
        [1.5, 2, 0.75],
        REAL,
        lambda x, m, s, b: -(abs((x - m) / s) ** b) - log(2 * s) - lgamma(1 + 1 / b),
    ),
    Row(
        D.SkewNormal,
        [3, 1, 2],
        REAL,
        lambda x, a, m, s: normal(x, m, s) + log(2 * mp.ncdf(a * (x - m) / s)),
    ),
    Row(D.TruncatedNormal, [1, 2, -1, 6], between(-1, 6), truncated_normal),
    *(
        Row(
            D.TruncatedNormal,
            [1, 2],
            between(*bounds),
            lambda x, loc, scale, bounds=bounds: truncated_normal(x, loc, scale, *bounds),
            lambda loc, scale, bounds=bounds: D.TruncatedNormal(loc, scale, *bounds),
        )
        for bounds in [(4, INF), (-INF, 3)]
    ),
    Row(D.Normal, [1, 2], REAL, normal),
    Row(D.Logistic, [1, 2], REAL, logistic),
    Row(D.Laplace, [1.5, 2], REAL, lambda x, loc, s: -abs(x - loc) / s - log(2 * s)),
    Row(D.Gumbel, [1, 2], REAL, lambda x, loc, s: (loc - x) / s - exp((loc - x) / s) - log(s)),
    Row(
        D.Cauchy,
        [1, 2],
        REAL,
        lambda x, loc, s: student(((x - loc) / s) ** 2, 1, mp.mpf(1)) - log(s),
    ),
    Row(
        D.StudentT, [3, 1, 2], REAL, lambda x, df, m, s: student(((x - m) / s) ** 2, 1, df) - log(s)
    ),
    Row(
        D.LogitRelaxedBernoulli,
        [0.25, 0.5],
        REAL,
        lambda x, t, a: logistic(x, a / t, 1 / t),
        lambda t, logit: D.LogitRelaxedBernoulli(t, logit=logit),
    ),
    Row(
        D.VonMises,
        [1, 2],
        REAL,
        lambda x, loc, kappa: kappa * mp.cos(x - loc) - log(2 * mp.pi * mp.besseli(0, kappa)),
    ),
]

ARRAYS = [
    Row(
        D.Dirichlet,
        [[2**-10, 0.25, 3, 0.125]],
        simplex,
        dirichlet,
        size=3,
    ),
    Row(
        D.RelaxedOneHotCategorical,
        [2**-6, LOC],
        simplex,
        concrete,
        lambda t, logit: D.RelaxedOneHotCategorical(t, logit=logit),
        2,
    ),
    Row(
        D.ExpRelaxedOneHotCategorical,
        [2**-6, LOC],
        log_simplex,
        lambda x, t, logit: concrete([exp(entry) for entry in x], t, logit) + sum(x),
        lambda t, logit: D.ExpRelaxedOneHotCategorical(t, logit=logit),
        2,
    ),
    Row(D.LogisticNormal, [LOC, [30, 40, 50]], simplex, logistic_normal, size=3),
    Row(D.LKJCholesky, [2**-6], corr_cholesky, lkj, lambda eta: D.LKJCholesky(3, eta), 3),
    Row(
        D.Wishart,
        [2.0625, TRIL],
        positive_definite,
        wishart,
        lambda df, packed: D.Wishart(df, scale_tril=tril(packed)),
        6,
    ),
    Row(
        D.InverseWishart,
        [2.5, TRIL],
        positive_definite,
        functools.partial(wishart, sign=-1),
        lambda df, packed: D.InverseWishart(df, scale_tril=tril(packed)),
        6,
    ),
    Row(
        D.MultivariateNormal,
        [LOC, TRIL],
        vector,
        lambda x, loc, packed: gaussian(x, loc, lower(packed) * lower(packed).T),
        lambda loc, packed: D.MultivariateNormal(loc, scale_tril=tril(packed)),
        3,
    ),
    Row(
        D.LowRankMultivariateNormal,
        [LOC, [1, -2, 0.5], [1, 2, 3]],
        vector,
        lambda x, loc, w, d: gaussian(x, loc, mp.matrix(w) * mp.matrix(w).T + mp.diag(d)),
        lambda loc, w, d: D.LowRankMultivariateNormal(loc, w[:, None], d),
        3,
    ),
    Row(
        D.MultivariateStudentT,
        [3, LOC, TRIL],
        vector,
        multivariate_t,
        lambda df, loc, packed: D.MultivariateStudentT(df, loc, scale_tril=tril(packed)),
        3,
    ),
    Row(
        D.MatrixNormal,
        [LOC, TRIL],
        vector,
        lambda x, loc, packed: gaussian(x, loc, 4 * lower(packed) * lower(packed).T),
        lambda loc, packed: D.MatrixNormal(
            loc[:, None], row_scale_tril=tril(packed), column_scale_tril=[[2]]
        ),
        3,
    ),
    Row(
        D.Independent,
        [[0.125, 2], [3, 0.25]],
        each(UNIT),
        lambda x, a, b: sum(map(beta, x, a, b)),
        lambda a, b: D.Independent(D.Beta(a, b), 1),
        2,
    ),
]

WEIGHTS = [0.25, 0.75]
UNIT_NOISE = D.MultivariateNormal([0], [[1]])


def cut(log_prob, cdf, low, high):
    def restricted(x, *parameters):
        with mp.workdps(130):
            mass = cdf(high, *parameters) - cdf(low, *parameters)
        return log_prob(x, *parameters) - log(mass)

    return restricted


def autoregressive(a):
    factor = lower([1, a, 1, a * a, a, 1])
    return factor * factor.T


def gamma_cdf(x, k, theta):
    return mp.gammainc(k, 0, x / theta, regularized=True)


WRAPPED_SCALARS = [
    Row(
        D.MixtureSameFamily,
        [[2**-7, 3], [0.25, 0.125]],
        UNIT,
        lambda x, a, b: either(*zip(WEIGHTS, map(beta, [x, x], a, b), strict=True)),
        lambda a, b: D.MixtureSameFamily(D.Categorical(WEIGHTS), D.Beta(a, b)),
    ),
    Row(
        D.Mixture,
        [2**-7, 30],
        POSITIVE,
        lambda x, k, s: either((0.25, gamma(x, k, 1)), (0.75, normal(log(x), 0, s) - log(x))),
        lambda k, s: D.Mixture(D.Categorical(WEIGHTS), [D.Gamma(k, 1), D.LogNormal(0, s)]),
    ),
    Row(
        D.Truncated,
        [2**-7, 2],
        between(0, 5),
        cut(gamma, gamma_cdf, 0, 5),
        lambda k, theta: D.Truncated(D.Gamma(k, theta), high=5),
    ),
    Row(
        D.Truncated,
        [0.5, 0.125],
        between(0.25, 1),
        cut(beta, lambda x, a, b: mp.betainc(a, b, 0, x, regularized=True), 0.25, 1),
        lambda a, b: D.Truncated(D.Beta(a, b), low=0.25),
    ),
    Row(
        D.Truncated,
        [1, 2, 30, 31],
        between(30, 31),
        truncated_normal,
        lambda loc, scale, low, high: D.Truncated(D.Normal(loc, scale), low, high),
    ),
    Row(
        D.TransformedDistribution,
        [0.125, 3],
        between(2, INF),
        lambda x, k, theta: gamma(1 / (x - 2), k, theta) - 2 * log(x - 2),
        lambda k, theta: D.TransformedDistribution(D.Gamma(k, theta), [Power(-1), Affine(2, 1)]),
    ),
]
ARRAYS += [
    Row(
        D.Masked,
        [[0.125, 2], 0.25],
        each(UNIT),
        lambda x, a, b: beta(x[0], a[0], b) + beta(x[1], a[1], b),
        lambda a, b: D.Independent(D.Masked(D.Beta(a, b), True), 1),
        2,
    ),
    Row(
        D.MixtureSameFamily,
        [[2**-6, 0.25, 3, 2, 0.125, 1]],
        simplex,
        lambda x, alpha: either((0.25, dirichlet(x, alpha[:3])), (0.75, dirichlet(x, alpha[3:]))),
        lambda alpha: D.MixtureSameFamily(D.Categorical(WEIGHTS), D.Dirichlet(alpha.reshape(2, 3))),
        2,
    ),
    Row(
        D.HiddenMarkovModel,
        [[0.125, 2], 0.25],
        each(UNIT),
        lambda x, a, b: either(
            *(
                (WEIGHTS[i] * WEIGHTS[i ^ j], beta(x[0], a[i], b) + beta(x[1], a[j], b))
                for i, j in np.ndindex(2, 2)
            )
        ),
        lambda a, b: D.HiddenMarkovModel(
            np.log(WEIGHTS, dtype=a.dtype),
            np.log([WEIGHTS, WEIGHTS[::-1]], dtype=a.dtype),
            D.Beta(a, b),
            2,
        ),
        2,
    ),
    Row(
        D.LinearGaussianSSM,
        [[0.5]],
        vector,
        lambda x, a: gaussian(x, [0] * 3, autoregressive(*a) + mp.eye(3)),
        lambda a: D.LinearGaussianSSM(UNIT_NOISE, a[:, None], UNIT_NOISE, [[1]], UNIT_NOISE, 3),
        3,
    ),
    Row(
        D.GaussianNoise,
        [LOC, 3],
        vector,
        lambda x, loc, s: gaussian(x, loc, s * s * autoregressive(1)),
        lambda loc, s: D.GaussianNoise(s * np.tri(3, 4, dtype=s.dtype), loc),
        3,
    ),
]


def correlation(u):
    """Gives the factor, as ``positive_definite`` does."""
    factor, log_det = corr_cholesky(u)
    return factor, log_det + log(factor[1, 1])


def zero_sum(u):
    shift = sum(u) / (3 + mp.sqrt(3))
    return [u[0] - shift, u[1] - shift, -sum(u) / mp.sqrt(3)], 0


PATH = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
ARRAYS += [
    Row(
        D.LKJ,
        [2**-6],
        correlation,
        lambda factor, eta: lkj(factor, eta) - log(factor[1, 1]),
        lambda eta: D.LKJ(3, eta),
        3,
    ),
    Row(
        D.ZeroSumNormal,
        [3],
        zero_sum,
        lambda x, s: sum(normal(entry, 0, s) for entry in x) - normal(0, 0, s),
        lambda scale: D.ZeroSumNormal(scale, 3),
        2,
    ),
    Row(
        D.GaussianRandomWalk,
        [3],
        vector,
        lambda x, s: gaussian(x, [0] * 3, s * s * autoregressive(1)),
        lambda scale: D.GaussianRandomWalk(scale, 3),
        3,
    ),
    Row(
        D.CAR,
        [LOC, 0.75, 2],
        vector,
        lambda x, loc, a, t: gaussian(
            x, loc, (t * (mp.diag([1, 2, 1]) - a * mp.matrix(PATH))) ** -1
        ),
        lambda loc, a, t: D.CAR(loc, a, t, PATH),
        3,
    ),
    Row(
        D.GaussianCopula,
        [LOC, 40],
        each(POSITIVE),
        lambda x, mu, s: (
            gaussian([*map(log, x)], mu, s * s * mp.matrix([[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]))
            - sum(map(log, x))
        ),
        lambda mu, s: D.GaussianCopula(
            D.LogNormal(mu, s), [[1, 0, 0], [0.5, 0.75**0.5, 0], [0, 0, 1]]
        ),
        3,
    ),
]
SCALARS += WRAPPED_SCALARS
ROWS = SCALARS + ARRAYS
