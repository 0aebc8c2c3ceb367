"""Hidden Markov models on real data, long sequences and bad input."""

import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import optimize

import chainprob
import chainprob.distributions as D
from chainprob.distributions.hidden_markov_model import HiddenMarkovModel
from chainprob.testing import check_equivalent

from support import host, leaf, slopes


@pytest.fixture(scope="module")
def nile():
    from statsmodels.datasets import nile

    return nile.load().data["volume"].to_numpy(np.float64)


STAY = np.log([[0.9, 0.1], [0.1, 0.9]])


def test_the_nile_at_the_start(nile, device):
    hmm = HiddenMarkovModel([0, 0], device.send(STAY), D.Normal([1100, 850], 15000**0.5))
    check_equivalent(hmm.log_prob(device.send(nile)), -636.141406, 0, 1e-6)
    check_equivalent(hmm.viterbi(device.send(nile)).log_prob, -639.152939, 0, 1e-6)


def test_the_nile_fitted(nile):
    def model(theta):
        emission = D.Normal(100 * theta[6:8], log_scale=theta[8:])
        return HiddenMarkovModel(theta[:2], theta[2:6].reshape(2, 2), emission)

    def loss(theta):
        theta = leaf(theta, np.float64)
        value = -model(theta).log_prob(nile)
        return value.item(), slopes(value, theta)[0]

    start = np.r_[0, 0, STAY.ravel(), 11, 8.5, [np.log(15000) / 2] * 2]
    fit = optimize.minimize(loss, start, jac=True, method="BFGS", options={"gtol": 1e-7})
    check_equivalent(-fit.fun, -629.804456, 0, 1e-6)
    assert host(model(fit.x).viterbi(nile).states).tolist() == [0] * 28 + [1] * 72


def workload(count, steps, k, dtype=np.float32):
    rng = np.random.default_rng(0)
    values = [rng.normal(size=shape).astype("f") for shape in [(k,), (k, k), (k,), (count, steps)]]
    *leaves, x = [leaf(value, dtype) for value in values]
    return leaves, x.array


def score(leaves, x):
    value = HiddenMarkovModel(*leaves[:2], D.Normal(leaves[2], 1)).log_prob(x)
    return host(value), slopes(value, *leaves)


def peak_bytes(function, *arguments):
    function(*arguments)  # compiling allocates too
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear_and_holds_no_matrix_for_each_step():
    def smooth(leaves, x):
        states = HiddenMarkovModel(*leaves[:2], D.Normal(leaves[2], 1)).smooth(x)
        slopes(states.p[..., 0], *leaves)

    short, long = (peak_bytes(score, *workload(1, steps, 128)) for steps in (400, 4000))
    assert long < 11 * short
    assert max(long, peak_bytes(smooth, *workload(1, 4000, 128))) < 4000 * 128 * 128 * 4 / 2


def test_float32_keeps_its_digits_over_a_long_sequence():
    narrow, wide = (score(*workload(1, 10**5, 4, dtype)) for dtype in (np.float32, np.float64))
    check_equivalent(narrow, wide, rtol=1e-5)


def test_threads_give_the_answer_of_the_plain_reference():
    arguments = workload(400, 12, 16, np.float64)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = score(*arguments)
    check_equivalent(score(*arguments), expected, 1e-10, 1e-11)


def test_the_gpu_launches_do_not_grow_with_the_steps(double):
    def counts(steps):
        leaves, x = workload(2, steps, 3)
        leaves, x = [leaf(v.array, device=double) for v in leaves], double.send(x)
        double.xp.counts.clear()
        hmm = HiddenMarkovModel(*leaves[:2], D.Normal(leaves[2], 1), validate_args=False)
        results = hmm.log_prob(x, lengths=[3, 2]), hmm.smooth(x).p, hmm.viterbi(x).log_prob
        for value in [*results, hmm.forecast(x, 2).mean]:
            F.sum(value).backward()
        hmm.sample_posterior(x, 2)
        return dict(double.xp.counts)

    assert counts(5) == counts(200)
    assert "syncs" not in +type(double.xp.counts)(counts(5))


def test_plain_numbers_adopt_the_arrays_beside_them(device):
    for dtype in (np.float16, np.float64):
        array = device.send(np.zeros(2, dtype))
        for start, loc in (array, [0, 1]), ([0, 0], array):
            hmm = HiddenMarkovModel(start, [[0, 1], [1, 0]], D.Normal(loc, 1), 3)
            for value in hmm.log_prob([0, 1, 2]), hmm.sample(), hmm.mean, *hmm.params.values():
                assert (value.dtype, value.xp) == (dtype, device.xp)
    plain = HiddenMarkovModel([0, 0], [[0, 1], [1, 0]], D.Normal([0, 1], 1))
    assert plain.log_prob(device.send(np.zeros(3))).xp is device.xp


