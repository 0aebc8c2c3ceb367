import subprocess
import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import gradient_check
from hypothesis import example, given, settings
from hypothesis import strategies as st

from chainprob.testing import check_equivalent, check_grads, numerical_grad, quick_grad_check


class Custom(chainer.FunctionNode):
    def __init__(self, value, grad):
        self.value, self.grad = value, grad

    def forward(self, inputs):
        self.retain_inputs((0,))
        return (np.asarray(self.value(inputs[0])),)

    def backward(self, indexes, grad_outputs):
        return (self.grad(self.get_retained_inputs()[0], grad_outputs[0]),)


def custom(value, grad):
    return lambda x: Custom(value, grad).apply((x,))[0]


def skew(factor):
    """The identity, with its gradient multiplied by `factor`."""
    return custom(np.copy, lambda x, gy: gy * factor)


def draw(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.5, 2.0, shape)


both = pytest.mark.parametrize("check", [check_grads, quick_grad_check])

# name: (function, point, derivative)
HARD = {
    "tiny gradient": (lambda x: 1e-30 * F.sin(x), 0.7, 1e-30 * np.cos(0.7)),
    "huge gradient": (lambda x: 1e30 * F.sin(x), 0.7, 1e30 * np.cos(0.7)),
    "log near zero": (F.log, 1e-12, 1e12),
    "log very near zero": (F.log, 1e-120, 1e120),
    "log far out": (F.log, 1e15, 1e-15),
    "exp near zero": (F.exp, 1e-12, np.exp(1e-12)),
    "exp far out": (F.exp, 300.0, np.exp(300.0)),
    "sin far out": (F.sin, 1e9, np.cos(1e9)),
    "fast wave at zero": (lambda x: F.sin(1e7 * x), 0.0, 1e7),
    "large offset": (lambda x: 1e9 + F.sin(x), 0.7, np.cos(0.7)),
    "cancelled offset": (lambda x: (1e6 + x) - 1e6 + x, 0.7, 2.0),
    "cancelled one": (lambda x: F.exp(x) - 1, 1e-13, 1.0),
    "near a pole": (lambda x: F.log(1 - x), 1 - 2.0**-25, -(2.0**25)),
    "near a kink": (lambda x: abs(x - 1000), 1000.001, 1.0),
    "narrow bump": (
        lambda x: x + F.exp(-((x - 50) ** 2) * 2.0**20),
        50 + 2.0**-10,
        1 - 2048 / np.e,
    ),
}


@both
@pytest.mark.parametrize("name", HARD)
def test_badly_scaled_functions_pass_when_right_and_fail_at_one_percent(check, name):
    f, x, _ = HARD[name]
    check(f, x)
    with pytest.raises(AssertionError, match="wrong"):
        check(lambda x: f(skew(1.01)(x)), x)
    with pytest.raises(AssertionError, match="missing"):
        check(lambda x: f(chainer.Variable(x.array)), x)


@pytest.mark.parametrize("name", HARD)
def test_badly_scaled_functions_pass_at_second_order(name):
    f, x, _ = HARD[name]
    check_grads(f, x, order=2)


@pytest.mark.parametrize("name", HARD)
def test_numerical_grad_matches_calculus(name):
    f, x, derivative = HARD[name]
    (grad,) = numerical_grad(f, chainer.Variable(np.array(x)))
    np.testing.assert_allclose(grad, derivative, rtol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.sampled_from([F.sin, F.exp, F.log, F.sqrt, F.tanh, F.softplus, F.erf, F.softmax]),
    st.integers(-12, 12),
    st.integers(-30, 30),
    st.integers(0, 2**32),
)
@example(F.sin, 8, 0, 0)
@pytest.mark.exhaustive
def test_the_verdict_does_not_depend_on_units(g, x_unit, y_unit, seed):
    x = np.random.default_rng(seed).uniform(0.1, 3, (1, 3)) * 10.0**x_unit

    def f(x):
        return g(x / 10.0**x_unit) * 10.0**y_unit

    check_grads(f, x, order=2)
    with pytest.raises(AssertionError, match=r"constant factor: 1\.01x"):
        check_grads(lambda x: f(skew(1.01)(x)), x)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: F.sum(F.softmax(x)), draw(2, 3)),
        (lambda x: F.logsumexp(F.log_softmax(x), axis=1), draw(2, 3)),
        (lambda x: x / x - 1, draw(4)),
        (F.tanh, np.array([-30.0, 18.0, 0.0])),
        (lambda x: 1 - F.sigmoid(x), np.array([25.0, 36.0, 50.0])),
        (F.relu, np.array([-1e-3, 1e-9, 2.0])),
        (lambda x: x**3, np.zeros(2)),
        (lambda x: F.cast(F.sin(x), np.float32), draw(3)),
        (lambda x: F.broadcast_to(F.sin(x), (100, 3)), draw(3)),
    ],
)
def test_no_false_alarm_on_flat_saturated_or_rounded_outputs(f, x):
    check_grads(f, x, order=2)
    quick_grad_check(f, x)


def test_no_false_alarm_when_an_output_is_a_small_difference_of_inputs():
    check_grads(F.log_softmax, np.array([[58.35, 37.07]]))


