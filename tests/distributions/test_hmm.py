"""Inference in hidden Markov models, against enumeration of every path."""

import chainer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob.distributions.hidden_markov_model import HiddenMarkovModel
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.families.sequences import every_path

INF = np.inf


class Table(chainprob.Distribution):
    """An emission whose log-probabilities are given outright, whatever the data."""

    event_shape = ()

    def __init__(self, evidence):
        self.evidence = chainer.as_variable(evidence)

    @property
    def batch_shape(self):
        return self.evidence.shape

    def log_prob(self, x):
        return self.evidence


def from_table(start, moves, evidence):
    x = chainer.backend.get_array_module(evidence).zeros(evidence.shape[-2])
    return HiddenMarkovModel(start, moves, Table(evidence)), x


def log_marginals(paths, score, k):
    picked = np.where(paths[..., None] == np.arange(k), score[:, None, None], -INF)
    with np.errstate(divide="ignore"):
        return special.logsumexp(picked, axis=0) - special.logsumexp(score)


def check_against_enumeration(start, moves, evidence, device):
    steps, k = evidence.shape
    leaves = [leaf(value, np.float64, device) for value in (start, moves, evidence)]
    hmm, x = from_table(*leaves)
    paths, score = every_path(start, moves, evidence)
    log_prob = hmm.log_prob(x)
    if score.max() == -INF:
        assert host(log_prob) == -INF
        for twice in (False, True):
            found = chainer.grad([hmm.log_prob(x)], leaves, enable_double_backprop=twice)
            assert all((host(gradient) == 0).all() for gradient in found)
        for method in ("filter", "smooth", "viterbi", "sample_posterior"):
            with pytest.raises(ValueError, match=f"{method}: x is impossible"):
                getattr(hmm, method)(x)
        return
    check_equivalent(log_prob, special.logsumexp(score), 1e-12, 1e-12)
    smoothed = log_marginals(paths, score, k)
    check_equivalent(hmm.smooth(x).log_p, smoothed, 1e-11, 1e-11)
    filtered = [
        log_marginals(
            *every_path(start, moves[:t] if moves.ndim == 3 else moves, evidence[: t + 1]), k
        )
        for t in range(steps)
    ]
    check_equivalent(hmm.filter(x).log_p, np.array([f[-1] for f in filtered]), 1e-11, 1e-11)

    pairs = np.zeros((steps - 1, k, k))
    index = np.arange(steps - 1), paths[:, :-1], paths[:, 1:]
    np.add.at(pairs, index, special.softmax(score)[:, None])
    by_moves = pairs - pairs.sum(-1, keepdims=True) * special.softmax(moves, -1)
    by_moves = by_moves.sum(0) if moves.ndim == 2 else by_moves
    expected = [np.exp(smoothed[0]) - special.softmax(start), by_moves, np.exp(smoothed)]
    for twice in (False, True):
        found = chainer.grad([hmm.log_prob(x)], leaves, enable_double_backprop=twice)
        check_equivalent(list(found), expected, 1e-10, 1e-11)

    states, best = hmm.viterbi(x)
    check_equivalent(best, score.max(), 1e-12, 1e-12)
    check_equivalent(score[(paths == host(states)).all(1)][0], score.max(), 1e-12, 1e-12)
    draws = host(hmm.sample_posterior(x, 20, device.xp.random.default_rng(0)))
    assert (score[draws @ k ** np.arange(steps)[::-1]] > score.max() - 30).all()


@st.composite
def chains(draw):
    """Small whole numbers make ties, and the large ones underflow any scaled recursion."""
    steps, k = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    pool = [0.0, 0.0, 1.0, -2.0, *draw(st.sets(st.sampled_from([-INF, -229.0, -720.0, -3000.0])))]

    def logits(*shape):
        values = rng.choice(pool, shape)
        return np.where(values.max(-1, keepdims=True) == -INF, 0, values)

    moves = logits(steps - 1, k, k) if draw(st.booleans()) else logits(k, k)
    return logits(k), moves, rng.choice(pool, (steps, k))


@given(chains())
def test_everything_matches_enumeration(device, chain):
    check_against_enumeration(*chain, device)


def test_a_state_that_underflowed_can_come_back(device):
    stay = np.array([[0, -INF], [-INF, 0]])
    evidence = np.array([[0, -2000.0], [0, -2000], [-5000, 0]])
    check_against_enumeration(np.zeros(2), stay, evidence, device)
    check_against_enumeration(np.zeros(2), stay, np.array([[0, -INF], [-INF, 0]]), device)


