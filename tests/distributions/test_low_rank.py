"""LowRankMultivariateNormal: tiny diagonals, samples, memory and real data."""

import tracemalloc

import chainer
import chainer.functions as F
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy import optimize, stats
from sklearn import datasets

import chainprob
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import _linalg as L
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes


def test_a_tiny_diagonal_entry(device):
    d = LowRankMultivariateNormal(leaf([0, 0], device=device), [[1], [1]], [1e-8, 1])
    assert host(d.log_prob([1, 1])) == pytest.approx(-2.337877, abs=1e-6)


@mpmath.workdps(80)
def exact(factor, diagonal, x):
    """The log-density at loc 0, its three gradients, the entropy and the precision."""
    w, r = mpmath.matrix(factor.tolist()), mpmath.matrix(x.tolist())
    covariance = w * w.T + mpmath.diag(diagonal.tolist())
    precision, logdet = covariance**-1, mpmath.log(mpmath.det(2 * mpmath.pi * covariance))
    pull = precision * r
    excess = pull * pull.T - precision

    def rounded(matrix):
        return np.array(matrix.tolist(), float)

    gradients = [rounded(excess * w), np.diag(rounded(excess)) / 2, -rounded(pull)[:, 0]]
    value, entropy = -(logdet + (r.T * pull)[0]) / 2, (logdet + len(x)) / 2
    return float(value), gradients, float(entropy), rounded(precision)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-11)])
@pytest.mark.parametrize(
    "tiny", [[1e-3], [1e-8], [1e-30], [1e-8, 1e-25], [1e-30, 1e-5, 1e-12]], ids=str
)
def test_tiny_diagonal_entries_cost_no_digits(dtype, tolerance, tiny, device):
    rng = np.random.default_rng(0)
    factor, x = rng.normal(size=(6, 3)), rng.normal(size=6)
    leaves = [
        leaf(a, dtype, device) for a in (factor, np.r_[1, tiny, np.full(5 - len(tiny), 2)], x)
    ]
    d = LowRankMultivariateNormal([0] * 6, *leaves[:2])
    value = d.log_prob(leaves[2])
    found = value, slopes(value, *leaves), d.entropy, d.precision_matrix
    check_equivalent(found, exact(*map(host, leaves)), tolerance, tolerance)
    assert abs(host(chainprob.kl_divergence(d, d))) < 1e-11


@pytest.mark.parametrize("factor", [[[1, 2], [3, 1], [1, 1]], [[1, 1], [1, 1], [2, 2]]])
def test_own_samples_score_finite_when_the_covariance_is_all_but_singular(factor, device):
    d = LowRankMultivariateNormal([0] * 3, leaf(factor, device=device), [1e-20] * 3)
    assert np.isfinite(host(d.sample_and_log_prob(50, device.xp.random.default_rng(0))[1])).all()


def compare_with_dense(arrays, device=None):
    def outcome(make, count):
        leaves = [leaf(array, np.float64, device) for array in arrays]
        d = make(*leaves[:3])
        value = d.log_prob(leaves[3] if count == 4 else leaves[3].array)
        weight = np.random.default_rng(0).normal(size=value.shape)
        for _ in range(2):  # a second pass must find what the first did
            gradients = slopes(value, *leaves[:count], upstream=weight)
        matrices = [
            F.broadcast_to(m, d.covariance.shape) for m in (d.scale_tril, d.precision_matrix)
        ]
        return value, gradients, d.entropy, slopes(d.entropy, *leaves[1:3]), d.covariance, matrices

    def dense(loc, factor, diagonal):
        if not factor.shape[-1]:
            factor = F.sum(factor, axis=-1, keepdims=True)
        return MultivariateNormal(
            loc, L.add_diagonal(F.matmul(factor, factor, transb=True), diagonal)
        )

    for count in 3, 4:
        check_equivalent(
            outcome(LowRankMultivariateNormal, count), outcome(dense, count), 1e-8, 1e-9
        )


def inputs(batches, size, rank):
    rng, events = np.random.default_rng(size), [(size,), (size, rank), (size,), (size,)]
    arrays = [rng.normal(size=batch + event) for batch, event in zip(batches, events, strict=True)]
    return [*arrays[:2], np.exp(arrays[2]), arrays[3]]


@given(
    mutually_broadcastable_shapes(num_shapes=4, max_dims=2), st.integers(1, 4), st.integers(0, 5)
)
def test_any_broadcast_and_rank_matches_the_dense_form(shapes, size, rank):
    compare_with_dense(inputs(shapes.input_shapes, size, rank))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_large_products_match_the_dense_form(batch, device):
    compare_with_dense(inputs([batch, batch, (), (300, *batch)], 80, 6), device)


