import itertools

import chainer
import numpy as np
import pytest

from chainprob.testing import check_grads, to_scalar


def test_every_order_of_the_elements_gives_another_number():
    orders = itertools.permutations([0.0, 1.0, -1.0, 2.0, 1e6])
    assert (
        len({float(to_scalar({"a": p[0], "b": np.reshape(p[1:], (2, 2))})) for p in orders}) == 120
    )


@pytest.mark.parametrize("size", [1e-300, 1.0, 1e300, -1e300])
def test_one_percent_shows_at_any_size(size):
    assert 1.005 < to_scalar(1.01 * size) / to_scalar(size) < 1.02


def test_it_is_not_linear():
    assert abs(to_scalar(2.0) - 2 * to_scalar(1.0)) > 0.1


def test_it_is_twice_differentiable_beside_infinities():
    x = {"a": np.array([[0.3, -np.inf], [-2.0, 40.0]]), "b": [1, np.arange(2)]}
    assert np.isfinite(to_scalar(x))
    check_grads(to_scalar, x, order=2)


def test_result_types():
    y = to_scalar([chainer.Variable(np.full(9, 6e4, np.float16))])
    assert (type(y), y.shape, y.dtype) == (chainer.Variable, (), np.float64)
    assert np.isfinite(y.array)
    assert isinstance(to_scalar([]), np.ndarray)
    assert np.isnan(to_scalar([1.0, np.nan]))
