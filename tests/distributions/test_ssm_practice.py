"""State-space models on real data, long sequences and bad input."""

import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import linalg, optimize

import chainprob.distributions as D
from chainprob.distributions.linear_gaussian_ssm import LinearGaussianSSM
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes


def normal(root, size=None):
    return MultivariateNormal([0] * (size or np.shape(root)[-1]), scale_tril=root)


def local_level(log_variances, first=1e7):
    v, w = (normal(F.exp(log_variances[i] / 2).reshape(1, 1)) for i in range(2))
    return LinearGaussianSSM(normal([[first**0.5]]), [[1]], w, [[1]], v)


@pytest.fixture(scope="module")
def nile():
    from statsmodels.datasets import nile

    return nile.load().data["volume"].to_numpy(np.float64)[:, None]


def test_the_nile(nile, device):
    x = device.send(nile)

    def loss(theta):
        theta = leaf(theta, np.float64, device)
        value = -local_level(theta).log_prob(x)
        return float(host(value)), slopes(value, theta)[0]

    fit = optimize.minimize(loss, np.log([1e4, 1e3]), jac=True, options={"gtol": 1e-8})
    check_equivalent(-fit.fun, -641.585578, 0, 1e-6)
    check_equivalent(np.exp(fit.x), np.array([15099.7, 1468.5]), 0, 0.05)


@pytest.mark.parametrize(
    ("variances", "last", "first"),
    [([15099, 1469.1], 798.3703, 1111.2203), ([15099.7, 1468.5], 798.3866, 1111.2184)],
)
def test_the_level_of_the_nile(nile, device, variances, last, first):
    """The levels are statsmodels', close to the maximum and at it."""
    ssm, x = local_level(leaf(np.log(variances), np.float64, device)), device.send(nile)
    check_equivalent(ssm.filter(x).mean[-1, 0], last, 0, 5e-5)
    check_equivalent(ssm.smooth(x).mean[0, 0], first, 0, 5e-5)


def test_a_vague_first_state_and_precise_data():
    """The textbook update P - K S K' gives a variance of 0 here."""
    x = 1000 + 1e-5 * np.array([[1.0], [-1], [2]])
    theta = leaf(np.log([1e-10, 1e-10]), np.float64)
    ssm = local_level(theta, 1e10)
    check_equivalent(ssm.filter(x).variance[:, 0], np.array([1, 2 / 3, 5 / 8]) * 1e-10, 1e-9)
    check_equivalent(ssm.smooth(x).variance[:, 0], np.array([5 / 8, 1 / 2, 5 / 8]) * 1e-10, 1e-9)
    check_grads(lambda theta: local_level(theta, 1e10).log_prob(x - 1000), theta)


def tracker(dtype, steps=None, device=None, **options):
    """Positions seen almost exactly, and velocities not at all."""
    A = np.eye(4) + np.eye(4, k=2)
    roots = 1e3 * np.eye(4), np.diag([1e-4, 1e-4, 1e-2, 1e-2]), 1e-4 * np.eye(2)
    arrays = [np.float32(a) for a in (A, np.eye(2, 4), *roots)]
    A, C, *roots = leaves = [leaf(a, dtype, device) for a in arrays]
    initial, w, v = (normal(root, root.shape[-1]) for root in roots)
    return LinearGaussianSSM(initial, A, w, C, v, steps, **options), leaves


@pytest.mark.exhaustive
def test_float32_covariances_stay_positive_definite_over_1e5_steps():
    ssm, (A, C, _, root_Q, root_R) = tracker(np.float32)
    x = 1e-2 * np.random.default_rng(0).normal(size=(10**5, 2)).astype(np.float32)
    with chainer.no_backprop_mode():
        covariances = [host(states.covariance) for states in (ssm.filter(x), ssm.smooth(x))]
    for covariance in covariances:
        assert covariance.dtype == np.float32
        assert np.linalg.eigvalsh(covariance.astype(np.float64)).min() > 0
    A, C, Q, R = (host(v).astype("d") for v in (A, C, root_Q, root_R))
    ahead = linalg.solve_discrete_are(A.T, C.T, Q @ Q, R @ R)
    steady = np.linalg.inv(np.linalg.inv(ahead) + C.T @ np.linalg.inv(R @ R) @ C)
    check_equivalent(covariances[0][-1].astype("d"), steady, 1e-5, 1e-15)

    def score(dtype):
        ssm, leaves = tracker(dtype)
        value = ssm.log_prob(x)
        return value, slopes(value, *leaves)

    check_equivalent(score(np.float32), score(np.float64), rtol=1e-6)


def peak_bytes(shape):
    def score():
        ssm, leaves = tracker(np.float32)
        slopes(ssm.log_prob(x), *leaves)

    x = np.zeros(shape, np.float32)
    score()  # compiling allocates too
    tracemalloc.start()
    try:
        score()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear_and_a_batch_shares_its_covariances():
    one = peak_bytes((1000, 2))
    assert peak_bytes((10000, 2)) < 11 * one
    assert peak_bytes((20, 1000, 2)) < 10 * one


def test_the_gpu_launches_do_not_grow_with_the_steps(double):
    def counts(steps):
        ssm, _ = tracker(np.float32, device=double, validate_args=False)
        x = double.send(np.zeros((2, steps, 2), np.float32))
        double.xp.counts.clear()
        results = ssm.log_prob(x, lengths=[3, 2]), ssm.smooth(x).variance, ssm.sample_posterior(x)
        for value in [*results, ssm.forecast(x, 2).mean]:
            F.sum(value).backward()
        return +double.xp.counts

    assert counts(5) == counts(200)
    assert "syncs" not in counts(5)


def build(A=(2, 2), C=(1, 2), n=2, w=(2,), v=(1,), **options):
    initial, w, v = (
        MultivariateNormal(np.zeros(shape), scale_tril=np.eye(shape[-1])) for shape in [(n,), w, v]
    )
    return LinearGaussianSSM(initial, np.ones(A), w, np.ones(C), v, **options)


X, UNIT = np.zeros((4, 1)), normal([[1]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: build(A=(2, 3)), r"transition_matrix must end in \(2, 2\), not \(2, 3\)"),
        (lambda: build(C=(2, 1)), r"observation_matrix must end in \(1, 2\), not \(2, 1\)"),
        (lambda: build(w=(3,)), r"transition_noise must end in \(2,\), not \(3,\)"),
        (lambda: build(C=(2,)), "observation_matrix needs at least 2 axes"),
        (lambda: build(w=(4, 2), v=(4, 1)), r"transition_noise \(4,\) gives 5, observation_noise"),
        (lambda: build(A=(3, 1, 2, 2), v=(4, 1, 1)), "do not broadcast"),
        (
            lambda: LinearGaussianSSM(UNIT, [[1]], D.Normal(0, [1]), [[1]], UNIT),
            "transition_noise must be a MultivariateNormal.* not Normal",
        ),
        (lambda: LinearGaussianSSM(UNIT, [[np.nan]], UNIT, [[1]], UNIT), "transition_matrix must"),
        (lambda: build().entropy, "give it num_steps"),
        (lambda: build().log_prob(X[:, 0]), r"x must have shape \(..., steps, 1\).* not \(4,\)"),
        (lambda: build(num_steps=3).filter(X), "4 steps, but the model has 3"),
        (lambda: build().log_prob(X, mask=X == 0), r"mask must have shape \(..., 4\)"),
        (lambda: build(C=(4, 1, 2)).forecast(X), "observation_matrix covers 4 steps"),
        (lambda: build().smooth([X, X + np.inf]), r"impossible .* at batch index \(1,\)"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
