"""The Gaussian copula against mpmath in both tails, with marginals of every kind."""

import chainer
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import chainprob
import chainprob.distributions as D
from chainprob import transforms as T
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.links import plain_numpy  # noqa: F401

FACTOR = [[1, 0], [0.6, 0.8]]


def score_of_tail(log_tail):
    """The normal score with this much mass above it."""
    return mp.findroot(lambda z: mp.log(mp.ncdf(-z)) - log_tail, mp.sqrt(-2 * log_tail))


def log_copula(a, b, rho=0.6):
    return -(rho**2 * (a * a + b * b) - 2 * rho * a * b) / (2 - 2 * rho**2) - np.log(1 - rho**2) / 2


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 3e-6), ("float64", 1e-12)])
def test_far_into_both_tails(dtype, rtol):
    x = np.array([[1e-30, 1e-20], [1e-30, 500], [3000, 2000], [40, 2], [1e20, 1e20]], dtype)
    with mp.workdps(60):
        scores = [
            [score_of_tail(-t) if t > 1 else -score_of_tail(mp.log(-mp.expm1(-t))) for t in row]
            for row in x.tolist()
        ]
        expected = [log_copula(*z) - sum(row) for z, row in zip(scores, x.tolist(), strict=True)]
    rate = leaf(1, dtype)
    found = D.GaussianCopula(D.Exponential(rate), FACTOR).log_prob(x)
    check_equivalent(found, np.array(expected, float), rtol)
    assert np.isfinite(slopes(found, rate)[0])


def mixture():
    return D.MixtureSameFamily(D.Categorical([0.5, 0.5]), D.Normal(np.array([-1.0, 1]), 1))


def test_a_list_of_marginals_with_batches_of_their_own():
    k, factor = np.array([[2.0], [3]]), np.linalg.cholesky(0.5 + 0.5 * np.eye(3))
    d = D.GaussianCopula([D.Gamma(k, 2), D.Uniform(-1, [1, 2, 3]), mixture()], factor)
    x = host(d.sample(2000, np.random.default_rng(0)))
    assert (d.batch_shape, d[1, ::2].batch_shape) == ((2, 3), (2,))
    first, second = stats.gamma(k, scale=2), stats.uniform(-1, [2, 3, 4])
    halves = stats.norm([-1, 1])
    levels = first.cdf(x[..., 0]), second.cdf(x[..., 1]), halves.cdf(x[..., 2:]).mean(-1)
    z = stats.norm.ppf(np.stack(levels, -1))
    expected = stats.multivariate_normal(cov=factor @ factor.T).logpdf(z) - stats.norm.logpdf(
        z
    ).sum(-1)
    expected += first.logpdf(x[..., 0]) + second.logpdf(x[..., 1])
    check_equivalent(d.log_prob(x), expected + np.log(halves.pdf(x[..., 2:]).mean(-1)), 1e-8, 1e-8)
    check_equivalent(np.cov(z.reshape(-1, 3).T), factor @ factor.T, 0, 0.05)
    check_equivalent(d.mean[..., 1], np.broadcast_to(second.mean(), (2, 3)))
    onto = T.transform_to(d.domain)
    check_equivalent(onto(onto.inverse(x[0])), x[0], 1e-9)
    assert host(d.log_prob([1, 1.5, 0]))[0].tolist()[0] == -np.inf


@pytest.mark.exhaustive
def test_a_list_conforms():
    check_distribution(D.GaussianCopula([D.Weibull(2, 1), D.Logistic(0, 2)], FACTOR), samples=4000)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["Gamma", "Beta"])
def test_draws_that_would_round_onto_a_bound_score_finite(name, dtype):
    d = D.GaussianCopula(getattr(D, name)(np.array(0.002, dtype), 0.01), FACTOR)
    x, log_prob = d.sample_and_log_prob(100, np.random.default_rng(0))
    assert x.dtype == log_prob.dtype == dtype
    assert d.domain.check(x).all()
    assert np.isfinite(host(log_prob)).all()


