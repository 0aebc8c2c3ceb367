"""Stacks of wrappers and transforms, beside a model of each that uses only NumPy and SciPy."""

from collections.abc import Callable
from typing import NamedTuple

import chainer.functions as F
import numpy as np
from scipy import optimize, special, stats

import chainprob.distributions as D
import chainprob.transforms as T

INF = np.inf
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


def tidy(x):
    """Numbers that differ only by float64's rounding become one."""
    return np.round(x, 10) + 0.0


class Model(NamedTuple):
    """Listed atoms, and a density that is smooth between its ``edges``."""

    atoms: np.ndarray
    masses: np.ndarray
    density: Callable = np.zeros_like
    below: Callable = np.zeros_like
    """The density's integral up to a point."""
    edges: np.ndarray = np.zeros(0)

    @classmethod
    def of(cls, frozen, *kinks):
        if hasattr(frozen, "pmf"):
            atoms = np.arange(60.0)
            return cls(atoms, frozen.pmf(atoms)).merged()
        levels = special.expit(np.linspace(-30, 30, 41))
        edges = np.unique([*frozen.ppf(levels), *kinks, *filter(np.isfinite, frozen.support())])
        return cls(np.zeros(0), np.zeros(0), frozen.pdf, frozen.cdf, edges)

    def merged(self):
        _, first, index = np.unique(tidy(self.atoms), True, True)
        atoms = self.atoms[first] * (tidy(self.atoms[first]) != 0)
        masses = np.bincount(index, self.masses, len(atoms))
        return self._replace(atoms=atoms[masses > 0], masses=masses[masses > 0])

    def cdf(self, x):
        x = np.asarray(x, float)
        return self.below(x) + (tidy(self.atoms) <= tidy(x)[..., None]) @ self.masses

    def icdf(self, q):
        ends = np.concatenate([self.atoms, self.edges])
        x = optimize.brentq(lambda x: self.cdf(x) - q, ends.min() - 1, ends.max() + 1, xtol=1e-12)
        near = self.atoms[abs(self.atoms - x) < 1e-9]
        return float(near[0] if len(near) else x)

    def nodes(self):
        """Points and widths for the density's integral."""
        half = np.diff(self.edges)[:, None] / 2
        return (self.edges[:-1, None] + half * (1 + _NODES)).ravel(), (half * _WEIGHTS).ravel()

    def mean(self):
        x, width = self.nodes()
        return self.atoms @ self.masses + (x * width) @ self.density(x)

    def times(self, weight):
        return self._replace(
            masses=weight * self.masses,
            density=lambda x: weight * self.density(x),
            below=lambda x: weight * self.below(x),
        )

    def plus(self, other):
        return Model(
            np.concatenate([self.atoms, other.atoms]),
            np.concatenate([self.masses, other.masses]),
            lambda x: self.density(x) + other.density(x),
            lambda x: self.below(x) + other.below(x),
            np.union1d(self.edges, other.edges),
        ).merged()

    def within(self, low, high):
        kept = (tidy(self.atoms) >= tidy(low)) & (tidy(self.atoms) <= tidy(high))
        return Model(
            self.atoms[kept],
            self.masses[kept],
            lambda x: self.density(x) * (x >= low) * (x <= high),
            lambda x: self.below(np.clip(x, low, high)) - self.below(np.array(float(low))),
            np.unique(np.clip(self.edges, low, high)),
        )

    def mapped(self, forward, inverse, slope, rises=True):
        def density(y):
            with np.errstate(all="ignore"):
                return np.nan_to_num(self.density(inverse(y)) / abs(slope(inverse(y))))

        def below(y):
            with np.errstate(all="ignore"):
                mass = self.below(inverse(y))
            return mass if rises else self.below(np.array(INF)) - mass

        atoms, edges = forward(self.atoms), np.sort(forward(self.edges))
        return Model(atoms, self.masses, density, below, edges).merged()

    def refined(self):
        """With each panel in three, as a curved map needs."""
        inner = np.linspace(self.edges[:-1], self.edges[1:], 4)[1:-1]
        return self._replace(edges=np.union1d(self.edges, inner))