def test_one_long_point_matches_the_same_point_among_others():
    loc, factor, diagonal, x = inputs([(), (), (), (2,)], 30000, 5)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        d = LowRankMultivariateNormal(loc, factor, diagonal)
        check_equivalent(d.log_prob(x[0]), d.log_prob(x)[0], rtol=1e-12)


@pytest.mark.exhaustive
def test_two_orders_of_gradients_of_the_dense_matrices():
    def matrices(factor, diagonal):
        d = LowRankMultivariateNormal(np.zeros(3), factor, diagonal)
        return d.covariance_matrix, d.precision_matrix, d.scale_tril

    check_grads(matrices, *inputs([()] * 4, 3, 2)[1:3], order=2)


def test_sample_moments_with_a_diagonal_far_from_one(device):
    loc, factor, diagonal = (
        np.r_[1.0, -2, 3],
        np.array([[3, 0], [0.1, 0.1], [-2, 1]]),
        [100, 0.01, 9],
    )
    d = LowRankMultivariateNormal(device.send(loc), factor.tolist(), diagonal)
    x, covariance = (
        host(d.sample(40000, device.xp.random.default_rng(0))),
        factor @ factor.T + np.diag(diagonal),
    )
    spread = np.sqrt(np.diag(covariance))
    assert abs((x.mean(0) - loc) / spread).max() < 0.025
    assert abs((np.cov(x.T) - covariance) / np.outer(spread, spread)).max() < 0.035
    check_equivalent(d.variance, spread**2)


def test_shapes_that_disagree():
    with pytest.raises(ValueError, match=r"loc of shape \(3,\) and cov_factor of shape \(2, 3\)"):
        LowRankMultivariateNormal(np.zeros(3), np.ones((2, 3)), np.ones(3))
    with pytest.raises(ValueError, match=r"cov_diag of shape \(2,\)"):
        LowRankMultivariateNormal(np.zeros(3), np.ones((3, 2)), np.ones(2))


def test_factor_analysis_of_wine():
    x = stats.zscore(datasets.load_wine().data)

    def loss(flat):
        flat = leaf(flat, np.float64)
        d = LowRankMultivariateNormal(np.zeros(13), flat[:26].reshape(13, 2), F.exp(flat[26:]))
        value = -F.sum(d.log_prob(x))
        return value.item(), slopes(value, flat)[0]

    start = np.r_[0.5 * np.linalg.svd(x, full_matrices=False)[2][:2].T.ravel(), np.zeros(13)]
    fit = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=1e-14)
    assert -fit.fun == pytest.approx(-2747.191052, abs=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("smallest", [1, 1e-8])
@pytest.mark.quick(when=lambda dtype: dtype == "float32")
def test_peak_memory_in_many_dimensions(dtype, smallest):
    size, rng = 100_000, np.random.default_rng(0)
    arrays = np.zeros(size), rng.normal(size=(size, 5)), np.r_[smallest, np.ones(size - 1)]

    def step():
        d = LowRankMultivariateNormal(*(leaf(array, dtype) for array in arrays))
        (F.sum(d.log_prob(d.sample(4, rng))) + d.entropy).backward()

    step()  # imports and compiles
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("size", "rank", "points"), [(600, 5, 7), (1100, 8, 250), (48, 3, 1), (20, 1, 5)]
)
def test_a_long_thin_factor_agrees_with_the_dense_formulas(size, rank, points, cpu):
    rng = np.random.default_rng(0)
    loc, factor = rng.normal(size=size), rng.normal(size=(size, rank))
    diagonal, x = rng.uniform(0.5, 2, size), rng.normal(size=(points, size))
    weights = rng.normal(size=points)
    covariance = factor @ factor.T + np.diag(diagonal)
    precision = np.linalg.inv(covariance)
    pull = (x - loc) @ precision
    value = -0.5 * ((pull * (x - loc)).sum(1) + np.linalg.slogdet(2 * np.pi * covariance)[1])
    by_covariance = 0.5 * (pull.T * weights @ pull - weights.sum() * precision)
    expected = [weights @ pull, 2 * by_covariance @ factor, by_covariance.diagonal()]

    leaves = [leaf(array, float) for array in (loc, factor, diagonal)]
    with_an_outlier = leaf(np.vstack([x, np.full(size, np.inf)]), float)
    y = LowRankMultivariateNormal(*leaves).log_prob(with_an_outlier)
    check_equivalent(y, np.append(value, -np.inf), 1e-10)
    upstream = np.append(weights, 1)
    check_equivalent(slopes(y, *leaves, upstream=upstream), expected, 1e-8, 1e-8)
    by_x = slopes(y, with_an_outlier, upstream=upstream)[0]
    check_equivalent(by_x[:-1], -pull * weights[:, None], 1e-8, 1e-8)
    check_equivalent(slopes(y, *leaves, upstream=upstream), expected, 1e-8, 1e-8)
