import itertools

import chainer
import chainer.functions as F
import numpy as np
import pytest
from numpy.testing import assert_allclose

from chainprob.contraction import einsum, einsum_adjoint

from support import leaf, slopes


@pytest.mark.parametrize(
    ("equation", "shapes", "plates", "message"),
    [
        ("ab", [(2, 2)], "", "exactly one '->'"),
        ("a->a->a", [(2,)], "", "exactly one '->'"),
        ("ab->a,b", [(2, 2)], "", "exactly one output"),
        ("a1->", [(2, 2)], "", "'1' in the equation 'a1->' is not a letter"),
        ("...a->", [(2, 2)], "", "no ellipsis"),
        ("ai->", [(2, 2)], "i,j", "',' in plates='i,j' is not a letter"),
        ("a->b", [(2,)], "", "'b', which no operand has"),
        ("a->aa", [(2,)], "", "repeats 'a'"),
        ("a,a->", [(2,)], "", "names 2 operands, but 1 were given"),
        ("ab->", [(2,)], "", r"operand 0 has shape \(2,\), but its axes are named"),
        ("ab,b->", [(2, 3), (1,)], "", "'b' has size 3 in operand 0, but 1 in operand 1"),
        ("a,ai->i", [(2,), (2, 2)], "i", "keeps the plate 'i'"),
        (
            "ai,bj,abij->",
            [(2, 2), (2, 2), (2,) * 4],
            "ij",
            r"no polynomial-time order: 'a' \(in 'i'\) and 'b' \(in 'j'\)",
        ),
        ("ai,bj,acij,cbij->", [(2, 2)] * 2 + [(2,) * 4] * 2, "ij", "no polynomial-time order"),
    ],
)
@pytest.mark.parametrize("function", [einsum, einsum_adjoint])
def test_bad_equations(function, equation, shapes, plates, message):
    with pytest.raises(ValueError, match=f"^{function.__name__}: .*{message}"):
        function(equation, *map(np.zeros, shapes), plates=plates)


def test_bad_arguments():
    x = np.zeros(2)
    with pytest.raises(ValueError, match="semiring must be 'log', 'max' or 'real', not 'min'"):
        einsum("a->", x, semiring="min")
    with pytest.raises(TypeError, match="equation must be a string"):
        einsum(x, [0])
    with pytest.raises(TypeError, match="plates must be a string"):
        einsum("i->", x, plates=["i"])
    with pytest.raises(TypeError, match="operand 0 is float64 but operand 1 is float32"):
        einsum("a,a->", x, x.astype(np.float32))
    with pytest.raises(TypeError, match="operand 0 must hold real numbers"):
        einsum("a->", x + 1j)


@pytest.mark.parametrize("function", [einsum, einsum_adjoint])
def test_a_huge_plan_is_refused_before_allocating(function):
    pairs = ["".join(pair) for pair in itertools.combinations("abcdefgh", 2)]
    with pytest.raises(ValueError, match=r"limit of 268,435,456.*chainprob_max_elements"):
        function(",".join(pairs) + "->", *[np.zeros((200, 200))] * len(pairs))
    with pytest.raises(ValueError, match="1,000,000,000,000 elements"):
        function("a,b->ab", np.zeros(10**6), np.zeros(10**6))


def test_the_limit_is_adjustable_and_applies_to_cached_plans():
    x = leaf(np.zeros((3, 3)))
    with chainer.using_config("chainprob_max_elements", 9):
        y = einsum("ab,bc->ac", x, x)
        assert_allclose(slopes(y, x)[0], 2, rtol=1e-6)
        with pytest.raises(ValueError, match="second derivative would have 27 elements"):
            chainer.grad([F.sum(y)], [x], enable_double_backprop=True)
    for limit, message in [(8, "would have 9 elements"), (None, "must be a number")]:
        limited = chainer.using_config("chainprob_max_elements", limit)
        with limited, pytest.raises(ValueError, match=message):
            einsum("ab,bc->ac", x, x)