def point(x, mass):
    return Model(np.array([float(x)]), np.array([float(mass)]))


def share(p):
    return D.TransformedDistribution(D.Binomial(4, p), T.Affine(0, 0.25))


def affine(model, loc, scale):
    return model.mapped(
        lambda x: loc + scale * x, lambda y: (y - loc) / scale, lambda x: scale, scale > 0
    )


def censored(model, low, high):
    below = model.cdf(low) - model.masses[tidy(model.atoms) == tidy(low)].sum()
    ends = point(low, below).plus(point(high, 1 - model.cdf(high) if high < INF else 0))
    return model.within(low, high).plus(ends)


def rounded(model, width, origin):
    ends = np.concatenate([model.atoms, model.edges])
    first, last = np.floor((ends.min() - origin) / width), np.ceil((ends.max() - origin) / width)
    centres = origin + width * np.arange(first, last + 1)
    # Each atom goes to its bin whole, so that a small one is not lost in a difference.
    index = np.searchsorted(tidy(centres + width / 2), tidy(model.atoms))
    masses = model.below(centres + width / 2) - model.below(centres - width / 2)
    return Model(centres, masses + np.bincount(index, model.masses, len(centres))).merged()


def inflated(model, p):
    return model.times(1 - p).plus(point(0, p))


def without_zero(model):
    kept = model.atoms != 0
    rest = model._replace(atoms=model.atoms[kept], masses=model.masses[kept])
    return rest.times(1 / rest.cdf(INF))


# Each base has one parameter, between 0 and 1. A pair makes the distribution and its model.
BASES = {
    "normal": (lambda t: D.Normal(t, 1), lambda t: Model.of(stats.norm(t))),
    "gamma": (lambda t: D.Gamma(3, t), lambda t: Model.of(stats.gamma(3, scale=t))),
    "beta": (lambda t: D.Beta(2, 1.5 + t), lambda t: Model.of(stats.beta(2, 1.5 + t))),
    "laplace": (
        lambda t: D.Laplace(0.3, t / 2),
        lambda t: Model.of(stats.laplace(0.3, t / 2), 0.3),
    ),
    "poisson": (lambda t: D.Poisson(3 * t), lambda t: Model.of(stats.poisson(3 * t))),
    "bernoulli": (D.Bernoulli, lambda t: Model.of(stats.bernoulli(t))),
    "binomial": (lambda t: D.Binomial(5, t), lambda t: Model.of(stats.binom(5, t))),
    "share": (share, lambda t: affine(Model.of(stats.binom(4, t)), 0, 0.25)),
    "tenths": (
        lambda t: D.Discretized(D.Normal(t, 0.25), 0.1),
        lambda t: rounded(Model.of(stats.norm(t, 0.25)), 0.1, 0),
    ),
    "rainfall": (
        lambda t: D.ZeroInflated(D.Gamma(2, t), 0.3),
        lambda t: inflated(Model.of(stats.gamma(2, scale=t)), 0.3),
    ),
    "tobit": (
        lambda t: D.Censored(D.Normal(t, 1), -0.7, 1.3),
        lambda t: censored(Model.of(stats.norm(t)), -0.7, 1.3),
    ),
}


def _bounds(model, u, v):
    """On an atom or a short decimal, and one of them sometimes left out."""
    low, high = model.icdf(0.03 + 0.3 * u), model.icdf(0.97 - 0.3 * v)
    if low not in model.atoms or int(100 * u) % 3 == 0:
        low = np.floor(10 * low) / 10
    if high not in model.atoms or int(100 * v) % 3 == 0 or high <= low:
        high = np.floor(10 * high + 1) / 10
    return float(-INF if u < 0.15 else low), float(INF if v < 0.15 <= u else high)


def _pick(u, *options):
    return options[min(int(u * len(options)), len(options) - 1)]


def _extent(model):
    return abs(np.concatenate([model.atoms, model.edges])).max()


