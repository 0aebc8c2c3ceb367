"""TransformedDistribution against SciPy, quadrature and enumeration."""

import copy
import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import special, stats

import chainprob
import chainprob.distributions as D
from chainprob import transforms as T
from chainprob.testing import check_distribution, check_equivalent, check_grads

from support import host, leaf, slopes

Transformed = D.TransformedDistribution
ZERO, ONE = np.zeros(()), np.ones(())
TAILS = {
    "cdf": "cdf",
    "log_cdf": "logcdf",
    "survival_function": "sf",
    "log_survival_function": "logsf",
}


def normals(*shape):
    return D.Independent(D.Normal(np.full(shape, 0.2), 0.5), len(shape))


class Laplace(chainprob.Distribution):
    """A user's class, with Chainer's functions and no declared support."""

    def __init__(self, loc):
        self.loc = chainer.as_variable(loc)

    def sample_n(self, n):
        return self.loc + np.random.laplace(size=(n, *self.loc.shape))

    def log_prob(self, x):
        return -F.absolute(x - self.loc) - np.log(2)


class Die(chainprob.Distribution):
    def sample_n(self, n):
        return np.random.randint(1, 7, n).astype(np.float32)

    def log_prob(self, x):
        return chainer.as_variable(np.where(np.isin(host(x), range(1, 7)), -np.log(6), -np.inf))


class LearntExp(chainer.Link, T.Transform):
    """A user's transform, whose inverse gives NaN and a warning below 0."""

    codomain = chainprob.constraints.positive

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.shift = chainer.Parameter(np.array(0.5))

    def forward(self, x):
        return F.exp(x + self.shift)

    def inverse(self, y):
        return F.log(y) - self.shift

    def log_det_jacobian(self, x):
        return x + self.shift


MONOTONE = {
    "log-normal": (
        Transformed(D.Normal(ONE, 0.5), [[T.Exp()], T.Affine(-1, 2)]),
        stats.lognorm(0.5, -1, 2 * np.e),
    ),
    "inverse gamma": (Transformed(D.Gamma(3 * ONE, 1), T.Power(-1)), stats.invgamma(3)),
    "Gumbel": (
        Transformed(D.Exponential(ONE), [T.Exp().inv, T.Affine(1, -2)]),
        stats.gumbel_r(1, 2),
    ),
    "log-uniform": (Transformed(D.Uniform(ZERO, 2), T.Exp()), stats.loguniform(1, np.e**2)),
    "Johnson": (Transformed(D.Normal(ONE, 0.5), T.Sigmoid()), stats.johnsonsb(-2, 2)),
    "nested": (
        Transformed(Transformed(D.Normal(ZERO, 1), T.Cdf(D.Normal(0, 1))), T.Cdf(D.Beta(2, 3)).inv),
        stats.beta(2, 3),
    ),
    "Chainer's": (
        Transformed(chainer.distributions.Exponential(ONE), T.Power(0.5)),
        stats.weibull_min(2),
    ),
}


@pytest.mark.parametrize(("dist", "reference"), MONOTONE.values(), ids=MONOTONE)
def test_monotone_maps_match_scipy(dist, reference):
    q = np.array([0.001, 0.3, 0.9])
    x = np.array([*reference.ppf(q), -np.inf, np.inf, *np.add(reference.support(), [-1, 1])])
    check_equivalent(dist.icdf(q), x[:3], rtol=1e-8)
    check_equivalent(dist.log_prob(x), np.append(reference.logpdf(x[:3]), [-np.inf] * 4), 1e-8)
    for ours, theirs in TAILS.items():
        check_equivalent(getattr(dist, ours)(x), getattr(reference, theirs)(x), 1e-8, name=ours)
        assert np.isnan(getattr(dist, ours)(np.nan).item())
    check_equivalent([dist.domain.low, dist.domain.high], list(reference.support()))
    assert np.isnan(dist.log_prob(np.nan).item())


