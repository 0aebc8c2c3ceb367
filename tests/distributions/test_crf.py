"""The linear-chain CRF, against enumeration and Chainer's crf1d."""

import itertools
import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.families.sequences import EnumeratedTags


def random_scores(rng, steps, k, lead, spread=1.0):
    """Two sequences with forbidden transitions. Staying with tag 0 is always allowed."""
    unary, transition = rng.normal(size=(2, steps, k)), rng.normal(size=(*lead, k, k))
    is_forbidden = (rng.random(transition.shape) < 0.25) & (np.arange(k * k).reshape(k, k) > 0)
    return spread * unary, np.where(is_forbidden, -np.inf, spread * transition + 3)


@st.composite
def problems(draw):
    steps, k = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    lead = draw(st.sampled_from([(), (2,), (2, 1), (1, steps - 1), (2, steps - 1)]))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    scores = random_scores(rng, steps, k, lead, draw(st.sampled_from([1, 400])))
    other = [value + rng.normal(size=value.shape) for value in scores]
    lengths = rng.integers(0, steps + 1, 2) if draw(st.booleans()) else None
    return scores, other, lengths


def member(scores, row, length):
    unary, transition = scores
    steps, k = unary.shape[1:]
    transition = transition[:, None] if transition.ndim == 3 else transition
    transition = np.broadcast_to(transition, (2, steps - 1, k, k))
    return EnumeratedTags(unary[row, :length], transition[row, : max(0, length - 1)])


@settings(max_examples=15)
@given(problems())
def test_everything_matches_enumeration(device, problem):
    scores, other, lengths = problem
    steps, k = scores[0].shape[1:]
    ends = [steps] * 2 if lengths is None else lengths
    padded = np.where((np.arange(steps) < np.c_[ends])[..., None], scores[0], np.nan)
    unary, transition = (leaf(a, np.float64, device) for a in (padded, scores[1]))
    given = None if lengths is None else device.send(lengths)
    crf = D.LinearChainCRF(unary, transition, given)
    kl = chainprob.kl_divergence(crf, D.LinearChainCRF(*map(device.send, other), given))
    names = "log_partition", "marginals", "pairwise_marginals", "entropy", "mode"
    found = {name: host(getattr(crf, name)) for name in names}
    every = np.array(list(itertools.product(range(k), repeat=steps)))[:, None]
    log_prob = host(crf.log_prob(device.send(every)))
    for row, length in enumerate(ends):
        p, q = member(scores, row, length), member(other, row, length)
        one_hot, chance = np.eye(k)[p.paths], np.exp(p.log_p)
        marginals = np.zeros((steps, k)), np.zeros((steps - 1, k, k))
        marginals[0][:length] = np.einsum("p,pti->ti", chance, one_hot)
        pairs = np.einsum("p,pti,ptj->tij", chance, one_hot[:, :-1], one_hot[:, 1:])
        marginals[1][: len(pairs)] = pairs
        mode = np.r_[p.paths[p.log_p.argmax()], np.full(steps - length, -1)]
        expected = dict(zip(names, [p.log_partition, *marginals, p.entropy(), mode], strict=True))
        check_equivalent({k: v[row] for k, v in found.items()}, expected, 1e-9, 1e-11)
        check_equivalent(
            log_prob[:, row], np.array([p.logpmf(x[0, :length]) for x in every]), 1e-9, 1e-11
        )
        live = p.log_p > -np.inf
        check_equivalent(kl[row], chance[live] @ (p.log_p[live] - q.log_p[live]), 1e-9, 1e-11)
    check_equivalent(slopes(crf.log_partition, unary)[0], found["marginals"], 1e-9, 1e-11)


def test_values_gradients_and_modes_match_chainer():
    rng = np.random.default_rng(0)
    unary, transition = (leaf(rng.normal(size=shape), float) for shape in [(4, 6, 9), (9, 9)])
    tags, lengths = rng.integers(9, size=(4, 6)).astype(np.int32), [6, 4, 4, 1]
    xs, ys = ([x[i, :n] for i, n in enumerate(lengths)] for x in (unary, tags))
    crf = D.LinearChainCRF(unary, transition, lengths)
    ours, theirs = (
        -F.mean(crf.log_prob(tags)),
        F.crf1d(transition, *map(F.transpose_sequence, (xs, ys))),
    )
    check_equivalent(*[(y, slopes(y, unary, transition)) for y in (ours, theirs)], 1e-11, 1e-13)
    best = F.transpose_sequence(F.argmax_crf1d(transition, F.transpose_sequence(xs))[1])
    assert [host(x).tolist() for x in best] == [[t for t in x if t >= 0] for x in host(crf.mode)]


TAGS, LENGTHS = np.array([[0, 0, 0], [0, 0, -1]]), np.array([3, 2])
READINGS = {
    "log_prob": lambda crf: crf.log_prob(TAGS),
    "pairwise_marginals": lambda crf: crf.pairwise_marginals,
    "entropy": lambda crf: crf.entropy,
    "kl": lambda crf: chainprob.kl_divergence(
        crf, D.LinearChainCRF(crf.unary * crf.unary, np.eye(3), LENGTHS)
    ),
}
UNARY, TRANSITION = random_scores(np.random.default_rng(0), 3, 3, ())
TRANSITION[2] = -np.inf  # nothing may follow the last tag


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", READINGS)
def test_gradients_beside_forbidden_transitions(name, order):
    bars = np.where(np.isinf(TRANSITION), TRANSITION, 0)
    lines = [np.random.default_rng(1).normal(size=(2, *a.shape)) for a in (UNARY, TRANSITION)]

    def read(step):
        unary, transition = (step[0] * u + step[1] * v for u, v in lines)
        return READINGS[name](D.LinearChainCRF(unary + UNARY, transition + bars, LENGTHS))

    check_grads(read, np.full(2, 0.5), order=order)


