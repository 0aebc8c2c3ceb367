"""What only quick_grad_check does. test_gradients.py runs the cases it shares with check_grads."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest

from chainprob.testing import check_equivalent, quick_grad_check


def skew(factor):
    """The identity, with its gradient multiplied by `factor`."""
    return lambda x: (x - x.array) * factor + x.array


def draw(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2.0, shape)


def make_model(width=4):
    rng = np.random.default_rng(0)
    first = L.Linear(3, width, initialW=rng.normal(size=(width, 3)))
    last = L.Linear(width, 1, initialW=rng.normal(size=(1, width)))
    return chainer.Sequential(first, L.BatchNormalization(width), F.tanh, last)


@pytest.mark.parametrize("closure", [False, True])
def test_quick_check_of_a_link_leaves_it_alone(closure):
    model, data = make_model(), draw(5, 3).astype(np.float32)
    before = [(p.array, p.array.copy(), p.grad) for p in model.params()]

    def check(factor):
        if closure:  # Float32 data that cannot be widened.
            quick_grad_check(lambda _: skew(factor)(model(data)), model)
        else:
            quick_grad_check(lambda m, x, by: skew(by)(m(x)), model, (data,), {"by": factor})

    check(1)
    with pytest.raises(AssertionError, match=r"1\.0[01]\d*x"):
        check(1.01)
    with pytest.raises(ZeroDivisionError):
        quick_grad_check(lambda m: 1 / 0, model)
    for param, (array, values, grad) in zip(model.params(), before, strict=True):
        assert param.array is array
        assert param.grad is grad
        assert param.node.dtype == np.float32
        np.testing.assert_array_equal(array, values)
    check_equivalent(model[1].avg_mean, np.zeros(4), 0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_quick_check_is_not_fooled_by_relu_kinks(seed):
    rng = np.random.default_rng(seed)
    weights, data = rng.normal(size=(2, 100, 100)).astype("f4") / 10, draw(30, 100).astype("f4")

    def loss(w, x, factor):
        return skew(factor)(F.sum(F.relu(F.relu(x @ w[0]) @ w[1])))

    quick_grad_check(loss, weights, (data, 1))
    quick_grad_check(lambda w: loss(w, chainer.Variable(data), 1), weights)
    with pytest.raises(AssertionError, match=r"1\.01x"):
        quick_grad_check(loss, weights, (data, 1.01))


def test_quick_check_finds_a_missing_gradient_however_small_its_share():
    with pytest.raises(AssertionError, match=r"missing.*x\['b'\]"):
        quick_grad_check(lambda p: 1e8 * p["a"] + p["b"].array, {"a": 1.0, "b": 1.0})


@pytest.mark.parametrize("size", [10, 100_000])
def test_quick_check_takes_few_calls_at_any_size(size):
    calls = []
    quick_grad_check(lambda x: calls.append(None) or F.sum(F.sin(x)), draw(size))
    assert len(calls) == 5


def test_quick_check_direction_follows_rng():
    def message(rng):
        with pytest.raises(AssertionError, match="exactly 5x") as caught:
            quick_grad_check(skew(5), draw(5), rng=rng)
        return str(caught.value)

    assert message(None) == message(None) != message(1) == message(np.random.default_rng(1))
    assert message(np.random.RandomState(1)) != message(None)