def test_members_of_a_batch_may_fall_or_rise():
    def tails(x, loc, scale):
        dist = Transformed(D.Normal(loc, 1), [T.Exp(), T.Affine(0, scale)])
        return dist.cdf(x), dist.log_survival_function(x), dist.icdf(0.2), dist.log_prob(x)

    x, scale, lognormal = np.array([3.0, -3]), np.array([2.0, -2]), stats.lognorm(1, scale=2)
    expected = (
        [lognormal.cdf(3), lognormal.sf(3)],
        [lognormal.logsf(3), lognormal.logcdf(3)],
        [lognormal.ppf(0.2), -lognormal.ppf(0.8)],
        [lognormal.logpdf(3)] * 2,
    )
    check_equivalent(tails(x, ZERO, scale), tuple(map(np.array, expected)), rtol=1e-10)
    check_grads(tails, x, ZERO, scale)


@pytest.mark.parametrize(
    ("transform", "place", "span"),
    [
        (T.StickBreaking(), lambda a, b: [a, (1 - a) * b, (1 - a) * (1 - b)], lambda a, b: 1 - a),
        (T.Ordered(), lambda a, b: [8 * a - 4, 8 * a - 4 + 14 * b], lambda a, b: 8 * 14),
        (
            [T.Permute([1, 0]), T.Stack([T.Sigmoid(), T.Tanh()])],
            lambda a, b: [a, 2 * b - 1],
            lambda a, b: 2,
        ),
    ],
    ids=["simplex", "ordered", "box"],
)
def test_vector_densities_integrate_to_one(transform, place, span):
    nodes, weights = special.roots_sh_legendre(90)
    a, b = np.meshgrid(nodes, nodes)
    density = host(Transformed(normals(2), transform).prob(np.stack(place(a, b), -1)))
    assert weights @ (density * span(a, b)) @ weights == pytest.approx(1, abs=2e-5)


def test_a_transformed_wishart_factor_is_the_wishart():
    wishart = D.Wishart(4, np.array([[2, 0.5], [0.5, 1]]))
    free = Transformed(wishart, T.PositiveDefinite().inv)
    check_distribution(free, samples=2000)
    back = Transformed(free, T.PositiveDefinite())
    x = np.array([[[1, 0.3], [0.3, 2]], [[1, 2], [2, 1]]])
    check_equivalent(back.log_prob(x), wishart.log_prob(x), rtol=1e-12)


def test_abs_adds_both_roots():
    x = np.array([-1, 0, 0.5, 3])
    folded = Transformed(D.Normal(ONE, 2), [T.Abs(), T.Affine(0, 3)])
    check_equivalent(folded.log_prob(x), stats.foldnorm(0.5, scale=6).logpdf(x), rtol=1e-12)
    sample, log_prob = folded.sample_and_log_prob(3)
    check_equivalent(log_prob, folded.log_prob(sample), rtol=0)
    lopsided = Transformed(D.Uniform(-3, 1), T.Abs())
    check_equivalent(lopsided.prob([0.5, 2, 4]), np.float32([0.5, 0.25, 0]))
    with pytest.raises(NotImplementedError, match="cdf"):
        folded.cdf(1)
    for transform in (T.Abs(), T.Softmax()):
        dist = Transformed(normals(2), transform)
        with pytest.raises(NotImplementedError, match=type(transform).__name__):
            dist.log_prob(dist.sample())


@pytest.mark.parametrize("scale", [0.1, -0.3])
def test_a_discrete_base_has_no_jacobian(scale):
    dist = Transformed(D.Binomial(9, 0.3), T.Affine(1, scale))
    order = slice(None, None, int(np.sign(scale)))
    x, mass = (
        np.float32(1 + scale * np.arange(10))[order],
        stats.binom(9, 0.3).pmf(range(10))[order],
    )
    check_equivalent(host(dist.prob(x)).astype(float), mass, rtol=1e-5)
    for at in (x, x + 0.05):
        check_equivalent(host(dist.cdf(at)).astype(float), mass.cumsum(), rtol=1e-5)
    check_equivalent(dist.icdf(mass.cumsum() - mass / 2), x, atol=1e-6)
    assert (host(dist.prob(x + 0.05)) == 0).all()
    assert dist.domain.check(x).all()
    assert not dist.domain.check(x + 0.05).any()
    sample, log_prob = dist.sample_and_log_prob(50)
    check_equivalent(log_prob, dist.log_prob(sample), rtol=0)
    check_equivalent(dist.entropy, dist.base.entropy)


