"""The continuous ranked probability score, against integrals and sums of SciPy's cdfs."""

import pickle

import chainer
import chainer.functions as F
import mpmath
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import chainprob
import chainprob.distributions as D
import chainprob.transforms as T
from chainprob.testing import check_grads

from support import host, leaf, slopes
from support.cases import example, families
from support.families import FAMILIES
from support.recorded import check_like_eager, in_python
from support.stacks import BASES, LAYERS, stack

INF = np.inf
X = np.array([-30, -1, 0, 0.3, 1, 2.5, 40])


@pytest.fixture(autouse=True)
def _float64():
    with chainer.using_config("dtype", np.dtype("float64")):
        yield


@pytest.fixture
def _numpy():
    """Each formula's kernels have their tests elsewhere, and compiling them is slow."""
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        yield


on_numpy = pytest.mark.usefixtures("_numpy")
by_quadrature = chainprob.Distribution.crps


def integral(cdf, sf, x, cuts):
    """A Gauss rule between ``cuts``, beyond which the tails must be negligible."""
    nodes, weights = np.polynomial.legendre.leggauss(24)
    edges = np.unique([*cuts, x])
    half = np.diff(edges)[:, None] / 2
    t = edges[:-1, None] + half * (1 + nodes)
    return (half * weights * np.where(t < x, cdf(t), sf(t)) ** 2).sum()


def expected_of(frozen, xs):
    if hasattr(frozen, "pmf"):
        atoms = np.arange(frozen.ppf(1e-15) - 1, frozen.isf(1e-15) + 2)
        return of_atoms(atoms, frozen.pmf(atoms), xs)
    levels = special.expit(np.linspace(-36, 0, 100))
    with np.errstate(all="ignore"):
        cuts = [*frozen.ppf(levels), *frozen.isf(levels), *filter(np.isfinite, frozen.support())]
        return [integral(frozen.cdf, frozen.sf, x, cuts) for x in xs]


def of_atoms(atoms, masses, xs):
    below, above = np.cumsum(masses)[:-1], np.cumsum(masses[::-1])[::-1][1:]
    scores = []
    for x in xs:
        cut = np.clip(x, atoms[:-1], atoms[1:])
        inside = below**2 @ (cut - atoms[:-1]) + above**2 @ (atoms[1:] - cut)
        scores.append(inside + max(atoms[0] - x, x - atoms[-1], 0))
    return scores


CLOSED = {
    "Normal": (D.Normal, (1, 2), stats.norm(1, 2)),
    "log_scale": (lambda m, s: D.Normal(m, log_scale=s), (1, -1), stats.norm(1, np.exp(-1))),
    "Logistic": (D.Logistic, (1, 2), stats.logistic(1, 2)),
    "Laplace": (D.Laplace, (1, 2), stats.laplace(1, 2)),
    "Cauchy": (D.Cauchy, (1, 2), stats.cauchy(1, 2)),
    "Gumbel": (D.Gumbel, (1, 2), stats.gumbel_r(1, 2)),
    "StudentT": (D.StudentT, (3, 1, 2), stats.t(3, 1, 2)),
    "StudentT-1": (D.StudentT, (1, 0.5, 2), stats.cauchy(0.5, 2)),
    "Uniform": (D.Uniform, (-0.5, 2), stats.uniform(-0.5, 2.5)),
    "Uniform-loc": (lambda a, w: D.Uniform(loc=a, scale=w), (0.125, 2), stats.uniform(0.125, 2)),
    "Exponential": (D.Exponential, (2,), stats.expon(0, 0.5)),
    "HalfNormal": (D.HalfNormal, (2,), stats.halfnorm(0, 2)),
    "LogNormal": (D.LogNormal, (1, 0.5), stats.lognorm(0.5, 0, np.e)),
    "Gamma": (D.Gamma, (0.75, 2), stats.gamma(0.75, 0, 2)),
    "Chisquare": (D.Chisquare, (3,), stats.chi2(3)),
    "Beta": (D.Beta, (0.75, 3), stats.beta(0.75, 3)),
    "Weibull": (D.Weibull, (0.75, 2), stats.weibull_min(0.75, 0, 2)),
    "Pareto": (D.Pareto, (0.5, 1), stats.pareto(1, 0, 0.5)),
    "GeneralizedPareto": (D.GeneralizedPareto, (0.125, 2, 1), stats.genpareto(1, 0.125, 2)),
    "bounded": (D.GeneralizedPareto, (0.125, 1, -0.5), stats.genpareto(-0.5, 0.125)),
    "Bernoulli": (D.Bernoulli, (0.25,), stats.bernoulli(0.25)),
    "Poisson": (D.Poisson, (2.5,), stats.poisson(2.5)),
    "Delta": (D.Delta, (2,), stats.randint(2, 3)),
}


