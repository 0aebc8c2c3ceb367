"""Medians, intervals, the quantiles of vectors, and what is said where a method is missing."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import chainprob
import chainprob.distributions as D
import chainprob.links as L
import chainprob.transforms as T
from chainprob.testing import check_distribution, check_grads

from support import host, leaf, slopes
from support.cases import Case, families
from support.families import FAMILIES
from support.recorded import check_like_eager, in_python

LOC, SCALE = np.array([[0.0, 1, 2], [-1, 0.5, 3]]), np.array([0.5, 1, 2])


@pytest.fixture(autouse=True)
def _numpy(request):
    """Nothing here is a new kernel."""
    if "jit" in request.node.name or "device" in request.fixturenames:
        yield
        return
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        yield


@families(family for family in FAMILIES if "icdf" in family.methods)
def test_every_family_with_quantiles(family):
    case = Case(family)
    d = family.make(**case.leaves())
    found = [host(value) for value in (d.median, *d.interval(0.75))]
    expected = [case.expected("icdf", np.full_like(case.q[:1], q))[0] for q in (0.5, 0.125, 0.875)]
    assert_allclose(found, expected, 1e-8, 1e-10)


def test_levels_broadcast_and_have_gradients(device):
    d = D.Normal(leaf(LOC, "f", device), 2)
    low, high = d.interval([[[0.5]], [[1 - 1e-12]]])
    assert low.dtype == high.dtype == "f"
    expected = stats.norm(LOC, 2).interval(np.array([0.5, 1 - 1e-12])[:, None, None])
    assert_allclose([host(low), host(high)], expected, 1e-5)
    level = leaf(0.5, "f", device)
    expected = 6 / stats.norm.pdf(stats.norm.ppf(0.75))
    assert slopes(d.interval(level)[1], level)[0] == pytest.approx(expected, rel=1e-5)


def test_a_level_outside_the_unit_interval():
    with pytest.raises(ValueError, match=r"Normal.interval: level .* is 95 at index \(1,\)"):
        D.Normal(0, 1).interval([0.5, 95])
    with chainer.using_config("chainprob_validate_args", False):
        assert np.isnan([host(end) for end in D.Normal(0, 1).interval([-0.5, 2, np.nan])]).all()


VECTORS = {
    "TanhNormal": lambda m, s: D.Independent(D.TanhNormal(m, s), 1),
    "inside": lambda m, s: D.TransformedDistribution(D.Independent(D.Normal(m, s), 1), T.Tanh()),
    "falling": lambda m, s: D.TransformedDistribution(
        D.Independent(D.Normal(0, s), 1), T.Independent([T.Affine(m, [1, -1, 1]), T.Tanh()], 1)
    ),
    "Chainer's": lambda m, s: D.TransformedDistribution(
        chainer.distributions.Independent(chainer.distributions.Normal(m, s + 0 * m), 1), T.Tanh()
    ),
    "masked": lambda m, s: D.Masked(D.Independent(D.TanhNormal(m, s), 1), [1, 1]),
}


@pytest.mark.parametrize("name", VECTORS)
def test_a_vector_policy_has_quantiles_entry_by_entry(name):
    loc, frozen = leaf(LOC, "d"), stats.norm(LOC, SCALE)
    d = VECTORS[name](loc, leaf(SCALE, "d"))
    assert_allclose(host(d.median), np.tanh(LOC), atol=1e-15)
    assert_allclose(slopes(d.median, loc)[0], np.cosh(LOC) ** -2)
    assert_allclose([host(end) for end in d.interval(0.8)], np.tanh(frozen.interval(0.8)))
    q = np.array([0.1, 0.6])[:, None, None]
    assert_allclose(host(d.icdf(q)), np.tanh(frozen.ppf(q)))
    assert_allclose(host(d[1].icdf([0.1, 0.2, 0.3])), np.tanh(frozen.ppf([0.1, 0.2, 0.3]))[1])
    x = np.array([0.1, 0.2, 0.9])
    assert_allclose(host(d.cdf(x)), frozen.cdf(np.arctanh(x)).prod(axis=1))
    assert_allclose(host(d.crps(x)), host(D.TanhNormal(LOC, SCALE).crps(x)).sum(axis=1))


def test_under_jit():
    def ends(loc, level):
        d = VECTORS["inside"](loc, 1)
        return d.median, d.interval(level), D.Gumbel(loc, 2).interval(0.5)

    assert not in_python(check_like_eager(ends, (leaf(LOC), 0.9), (leaf(-LOC), 0.3)))


class Reflection(T.Transform):
    """A user's map of vectors, which says nothing of its direction."""

    domain = codomain = chainprob.constraints.Independent(chainprob.constraints.real, 1)

    def forward_and_log_det(self, x):
        return 1 - x, F.sum(0 * x, -1)

    inverse_and_log_det = forward_and_log_det