def test_chainers_marginals_give_nan_where_their_tail_has_no_digits():
    class Gumbel(chainer.distributions.Gumbel):
        def cdf(self, x):
            return chainer.functions.exp(-chainer.functions.exp(-x))

        def icdf(self, x):
            return -chainer.functions.log(-chainer.functions.log(x))

    d, ours = (D.GaussianCopula(m(np.zeros(()), np.ones(())), FACTOR) for m in (Gumbel, D.Gumbel))
    x = d.sample(5, np.random.default_rng(0))
    check_equivalent(
        (x, d.log_prob(x)), (ours.sample(5, np.random.default_rng(0)), ours.log_prob(x)), 1e-9
    )
    assert np.isnan(host(d.log_prob([[35, 0], [50, 0]]))).all()


def test_divergences():
    def normal(loc, scale, rho):
        return D.MultivariateNormal(loc, np.outer(scale, scale) * [[1, rho], [rho, 1]])

    other, one = [[1, 0], [-0.28, 0.96]], np.ones(2)
    p = D.GaussianCopula(D.Normal(one, [1, 2]), FACTOR)
    q = D.GaussianCopula(D.Normal(-one, 3), other)
    expected = chainprob.kl_divergence(normal(one, [1, 2], 0.6), normal(-one, [3, 3], -0.28))
    check_equivalent(chainprob.kl_divergence(p, q), expected, 1e-12)
    expected = chainprob.kl_divergence(normal(one, one, 0.6), normal(one, one, -0.28))
    for shared in D.Gamma(np.array(2.0), 1), D.Gamma(one, 1), [D.Beta(one[0], 2), mixture()]:
        p, q = (D.GaussianCopula(shared, np.array(factor)) for factor in (FACTOR, other))
        check_equivalent(chainprob.kl_divergence(p, q), expected, 1e-12)
    plain = (D.GaussianCopula(D.Truncated(D.Gamma(2, 1), 1), factor) for factor in (FACTOR, other))
    check_equivalent(chainprob.kl_divergence(*plain), expected, 1e-6)
    with pytest.raises(NotImplementedError, match="share their marginals"):
        chainprob.kl_divergence(*(D.GaussianCopula(D.Gamma(k, 1), other) for k in (2, 3)))


def test_draws_and_scores_have_gradients_by_shapes_and_correlations():
    def answers(k, free):
        d = D.GaussianCopula(D.Weibull(k, 1), T.CorrCholesky()(free))
        return d.sample_and_log_prob(2, np.random.default_rng(0)), d.entropy

    check_grads(answers, np.array([0.7, 2, 3]), np.array([0.3, -1, 0.5]))


@pytest.mark.parametrize(
    ("error", "message", "marginals", "factor"),
    [
        (ValueError, "no point masses", lambda: D.Poisson(1), FACTOR),
        (
            ValueError,
            r"marginals\[1\] .* no point",
            lambda: [mixture(), D.Censored(mixture(), 0)],
            FACTOR,
        ),
        (ValueError, "on the line", lambda: D.VonMises(0, 1), FACTOR),
        (ValueError, "of scalars", lambda: [D.Dirichlet([1, 1])] * 2, FACTOR),
        (ValueError, "3 marginals, but .* 2 columns", lambda: D.Normal([0, 0, 0], 1), FACTOR),
        (ValueError, "correlation_cholesky must hold Cholesky", mixture, [[1, 0.5], [0.5, 1]]),
        (ValueError, "at least 2 axes", mixture, 0.5),
        (TypeError, r"marginals\[0\] must be a distribution", lambda: [1, 2], FACTOR),
    ],
)
def test_bad_input(error, message, marginals, factor):
    with pytest.raises(error, match=message):
        D.GaussianCopula(marginals(), factor)