def closed_forms(*quick):
    marks = {
        name: [] if not quick or name in quick else [pytest.mark.exhaustive] for name in CLOSED
    }
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@on_numpy
@closed_forms()
def test_closed_forms(name):
    make, values, frozen = CLOSED[name]
    expected = expected_of(frozen, X)
    for dtype, rtol in ("d", 1e-9), ("f", 2e-6):
        leaves = [leaf(value, dtype) for value in values]
        score = make(*leaves).crps(X.astype(dtype))
        assert (score.dtype, len(score.creator.inputs)) == (dtype, len(values) + 1)
        assert_allclose(host(score), expected, rtol)
    edges = host(make(*leaves).crps([-INF, INF, np.nan, 1e30]))
    assert_allclose(edges, [INF, INF, np.nan, 1e30], 1e-6)


@on_numpy
@closed_forms("Normal", "Laplace", "Uniform", "LogNormal", "Pareto")
def test_closed_forms_have_the_gradients_of_the_integral(name):
    make, values, frozen = CLOSED[name]
    leaves, x = [leaf(value, "d") for value in values], leaf([*X, INF], "d")
    found = slopes(make(*leaves).crps(x), *leaves, x)
    smooth = frozen.cdf(X) - frozen.cdf(X - 1e-9) < 0.01
    assert_allclose(found[-1][:-1][smooth], 2 * frozen.cdf(X[smooth]) - 1, atol=1e-12)
    assert found[-1][-1] == 0
    for pair in zip(found, slopes(by_quadrature(make(*leaves), x), *leaves), strict=False):
        assert_allclose(*pair, 1e-5, 1e-7)
    check_grads(lambda x, *v: make(*v).crps(x), X[1:6] + 0.01, *map(float, values), order=2)


@on_numpy
@closed_forms("Gamma", "Cauchy", "Poisson")
def test_quadrature_agrees_at_and_just_beside_each_of_its_edges(name):
    make, values, _ = CLOSED[name]
    d = make(*values)
    marks = host(d.icdf([1e-9, 0.25, 0.5, 0.75, 1 - 1e-9]))
    x = marks + np.array([0, *np.outer([-1, 1], [1e-30, 1e-15, 1e-7, 1e-2]).flat])[:, None]
    assert_allclose(host(by_quadrature(d, x)), host(d.crps(x)), 1e-9)


@on_numpy
def test_the_curvature_at_a_kink_of_the_density():
    loc = leaf(0, "d")
    (slope,) = chainer.grad([D.Laplace(loc, 2).crps(0)], [loc], enable_double_backprop=True)
    assert slopes(slope, loc)[0] == pytest.approx(2 * stats.laplace(0, 2).pdf(0))


def test_every_backend(device):
    leaves = [leaf([1, 1], "f", device), leaf([2, 2], "f", device)]
    x = device.send(X[:, None].astype("f"))
    for d, frozen in [
        (D.Normal(*leaves), stats.norm(1, 2)),
        (D.Truncated(D.Normal(*leaves), 0), stats.truncnorm(-0.5, INF, 1, 2)),
        (D.Discretized(D.Normal(*leaves), 1, 0, 1), stats.bernoulli(stats.norm(1, 2).sf(0.5))),
    ]:
        score = d.crps(x)
        assert_allclose(host(score)[:, 1], expected_of(frozen, X), 2e-6)
    assert np.isfinite(slopes(score, *leaves)).all()


