"""A value that leaves the graph is recorded too, or refused. It is never replayed stale."""

import math
import pickle
import random

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from scipy import linalg, special

import chainprob
import chainprob.distributions as D

from support import leaf
from support.recorded import assert_same, check_like_eager, explanation

TABLE = np.arange(5.0)
HIDDEN = np.random.default_rng(0)
RANDN = np.random.randn
WEIGHT = chainer.Parameter(np.ones(3))


def calls():
    yield leaf([1, 2, 3], float), np.array([0, 1, 1]), 0.5
    WEIGHT.array[...] = np.roll([1, 4, 2], int(WEIGHT.array.argmax()))
    yield leaf([-4, 0.5, 2], float), np.array([2, 2, 0]), 1.5


# Each takes a Variable, an array of integers and a float.
RECORDED = {
    "array": lambda x, t, s: x * x.array.max(),
    "data": lambda x, t, s: x + x.data[::-1],
    "asarray": lambda x, t, s: x * np.asarray(t, float),
    "copy": lambda x, t, s: x * np.array([x.array[0], s, t[0]]),
    "iteration": lambda x, t, s: sum(x * item for item in x.array),
    "NumPy on an argument": lambda x, t, s: x * np.bincount(t, minlength=3),
    "NumPy on a Parameter": lambda x, t, s: x * np.linalg.norm(WEIGHT.array),
    "SciPy's ufunc": lambda x, t, s: x * special.i0(x.array),
    "take": lambda x, t, s: x * np.take(TABLE, t),
    "arithmetic on a float": lambda x, t, s: x * (1 / s) ** 2 + np.full(3, s),
    "shape from the data": lambda x, t, s: x * len(np.unique(t[:2])),
    "empty selection": lambda x, t, s: x * x.array[x.array < 0].sum(),
    "to_cpu": lambda x, t, s: x * chainer.backends.cuda.to_cpu(x.array),
    "global draw": lambda x, t, s: x * np.random.uniform(-s, s),
    "Generator made inside": lambda x, t, s: x * np.random.default_rng(3).normal(),
    "parameter of a distribution": lambda x, t, s: x * D.Gamma(s, WEIGHT).mean.array,
}


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_too(name):
    check_like_eager(RECORDED[name], calls=calls())


def _draw(x):
    return D.Normal(x, 1).sample(rng=HIDDEN)


def _assigned(x, t, s):
    out = np.zeros(3)
    out[:] = x.array
    return out


