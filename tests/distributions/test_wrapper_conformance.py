"""The rules that every mixture and wrapper follows."""

import copy
import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import stats

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.cases import call
from support.wrapped import Coin, Rayleigh, check_slopes

TAILS = ("cdf", "log_cdf", "survival_function", "log_survival_function")
MOMENTS = ("mean", "variance", "stddev", "entropy")
HALVES = [0.25, 0.75]


def beside(a):
    return F.stack([a, 2 * a], -1)


# Each takes one positive parameter of any shape; all its other numbers are plain.
CLASSES = {
    "MixtureSameFamily": lambda a: D.MixtureSameFamily(
        D.Categorical(HALVES), D.Normal(beside(a), 1)
    ),
    "Mixture": lambda a: D.Mixture(D.Categorical(HALVES), [D.Normal(a, 1), D.Exponential(0.5)]),
    "Truncated": lambda a: D.Truncated(D.Normal(a, 1), 0.5, 4),
    "Censored": lambda a: D.Censored(D.Normal(a, 1), 1, 3),
    "Discretized": lambda a: D.Discretized(D.Logistic(a, 1), 0.5, 0, 3),
    "ZeroInflated": lambda a: D.ZeroInflated(
        D.Bernoulli(logit=a, binary_check=True, extreme_grad="limit"), 0.25
    ),
    "Hurdle": lambda a: D.Hurdle(D.Discretized(D.Logistic(a, 0.5)), logit=-1),
    "Masked": lambda a: D.Masked(D.Normal(a, 1), True),
}
VARIANTS = {
    "truncated counts": lambda a: D.Truncated(D.Geometric(logit=a), 2, 4),
    "discretized normal": lambda a: D.Discretized(D.Normal(a, 1)),
    "censored counts": lambda a: D.Censored(D.Geometric(logit=a), 2, 3),
    "inflated density": lambda a: D.ZeroInflated(D.Exponential(a), logit=-1),
    "hurdle of counts": lambda a: D.Hurdle(
        D.Categorical(logit=F.concat([beside(a)] * 2, -1)), 0.25
    ),
    "truncated mixture": lambda a: D.Truncated(CLASSES["MixtureSameFamily"](a), 0.5),
    "truncated grid": lambda a: D.Truncated(D.Discretized(D.Logistic(a, 1), 0.1), 0.3, 2),
    "truncated atom": lambda a: D.Truncated(D.ZeroInflated(D.Normal(a, 1), 0.25), 0, 3),
    "spike and slab": lambda a: D.Mixture(D.Categorical(HALVES), [D.Delta(0), D.Normal(a, 1)]),
    "mixed censoring": lambda a: D.MixtureSameFamily(
        D.Categorical(HALVES), D.Censored(D.Normal(beside(a), 1), [0, 1], 3)
    ),
    "user's truncated": lambda a: D.Truncated(Rayleigh(a), 0.5, 3),
    "user's censored": lambda a: D.Censored(Rayleigh(a), 1, 3),
    "user's discretized": lambda a: D.Discretized(Rayleigh(a)),
    "user's mixed": lambda a: D.Mixture(D.Categorical(HALVES), [Rayleigh(a), D.Normal(0, 1)]),
    "user's inflated": lambda a: D.ZeroInflated(Coin(F.sigmoid(a)), 0.25),
    "user's hurdle": lambda a: D.Hurdle(Coin(F.sigmoid(a)), 0.25),
    "user's masked": lambda a: D.Masked(Rayleigh(a), True),
    "chainer's truncated": lambda a: D.Truncated(chainer.distributions.Normal(a, a), low=1),
    "chainer's inflated": lambda a: D.ZeroInflated(chainer.distributions.Poisson(a), 0.25),
    "chainer's mixed": lambda a: D.MixtureSameFamily(
        D.Categorical(HALVES), chainer.distributions.Uniform(low=beside(a) - 1, high=beside(a) + 1)
    ),
}
EVERY = CLASSES | VARIANTS
ATOMS = {"Censored": [1, 3], "user's censored": [1, 3], "mixed censoring": [0, 1, 3]}
ATOMS |= {name: [0] for name in ("inflated density", "truncated atom", "spike and slab")}
# The methods that must raise NotImplementedError. Every other one must answer.
LACKS = {
    "MixtureSameFamily": ("entropy",),
    "Mixture": ("entropy",),
    "truncated mixture": ("entropy",),
    "spike and slab": ("entropy",),
    "mixed censoring": ("entropy",),
    "user's mixed": MOMENTS,
    "user's inflated": (*MOMENTS, *TAILS, "icdf"),
    "user's hurdle": (*MOMENTS, *TAILS, "icdf"),
    "user's masked": (*MOMENTS, "icdf"),
    "chainer's inflated": ("entropy", *TAILS, "icdf"),
    "chainer's mixed": ("entropy",),
}
each_class = pytest.mark.parametrize("make", CLASSES.values(), ids=list(CLASSES))
each_variant = pytest.mark.parametrize("name", EVERY)


