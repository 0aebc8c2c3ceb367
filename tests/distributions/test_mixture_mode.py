"""The global mode of mixtures of scalars, against dense grids and finite differences."""

import chainer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.recorded import check_like_eager


@pytest.fixture(autouse=True)
def _on_numpy():
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        yield


def mixed(p, components):
    kind = D.Mixture if isinstance(components, list) else D.MixtureSameFamily
    return kind(D.Categorical(np.array(p)), components)


@settings(max_examples=6)
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 3, 8]))
def test_no_point_of_a_dense_grid_is_higher(seed, count):
    rng = np.random.default_rng(seed)
    loc, scale = rng.normal(0, 2, (40, count)), np.exp(rng.normal(-0.5, 0.7, (40, count)))
    p = scale * rng.uniform(0.9, 1.1, scale.shape)  # so that the peaks nearly tie
    p /= p.sum(1, keepdims=True)
    for family, frozen in (D.Normal, stats.norm), (D.Cauchy, stats.cauchy):
        mode = mixed(p, family(loc, scale)).mode.array
        grid = (loc.T + scale.T * np.linspace(-2, 2, 201)[:, None, None]).reshape(-1, 40)
        heights = (p * frozen.pdf(np.vstack([mode, grid])[..., None], loc, scale)).sum(-1)
        assert (heights[0] >= heights[1:].max(0) * (1 - 1e-13)).all()


def test_counts_against_enumeration():
    rng = np.random.default_rng(0)
    lam, p = np.exp(rng.uniform(-2, 5, (60, 3))), rng.dirichlet([1, 1, 1], 60)
    masses = (p * stats.poisson.pmf(np.arange(300)[:, None, None], lam)).sum(-1)
    check_equivalent(mixed(p, D.Poisson(lam)).mode, masses.argmax(0).astype(float), rtol=0)
    table = rng.dirichlet(np.full(200, 5), (60, 3))
    mode = mixed(p, D.Categorical(table)).mode
    assert mode.dtype == np.int64
    assert (mode.array == (p[..., None] * table).sum(1).argmax(1)).all()


@pytest.mark.parametrize(
    ("p", "components", "expected"),
    [
        ([0.5, 0.5], lambda: D.Normal([-0.9, 0.9], 1), 0),  # between the two
        ([1 / 4, 1 / 4, 1 / 2], lambda: D.Normal([0, 0.5, 9], [1, 1, 1.04]), 0.25),
        ([1 - 1e-6, 1e-6], lambda: D.Normal([0, 3], [1, 1e-9]), 3),  # a needle
        ([1.0, 0.0], lambda: D.Normal([0, 3], [1, 1e-9]), 0),
        ([0.4, 0.6], lambda: D.Normal([-1e200, 1e200], 1e190), 1e200),
        ([0.5, 0.5], lambda: [D.Normal(0, 1), D.Uniform(1, 2)], 1),  # an edge
        ([0.5, 0.5], lambda: [D.Normal(3, 1), D.Laplace(2, 1)], 2),  # a kink
        ([0.99, 0.01], lambda: D.Gamma([5, 0.5], 1), 0),  # a pole
        ([0.9, 0.09, 0.01], lambda: [D.Normal(0, 1e-3), D.Delta(2), D.Delta(1)], 2),
        ([1.0, 0.0], lambda: [D.Normal(1, 1), D.Delta(2)], 1),
        ([0.5, 0.5], lambda: D.ZeroInflated(D.Normal([4, 5], 1), 1e-3), 0),
        ([0.5, 0.5], lambda: D.Discretized(D.Normal([1, 2], 1), width=0.25), 1.5),
        ([0.5, 0.5], lambda: D.Poisson([1e9 + 0.5, 3e9]), 1e9),
        ([0.5, 0.5], lambda: D.Truncated(D.Normal([1, 2], 1), low=0.5, high=2.5), 1.5),
        ([0.5, 0.5], lambda: D.VonMises([3, -2.9], 4), 0.05 - np.pi),
        ([0.5, 0.5], lambda: D.TanhNormal([-0.1, 0.1], 0.3), 0),
    ],
)
def test_known_modes(p, components, expected):
    with chainer.using_config("dtype", np.dtype("float64")):
        assert mixed(p, components()).mode.item() == pytest.approx(expected, rel=1e-12, abs=1e-13)