def test_bases_from_elsewhere():
    dist = Transformed(Laplace(np.zeros(2)), T.Exp())
    check_equivalent(dist.log_prob(2), stats.loglaplace(1).logpdf([2, 2]))
    check_distribution(Transformed(Laplace(ZERO), T.Affine([0, 1], 2))[::-1], samples=2000)
    assert Transformed(Die(), T.Affine(0, 10)).prob([20, 25]).array == pytest.approx([1 / 6, 0])
    labels = Transformed(chainer.distributions.Categorical(np.array([0.25, 0.75])), T.Affine(5, 2))
    check_equivalent(labels.prob([5, 7, 9, 6]), np.array([0.25, 0.75, 0, 0]))


def test_outside_the_codomain_there_is_no_gradient_and_no_nan():
    loc, transform = leaf(0.3, float), LearntExp()
    dist = Transformed(Laplace(loc), transform)
    x = leaf([-1, 0, np.inf, 2], float)
    log_prob = dist.log_prob(x)
    assert (host(log_prob)[:3] == -np.inf).all()
    by_x, *others = slopes(log_prob, x, loc, transform.shift)
    check_equivalent([by_x, *others], [np.zeros(4), -ONE, -ONE], atol=1e-15)

    loc = leaf(np.zeros(3), float)
    bad = {
        T.StickBreaking(): [[0.5] * 4, [1.5, -0.5, 0, 0], [1, 0, 0, 0]],
        T.Ordered(): [[0, 0, 1], [2, 1, 0]],
        T.PositiveDefinite(): [[[1, 2], [2, 1]], [[1, 0], [0.5, 1]]],
        T.CorrCholesky(): [2 * np.eye(3)],
        T.Cat([T.Exp(), T.StickBreaking()], lengths=[1, 2]): [[-1, 0.2, 0.3, 0.5], [1, 1, 1, 1]],
    }
    for transform, points in bad.items():
        x = leaf(points, float)
        log_prob = Transformed(D.Independent(Laplace(loc), 1), transform).log_prob(x)
        assert (host(log_prob) == -np.inf).all()
        assert all((gradient == 0).all() for gradient in slopes(log_prob, x, loc))


def test_nan_data_gives_nan_and_a_zero_upstream_gradient_hides_it():
    loc, transform = leaf(0.3, float), LearntExp()
    log_prob = Transformed(Laplace(loc), transform).log_prob([np.nan, 2])
    assert np.isnan(host(log_prob)).tolist() == [True, False]
    check_equivalent(slopes(log_prob, loc, transform.shift, upstream=[0, 1]), [-ONE, -ONE])


def test_angles_are_scored_over_one_turn():
    degrees = Transformed(D.VonMises(ONE, 2), T.Affine(0, 180 / np.pi))
    density = host(degrees.prob(np.arange(-359.5, 360)))
    assert density.sum() == pytest.approx(1)
    with pytest.raises(NotImplementedError, match="circular"):
        degrees.cdf(0)


def test_wrappers_as_bases():
    gapped = D.MixtureSameFamily(D.Categorical([0.3, 0.7]), D.Uniform([0, 2], [1, 3]))
    dist = Transformed(gapped, T.Affine(1, -2))
    check_equivalent(dist.prob([0, -2, -4]), np.float32([0.15, 0, 0.35]))
    assert dist.domain.check([0, -2, -4]).tolist() == [True, False, True]
    bins = Transformed(D.Discretized(D.Normal(ZERO, 1), 0.5), T.Affine(0, -2))
    check_equivalent(bins.cdf([0, 0.5, 1]), stats.norm.cdf([0.25, 0.25, 0.75]))


