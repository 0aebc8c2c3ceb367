import cProfile
import itertools
import pstats
import subprocess
import sys
import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from contraction.oracle import (
    PLUS,
    SEMIRINGS,
    TIMES,
    Unrolled,
    hmm_equation,
    plated_graphs,
    random_tables,
)
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

from chainprob.contraction import _elimination, _matmul, einsum, einsum_adjoint
from chainprob.testing import check_grads, quick_grad_check

from support import host, leaf, slopes

INF = np.inf
EQUATIONS = """
-> ,,-> a-> a->a ab->ba a,a->a a,b-> a,b->ba ab,cd->c ab,bc,ca-> ab,bc,cd,da->db abc,cb->a aa->a
aba,b-> αβ,β語->語α ,i-> ai-> ai->a ai,bi->ab ai,aj-> ai,abi,bci,cdi-> a,abi-> ,ai,abij-> a,ai,bij->
aij,abij,bcij-> a,abi,bcij,cdij-> ia,jbai->a aij,abij->i a,aii-> ai,bj,aij,bij->
""".split()
EQUATIONS += [hmm_equation(3, "i", "ij"), hmm_equation(8)]
SIZES = {"a": 3, "j": 3, "β": 4}


def agree(equation, tables, plates, semiring, device):
    right = Unrolled(equation, tables, plates, semiring)
    sent, options = device.send(tables), {"plates": plates, "semiring": semiring}
    found = [einsum(equation, *sent, **options), *einsum_adjoint(equation, *sent, **options)]
    for ours, theirs in zip(found, [right.value(), *right.adjoints()], strict=True):
        assert ours.shape == theirs.shape
        assert ours.device == device
        assert_allclose(host(ours), theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("equation", EQUATIONS)
def test_agrees_with_enumeration(equation, semiring, device):
    sizes = {} if equation.count("ij") > 1 else SIZES
    for holes in (0, 0.2):
        tables = random_tables(equation, sizes, semiring=semiring, holes=holes)
        agree(equation, tables, "ij", semiring, device)


@settings(max_examples=150)
@given(plated_graphs())
def test_generated_graphs_agree_with_enumeration(graph):
    equation, tables = graph
    for semiring in SEMIRINGS:
        operands = [np.asarray(np.exp(x)) for x in tables] if semiring == "real" else tables
        agree(equation, operands, "ijk", semiring, chainer.get_device("@numpy"))


@settings(max_examples=25)
@given(plated_graphs())
def test_generated_gradients_are_marginals(gpu, graph):
    equation, tables = graph
    equation = equation.split("->")[0] + "->"
    right = Unrolled(equation, tables, "ijk")
    for device, double in itertools.product([gpu, None], [False, True]):
        leaves = [leaf(table, np.float64, device) for table in tables]
        y = einsum(equation, *leaves, plates="ijk")
        found = chainer.grad([y], leaves, enable_double_backprop=double)
        total = right.value() if right.value() > -INF else INF
        for ours, table, adjoint in zip(found, tables, right.adjoints(), strict=True):
            assert_allclose(host(ours), np.exp(table + adjoint - total), rtol=1e-10)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("steps", [20, 30, 50])
@pytest.mark.parametrize(
    ("hidden", "observed"), [("", ""), ("", "i"), ("", "ij"), ("i", "i"), ("i", "ij")]
)
def test_long_hmm_agrees_with_forward_backward(steps, hidden, observed, semiring):
    equation = hmm_equation(steps, hidden, observed)
    tables = random_tables(equation, {"j": 3}, steps)
    if semiring == "real":
        tables = [np.exp(table / 4) for table in tables]
    times, plus, extra = TIMES[semiring], PLUS[semiring], len(observed) - len(hidden)
    seen = [times.reduce(x, tuple(range(x.ndim - extra, x.ndim))) for x in tables[2::2]]
    moves = [times(x, y[None]) for x, y in zip(tables[1::2], seen, strict=True)]
    forward, backward = [tables[0]], [np.full_like(tables[0], times.identity)]
    for early, late in zip(moves, moves[::-1], strict=True):
        forward.append(plus(times(forward[-1][:, None], early), axis=0))
        backward.insert(0, plus(times(late, backward[0][None]), axis=1))
    totals = plus(forward[-1], axis=0)
    options = {"plates": "ij", "semiring": semiring}
    assert_allclose(einsum(equation, *tables, **options).array, times.reduce(totals, None), 1e-10)
    rest = totals[::-1] if hidden else times.identity  # the other of the two chains
    for t, adjoint in enumerate(einsum_adjoint(equation, *tables, **options)[1::2]):
        right = times(times(forward[t][:, None], times(seen[t], backward[t + 1])[None]), rest)
        assert_allclose(adjoint.array, right, rtol=1e-10)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("equation", [",->", "ab,bc,ca->b", "aba,b->", "a,abi,bij->"])
@pytest.mark.parametrize("function", [einsum, einsum_adjoint])
def test_gradients(function, equation, semiring):
    tables = random_tables(equation, {"j": 3}, 3, semiring, holes=0.15)
    check_grads(lambda *xs: function(equation, *xs, plates="ij", semiring=semiring), *tables)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("function", [einsum, einsum_adjoint])
@pytest.mark.quick(when=lambda device: device == "numpy")
def test_second_derivatives(function, semiring, device):
    equation = "aa,bai->"
    tables = device.send(random_tables(equation, {"i": 3}, 3, semiring, holes=0.15))

    def gradients(*xs):
        ys = function(equation, *xs, plates="i", semiring=semiring)
        ys = ys if isinstance(ys, list) else [ys]
        # Upstream gradients that vary make the result vary in the max semiring too.
        upstream = [F.broadcast_to(xs[0][1, 1] + 1, y.shape) for y in ys]
        return chainer.grad(ys, list(xs), upstream, enable_double_backprop=True)

    # The backends share all but their kernels, so one checks each entry and the rest a direction.
    thorough = chainer.config.chainprob_cpu_backend == "numpy"
    (check_grads if thorough else quick_grad_check)(lambda xs: gradients(*xs), tables)


def test_third_derivatives_of_an_operand_used_twice():
    x = np.array([[0.3, -1.0], [0.5, 0.1]])
    check_grads(lambda x: einsum("ab,bi,ba->", x, x, 2 * x, plates="i"), x, order=3)


def test_gradient_of_a_long_plated_hmm():
    equation = hmm_equation(50, "i", "ij")
    quick_grad_check(lambda xs: einsum(equation, *xs, plates="ij"), random_tables(equation))


def test_a_product_that_underflows_is_exact(device):
    row, column = leaf([0, -120], device=device), leaf([-120, 0], device=device)
    y = einsum("a,a->", row, column)
    assert_allclose(host(y), -119.30685, rtol=1e-7)
    assert_allclose(slopes(y, row, column), np.full((2, 2), 0.5), rtol=1e-7)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 60), (np.float64, 500)])