def offered(name):
    return [method for method in (*MOMENTS, *TAILS, "icdf") if method not in LACKS.get(name, ())]


@each_variant
def test_each_method_answers_or_says_that_it_is_missing(name):
    dist = EVERY[name](leaf(1.5, float))
    for method in *MOMENTS, *TAILS, "icdf":
        data = None if method in MOMENTS else np.array(0.5)
        if method in offered(name):
            assert not np.isnan(host(call(dist, method, data))), method
        else:
            with pytest.raises(NotImplementedError):
                call(dist, method, data)


def as_masses(name, dist):
    """Points and their probabilities, from ``log_prob`` alone; a density gets Gaussian nodes."""
    if dist.domain.discrete:
        points = np.arange(-400, 401) / 10
        return points, host(dist.prob(points))
    nodes, weights = np.polynomial.legendre.leggauss(8)
    points = (np.arange(-80, 560)[:, None] + (nodes + 1) / 2).ravel() / 8
    atoms = np.array(ATOMS.get(name, []), float)
    points = np.concatenate([points, atoms])
    mass = host(dist.prob(points)) * np.concatenate([np.tile(weights / 16, 640), 1 + 0 * atoms])
    order = np.argsort(points)
    return points[order], mass[order]


@each_variant
def test_everything_follows_from_the_density(name):
    dist = EVERY[name](leaf(1.5, float))
    points, mass = as_masses(name, dist)
    assert mass.sum() == pytest.approx(1, abs=1e-12)
    assert (dist.domain.check(points) | (mass == 0)).all()
    mean = mass @ points
    entropy = -mass[mass > 0] @ host(dist.log_prob(points[mass > 0]))
    for key, value in (
        ("mean", mean),
        ("variance", mass @ (points - mean) ** 2),
        ("entropy", entropy),
    ):
        if key in offered(name):
            check_equivalent(getattr(dist, key), value, rtol=1e-7, name=key)
    cuts = np.array([-50, -1, 0, 0.75, 1, 2, 3, 3.5, 80])
    cdf = np.array([mass[points <= cut].sum() for cut in cuts])
    if "cdf" in offered(name):
        found = [host(getattr(dist, method)(cuts)) for method in TAILS]
        found[1::2] = np.exp(found[1::2])
        check_equivalent(found, [cdf, cdf, 1 - cdf, 1 - cdf], rtol=0, atol=1e-12)
    q = np.array([1e-9, 0.1, 0.3, 0.6, 0.99])
    if "icdf" in offered(name):
        x = dist.icdf(q)
        assert (host(dist.cdf(x)) >= q * (1 - 1e-6)).all()
        assert (host(dist.cdf(x - 0.01)) < q).all()
    draws, log_prob = map(host, dist.sample_and_log_prob(2000, np.random.default_rng(0)))
    assert np.isfinite(log_prob).all()
    counts = [(draws <= cut + 1e-9).sum() for cut in cuts]
    low, high = stats.binom(2000, cdf.clip(0, 1)).interval(1 - 1e-6)
    assert ((low <= counts) & (counts <= high)).all()


@each_variant
def test_gradients_to_second_order(name):
    x = np.array([-1, 0, 1, 2, 3.0])
    methods = ["log_prob", *{"survival_function"}.intersection(offered(name))]

    def values(a):
        dist = EVERY[name](a)
        return F.stack([call(dist, method, x) for method in methods])

    check_slopes(values, 1.3)


