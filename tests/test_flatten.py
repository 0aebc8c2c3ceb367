import collections
import gc
import sys
import weakref

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from chainprob._flatten import flatten, flatten_func
from chainprob.testing import check_equivalent, check_grads

Pair = collections.namedtuple("Pair", "left right")

arrays = hnp.arrays(
    st.sampled_from([np.float16, np.float32, np.float64]),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
nestings = st.recursive(
    arrays | arrays.map(np.transpose) | st.integers(-99, 99),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.text("ab", max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


def leaves_of(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves_of(item)]
    return [value]


@settings(derandomize=True, deadline=None)
@given(nestings, st.booleans())
def test_round_trip(value, as_variable):
    vector, unflatten = flatten(value)
    expected = [x for leaf in leaves_of(value) for x in np.ravel(leaf).tolist()]
    np.testing.assert_array_equal(vector.tolist(), expected)
    back = unflatten(chainer.Variable(vector) if as_variable else vector)
    check_equivalent(back, value, 0, 0)
    for new, old in zip(leaves_of(back), leaves_of(value), strict=True):
        assert type(new) is (chainer.Variable if as_variable else np.ndarray)
        assert new.dtype == getattr(old, "dtype", vector.dtype)


def test_dicts_keep_their_type_and_order():
    value = collections.defaultdict(list, {"b": 1, 2: 2, "a": 3})
    vector, unflatten = flatten(value)
    value.clear()
    back = unflatten(vector)
    assert vector.tolist() == [2, 3, 1]
    assert (list(back), back.default_factory) == (["b", 2, "a"], list)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([], "f8"),
        ([1, np.arange(2)], "f8"),
        ([0.5, np.arange(2), np.ones(2, "f4")], "f4"),
        ([np.ones(1, "f2"), np.float32(1)], "f4"),
        ([np.ones(1, "f4"), np.ones(1, ">f8")], "f8"),
    ],
)
def test_the_vectors_dtype(value, dtype):
    assert flatten(value)[0].dtype == np.dtype(dtype)


def test_no_memory_is_shared():
    x = np.ones(3)
    vector, unflatten = flatten(x)
    assert not np.shares_memory(vector, x)
    assert not np.shares_memory(unflatten(vector), vector)
    assert not np.shares_memory(unflatten(chainer.Variable(vector)).array, vector)


def test_both_directions_are_twice_differentiable():
    value = {"w": np.arange(6.0).reshape(2, 3).T, "b": [0.5, np.zeros(0), np.ones(2)], "z": 2.0}
    vector, unflatten = flatten(value)
    check_grads(lambda v: F.sin(flatten([v, v["w"], np.ones(2), 3])[0]), value, order=2)
    check_grads(lambda v: [x * x for x in leaves_of(unflatten(v))], vector, order=2)
    check_grads(lambda v: F.sin(unflatten(v)["b"][2]), vector, order=2)


def test_gradients_take_each_leafs_dtype():
    a, b, n = (chainer.Variable(np.ones(2, dtype)) for dtype in ("f2", "f8", "i4"))
    vector, unflatten = flatten([a, b, n, a])
    F.sum(vector * np.arange(8.0)).backward()
    check_equivalent([a.grad, b.grad, n.grad], [np.array([6, 8]), np.array([2, 3]), None])
    assert (a.grad.dtype, b.grad.dtype) == ("f2", "f8")
    v = chainer.Variable(np.ones(8, "f4"))
    F.sum(unflatten(v)[1]).backward()
    assert (v.grad.tolist(), v.grad.dtype) == ([0, 0, 1, 1, 0, 0, 0, 0], "f4")


def test_each_direction_and_each_backward_is_one_node():
    class Count(chainer.FunctionHook):
        def forward_preprocess(self, function, in_data):
            labels.append(function.label)

    labels = []
    xs = [chainer.Variable(np.ones(2)) for _ in range(100)]
    with Count():
        vector, unflatten = flatten(xs)
        chainer.grad(unflatten(vector), xs)
    assert labels == ["Flatten", "Unflatten", "Flatten", "Unflatten"]


def test_the_number_of_calls_is_linear_in_the_number_of_leaves():
    def calls(count):
        xs, events = {f"w{i}": chainer.Variable(np.ones(2)) for i in range(count)}, []
        previous = sys.getprofile()
        gc.disable()  # a collection would add the finalisers of other tests' garbage
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            vector, unflatten = flatten(xs)
            chainer.grad(list(unflatten(vector).values()), list(xs.values()))
        finally:
            sys.setprofile(previous)
            gc.enable()
        return len(events)

    assert calls(300) < 10 * calls(30)


def test_leaves_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        value = {"w": [np.ones(2)]}
        vector, unflatten = flatten(value)
        back = unflatten(vector)
        given, made = weakref.ref(value["w"][0]), weakref.ref(back["w"][0])
        del value, back
        assert (given() is None, made() is None) == (True, True)
    finally:
        gc.enable()


class Model(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.body = chainer.Sequential(L.Linear(2, 1, initialW=2), lambda x: x * x)
            self.gain = chainer.Parameter(np.full((), 3, np.float32))
        self.unregistered = [self.body]

    def forward(self, x):
        return F.sum(self.unregistered[0](x)) * self.gain


def test_a_link_comes_back_as_a_copy():
    model, x = Model(), np.ones((1, 2), np.float32)
    vector, unflatten = flatten(model)
    assert vector.array.tolist() == [2, 2, 0, 3]
    v = chainer.Variable(np.array([1.0, 2.0, 4.0, 5.0]))
    y = unflatten(v)(x)
    y.backward()
    assert (y.item(), v.grad.tolist()) == (5 * 7**2, [70, 70, 70, 49])
    assert model(x).item() == 3 * 4**2
    copy = unflatten(v.array)
    assert isinstance(copy.gain, chainer.Parameter)
    model.copyparams(copy)
    assert model(x).item() == 5 * 7**2


def test_tied_parameters_appear_once():
    layer = L.Scale(W_shape=(1,))
    vector, unflatten = flatten(chainer.Sequential(layer, layer.copy("share")))
    assert vector.shape == (1,)
    assert unflatten(np.array([3.0]))(np.ones((1, 1), np.float32)).item() == 9


def test_flatten_func():
    def func(p, shift, scale):
        return {"b": p["x"] * scale, "a": p["y"] + shift}

    flat_func, unflatten, example = flatten_func(func, {"y": 1.0, "x": np.array([2.0, 3.0])})
    assert example.tolist() == [2, 3, 1]
    assert unflatten(example)["y"] == 1
    assert flat_func(example, 10, scale=2).tolist() == [11, 4, 6]
    check_grads(lambda v: flat_func(v, 10, scale=2), example)


@pytest.mark.parametrize(
    ("leaf", "error", "message"),
    [
        ("text", TypeError, "type str"),
        (None, TypeError, "type NoneType"),
        ({1.0}, TypeError, "type set"),
        (1j, TypeError, "type complex"),
        (np.array(["a"]), TypeError, "dtype"),
        (np.ma.array([1.0]), TypeError, "masked"),
        ({1j: 0, 2j: 0}, TypeError, "cannot be sorted"),
        (L.Linear(3), ValueError, r"\['/W'\] is not initialized"),
    ],
)
def test_a_bad_leaf_is_named(leaf, error, message):
    with pytest.raises(error, match=r"^flatten: .*value\['p'\]\.right.*" + message):
        flatten({"p": Pair(1.0, leaf)})


def test_a_cycle_is_named_but_a_repeat_is_fine():
    inner = [1.0]
    assert flatten([inner, inner])[0].tolist() == [1, 1]
    inner.append({"again": inner})
    with pytest.raises(ValueError, match=r"value\[0\] contains itself, at value\[0\]\[1\]\['again"):
        flatten([inner])


@pytest.mark.parametrize(
    ("vector", "error", "message"),
    [
        (np.ones(3), ValueError, r"\(5,\), got shape \(3,\): it runs out at value\['b'\]"),
        (np.ones(7), ValueError, r"2 left over after value\['b'\]"),
        (np.ones((5, 1)), ValueError, r"got shape \(5, 1\)"),
        ([1.0] * 5, TypeError, "not list"),
    ],
)
def test_a_bad_vector_is_named(vector, error, message):
    _, unflatten = flatten({"a": np.ones(2), "b": np.ones(3)})
    with pytest.raises(error, match=message):
        unflatten(vector)