def test_a_transform_with_no_sign_keeps_the_bounds_of_the_base():
    dist = Transformed(D.Uniform(ZERO, 1), LearntExp())
    assert np.isfinite(host(dist.log_prob([1, 2, 5]))).tolist() == [False, True, False]
    assert dist.domain.check(np.array([1.0, 2, 5])).tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_own_samples_score_finite(dtype):
    zero = np.zeros((), dtype)
    wide = D.Normal(zero, 100)
    for base, transforms in [
        (wide, T.Exp()),
        (wide, [T.Tanh(), T.Affine(3, 0.7)]),
        (wide, [T.Sigmoid(), T.Affine(-100, -1), T.Affine(0, 3)]),
        (wide, T.Cdf(D.Normal(0, 2))),  # from 362 deviations on, float16 cannot hold the score
        (D.Gamma(zero + 0.05, 1), T.Affine(100, 1)),
        (D.Uniform(zero + 0.1, 0.3), T.Affine(100, 3.3)),
        (D.Beta(zero + 0.02, 0.02), T.Sigmoid().inv),
        (D.Independent(wide.expand(5), 1), T.StickBreaking()),
    ]:
        dist = Transformed(base, transforms)
        x, log_prob = dist.sample_and_log_prob(300, np.random.default_rng(0))
        assert x.dtype == log_prob.dtype == dist.log_prob(x).dtype == dtype
        assert dist.domain.check(x).all(), dist
        assert np.isfinite(host(log_prob)).all(), dist
        assert np.isfinite(host(dist.log_prob(x))).all(), dist


def test_no_cache_changes_a_gradient():
    loc = leaf(0.5, float)
    dist = Transformed(D.Normal(loc, 1), T.Exp())
    x, log_prob = dist.sample_and_log_prob((), np.random.default_rng(0))
    # Along the path only the Jacobian moves. With the sample held, the score is all there is.
    for along in (log_prob, dist.log_prob(x), dist.log_prob(x * 1)):
        check_equivalent(slopes(along, loc), [-ONE])
    for held in (x.array, x.array.copy()):
        check_equivalent(slopes(dist.log_prob(held), loc), [np.log(x.array) - 0.5])


def test_parameters_broadcast_into_the_batch_with_independent_noise():
    for base in (D.Normal(ZERO, 1), chainer.distributions.Normal(ZERO, ONE), Laplace(ZERO)):
        dist = Transformed(base, T.Affine([0, 0], 1)).expand((2, 2))
        x = host(dist.sample(500, np.random.default_rng(0)))
        assert dist.log_prob(0).shape == dist.batch_shape == (2, 2)
        assert abs(np.corrcoef(x.reshape(500, 4).T) - np.eye(4)).max() < 0.15


@pytest.mark.parametrize("index", [1, (..., 0), ([1, 1, 0], slice(2)), None], ids=str)
def test_slices_follow_their_parameters(index):
    link = chainer.Link()
    with link.init_scope():
        link.loc = chainer.Parameter(np.arange(6.0).reshape(3, 2))
    scale = [[[1]], [[-2]]]
    dist = Transformed(normals(2), [T.Permute([1, 0]), T.Affine(link.loc, scale), T.Exp()])
    part = dist[index]
    part.log_prob([1, 2])
    link.loc.grad = np.ones((3, 2))
    chainer.optimizers.SGD(lr=1).setup(link).update()
    found, expected = part.log_prob([1, 2]), dist.log_prob([1, 2])[index]
    check_equivalent((found, slopes(found, link.loc)), (expected, slopes(expected, link.loc)))
    assert type(part) is Transformed
    assert part.sample().shape == (*expected.shape, 2)
    for twin in (copy.deepcopy(part), pickle.loads(pickle.dumps(part))):
        check_equivalent(twin.log_prob([1, 2]), found, rtol=0)
        assert repr(twin) == repr(part)


def test_affine_maps_have_moments():
    base = D.Independent(D.Gamma(np.array([2.0, 3]), 1), 1)
    dist = Transformed(base, [T.Permute([1, 0]), T.Affine(1, -2), T.Affine(0, [1, 4]).inv])
    entropy = stats.gamma([3, 2], scale=[2, 0.5]).entropy().sum()
    found = dist.mean, dist.mode, dist.variance, dist.entropy
    check_equivalent(found, tuple(map(np.array, ([-5, -0.75], [-3, -0.25], [12, 0.5], entropy))))
    with pytest.raises(NotImplementedError, match="mean only under affine"):
        _ = Transformed(base, T.Exp()).mean


