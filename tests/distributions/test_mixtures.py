import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import datasets

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.wrapped import check_slopes


def test_a_weight_of_zero_has_a_slope():
    p, loc = leaf([0, 1]), leaf([0, 1])
    by_p, by_loc = slopes(
        D.MixtureSameFamily(D.Categorical(p), D.Normal(loc, 1)).log_prob(1), p, loc
    )
    check_equivalent(by_p @ [1, -1], -0.3934693)
    assert by_loc[0] == 0


def test_em_on_iris():
    x = datasets.load_iris().data
    p, loc, covariance = np.full(3, 1 / 3), x[[0, 50, 100]], np.stack([np.eye(4)] * 3)
    for _ in range(60):
        model = D.MixtureSameFamily(D.Categorical(p), D.MultivariateNormal(loc, covariance))
        shares = host(model.responsibilities(x))
        counts = shares.sum(axis=0)
        p, loc = counts / len(x), shares.T @ x / counts[:, None]
        centred = x[:, None] - loc
        covariance = np.einsum("nk,nki,nkj->kij", shares / counts, centred, centred)
    assert host(model.log_prob(x)).sum() == pytest.approx(-180.185477, abs=1e-6)
    # EM's fixed point matches the data's first two moments.
    check_equivalent([model.mean, model.covariance], [x.mean(0), np.cov(x.T, ddof=0)], 1e-10)
    check_equivalent(model.variance, x.var(axis=0), 1e-10)