@pytest.mark.parametrize("count", [3, 12])
def test_a_batch_mixes_ordinary_underflowing_and_impossible_sequences(device, count):
    rng = np.random.default_rng(0)
    start, moves = rng.normal(size=3), np.triu(np.ones((3, 3)))
    moves = np.where(moves, rng.normal(size=(3, 3)), -INF)
    evidence = rng.normal(size=(count, 4, 3)) * np.resize([1, 900], count)[:, None, None]
    evidence[2, 1] = -INF

    def outcome(evidence):
        leaves = [leaf(value, np.float64, device) for value in (start, moves, evidence)]
        hmm, x = from_table(*leaves)
        value = hmm.log_prob(x)
        return [host(value), *slopes(value, *leaves)]

    value, by_start, by_moves, by_evidence = map(
        np.array, zip(*map(outcome, evidence), strict=True)
    )
    expected = [value, by_start.sum(0), by_moves.sum(0), by_evidence]
    check_equivalent(outcome(evidence), expected, 1e-11, 1e-12)
    with pytest.raises(ValueError, match=r"impossible under the model at batch index \(2,\)"):
        HiddenMarkovModel(start.tolist(), moves.tolist(), Table(device.send(evidence))).smooth(
            [0] * 4
        )


def test_the_small_hard_case(device):
    emission = D.Categorical(device.send(np.float32([[0.875, 0.125], [0.25, 0.75]])))
    hmm = HiddenMarkovModel([0, -INF], [[0, 0], [-INF, 0]], emission)
    check_equivalent(hmm.log_prob([0, 1, 1, 0]), -2.679856, rtol=1e-6)
    assert host(hmm.viterbi([0, 1, 1, 0]).states).tolist() == [0, 1, 1, 1]


def gaussian(start, moves, loc, **options):
    return HiddenMarkovModel(start, moves, D.Normal(loc, 0.8), **options)


def example(moves=(), emissions=(), k=3):
    rng = np.random.default_rng(1)
    shapes = (k,), (*moves, k, k), (*emissions, k)
    return [rng.normal(size=shape) for shape in shapes], rng.normal(size=(3, 4))


@pytest.mark.parametrize("varying", [False, True])
def test_lengths_and_masks_ignore_what_the_gaps_hold(device, varying):
    (start, moves, loc), x = example((3,), (4,)) if varying else example()
    lengths, mask = [4, 2, 0], np.array([True, False, True, True])
    seen = mask & (np.arange(4) < np.c_[lengths])
    leaves = [leaf(value, np.float64, device) for value in (start, moves, loc)]
    data = leaf(np.where(seen, x, np.nan), np.float64, device)
    hmm, gaps = gaussian(*leaves), {"lengths": lengths, "mask": device.send(mask)}
    log_prob, smoothed = hmm.log_prob(data, **gaps), host(hmm.smooth(data, **gaps).log_p)
    states, best = map(host, hmm.viterbi(data, **gaps))
    evidence = np.where(seen[..., None], stats.norm(loc, 0.8).logpdf(x[..., None]), 0)
    for row, length in enumerate(lengths[:2]):
        early = moves[: length - 1] if varying else moves
        paths, score = every_path(start, early, evidence[row, :length])
        check_equivalent(log_prob[row], special.logsumexp(score), 1e-12)
        check_equivalent(smoothed[row, :length], log_marginals(paths, score, 3), 1e-11)
        assert states[row].tolist() == [*paths[score.argmax()], *[-1] * (4 - length)]
        check_equivalent(best[row], score.max(), 1e-12)
    assert abs(host(log_prob)[2]) < 1e-14
    assert (states[2].tolist(), best[2]) == ([-1] * 4, 0)
    *by_parameters, by_x = slopes(log_prob, *leaves, data)
    assert all(np.isfinite(gradient).all() for gradient in by_parameters)
    assert ((by_x != 0) == seen).all()


@pytest.mark.parametrize("method", ["log_prob", "filter", "smooth", "viterbi", "forecast"])
@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.quick(when=lambda method, varying: method in ("log_prob", "smooth") and not varying)
def test_two_orders_of_gradients(method, varying):
    parameters, x = example((2, 2), (3,), k=2) if varying else example(k=2)
    x = x[:2, : 2 if method == "forecast" else 3]
    mask = np.arange(x.size).reshape(x.shape) != 1
    read = {"log_prob": lambda y: y, "viterbi": lambda y: y.log_prob, "forecast": lambda y: y.mean}

    def evaluate(parameters, x):
        result = getattr(gaussian(*parameters), method)(x, mask=mask)
        return read.get(method, lambda y: y.log_p)(result)

    check_grads(evaluate, parameters, x, order=2)


