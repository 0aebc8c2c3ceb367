"""LKJ, ZeroSumNormal, GaussianRandomWalk and CAR at their extremes, against dense algebra."""

import itertools
import pickle

import chainer
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse, stats

import chainprob
import chainprob.distributions as D
from chainprob import constraints, links
from chainprob.functions import symmetrize
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes
from support.families.structured import GRAPH
from support.links import plain_numpy  # noqa: F401
from support.recorded import check_like_eager, in_python

RING = np.roll(np.eye(6), 1, 0) + np.roll(np.eye(6), -1, 0)


@pytest.mark.parametrize(("dtype", "eta"), [("float32", 1e9), ("float64", 1e20), ("float64", 1e-9)])
def test_lkj_keeps_its_digits_at_any_concentration(dtype, eta):
    eta = np.array(eta, dtype)
    r = np.array(0.7 / np.sqrt(1 + eta), dtype)
    with mp.workdps(80):
        e = mp.mpf(float(eta))
        expected = (e - 1) * mp.log(1 - mp.mpf(float(r)) ** 2) - mp.log(mp.beta(0.5, e))
    found = D.LKJ(2, eta).log_prob(np.array([[1, r], [r, 1]], dtype))
    check_equivalent(found, np.array(float(expected)), rtol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dim", [2, 20])
def test_lkj_draws_that_are_nearly_singular_stay_in_the_support(dim, dtype):
    eta = leaf([1e-4, 0.05, 1e4], dtype)
    x, log_prob = D.LKJ(dim, eta).sample_and_log_prob(50, np.random.default_rng(0))
    assert constraints.correlation.check(x).all()
    assert np.isfinite(host(log_prob)).all()
    assert np.isfinite(slopes(x, eta)[0]).all()


def test_lkj_has_beta_marginals_and_its_factors_divergence():
    x = host(D.LKJ(6, np.array(0.7)).sample(4000, np.random.default_rng(0)))
    assert stats.kstest(x[:, 5, 3], stats.beta(2.7, 2.7, -1, 2).cdf).pvalue > 1e-3
    p, q = D.LKJ(6, np.array(0.7)), D.LKJ(6, np.array(3.0))
    ratio = host(p.log_prob(x) - q.log_prob(x))
    assert abs(chainprob.kl_divergence(p, q).item() - ratio.mean()) < 4 * ratio.std() / 4000**0.5


@pytest.mark.parametrize("size", [3, 20])
def test_the_gradient_of_lkj_is_the_inverse(size, cpu):
    x = leaf(host(D.LKJ(size, np.array(2.0)).sample(3, np.random.default_rng(0))), float)
    found = slopes(D.LKJ(size, np.array(3.0)).log_prob(x), x)[0]
    check_equivalent(found, 2 * np.linalg.inv(host(x)), 1e-9, 1e-9)


@pytest.mark.parametrize("family", [D.ZeroSumNormal, D.GaussianRandomWalk])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float32", 2.0**-100), ("float32", 2.0**100), ("float64", 2.0**-900), ("float16", 2.0**-20)],
)
def test_a_scale_whose_square_is_out_of_range(family, dtype, scale):
    d, rank = family(np.array(scale, dtype), 3), 3 - (family is D.ZeroSumNormal)
    x, rtol = np.array([1.0, -3, 2]), 4 * np.finfo(dtype).eps
    unit = family(np.array(1.0), 3)
    expected = unit.log_prob(x) - rank * np.log(scale)
    check_equivalent(d.log_prob((x * scale).astype(dtype)), expected, rtol)
    check_equivalent(d.stddev, host(unit.stddev) * scale, rtol, np.finfo(dtype).smallest_subnormal)
    assert np.isfinite(host(d.sample_and_log_prob(200, np.random.default_rng(0))[1])).all()


@pytest.mark.parametrize("family", [D.ZeroSumNormal, D.GaussianRandomWalk])
def test_overflow_and_a_scale_of_zero(family):
    scale, x = leaf([1e-30, 0]), leaf([1, -1])
    d = family(scale, 2, validate_args=False)
    assert host(d.log_prob(x)).tolist() == [-np.inf] * 2
    assert not any(g.any() for g in slopes(d.log_prob(x), scale, x))
    widest = family(np.array(3e38, "f"), 5).sample_and_log_prob(50, np.random.default_rng(0))
    assert np.isfinite(host(widest[1])).all()
    draw, own = d[1].sample_and_log_prob()
    assert (host(draw).tolist(), own.item(), d[1].entropy.item()) == ([0, 0], np.inf, -np.inf)


def covariance_of_car(alpha, tau, weights):
    return np.linalg.inv(tau * (np.diag(weights.sum(1)) - alpha * weights))


