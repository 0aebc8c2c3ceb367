"""Compares a recorded function with the same function run eagerly."""

import contextlib
import io
import itertools

import chainer
import numpy as np

import chainprob
from chainprob._nesting import split

TOLERANCE = {"float16": 1e-2, "float32": 2e-5, "float64": 1e-10}


def explanation(recorded):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        recorded.explain()
    return text.getvalue()


def in_python(recorded):
    """What the latest call left to Python, apart from draws. It must have been a replay."""
    header, *lines = explanation(recorded).splitlines()
    assert header.split() == ["step", "elements", "from"], header
    names = [line.split(None, 2)[2] for line in lines if line.split()[0] == "Python"]
    return [name for name in names if not name.startswith("draw") and name != "copy"]


def leaves_of(value):
    return split(value, "value")[0]


def with_gradients(function, args, reached=()):
    """The results, and the gradients of a weighted sum of them, from a fixed random state."""
    np.random.seed(1)
    with np.errstate(all="ignore"):
        results = leaves_of(function(*args))
        given = leaves_of([x for x in args if not isinstance(x, chainer.Link)])
        inputs = [x for x in (*given, *reached) if getattr(x, "requires_grad", False)]
        outputs = [y for y in results if getattr(y, "requires_grad", 0) and y.dtype.kind == "f"]
        rng, gradients = np.random.default_rng(0), []
        if inputs and outputs:
            weights = [np.asarray(rng.uniform(0.5, 1.5, y.shape), y.dtype) for y in outputs]
            distinct = list(map(chainer.functions.identity, outputs))
            gradients = chainer.grad(distinct, inputs, list(map(chainer.Variable, weights)))
    return results, gradients


def assert_same(found, expected, tolerance=None):
    """Equal kinds, dtypes, infinities and NaN; finite numbers to rounding of the largest."""
    for pair in zip(leaves_of(found), leaves_of(expected), strict=True):
        assert isinstance(pair[0], chainer.Variable) == isinstance(pair[1], chainer.Variable)
        ours, theirs = (np.asarray(chainer.as_array(x)) for x in pair)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        allowed = tolerance or TOLERANCE[theirs.dtype.name]
        scale = float(abs(theirs[np.isfinite(theirs)]).max(initial=1))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed * scale)


def check_like_eager(function, *listed, calls=(), reached=(), tolerance=None):
    """Each call is a tuple of arguments. Returns the recorded function."""
    recorded, reached = chainprob.jit(function), list(reached)
    for args in itertools.chain(listed, calls):
        expected = with_gradients(function, args, reached)
        assert_same(with_gradients(recorded, args, reached), expected, tolerance)
    return recorded
