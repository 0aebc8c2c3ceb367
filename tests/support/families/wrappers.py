"""Mixtures and wrappers, against weighted sums of SciPy's distributions."""

import numpy as np
from scipy import optimize, stats

import chainprob.distributions as D
from chainprob import transforms

from support.families.counts import NOT_COUNTS
from support.families.scalars import LOC_SCALE, NEGATIVE, entropy_by_quadrature, truncated
from support.rows import MOMENTS, POSITIVE, PROBABILITY, REAL, Family, Values, between, simplex

# Exact even in float16, so that a draw at a bound is there in every dtype.
BOUNDS = {
    "low": Values(lambda rng, shape: rng.integers(-96, -12, shape) / 64, np.nan),
    "high": Values(lambda rng, shape: rng.integers(12, 96, shape) / 64, np.nan),
}
NEAR_ZERO = {"loc": between(-1, 1), "scale": POSITIVE}
RATE = between(1, 5, bad=-1)


def wrapping(wrapper, base, *own, **settings):
    """A constructor that hands the parameters named ``own`` to the wrapper, and the rest on."""

    def make(validate_args=None, **given):
        mine = {name: given.pop(name) for name in own}
        inner = base(**given, validate_args=validate_args)
        return wrapper(inner, **mine, **settings, validate_args=validate_args)

    return make


def tabulated(values, weights):
    return stats.rv_discrete(values=(values, weights / weights.sum()))


class Weighted:
    """A weighted sum of densities, and of ``atoms``, a dict from values to their masses."""

    def __init__(self, weights, parts, atoms=None):
        atoms = {float(value): mass for value, mass in (atoms or {}).items()}

        def total(method, at_atom):
            return lambda x: (
                sum(w * getattr(part, method)(x) for w, part in zip(weights, parts, strict=True))
                + sum(mass * at_atom(x, value) for value, mass in atoms.items())
            )

        def raw(power):
            smooth = sum(w * part.moment(power) for w, part in zip(weights, parts, strict=True))
            return smooth + sum(mass * value**power for value, mass in atoms.items())

        self.pdf = total("pdf", lambda x, value: 0)
        self.cdf, self.sf = total("cdf", np.greater_equal), total("sf", np.less)
        self.logpdf = lambda x: np.log(atoms.get(float(x)) or self.pdf(x))
        self.logcdf, self.logsf = lambda x: np.log(self.cdf(x)), lambda x: np.log(self.sf(x))
        self.mean, self.var = lambda: raw(1), lambda: raw(2) - raw(1) ** 2
        self.std = lambda: np.sqrt(self.var())

    def ppf(self, q):
        return optimize.brentq(lambda x: self.cdf(x) - q, -50, 50, xtol=1e-14)


def highest_peak(frozen):
    grid = np.linspace(-3, 3, 601)
    near = grid[frozen.pdf(grid).argmax()]

    def slope(x):
        close, far = (frozen.pdf(x + h) - frozen.pdf(x - h) for h in (3e-4, 6e-4))
        return 8 * close - far

    return optimize.brentq(slope, near - 0.01, near + 0.01, xtol=1e-14)


def mixture_row(name, make, parameters, reference):
    mode = {"mode": lambda **given: highest_peak(reference(**given))}
    rest = {"lacks": ("entropy",), "has_rsample": False, "waits": ("icdf", "mode")}
    return Family(name, make, parameters, reference, mode, **rest)


def censored(loc, scale, low, high):
    base = stats.norm(loc, scale)
    atoms = {float(low): base.cdf(low), float(high): base.sf(high)}
    inside, rest = truncated(loc, scale, low, high), 1 - sum(atoms.values())
    frozen = Weighted([rest], [inside], atoms)
    frozen.ppf = lambda q: np.clip(base.ppf(q), low, high)
    frozen.entropy = lambda: (
        stats.entropy([rest, *atoms.values()]) + rest * entropy_by_quadrature(inside)
    )
    return frozen


def truncated_counts(lam):
    return tabulated(np.arange(1, 7), stats.poisson.pmf(np.arange(1, 7), lam))


