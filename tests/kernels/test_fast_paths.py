"""The short cuts must give what the general code gives."""

import chainer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob.distributions as D
from chainprob.functions import Elementwise
from chainprob.functions._softmax import log_softmax, logsumexp_last
from chainprob.kernels import formula

from support import host, leaf, slopes
from support.cases import Case, example
from support.families import FAMILIES

UNUSUAL = [np.nan, np.inf, -np.inf, 0, -0.0, -1, 1, 1e-42, -1e-42, 1e-30, 100, -100, 3e38, -3e38]
LANES = 16


def _values(family):
    case = Case(family, (), ())
    return [*case.parameters.values(), case.x]


SCALARS = [f for f in FAMILIES if isinstance(example(f), D.ElementwiseDistribution)]
compiled = pytest.mark.parametrize("cpu", ["compiled", "specialised"], indirect=True)


@pytest.mark.parametrize("family", SCALARS, ids=lambda family: family.name)
def test_no_unusual_value_slips_past_the_quick_test(family, cpu):
    usual = np.array(_values(family), np.float32)
    points = np.tile(usual, (len(usual), len(UNUSUAL), 1))
    for index in range(len(usual)):
        points[index, :, index] = UNUSUAL
    points = points.reshape(-1, len(usual))

    def score(rows):
        *leaves, x = (leaf(column) for column in rows.T)
        named = dict(zip(family.parameters, leaves, strict=True))
        y = family.make(**named, validate_args=False).log_prob(x)
        found = [host(y), *slopes(y, *leaves, x, upstream=2)]
        return np.stack([array for array in found if array is not None], axis=1)

    # A neighbour that is infinite throughout sends its whole vector, or array, the general way.
    vectors = np.repeat(points[:, None], LANES, axis=1)
    spoiled = vectors.copy()
    spoiled[:, -1] = np.inf
    general = score(spoiled.reshape(-1, len(usual)))[::LANES]
    if chainer.config.chainprob_cpu_backend == "compiled":
        np.testing.assert_array_equal(score(vectors.reshape(-1, len(usual)))[::LANES], general)
    else:
        np.testing.assert_array_equal([score(vector)[0] for vector in vectors], general)


@compiled
@pytest.mark.parametrize("upstream", [1, -0.25, 0, np.linspace(0, 1, 40)], ids=np.size)
def test_slopes_found_with_the_value_serve_any_upstream_gradient(cpu, upstream):
    x = np.r_[np.nan, np.linspace(-3, 3, 39)]
    loc, scale = leaf(np.full(40, 0.5), float), leaf(np.full(40, 2), float)
    y = D.Normal(loc, scale).log_prob(x)
    assert y.creator_node._slopes is not None
    z = (x - 0.5) / 2
    expected = np.where(np.equal(upstream, 0), 0, upstream * np.array([z / 2, (z * z - 1) / 2]))
    seed = chainer.Variable(np.broadcast_to(np.asarray(upstream, float), (40,)))
    # The first pass uses the slopes up, and the second must leave its results alone.
    for found in [chainer.grad([y], [loc, scale], [seed]) for _ in range(2)]:
        np.testing.assert_allclose([g.array for g in found], expected, rtol=1e-14)


def test_slopes_from_one_backend_can_be_scaled_on_another():
    x = np.arange(40.0).reshape(5, 8).T
    loc = chainer.Variable(np.zeros_like(x))
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        y = D.Normal(loc, 1).log_prob(x)
    with chainer.using_config("chainprob_cpu_backend", "compiled"):
        np.testing.assert_array_equal(slopes(y, loc, upstream=2)[0], 2 * x)


@compiled
def test_a_missing_derivative_still_raises_only_in_backward(cpu):
    @formula
    def cube(x):
        return x**3

    cube.partials(lambda x: NotImplemented)
    x = leaf(np.ones(20))
    y = Elementwise(cube).over([x])
    with pytest.raises(NotImplementedError, match="cube"):
        slopes(y, x)


@compiled
@settings(max_examples=12)
@given(
    st.sampled_from([4, 7, 8, 16, 19, 32]),
    st.sampled_from([(3, None), (None,), (3, 1), ()]),
    st.booleans(),
    st.integers(512, 530),
)
def test_many_short_rows(cpu, length, scale_shape, strided, count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 1, 2 * length)).astype("f")
    x = x[..., ::2] if strided else x[..., :length]
    x[5, 0, 2] = np.inf
    loc = leaf(rng.normal(size=(3, length)))
    scale = leaf(rng.uniform(0.5, 2, [size or length for size in scale_shape]))
    y = D.Independent(D.Normal(loc, scale), 1).log_prob(x)
    np.testing.assert_allclose(y.array, stats.norm.logpdf(x, loc.array, scale.array).sum(2), 1e-6)

    weights = rng.uniform(size=y.shape).astype("f")
    z, w = (np.delete(a, 5, 0) for a in ((x.astype(float) - loc.array) / scale.array, weights))
    by_loc, by_scale = ((w[..., None] * term / scale.array).sum(0) for term in (z, z * z - 1))
    expected = by_loc, chainer.utils.sum_to(by_scale, scale.shape)
    for found, exact in zip(slopes(y, loc, scale, upstream=weights), expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-6 * count * by_loc.size / found.size)


@compiled
@pytest.mark.parametrize(
    ("count", "length"), [(40_000, 1), (20_000, 2), (4001, 10), (600, 16), (600, 27)]
)
def test_many_short_rows_of_logits(cpu, count, length):
    values = 10 * np.random.default_rng(0).normal(size=(count, length)).astype("f")
    values[::7, 1:2], values[1::7, 0] = -np.inf, values[1::7, -1]
    exact = special.log_softmax(values.astype(float), axis=1)
    np.testing.assert_allclose(log_softmax(leaf(values)).array, exact, rtol=3e-6, atol=1e-14)
    values[2], values[3, 0], values[4, 0] = -np.inf, np.nan, np.inf
    total = special.logsumexp(values.astype(float), axis=1)
    np.testing.assert_allclose(logsumexp_last(leaf(values)).array, total, rtol=1e-6, atol=1e-6)
