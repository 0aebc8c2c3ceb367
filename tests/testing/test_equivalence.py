import collections

import chainer
import chainer.links as L
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainprob.testing import check_equivalent

Pair = collections.namedtuple("Pair", "left right")
number = st.sampled_from([0.0, 1.0, 1.05, 1.2, -1.0, 1e-9, 1e308, -1e308, np.inf, -np.inf, np.nan])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(number, number, st.sampled_from([0, 0.1]), st.sampled_from([0, 1e-6]))
def test_the_verdict_is_numpys(a, b, rtol, atol):
    with np.errstate(all="ignore"):
        close = np.isclose(a, b, rtol, atol, equal_nan=True)
    if close:
        check_equivalent(a, b, rtol, atol)
    else:
        with pytest.raises(AssertionError):
            check_equivalent(a, b, rtol, atol)


def test_a_failure_names_the_path_the_worst_index_and_both_values():
    a, b = np.array([[1e6 + 2, 1.5], [0, 1.1]]), np.array([[1e6, 1.0], [0, 1.0]])
    message = r"args\[0\]\['w'\]\[2\] differs at index \(0, 1\): 1.5 against 1.0 \(3 of 4"
    with pytest.raises(AssertionError, match=message):
        check_equivalent([{"w": (1, 2, a)}], [{"w": (1, 2, b)}])


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ([[1]], [(1,)], r"args\[0\] differs in structure: a list .* a tuple"),
        ([1], [1, 2], "length 1 against a list of length 2"),
        ({"a": 1}, {"b": 1}, r"keys \['a'\] against .* keys \['b'\]"),
        (Pair(1, []), Pair(1, 2), r"args\.right differs in structure"),
        (np.ones(1), 1.0, r"shape: \(1,\) against \(\)"),
        (np.ones((0, 2)), np.ones((0, 3)), "shape"),
        ([None], [0.0], r"args\[0\] is None only in the first"),
        (np.array([2**60]), np.array([2**60 + 1]), "1152921504606846977"),
        (np.array([9.0, np.nan]), np.ones(2), r"index \(1,\): nan"),
    ],
)
def test_differences(a, b, message):
    with pytest.raises(AssertionError, match=message):
        check_equivalent(a, b, 0, 0)


def test_the_kind_of_leaf_does_not_matter():
    link = L.Bias(shape=(2,))
    a = {"x": chainer.Variable(np.ones((), np.float16)), "y": True, "link": link, "none": None}
    check_equivalent(a, {"none": None, "link": {"/b": np.zeros(2, int)}, "y": 1.0, "x": 1}, 0, 0)


def test_bad_input():
    with pytest.raises(TypeError, match=r"grads\[0\] has dtype complex"):
        check_equivalent([np.array(1j)], [0.0], name="grads")
    with pytest.raises(ValueError, match="atol"):
        check_equivalent(1, 2, atol=np.nan)