def trained_flow(*more, context_size=0, dtype="d"):
    rng, options = np.random.default_rng(0), {"context_size": context_size, "dtype": dtype}
    layers = [L.SplineAutoregressive(1, 3, **options), L.MaskedAutoregressive(1, 3, **options)]
    flow = L.Flow(1, [*layers, *more])
    for parameter in sorted(flow.namedparams()):
        parameter[1].array[...] = rng.normal(0, 0.4, parameter[1].shape)
    return flow


@pytest.mark.parametrize(
    ("more", "context"),
    [((), None), ((Reflection(), T.Softplus()), None), ((T.Affine(0, -2),), [[0.3], [-1.0]])],
)
def test_the_cdf_of_a_one_dimensional_flow_integrates_its_density(more, context):
    flow = trained_flow(*more, context_size=int(bool(context)))
    d = flow(np.array(context)) if context else flow()
    q = np.array([1e-9, 0.2, 0.5, 0.97]).reshape(-1, *[1] * len(d.batch_shape), 1)
    x = host(d.icdf(q))
    assert x.shape == (4, *d.batch_shape, 1)
    grid = np.linspace(x[:-1], x[1:], 4001)
    masses = integrate.simpson(host(d.prob(grid)), x=grid[..., 0], axis=0)
    assert_allclose(masses, np.diff(q[..., 0], axis=0) + 0 * masses, 1e-5)
    assert_allclose(host(d.cdf(x)), q[..., 0] + 0 * x[..., 0], 1e-9)
    assert_allclose(host(d.survival_function(x)), 1 - host(d.cdf(x)))
    assert_allclose(np.exp(host(d.log_interval_prob(x[:-1], x[1:]))), masses, 1e-5)
    assert_allclose(host(d.icdf(d.cdf(x))), x, 1e-8)
    assert_allclose(host(d.median), x[2])
    levels = (np.arange(20000).reshape(-1, *q.shape[1:]) + 0.5) / 20000
    misses = host(d.icdf(levels)) - x[1]
    assert_allclose(
        host(d.crps(x[1])), (2 * misses * ((misses > 0) - levels)).mean(0)[..., 0], 1e-5
    )


@pytest.mark.exhaustive
def test_gradients_of_a_one_dimensional_flow():
    flow = L.Flow(D.MultivariateNormal([0.5], [[2.0]]), trained_flow()().transforms)
    x = np.array([[-0.3], [1.2]])
    check_grads(lambda flow, x: (flow().cdf(x), flow().icdf(F.sigmoid(x))), flow, x)


@pytest.mark.exhaustive
def test_a_flow_under_jit():
    flow = trained_flow(context_size=1, dtype="f")

    def scores(context, x):
        d = flow(context)
        return d.log_cdf(x), d.median, d.crps(x)

    calls = [(leaf([[a], [1]]), leaf([[0.5], [a]])) for a in (0.1, -2)]
    check_like_eager(scores, *calls, reached=flow.params(), tolerance=1e-4)


class Waiting(chainprob.Distribution):
    """Written before these names meant anything to the library."""

    domain = chainprob.constraints.positive

    def __init__(self, median):
        self.median, self.interval, self.crps, self.detach = median, (0, 5), None, True

    def sample_n(self, n):
        return self.icdf(np.random.uniform(size=(n, *self.median.shape)))

    def log_prob(self, x):
        return D.Exponential(np.log(2) / self.median).log_prob(x)

    def cdf(self, x):
        return 1 - 0.5 ** (x / self.median)

    def icdf(self, x):
        return -F.log2(1 - x) * self.median


