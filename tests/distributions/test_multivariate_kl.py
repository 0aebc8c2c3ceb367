"""KL divergences between Gaussians, and between the matrix families."""

import itertools

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.testing import check_equivalent, check_grads, quick_grad_check

from support import host, leaf, slopes
from support.cases import Case
from support.families import FAMILIES

BY_NAME = {family.name: family for family in FAMILIES}
GAUSSIANS = [
    "MultivariateNormal-covariance",
    "MultivariateNormal-precision",
    "MultivariateNormal-scale_tril",
    "LowRankMultivariateNormal",
    "Independent-Normal",
]
PAIRS = list(itertools.product(GAUSSIANS, repeat=2))[:-1]
MATRIX_PAIRS = [
    ("MatrixNormal-covariance", "MatrixNormal-scale_tril"),
    ("Wishart-scale_matrix",) * 2,
    ("InverseWishart-scale_tril",) * 2,
    ("LKJCholesky",) * 2,
]


def cases(pair, p_batch=(2,), q_batch=(3, 1)):
    return Case(BY_NAME[pair[0]], p_batch, (), 0), Case(BY_NAME[pair[1]], q_batch, (), 1)


def divergence_of(p, q):
    """A function of both sets of parameters, which finite differences may nudge."""

    def build(case, values):
        constraints = getattr(case.family.make(**case.parameters), "arg_constraints", {})
        kept = {k: constraints[k].retract(v) if constraints else v for k, v in values.items()}
        return case.family.make(**kept)

    return lambda mine, theirs: chainprob.kl_divergence(build(p, mine), build(q, theirs))


@pytest.mark.parametrize("pair", PAIRS, ids="/".join)
def test_gaussian_values(pair, device):
    p, q = cases(pair)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        first, second = (case.family.make(**case.parameters) for case in (p, q))
        ratio = np.linalg.inv(host(second.covariance)) @ host(first.covariance)
        r = (host(first.mean) - host(second.mean))[..., None]
        distance = (r * np.linalg.solve(host(second.covariance), r)).sum((-2, -1))
    expected = (np.einsum("...ii", ratio) + distance - 3 - np.linalg.slogdet(ratio)[1]) / 2
    for dtype, tolerance in ("float64", 1e-11), ("float32", 2e-5):
        made = [case.family.make(**case.leaves(dtype, device)) for case in (p, q)]
        value = chainer.kl_divergence(*made)
        assert value.dtype == dtype
        check_equivalent(value, expected, tolerance)


@pytest.mark.parametrize("pair", PAIRS + MATRIX_PAIRS, ids="/".join)
def test_gradients(pair):
    p, q = cases(pair)
    quick_grad_check(lambda both: divergence_of(p, q)(*both), (p.parameters, q.parameters))


@pytest.mark.parametrize("pair", [GAUSSIANS[1:4:2], GAUSSIANS[3:], GAUSSIANS[4::-4]], ids="/".join)
@pytest.mark.exhaustive
def test_second_derivatives(pair):
    p, q = cases(pair, (), ())
    check_grads(divergence_of(p, q), p.parameters, q.parameters, order=2)


@pytest.mark.parametrize("pair", [GAUSSIANS[3::-3], GAUSSIANS[4:2:-1], *MATRIX_PAIRS], ids="/".join)
def test_gradients_on_a_gpu_without_waiting(pair, double):
    def gradients(device):
        leaves = [case.leaves(device=device) for case in cases(pair)]
        double.xp.counts.clear()
        made = [BY_NAME[name].make(**given) for name, given in zip(pair, leaves, strict=True)]
        F.sum(chainprob.kl_divergence(*made)).backward()
        assert double.xp.counts["syncs"] == 0
        return [host(value.grad) for given in leaves for value in given.values()]

    check_equivalent(gradients(double), gradients(None), 1e-9, 1e-11)


@pytest.mark.parametrize("pair", MATRIX_PAIRS, ids="/".join)
def test_matrix_families_match_the_average_log_ratio(pair):
    p, q = (case.family.make(**case.parameters) for case in cases(pair))
    x, log_p = p.sample_and_log_prob((5000, 1), np.random.default_rng(0))
    ratio = host(log_p - q.log_prob(x))
    error = abs(host(chainprob.kl_divergence(p, q)) - ratio.mean(0))
    assert (error < 4 * ratio.std(0) / np.sqrt(5000)).all()


@pytest.mark.parametrize("name", [*GAUSSIANS[:4], *(pair[0] for pair in MATRIX_PAIRS)])
def test_zero_from_itself_and_never_below(name):
    d = BY_NAME[name].make(**Case(BY_NAME[name], (20,)).leaves(np.float32))
    value = host(chainprob.kl_divergence(d, d))
    assert ((value >= 0) & (value < 1e-12)).all()


def test_a_broadcast_log_scale_and_plain_numbers():
    log_scale = leaf([-400], np.float64)
    p = D.Independent(D.Normal(np.zeros(2), log_scale=log_scale), 1)
    value = chainprob.kl_divergence(p, MultivariateNormal([0, 0], [[1, 0], [0, 1]]))
    check_equivalent((value, slopes(value, log_scale)), (799.0, [np.r_[-2.0]]))


@pytest.mark.parametrize("name", GAUSSIANS)
def test_an_unchecked_bad_member_gives_nan_there_only(name):
    family, other = BY_NAME[name], MultivariateNormal(np.zeros(3), np.eye(3))
    for key, values in family.parameters.items():
        parameters = Case(family, ()).parameters
        parameters[key] = np.stack([parameters[key]] * 2)
        parameters[key][1] = values.bad
        d = family.make(**parameters, validate_args=False)
        for value in chainprob.kl_divergence(d, other), chainprob.kl_divergence(other, d):
            assert np.isnan(host(value)).tolist() == [False, True]


def test_low_rank_divergences_make_no_square_array():
    size = 300_000  # such an array would take 720 GB
    low_rank = LowRankMultivariateNormal(np.zeros(size), np.ones((size, 1)), np.ones(size))
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        diagonal = D.Independent(D.Normal(np.zeros(size), 1), 1)
        found = [
            chainprob.kl_divergence(p, q) for p, q in [(low_rank, diagonal), (diagonal, low_rank)]
        ]
    expected = [(size - np.log1p(size)) / 2, (np.log1p(size) - size / (1 + size)) / 2]
    check_equivalent(found, expected, rtol=1e-9)


def test_pairs_that_cannot_be_compared():
    d = MultivariateNormal(np.zeros(2), np.eye(2))
    with pytest.raises(NotImplementedError, match="Bernoulli"):
        chainprob.kl_divergence(d, D.Independent(D.Bernoulli([0.5, 0.5]), 1))
    with pytest.raises(ValueError, match=r"event shape \(2,\) but q has \(2, 2\)"):
        chainprob.kl_divergence(d, D.Independent(D.Normal(np.zeros((2, 2)), 1), 2))
    with pytest.raises(TypeError, match=r"float64 .* float32"):
        chainprob.kl_divergence(d, MultivariateNormal(np.zeros(2, "f"), np.eye(2, dtype="f")))