@on_numpy
@pytest.mark.parametrize(
    ("d", "x", "tail", "cuts"),
    [
        (
            lambda: D.StudentT(0.6),
            2,
            lambda t: mpmath.betainc(0.3, 0.5, 0, 0.6 / (0.6 + t * t), True) / 2,
            None,
        ),
        (lambda: D.Pareto(1, 0.51), 1, lambda t: t ** -mpmath.mpf(0.51), [0, 10, 100, 1000, 10000]),
        (lambda: D.LogNormal(0, 6), 0, lambda t: mpmath.ncdf(-mpmath.log(t) / 6), [-60, 0, 20, 90]),
    ],
)
def test_tails_so_heavy_that_the_mean_is_no_guide(d, x, tail, cuts):
    def over_logs(f, cuts):
        return mpmath.quad(lambda u: f(mpmath.exp(u)) * mpmath.exp(u), cuts)

    if cuts:
        expected = over_logs(lambda t: tail(t) ** 2, cuts)
    else:  # symmetric about 0
        expected = 2 * over_logs(lambda t: tail(t) ** 2, [-40, -5, 0, 5, 30, 200])
        expected += mpmath.quad(lambda t: 1 - 2 * tail(t), [0, x])
    assert_allclose([d().crps(x).item(), by_quadrature(d(), x).item()], float(expected), 1e-9)


@on_numpy
@pytest.mark.parametrize(
    "make",
    [
        D.StudentT,
        lambda a: D.Pareto(1, a),
        lambda a: D.GeneralizedPareto(0, 1, 1 / a),
        lambda a: D.InverseGamma(a, 1),
        lambda a: D.TransformedDistribution(D.Exponential(a), [T.Exp(), T.Affine(0, -1)]),
        lambda a: D.Discretized(D.Pareto(1, a), 0.5),
        lambda a: D.ZeroInflated(D.Pareto(1, a), 0.999),
    ],
)
def test_it_is_infinite_just_where_the_integral_diverges(make):
    power = leaf([0.05, 0.4, 0.5, 0.55], "d")
    score = make(power).crps(1.5)
    assert host(score)[:3].tolist() == [INF] * 3
    assert 0 < host(score)[3] < 100
    (slope,) = slopes(score, power)
    assert slope[:3].tolist() == [0] * 3
    up, down = (make(0.55 + step).crps(1.5).item() for step in (1e-5, -1e-5))
    assert slope[3] == pytest.approx((up - down) / 2e-5, rel=1e-4)


SCALARS = [f for f in FAMILIES if "cdf" in f.methods and not example(f).event_shape]


@on_numpy
@families(f for f in SCALARS if not example(f).is_circular)
def test_every_family_agrees_with_its_own_cdf(family):
    """Which the conformance tests compare with SciPy's."""
    d = example(family)
    cuts = host(d.icdf(special.expit(np.linspace(-30, 30, 121))))
    if d.domain.discrete:
        cuts = np.arange(cuts[0], cuts[-1] + 1)
    xs = [cuts[0] - 5, host(d.median), host(d.icdf(0.9)) + 0.25, 1e4]
    cdf, sf = (lambda t, method=method: host(method(t)) for method in (d.cdf, d.survival_function))
    assert_allclose(host(d.crps(np.array(xs))), [integral(cdf, sf, x, cuts) for x in xs], 1e-7)


@on_numpy
@pytest.mark.parametrize(
    ("make", "frozen"),
    [
        (lambda: D.Truncated(D.Poisson(3)), stats.poisson(3)),
        (lambda: D.Truncated(D.Poisson(1e7)), stats.poisson(1e7)),
        (lambda: D.Poisson(1e-9), stats.poisson(1e-9)),
        (lambda: D.Poisson(1e7), stats.poisson(1e7)),
        (lambda: D.Binomial(40, 0.99), stats.binom(40, 0.99)),
        (lambda: D.NegativeBinomial(0.5, 1e-3), stats.nbinom(0.5, 1e-3)),
        (lambda: D.Geometric(1e-4), stats.geom(1e-4)),
    ],
)
def test_counts_of_any_spread(make, frozen):
    xs = [-2.5, 0, *frozen.ppf([0.1, 0.5, 0.999]), frozen.median() + 0.25, 1e12]
    assert_allclose(host(make().crps(np.array(xs))), expected_of(frozen, xs), 2e-8)


