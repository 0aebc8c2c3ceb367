"""Where CuPy differs from NumPy: the stand-in is as strict, and the results are still right."""

import copy

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D
import chainprob.transforms as T
from chainprob.functions import pack_tril, solve_triangular, unpack_tril
from chainprob.optimize import minimize
from chainprob.testing import check_equivalent

from support import leaf


def test_the_stand_in_refuses_what_cupy_would(double):
    from cupyx.scipy.linalg import solve_triangular

    xp, x = double.xp, double.send(np.float32([1e-40, 1]))
    with xp.cuda.Device(0):
        for use in lambda: x + 1, x.sum, lambda: x[[0]], lambda: xp.concatenate([x, x]):
            with pytest.raises(ValueError, match="on device 1, but device 0 is current"):
                use()
        assert (x[:1].reshape(1, 1).T.device.id, x.copy().device.id) == (1, 0)
        rng = xp.random.default_rng(0)
    with pytest.raises(RuntimeError, match="another device"):
        rng.random(1)
    assert x.copy().get()[0] > 0
    assert (x * 1).get()[0] == x.astype(float).get()[0] == 0
    with pytest.raises(TypeError, match="13 and 14 disagree"):
        x * np.float64(2)
    with pytest.raises(ValueError, match="square matrix"):
        solve_triangular(xp.ones((2, 1, 1)), xp.ones((2, 1, 1)))


def test_the_libraries_find_another_device_current(double):
    assert chainer.backends.cuda.to_gpu(np.zeros(1)).device != double.device


def test_a_subnormal_probability_is_not_impossible(gpu):
    p = gpu.send(np.float32([1e-40]))
    for d in D.Bernoulli(p=p), D.Bernoulli(p=1e-40):
        found = d.log_prob(gpu.send(np.float32([1])))
        check_equivalent(found, np.array([-92.10341]), 1e-6)


@pytest.mark.parametrize("version", ["13.6.0", "14.2.0"])
def test_stacks_are_solved_on_every_version(double, monkeypatch, version):
    monkeypatch.setattr(double.xp, "__version__", version)
    rng = np.random.default_rng(0)
    lower, x = np.tril(rng.uniform(0.1, 2, (4, 3, 3))), rng.normal(size=(4, 3))

    def score(device):
        root = leaf(lower, float, device)
        found = D.MultivariateNormal(device.send(0 * x), scale_tril=root).log_prob(device.send(x))
        F.sum(found).backward()
        return found, root.grad

    exact = [
        stats.multivariate_normal(cov=a @ a.T).logpdf(b) for a, b in zip(lower, x, strict=True)
    ]
    check_equivalent(score(double), (np.array(exact), score(chainer.get_device(-1))[1]), 1e-8)
    found = solve_triangular(double.send(lower), double.send(x[..., None]))
    check_equivalent(found, np.linalg.solve(lower, x[..., None]), 1e-10)


@pytest.mark.parametrize(
    "function",
    [
        pack_tril,
        unpack_tril,
        T.Permute([2, 0, 1]),
        lambda a: D.MultivariateNormal(a[0], scale_tril=a).marginal([2, 0]).mean,
    ],
    ids=["pack", "unpack", "permute", "marginal"],
)
def test_indices_are_uploaded_once(double, function):
    x = leaf(np.eye(3), float, double)
    for _ in range(2):
        double.xp.counts.clear()
        F.sum(function(x)).backward()
    assert double.xp.counts["uploads"] == 0


def test_chainers_own_distributions_work_off_the_current_device(gpu):
    class Plain(chainer.Distribution):
        batch_shape, event_shape, support = (2,), (), "real"
        params = property(lambda self: {"loc": self.loc})

        def __init__(self, loc):
            self.loc = loc

        def sample_n(self, n):
            return self.loc + gpu.xp.random.standard_normal((n, 2))

        def log_prob(self, x):
            return -((x - self.loc) ** 2) / 2

    d = D.Independent(Plain(leaf([0, 1], float, gpu)), 0)[1]
    assert d.sample(3, gpu.xp.random.default_rng(0)).device == gpu
    check_equivalent(d.log_prob(3.0), -2.0)