def test_gradients_at_a_smooth_peak():
    def mode(logit, loc, scale):
        return D.MixtureSameFamily(D.Categorical(logit=logit), D.Normal(loc, scale)).mode

    check_grads(mode, np.array([0.2, -0.1]), np.array([0, 1.1]), np.array([0.8, 1]), order=3)


def test_a_corner_moves_with_its_own_component():
    a, b = leaf([0, 3], "d"), leaf([1, 1], "d")
    mode = mixed([0.5, 0.5], [D.Normal(a, 1), D.Uniform(b, b + 1)]).mode
    check_equivalent([mode, *slopes(mode, a, b)], [np.array([1.0, 2]), 0 * a, b])
    a, b = leaf(1, "d"), leaf(1, "d")
    assert slopes(mixed([0.5, 0.5], [D.Normal(a, 1), D.Laplace(b, 1)]).mode, a, b) == [0, 1]
    assert slopes(mixed([0.5, 0.5], [D.Normal(a, 1), D.Delta(b)]).mode, a, b) == [0, 1]
    unknown = mixed([0.5, 0.5], [D.Normal(0, 1), D.Truncated(D.Laplace(b, 0.2), -3, 3)]).mode
    assert unknown.item() == pytest.approx(1, abs=1e-11)
    assert np.isnan(slopes(unknown, b)[0])


@pytest.mark.exhaustive
def test_it_is_recorded():
    def mode(logit, loc):
        return D.MixtureSameFamily(D.Categorical(logit=logit), D.Normal(loc, 1)).mode

    with chainer.using_config("chainprob_cpu_backend", "compiled"):
        check_like_eager(mode, *[(leaf([0, w]), leaf([0, 3])) for w in (-1, 1)])


@pytest.mark.exhaustive
def test_corners_and_atoms_on_a_gpu(gpu):
    loc, mixing = leaf([0, 3], "d", gpu), D.Categorical([0.5, 0.5])
    assert host(D.Mixture(mixing, [D.Normal(loc, 1), D.Uniform(1, 2)]).mode).tolist() == [1, 2]
    assert host(D.MixtureSameFamily(mixing, D.Poisson(loc + 3.5)).mode) == 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_peak_against_an_open_bound_stays_inside(dtype):
    dist = D.MixtureSameFamily(D.Categorical([0.5, 0.5]), D.TanhNormal(leaf([-1, 2], dtype), 4))
    assert dist.mode.item() == np.nextafter(np.ones((), dtype), np.zeros((), dtype))


def test_a_class_that_only_draws_and_scores():
    class Bell(chainprob.Distribution):
        def __init__(self, loc):
            self.loc = loc

        def sample_n(self, n):
            return self.loc + np.random.normal(size=n)

        def log_prob(self, x):
            return -0.5 * ((x - self.loc) ** 2 + np.log(2 * np.pi))

    a, b = leaf(0, "d"), leaf(1, "d")
    mode = mixed([0.5, 0.5], [Bell(a), Bell(b)]).mode
    assert [mode.item(), *slopes(mode, a, b)] == pytest.approx([0.5, 0.5, 0.5])
    assert mixed([0.5, 0.5], [Bell(a), D.Uniform(1, 2)]).mode.item() == 1


def test_vectors_have_none():
    with pytest.raises(NotImplementedError, match="mode only for scalar events"):
        _ = mixed([0.5, 0.5], D.Independent(D.Normal(np.eye(2), 1), 1)).mode