@on_numpy
def test_counts_too_many_to_sum():
    p = np.array([1e-8, 1e-12, 1e-17])
    assert_allclose(host(D.Geometric(p).crps(1)), (1 - p) ** 2 / (p * (2 - p)), 1e-8)


@on_numpy
def test_classes_with_gaps_between_them():
    p = np.random.default_rng(0).dirichlet(np.full(300, 0.05))
    xs = [-1, 0, 17, 150.5, 299, 400]
    assert_allclose(host(D.Categorical(p).crps(xs)), of_atoms(np.arange(300.0), p, xs), 1e-9)


@on_numpy
def test_components_of_very_different_widths():
    p, loc, scale = np.array([0.3, 0.3, 0.4]), np.array([0, 3, 1e4]), np.array([100, 1e-6, 1e-2])
    xs = [-1e7, 0, 3, 3 + 1e-6, 5000, 1e4, 1e9]
    cuts = (loc + scale * np.linspace(-40, 40, 81)[:, None]).ravel()
    for family, frozen in (D.Logistic, stats.logistic), (D.Normal, stats.norm):
        each = frozen(loc, scale)
        tails = [lambda t, f=f: f(t[..., None]) @ p for f in (each.cdf, each.sf)]
        expected = [integral(*tails, x, cuts) for x in xs]
        same = D.MixtureSameFamily(D.Categorical(p), family(loc, scale))
        listed = D.Mixture(D.Categorical(logit=np.log(p)), list(map(family, loc, scale)))
        assert_allclose([host(d.crps(xs)) for d in (same, listed)], [expected] * 2, 1e-9)


def mixed(family):
    def make(a, b):
        return D.MixtureSameFamily(D.Categorical(logit=F.stack([a, b])), family(F.stack([a, b])))

    return make


MOVING = {
    "censored": lambda a, b: D.Censored(D.Normal(a, 1), a - b, b),
    "truncated": lambda a, b: D.Truncated(D.Logistic(0, b), -a, b),
    "inflated": lambda a, b: D.ZeroInflated(D.Gamma(2, b), a),
    "normals": mixed(lambda v: D.Normal(v, v)),
    "uniforms": mixed(lambda v: D.Uniform(v, 3 * v)),
    "points": mixed(D.Delta),
    "shifted": lambda a, b: D.TransformedDistribution(D.Exponential(b), T.Affine(a, -b)),
    "scaled counts": lambda a, b: D.TransformedDistribution(D.Binomial(4, a), T.Affine(a, b)),
    "bins": lambda a, b: D.Discretized(D.Normal(a, 1), b),
    "folded": lambda a, b: D.TransformedDistribution(D.Uniform(-a, b), T.Abs()),
    "angles": D.VonMises,
    "squashed": lambda a, b: D.TanhNormal(a, b, -b, 2 * b),
}


@on_numpy
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n == "angles")) for n in MOVING]
)
def test_two_derivatives_where_atoms_and_ends_move(name):
    def along(step):
        """The score and two derivatives, on a line through the parameters and the data."""
        t = leaf(step, "d")
        x = np.array([-7, -0.21, 0.77, 1.63, 9.1]) + t * np.array([1, -2, 0.5, 3, -1])
        score = F.sum(MOVING[name](0.4 + t, 1.1 - 0.3 * t).crps(x))
        (slope,) = chainer.grad([score], [t], enable_double_backprop=True)
        return np.array([score.item(), slope.item(), 0 if step else slopes(slope, t)[0]])

    assert_allclose(along(0)[1:], (along(1e-4) - along(-1e-4))[:2] / 2e-4, 1e-5, 1e-6)