@pytest.mark.parametrize("name", CLASSES)
def test_gradients_of_moments(name):
    moments = ["variance", *{"entropy"}.intersection(offered(name))]
    check_slopes(lambda a: F.stack([getattr(CLASSES[name](a), m) for m in moments]), 1.3, order=1)


@each_variant
def test_infinite_and_missing_data(name):
    a = leaf(1.5)
    dist, x = EVERY[name](a), np.array([-np.inf, np.inf, np.nan], np.float32)
    expected = {"log_prob": [-np.inf] * 2, "cdf": [0, 1], "log_survival_function": [0, -np.inf]}
    for method, ends in expected.items():
        if method not in LACKS.get(name, ()):
            y = call(dist, method, x)
            check_equivalent(y, np.array([*ends, np.nan]), name=method)
            assert slopes(y, a, upstream=[1, 1, 0]) == [0]


@each_class
def test_half_precision_and_data_of_any_dtype(make):
    dtype = np.float16
    a = leaf([1.5, 2], dtype)
    dist, reference = make(a), make(leaf([1.5, 2], float))
    rtol = 20 * np.finfo(dtype).eps
    for x in 2, [[1], [2]], np.array([1, 2], np.int8), np.array(True):
        y = dist.log_prob(x)
        assert y.dtype == slopes(y, a)[0].dtype == dtype
        check_equivalent(y, reference.log_prob(x), rtol=rtol)
    for name, data in ("mean", None), ("stddev", None), ("log_cdf", 1), ("icdf", 0.75):
        found = call(dist, name, data)
        assert found.dtype == dtype
        check_equivalent(found, call(reference, name, data), rtol=rtol, name=name)
    x, log_prob = dist.sample_and_log_prob(50, np.random.default_rng(0))
    assert x.dtype == dtype
    assert np.isfinite(host(log_prob)).all()


@pytest.mark.parametrize("name", [*CLASSES, "user's truncated", "user's hurdle", "chainer's mixed"])
def test_expanding_and_indexing(name):
    a = leaf([1.5, 2, 2.5], float)
    dist = EVERY[name](a)
    whole = np.broadcast_to(host(dist.log_prob(1)), (2, 3))
    for index in (1, slice(1, None)), (..., [2, 0, 2]), (None, 0), (slice(0),):
        part = dist.expand((2, 3))[index]
        assert type(part) is type(dist)
        check_equivalent(part.log_prob(1), whole[index], rtol=1e-12)
        assert part.sample(2).shape == (2, *whole[index].shape)
    assert (slopes(dist[1].log_prob(1), a)[0][[0, 2]] == 0).all()
    assert len(np.unique(host(dist[0].expand(100).sample(rng=np.random.default_rng(0))))) > 1


@each_class
def test_as_an_object(make):
    a = leaf([1.5, 2])
    dist = make(a)
    assert repr(dist).startswith(f"{type(dist).__name__}(")
    assert all(isinstance(value, chainer.Variable) for value in dist.params.values())
    assert dist.support
    draws = dist.sample((2, 3), np.random.default_rng(0))
    for other in pickle.loads(pickle.dumps(dist)), copy.deepcopy(dist):
        check_equivalent(other.sample((2, 3), np.random.default_rng(0)), draws, rtol=0)
        check_equivalent(other[1].log_prob(1), dist.log_prob(1)[1], rtol=0)
    np.random.seed(0)
    first = dist.sample(5)
    np.random.seed(0)
    check_equivalent(dist.sample(5), first, rtol=0)
    assert draws.requires_grad == dist.has_rsample
    if isinstance(dist, D.Mixture | D.MixtureSameFamily):
        assert dist.rsample().requires_grad
    elif not dist.has_rsample:
        with pytest.raises(NotImplementedError, match="pathwise"):
            dist.rsample()
    with pytest.raises(ValueError, match=rf"{type(dist).__name__}.log_prob.*\(3,\).*\(2,\)"):
        dist.log_prob([1, 2, 3])


