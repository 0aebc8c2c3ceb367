import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from contraction.oracle import SEMIRINGS, ZERO, Unrolled, random_tables
from numpy.testing import assert_allclose, assert_array_equal

from chainprob.contraction import AdjointTape, einsum, einsum_adjoint, markov_product
from chainprob.testing import check_grads, quick_grad_check

from support import host, leaf, slopes

METHODS = ["sequential", "parallel"]


def unrolled(length, batch):
    states = "abcdefghijklm"[: length + 1]
    terms = [batch + states[t : t + 2] for t in range(length)]
    return f"{','.join(terms)},{batch}a{states[-1]}->"


def value_and_adjoint(trans, ends, batch, semiring, method):
    with AdjointTape() as tape:
        product = markov_product(trans, semiring, method)
        total = einsum(f"{batch}ab,{batch}ab->", product, ends, semiring=semiring)
    return host(product), host(tape.adjoint(total, [trans])[0])


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("batch", ["", "x", "xy"])
@pytest.mark.parametrize("length", range(1, 13))
def test_agrees_with_the_unrolled_einsum(length, batch, semiring):
    sizes = {"t": length, "a": 3, "b": 3, "y": 3}
    trans, ends = random_tables(f"{batch}tab,{batch}ab->", sizes, length, semiring, holes=0.15)
    steps = np.moveaxis(trans, -3, 0)
    *adjoints, product = einsum_adjoint(unrolled(length, batch), *steps, ends, semiring=semiring)
    for method in [*METHODS, "auto"]:
        value, adjoint = value_and_adjoint(trans, ends, batch, semiring, method)
        assert_allclose(value, product.array, rtol=1e-9, atol=1e-12)
        assert_allclose(adjoint, np.stack(list(map(host, adjoints)), -3), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_enumeration(device, method, semiring):
    trans, ends = random_tables("xtab,xab->", {"t": 7}, 0, semiring, holes=0.15)
    steps = np.moveaxis(trans, 1, 0)
    *adjoints, product = Unrolled(unrolled(7, "x"), [*steps, ends], "", semiring).adjoints()
    value, adjoint = value_and_adjoint(*device.send([trans, ends]), "x", semiring, method)
    assert_allclose(value, product, rtol=1e-10, atol=1e-12)
    assert_allclose(adjoint, np.stack(adjoints, 1), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("method", METHODS)
def test_gradients_of_the_value_and_the_adjoint(method, semiring):
    def both(trans):
        with AdjointTape() as tape:
            product = markov_product(trans, semiring, method)
        return product, tape.adjoint(product, [trans])

    check_grads(both, *random_tables("tab->", {"t": 5}, 2, semiring, holes=0.1))

    def slope(trans):
        product, (adjoint,) = both(trans)
        upstream = [trans[0], trans]
        return chainer.grad([product, adjoint], [trans], upstream, enable_double_backprop=True)

    quick_grad_check(slope, *random_tables("tab->", {"t": 5}))


@pytest.mark.parametrize("method", METHODS)
def test_a_left_to_right_hmm(device, method):
    with np.errstate(divide="ignore"):
        start, move = np.log([1, 0]), np.log([[0.5, 0.5], [0, 1]])
    seen = np.log([[0.875, 0.125], [0.25, 0.75]]).T[[0, 1, 1, 0]]
    first, trans = leaf(start + seen[0], device=device), leaf(move + seen[1:, None], device=device)
    total = einsum("a,ab->", first, markov_product(trans, method=method))
    assert_allclose(host(total), -2.679856, rtol=3e-7)
    best = einsum("a,ab->", first, markov_product(trans, "max", method), semiring="max")
    assert np.argwhere(slopes(best, trans)[0]).tolist() == [[0, 0, 1], [1, 1, 1], [2, 1, 1]]


@pytest.mark.parametrize("method", METHODS)
def test_the_nile_hmm(method):
    from statsmodels.datasets import nile

    volume = nile.load().data["volume"].to_numpy()
    seen = -0.5 * ((volume[:, None] - [1100, 850]) ** 2 / 15000 + np.log(2 * np.pi * 15000))
    trans = np.log([[0.9, 0.1], [0.1, 0.9]]) + seen[1:, None]
    for semiring, right in [("log", -636.141406), ("max", -639.152939)]:
        chain = markov_product(trans, semiring, method)
        total = einsum("a,ab->", np.log(0.5) + seen[0], chain, semiring=semiring)
        assert_allclose(total.array, right, rtol=0, atol=1e-6)


def test_a_long_float32_chain_keeps_its_marginals():
    (table,) = random_tables("tab->", {"t": 100_001})
    single = leaf(table - 50)
    double = leaf(single.array, np.float64)
    found = [slopes(markov_product(x)[0, 1], x)[0] for x in (single, double)]
    assert_allclose(*found, rtol=1e-5)
    assert_allclose(found[0].sum(axis=(1, 2)), 1, rtol=1e-5)


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_no_steps_give_the_identity(device, semiring):
    trans = leaf(np.zeros((3, 0, 2, 2)), device=device)
    with AdjointTape() as tape:
        product = markov_product(trans, semiring)
    identity = np.where(np.eye(2), semiring == "real", ZERO[semiring])
    assert_array_equal(host(product), [identity] * 3)
    assert tape.adjoint(product, [trans])[0].shape == slopes(product, trans)[0].shape == trans.shape
    assert markov_product(device.send(np.zeros((0, 3, 2, 2))), semiring).shape == (0, 2, 2)


def test_the_parallel_method_has_logarithmic_depth(double):
    def operations(length):
        trans = leaf(np.zeros((length, 2, 2)), device=double)
        before = double.xp.counts.copy()
        F.sum(markov_product(trans, method="parallel")).backward()
        spent = double.xp.counts - before
        assert not spent["syncs"]
        return spent.total()

    assert operations(256) < 2.5 * operations(16)


@pytest.mark.parametrize("method", METHODS)
def test_memory_is_linear(method):
    def peak(length):
        trans = leaf(np.zeros((length, 8, 8)))
        markov_product(trans, method=method)
        tracemalloc.start()
        F.sum(markov_product(trans, method=method)).backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1000) < 12 * peak(100)


def test_auto_turns_sequential_to_fit_the_limit():
    trans = np.zeros((10, 2, 2))
    with chainer.using_config("chainprob_max_elements", 4):
        assert_allclose(markov_product(trans).array, 9 * np.log(2))
        with pytest.raises(ValueError, match=r"markov_product: .* 20 elements"):
            markov_product(trans, method="parallel")


def test_bad_input():
    for shape in [(2, 2), (4, 2, 3)]:
        with pytest.raises(ValueError, match=r"must have shape \(..., T, K, K\)"):
            markov_product(np.zeros(shape))
    with pytest.raises(ValueError, match="method must be"):
        markov_product(np.zeros((2, 2, 2)), method="scan")
    with pytest.raises(ValueError, match="semiring must be"):
        markov_product(np.zeros((2, 2, 2)), "parallel")