def check_stack(base, layers, value, dtype):
    make, model_at = stack(base, layers, value)
    t, model = leaf(value, dtype), model_at(value)
    xs = [-1e3, *(model.icdf(q) for q in (0.0123457, 0.5772157)), 0.123, 1e3]

    def expected(m):
        cuts = np.concatenate([m.atoms, m.edges])
        return np.array([integral(m.cdf, lambda t: 1 - m.cdf(t), x, cuts) for x in xs])

    tolerance = 1e-6 if dtype is np.float64 else 1e-4
    score = make(t).crps(np.array(xs, dtype))
    assert score.dtype == dtype
    if sum(name == "bend" and u < 0.5 for name, u, _ in layers) > 1 and np.isinf(host(score)).all():
        # It diverges further out than the model looks.
        assert np.isinf(host(make(t).icdf([0.0, 1.0]))).any()
        return
    assert_allclose(host(score), expected(model), tolerance, tolerance)
    change = (expected(model_at(value + 1e-5)) - expected(model_at(value - 1e-5))).sum() / 2e-5
    assert_allclose(slopes(score, t)[0], change, 100 * tolerance, 100 * tolerance)


SHARES = st.integers(0, 99).map(lambda n: n / 100 + 0.005)
STACKS = given(
    st.sampled_from(list(BASES)),
    st.lists(st.tuples(st.sampled_from(list(LAYERS)), SHARES, SHARES), min_size=1, max_size=3),
    st.sampled_from([0.375, 0.6875]),
    st.sampled_from([np.float32, np.float64]),
)


@on_numpy
@settings(max_examples=8, phases=[Phase.generate])
@STACKS
def test_a_few_stacks(base, layers, value, dtype):
    check_stack(base, layers, value, dtype)


@on_numpy
@pytest.mark.exhaustive
@settings(max_examples=40, phases=[Phase.generate])
@STACKS
def test_many_stacks(base, layers, value, dtype):
    check_stack(base, layers, value, dtype)


class Fall(T.Transform):
    """A user's map, which does not say that it falls."""

    def forward_and_log_det(self, x):
        return 1 - 2 * x, 0 * x + np.log(2)

    def inverse_and_log_det(self, y):
        return (1 - y) / 2, 0 * y - np.log(2)


@on_numpy
@pytest.mark.parametrize(
    ("maps", "frozen"),
    [
        ([T.Abs()], stats.foldnorm(0.5)),
        ([T.Affine(0, 2), T.Abs(), T.Affine(1, 3)], stats.foldnorm(0.5, 1, 6)),
        ([Fall()], stats.norm(0, 2)),
    ],
)
@pytest.mark.parametrize(("dtype", "rtol"), [("d", 1e-9), ("f", 2e-6)])
def test_maps_that_fold_or_state_no_direction(maps, frozen, dtype, rtol):
    score = D.TransformedDistribution(D.Normal(leaf(0.5, dtype), 1), maps).crps(X)
    assert score.dtype == dtype
    assert_allclose(host(score), expected_of(frozen, X), rtol)


@on_numpy
@pytest.mark.parametrize(
    "kappa", [2, *(pytest.param(k, marks=pytest.mark.exhaustive) for k in (0, 400))]
)
def test_angles_are_scored_by_their_distance_round_the_circle(kappa):
    orders = np.arange(1, 200001, 2)
    ratios = special.ive(orders, kappa) / special.ive(0, kappa)
    xs, locs, p = np.array([-9, -3, 0, 0.7, 3.1, 8]), np.array([0.7, 9.5]), np.array([0.25, 0.75])

    def expected(moments):
        """From the Fourier series of the distance."""
        near = (np.exp(-1j * orders * xs[:, None]) * moments).real
        return np.pi / 4 - 4 / np.pi * (near - abs(moments) ** 2 / 2) @ (1 / orders**2.0)

    moments = ratios * np.exp(1j * orders * locs[:, None])
    d = D.VonMises(locs, kappa)
    assert_allclose(host(d.crps(xs[:, None])).T, list(map(expected, moments)), 1e-8)
    mixture = D.MixtureSameFamily(D.Categorical(p), d)
    assert_allclose(host(mixture.crps(xs)), expected(p @ moments), 1e-8)