LOC, OTHER = np.array([0.5, -1, 2, 0]), GRAPH[::-1, ::-1] * 2
GAUSSIANS = {
    "walk": (
        lambda s: D.GaussianRandomWalk(s, 4),
        0 * LOC,
        lambda s: s * s * np.tri(4) @ np.tri(4).T,
    ),
    "field": (
        lambda s: D.CAR(LOC, s - 1, s, GRAPH),
        LOC,
        lambda s: covariance_of_car(s - 1, s, GRAPH),
    ),
    "centred": (
        lambda s: D.CAR(0, 0.3, s, GRAPH),
        0 * LOC,
        lambda s: covariance_of_car(0.3, s, GRAPH),
    ),
    "other": (
        lambda s: D.CAR(1, 0.9, s, OTHER),
        0 * LOC + 1,
        lambda s: covariance_of_car(0.9, s, OTHER),
    ),
    "diagonal": (lambda s: D.Independent(D.Normal(LOC, s), 1), LOC, lambda s: s * s * np.eye(4)),
}


@pytest.mark.parametrize("pair", list(itertools.product(GAUSSIANS, repeat=2))[:-1], ids="/".join)
def test_divergences_and_covariances(pair):
    (make_p, mine, first), (make_q, theirs, second) = map(GAUSSIANS.get, pair)
    s, t = np.array(0.6), np.array(1.7)
    ratio, gap = np.linalg.solve(second(t), first(s)), mine - theirs
    twice = (
        np.trace(ratio) - 4 - np.linalg.slogdet(ratio)[1] + gap @ np.linalg.solve(second(t), gap)
    )
    check_equivalent(chainprob.kl_divergence(make_p(s), make_q(t)), twice / 2, 1e-11)
    check_equivalent(make_p(s).covariance, first(s), 1e-11, 1e-14)
    if "field" in pair:
        check_grads(lambda s, t: chainprob.kl_divergence(make_p(s), make_q(t)), s, t, order=2)


def test_the_plane_has_a_singular_covariance_and_a_divergence():
    p, q = D.ZeroSumNormal(np.array(2.0), 5), D.ZeroSumNormal(np.array(3.0), 5)
    check_equivalent(p.covariance, 4 * (np.eye(5) - 0.2))
    check_equivalent(chainprob.kl_divergence(p, q), np.array(4 * (np.log(1.5) + 2 / 9 - 0.5)))


