import threading

import chainer
import chainer.functions as F
import numpy as np
import pytest
from contraction.oracle import PLUS, SEMIRINGS, ZERO, Unrolled, random_tables
from numpy.testing import assert_allclose, assert_array_equal

from chainprob.contraction import AdjointTape, FactorGraph, einsum, einsum_adjoint, markov_product
from chainprob.testing import check_grads

from support import host, leaf


def composed(tables, semiring):
    x, trans, seen = tables
    with AdjointTape() as tape:
        chain = markov_product(trans, semiring)
        end = einsum("b,bci->b", [1, 2], seen, plates="i", semiring=semiring)
        total = einsum("a,ab,b->b", x, chain, end, semiring=semiring)
    return tape.adjoint(total, tables)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("backprop", [True, False])
def test_a_composition_agrees_with_enumeration(device, semiring, backprop):
    x, trans, seen = tables = random_tables("a,tab,bci->", {"t": 3}, 1, semiring, holes=0.1)
    right = Unrolled("a,ap,pq,qb,bci,b->", [x, *trans, seen, [1, 2]], "i", semiring).adjoints()
    sent = device.send(tables)
    with chainer.using_config("enable_backprop", backprop):
        found = composed([chainer.Variable(sent[0]), *sent[1:]], semiring)
    for ours, theirs in zip(found, [right[0], right[1:4], right[4]], strict=True):
        assert_allclose(host(ours), theirs, rtol=1e-10)
        assert (ours.creator is not None) == backprop


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_adjoints_of_a_composition_are_differentiable(semiring):
    check_grads(lambda xs: composed(xs, semiring), random_tables("a,tab,bci->", {"t": 3}))


@pytest.mark.parametrize("wrap", [np.array, leaf, list])
def test_an_operation_that_changes_nothing_counts_once(wrap):
    x = wrap(np.float32([1, 2]))
    with AdjointTape() as tape:
        same = einsum("a->a", x)
        total = einsum("a,a->", einsum("a->a", same), [3, 4])
    for adjoint in tape.adjoint(total, [x, same]):
        assert_array_equal(adjoint.array, [3, 4])
    assert_array_equal(tape.adjoint(same, [same])[0].array, [0, 0])


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_several_uses_are_summed(semiring, device):
    (table,) = random_tables("ab->")
    x = device.send(table)
    with AdjointTape() as tape:
        square = einsum("ab,bc->ac", x, x, semiring=semiring)
        total = einsum("ac,ca->", square, square, semiring=semiring)
    uses = Unrolled("ab,bc,cd,da->", [table] * 4, "", semiring).adjoints()
    assert_allclose(host(tape.adjoint(total, [x])[0]), PLUS[semiring](uses, axis=0), rtol=1e-10)
    apart = einsum_adjoint("ab,bc,cd,da->", x, x, x, x, semiring=semiring)
    assert_allclose(list(map(host, apart)), uses, rtol=1e-10)


def test_an_array_is_not_mistaken_for_one_that_was_freed():
    x = np.zeros(2)
    with AdjointTape() as tape:
        y = einsum("a->a", x)
        for _ in range(20):
            y = einsum("a,a->a", y, np.ones(2))
    assert_array_equal(tape.adjoint(y, [x])[0].array, [20, 20])


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_an_unrelated_operand_gets_zero(semiring):
    x, other = np.ones(2), np.ones(3)
    with AdjointTape() as tape:
        total = einsum("a->", x, semiring=semiring)
        einsum("a,->", other, total)
    assert_array_equal(tape.adjoint(total, [other])[0].array, [ZERO[semiring]] * 3)


def test_tapes_nest_and_keep_to_their_block_and_thread():
    x, results = np.zeros(2), []
    with AdjointTape() as outer:
        with AdjointTape() as inner:
            y = einsum("a,a->a", x, [1, 2])
        total = einsum("a,->", y, 10)
        thread = threading.Thread(target=lambda: results.append(einsum("a->", x)))
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError, match="already recording"), outer:
            pass
    assert_array_equal(inner.adjoint(y, [x])[0].array, [1, 2])
    assert_array_equal(outer.adjoint(total, [x])[0].array, [11, 12])
    for tape, output in [(inner, total), (outer, results[0]), (outer, einsum("a->", x))]:
        with pytest.raises(ValueError, match="not the result of a call"):
            tape.adjoint(output, [x])


def test_a_factor_graphs_partition_is_recorded():
    prior, pair = np.zeros(2), np.array([[1.0, 2], [3, 4]])
    graph = FactorGraph([("x", prior), (("x", "y"), pair)]).condition({"y": 1})
    with AdjointTape() as tape:
        total = graph.log_partition
    assert_allclose(tape.adjoint(total, [prior])[0].array, [2, 4])


def test_misuse():
    x, w = leaf([1, 2]), leaf([3, 4])
    with AdjointTape() as tape:
        y = einsum("a->a", x)
        mixed = einsum("a->", y, semiring="max")
        with_gap = einsum("a,a,a->", F.sin(y) + 1, x, w)
    with pytest.raises(ValueError, match="mix the semirings 'log' and 'max'"):
        tape.adjoint(mixed, [x])
    with pytest.raises(ValueError, match="a function that the tape cannot record"):
        tape.adjoint(with_gap, [x])
    assert_allclose(tape.adjoint(with_gap, [w])[0].array, np.sin([1, 2]) + np.array([2, 3]), 1e-6)
    with pytest.raises(ValueError, match=r"operands\[1\] was not passed"):
        tape.adjoint(y, [x, x.array.copy()])
    with pytest.raises(TypeError, match="operands must be a list"):
        tape.adjoint(y, x)
