"""The generator against its published answers, and the draws against SciPy's distributions."""

import chainer
import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D
from chainprob.kernels import FLOAT64, Program, run, samplers

from support import host

# Counter, key and result, from the known-answer tests of Random123's Philox4x32-10.
KNOWN = """
00000000 00000000 00000000 00000000 00000000 00000000 6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 d16cfe09 94fdcceb 5001e420 24126ea1
"""


def test_philox_gives_the_known_answers(device):
    words = np.array([int(word, 16) for word in KNOWN.split()], float).reshape(3, 10).T.copy()
    program = Program.trace(lambda *x: samplers.philox(x[4:], x[:4]), 6)
    found = run(program, [device.send(row) for row in words[:6]], FLOAT64, (3,))
    np.testing.assert_array_equal([host(row) for row in found], words[6:])


# Each sampler on both sides of every switch between its methods.
LAWS = [
    (D.Normal, (1, 2), stats.norm(1, 2)),
    (D.Gumbel, (0, 1), stats.gumbel_r()),
    (D.Exponential, (1,), stats.expon()),
    (D.Cauchy, (0, 1), stats.cauchy()),
    *((D.Gamma, (k, 1), stats.gamma(k)) for k in (0.2, 0.99, 1, 3.5, 1e4)),
    *((D.Beta, ab, stats.beta(*ab)) for ab in [(0.3, 2), (2, 5), (300, 900)]),
    *((D.StudentT, (df,), stats.t(df)) for df in (1, 4, 60)),
    (D.InverseGamma, (3, 2), stats.invgamma(3, scale=2)),
    *((D.VonMises, (0, k), stats.vonmises(k)) for k in (0.01, 2, 40)),
    *((D.Poisson, (rate,), stats.poisson(rate)) for rate in (0.01, 9.9, 10, 77.7, 1e6)),
    *((D.Binomial, x, stats.binom(*x)) for x in [(3, 0.25), (39, 0.25), (40, 0.25), (9999, 0.75)]),
    *((D.NegativeBinomial, x, stats.nbinom(*x)) for x in [(0.5, 0.25), (30, 0.5)]),
    (D.BetaBinomial, (90, 2, 3), stats.betabinom(90, 2, 3)),
]
SAMPLES = 10**6
TAIL = np.array([1e-5, 1e-4, 1e-3])
LEVELS = np.r_[TAIL, np.linspace(0.01, 0.99, 99), 1 - TAIL[::-1]]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("make", "parameters", "law"), LAWS, ids=[f"{row[0].__name__}{row[1]}" for row in LAWS]
)
@pytest.mark.quick(when=lambda dtype, make: dtype == "float32" or make is D.Normal)
def test_a_million_draws_fit_in_the_middle_and_in_the_tails(make, parameters, law, dtype):
    d = make(*(np.array(x, dtype) for x in parameters))
    draws = np.sort(d.sample(SAMPLES, np.random.default_rng(0)).array.astype(float))
    edges = np.unique(law.ppf(LEVELS))
    edges = edges[law.sf(edges) > 5 / SAMPLES]
    below, exact = np.searchsorted(draws, edges, "right"), law.cdf(edges)
    counts, shares = np.diff([0, *below, SAMPLES]), np.diff([0, *exact, 1])
    assert stats.chisquare(counts, SAMPLES * shares).pvalue > 1e-4
    # Among a hundred bins a wrong tail could hide, so each level is also judged alone.
    alone = stats.binom(SAMPLES, exact)
    assert np.minimum(alone.cdf(below), alone.sf(below - 1)).min() > 1e-6


SOURCES = {
    "float32 normal": D.Normal(np.zeros((), "f"), 1),
    "float64 normal": D.Normal(np.zeros(()), 1),
    "uniform": D.Uniform(low=np.zeros(()), high=1),
    "rejection": D.Gamma(np.array(0.7), 1),
    "search": D.Poisson(np.array(4.0)),
}
every_source = pytest.mark.parametrize("d", SOURCES.values(), ids=SOURCES)


def assert_uncorrelated_at_every_lag(a, b=None):
    """Of the draws and of their squares, which would show a shared radius or a shared scale."""
    for power in 1, 2:
        x, y = (
            stats.zscore(stats.zscore(z.astype(float)) ** power) for z in (a, a if b is None else b)
        )
        products = np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(y).conj())[b is None :]
        # The largest of a million standard normals passes 7 once in 400,000 tries.
        assert abs(products).max() < 7 * np.sqrt(2 * len(x))


@every_source
def test_elements_are_uncorrelated(d):
    assert_uncorrelated_at_every_lag(d.sample(2**20, np.random.default_rng(0)).array)


@every_source
def test_calls_and_neighbouring_seeds_are_uncorrelated(d):
    rng = np.random.default_rng(0)
    first, second = (d.sample(2**18, rng).array for _ in range(2))
    assert_uncorrelated_at_every_lag(first, second)
    assert_uncorrelated_at_every_lag(first, d.sample(2**18, np.random.default_rng(1)).array)


def test_single_draws_from_successive_calls_and_seeds_are_uniform_and_uncorrelated():
    d, rng = SOURCES["uniform"], np.random.default_rng(0)
    for generators in [rng] * 2048, map(np.random.default_rng, range(2048)):
        draws = np.array([d.sample((), generator).item() for generator in generators])
        assert stats.kstest(draws, "uniform").pvalue > 1e-3
        assert_uncorrelated_at_every_lag(draws)


@every_source
def test_a_seed_draws_the_same_on_both_cpu_backends(d, cpu):
    found = d.sample(1000, np.random.default_rng(0)).array
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = d.sample(1000, np.random.default_rng(0)).array
    rounding = 100 * np.finfo(found.dtype).eps
    np.testing.assert_allclose(found, expected, rounding, rounding)