def test_draws_follow_the_law_and_respect_lengths(device):
    crf = D.LinearChainCRF(device.send(UNARY), device.send(TRANSITION), LENGTHS)
    draws = host(crf.sample(4000, device.xp.random.default_rng(0)))
    assert draws.dtype == np.int64
    assert (draws[:, 1, 2] == -1).all()
    assert host(crf.domain.check(device.send(draws))).all()
    for row, length in enumerate(LENGTHS):
        law = member((UNARY, TRANSITION), row, length)
        counts = (draws[:, None, row, :length] == law.paths).all(-1).sum(0)
        allowed = law.log_p > -np.inf
        assert not counts[~allowed].any()
        assert stats.chisquare(counts[allowed], 4000 * np.exp(law.log_p[allowed])).pvalue > 1e-3


def test_impossible_tags_have_no_gradient_and_spoil_nothing_else():
    unary, transition = leaf(UNARY, float), leaf(TRANSITION, float)
    crf = D.LinearChainCRF(unary, transition)
    value = crf.log_prob([[[2, 0, 0]], [[0, 3, 0]], [[0, 0.5, 0]], [[0, np.nan, 0]]])
    check_equivalent(value[:, 0], np.array([-np.inf] * 3 + [np.nan]))
    assert not any(slope.any() for slope in slopes(value[:3], unary, transition))
    open_chain = D.LinearChainCRF(UNARY, np.zeros((3, 3)))
    assert np.isinf(host(chainprob.kl_divergence(open_chain, crf))).all()
    shorter = D.LinearChainCRF(UNARY, TRANSITION, LENGTHS)
    check_equivalent(chainprob.kl_divergence(shorter, crf), np.array([0, np.inf]), 0, 1e-14)


def test_a_long_float32_chain_keeps_the_digits_of_a_confident_path():
    unary = np.float32(1e3 + 12 * np.eye(4)[np.arange(2000) % 4])
    crf = D.LinearChainCRF(unary, np.zeros((4, 4), "f"))
    expected = 2000 * special.log_softmax([12.0, 0, 0, 0])[0]
    check_equivalent(crf.log_prob(crf.mode), np.float32(expected), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_recorded_step_follows_new_tags_and_lengths(dtype):
    def loss(scores, tags, lengths):
        return -F.mean(D.LinearChainCRF(*scores, lengths).log_prob(tags))

    recorded, scores = (
        chainprob.jit_value_and_grad(loss),
        [UNARY.astype(dtype), np.eye(3, dtype=dtype)],
    )
    for tags, lengths in (TAGS, LENGTHS), (np.array([[2, 7, 7], [1, 0, 2]]), np.array([1, 3])):
        leaves = [leaf(a, dtype) for a in scores]
        value = loss(leaves, tags, lengths)
        check_equivalent(recorded(scores, tags, lengths), (value, list(slopes(value, *leaves))))


def test_indexing_pickling_and_debug_mode():
    crf = D.LinearChainCRF(leaf(UNARY, float), np.stack([TRANSITION] * 2)[None], LENGTHS)
    with chainer.using_config("debug", True):
        F.sum(crf.log_prob(TAGS) + crf.entropy).backward()
    check_equivalent(pickle.loads(pickle.dumps(crf[1])).log_prob(TAGS[1]), crf.log_prob(TAGS)[1])


DEAD_END = np.zeros((2, 3, 2)), np.array([[-np.inf, 0], [-np.inf, -np.inf]]), [2, 3]


def test_unchecked_faults_give_nan():
    crf = D.LinearChainCRF(*DEAD_END, validate_args=False)
    check_equivalent(crf.log_partition, np.array([0, -np.inf]))
    check_equivalent(crf.log_prob([0, 1, 1]), np.array([0, np.nan]))
    assert host(crf.mode).tolist() == [[0, 1, -1], [-1, -1, -1]]
    too_long = D.LinearChainCRF(UNARY, TRANSITION, [4, 2], validate_args=False)
    assert np.isnan(host(too_long.log_prob(TAGS))).tolist() == [True, False]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: D.LinearChainCRF(*DEAD_END).mode, r"forbid every path at batch index \(1,\)"),
        (lambda: D.LinearChainCRF(UNARY, np.eye(2)), r"not \(2, 3, 3\) and \(2, 2\)"),
        (lambda: D.LinearChainCRF(UNARY, np.zeros((1, 3, 3, 3))), r"\(..., T - 1, K, K\)"),
        (lambda: D.LinearChainCRF(np.zeros((4, 3, 2)), np.zeros((2, 2, 2))), "one axis more"),
        (lambda: D.LinearChainCRF(UNARY, TRANSITION, [3, 4]), r"lengths must hold .*3\], but is 4"),
        (lambda: D.LinearChainCRF(UNARY + np.inf, TRANSITION, [0, 1]), r"unary .* index \(1,\)"),
        (lambda: D.LinearChainCRF(UNARY, TRANSITION).log_prob([0, 0]), "event shape"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