@on_numpy
def test_independent_sums_and_masked_leaves_out():
    loc, x = leaf([[0, 1, 2], [3, 4, 5]], "d"), np.array([0.5, np.nan, -1])
    for family in D.Normal, lambda loc, scale: D.Truncated(D.Normal(loc, scale), -2):
        each = host(family(loc, 2).crps(x))
        score = D.Independent(D.Masked(family(loc, 2), x == x), 1).crps(x)
        assert_allclose(host(score), np.nansum(each, axis=1))
        assert (slopes(score, loc)[0] != 0).tolist() == [[True, False, True]] * 2
    inside = D.Censored(D.Masked(D.Normal(loc, 2), x == x), -2).crps(x)
    assert_allclose(host(inside), np.nan_to_num(host(D.Censored(D.Normal(loc, 2), -2).crps(x))))


@on_numpy
def test_bad_parameters_and_a_scale_of_zero():
    scale = [1, 0, -1]
    for family in D.Normal, D.Laplace, D.Cauchy:
        d = family(2, scale, validate_args=False)
        for score in d.crps(0.5), by_quadrature(d, 0.5):
            assert_allclose(host(score), [family(2, 1).crps(0.5).item(), 1.5, np.nan])
    counts = D.Binomial(3, [0.5, 2], validate_args=False).crps([[1], [np.nan], [INF]])
    assert np.isnan(host(counts)).tolist() == [[False, True], [True, True], [False, True]]
    assert D.Binomial(3, np.zeros(0)).crps(1).shape == (0,)


@on_numpy
def test_only_the_result_is_rounded():
    with chainer.using_config("dtype", np.dtype("float32")):
        x, d = np.array(1e6 + 0.02), D.Normal(1e6, 0.01)
        expected = expected_of(stats.norm(0, 0.01), [0.02])[0]
        for score in d.crps(x), D.Truncated(d, 0).crps(x):
            assert (score.dtype, score.item()) == ("f", pytest.approx(expected, rel=1e-6))
    assert D.Binomial(3, np.float16([0.5])).crps([2]).dtype == np.float16


class Lomax(chainprob.Distribution):
    """Its upper tail is only ``1 - cdf``."""

    domain = chainprob.constraints.positive

    def __init__(self, power):
        self.power = power

    def sample_n(self, n):
        return np.random.pareto(self.power.array, (n, *self.power.shape)).astype(self.power.dtype)

    def log_prob(self, x):
        return F.log(self.power) - (self.power + 1) * F.log1p(x)

    def cdf(self, x):
        return 1 - F.exp(-self.power * F.log1p(x))


@on_numpy
@pytest.mark.parametrize(("dtype", "rtol"), [("d", 1e-5), ("f", 1e-3)])
def test_a_users_class_needs_only_a_cdf(dtype, rtol):
    power = leaf([0.4, 0.8, 1, 5], dtype)
    expected = D.Pareto(1, power).crps(3)
    score = Lomax(power).crps(2)
    assert_allclose(host(score), host(expected), rtol)
    assert_allclose(slopes(score, power), slopes(expected, power), 10 * rtol)
    view = pickle.loads(pickle.dumps(Lomax(power)[[3, 2]]))
    assert_allclose(host(view.crps([[2]])), [host(expected)[[3, 2]]], rtol)


@on_numpy
def test_chainers_own_families():
    d = D.Independent(chainer.distributions.Normal(np.ones(7), np.full(7, 2.0)), 1)
    assert d.crps(X).item() == pytest.approx(sum(expected_of(stats.norm(1, 2), X)))


def test_under_jit():
    def closed(loc, x):
        mixture = D.MixtureSameFamily(D.Categorical(logit=loc), D.Normal(loc, 1))
        return D.Normal(loc, 2).crps(x), mixture.crps(x)

    calls = [(leaf([a, 1], "d"), leaf([b, 0.5], "d")) for a, b in ((0.1, 2), (3, -1))]
    assert not in_python(check_like_eager(closed, *calls))
    searching = check_like_eager(lambda a, x: D.Truncated(D.Normal(a, 1), 0).crps(x), *calls)
    assert in_python(searching)
