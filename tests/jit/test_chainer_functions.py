"""Chainer's functions and NumPy's under ``jit``, against the same calls run eagerly."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainprob.distributions as D

from support.recorded import check_like_eager, in_python

UNARY = """absolute arccos arcsin arctan arctanh ceil cos cosh elu erf erfc exp expm1 floor
    hard_sigmoid identity leaky_relu log log10 log1p log2 log_softmax relu relu6 rsqrt selu sigmoid
    sign sin sinh softmax softplus sqrt square tan tanh transpose flatten dropout""".split()

# Each takes two (4, 3) Variables and four labels below 3.
NATIVE = {name: lambda a, b, t, name=name: getattr(F, name)(a) for name in UNARY} | {
    "arithmetic": lambda a, b, t: (2 - a * b + 3) / b - (-a) / 7 + 1 / a,
    "powers": lambda a, b, t: (a**2, a**3, a**-1, a**1.5, 2**a, a**b),
    "linear": lambda a, b, t: F.linear(a, b, b[:, 0]),
    "linear of batches": lambda a, b, t: F.linear(F.stack([a, b]), b, n_batch_axes=2),
    "matmul": lambda a, b, t: (a @ b.T, F.matmul(a, b, transa=True), a[0] @ b[1], a @ b[:1].T),
    "stacked matmul": lambda a, b, t: F.tile(F.stack([a, b]), (1, 3, 4)) @ F.tile(b.T, (2, 4, 3)),
    "small matrices": lambda a, b, t: F.stack([a, b]) @ F.stack([b.T, a.T]),
    "einsum": lambda a, b, t: (F.einsum("ij,kj->ik", a, b), F.einsum("ij,ij->j", a, b)),
    "sums": lambda a, b, t: (F.sum(a), F.sum(a, 0), F.sum(b, (0, 1), True), F.mean(a, -1)),
    "extremes": lambda a, b, t: (F.max(a), F.max(a, 0), F.min(b, 1, True), F.argmax(a, 1)),
    "logsumexp": lambda a, b, t: (F.logsumexp(a), F.logsumexp(b, 0)),
    "softmax_cross_entropy": lambda a, b, t: F.softmax_cross_entropy(a, t),
    "ignored labels": lambda a, b, t: F.softmax_cross_entropy(a, t, ignore_label=1, reduce="no"),
    "sigmoid_cross_entropy": lambda a, b, t: F.sigmoid_cross_entropy(a[:, 0], t - 1),
    "squared errors": lambda a, b, t: (F.mean_squared_error(a, b), F.huber_loss(a, b, 0.5)),
    "accuracy": lambda a, b, t: F.accuracy(a, t),
    "where": lambda a, b, t: F.where(a.array > b.array, a, b),
    "clip": lambda a, b, t: F.clip(a, 0.2, 0.6),
    "minimum and maximum": lambda a, b, t: (F.minimum(a, b), F.maximum(a, b)),
    "cast": lambda a, b, t: (F.cast(a, "d") * 3, F.cast(b, "f"), F.cast(t, "f")),
    "shapes": lambda a, b, t: (a.T.reshape(2, 6), F.squeeze(F.expand_dims(b, 1)), F.flip(a, 0)),
    "broadcast": lambda a, b, t: (F.broadcast_to(a, (2, 4, 3)) * b[0], *F.broadcast(a, b[:1])),
    "joins": lambda a, b, t: (F.concat([a, b, a]), F.stack([a, b], -1), F.concat([a, b], 0)),
    "splits": lambda a, b, t: (F.split_axis(a, [1], 1)[1], F.separate(b)[2], F.split_axis(a, 2, 0)),
    "slices": lambda a, b, t: (a[1:, ::-2], a[2, 1], b[None, ..., -1]),
    "fixed indices": lambda a, b, t: (a[[0, 0, 3]], a[:, np.array([True, False, True])]),
    "indices": lambda a, b, t: (a[t], a[:, t - 3], a[t, t], b[t[:, None], [0, 2]], a[t[0]]),
    "indices apart": lambda a, b, t: F.stack([a, b], 1)[t, :, t],
    "embed_id": lambda a, b, t: (F.embed_id(t, F.tile(a, 3)), F.embed_id(t, b, ignore_label=1)),
    "select_item": lambda a, b, t: F.select_item(a, t),
    "cumsum": lambda a, b, t: (F.cumsum(a, 0), F.cumsum(b)),
    "layer_normalization": lambda a, b, t: F.layer_normalization(a, b[0], b[1]),
    "lstm": lambda a, b, t: F.lstm(a, F.concat([a, b, b, a])),
    "gaussian": lambda a, b, t: F.gaussian(a, b),
    "forget": lambda a, b, t: F.forget(lambda x: x * x, a).array,
    "stopped gradient": lambda a, b, t: a * chainer.Variable(a.array) + b.array,
    "NumPy": lambda a, b, t: a * (x := b.array - b.array.mean(0)) / (x.std() + np.exp(x).sum()),
    "NumPy in place": lambda a, b, t: a * _filled(b.array, t),
    "NumPy's draws": lambda a, b, t: a * np.random.randn(4, 3).astype(a.dtype),
}


def _filled(x, t):
    out = np.zeros_like(x)
    row = out[1]
    out[:2] = x[2:]
    row += 2
    out[t, 0] = 7
    out *= np.where(t == 1, -1, 1)[:, None].astype(x.dtype)
    return out


IN_PYTHON = {
    "prod": lambda a, b, t: F.prod(a, 0),
    "inverse": lambda a, b, t: F.inv(a[:3] + np.eye(3, dtype=a.dtype) * 3),
    "diagonal": lambda a, b, t: F.einsum("ii->i", a[1:]),
    "pad": lambda a, b, t: F.pad(a, 1, "constant"),
    "convolution": lambda a, b, t: F.convolution_2d(a[None, None], b[None, None, :2, :2]) ** 2,
    "pooling": lambda a, b, t: F.max_pooling_2d(a[None, None], 2, return_indices=True),
    "sort": lambda a, b, t: a[np.argsort(b.array[:, 0])] * np.median(b.array),
    "mask": lambda a, b, t: F.sum(a[t > 0]),
    "normalize": lambda a, b, t: F.normalize(a),  # its backward selects by a mask
    "float16": lambda a, b, t: D.Normal(F.cast(a, "e"), 1).log_prob(F.cast(b, "e") * 2),
    "in place": lambda a, b, t: a * _masked(b.array.copy()),
}


def _masked(x):
    x[x > 0.5] = 0
    x.sort(axis=0)
    return x


def calls(dtype, special=()):
    for seed in range(2 + bool(special)):
        rng = np.random.default_rng(seed)
        a, b = rng.uniform(0.1, 0.9, (2, 4, 3)).astype(dtype)
        if seed == 2:
            a.flat[: 2 * len(special) : 2], b.flat[-len(special) :] = special, special
        yield chainer.Variable(a), chainer.Variable(b), rng.permutation([0, 1, 2, 2]).astype("i")


SPECIAL = (np.nan, np.inf, -np.inf, 0, -2.5, 30)
QUICK = ("linear", "softmax_cross_entropy", "indices", "NumPy in place", "joins", "dropout")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.quick(when=lambda name, dtype: name in QUICK and dtype == "float32")
def test_everyday_functions_are_native(name, dtype):
    tolerance = 2e-5 if name == "cast" else None
    recorded = check_like_eager(NATIVE[name], *calls(dtype, SPECIAL), tolerance=tolerance)
    assert in_python(recorded) == []


@pytest.mark.parametrize("name", IN_PYTHON)
@pytest.mark.quick(when=lambda name: name in ("convolution", "in place"))
def test_the_rest_runs_its_own_python(name):
    tolerance = 1e-2 if name == "float16" else None
    assert in_python(check_like_eager(IN_PYTHON[name], *calls("float32"), tolerance=tolerance))


# Each takes two matrices of one shape, and gives another.
STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - b[0],
    lambda a, b: a / (1 + b * b),
    lambda a, b: F.tanh(a) + F.relu(b),
    F.maximum,
    lambda a, b: a - F.mean(b, axis=0),
    lambda a, b: a * F.sum(b, axis=1, keepdims=True) / 8,
    lambda a, b: a + F.max(b),
    lambda a, b: F.softmax(a),
    lambda a, b: F.tanh(a @ b.T) @ a / 8,
    lambda a, b: a.T.reshape(a.shape) + b[::-1],
    lambda a, b: F.concat([a[:, 1:], b[:, :1]]),
    lambda a, b: F.where(a.array > 0, b, 2 * a),
    lambda a, b: chainer.Variable(a.array) * b,
    lambda a, b: D.Normal(a, log_scale=F.tanh(b), validate_args=False).log_prob(b),
    lambda a, b: D.Exponential(F.softplus(a), validate_args=False).log_prob(b),
    lambda a, b: D.Laplace(a, 1, validate_args=False).sample() * b,
    lambda a, b: D.Independent(D.Bernoulli(logit=a, validate_args=False)).log_prob(b)[:, None] + a,
    lambda a, b: D.Categorical(logit=a, validate_args=False).log_prob(F.argmax(b, 1))[:, None] + b,
]


@st.composite
def graphs(draw):
    """A list of (step, first operand, second operand), and the values that are returned."""
    steps = [
        (draw(st.integers(0, len(STEPS) - 1)), *draw(st.tuples(*[st.integers(0, known - 1)] * 2)))
        for known in range(2, 2 + draw(st.integers(2, 7)))
    ]
    return steps, {len(steps) + 1} | draw(st.sets(st.integers(0, len(steps) + 1), max_size=2))


def check_graph(graph, shape, seed):
    steps, returned = graph

    def model(a, b):
        values = [a, b]
        for step, first, second in steps:
            values.append(STEPS[step](values[first], values[second]))
        return [values[index] for index in sorted(returned)]

    rng, data = np.random.default_rng(seed), []
    for count in 0, 1, 3, 0:
        arrays = rng.normal(size=(2, *shape))
        arrays.flat[rng.integers(arrays.size, size=count)] = rng.choice(SPECIAL[:5], count)
        data.append(tuple(map(chainer.Variable, arrays)))
    assert in_python(check_like_eager(model, *data, tolerance=1e-9)) == []


RANDOM = {
    "graph": graphs(),
    "shape": st.sampled_from([(2, 2), (4, 6), (3, 19), (40, 3)]),
    "seed": st.integers(0, 99),
}


@settings(max_examples=4)
@given(**RANDOM)
def test_a_few_random_graphs(graph, shape, seed):
    check_graph(graph, shape, seed)


@pytest.mark.exhaustive
@settings(max_examples=150)
@given(**RANDOM)
def test_random_graphs(graph, shape, seed):
    check_graph(graph, shape, seed)