def test_a_gradient_where_the_function_is_flat_fails():
    leaky = custom(lambda x: np.maximum(x, 0), lambda x, gy: gy * 1e-3)
    with pytest.raises(AssertionError, match="finite differences: 0 "):
        check_grads(leaky, -0.01)


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (5, r"exactly 5x .* 5 is the length of axis 0 of args\[0\]"),
        (1 / 3, r"exactly 1/3 of .* 3 is the length of axis 1 of args\[0\]"),
        (15, r"exactly 15x .* all of args\[0\]"),
        (7, r"exactly 7x the finite differences\.$"),
        (-1, "sign is flipped"),
        (1.01, r"constant factor: 1\.01x"),
        (0, "zero throughout"),
        (np.nan, r"gradient of args\[0\] at \(0, 0\) is NaN"),
    ],
)
def test_a_constant_factor_is_named(factor, message):
    with pytest.raises(AssertionError, match=message):
        check_grads(lambda x: F.sin(skew(factor)(x)), draw(5, 3))


def test_a_broadcast_reduced_by_mean_names_the_output_axis():
    tile = custom(lambda x: np.tile(x, (40, 1)), lambda x, gy: F.mean(gy, axis=0))
    with pytest.raises(AssertionError, match=r"exactly 1/40 of .* axis 0 of output"):
        check_grads(tile, draw(3))


@pytest.mark.parametrize("n", [3, 10])
def test_a_transposed_gradient_is_named(n):
    with pytest.raises(AssertionError, match="transposed"):
        check_grads(custom(np.sin, lambda x, gy: (gy * F.cos(x)).T), draw(n, n))


@both
def test_a_gradient_of_the_wrong_shape_or_dtype_is_named(check):
    with pytest.raises(AssertionError, match=r"shape \(3, 2\).*transposed"):
        check(custom(np.copy, lambda x, gy: gy.T), draw(2, 3))
    with pytest.raises(AssertionError, match="dtype float32"):
        check(custom(np.copy, lambda x, gy: F.cast(gy, np.float32)), draw(2))


def test_one_wrong_element_is_located_and_not_called_a_factor():
    factor = np.ones((2, 3))
    factor[1, 2] = 1.01

    def f(a, b):
        return {"y": a * F.sum(skew(factor)(b["w"][1]))}

    with pytest.raises(AssertionError, match=r"args\[1\]\['w'\]\[1\] at \(1, 2\)") as caught:
        check_grads(f, 2, {"w": [1.0, draw(2, 3)]})
    assert "output['y']" in str(caught.value)
    assert "Backward" not in str(caught.value)


def test_a_large_output_does_not_hide_a_small_one():
    with pytest.raises(AssertionError, match=r"output\[1\]"):
        check_grads(lambda x: (1e12 * x, 1e-12 * skew(1.01)(x)), draw(2))


@pytest.mark.parametrize("grad", [lambda x, gy: abs(gy), lambda x, gy: gy**3, lambda x, gy: x / x])
def test_misusing_the_upstream_gradient_fails(grad):
    with pytest.raises(AssertionError, match="wrong"):
        check_grads(custom(np.copy, grad), 0.7)


@pytest.mark.parametrize(
    ("value", "grad", "message"),
    [
        (np.sin, lambda x, gy: gy * np.cos(x.array), r"args\[0\] is missing"),
        (np.sin, lambda x, gy: gy * F.cos(skew(2)(x)), "exactly 2x"),
        (np.copy, lambda x, gy: chainer.Variable(gy.array), "upstream gradient of output is miss"),
    ],
)
def test_errors_at_second_order_only(value, grad, message):
    check_grads(custom(value, grad), draw(3))
    with pytest.raises(AssertionError, match=f"(?s)second order.*{message}"):
        check_grads(custom(value, grad), draw(3), order=2)


def test_an_old_style_function_fails_at_second_order():
    class Double(chainer.Function):
        def forward(self, inputs):
            return (2 * inputs[0],)

        def backward(self, inputs, grads):
            return (2 * grads[0],)

    def double(x):
        return Double()(x)

    check_grads(double, draw(2))
    with pytest.raises(AssertionError, match=r"second order.*twice-differentiate"):
        check_grads(double, draw(2), order=2)


def test_awkward_arguments_and_outputs():
    x = draw(2, 3)
    x.flags.writeable = False

    def f(a, b, views, labels, flag, n, unused, empty):
        assert flag is True
        assert labels.dtype == np.int32
        y = a * F.sin(b) * n
        loss = F.softmax_cross_entropy(y, labels, enable_double_backprop=True)
        return [y, y, a, {"loss": loss, "v": [v * v for v in views]}, F.argmax(y), 3, x, empty, ()]

    views = [
        x.T,
        x[:, ::-2],
        np.broadcast_to(2.0, (2,)),
        x.astype(">f4"),
        np.float16(1),
        np.ones(()),
    ]
    labels = np.array([0, 2], np.int32)
    with chainer.no_backprop_mode():
        check_grads(f, x, x, views, labels, True, 2, draw(2), np.zeros((0, 2)), order=2)


