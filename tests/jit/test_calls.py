"""What a recorded function takes and returns, and how it sits in an eager graph."""

import collections
import copy
import multiprocessing
import pickle
import threading

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pandas as pd
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_grads

from support import host, leaf, slopes
from support.recorded import assert_same, check_like_eager, explanation, in_python

Pair = collections.namedtuple("Pair", "first second")
X = np.array([0.5, -1.5, 2.0])


def counted(function):
    def wrapper(*args, **named):
        wrapper.calls += 1
        return function(*args, **named)

    wrapper.calls = 0
    return wrapper


def square(x):
    return F.sum(x * x)


def test_arrays_and_floats_are_inputs_and_the_rest_chooses_the_recording():
    @counted
    def model(nest, rate, *, power, name):
        total = nest["a"] * rate + nest["b"].first * nest["b"].second[0]
        return {name: F.sum(total**power), "none": None, "array": total.array}

    def run(function, scale, power=2):
        nest = {"a": leaf(X * scale, float), "b": Pair(X + scale, [scale])}
        return function(nest, 0.1 * scale, power=power, name="sum")

    recorded = chainprob.jit(model)
    run(recorded, 1.0)
    before, found = model.calls, run(recorded, 3.0)
    assert model.calls == before
    assert_same(found, run(model, 3.0))
    assert_same(run(recorded, 3.0, 3), run(model, 3.0, 3))


def test_a_float_argument_keeps_its_digits_and_the_dtype_beside_it():
    def model(x, scale):
        score = D.Normal(x, scale).log_prob(scale * 2)
        return score * (1 - scale) - scale, F.clip(x, -scale, scale)

    assert in_python(check_like_eager(model, (leaf(X), 0.1), (leaf(X), 0.7))) == []


@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: x[::-1], lambda x: np.broadcast_to(x[0], x.shape)]
)
def test_any_layout(layout):
    x = np.arange(6.0).reshape(2, 3)
    check_like_eager(lambda x: F.sum(x * x[0], 1), (x,), (layout(x),), (leaf(x, float).T,))


def test_empty_arrays_and_integers_past_float64():
    check_like_eager(lambda x: (F.sum(x * 2), x + 1), (leaf(np.zeros((0, 2))),))
    small, huge = np.array([1, 2]), np.array([2**60 + 1, 2**60])
    recorded = chainprob.jit(lambda x: (x + 1, x[0] == x[1], x[::-1]))
    for x in small, huge, small:
        assert_same(recorded(x), (x + 1, x[0] == x[1], x[::-1]))


def test_an_argument_that_could_only_be_frozen_is_refused():
    with pytest.raises(TypeError, match=r"not Series: pass its to_numpy\(\)"):
        chainprob.jit(square)(pd.Series(X))
    with pytest.raises(TypeError, match="jit takes a function"):
        chainprob.jit(3)


def test_results_belong_to_the_caller():
    recorded = chainprob.jit(lambda x: (x * 2, x, np.ones(2), (y := x + 1), y[:]))
    x = X.copy()
    first = recorded(x)
    kept = copy.deepcopy(first)
    for array in recorded(x + 1):
        array[...] = np.nan
    assert_same(first, kept)
    assert not any(np.shares_memory(a, b) for a in first for b in (*first, x) if a is not b)
    assert_same(recorded(x), kept)


def test_closed_over_values_are_frozen_but_parameters_are_not():
    offset, link = np.ones(3), L.Linear(3, 1, initialW=chainer.initializers.One(float), nobias=True)
    recorded = chainprob.jit(lambda x: F.sum(link(x[None] + offset)) * link.W.array.max())
    assert recorded(X).item() == 4
    offset[:] = 100
    link.W.array *= 2
    assert recorded(X).item() == 16
    link.W.array = np.full((1, 3), 3.0)
    assert recorded(X).item() == 36
    offset[:] = 1
    link.W = chainer.Parameter(np.full((1, 3), 4.0))
    assert recorded(X).item() == 64
    np.testing.assert_array_equal(slopes(recorded(X), link.W)[0], [4 * (X + 1)])