def test_gradients_of_states_that_underflow():
    evidence = np.array([[0, -800.0], [0.5, 0], [-801, 0]])

    def evaluate(start, moves, evidence):
        hmm, x = from_table(start, moves + np.array([[0, -INF], [-900, 0]]), evidence)
        return hmm.log_prob(x), hmm.filter(x).log_p, hmm.smooth(x).p

    check_grads(evaluate, np.zeros(2), np.zeros((2, 2)), evidence, order=2, atol=1e-9)


def test_third_derivatives():
    parameters, x = example(k=2)
    check_grads(lambda p: gaussian(*p).log_prob(x[0, :3]), parameters, order=3)


def test_posterior_samples_follow_the_joint_posterior(device):
    (start, moves, loc), x = example((2,), k=2)
    hmm = gaussian(*map(device.send, (start, moves, loc)))
    draws = host(hmm.sample_posterior(x[:2, :3].tolist(), 4000, device.xp.random.default_rng(0)))
    assert (draws.shape, draws.dtype) == ((4000, 2, 3), np.int64)
    for row in range(2):
        score = every_path(start, moves, stats.norm(loc, 0.8).logpdf(x[row, :3, None]))[1]
        counts = np.bincount(draws[:, row] @ [4, 2, 1], minlength=8)
        assert stats.chisquare(counts, 4000 * special.softmax(score)).pvalue > 1e-4


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("past", [1, 3])
def test_a_forecast_completes_the_likelihood(device, varying, past):
    parameters, x = example((3,), (4,)) if varying else example()
    hmm, x = gaussian(*map(device.send, parameters)), device.send(x)
    future = hmm.forecast(x[:, :past], 4 - past)
    assert (future.batch_shape, future.event_shape) == ((3,), (4 - past,))
    expected = hmm.log_prob(x) - hmm.log_prob(x, lengths=past)
    check_equivalent(future.log_prob(x[:, past:]), expected, 1e-11)


def test_forecasts_start_at_the_end_of_each_sequence(device):
    parameters, x = example()
    hmm, x = gaussian(*map(device.send, parameters), num_steps=2), device.send(x)
    expected = [hmm.forecast(x[0], 2).mean, hmm.forecast(x[1, :1], 2).mean, hmm.mean]
    check_equivalent(list(hmm.forecast(x, 2, lengths=[4, 1, 0]).mean), expected, 1e-12)


@pytest.mark.parametrize(
    "emission",
    [
        D.Normal(np.array([-1.0, 1.5]), [1, 0.5]),
        D.Independent(D.Normal(np.array([[-1.0, 0], [1, 2]]), 1), 1),
        MultivariateNormal(np.array([[-1.0, 0], [1, 2]]), [[1, 0.5], [0.5, 2]]),
        D.Bernoulli(logit=np.array([-1.0, 2])),
    ],
    ids=["Normal", "Independent", "MultivariateNormal", "Bernoulli"],
)
def test_samples_moments_and_density_agree(emission):
    check_distribution(HiddenMarkovModel([0.0, 1], [[1, 0], [0, 2]], emission, 2), samples=4000)


def test_chainers_own_distributions_can_emit():
    (start, moves, loc), x = example()
    x[0, 0], mask = np.nan, np.arange(12).reshape(3, 4) > 0

    def outcome(family):
        mean = leaf(loc)
        hmm = HiddenMarkovModel(start.tolist(), moves.tolist(), family(mean, np.ones(3, "f")), 4)
        assert hmm.sample(2).shape == (2, 4)
        value = hmm.log_prob(x, mask=mask)
        return value, slopes(value, mean), hmm.mean

    check_equivalent(outcome(chainer.distributions.Normal), outcome(D.Normal), 1e-5, 1e-6)


@pytest.mark.parametrize("method", ["log_prob", "smooth", "forecast"])
def test_debug_mode_accepts_nan_in_a_gap(method):
    def outcome():
        leaves = [leaf(value) for value in example()[0]]
        value = getattr(gaussian(*leaves), method)([1, np.nan, 2, np.nan], mask=[1, 0, 1, 0])
        value = value if method == "log_prob" else value.mean
        return value, slopes(value, *leaves)

    with chainer.using_config("debug", True):
        found = outcome()
    check_equivalent(found, outcome(), 1e-6)
