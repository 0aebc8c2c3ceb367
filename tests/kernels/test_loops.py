"""The loops around a formula: broadcasting, strides, sums, rows and threads."""

import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy import special

import chainprob
import chainprob.distributions as D
from chainprob.functions import Elementwise
from chainprob.functions._softmax import log_softmax, logsumexp_last
from chainprob.kernels import formula, ops
from chainprob.testing import check_equivalent, check_grads

from support import leaf, slopes


@formula
def scaled(a, b):
    return a * ops.exp(b)


def summed_to(array, shape):
    return F.sum_to(array, shape).array if array.shape != shape else array


def check_scaled(shapes, summed_axes, device):
    rng = np.random.default_rng(0)
    a, b = (np.asarray(rng.normal(size=shape)) for shape in shapes)
    leaves = leaf(a, float, device), leaf(b, float, device)
    y = Elementwise(scaled).over(leaves, summed_axes=summed_axes)
    full = np.asarray(a * np.exp(b))
    weights = rng.normal(size=y.shape)
    spread = np.broadcast_to(np.reshape(weights, y.shape + (1,) * summed_axes), full.shape)
    expected = [
        full.sum(axis=tuple(range(-summed_axes, 0))),
        summed_to(np.asarray(spread * np.exp(b)), a.shape),
        summed_to(np.asarray(spread * full), b.shape),
    ]
    check_equivalent([y, *slopes(y, *leaves, upstream=weights)], expected, 1e-11, 1e-11)


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=9), st.integers(0, 2))
def test_any_broadcast_pattern(device, shapes, summed_axes):
    check_scaled(shapes.input_shapes, min(summed_axes, len(shapes.result_shape)), device)


@pytest.mark.parametrize(
    ("shapes", "summed_axes"),
    [
        (((200_003,), ()), 0),
        (((200_003,), (200_003,)), 1),
        (((70_001, 2), (2,)), 1),
        (((2, 100_001), (100_001,)), 0),
        (((3001, 1, 17), (5, 17)), 1),
        (((300, 1), (701,)), 0),
        (((3001, 1, 16), (8, 16)), 1),
        (((3001, 1, 10), (8, 1)), 2),
        (((9, 1001, 7), (9, 1, 1)), 0),
        (((20_001, 5), (20_001, 1)), 1),
    ],
)
def test_large_sums(shapes, summed_axes, device):
    check_scaled(shapes, summed_axes, device)


def test_large_sums_need_no_full_size_temporary(double):
    x, loc = leaf(np.ones((4000, 1, 32)), device=double), leaf(np.ones((16, 32)), device=double)

    def step():
        y = D.Independent(D.Normal(loc, 1), 1).log_prob(x.array)
        slopes(y, loc)

    step()  # compiles
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * (4000 * 16 * 32 * 4)


def test_broadcast_gradients_are_summed_in_float64(device):
    b = leaf(0, device=device)
    a = np.full(40_000, 0.1, np.float32)
    y = Elementwise(scaled).over([device.send(a), b])
    assert slopes(y, b) == [np.float32(a.sum(dtype=np.float64))]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int32, np.int64, np.float16])
def test_data_of_any_real_dtype(dtype, device):
    x = np.arange(37).astype(dtype)
    y = Elementwise(scaled).over([device.send(x), leaf(0, device=device)], dtype=np.dtype("f"))
    check_equivalent(y, x, rtol=0)


@pytest.mark.parametrize("shape", [(1,), (3, 2), (2, 3, 33), (5, 100), (0, 4)])
def test_rows(shape, device):
    x = np.random.default_rng(0).normal(size=shape) * 30
    x[..., 1::5] = -np.inf
    x[..., -1] = x.max(axis=-1)
    found = logsumexp_last(leaf(x, float, device)), log_softmax(leaf(x, float, device))
    total = special.logsumexp(x, axis=-1)
    check_equivalent(found, (total, x - total[..., None]), rtol=1e-13, atol=1e-13)


def test_rows_shared_among_threads():
    x = np.random.default_rng(0).normal(size=(301, 1001))
    check_equivalent(logsumexp_last(leaf(x, float)), special.logsumexp(x, axis=-1), rtol=1e-14)


def test_row_gradients():
    x = np.array([[0.5, 2, 2, -1], [3, 1, 0, 0]])
    check_grads(lambda x: (logsumexp_last(x), log_softmax(x)), x, order=3)


def test_an_elementwise_log_prob_is_one_launch_each_way(double):
    loc, scale, x = (leaf(np.ones((4, 5)), device=double) for _ in range(3))
    seed = double.xp.ones((4, 5), np.float32)
    double.xp.counts.clear()
    y = D.Normal(loc, scale).log_prob(x)
    y.grad = seed
    y.backward()
    assert [double.xp.counts[kind] for kind in ("launches", "syncs", "uploads")] == [2, 0, 0]


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (lambda x, a: D.Bernoulli(logit=a).log_prob(x), 1),
        (lambda x, a, b: D.Normal(a, b).log_prob(x), 2),
        (lambda x, *v: chainprob.kl_divergence(D.Normal(*v[:2]), D.Normal(*v[2:])), 4),
    ],
)
def test_nothing_is_allocated_but_results(model, parameters):
    x = np.ones(300_000, np.float32)

    def peak():
        leaves = [chainer.Variable(x) for _ in range(parameters)]
        tracemalloc.start()
        F.sum(model(x, *leaves)).backward()
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    F.sum(model(x, *[chainer.Variable(x) for _ in range(parameters)])).backward()  # compiles
    assert peak() <= 1.1 * (1 + parameters) * x.nbytes


def test_an_unknown_backend_is_refused():
    with (
        chainer.using_config("chainprob_cpu_backend", "fast"),
        pytest.raises(ValueError, match="fast"),
    ):
        D.Normal(0, 1).log_prob(0)