@pytest.mark.parametrize("semiring", ["log", "max"])
def test_wide_ranges_in_small_blocks(device, dtype, scale, semiring, monkeypatch):
    monkeypatch.setattr(_matmul, "HOST_BLOCK", 24)
    monkeypatch.setattr(_matmul, "DEVICE_BLOCK", 24)
    sizes = {"n": 3, "a": 5, "b": 4, "c": 3}
    a, b = (leaf(x * scale, dtype, device) for x in random_tables("nab,nbc->", sizes, holes=0.3))
    y = einsum("nab,nbc->nac", a, b, semiring=semiring)
    terms = host(a).astype(float)[..., None] + host(b)[:, None]
    right = PLUS[semiring](terms, axis=2, keepdims=True)
    assert (right == -INF).any()
    assert_allclose(host(y), right[:, :, 0], rtol=2e-7)
    upstream = np.random.default_rng(0).uniform(1, 2, y.shape)
    gaps = terms - np.where(right == -INF, INF, right)
    shares = (np.exp(gaps) if semiring == "log" else gaps == 0) * upstream[:, :, None]
    for ours, axis in zip(slopes(y, a, b, upstream=upstream), (3, 1), strict=True):
        assert_allclose(ours, shares.sum(axis), rtol=200 * np.finfo(dtype).eps, atol=1e-13)