def test_minimize(gpu):
    x = gpu.send(np.array([1.0, 2, 6]))
    fit = minimize(lambda p: -F.sum(D.Normal(p[0], p[1]).log_prob(x)), gpu.send(np.ones(2)))
    assert fit.success
    assert fit.params.device == gpu
    assert fit.x == pytest.approx([3, np.std([1, 2, 6])])


@pytest.fixture
def uncompiled(double, monkeypatch):
    """The stand-in with its kernels run by NumPy, to try the code around them in breadth."""
    from cupy._array import wrap

    from chainprob.kernels import _numpy_backend
    from chainprob.kernels._cuda import launch

    def run(program, arrays, *rest):
        assert all(array.device == double.device for array in arrays)
        outputs = _numpy_backend.run(program, [array._host for array in arrays], *rest)
        return list(wrap([np.array(y) for y in outputs], double.device.id))

    monkeypatch.setattr(launch, "run", run)
    return double


BASES = {
    "density": lambda a: D.Gamma(a, 1),
    "counts": D.Poisson,
    "coin": lambda a: D.Bernoulli(logit=a),
    "grid": lambda a: D.TransformedDistribution(D.Binomial(4, logit=a), T.Affine(0, a / 4)),
    "rounded": lambda a: D.Discretized(D.Logistic(a, 1)),
    "mixed": lambda a: D.Censored(D.Normal(a, 1), 0, a + 1),
    "mapped": lambda a: D.TransformedDistribution(D.Beta(a, 2), [T.Sigmoid().inv, T.Exp()]),
    "foreign": lambda a: D.Masked(chainer.distributions.Exponential(a), True),
}
WRAPPERS = {
    "none": lambda d, a: d,
    "Truncated": lambda d, a: D.Truncated(d, 0.25, a * 2),
    "Censored": lambda d, a: D.Censored(d, a / 4, 3),
    "Hurdle": lambda d, a: D.Hurdle(d, logit=a),
    "ZeroInflated": lambda d, a: D.ZeroInflated(d, p=0.2),
    "Masked": lambda d, a: D.Masked(d, a.array > 1.7),
    "Mixture": lambda d, a: D.Mixture(D.Categorical([0.3, 0.7]), [d, copy.deepcopy(d)]),
    "MixtureSameFamily": lambda d, a: D.MixtureSameFamily(D.Categorical(logit=a), d),
    "Independent": lambda d, a: D.Independent(d, 1),
    "Transformed": lambda d, a: D.TransformedDistribution(d, T.Affine(a, -0.5)),
}
USES = {
    "log_prob": lambda d, x: d.log_prob(x),
    "of numbers": lambda d, x: d.log_prob([1, 1]),
    "cdf": lambda d, x: d.cdf(x),
    "tail": lambda d, x: d.log_survival_function(x),
    "icdf": lambda d, x: d.icdf(x / 3),
    "interval": lambda d, x: d.log_interval_prob(x / 2, 2),
    "mean": lambda d, x: d.mean,
    "variance": lambda d, x: d.variance,
    "mode": lambda d, x: d.mode,
    "entropy": lambda d, x: d.entropy,
    "domain": lambda d, x: d.domain.check(x),
    "view": lambda d, x: d.expand((3, *d.batch_shape))[[2, 0]].log_prob(1.0 * x),
    "copy": lambda d, x: copy.deepcopy(d).log_prob(x),
    "draws": lambda d, x: d.sample(3).shape + d.sample_and_log_prob()[1].shape,
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.quick(when=lambda base, wrapper: (base, wrapper) == ("grid", "Truncated"))
def test_wrappers_follow_their_arrays_to_another_device(uncompiled, base, wrapper):
    def outcome(use, device):
        a, x = leaf([1.5, 2], float, device), device.send(np.ones(2))
        found = use(WRAPPERS[wrapper](BASES[base](a), a), x)
        if not isinstance(found, chainer.Variable):
            return found
        assert found.device == device
        F.sum(found).backward()
        return found, np.zeros(2) if a.grad is None else a.grad

    compared = 0
    for name, use in USES.items():
        try:
            expected = outcome(use, chainer.get_device(-1))
        except (NotImplementedError, TypeError, ValueError):
            continue  # not offered on any device
        check_equivalent({name: outcome(use, uncompiled)}, {name: expected}, 1e-6, 1e-9)
        compared += 1
    assert compared >= 4