REFUSED = {
    "item": (lambda x, t, s: x * F.sum(x).item(), "chainer.report"),
    "tolist": (lambda x, t, s: x * t.tolist()[0], "chainer.report"),
    "float": (lambda x, t, s: x * float(x.array[0]), "Python float"),
    "int": (lambda x, t, s: x * int(t[0]), "Python int"),
    "math": (lambda x, t, s: x * math.exp(s), "Python float"),
    "if": (lambda x, t, s: x if x.array.sum() > 0 else -x, "where"),
    "if on a float": (lambda x, t, s: x if s > 1 else -x, "pass a bool"),
    "if on a Parameter": (lambda x, t, s: x if WEIGHT.array[0] > 1 else -x, "where"),
    "max": (lambda x, t, s: x * max(s, 1), "where"),
    "range": (lambda x, t, s: [x for _ in range(t[0])], "index"),
    "slice": (lambda x, t, s: x.array[: t[0]], "index"),
    "index of a constant": (lambda x, t, s: x * TABLE[t], "numpy.take"),
    "SciPy": (lambda x, t, s: linalg.blas.ddot(x.array, x.array), "cannot be recorded"),
    "C code": (lambda x, t, s: x * np.float64(x.array[0]), ""),
    "bytes": (lambda x, t, s: np.frombuffer(t.tobytes()), "memory"),
    "pickle": (lambda x, t, s: pickle.dumps(t), "pickled"),
    "print": (lambda x, t, s: f"{x}", "chainer.report"),
    "format": (lambda x, t, s: f"{s:.2f}", "chainer.report"),
    "write to an argument": (lambda x, t, s: t.fill(7), "new array"),
    "write to a constant": (lambda x, t, s: np.add(t, 1, out=TABLE[:3]), "new array"),
    "write to a Parameter": (lambda x, t, s: np.copyto(WEIGHT.array, x.array), "new array"),
    "new array for a Parameter": (lambda x, t, s: setattr(WEIGHT, "array", x.array), "new array"),
    "backward": (lambda x, t, s: F.sum(x * WEIGHT).backward(), "chainer.grad"),
    "hidden Generator": (lambda x, t, s: x * HIDDEN.normal(size=3), "pass the Generator"),
    "Generator used both ways": (lambda x, t, s: x * _draw(x) * HIDDEN.normal(), "Generator"),
    "draw under another name": (lambda x, t, s: D.Normal(x, 1).sample() * RANDN(), "Generator"),
    "Python's random": (lambda x, t, s: x * random.random(), "differs from call to call"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_the_users_line_and_nothing_changes(name):
    function, advice = REFUSED[name]
    args = next(calls())
    before = WEIGHT.array.copy(), TABLE.copy(), args[1].copy()
    with pytest.raises(chainprob.JitError) as caught:
        chainprob.jit(function)(*args)
    assert f'File "{__file__}", line {function.__code__.co_firstlineno}:' in str(caught.value)
    assert advice in str(caught.value)
    assert_same((WEIGHT.array, TABLE, args[1]), before)
    assert type(WEIGHT.array) is np.ndarray


def test_a_plain_array_cannot_be_filled_from_the_graph():
    with pytest.raises(chainprob.JitError, match=r"out\[:\] = x.array"):
        chainprob.jit(_assigned)(*next(calls()))


def test_a_kept_value_refuses_to_be_read():
    kept = []
    recorded = chainprob.jit(lambda x: kept.append(x * 2))
    recorded(np.ones(2))
    with pytest.raises(chainprob.JitError, match="kept from a recorded call"):
        kept[0] + 1


def test_state_between_calls_is_refused_and_the_link_is_left_alone():
    link, x = L.LSTM(2, 2), np.ones((1, 2), "f")
    with pytest.raises(chainprob.JitError, match="kept from a recorded call"):
        chainprob.jit(link)(x)
    assert link.h is None

    def from_the_start(x):
        link.reset_state()
        return link(link(x))

    check_like_eager(from_the_start, (x,), (2 * x,), reached=link.params())


def test_a_persistent_array_is_an_input():
    link = chainer.Link()
    link.add_persistent("scale", np.ones(2))
    recorded = chainprob.jit(lambda x: x / (link.scale + 1))
    recorded(np.ones(2))
    link.scale[:] = 3
    assert_same(recorded(np.ones(2)), np.full(2, 0.25))
    link.scale = np.full(2, 7.0)
    assert_same(recorded(np.ones(2)), np.full(2, 0.125))


def test_what_cannot_be_recorded_runs_eagerly_and_says_so_once():
    derived = F.exp(WEIGHT)
    recorded = chainprob.jit(lambda x: x * derived)
    with pytest.warns(RuntimeWarning, match="closes over the result of another computation"):
        recorded(leaf([1, 2, 3], float))
    assert_same(recorded(x := leaf([4, 5, 6], float)), x * derived)
    assert "eagerly" in explanation(recorded)


def test_shapes_that_keep_following_the_data_end_in_eager_calls():
    recorded = chainprob.jit(lambda x: x[x > 0])
    with pytest.warns(RuntimeWarning, match="new paths"):
        sizes = [recorded(np.arange(8.0) - shift).size for shift in range(8)]
    assert sizes == list(range(7, -1, -1))


def test_an_index_out_of_range_raises_as_it_does_eagerly():
    recorded = chainprob.jit(lambda x, t: x[t])
    recorded(TABLE, np.array([1, -5]))
    for bad in 5, -6, 10**12:
        with pytest.raises(IndexError, match="out of bounds"):
            recorded(TABLE, np.array([1, bad]))
    assert_same(recorded(TABLE, np.array([4, -1])), np.full(2, 4.0))
