"""The checking tools and flatten on device arrays."""

import numpy as np
import pytest

import chainprob
from chainprob.functions import elementwise
from chainprob.kernels import formula
from chainprob.testing import check_equivalent, check_grads, numerical_grad, quick_grad_check

from support import leaf, slopes


def cube(factor):
    function = formula(lambda x: x**3)
    function.partials(lambda x: factor * x * x)
    return elementwise(function)


def test_gradient_checks(gpu):
    x = gpu.send(np.array([0.5, 2], np.float32))
    check_grads(cube(3), x, order=2)
    quick_grad_check(lambda x: cube(3)(x)[0], x)
    (gradient,) = numerical_grad(lambda x: cube(3)(x)[1], x)
    assert isinstance(gradient, gpu.xp.ndarray)
    check_equivalent(gradient, np.array([0, 12]), atol=1e-9)
    for check in check_grads, quick_grad_check:
        with pytest.raises(AssertionError, match="5x"):
            check(lambda x: cube(15)(x)[0], x)


def test_flatten(gpu):
    a, b = leaf([[1, 2]], device=gpu), leaf(3, device=gpu)
    vector, unflatten = chainprob.flatten({"b": b, "a": [a, 4]})
    assert vector.xp is gpu.xp
    check_equivalent(vector, np.array([1, 2, 4, 3]))
    check_equivalent(slopes(unflatten(vector * 2)["b"], a, b), [np.zeros((1, 2)), 2])
