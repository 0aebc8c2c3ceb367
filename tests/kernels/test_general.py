"""One general kernel must serve every shape, layout and dtype of its operands."""

import chainer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import chainprob.distributions as D
from chainprob.functions import elementwise
from chainprob.kernels import FLOAT64, Program, formula, ops, row_max, row_sum, run
from chainprob.kernels._llvm import machine_code
from chainprob.kernels._llvm.subroutines import CALLED

from support import leaf, slopes

pytestmark = pytest.mark.parametrize("cpu", ["compiled"], indirect=True)

# About the width of a vector, and the length of a chunk.
LENGTHS = st.sampled_from([1, 1, 2, 3, 7, 8, 9, 17, 64, 511, 513, 1100])
SHAPES = st.lists(LENGTHS, max_size=4).map(tuple).filter(lambda shape: np.prod(shape) < 30_000)


@st.composite
def within(draw, shape):
    """A shape that broadcasts to ``shape``."""
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(draw(st.sampled_from([length, length, 1])) for length in kept)


@st.composite
def operands(draw, shape):
    """Small whole numbers, so that sums are exact, in any order in memory."""
    own, rng = draw(within(shape)), np.random.default_rng(draw(st.integers(0, 99)))
    steps = [draw(st.sampled_from([1, 1, -1, 2])) for _ in own]
    order = draw(st.permutations(range(len(own))))
    dtype = draw(st.sampled_from(["f4", "f8", "f2", ">f8", "i8", "i4", "u1", "?"]))
    whole = np.asarray(rng.integers(0, 9, [own[i] * abs(steps[i]) for i in order]), dtype)
    view = whole.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    return np.broadcast_to(view, shape) if draw(st.booleans()) else view


PAIR = Program.trace(lambda a, b: (a * b + 1, a - b), 2)


@settings(max_examples=300)
@given(SHAPES, st.sampled_from([np.dtype("f4"), FLOAT64]), st.data())
def test_any_layout_and_any_sum(cpu, shape, dtype, data):
    arrays = [data.draw(operands(shape)) for _ in range(2)]
    targets = [data.draw(within(shape)) for _ in range(2)]
    a, b = (np.broadcast_to(x, shape).astype(float) for x in arrays)
    found = run(PAIR, arrays, dtype, shape, targets)
    for result, exact, target in zip(found, (a * b + 1, a - b), targets, strict=True):
        expected = np.asarray(chainer.utils.sum_to(np.asarray(exact), target), dtype)
        np.testing.assert_array_equal(result, expected, strict=True)


def _softmax_and_total(a, b):
    largest = row_max(a - b)
    total = ops.log(row_sum(ops.exp(a - b - largest))) + largest
    return a - b - total, total


ROWS = Program.trace(_softmax_and_total, 2)


@settings(max_examples=150)
@given(SHAPES.filter(len), st.data())
def test_rows_in_any_layout(cpu, shape, data):
    arrays = [data.draw(operands(shape)) for _ in range(2)]
    a, b = (np.broadcast_to(x, shape).astype(float) for x in arrays)
    shares, total = run(ROWS, arrays, FLOAT64, shape)
    np.testing.assert_allclose(shares, special.log_softmax(a - b, -1), 1e-13, 1e-14)
    np.testing.assert_allclose(total, special.logsumexp(a - b, -1, keepdims=True), 1e-13, 1e-14)


@pytest.fixture
def kernels(monkeypatch):
    """The kernels for formulas that are asked for, whether or not the disk holds them."""
    asked, address_of = set(), machine_code.address_of

    def watched(identity, *args, **options):
        if not identity.startswith(("mover", "driver", "_write_")):
            asked.add(identity)
        return address_of(identity, *args, **options)

    monkeypatch.setattr(machine_code, "address_of", watched)
    return asked


def test_a_thousand_steps_of_random_shapes_need_few_kernels(cpu, kernels):
    score = elementwise(formula(lambda x, loc, scale: ((x - loc) / scale) ** 2 + ops.log(scale)))
    rng = np.random.default_rng(0)
    for _ in range(1000):
        shape = (*rng.integers(1, 24, rng.integers(3)), rng.integers(2, 60))
        loc, scale = (leaf(np.ones(np.where(rng.random(len(shape)) < 0.6, shape, 1))) for _ in "ab")
        y = score(np.full(shape, 3, "f"), loc, scale)
        by_loc, by_scale = slopes(y, loc, scale)
        assert (by_loc == -4 * y.size / loc.size).all()
        assert (by_scale == -7 * y.size / scale.size).all()
    assert 1 <= len(kernels) <= 10


def test_rows_of_a_new_length_compile_nothing(cpu, kernels):
    def step(length):
        logit = leaf(np.zeros((64, length)))
        d = D.Categorical(logit=logit)
        slopes(d.log_prob(np.zeros(64, int)) + d.entropy, logit)

    step(2)
    kernels.clear()
    for length in range(3, 60):
        step(length)
    assert not kernels


def test_the_older_name_of_the_backend_still_chooses_it(cpu, kernels):
    with chainer.using_config("chainprob_cpu_backend", "numba"):
        assert elementwise(formula(lambda x: 5 * x))(2.0).item() == 10
    assert len(kernels) == 1


@pytest.mark.parametrize("function", sorted(CALLED, key=repr), ids=repr)
def test_one_subroutine_can_serve_every_kernel(cpu, function):
    assert [other.name for other in CALLED].count(function.name) == 1
    program, single = Program.trace(function, len(function.arguments)), np.dtype("f")
    assert not program.iterates
    assert len({program.lower((), single, np.dtype(result)).listing() for result in "ef"}) == 1