@pytest.mark.parametrize(
    ("dtype", "gap", "rtol"), [("float32", 2.0**-22, 2e-4), ("float64", 2.0**-46, 2e-8)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_car_beside_either_pole(sign, dtype, gap, rtol, cpu):
    """Two rings, each of which has a mode whose variance is 1 / gap."""
    weights, alpha = linalg.block_diag(RING, 3 * RING), leaf(sign * (1 - gap), dtype)
    d = D.CAR(0, alpha, 2, weights)
    x = leaf(host(d.sample(rng=np.random.default_rng(0))), dtype)
    with mp.workdps(60):
        w, point = mp.matrix(weights.tolist()), mp.matrix(host(x).tolist())
        matrix = 2 * (mp.diag(weights.sum(1).tolist()) - alpha.item() * w)
        logdet, inverse = mp.log(mp.det(matrix / (2 * mp.pi))), matrix**-1
        value = (logdet - (point.T * matrix * point)[0]) / 2
        by_alpha = (point.T * w * point)[0] - sum((inverse * w)[i, i] for i in range(12))
        expected = value, by_alpha, inverse[7, 7], 6 - logdet / 2
        by_x = np.array((-matrix * point).tolist(), float)[:, 0]
    found = d.log_prob(x), slopes(d.log_prob(x), alpha)[0], d.variance[7], d.entropy
    check_equivalent(np.array(list(map(host, found)), float), np.array(expected, float), rtol)
    check_equivalent(slopes(d.log_prob(x), x)[0], by_x, 0, 100 * np.finfo(dtype).eps)


@settings(max_examples=10)
@given(st.integers(2, 9), st.floats(-0.99, 0.99), st.integers(0, 99))
def test_car_on_any_graph_in_any_form(size, alpha, seed):
    rng = np.random.default_rng(seed)
    half = rng.random((size, size)) * (rng.random((size, size)) < 0.3) + np.eye(size, k=1)
    weights, x = half + half.T, rng.normal(size=(3, size))
    covariance = covariance_of_car(alpha, 2, weights)
    frozen = stats.multivariate_normal(np.ones(size), covariance)
    forms = np.asarray, np.ndarray.tolist, pd.DataFrame, sparse.coo_matrix, sparse.csc_array
    for form in (*forms, chainer.Variable, lambda w: np.stack([w] * 3)):
        d = D.CAR(1, np.array(alpha), 2, form(weights))
        found = d.log_prob(x), d.entropy, d.covariance, d.stddev, d.adjacency
        expected = (
            frozen.logpdf(x),
            frozen.entropy(),
            covariance,
            np.diag(covariance) ** 0.5,
            weights,
        )
        for value, wanted in zip(found, expected, strict=True):
            check_equivalent(value, np.broadcast_to(wanted, value.shape), 1e-10, 1e-13)


@pytest.mark.exhaustive
def test_car_has_gradients_by_its_weights():
    def answers(loc, half):
        d = D.CAR(loc, 0.6, 2, symmetrize(half))
        return d.log_prob(LOC), d.variance, d.sample(rng=np.random.default_rng(0))

    check_grads(answers, np.array(0.3), np.ones((4, 4)), order=2)


@pytest.mark.exhaustive
def test_car_with_a_batch_of_weights_conforms():
    d = D.CAR(LOC, 0.7, 2, np.stack([GRAPH, OTHER]))
    x = host(d.sample(20000, np.random.default_rng(0)))
    check_equivalent(np.cov(x[:, 1].T), covariance_of_car(0.7, 2, OTHER), 0, 0.02)
    check_equivalent(d[1].log_prob(x[0, 1]), D.CAR(LOC, 0.7, 2, OTHER).log_prob(x[0, 1]))
    check_distribution(D.CAR(0, [0.7, -0.7], 2, sparse.csr_matrix(RING)), samples=4000)


def test_a_graph_is_diagonalised_once_and_decides_no_dtype(monkeypatch):
    calls, eigvalsh = [], linalg.eigvalsh
    monkeypatch.setattr(linalg, "eigvalsh", lambda *a, **k: calls.append(1) or eigvalsh(*a, **k))
    for form in np.array, sparse.csr_matrix, np.ndarray.tolist:
        d = pickle.loads(pickle.dumps(D.CAR(0, leaf(0.5), 1, form(7 * RING))))
        assert d.log_prob(np.zeros(6, "f")).dtype == np.float32
    assert len(calls) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("cpu", ["compiled"], indirect=True)
def test_car_under_jit_with_its_graph_closed_over_or_passed(cpu):
    def model(alpha, x, weights=GRAPH):
        return D.CAR(0, alpha, 2, weights).log_prob(x)

    calls = [(leaf(alpha), leaf(alpha * LOC)) for alpha in (0.5, -0.3)]
    assert in_python(check_like_eager(model, *calls)) == []
    check_like_eager(model, (*calls[0], GRAPH), (*calls[1], OTHER))


@pytest.mark.parametrize("form", [np.array, sparse.csr_matrix])
def test_trainable_leaves_the_graph_alone(form):
    link = links.Trainable(D.CAR, np.zeros(4, "f"), 0.5, 1.0, form(GRAPH))
    assert sorted(dict(link.namedparams())) == ["/raw_correlation", "/raw_loc", "/raw_precision"]
    check_equivalent(link().covariance, covariance_of_car(0.5, 1, GRAPH), 1e-6)
    assert link()._graph is not None


@pytest.mark.parametrize(
    ("error", "message", "action"),
    [
        (
            ValueError,
            r"adjacency must .* entry \[0, 1\] is 1.0, but its mirror is 0",
            [[0, 1], [0, 1]],
        ),
        (ValueError, "site 2 has no neighbour", sparse.csr_matrix(np.diag([1, 1, 0]))),
        (ValueError, r"entry \[0, 1\] is -1", [[0, -1], [-1, 0]]),
        (ValueError, r"entry \[0, 0\] is inf", np.full((2, 2), np.inf)),
        (ValueError, r"adjacency must be square.*\(2, 3\)", np.ones((2, 3))),
        (TypeError, "adjacency must hold real numbers", [["a"]]),
        (ValueError, r"loc of shape \(3,\) and adjacency", lambda: D.CAR([0, 0, 0], 0, 1, GRAPH)),
        (ValueError, "loc must hold finite", lambda: D.CAR(np.nan, 0, 1, GRAPH)),
        (ValueError, "size must be at least 2", lambda: D.ZeroSumNormal(1, 1)),
        (TypeError, "num_steps must be an int", lambda: D.GaussianRandomWalk(1, 2.0)),
        (ValueError, "dim must be at least 2", lambda: D.LKJ(1)),
    ],
)
def test_bad_input(error, message, action):
    with pytest.raises(error, match=message):
        action() if callable(action) else D.CAR(0, 0.5, 1, action)


def test_an_unchecked_bad_graph_gives_nan():
    d = D.CAR(0, 0.5, 1, [[0, 1], [0, 1]], validate_args=False)
    assert all(np.isnan(host(v)).all() for v in (d.log_prob([0, 0]), d.sample(), d.variance))