def test_kl_under_shared_bijections():
    learnt = LearntExp()
    p, q = (Transformed(D.Normal(m, 1), [learnt, T.Affine([0, 1], 2)]) for m in (0, 3))
    check_equivalent(chainprob.kl_divergence(p, q), np.full(2, 4.5))
    for mine, theirs in [(T.Affine(0, 1), T.Affine(0, 2)), (learnt, LearntExp()), (T.Abs(),) * 2]:
        with pytest.raises(NotImplementedError, match="same bijections"):
            chainprob.kl_divergence(*(Transformed(D.Normal(0, 1), t) for t in (mine, theirs)))


def test_plain_numbers_adopt_the_arrays_beside_them():
    dist = Transformed(D.Normal(0.1, 1), T.Affine(np.zeros(1), 1))
    assert dist.mean.item() == 0.1
    assert dist.sample().dtype == dist.log_prob(np.arange(1)).dtype == np.float64
    assert Transformed(D.Normal(0, 1), T.Exp()).log_prob(ONE).dtype == np.float32
    assert list(dist.params) == ["loc", "scale", "transforms[0].loc"]


class Undeclared(T.Transform):
    def forward(self, x):
        return x + np.zeros(3, x.dtype)


@pytest.mark.parametrize(
    ("error", "message", "base", "transform"),
    [
        (ValueError, r"rank 1.*\(3,\).*\(\)", D.Normal([0] * 3, 1), T.StickBreaking()),
        (ValueError, r"event shape \(1,\) to \(3,\)", normals(1), T.Affine([0, 0, 0])),
        (ValueError, r"\(2,\).*\(3,\)", D.Normal([0, 0], 1), T.Affine([0, 0, 0])),
        (ValueError, "non-negative.*Normal gives", D.Normal(0, 1), T.Power(2)),
        (ValueError, "Affine.* gives", D.Gamma(1, 1), [T.Affine([0, -1]), T.Exp().inv]),
        (ValueError, r"simplex.*\(2,\)", D.Dirichlet([1, 1]), T.Affine(0, 2)),
        (ValueError, "point mass on a", D.Independent(D.Delta([1]), 1), T.Exp()),
        (ValueError, "point mass on a", D.Censored(D.Normal(0, 1), 1), T.Abs()),
        (ValueError, "no finite value", D.ZeroInflated(D.Gamma(1, 1), 0.5), T.Exp().inv),
        (ValueError, "forward_shape", D.Normal(0, 1), Undeclared()),
        (TypeError, "float32.*float64", D.Normal(np.float32([0]), 1), T.Affine(ZERO)),
        (TypeError, "takes transforms", D.Normal(0, 1), F.exp),
        (TypeError, "must be a distribution", ZERO, T.Exp()),
    ],
)
def test_bad_input(error, message, base, transform):
    with pytest.raises(error, match=message):
        Transformed(base, transform).sample()


def test_data_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"shape \(2,\), but the event shape is \(3,\)"):
        Transformed(normals(2), T.StickBreaking()).log_prob([0.5, 0.5])


def test_follows_a_transform_to_the_gpu_and_never_waits(gpu):
    link = chainer.Link()
    with link.init_scope():
        link.scale = chainer.Parameter(np.array([2.0, -3]))
    dist = Transformed(D.Normal(0, 1), [T.Exp(), T.Affine(1, link.scale)])
    x = np.array([[2.0], [0]])
    expected = dist.log_prob(x)
    expected = expected, slopes(expected, link.scale)
    link.to_device(gpu)
    counts, x = getattr(gpu.xp, "counts", {}), gpu.send(x)
    counts.clear()
    found = dist.log_prob(x)
    assert not counts.get("syncs")
    check_equivalent((found, slopes(found, link.scale)), expected, rtol=1e-10)
