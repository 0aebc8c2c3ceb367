"""Inference in linear Gaussian state-space models, against one dense Gaussian."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainprob.distributions as D
from chainprob.distributions.linear_gaussian_ssm import LinearGaussianSSM
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.families.sequences import Dense, random_root

OWN_AXES = [1, 2, 2, 1, 2, 2, 1, 2]


def random_arrays(rng, n, m, leads=((),) * 8):
    """The eight arrays of a model, each with ``leads`` for its batch and time axes."""
    shapes = [(n,), (n, n), (n, n), (n,), (n, n), (m, n), (m,), (m, m)]
    return [
        random_root(rng, lead + shape) if index in (1, 4, 7) else rng.uniform(-1, 1, lead + shape)
        for index, (lead, shape) in enumerate(zip(leads, shapes, strict=True))
    ]


def varying_leads(steps):
    return [()] * 2 + [(steps - 1,)] * 3 + [(steps,)] * 3


def arranged(arrays, normal):
    loc, root, A, drift, root_Q, C, offset, root_R = arrays
    return normal(loc, root), A, normal(drift, root_Q), C, normal(offset, root_R)


def model(arrays, steps=None):
    def normal(loc, root):  # unchecked, so that finite differences may leave the triangle
        return MultivariateNormal(loc, scale_tril=root, validate_args=False)

    return LinearGaussianSSM(*arranged(arrays, normal), steps)


def dense(arrays, steps):
    return Dense(*arranged(arrays, lambda *pair: pair), steps)


def member(arrays, row):
    """One model of a batch whose arrays either have one batch axis or none."""
    ranks = [own + 1 + (index > 1) for index, own in enumerate(OWN_AXES)]
    return [a[row] if a.ndim == rank else a for a, rank in zip(arrays, ranks, strict=True)]


@st.composite
def problems(draw):
    """Two sequences, for which each array may be shared or not, and constant or not."""
    n, m, steps = draw(st.integers(1, 3)), draw(st.integers(1, 3)), draw(st.integers(1, 4))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    leads = []
    for time in varying_leads(steps):
        options = [(), time, (2, *time), (2, *[1] * len(time))]
        leads.append(options[rng.integers(4)])
    mask = rng.random([(steps,), (2, steps)][rng.integers(2)]) < 0.75
    return random_arrays(rng, n, m, leads), rng.normal(size=(2, steps, m)), mask


@settings(max_examples=20)
@given(problems())
def test_everything_matches_the_dense_gaussian(device, problem):
    arrays, x, mask = problem
    steps, seen = x.shape[1], np.broadcast_to(mask, x.shape[:2])
    leaves = [leaf(a, np.float64, device) for a in [*arrays, np.where(seen[..., None], x, np.nan)]]
    ssm, data = model(leaves[:-1], steps), leaves[-1]
    log_prob = ssm.log_prob(data, mask=mask)
    filtered, smoothed = ssm.filter(data, mask=mask), ssm.smooth(data, mask=mask)
    found = [
        host(getattr(d, name)) for d in (filtered, smoothed) for name in ("mean", "covariance")
    ]
    prior = ssm.expand(2)
    moments = [host(v) for v in (prior.mean, prior.variance, prior.entropy)]
    for row in range(2):
        joint = dense(member(arrays, row), steps)
        check_equivalent(log_prob[row], joint.logpdf(x[row], seen[row]), 1e-10, 1e-12)
        expected = [joint.mean(), joint.var(), joint.entropy()]
        check_equivalent([value[row] for value in moments], expected, 1e-10, 1e-12)
        for t in range(steps):
            expected = []
            for known in (seen[row] & (np.arange(steps) <= t), seen[row]):
                mean, covariance = joint.posterior(x[row], known)
                expected += [mean[t], covariance[t, :, t]]
            check_equivalent([value[row, t] for value in found], expected, 1e-9, 1e-11)

    # The hand-derived backward and the composed one share no formula.
    weights = chainer.Variable(device.send(np.array([0.5, -2])))
    fused, composed = (
        chainer.grad([log_prob], leaves, [weights], enable_double_backprop=twice)
        for twice in (False, True)
    )
    check_equivalent(fused, composed, 1e-9, 1e-11)


def check_along_directions(read, arrays, x):
    """Second derivatives, moving every input at once, which keeps the check quick."""
    rng = np.random.default_rng(1)
    lines = [(a, *rng.normal(size=(2, *a.shape))) for a in [*arrays, x]]

    def evaluate(step):
        *moved, data = (a + step[0] * u + step[1] * v for a, u, v in lines)
        return read(model(moved), data)

    check_grads(evaluate, np.zeros(2), order=2)


@pytest.mark.parametrize("varying", [False, True])
def test_two_orders_of_gradients_of_the_likelihood(varying):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, 2, 1, varying_leads(3)) if varying else random_arrays(rng, 2, 2)
    x, mask = rng.normal(size=(2, 3, 1 if varying else 2)), np.arange(6).reshape(2, 3) != 1
    check_grads(lambda arrays, x: model(arrays).log_prob(x, mask=mask), arrays, x)
    check_along_directions(lambda ssm, x: ssm.log_prob(x, mask=mask), arrays, x)


def test_second_derivatives_when_the_inputs_share_a_variable():
    def log_prob(root):
        zero = np.zeros(1)
        return model([zero, root, root, zero, root * root, root, zero, root]).log_prob([[1], [2]])

    check_grads(log_prob, np.array([[0.8]]), order=3)


@pytest.mark.parametrize("method", ["filter", "smooth", "sample_posterior", "forecast"])
@pytest.mark.exhaustive
def test_two_orders_of_gradients_of_the_posterior(method):
    rng = np.random.default_rng(0)
    arrays, x = random_arrays(rng, 2, 1), rng.normal(size=(3, 1))

    def read(ssm, x):
        options = {"rng": np.random.default_rng(1)} if method == "sample_posterior" else {}
        result = getattr(ssm, method)(x, mask=[1, 0, 1], **options)
        return result if options else (result.mean, result.variance)

    check_along_directions(read, arrays, x)


def test_posterior_samples_follow_the_joint_posterior(device):
    rng = np.random.default_rng(0)
    arrays, x, count = random_arrays(rng, 2, 1, varying_leads(3)), rng.normal(size=(3, 1)), 5000
    ssm = model([device.send(a) for a in arrays])
    generator = device.xp.random.default_rng(0)
    draws = host(ssm.sample_posterior(device.send(x), count, generator, mask=[1, 0, 1]))
    mean, covariance = dense(arrays, 3).posterior(x, [True, False, True])
    root = np.linalg.cholesky(covariance.reshape(6, 6))
    white = np.linalg.solve(root, (draws - mean).reshape(count, 6).T)
    assert abs(white.mean(1)).max() < 4 / count**0.5
    assert abs(np.cov(white) - np.eye(6)).max() < 4 * (2 / count) ** 0.5


@pytest.mark.parametrize("varying", [False, True])
@pytest.mark.parametrize("past", [1, 3])
def test_a_forecast_completes_the_likelihood(device, varying, past):
    rng = np.random.default_rng(0)
    arrays = random_arrays(rng, 3, 2, varying_leads(4)) if varying else random_arrays(rng, 3, 2)
    ssm, x = model([device.send(a) for a in arrays]), device.send(rng.normal(size=(2, 4, 2)))
    future = ssm.forecast(x[:, :past], 4 - past)
    assert (future.batch_shape, future.event_shape) == ((2,), (4 - past, 2))
    expected = ssm.log_prob(x) - ssm.log_prob(x, lengths=past)
    check_equivalent(future.log_prob(x[:, past:]), expected, 1e-10)


def test_lengths_cut_each_sequence(device):
    rng = np.random.default_rng(0)
    ssm = model([device.send(a) for a in random_arrays(rng, 2, 2)], None)
    x, lengths = rng.normal(size=(2, 4, 2)), [4, 2]
    x[1, 2:] = np.inf, np.nan
    x = device.send(x)

    def outcome(x, **options):
        future = ssm.forecast(x, 2, **options)
        smoothed = ssm.smooth(x, **options).mean[..., :2, :]
        return ssm.log_prob(x, **options), smoothed, future.mean, future.variance

    together = outcome(x, lengths=lengths)
    for row, length in enumerate(lengths):
        check_equivalent(tuple(v[row] for v in together), outcome(x[row, :length]), 1e-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_sequence_without_a_posterior_spoils_only_itself(device, bad):
    rng = np.random.default_rng(0)
    leaves = [leaf(a, np.float64, device) for a in random_arrays(rng, 2, 1)]
    ssm = LinearGaussianSSM(
        *arranged(leaves, lambda *p: MultivariateNormal(p[0], scale_tril=p[1])), validate_args=False
    )
    x, good = [[[0], [bad], [1]], [[0], [1], [2]]], [[0], [1], [2]]
    assert np.isnan(host(ssm.filter(x).loc)[0]).all(-1).tolist() == [False, True, True]
    assert np.isnan(host(ssm.smooth(x).loc)[0]).all()
    assert np.isnan(host(ssm.sample_posterior(x))[0]).all()
    for read in (ssm.log_prob, lambda x: ssm.smooth(x).loc):
        for twice in (False, True):
            found, expected = (
                chainer.grad([F.sum(y)], leaves, enable_double_backprop=twice)
                for y in (read(x)[1], read(good))
            )
            check_equivalent(found, expected, 1e-10, 1e-12)


def test_every_kind_of_normal_serves():
    x = np.random.default_rng(0).normal(size=(4, 2))
    kinds = [
        lambda loc, scale: MultivariateNormal(loc, scale_tril=np.eye(2) * scale),
        lambda loc, scale: MultivariateNormal(loc, np.eye(2) * scale**2),
        lambda loc, scale: MultivariateNormal(loc, precision_matrix=np.eye(2) * scale**-2),
        lambda loc, scale: LowRankMultivariateNormal(loc, np.zeros((2, 1)), scale**2),
        lambda loc, scale: D.Independent(D.Normal(loc, scale), 1),
        lambda loc, scale: chainer.distributions.MultivariateNormal(
            loc, scale_tril=np.eye(2) * scale
        ),
    ]

    def outcome(kind):
        loc, scale = leaf([0.5, 1], np.float64), leaf([1, 2], np.float64)
        noise = kind(loc, scale)
        value = LinearGaussianSSM(noise, [[1, 1], [0, 1]], noise, np.eye(2), noise).log_prob(x)
        return value, slopes(value, loc, scale)

    for kind in kinds[1:]:
        check_equivalent(outcome(kind), outcome(kinds[0]), 1e-11)


@pytest.mark.parametrize("method", ["log_prob", "smooth", "forecast"])
def test_debug_mode_and_integers_change_nothing(method):
    arrays = random_arrays(np.random.default_rng(0), 2, 1)

    def outcome(x):
        leaves = [leaf(a) for a in arrays]
        value = getattr(model(leaves), method)(x, mask=[1, 0, 1])
        value = value if method == "log_prob" else value.mean
        return value, slopes(value, *leaves)

    with chainer.using_config("debug", True):
        found = outcome(np.float32([[1], [np.nan], [3]]))
    check_equivalent(found, outcome(np.array([[1], [-1], [3]])), 1e-6)


@pytest.mark.parametrize("family", [MultivariateNormal, chainer.distributions.MultivariateNormal])
def test_indexing_reaches_into_every_part(family):
    rng = np.random.default_rng(0)
    leads = [(2,)] * 2 + [(2, 1)] * 3 + [(3,), (2, 3), (2, 3)]
    arrays, x = random_arrays(rng, 2, 1, leads), rng.normal(size=(3, 1))
    ssm = LinearGaussianSSM(*arranged(arrays, lambda loc, root: family(loc, scale_tril=root)))
    check_equivalent(ssm[1].log_prob(x), dense(member(arrays, 1), 3).logpdf(x), 1e-11)
    check_equivalent(ssm[1].forecast(x[:2]).mean, ssm.forecast(x[:2]).mean[1], 1e-11)