@pytest.mark.parametrize("equation", ["iab,ibc->iac", "ia->i"])
def test_many_short_rows(equation):
    a, b = random_tables("iab,ibc->", {"i": 300, "b": 3}, holes=0.3)
    tables = [a, b] if "," in equation else [a[..., 0]]
    assert_allclose(einsum(equation, *tables).array, Unrolled(equation, tables).value(), 1e-10)


def test_the_adjoint_of_a_plate_product_does_not_divide(device):
    x = leaf([-INF, 1, 2], device=device)
    assert_array_equal(host(einsum_adjoint("i->", x, plates="i")[0]), [3, -INF, -INF])
    assert_array_equal(slopes(einsum("i->", x, plates="i"), x)[0], 0)
    x = leaf([0, 2, 3], device=device)
    assert_array_equal(slopes(einsum("i->", x, plates="i", semiring="real"), x)[0], [6, 0, 0])


def test_an_impossible_sum_passes_on_no_gradient(device):
    inner, w = leaf([-INF, -INF], device=device), leaf(1, device=device)
    y = einsum("a->", F.stack([einsum("a->", inner), w]))
    assert_array_equal(np.hstack(slopes(y, inner, w)), [0, 0, 1])


def test_nan_and_infinity_stay_in_their_own_rows(device):
    a = leaf([[np.nan, 0], [INF, 0], [-1e30, -1e30], [0, 0]], device=device)
    b = leaf([0, 0], device=device)
    y = einsum("ab,b->a", a, b)
    assert_allclose(host(y), [np.nan, INF, -1e30, np.log(2)], rtol=1e-7)
    by_a, by_b = slopes(y, a, b, upstream=[0, 0, 1, 1])
    assert_array_equal(by_a, [[0, 0], [0, 0], [0.5, 0.5], [0.5, 0.5]])
    assert_array_equal(by_b, [1, 1])


def test_a_tie_sends_the_gradient_along_one_assignment(device):
    prior, pair = leaf([0, 0], device=device), leaf([[-1, 0], [0, -1]], device=device)
    by_prior, by_pair = slopes(einsum("a,ab->", prior, pair, semiring="max"), prior, pair)
    assert sorted(by_prior) == [0, 1]
    assert_array_equal(by_pair, np.fliplr(np.diag(by_prior)))