def test_a_subclass_keeps_attributes_of_the_same_names():
    median = leaf([1, 2], "d")
    d, reference = Waiting(median), D.Exponential(np.log(2) / median)
    assert (d.median is median, d.interval, d.crps, d.detach) == (True, (0, 5), None, True)
    for view in D.Independent(d, 0), d[:], D.Masked(d, True), chainprob.concatenate([d[:1], d[1:]]):
        found, expected = ([v.median, *v.interval(0.5), v.crps(3)] for v in (view, reference))
        assert_allclose(list(map(host, found)), list(map(host, expected)))
        assert not view.detach().median.requires_grad


def test_a_family_may_have_parameters_and_formulas_of_the_same_names():
    class Gap(D.ElementwiseDistribution):
        median = D.parameter(chainprob.constraints.real)
        interval = D.parameter(chainprob.constraints.positive)

        @D.fused
        def crps(self, x, y):
            return (x - y) * self.interval

    d = Gap({"median": [1, 2], "interval": 3})
    assert (host(d.median).tolist(), host(d.crps(2, 1)).tolist()) == ([1, 2], [3, 3])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: D.RelaxedBernoulli(1, 0.5).mean, "does not define mean: use median, or"),
        (lambda: D.RelaxedBernoulli(1, 0.5).stddev, "so it has no stddev: use interval, or"),
        (lambda: D.RelaxedBernoulli(1, 0.5).entropy, "entropy: .* sample_and_log_prob"),
        (lambda: D.Truncated(D.Normal(0, 1), 0).mode, "mode: use median or mean, or"),
        (lambda: VECTORS["inside"](LOC, 1).mean, "affine transforms.*: use median"),
        (lambda: D.Dirichlet([1, 2]).median, "icdf, so it has no median: use mean or mode, or"),
        (lambda: D.Dirichlet([1, 2]).interval(0.5), r"no interval: estimate it from sample\(n\)$"),
        (lambda: D.Independent(D.Dirichlet([[1, 2]]), 1).crps(0.5), "Dirichlet .* Empirical"),
        (lambda: Waiting(leaf(1, "d")).mean, "Waiting does not define mean: use median"),
        (lambda: L.Flow(2, L.AffineCoupling(2))().cdf([0, 0]), r"shape \(2,\).*: estimate it"),
        (lambda: D.Masked(chainer.distributions.Gamma(SCALE, SCALE), 1).crps(1), "Gamma .*no crps"),
    ],
)
def test_an_error_names_what_to_use_instead(ask, message):
    with pytest.raises(NotImplementedError, match=message):
        ask()


def test_check_distribution_covers_a_median_and_a_crps_of_the_classs_own():
    class OffCentre(D.Logistic):
        median = property(lambda self: self.loc + 0.2)

    class Careless(D.Logistic):
        def crps(self, x):
            return super().crps(x) + self.scale

    class Stopped(D.Logistic):
        def crps(self, x):
            return D.Logistic(self.loc, self.scale.array).crps(x)

    for family, message in [
        (OffCentre, "lies below its median"),
        (Careless, "the crps is"),
        (Stopped, "gradient of crps by scale"),
    ]:
        with pytest.raises(AssertionError, match=message):
            check_distribution(family(0.5, 1))
    check_distribution(Waiting(leaf([1, 2], "d")))


@pytest.mark.exhaustive
def test_on_a_gpu(gpu):
    def readings(device):
        flow, loc = trained_flow(Reflection()).to_device(device), leaf([0.5, 1], "d", device)
        folded = D.TransformedDistribution(D.Normal(loc, 1), T.Abs())
        return [flow().cdf([0.5]), *flow().interval(0.5), folded.crps(1)]

    pairs = zip(readings(gpu), readings(chainer.get_device("@numpy")), strict=True)
    for found, expected in pairs:
        assert found.xp is gpu.xp
        assert_allclose(host(found), host(expected))
