"""Moments at extreme parameters against mpmath, to the same standard as in test_extremes."""

import os

import mpmath as mp
import numpy as np
import pytest

import chainprob.distributions as D

from support import host, leaf, slopes
from support.exact import decades, lbeta, log, psi, signed, whole

DRAWS = int(os.environ.get("CHAINPROB_TEST_DRAWS", "12"))
SHAPE, SCALE, LOGIT = decades(-9, 12), decades(-9, 9), signed(-9, 1.9)


def above(least):
    return lambda rng: least + decades(-6, 12)(rng)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def from_raw(raw, **others):
    return {
        "mean": lambda *p: raw(1, *p),
        "variance": lambda *p: raw(2, *p) - raw(1, *p) ** 2,
    } | others


def truncated_raw(order, low, high):
    mass = (mp.erfc(low / mp.sqrt(2)) - mp.erfc(high / mp.sqrt(2))) / 2
    edges = low ** (order - 1) * mp.npdf(low) - high ** (order - 1) * mp.npdf(high)
    return order - 1 + edges / mass


def beta_entropy(a, b):
    return lbeta(a, b) - (a - 1) * psi(a) - (b - 1) * psi(b) + (a + b - 2) * psi(a + b)


def first(d):
    """The first entry of each moment of a family of vectors."""

    class First:
        def __getattr__(self, name):
            return getattr(d, name)[..., 0]

    return First()


def pair(a, b):
    return np.stack([a, b], -1)


def beta_variance(a, b):
    return a * b / (a + b) ** 2 / (a + b + 1)


def trial_variance(logit):
    return sigmoid(logit) * sigmoid(-logit)


def labels_near_1000(logit):
    logits = np.full((len(logit), 1001), -np.inf, logit.dtype)
    logits[:, 999], logits[:, 1000] = 0, logit
    return D.Categorical(logit=logits)


ROWS = {
    "Beta": (
        D.Beta,
        [SHAPE, SHAPE],
        from_raw(lambda r, a, b: mp.rf(a, r) / mp.rf(a + b, r), entropy=beta_entropy),
    ),
    "Kumaraswamy": (
        D.Kumaraswamy,
        [SHAPE, SHAPE],
        from_raw(
            lambda r, a, b: b * mp.exp(lbeta(1 + r / a, b)),
            entropy=lambda a, b: 1 - 1 / b + (1 - 1 / a) * (psi(b + 1) + mp.euler) - log(a * b),
        ),
    ),
    "Kumaraswamy-peak": (
        D.Kumaraswamy,
        [above(1), above(1)],
        {"mode": lambda a, b: ((a - 1) / (a * b - 1)) ** (1 / a)},
    ),
    "Weibull": (
        D.Weibull,
        [decades(-1.5, 12), SCALE],
        from_raw(lambda r, k, s: s**r * mp.gamma(1 + r / k)),
    ),
    "Gamma": (D.Gamma, [SHAPE, SCALE], from_raw(lambda r, k, s: s**r * mp.rf(k, r))),
    "InverseGamma": (
        D.InverseGamma,
        [above(2), SCALE],
        from_raw(lambda r, k, s: s**r * mp.rf(k, -r)),
    ),
    "LogNormal": (
        D.LogNormal,
        [signed(-3, 1.3), decades(-12, 0.7)],
        from_raw(lambda r, mu, s: mp.exp(r * mu + (r * s) ** 2 / 2)),
    ),
    "Pareto": (D.Pareto, [SCALE, above(2)], from_raw(lambda r, s, a: s**r * a / (a - r))),
    "GeneralizedPareto": (
        lambda s, xi: D.GeneralizedPareto(0, s, 0.5 - xi),
        [SCALE, lambda rng: 2.0 ** rng.integers(-20, 20)],
        from_raw(
            lambda r, s, xi: mp.factorial(r) * s**r / mp.fprod(1 - j * (0.5 - xi) for j in {1, r})
        ),
    ),
    "FisherSnedecor": (
        D.FisherSnedecor,
        [SHAPE, above(4)],
        from_raw(lambda r, m, n: (n / m) ** r * mp.rf(m / 2, r) * mp.rf(n / 2, -r)),
    ),
    "TruncatedNormal": (
        lambda low, high: D.TruncatedNormal(0, 1, np.minimum(low, high), np.maximum(low, high)),
        [decades(-9, 4), decades(-9, 4)],
        from_raw(truncated_raw),
    ),
    "ContinuousBernoulli": (
        lambda logit: D.ContinuousBernoulli(logit=logit),
        [signed(-12, 9)],
        {
            "mean": lambda t: -1 / mp.expm1(-t) - 1 / t,
            "variance": lambda t: 1 / t**2 - 1 / (2 * mp.sinh(t / 2)) ** 2,
        },
    ),
    "VonMises": (
        lambda k: D.VonMises(0, k),
        [SHAPE],
        {"variance": lambda k: 1 - mp.besseli(1, k) / mp.besseli(0, k)},
    ),
    "Binomial": (
        lambda n, logit: D.Binomial(n, logit=logit),
        [whole(0, 18), LOGIT],
        {"mean": lambda n, t: n * sigmoid(t), "variance": lambda n, t: n * trial_variance(t)},
    ),
    "Geometric": (
        lambda logit: D.Geometric(logit=logit),
        [LOGIT],
        {"variance": lambda t: sigmoid(-t) / sigmoid(t) ** 2},
    ),
    "NegativeBinomial": (
        lambda n, logit: D.NegativeBinomial(n, logit=logit),
        [SHAPE, LOGIT],
        {"mean": lambda n, t: n * mp.exp(-t), "variance": lambda n, t: n * mp.exp(-t) / sigmoid(t)},
    ),
    "BetaBinomial": (
        D.BetaBinomial,
        [whole(0, 18), SHAPE, SHAPE],
        {"variance": lambda n, a, b: n * (a + b + n) * beta_variance(a, b)},
    ),
    "Dirichlet": (
        lambda a, b: first(D.Dirichlet(pair(a, b))),
        [SHAPE, SHAPE],
        {"variance": beta_variance},
    ),
    "Dirichlet-entropy": (
        lambda a, b: D.Dirichlet(pair(a, b)),
        [SHAPE, SHAPE],
        {"entropy": beta_entropy},
    ),
    "DirichletMultinomial": (
        lambda n, a, b: first(D.DirichletMultinomial(n, pair(a, b))),
        [whole(0, 9), SHAPE, SHAPE],
        {"variance": lambda n, a, b: n * (a + b + n) * beta_variance(a, b)},
    ),
    "Multinomial": (
        lambda n, t: first(D.Multinomial(n, logit=pair(t, 0 * t))),
        [whole(0, 9), signed(0, 1.9)],
        {"variance": lambda n, t: n * trial_variance(t)},
    ),
    "Categorical": (labels_near_1000, [signed(0, 1.9)], {"variance": trial_variance}),
}
CASES = [(name, moment) for name, row in ROWS.items() for moment in row[2]]
CASES += [(name, "stddev") for name, moment in CASES if moment == "variance"]