def test_no_array_of_points_by_components_by_dimensions():
    points, components, size = 20000, 10, 16
    rng = np.random.default_rng(0)
    x = rng.standard_normal((points, size), np.float32)
    leaves = [leaf(rng.standard_normal(s)) for s in (components, *[(components, size)] * 2)]

    def run(x):
        logit, loc, log_scale = leaves
        parts = D.Independent(D.Normal(loc, log_scale=log_scale), 1)
        y = D.MixtureSameFamily(D.Categorical(logit=logit), parts).log_prob(x)
        return [host(y), *slopes(y, *leaves)]

    run(x)  # compiles
    tracemalloc.start()
    try:
        found = run(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert points * components * 4 < peak < points * components * size * 4 / 2
    logit, loc, log_scale = (host(value).astype(float) for value in leaves)
    z = (x[:, None] - loc) / np.exp(log_scale)
    joint = (-0.5 * (z * z + np.log(2 * np.pi)) - log_scale).sum(-1) + special.log_softmax(logit)
    shares = special.softmax(joint, axis=1)
    expected = [
        special.logsumexp(joint, axis=1),
        shares.sum(0) - points * special.softmax(logit),
        np.einsum("nk,nkd->kd", shares, z) / np.exp(log_scale),
        np.einsum("nk,nkd->kd", shares, z * z - 1),
    ]
    check_equivalent(found, expected, rtol=1e-4, atol=1e-3)


@settings(max_examples=12)
@given(
    st.lists(st.floats(-30, 30) | st.just(-np.inf), min_size=1, max_size=4),
    st.floats(-1e3, 1e3),
    st.sampled_from(["p", "logit"]),
)
def test_against_scipy(others, x, given):
    logit = np.array([0, *others])
    loc, log_p = np.arange(len(logit)) * 3.0, special.log_softmax(logit)
    mixing = D.Categorical(**{given: np.exp(log_p) if given == "p" else logit})
    same = D.MixtureSameFamily(mixing, D.Normal(loc, 2))
    for dist in same, D.Mixture(mixing, [D.Normal(m, 2) for m in loc.tolist()]):
        for ours, theirs in ("log_prob", "logpdf"), ("log_cdf", "logcdf"):
            expected = special.logsumexp(log_p + getattr(stats.norm, theirs)(x, loc, 2))
            check_equivalent(getattr(dist, ours)(x), expected, 1e-12, 1e-15)
        shares = special.softmax(log_p + stats.norm.logpdf(x, loc, 2))
        check_equivalent(
            [dist.responsibilities(x), dist.posterior(x).p], [shares] * 2, 1e-9, 1e-300
        )


@pytest.mark.parametrize("given", ["p", "logit"])
def test_gradients_in_the_weights_and_the_data(given):
    def results(weight, loc, x):
        mixing = D.Categorical(**{given: F.softmax(weight) if given == "p" else weight})
        dist = D.MixtureSameFamily(mixing, D.Laplace(loc, 1))
        return F.concat(
            [dist.log_prob(x)[:, None], dist.responsibilities(x), dist.posterior(x).log_p]
        )

    check_slopes(results, np.array([[0.3, -1], [2, 1]]), np.array([-0.5, 2]), 0.7)


def test_different_supports():
    p, low = leaf([0.25, 0.75]), leaf([0, 2])
    dist = D.MixtureSameFamily(D.Categorical(p), D.Uniform(low, [1, 4]))
    x = [0.5, 1.5, 3]
    check_equivalent(dist.prob(x), np.array([0.25, 0, 0.375]))
    assert dist.domain.check(x).tolist() == [True, False, True]
    check_equivalent(slopes(dist.log_prob(x), p, low), [np.array([4, 4 / 3]), np.array([1, 0.5])])
    check_equivalent(dist.responsibilities(x), np.array([[1, 0], [0, 0], [0, 1]]))
    check_equivalent(dist.icdf([0, 0.125, 0.625, 1, 2]), np.array([0, 0.5, 3, 4, np.nan]))
    with pytest.raises(ValueError, match=r"posterior: no component can give x at index \(1,\)"):
        dist.posterior(x)
    unchecked = D.MixtureSameFamily(dist.mixing, dist.components, validate_args=False)
    assert np.isnan(host(unchecked.posterior(x).p)).any(axis=1).tolist() == [False, True, False]


def test_a_weight_of_zero_hides_anything_infinite():
    parts = [D.Gamma(0.5, 1), D.Cauchy(0, 1), D.Exponential(2)]
    dist = D.Mixture(D.Categorical([0, 0, 1]), parts)
    check_equivalent([dist.prob(0), dist.mean, dist.variance], [2, 0.5, 0.25])
    assert (host(dist.sample(100, np.random.default_rng(0))) > 0).all()
    assert host(D.Mixture(D.Categorical([0.5, 0, 0.5]), parts).log_prob(0)) == np.inf


def test_shares_sum_to_one_far_from_every_component():
    dist = D.MixtureSameFamily(D.Categorical(logit=[0, 0]), D.Normal([0, 0], 1))
    check_equivalent(dist.responsibilities(1e5), np.array([0.5, 0.5]))


def test_a_tail_near_one_keeps_its_digits():
    dist = D.MixtureSameFamily(D.Categorical([0.3, 0.7]), D.Normal(np.array([0.0, 1]), 1))
    check_equivalent(dist.log_cdf(20), -stats.norm.sf(20, [0, 1]) @ [0.3, 0.7], 1e-12)


def test_quantiles_have_gradients():
    def quantiles(loc, q):
        return D.MixtureSameFamily(D.Categorical([0.3, 0.7]), D.Logistic(loc, 1)).icdf(q)

    check_slopes(quantiles, np.array([-1.0, 3]), 0.8)


def test_vector_events_and_a_batch_of_weights():
    parts = D.Independent(D.Normal(np.array([[0.0, 1], [2, -1]]), 1), 1)
    dist = D.MixtureSameFamily(D.Categorical([[0.2, 0.8], [0.6, 0.4]]), parts)
    assert (dist.batch_shape, dist.event_shape) == ((2,), (2,))
    check_equivalent(dist.cdf([0, 0]), host(dist.mixing.p) @ host(parts.cdf([0, 0])))
    listed = D.Mixture(dist.mixing, [parts[0], D.MultivariateNormal([2, -1], np.eye(2))])
    check_equivalent(*([d.log_prob([1, 0]), d.covariance] for d in (dist, listed)), rtol=1e-12)
    x = host(dist.sample(4000, np.random.default_rng(0)))
    check_equivalent(
        [x.mean(axis=0), np.cov(x[:, 1].T)], [dist.mean, dist.covariance[1]], atol=0.15
    )
    assert (x[:, 0] != x[:, 1]).all()


def test_labels_stay_integers():
    dist = D.Mixture(D.Categorical([0.5, 0.5]), [D.Bernoulli(0.5), D.Categorical([0, 0, 1])])
    assert dist.sample().dtype == np.int64
    assert host(dist.icdf([0.25, 0.26, 0.5, 0.51])).tolist() == [0, 1, 1, 2]


def test_chainers_categorical_as_the_weights():
    for name, value in ("p", [0.25, 0.75]), ("logit", [0, np.log(3)]):
        mixing = chainer.distributions.Categorical(**{name: np.array(value)})
        check_equivalent(D.MixtureSameFamily(mixing, D.Normal([0, 4], 1)).mean, 3)


def test_bad_weights_unchecked():
    mixing = D.Categorical([[0.5, 0.5], [0.5, 0.9]], validate_args=False)
    dist = D.MixtureSameFamily(mixing, D.Normal([0, 4], 1))
    for value in dist.log_prob(0), dist.mean, dist.sample(), dist.cdf(9), dist.icdf(0.5):
        assert np.isnan(host(value)).tolist() == [False, True]


def test_mismatches():
    two, normal = D.Categorical([0.5, 0.5]), D.Normal(0, 1)
    for shape in (), (3,), (2, 1):
        with pytest.raises(ValueError, match=rf"\(2,\) has 2 classes.*{str(shape)[1:-1]}\)$"):
            D.MixtureSameFamily(two, normal.expand(shape))
    with pytest.raises(ValueError, match=r"mixing with batch \(3,\), components with batch \(4,\)"):
        D.MixtureSameFamily(two.expand(3), normal.expand((4, 2)))
    with pytest.raises(TypeError, match="mixing must be a Categorical, not list"):
        D.MixtureSameFamily([0.5, 0.5], normal.expand(2))
    with pytest.raises(ValueError, match="2 classes, but there are 0 components"):
        D.Mixture(two, [])
    with pytest.raises(ValueError, match=r"one event shape, not \(\), \(2,\)"):
        D.Mixture(two, [normal, D.Dirichlet([1, 1])])
    with pytest.raises(ValueError, match=r"Poisson.* is discrete but .*Normal.* is continuous"):
        D.Mixture(two, [normal, D.Poisson(1)])
    with pytest.raises(TypeError, match="use MixtureSameFamily"):
        D.Mixture(two, normal.expand(2))
    with pytest.raises(NotImplementedError, match="angles has no mean"):
        _ = D.MixtureSameFamily(two, D.VonMises([0, 1], 1)).mean


def test_one_bad_component_marks_every_draw():
    unchecked = {"validate_args": False}
    labels = D.Bernoulli(p=[[0.5, 0.2], [0.5, 2]], **unchecked)
    x = host(D.MixtureSameFamily(D.Categorical(p=[0.9, 0.1]), labels).sample(50))
    assert (x[:, 0] >= 0).all()
    assert (x[:, 1] == -1).all()
    numbers = D.Normal(0, [[1, 2], [1, -2]], **unchecked)
    x = host(D.MixtureSameFamily(D.Categorical(p=[0.9, 0.1]), numbers).sample(50))
    np.testing.assert_array_equal(np.isnan(x), np.broadcast_to([False, True], x.shape))