# A layer looks at the model below it, and takes two numbers from 0 to 1. It returns None if it does
# not apply, or a pair of functions of what is below it and of the parameter.
def truncate(model, u, v):
    bounds = _bounds(model, u, v)
    return (
        lambda d, t: D.Truncated(d, *bounds),
        lambda m, t: m.within(*bounds).times(1 / m.within(*bounds).cdf(INF)),
    )


def censor(model, u, v):
    bounds = _bounds(model, u, v)
    return lambda d, t: D.Censored(d, *bounds), lambda m, t: censored(m, *bounds)


def discretize(model, u, v):
    width = _pick(u, 0.1, 0.25, 0.5, 1, 2)
    if _extent(model) > 100:
        return None
    if v < 0.5:
        return lambda d, t: D.Discretized(d, width), lambda m, t: rounded(m, width, 0)
    low = _pick(2 * v - 1, -1, -0.3, 0.25)
    return (
        lambda d, t: D.Discretized(d, width, low),
        lambda m, t: censored(rounded(m, width, low), low, INF),
    )


def inflate(model, u, v):
    return lambda d, t: D.ZeroInflated(d, t / 2), lambda m, t: inflated(m, t / 2)


def hurdle(model, u, v):
    if model.masses[model.atoms == 0].sum() > 0.99:
        return None
    return (
        lambda d, t: D.Hurdle(d, logit=t - 1),
        lambda m, t: inflated(without_zero(m), special.expit(t - 1)),
    )


def mix(model, u, v):
    names = ["normal", "beta", "rainfall", "tobit"]
    if not len(model.edges):
        names = ["poisson", "bernoulli", "share", "tenths"]
    make, other = BASES[_pick(u, *names)]
    return (
        lambda d, t: D.Mixture(D.Categorical(F.stack([t, 1 - t])), [d, make(t)]),
        lambda m, t: m.times(t).plus(other(t).times(1 - t)),
    )


def mix_batch(model, u, v):
    locs, scales = [0, _pick(u, 0.5, -1, 0.1)], [1, _pick(v, 1, -0.5, 2)]

    def make(d, t):
        components = D.TransformedDistribution(d, T.Affine(locs, scales))
        return D.MixtureSameFamily(D.Categorical(logit=F.stack([t, 0 * t])), components)

    def expected(m, t):
        return m.times(special.expit(t)).plus(
            affine(m, locs[1], scales[1]).times(special.expit(-t))
        )

    return make, expected


def mask(model, u, v):
    return lambda d, t: D.Masked(d, True), lambda m, t: m


def shift(model, u, v):
    loc, scale = _pick(u, 0, -0.3, 0.5, 1), _pick(v, 0.1, 0.25, -1, 3, -0.2)
    return (
        lambda d, t: D.TransformedDistribution(d, T.Affine(loc, scale)),
        lambda m, t: affine(m, loc, scale),
    )


def bend(model, u, v):
    """The scale keeps the map from saturating, where float32 could not tell the atoms apart."""
    scale = float(2.0 ** np.floor(np.log2(4 / max(_extent(model), 1))))
    transform, *functions = _pick(
        u,
        (T.Exp(), np.exp, lambda y: np.log(np.maximum(y, 0)), np.exp),
        (
            T.Sigmoid(),
            special.expit,
            lambda y: special.logit(np.clip(y, 0, 1)),
            lambda x: special.expit(x) * special.expit(-x),
        ),
    )
    return (
        lambda d, t: D.TransformedDistribution(d, [T.Affine(0, scale), transform]),
        lambda m, t: affine(m, 0, scale).refined().mapped(*functions),
    )


LAYERS = {
    layer.__name__: layer
    for layer in (truncate, censor, discretize, inflate, hurdle, mix, mix_batch, mask, shift, bend)
}


def stack(base, layers, t):
    """Two functions of the parameter, for the distribution and its model. ``t`` sets the bounds."""
    pairs, model = [], BASES[base][1](t)
    for name, u, v in layers:
        if pair := LAYERS[name](model, u, v):
            pairs.append(pair)
            model = pair[1](model, t)

    def build(side, t):
        built = BASES[base][side](t)
        for pair in pairs:
            built = pair[side](built, t)
        return built

    return lambda t: build(0, t), lambda t: build(1, t)