def with_scale(function, point, floor):
    """The value, and how far it moves when each input moves by its own size."""
    args, step = list(map(mp.mpf, point)), mp.mpf(10) ** -25
    value = function(*args)
    moved = [function(*args[:i], x * (1 + step), *args[i + 1 :]) for i, x in enumerate(args)]
    scale = abs(value) + sum(abs(other - value) for other in moved) / step
    return float(value), float(max(scale, floor))


@pytest.mark.parametrize(("name", "moment"), CASES)
def test_against_mpmath(name, moment):
    make, sources, exact = ROWS[name]
    function = exact.get(moment) or (lambda *point: mp.sqrt(exact["variance"](*point)))
    rng = np.random.default_rng(0)
    points = np.float32([[source(rng) for source in sources] for _ in range(DRAWS)]).astype(float)
    with mp.workdps(150):
        value, scale = np.transpose([with_scale(function, p, moment == "entropy") for p in points])
    kept = (scale < 1e37) & (scale > 1e-35)  # what float32 can hold
    assert kept.sum() >= DRAWS / 3
    for dtype, tolerance in {"float32": 1e-5, "float64": 1e-12}.items():
        found = host(getattr(make(*points[kept].T.astype(dtype)), moment))
        error = np.nan_to_num(abs(found - value[kept]) / scale[kept] / tolerance, nan=np.inf)
        at = error.argmax()
        assert error[at] <= 1, f"{dtype} at {points[kept][at]}: {found[at]}, not {value[kept][at]}"


def test_a_narrow_kumaraswamy(device):
    a, b = leaf(1e8, "d", device), leaf(2, "d", device)
    variance = D.Kumaraswamy(a, b).variance
    np.testing.assert_allclose(host(variance), 1.2499999e-16, 1e-7)
    exact = ROWS["Kumaraswamy"][2]["variance"]
    with mp.workdps(80):
        expected = [float(mp.diff(exact, (1e8, 2), order)) for order in ((1, 0), (0, 1))]
    np.testing.assert_allclose(slopes(variance, a, b), expected, 1e-10)


@pytest.mark.parametrize(
    "d",
    [
        D.Dirichlet([1e20, 1]),
        D.DirichletMultinomial(3, [1e20, 1]),
        D.OneHotCategorical(logit=[50, 0]),
    ],
)
def test_covariance_beside_a_dominant_class(d):
    expected = host(d.variance)[1] * np.array([[1, -1], [-1, 1]])
    assert expected.all()
    np.testing.assert_allclose(host(d.covariance), expected, 1e-4)