def build(start=(2,), moves=(2, 2), emission=(2,), **options):
    return HiddenMarkovModel(
        np.zeros(start), np.zeros(moves), D.Normal(np.zeros(emission), 1), **options
    )


X = np.zeros((3, 4))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: build(moves=(2, 3)), r"\(2,\), \(2, 3\) and \(2,\)"),
        (lambda: build(emission=(2, 3)), r"emission batch shape .* \(2, 3\)"),
        (lambda: build(emission=()), r"emission batch shape .* and \(\)"),
        (lambda: build(moves=(2,)), "transition_logit needs at least 2 axes"),
        (lambda: build((0,), (0, 0), (0,)), "K > 0"),
        (lambda: build(moves=(4, 2, 2), emission=(4, 2)), "gives 5, emission .* gives 4"),
        (lambda: build(emission=(4, 2), num_steps=3), "num_steps gives 3, emission"),
        (lambda: build(start=(3, 2), emission=(4, 1, 2)), "do not broadcast"),
        (lambda: build(num_steps=0), "num_steps must be at least 1"),
        (lambda: build(num_steps=2.0), "num_steps must be an int"),
        (lambda: HiddenMarkovModel([0], [[0]], np.zeros(1)), "emission must be a distribution"),
        (
            lambda: HiddenMarkovModel(np.zeros(1), [[0]], D.Normal(np.zeros(1, "f"), 1)),
            "initial_logit is float64 but emission.loc is float32",
        ),
        (lambda: build().sample(), "give it num_steps"),
        (lambda: build().log_prob(0.0), r"x must have shape \(..., steps\)"),
        (lambda: build().log_prob([]), "at least one step"),
        (lambda: build(moves=(4, 2, 2)).log_prob(X), "4 steps, but the model has 5 .*transition"),
        (lambda: build(start=(2, 2)).log_prob(X), "do not broadcast"),
        (lambda: build().log_prob(X, lengths=[1, 5, 2]), r"0 to 4, but is 5 at index \(1,\)"),
        (lambda: build().log_prob(X, lengths=-1), "0 to 4, but is -1"),
        (lambda: build().log_prob(X, lengths=1.5), "whole numbers"),
        (lambda: build().log_prob(X, lengths=[1, 2]), r"lengths \(2,\)"),
        (lambda: build().log_prob(X, mask=[1, 0, 1]), r"mask must have shape \(..., 4\)"),
        (lambda: build().log_prob(X, mask=X + 0.5), "mask must hold booleans"),
        (lambda: build().forecast(X, 0), "steps must be at least 1"),
        (lambda: build(emission=(5, 2)).forecast(X, 2), "emission covers 5 steps"),
        (lambda: build(emission=(5, 2)).forecast(X, lengths=2), "give mask instead"),
        (lambda: build().forecast([np.inf]), "forecast: x is impossible"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_arrays_on_two_devices_are_named(gpu):
    with pytest.raises(TypeError, match=r"initial_logit is on @numpy but x is on @cupy"):
        build().log_prob(gpu.send(X))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_unchecked_sequences_without_a_posterior_spoil_only_themselves(device, bad):
    start, moves = leaf([0, 1], device=device), leaf([[1, 0], [0, 1]], device=device)
    hmm = HiddenMarkovModel(start, moves, D.Normal([0, 1], 1), validate_args=False)
    x, good = [[0, bad, 1], [0, 1, 2]], [0, 1, 2]
    smoothed, (states, best) = hmm.smooth(x).p, hmm.viterbi(x)
    assert np.isnan(host(smoothed)[0]).all()
    assert np.isnan(host(best)[0])
    assert (host(states)[0] == -1).all()
    assert (host(hmm.sample_posterior(x))[0] == -1).all()
    expected = hmm.smooth(good).p[1, 0]
    check_equivalent(
        (smoothed[1, 1, 0], slopes(smoothed[1, 1, 0], start, moves)),
        (expected, slopes(expected, start, moves)),
        rtol=1e-5,
    )


def test_a_user_subclass_of_distribution_can_emit():
    class Shifted(chainprob.Distribution):
        def __init__(self, loc):
            self.loc = loc

        def sample_n(self, n):
            return self.loc + np.random.standard_normal((n, *self.loc.shape)).astype("f")

        def log_prob(self, x):
            return -0.5 * (F.cast(x, "f") - self.loc) ** 2 - np.log(2 * np.pi) / 2

    def outcome(family):
        loc = leaf([0, 2])
        hmm = HiddenMarkovModel([0, 1], [[1, 0], [0, 1]], family(loc), 3)
        assert hmm.sample(5).shape == (5, 3)
        value = hmm.log_prob([1, np.nan, 3], mask=[True, False, True])
        return value, slopes(value, loc)

    check_equivalent(outcome(Shifted), outcome(lambda loc: D.Normal(loc, 1)), rtol=1e-5)