@pytest.mark.parametrize("name", ["Mixture", "Truncated", "Masked"])
def test_it_follows_a_parameter(name, double):
    link = chainer.Link()
    with link.init_scope():
        link.a = chainer.Parameter(np.array([1.5, 2], np.float32))
    dist = CLASSES[name](link.a)
    parts = dist, dist[1]
    with chainer.no_backprop_mode():
        before = [host(part.log_prob(1)) for part in parts]
    optimizer = chainer.optimizers.SGD(0.1).setup(link)
    optimizer.update(lambda: -F.sum(dist.log_prob(1)))
    fresh = host(CLASSES[name](link.a.array.copy()).log_prob(1))
    assert (fresh != before[0]).all()
    check_equivalent([part.log_prob(1) for part in parts], [fresh, fresh[1]], rtol=0)
    link.to_device(double)
    assert dist.xp is double.xp
    check_equivalent(dist.log_prob(1), fresh, rtol=1e-5)


@each_class
@pytest.mark.quick(when=lambda make: make is CLASSES["Truncated"])
def test_on_a_gpu(make, gpu):
    def results(a, x):
        y = make(a).log_prob(x)
        return [y, *slopes(y, a)]

    x = np.array([[1], [2], [-np.inf]], np.float32)
    expected = results(leaf([1.5, 2], float), x)
    check_equivalent(results(leaf([1.5, 2], device=gpu), gpu.send(x)), expected, 1e-5, 1e-6)


@each_class
@pytest.mark.quick(when=lambda make: make is CLASSES["Truncated"])
def test_scoring_on_a_gpu_never_waits(make, double):
    a, x = leaf([1.5, 2], device=double), double.send(np.ones(2, np.float32))
    before = double.xp.counts["syncs"]
    F.sum(make(a).log_prob(x)).backward()
    assert double.xp.counts["syncs"] == before
    with pytest.raises(TypeError, match="move them to one device"):
        make(a).log_prob(host(x))


@each_class
def test_unchecked_bad_parameters_give_nan(make, monkeypatch):
    monkeypatch.setattr(D.ElementwiseDistribution, "_validate", lambda self: None)
    dist = make(leaf([1.5, np.nan]))
    for value in dist.log_prob(1), dist.log_prob(-9), dist.cdf(-9), dist.cdf(2), dist.mean:
        assert np.isnan(host(value)).tolist() == [False, True]


def test_mismatched_arrays_are_named():
    with pytest.raises(TypeError, match=r"base\.loc is float32 but low is float64"):
        D.Truncated(D.Normal(np.zeros(2, np.float32), 1), np.zeros(2))
    with pytest.raises(ValueError, match=r"Censored.*low \(3,\).*base with batch \(2,\)"):
        D.Censored(D.Normal([0, 1], 1), [0, 1, 2])
    with pytest.raises(TypeError, match="Masked: base must be a distribution, not list"):
        D.Masked([1], True)
    vectors = D.Independent(D.Normal([0, 1], 1), 1)
    for wrap in D.Truncated, D.Censored, D.Discretized, D.ZeroInflated, D.Hurdle:
        with pytest.raises(ValueError, match=rf"{wrap.__name__}: .*scalars.*event shape \(2,\)"):
            wrap(vectors, 0.5)


def test_plain_numbers_adopt_the_arrays_of_any_part():
    inner = D.Truncated(D.Normal(0.1, 1), np.array(0.0))
    outer = D.Mixture(D.Categorical([0.3, 0.7]), [D.Laplace(0.1, 1), inner])
    expected = 0.3 * stats.laplace.pdf(1, 0.1) + 0.7 * stats.truncnorm.pdf(1, -0.1, np.inf, 0.1)
    check_equivalent(outer.prob(1), expected, rtol=1e-14)


def test_wrapped_emissions_keep_the_dtype_of_a_markov_model():
    emission = D.ZeroInflated(D.Poisson(np.array([1.0, 5])), 0.1)
    hmm = D.HiddenMarkovModel([0, 0], [[0, 0], [0, 0]], emission)
    mass = 0.9 * stats.poisson.pmf(3, [1, 5]).mean()
    check_equivalent(hmm.log_prob([3, 3]), 2 * np.log(mass), rtol=1e-12)


def test_a_wrapped_user_class_ignores_the_gaps_of_a_markov_model():
    scale = leaf([1, 2])
    hmm = D.HiddenMarkovModel([0, 0], [[0, 0], [0, 0]], D.Censored(Rayleigh(scale), high=3))
    with_gap = hmm.log_prob([1, np.nan], mask=[True, False])
    check_equivalent(slopes(with_gap, scale), slopes(hmm.log_prob([1]), scale))
