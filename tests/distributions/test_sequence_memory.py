"""The gradient of a matrix that a batch shares needs no copy of it for each sequence."""

import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob.distributions as D
from chainprob.functions._sequences import _hmm, _steps
from chainprob.testing import check_equivalent


def matrices_in_backward(loss, size):
    tracemalloc.start()
    try:
        loss.backward()
        return tracemalloc.get_traced_memory()[1] / (8 * size * size)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("learns_moves", [False, True])
def test_hidden_markov_model(learns_moves):
    rng = np.random.default_rng(0)
    moves = chainer.Variable(rng.normal(size=(1000, 1000)), requires_grad=learns_moves)
    emission = D.Normal(chainer.Variable(rng.normal(size=1000)), 1)
    model = D.HiddenMarkovModel(np.zeros(1000), moves, emission)
    loss = F.sum(model.log_prob(rng.normal(size=(128, 3))))
    assert matrices_in_backward(loss, 1000) < (16 if learns_moves else 5)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("method", ["log_prob", "smooth"])
def test_state_space_model(method, varies):
    n, rng = 100, np.random.default_rng(0)
    noise = D.MultivariateNormal(np.zeros(n), np.eye(n))
    A = chainer.Variable(rng.normal(size=(2, n, n) if varies else (n, n)) / n)
    model = D.LinearGaussianSSM(noise, A, noise, np.ones((1, n)), D.MultivariateNormal([0], [[1]]))
    found = getattr(model, method)(rng.normal(size=(500, 3, 1)))
    loss = F.sum(found if method == "log_prob" else found.mean)
    assert matrices_in_backward(loss, n) < 250


@pytest.mark.parametrize("most", [1, 5, 13])
@pytest.mark.parametrize(
    "shape", [(), (3,), (1, 3), (2, 1, 1, 1), (4, 1), (2, 1, 4, 1), (2, 3, 4, 3)]
)
def test_a_batch_taken_in_blocks_has_the_same_gradients(monkeypatch, shape, most):
    """One sequence is NaN and has no weight. A logit of -300 takes the path for tiny chances."""
    rng = np.random.default_rng(1)
    x, weight = rng.normal(size=(2, 3, 4, 4, 5)), rng.normal(size=(2, 3, 4))
    x[1, 1, 2, 1], weight[1, 1, 2] = np.nan, 0
    moves = rng.normal(size=(*shape, 5, 5)) - 300 * (np.arange(5) == 2)

    def gradients(**options):
        inputs = [chainer.Variable(array) for array in (np.zeros(5), moves, x)]
        outputs = _hmm.HiddenMarkovLogProb().apply(inputs)
        return chainer.grad(outputs, inputs, [chainer.Variable(weight)], **options)

    blocks = _hmm._blocks
    monkeypatch.setattr(_hmm, "_blocks", lambda batch, shape, _: blocks(batch, shape, most))
    check_equivalent(gradients(), gradients(enable_double_backprop=True), 1e-9, 1e-12)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (4, 1), (1, 4, 5), (3, 1, 5), (3, 4, 5)])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_summed_product_is_the_sum_of_the_products(shape, depth):
    rng = np.random.default_rng(2)
    a, b = rng.normal(size=(3, 1, 5, 2, depth)), rng.normal(size=(4, 5, depth, 3))
    expected = F.sum_to(a @ b, (*shape, 2, 3)).array
    np.testing.assert_allclose(_steps.product_to(np, a, b, (*shape, 2, 3)), expected, 1e-12)