def binned(loc, scale):
    edges = np.r_[-np.inf, np.arange(-3, 3) + 0.5, np.inf]
    return tabulated(np.arange(-3, 4), np.diff(stats.norm.cdf(edges, loc, scale)))


def gated(keeps_zeros):
    def reference(lam, p):
        values = np.arange(60)
        rest = stats.poisson.pmf(values, lam) * ((values > 0) | keeps_zeros)
        return tabulated(values, p * (values == 0) + (1 - p) * rest / rest.sum())

    return reference


def same_family(p, validate_args=None, **given):
    check = {"validate_args": validate_args}
    return D.MixtureSameFamily(D.Categorical(p, **check), D.Normal(**given, **check), **check)


def two_families(loc, scale, p, validate_args=None):
    check = {"validate_args": validate_args}
    components = [D.Normal(loc, 1, **check), D.Logistic(0.5, scale, **check)]
    return D.Mixture(D.Categorical(p, **check), components, **check)


ROWS = [
    mixture_row(
        "MixtureSameFamily",
        same_family,
        {
            "loc": between(-2, 2, event_shape=(2,)),
            "scale": between(0.5, 2, -1, (2,)),
            "p": simplex(2),
        },
        lambda loc, scale, p: Weighted(p, list(map(stats.norm, loc, scale))),
    ),
    mixture_row(
        "Mixture",
        two_families,
        {**LOC_SCALE, "p": simplex(2)},
        lambda loc, scale, p: Weighted(p, [stats.norm(loc), stats.logistic(0.5, scale)]),
    ),
    Family(
        "Truncated-density",
        wrapping(D.Truncated, D.Normal, *BOUNDS),
        {**NEAR_ZERO, **BOUNDS},
        truncated,
        {"entropy": lambda **parameters: entropy_by_quadrature(truncated(**parameters))},
        lacks=("mode",),
        outside=(-2, 2),
        waits=("sample", "icdf", *MOMENTS),
    ),
    Family(
        "Truncated-counts",
        wrapping(D.Truncated, D.Poisson, low=1, high=6),
        {"lam": RATE},
        truncated_counts,
        lacks=("mode",),
        outside=(0, 7, *NOT_COUNTS),
        waits=("sample", "icdf", *MOMENTS),
    ),
    Family(
        "Censored",
        wrapping(D.Censored, D.Normal, *BOUNDS),
        {**NEAR_ZERO, **BOUNDS},
        censored,
        lacks=("mode",),
        outside=(-2, 2),
        waits=MOMENTS,
    ),
    Family(
        "Discretized",
        wrapping(D.Discretized, D.Normal, low=-3, high=3),
        NEAR_ZERO,
        binned,
        lacks=("mode",),
        outside=(-4, 0.5, 4, np.inf),
        waits=("icdf", *MOMENTS),
    ),
    Family(
        "ZeroInflated",
        wrapping(D.ZeroInflated, D.Poisson, "p"),
        {"lam": RATE, "p": PROBABILITY},
        gated(keeps_zeros=True),
        lacks=("mode",),
        outside=NOT_COUNTS,
        waits=("icdf",),
    ),
    Family(
        "Hurdle",
        wrapping(D.Hurdle, D.Poisson, "p"),
        {"lam": RATE, "p": PROBABILITY},
        gated(keeps_zeros=False),
        lacks=("mode",),
        outside=NOT_COUNTS,
        waits=("sample", "icdf"),
    ),
    Family("Masked", wrapping(D.Masked, D.Gumbel, mask=True), LOC_SCALE, stats.gumbel_r),
    Family(
        "TransformedDistribution-affine",
        wrapping(D.TransformedDistribution, D.Gumbel, transforms=transforms.Affine(1, -2)),
        LOC_SCALE,
        lambda loc, scale: stats.gumbel_l(1 - 2 * loc, 2 * scale),
    ),
    Family(
        "TransformedDistribution-exp",
        wrapping(D.TransformedDistribution, D.Normal, transforms=transforms.Exp()),
        {"loc": REAL, "scale": between(0.2, 0.5, -1)},
        lambda loc, scale: stats.lognorm(scale, 0, np.exp(loc)),
        lacks=MOMENTS,
        outside=NEGATIVE,
    ),
]
