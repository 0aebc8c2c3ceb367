import chainer
import mpmath as mp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes


def test_tiny_scales(cpu):
    check_equivalent(D.Normal(0, 1e-25).log_prob(0), 56.64569)
    check_equivalent(D.Normal(0, log_scale=-60).log_prob(0), 59.08106)
    check_equivalent(D.Normal(0, log_scale=-300).log_prob([0, 1]), np.array([299.08106, -np.inf]))


def test_far_tail(cpu):
    check_equivalent(D.Normal(np.array(0.0), 1).cdf(-11), 1.9106595745e-28, rtol=1e-10)


def test_batch_shape_comes_from_every_parameter():
    dist = D.Normal(0, [1, 2, 3])
    assert (dist.batch_shape, dist.loc.shape, dist.mean.shape) == ((3,), (), (3,))
    correlation = np.corrcoef(host(dist.sample(5000, np.random.default_rng(0))).T)
    check_equivalent(correlation, np.eye(3), atol=0.06)


def test_integer_loc():
    check_equivalent(D.Normal(np.array(2), 0.25).log_prob(2.0), 0.4673558)


def test_overflowing_log_prob_has_no_gradient(device):
    loc, scale = leaf([0, 0], device=device), leaf([1e-30, 1], device=device)
    y = D.Normal(loc, scale).log_prob(2)
    check_equivalent(slopes(y, loc, scale), [np.array([0, 2]), np.array([0, 3])])


def test_own_samples_score_finite_at_extreme_scales():
    for dist in D.Normal(np.float16(0), 3e4), D.Normal(1, log_scale=[-200, 100]):
        assert np.isfinite(host(dist.sample_and_log_prob(500, np.random.default_rng(0))[1])).all()


@given(st.floats(-30, 30), st.floats(-9, 9))
def test_tails_at_any_scale(cpu, exponent, z):
    scale = np.float32(10**exponent)
    x = np.float32(z * scale)
    dist, exact = D.Normal(0, scale), mp.mpf(float(x)) / float(scale)
    with mp.workdps(60):
        expected = [mp.log(mp.ncdf(exact)), mp.log(mp.ncdf(-exact)), mp.ncdf(exact)]
    found = [dist.log_cdf(x), dist.log_survival_function(x), dist.cdf(x)]
    check_equivalent(found, list(map(float, expected)), rtol=1e-6 * (1 + z * z))


def test_kl_between_scales_whose_ratio_underflows():
    kl = chainprob.kl_divergence(D.Normal(0, 1e-30), D.Normal(0, 1e30))
    check_equivalent(kl, 60 * np.log(10) - 0.5)


def test_it_matches_chainer():
    loc, log_scale = np.array([-2, 0.5], "f"), np.array([0.1, 0.3], "f")
    ours, theirs = (m.Normal(loc, log_scale=log_scale) for m in (D, chainer.distributions))
    assert ours.support == theirs.support
    found, expected = ([d.params, d.log_scale, d.entropy, d.prob(loc + 1)] for d in (ours, theirs))
    check_equivalent(found, expected)
