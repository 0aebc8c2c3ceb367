"""Weighted samples, against sums over them: alone, and inside wrappers."""

import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob import transforms as T
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.links import plain_numpy  # noqa: F401
from support.recorded import check_like_eager

VALUES, LOG_WEIGHTS = np.array([0.3, -1.1, 2.5, 0.3, 0.9]), np.array([0, 0.5, -1, 0.2, 1])
WEIGHTS = special.softmax(LOG_WEIGHTS)


def pairwise_crps(values, p, x):
    spread = p @ abs(values[:, None] - values) @ p
    return abs(values - np.asarray(x)[..., None]) @ p - spread / 2


def log_mass(log_p, chosen):
    with np.errstate(divide="ignore"):
        return special.logsumexp(np.where(chosen, log_p, -np.inf), axis=-1)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(-4, 4), st.sampled_from([0, 0.7, -3, -900, -np.inf])), max_size=11
    ),
    st.booleans(),
)
def test_every_method_on_any_sample(pairs, is_weighted):
    values, log_weights = np.array([(1, 0.1), *pairs]).T
    values, log_weights = values / 3, log_weights * 1 if is_weighted else 0 * values
    d, log_p = (
        D.Empirical(values, log_weights if is_weighted else None),
        special.log_softmax(log_weights),
    )
    x, p = np.arange(-10, 11) / 6, np.exp(log_p)
    at, q = x[:, None], np.array([0.013, 0.377, 0.501, 0.983])
    mean, own = p @ values, log_mass(log_p, values == values[:, None])
    cdf = np.exp(log_mass(log_p, values <= at))
    expected = {
        "log_prob": log_mass(log_p, values == at),
        "log_cdf": log_mass(log_p, values <= at),
        "log_survival_function": log_mass(log_p, values > at),
        "crps": pairwise_crps(values, p, x),
    }
    check_equivalent({name: getattr(d, name)(x) for name in expected}, expected, 1e-12, 1e-14)
    inside = log_mass(log_p, (values > at) & (values <= at + 0.6))
    check_equivalent(d.log_interval_prob(x, x + 0.6), inside, 1e-12, 1e-14)
    check_equivalent(d.icdf(q), x[(cdf < q[:, None]).sum(1)], 1e-15)
    possible = values[log_p > -np.inf]
    check_equivalent(d.icdf([0, 1]), np.array([possible.min(), possible.max()]), 0)
    moments = (
        mean,
        p @ (values - mean) ** 2,
        -p[p > 0] @ own[p > 0],
        values[own > own.max() - 1e-9].min(),
    )
    check_equivalent(
        (d.mean, d.variance, d.entropy, d.mode), tuple(map(np.array, moments)), 1e-12, 1e-14
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("size", [10, 49, 300])
def test_icdf_undoes_the_cdf(size, dtype):
    values = np.arange(size, dtype=dtype)
    for d in D.Empirical(values), D.Empirical(values, np.sin(values) / 4):
        check_equivalent(d.icdf(d.cdf(values)), values, 0)


def test_plain_numbers_meet_their_own_roundings():
    for d in (
        D.Empirical([0.1, 0.2]),
        D.Empirical(np.float32([0.1, 0.2])),
        D.Empirical(pd.Series([0.1, 0.2])),
    ):
        for x in 0.1, np.array(0.1), d.icdf(0.5), np.float32([0.1]):
            assert (d.prob(x).item(), d.cdf(x).item()) == (0.5, 0.5)
    assert D.Empirical([1e9 + 1, 1e9 + 3]).variance.item() == 1
    assert D.Empirical([1e9 + 1, 1e9 + 3]).crps(1e9 + 2).item() == 0.5


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_the_gradients_of_crps(order):
    def score(values, log_weights, x):
        return D.Empirical(values, log_weights).crps(x), D.Empirical(values).crps(x)

    values, x = np.random.default_rng(0).normal(size=(2, 5)), np.array([[-3], [0.1], [4]])
    check_grads(score, values, LOG_WEIGHTS, x, order=order)
    x = leaf([np.inf, np.nan, 0], float)
    found = D.Empirical(values := leaf(VALUES, float)).crps(x)
    np.testing.assert_array_equal(host(found)[:2], [np.inf, np.nan])
    assert all(np.isfinite(g).all() for g in slopes(found, values, x, upstream=[1, 0, 1]))


def test_crps_of_many_samples_at_many_points_takes_little_memory():
    size = 50_000
    values = leaf(stats.norm.ppf((np.arange(size) + 0.5) / size), float)
    tracemalloc.start()
    found = D.Empirical(values).crps(x := np.linspace(-3, 3, size))
    slopes(found, values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * values.array.nbytes
    exact = x * (2 * stats.norm.cdf(x) - 1) + 2 * stats.norm.pdf(x) - np.pi**-0.5
    check_equivalent(found, exact, 0, 1e-5)


@pytest.mark.exhaustive
def test_crps_on_every_backend(device):
    values, log_weights, x = (leaf(v, "f", device) for v in (VALUES, LOG_WEIGHTS, [0.5, 3]))
    found = D.Empirical(values, log_weights).crps(x)
    check_equivalent(found, pairwise_crps(VALUES, WEIGHTS, [0.5, 3]), 1e-6)
    check_equivalent(slopes(found, x)[0], np.sign([[0.5], [3]] - VALUES) @ WEIGHTS, 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("cpu", ["compiled"], indirect=True)
def test_crps_under_jit(cpu):
    rng = np.random.default_rng(0)
    calls = [[leaf(rng.normal(size=shape)) for shape in ((6, 2), 6, 2)] for _ in range(2)]
    check_like_eager(lambda values, w, x: D.Empirical(values, w, axis=0).crps(x), *calls)


def mapped(function):
    return lambda values, p: (function(values), p)


WRAPPED = {
    "Truncated": (lambda d: D.Truncated(d, 0.3, 1), lambda v, p: (v, p * (v >= 0.3) * (v <= 1))),
    "Censored": (lambda d: D.Censored(d, 0, 0.9), mapped(lambda v: v.clip(0, 0.9))),
    "ZeroInflated": (
        lambda d: D.ZeroInflated(d, 0.2),
        lambda v, p: (np.append(v, 0), np.append(0.8 * p, 0.2)),
    ),
    "Discretized": (lambda d: D.Discretized(d, 0.5), mapped(lambda v: np.round(2 * v) / 2)),
    "Affine": (
        lambda d: D.TransformedDistribution(d, T.Affine(1, -0.7)),
        mapped(lambda v: 1 - 0.7 * v),
    ),
    "Mixture": (
        lambda d: D.Mixture(D.Categorical([0.5, 0.5]), [d, D.Bernoulli(0.25)]),
        lambda v, p: (np.append(v, [0, 1]), np.append(p, [0.75, 0.25])),
    ),
    "MixtureSameFamily": (
        lambda d: D.MixtureSameFamily(D.Categorical([0.5, 0.5]), d.expand(2)),
        lambda v, p: (v, p),
    ),
    "Masked": (lambda d: D.Masked(d, True), lambda v, p: (v, p)),
}


@pytest.mark.parametrize(
    "dtype", [pytest.param("float64", marks=pytest.mark.exhaustive), "float32"]
)
@pytest.mark.parametrize("name", WRAPPED)
def test_inside_a_wrapper(name, dtype):
    wrap, push = WRAPPED[name]
    d = wrap(D.Empirical(VALUES.astype(dtype), LOG_WEIGHTS.astype(dtype)))
    values, p = push(VALUES, WEIGHTS)
    p, x = p / p.sum(), d.sample(30, np.random.default_rng(0))
    gap = values - host(x)[:, None]
    order, q = np.argsort(values), np.array([0.1, 0.45, 0.97])
    expected = (abs(gap) < 1e-6) @ p, (gap < 1e-6) @ p, p @ values, p @ (values - p @ values) ** 2
    found = d.prob(x), d.cdf(x), d.mean, d.variance
    check_equivalent(found, tuple(map(np.array, expected)), 1e-5)
    check_equivalent(d.icdf(q), values[order][np.searchsorted(p[order].cumsum(), q)], 1e-6, 1e-7)


def test_a_wrappers_moments_and_quantiles_move_with_the_samples():
    def answers(values, log_weights):
        d = D.Truncated(D.Empirical(values, log_weights), 0, 2)
        return d.mean, d.icdf(0.8), d.entropy

    check_grads(answers, VALUES + np.arange(5) / 100, LOG_WEIGHTS)


def test_equal_samples_have_no_spread_and_no_nan():
    values = leaf([0.1] * 7, float)
    d = D.Empirical(values, np.arange(7.0))
    assert (d.mean.item(), d.stddev.item(), d.crps(0.1).item()) == (0.1, 0, 0)
    assert not slopes(d.stddev, values)[0].any()


def test_particles():
    points = np.array([[0.0, 1], [2, 3], [0, 1], [0, 3], [2, -1]])
    d = D.Empirical(points, LOG_WEIGHTS, event_ndim=1)
    merged = np.array([WEIGHTS[0] + WEIGHTS[2], *WEIGHTS[[1, 3, 4]]])
    check_equivalent(d.prob([[0, 1], [2, 3], [2, 1]]), np.array([*merged[:2], 0]))
    check_equivalent(d.covariance, np.cov(points.T, aweights=WEIGHTS, ddof=0))
    check_equivalent((d.mean, d.mode), (WEIGHTS @ points, points[4]))
    check_equivalent(d.entropy, np.array(stats.entropy(merged)))
    q = D.Empirical(points[::-1], event_ndim=1)
    expected = np.array(stats.entropy(merged, [2, 1, 1, 1]))
    check_equivalent(chainprob.kl_divergence(d, q), expected)
    assert chainprob.kl_divergence(d, D.Empirical(points[:4], event_ndim=1)).item() == np.inf
    with pytest.raises(NotImplementedError, match="only for scalars"):
        d.cdf([0, 0])


@pytest.mark.exhaustive
def test_matrices_in_a_batch_conform():
    points = np.random.default_rng(0).normal(size=(2, 4, 2, 3))
    check_distribution(D.Empirical(points, LOG_WEIGHTS[:4], event_ndim=2), samples=4000)


def test_the_draws_of_another_distribution():
    loc = leaf([[1, 2, 3]], float)
    draws = D.Normal(loc, 1).sample(7, np.random.default_rng(0))
    for form in draws, host(draws), host(draws).tolist():
        d = D.Empirical(form, np.zeros(7), axis=0)
        check_equivalent(d.mean, F.mean(draws, axis=0))
    check_equivalent(slopes(D.Empirical(draws, axis=0).rsample(), loc)[0], np.ones((1, 3)))
    d = D.Empirical(draws, draws[..., 0], axis=0, event_ndim=1)
    assert (d.batch_shape, d.event_shape) == ((1,), (3,))
    assert D.Empirical(chainer.Variable(np.arange(4))).mean.item() == 1.5


@pytest.mark.parametrize(
    ("message", "args", "named"),
    [
        ("has no samples", ([],), {}),
        ("at least 1 axes", (1,), {}),
        (r"log_weights must end in an axis of 2.*\(3,\)", ([1, 2], [0, 0, 0]), {}),
        ("every entry is -inf", ([1, 2], [-np.inf] * 2), {}),
        (r"samples must hold .* at index \(1,\)", ([[1], [np.nan]],), {"event_ndim": 1}),
        (r"axis=1 and event_ndim=0 do not fit samples \(2,\)", ([1, 2],), {"axis": 1}),
    ],
)
def test_bad_input(message, args, named):
    with pytest.raises(ValueError, match=message):
        D.Empirical(*args, **named)
