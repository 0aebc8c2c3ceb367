import chainer
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob._batch_view import BatchView
from chainprob.testing import check_distribution, check_equivalent

from support import host, leaf, slopes


def test_entropy_counts_broadcast_axes():
    dist = D.Independent(D.Normal(np.zeros((5, 3), "f"), log_scale=[0]), 1)
    check_equivalent(dist.entropy, np.full(5, 4.256816))


@pytest.mark.parametrize(
    ("shape", "ndims", "batch"), [((), None, ()), ((4, 3, 2), None, (4,)), ((4, 3), 0, (4, 3))]
)
def test_shapes(shape, ndims, batch):
    dist = D.Independent(D.Normal(np.zeros(shape), 1), ndims)
    assert (dist.batch_shape, dist.event_shape) == (batch, shape[len(batch) :])
    check_equivalent(dist.log_prob(0), np.full(batch, -0.9189385 * np.prod(dist.event_shape)))


@pytest.mark.parametrize("ndims", [-1, 3])
def test_too_many_or_too_few_axes(ndims):
    with pytest.raises(ValueError, match=r"\(4, 3\) has 2 axes"):
        D.Independent(D.Normal(np.zeros((4, 3)), 1), ndims)


def test_one_impossible_part_leaves_no_gradient(device):
    logit = leaf([[[0, -np.inf], [0, 1]], [[0, 0], [0, 0]]], device=device)
    y = D.Independent(D.Categorical(logit=logit), 1).log_prob([1, 1])
    (gradient,) = slopes(y, logit)
    assert host(y)[0] == -np.inf
    assert (gradient[0] == 0).all()
    assert (gradient[1] != 0).all()


def test_covariance():
    dist = D.Independent(D.Normal(0, [[[1, 2], [3, 4]]]), 2)
    check_equivalent(dist.covariance, np.diag([1, 4, 9, 16])[None])


def test_kl_sums_however_the_axes_were_joined():
    p, q = D.Normal(np.arange(12.0).reshape(2, 3, 2), 2), D.Normal(np.zeros((3, 2)), 1)
    kl = chainprob.kl_divergence(D.Independent(D.Independent(p, 1), 1), D.Independent(q, 2))
    check_equivalent(kl, host(chainprob.kl_divergence(p, q)).sum(axis=(1, 2)))
    with pytest.raises(ValueError, match=r"\(2,\) but q has \(3, 2\)"):
        chainprob.kl_divergence(D.Independent(p, 1), D.Independent(q, 2))


def test_it_respects_an_overridden_log_prob():
    class Tempered(D.Normal):
        def log_prob(self, x):
            return 2 * super().log_prob(x)

    check_equivalent(D.Independent(Tempered([0, 0], 1), 1).log_prob(0), -4 * 0.9189385)


def test_it_wraps_and_matches_chainers_classes():
    loc, scale = np.arange(6.0).reshape(2, 3), np.ones((2, 3))
    inner = chainer.distributions.Normal(loc, scale)
    ours, theirs = D.Independent(inner), chainer.distributions.Independent(inner)
    found, expected = ([d.params, d.entropy, d.prob(scale), d.cdf(loc)] for d in (ours, theirs))
    check_equivalent(found, expected)
    check_equivalent(ours[1].mean, loc[1])


def test_discrete_parts():
    check_distribution(D.Independent(D.Bernoulli(logit=[[0.3, -1, 2]])), order=2)


def test_an_impossible_part_outweighs_an_infinite_one(device):
    a = leaf([0.5, 2], device=device)
    x = device.send(np.array([[0, 0], [0, np.nan], [0, 0.5]], np.float32))
    y = D.Independent(D.Beta(a, 1), 1).log_prob(x)
    np.testing.assert_array_equal(host(y), [-np.inf, np.nan, np.inf])
    np.testing.assert_array_equal(slopes(y[0], a)[0], 0)


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: BatchView(d, [1, 0])])
def test_saturated_draws_keep_their_exact_scores(wrap):
    loc = leaf([30, -30])
    _, score = D.Independent(wrap(D.TanhNormal(loc, 1e-3)), 1).sample_and_log_prob(
        500, np.random.default_rng(0)
    )
    # log(1 - tanh(u)**2) is log(4) - 2 |u| out there.
    expected = 2 * (-0.5 * np.log(2 * np.pi * np.e * 1e-6) + 60 - np.log(4))
    assert host(score).mean() == pytest.approx(expected, abs=0.25)  # five standard errors
    check_equivalent(slopes(score, loc), [np.array([1000, -1000])], 1e-4)
