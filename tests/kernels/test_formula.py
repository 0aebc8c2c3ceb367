import math

import chainer
import numpy as np
import pytest

from chainprob import constraints
from chainprob.functions import Elementwise, elementwise
from chainprob.kernels import formula, ops
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x > 0 else -x, "ops.where"),
        (math.exp, "not a Python number"),
        (lambda x: x * np.ones(2), "not ndarray"),
        (lambda x: x**0.5, "ops.sqrt"),
        (lambda x: ops.where(x, 1, 2), "comparison"),
        (lambda x: ops.xlogy(x), "not 1 arguments"),  # noqa: PLW0108
    ],
)
def test_what_cannot_be_traced_is_explained(body, message):
    with pytest.raises(TypeError, match=message):
        elementwise(formula(body))(1.0)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="@formula"):
        Elementwise(lambda x: x)


def test_derivatives_come_from_the_body_by_default():
    @formula
    def wave(a, b):
        return abs(a) ** 3 / ops.sqrt(b) - ops.power(b, a) + ops.clip(a * b, -1, 1) + (a > 0) * b

    check_grads(elementwise(wave), np.array([[-0.3], [1.2]]), np.array([0.4, 2, 3]), order=3)


def test_the_branch_not_taken_reaches_no_gradient(device):
    x = leaf([-1, 0, 4], device=device)
    y = elementwise(formula(lambda x: ops.where(x > 0, ops.sqrt(x), 0)))(x)
    check_equivalent((y, slopes(y, x)), (np.array([0, 0, 2]), [np.array([0, 0, 0.25])]))


def test_outside_its_domain_a_formula_is_nan():
    x = leaf([-2, 2])
    y = elementwise(formula(x=constraints.positive)(lambda x: x * x))(x)
    check_equivalent((y, slopes(y, x)), (np.array([np.nan, 4]), [np.array([np.nan, 4])]))


def test_a_missing_derivative_raises_only_when_asked_for():
    product = formula(lambda a, b: a * b)
    product.partials(lambda a, b: (b, NotImplemented))
    a, b = leaf(2), leaf(3)
    assert slopes(elementwise(product)(a, b.array), a) == [3]
    with pytest.raises(NotImplementedError, match="by b"):
        elementwise(product)(a, b).backward()


def test_float64_formulas_keep_the_dtype_and_the_digits(device):
    y = elementwise(formula(float64=True)(lambda x: (1e9 + x) - 1e9))(leaf([3], device=device))
    assert (y.dtype, host(y)) == (np.float32, 3)


def test_hooks_see_named_nodes():
    x = leaf([1, 2])
    with chainer.function_hooks.TimerHook() as hook:
        chainer.functions.sum(elementwise(ops.log_ndtr)(x)).backward()
    assert {"LogNdtr", "LogNdtrGrad"} <= hook.summary().keys()


def test_a_float64_formula_has_float64_derivatives(cpu):
    @formula(float64=True)
    def cancelling(x):
        return ops.exp(x) - x - 0.5 * x * x

    x = chainer.Variable(np.float32([1e-3]))
    value = elementwise(cancelling)(x)
    (slope,) = chainer.grad([value], [x], enable_double_backprop=True)
    (second,) = chainer.grad([slope], [x])
    exact = x.array.astype(float)
    np.testing.assert_allclose(slope.array, np.expm1(exact) - exact, 1e-6)
    np.testing.assert_allclose(second.array, np.expm1(exact), 1e-6)