def test_links_as_arguments_and_a_recorded_method():
    class Model(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.layer = L.Linear(2)  # whose size waits for the first call

        @chainprob.jit
        def forward(self, x):
            return F.tanh(self.layer(x))

    x, models = np.ones((1, 3), "f"), [Model(), Model()]
    for model in models * 3:
        assert_same(model(x), F.tanh(model.layer(x)))
    assert in_python(Model.forward) == []


def test_config_chooses_the_recording():
    recorded = chainprob.jit(lambda x: F.dropout(x, 0.5))
    x = np.ones(50)
    assert not recorded(x).array.all()
    with chainer.using_config("train", False):
        assert recorded(x).array.all()
    with chainer.no_backprop_mode():
        assert recorded(leaf(x, float)).creator is None


def test_draws_are_fresh_and_are_the_eager_ones():
    def model(x, rng):
        return D.Normal(x, 1).sample(rng=rng) + rng.normal(size=3), D.Normal(x, 1).sample(rng=own)

    found = []
    for function in model, chainprob.jit(model):
        own, rng = np.random.default_rng(1), np.random.default_rng(2)
        found.append([function(X, rng) for _ in range(3)])
    assert_same(*found)
    assert not np.allclose(found[1][0][1].array, found[1][1][1].array)


def test_a_draw_that_leaves_the_recorded_path_is_kept():
    """Drawing again would hide every error, and bias what is left."""

    def model(rng):
        return D.Exponential(D.Normal(np.array(0.5), 1).sample(rng=rng)).mean

    def outcomes(function):
        rng = np.random.default_rng(0)
        for _ in range(12):
            try:
                yield function(rng).item()
            except ValueError:
                yield np.nan

    expected = np.array(list(outcomes(model)))
    assert 0 < np.isnan(expected).sum() < 12
    np.testing.assert_allclose(list(outcomes(chainprob.jit(model))), expected)


def test_several_calls_before_one_backward_inside_an_eager_graph():
    weight = chainer.Parameter(np.array([0.3, 0.2, -0.4]))

    def cell(h, x):
        return F.tanh(h * weight + x)

    def unrolled(step):
        h = F.exp(weight)
        for scale in range(4):
            h = F.sin(step(h, X * scale))
        return F.sum(h), slopes(F.sum(h), weight), slopes(F.sum(h * h), weight)

    assert_same(unrolled(chainprob.jit(cell)), unrolled(cell))
    assert_same(chainprob.jit(lambda: cell(inner(weight), X))(), cell(square(weight), X))


inner = chainprob.jit(square)


def test_a_result_that_is_not_used_sends_no_gradient():
    recorded = chainprob.jit(lambda a, b: (square(a), F.log(a * 0) + b))
    for _ in range(2):  # the second time, through a backward pass of its own
        a, b = leaf(X, float), leaf(X, float)
        assert_same(slopes(recorded(a, b)[0], a, b), [2 * X, None])
    assert explanation(recorded).count("backward:") == 2


def test_higher_derivatives_see_the_same_draws():
    weight = chainer.Parameter(np.array([0.3, 0.2, -0.4]))

    def model(x):
        return F.sum(F.sin(D.Normal(x * weight, 1).sample()) * x)

    def second(function):
        np.random.seed(0)
        x = leaf(X, float)
        y = function(x * weight)
        np.random.rand()
        first = chainer.grad([y], [x, weight], enable_double_backprop=True)
        return slopes(square(first[0]) + F.sum(first[1]), x, weight), np.random.rand()

    assert_same(second(chainprob.jit(model)), second(model))
    check_grads(chainprob.jit(lambda x: F.sin(x) * x), X, order=3)


class Cube(chainer.FunctionNode):
    def forward(self, inputs):
        self.retain_inputs((0,))
        return (np.array([float(x) ** 3 for x in inputs[0]]),)

    def backward(self, indexes, upstream):
        return (3 * self.get_retained_inputs()[0] ** 2 * upstream[0],)


class OldDouble(chainer.Function):
    def forward(self, inputs):
        return (2 * inputs[0],)

    def backward(self, inputs, upstream):
        return (2 * upstream[0],)


def test_a_users_nodes_and_a_gradient_penalty():
    def model(x):
        (y,) = Cube().apply([F.sin(x)])
        (slope,) = chainer.grad([F.sum(y * y)], [x], enable_double_backprop=True)
        return square(slope) + F.sum(OldDouble()(x))

    left = in_python(check_like_eager(model, (leaf(X, float),), (leaf(X + 1, float),)))
    assert {"Cube", "Cube backward backward", "OldDouble backward"} <= set(left)


def test_batch_normalisation_keeps_its_running_statistics():
    rng = np.random.default_rng(0)
    batches, found = rng.normal(size=(3, 8, 2)).astype("f"), []
    for wrap in (lambda f: f), chainprob.jit:
        link = L.BatchNormalization(2)
        model, tested = wrap(lambda x, link=link: link(x) * 2), []
        for x in batches:
            model(x)
            with chainer.using_config("train", False):
                tested.append(model(x))
        found.append((tested, link.avg_mean, link.avg_var))
    assert_same(*found)


def test_reports():
    link = L.Classifier(L.Linear(3, 2))
    recorded, reporter = chainprob.jit(link), chainer.Reporter()
    reporter.add_observer("main", link)
    for labels in [0, 1], [1, 1]:
        found, expected, args = {}, {}, (np.float32([X, -X]), np.int32(labels))
        with reporter.scope(found):
            recorded(*args)
        with reporter.scope(expected):
            link(*args)
        assert found.keys() == {"main/loss", "main/accuracy"}
        assert_same(found, expected)


def test_value_and_grad():
    link = L.Linear(3, 1, initialW=chainer.initializers.One(float), nobias=True)
    link.cleargrads()

    def model(params, x):
        return F.sum(params["link"](x[None])) * F.cast(params["rest"][0], float) + square(
            params["w"]
        )

    recorded = chainprob.jit_value_and_grad(model)
    for scale in 2.0, 3.0:
        value, found = recorded({"link": link, "rest": (scale, X), "w": X * scale}, X)
        assert type(value) is np.ndarray
        assert value == pytest.approx(scale + scale**2 * 6.5)
        expected = {"link": {"/W": scale * X[None]}, "rest": (np.float32(1), 0 * X)}
        assert_same(found, expected | {"w": 2 * X * scale})
    assert in_python(recorded) == []
    assert link.W.grad is None
    with pytest.raises(ValueError, match=r"one float, not float64 of shape \(3,\)"):
        chainprob.jit_value_and_grad(lambda x: x)(X)
    with pytest.raises(TypeError, match="params must hold floats or Links, not int64"):
        chainprob.jit_value_and_grad(square)(np.arange(3))


def test_recordings_are_bounded_and_a_warning_says_why():
    recorded = chainprob.jit(lambda x: x)
    with pytest.warns(RuntimeWarning, match="recorded 16 times, because shapes") as caught:
        sizes = [recorded(np.ones(size)).size for size in range(2, 50)]
    assert sizes == list(range(2, 50))
    assert [warning.filename for warning in caught] == [__file__]
    assert len(recorded._signatures) <= 32


@pytest.mark.parametrize(("name", "value"), [("debug", True), ("chainprob_cpu_backend", "numpy")])
def test_it_simply_runs(name, value):
    with chainer.using_config(name, value):
        assert chainprob.jit(lambda x: square(x).item())(X) == 6.5


def test_it_simply_runs_on_a_gpu(gpu):
    link = L.Linear(3, 1, initialW=1).to_device(gpu)
    for recorded, args in [
        (chainprob.jit(lambda x: D.Normal(x, 1).mean), [gpu.send(np.ones(1, "f"))]),
        (chainprob.jit(lambda: link.W[0, :1]), []),
    ]:
        assert host(recorded(*args)) == [1]
        assert "eagerly" in explanation(recorded)


def test_it_can_be_pickled_and_so_can_what_it_returns():
    recorded = chainprob.jit(square)
    recorded(X)
    assert pickle.loads(pickle.dumps(recorded))(X).item() == 6.5
    dist = chainprob.jit(lambda x: D.Independent(D.Normal(x * 2, 1), 1))(leaf(X, float))
    assert_same(pickle.loads(pickle.dumps(dist)).mean, leaf(2 * X, float))


def test_threads_record_and_replay_together():
    weight = chainer.Parameter(np.ones(3))
    recorded, wrong = chainprob.jit(lambda x: square(x * weight)), []
    asarray = np.asarray

    def work(scale):
        for count in range(60):
            x = np.tile(X * scale, (1 + count // 20, 1))
            function = recorded if scale % 3 else recorded.__wrapped__
            if not np.allclose(slopes(function(x), weight)[0], 2 * (x * x).sum(0)):
                wrong.append(scale)

    threads = [threading.Thread(target=work, args=(scale,)) for scale in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert np.asarray is asarray


def _large(x):
    return F.sum(F.tanh(x @ x.T))


large = chainprob.jit(_large)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threaded_steps_in_a_forked_child():
    x = np.random.default_rng(0).normal(size=(500, 40)) / 6
    expected, (near, far) = large(x).item(), multiprocessing.Pipe()
    assert expected == pytest.approx(np.tanh(x @ x.T).sum(), rel=1e-10)
    child = multiprocessing.get_context("fork").Process(target=lambda: far.send(large(x).item()))
    child.start()
    assert near.poll(60)
    assert near.recv() == expected
    child.join()


def test_no_params_have_no_gradients():
    value, gradients = chainprob.jit_value_and_grad(lambda _, x: F.sum(x))([], np.ones(3))
    assert (value, gradients) == (3, [])


def test_a_sequential_may_be_put_together_inside():
    linear, x = chainer.links.Linear(2, 2), np.ones((1, 2), np.float32)
    recorded = chainprob.jit(lambda x: chainer.Sequential(linear, F.tanh)(2 * x))
    for _ in range(2):
        np.testing.assert_allclose(recorded(x).array, F.tanh(linear(2 * x)).array, 1e-5, 1e-6)
        linear.W.array += 1