def test_float32_gradients_survive_a_large_total():
    x = np.random.default_rng(0).normal(-1000, 0.001, (2, 100_000)).astype(np.float32)
    prior = leaf([0, 0])
    totals = x.sum(axis=1, dtype=float)
    right = np.exp(totals - np.logaddexp(*totals))
    assert_allclose(slopes(einsum("a,ai->", prior, x, plates="i"), prior)[0], right, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_results_take_the_dtype_and_device_of_the_arrays(dtype, semiring, device):
    x = leaf([[1, 2], [3, 4]], dtype, device)
    y = einsum("ai,a,->", x, [1, 0], 2, plates="i", semiring=semiring)
    right = Unrolled("ai,a,->", [host(x), [1, 0], 2], "i", semiring).value()
    assert (y.dtype, y.device, slopes(y, x)[0].dtype) == (dtype, device, dtype)
    assert_allclose(host(y), right, rtol=np.finfo(dtype).eps)


def test_overflow_gives_no_warning():
    x = leaf([3e38, 3e38])
    assert einsum("i->", x, plates="i").array == INF
    for double in (False, True):
        vanished = einsum("i->", -x, plates="i")
        assert vanished.array == -INF
        assert not chainer.grad([vanished], [x], enable_double_backprop=double)[0].array.any()
    y = einsum("i,i->", x, x, plates="i", semiring="real")
    assert_array_equal(chainer.grad([y], [x], enable_double_backprop=True)[0].array, INF)


@pytest.mark.parametrize("equation", ["a->a", "a,a->a", "a,a->"])
def test_results_share_no_memory(equation):
    leaves = [leaf([1, 2]) for _ in equation.split(",")]
    y = einsum(equation, *leaves)
    y.grad = np.ones_like(y.array)
    arrays = [y.array, y.grad, *(x.array for x in leaves)]
    y.backward()
    arrays += [x.grad for x in leaves]
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


def test_backward_can_run_twice():
    a, b = leaf([[0, -120], [1, 2]]), leaf([-120, 0])
    y = einsum("ab,b->a", a, b)
    assert_array_equal(slopes(y, a)[0], slopes(y, a)[0])


def test_debug_mode_notices_a_write_in_place():
    x = leaf([1, 2])
    with chainer.using_config("debug", True):
        y = einsum("a,a->", x, x, semiring="real")
        x.array[0] = 5
        with pytest.raises(RuntimeError, match=r"operand 0.*overwritten"):
            y.backward()


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_empty_axes(semiring, device):
    x = leaf(np.ones((3, 0)), device=device)
    y = einsum("ab->a", x, semiring=semiring)
    assert_array_equal(host(y), [0 if semiring == "real" else -INF] * 3)
    assert slopes(y, x)[0].shape == (3, 0)
    assert einsum("ab,a->b", x, [1, 2, 3], semiring=semiring).shape == (0,)


def test_axes_of_length_one_do_not_count_toward_numpys_limit():
    names = [chr(0x4E00 + n) for n in range(90)]
    terms = ["".join(names[:30]), "".join(names[30:60]), "".join(names[60:])]
    terms += ["".join(names[n::3]) for n in range(3)]
    assert einsum(",".join(terms) + "->", *[np.ones((1,) * 30)] * 6).array == 6


def test_every_symbol_of_opt_einsum_names_an_axis():
    from opt_einsum import get_symbol

    equation = " , ".join(get_symbol(n) + get_symbol(n + 1) for n in range(200)) + " ->"
    assert_allclose(einsum(equation, *[np.zeros((2, 2))] * 200).array, 201 * np.log(2))


def test_a_plan_is_cached_and_runs_as_one_node(monkeypatch):
    equation = hmm_equation(50, "i", "ij")
    leaves = list(map(leaf, random_tables(equation)))
    einsum(equation, *leaves, plates="ij")
    monkeypatch.delattr(_elimination, "pairs_in_order")
    with chainer.function_hooks.TimerHook() as hook:
        einsum(equation, *leaves, plates="ij").backward()
    assert [name for name, _ in hook.call_history] == ["Contraction"] * 2


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_a_gpu_never_waits(double, semiring):
    equation = hmm_equation(3, "i", "ij")
    leaves = [leaf(x, device=double) for x in random_tables(equation)]
    before = double.xp.counts.copy()
    einsum(equation, *leaves, plates="ij", semiring=semiring).backward()
    assert not {"syncs", "uploads"} & set(double.xp.counts - before)


@pytest.mark.parametrize("grown", ["steps", "plate"])
def test_memory_is_linear(grown):
    def peak(steps, plate):
        equation = hmm_equation(steps, "i", "ij")
        leaves = list(map(leaf, random_tables(equation, {"i": plate})))
        einsum(equation, *leaves, plates="ij")
        tracemalloc.start()
        einsum(equation, *leaves, plates="ij").backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(*((100, 200) if grown == "steps" else (10, 2000))) < 11 * peak(10, 200)


def test_planning_is_linear_when_a_chain_shares_one_variable():
    def calls(steps):
        terms = hmm_equation(steps).split(",")
        terms[1::2] = ["g" + term for term in terms[1::2]]
        tables = [np.zeros((2,) * len(term.strip("->"))) for term in terms]
        profile = cProfile.Profile()
        total = profile.runcall(einsum, ",".join(terms), *tables)
        assert_allclose(total.array, (steps + 2) * np.log(2))
        return pstats.Stats(profile).total_calls

    assert calls(700) < 11 * calls(70)


def test_importing_loads_neither_opt_einsum_nor_llvm():
    code = "import sys, chainprob.contraction; print({'llvmlite', 'opt_einsum'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