@both
def test_infinite_outputs_are_constants(check):
    inside = np.array([True, False, True])
    wall = np.where(inside, 0, -np.inf)
    check(lambda x: F.where(inside, F.log(x), wall), draw(3))
    with pytest.raises(AssertionError, match="wrong"):
        check(lambda x: F.where(inside, F.log(skew(1.01)(x)), wall), draw(3))
    with pytest.raises(AssertionError, match="wrong"):
        check(lambda x: x + wall, draw(3))


def test_infinite_inputs_are_left_in_place():
    check_grads(F.exp, np.array([-np.inf, 1.0]), order=2)


@both
def test_points_without_a_derivative_fail(check):
    with pytest.raises(AssertionError, match=r"output at \(1,\) is NaN"):
        check(F.log, np.array([1.0, -1.0]))
    with pytest.raises(AssertionError, match="jumps there"):
        check(lambda x: F.floor(x) + x, 2.0)
    with pytest.raises(AssertionError, match="edge of its domain"):
        check(lambda x: x**1.5, 0.0)


def test_steps_that_the_function_refuses_are_skipped():
    def f(x):
        if x.array >= 1:
            raise ValueError("not a probability")
        return F.log(1 - x)

    check_grads(f, 1 - 1e-7, order=2)


def test_tolerance_and_step_keywords():
    check_grads(skew(1.01), 1.0, rtol=0.02)
    check_grads(skew(1.01), 1.0, atol=0.02)
    check_grads(F.sin, 1.0, step=1e-4)
    with pytest.raises(AssertionError):
        check_grads(F.sin, 1.0, step=0.5)
    assert numerical_grad(lambda x: x**3, 1, step=0.5) == (3.25,)


@both
def test_nothing_of_the_callers_changes(check):
    x = chainer.Variable(draw(3), grad=np.full(3, 7.0))

    def f(x):
        x.array *= 1  # Would raise if this were the caller's read-only array.
        return F.dropout(x * x) + np.random.rand(3)

    x.array.flags.writeable = False
    np.random.seed(1)
    check(f, x)
    assert np.random.rand() == np.random.RandomState(1).rand()
    check_equivalent([x.array, x.grad], [draw(3), np.full(3, 7.0)], 0, 0)


@both
def test_a_function_that_does_not_repeat_is_refused(check):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="two different results"):
        check(lambda x: x + rng.normal(), 1.0)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((F.sin,), {}, ValueError, "no arguments"),
        ((F.sin, np.arange(3)), {}, ValueError, "nothing to differentiate"),
        ((F.sin, []), {}, ValueError, "nothing to differentiate"),
        ((F.sin, {"a": "text"}), {}, TypeError, r"args\[0\]\['a'\] has type str"),
        ((lambda x: None, 1.0), {}, TypeError, "output has type NoneType"),
        ((lambda x: [], 1.0), {}, ValueError, "returned no numbers"),
        ((1.0, 1.0), {}, TypeError, "callable"),
        ((F.sin, 1.0), {"order": 0}, ValueError, "order"),
        ((F.sin, 1.0), {"rtol": np.nan}, ValueError, "rtol"),
        ((F.sin, 1.0), {"step": 0}, ValueError, "step"),
    ],
)
def test_bad_calls(args, options, error, message):
    with pytest.raises(error, match=message):
        check_grads(*args, **options)


@pytest.mark.exhaustive
def test_failures_survive_python_dash_o():
    code = "from chainprob.testing import check_grads; check_grads(lambda x: x.array * 2, 1.0)"
    result = subprocess.run(
        [sys.executable, "-O", "-c", code], capture_output=True, text=True, check=False
    )
    assert "AssertionError: the gradient of args[0] is missing" in result.stderr


def test_numerical_grad_keeps_the_structure():
    x, labels = draw(2, 3), np.array([0, 2])

    def f(p, n, labels):
        return np.sin(p["w"][0]) * n, p["w"][0][0, labels]

    picked = np.array([[1, 0, 1], [0, 0, 0]])
    expected = ({"w": [3 * np.cos(x) + picked], "z": (0,)}, np.sin(x).sum(), None)
    check_equivalent(numerical_grad(f, {"w": [x], "z": (1.0,)}, 3, labels), expected, 1e-8)


def test_numerical_grad_agrees_with_chainers_at_the_same_step():
    x = draw(2, 3)
    (expected,) = gradient_check.numerical_grad(lambda: (np.exp(x),), (x,), (np.ones((2, 3)),), 0.1)
    check_equivalent(numerical_grad(np.exp, x, step=0.1), (expected,), 1e-12)


def test_links_with_tied_parameters():
    layer = L.Linear(2, 2, initialW=draw(2, 2))
    model, data = chainer.Sequential(layer, F.tanh, layer.copy("share")), draw(3, 2)
    check_grads(lambda m: m(data), model, order=2)
    assert layer.W.dtype == np.float32
    (grads,) = numerical_grad(lambda m: F.sum(m.W**2), layer)
    check_equivalent(grads, {"/W": 2 * layer.W.array, "/b": np.zeros(2)})
