"""The implicit gradients of mixtures' draws, against quantiles that SciPy finds."""

import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from scipy import optimize, special, stats

import chainprob.distributions as D
from chainprob import estimators, transforms
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.families.squashed import Squashed
from support.recorded import check_like_eager, in_python

numpy_only = pytest.mark.parametrize("cpu", ["numpy"], indirect=True)


def rng():
    return np.random.default_rng(0)


def same(family, ndim=0):
    def make(w, a, b):
        parts = D.Independent(family(a, b), ndim) if ndim else family(a, b)
        return D.MixtureSameFamily(D.Categorical(logit=w), parts)

    return make


def each(frozen):
    return lambda a, b: list(map(frozen, a, b))


class Angle:
    """SciPy's von Mises, with its cdf counted from -pi."""

    def __init__(self, loc, concentration):
        frozen = stats.vonmises(concentration, loc)
        self.pdf, self.cdf = frozen.pdf, lambda x: frozen.cdf(x) - frozen.cdf(-np.pi)


A, B = np.array([0.0, 1.2]), np.array([0.8, 1.5])
GRID = np.array([[0.0, 1, -0.5], [1, 0.3, 0.4]])
# The mixture, SciPy's components, the two parameters, and the range of a draw.
CASES = {
    "Normal": (same(D.Normal), each(stats.norm), A, B, (-20, 20)),
    "vector": (same(D.Normal, 1), each(stats.norm), GRID, 1 + GRID[::-1] / 2, (-20, 20)),
    "Gamma": (same(D.Gamma), each(lambda k, t: stats.gamma(k, 0, t)), A + 1, B, (1e-9, 60)),
    "TanhNormal vector": (
        same(D.TanhNormal, 1),
        each(lambda loc, scale: Squashed(stats.norm(2 * loc, 2 * scale), -1, 1)),
        GRID,
        0.6 + GRID[::-1] / 5,
        (-1 + 1e-9, 1 - 1e-9),
    ),
    "Uniform": (
        same(lambda a, b: D.Uniform(loc=a, scale=b)),
        each(stats.uniform),
        A,
        B + 1,
        (-1, 5),
    ),
    "VonMises": (same(D.VonMises), each(Angle), 2.5 * A, B, (-np.pi, np.pi)),
    "two families": (
        lambda w, a, b: D.Mixture(
            D.Categorical(F.softmax(w, 0)), [D.Normal(a[0], b[0]), D.Uniform(loc=a[1], scale=b[1])]
        ),
        lambda a, b: [stats.norm(a[0], b[0]), stats.uniform(a[1], b[1])],
        A,
        B,
        (-20, 20),
    ),
    "two families of vectors": (
        lambda w, a, b: D.Mixture(
            D.Categorical(logit=w),
            [
                D.Independent(chainer.distributions.Normal(a[0], b[0]), 1),
                D.Independent(D.Logistic(a[1], b[1]), 1),
            ],
        ),
        lambda a, b: [stats.norm(a[0], b[0]), stats.logistic(a[1], b[1])],
        GRID,
        1 + GRID[::-1] / 2,
        (-40, 40),
    ),
}


def conditional_cdf(frozen, w, x, entry):
    weights = special.softmax(w) * [np.prod(np.atleast_1d(f.pdf(x))[:entry]) for f in frozen]
    return weights @ [np.atleast_1d(f.cdf(x))[entry] for f in frozen] / weights.sum()


def moved_draw(reference, x, before, after, bracket):
    """The point whose conditional cdfs under ``after`` are those of ``x`` under ``before``."""
    y, old, new = np.atleast_1d(x).copy(), reference(*before[1:]), reference(*after[1:])
    for entry in range(y.size):
        level = conditional_cdf(old, before[0], x, entry)

        def miss(value, entry=entry, level=level):
            y[entry] = value
            return conditional_cdf(new, after[0], y, entry) - level

        y[entry] = optimize.brentq(miss, *bracket, xtol=1e-15, rtol=1e-15)
    return y


@numpy_only
@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(when=lambda name: name in ("vector", "TanhNormal vector", "two families"))
def test_two_derivatives_are_those_of_the_quantiles(name, cpu):
    make, reference, *start, bracket = CASES[name]
    start = [np.array([0.3, -0.2]), *start]
    direction, t = (
        [rng().uniform(0.3, 1, (4, *x.shape))[i] for i, x in enumerate(start)],
        leaf(0, "d"),
    )
    direction[0] *= [1, -1]
    dist = make(*(x + t * v for x, v in zip(start, direction, strict=True)))
    draws = dist.rsample(3, rng())
    check_equivalent(draws, dist.sample(3, rng()), rtol=1e-12)
    for x in draws:
        mix = np.arange(1.0, x.size + 1)
        (first,) = chainer.grad([F.sum(F.flatten(x) * mix)], [t], enable_double_backprop=True)
        low, middle, high = (
            mix @ moved_draw(reference, x.array, start, after, bracket)
            for h in (-1e-4, 0, 1e-4)
            for after in [[x + h * v for x, v in zip(start, direction, strict=True)]]
        )
        assert first.item() == pytest.approx((high - low) / 2e-4, rel=1e-6, abs=1e-6)
        second = (high - 2 * middle + low) / 1e-8
        assert slopes(first, t)[0] == pytest.approx(second, rel=1e-4, abs=1e-4)


@numpy_only
def test_the_third_derivative_is_that_of_icdf(cpu):
    t = leaf(0, "d")
    dist = same(D.Normal)(t * A, A + t * B, B + t)
    draw = dist.rsample(rng=rng())
    both = draw, dist.icdf(dist.cdf(draw.array).array)
    for _ in range(3):
        both = [chainer.grad([y], [t], enable_double_backprop=True)[0] for y in both]
        check_equivalent(*both, rtol=1e-9)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.quick(when=lambda cpu, dtype: (cpu, dtype) == ("numpy", "float32"))
def test_the_mean_gradient_is_unbiased(cpu, dtype):
    count, cross = 20000, (GRID[:, 0] * GRID[:, 2])
    w, a = (leaf(np.broadcast_to(x, (count, *x.shape)), dtype) for x in (A, GRID))
    x = same(D.Normal, 1)(w, a, 1).rsample(rng=rng())
    assert (x.dtype, x.shape) == (dtype, (count, 3))
    by_w, by_a = slopes(x[:, 0] * x[:, 2], w, a)
    p = special.softmax(A)
    expected = p * (cross - p @ cross), p[:, None] * GRID[:, ::-1] * [1, 0, 1]
    for found, wanted in zip((by_w, by_a), expected, strict=True):
        assert (abs(found.mean(0) - wanted) < 4 * found.std(0) / count**0.5).all()


@pytest.mark.exhaustive
def test_nothing_waits_for_the_device(double):
    w, a = leaf(A, device=double), leaf(GRID, device=double)
    double.xp.counts.clear()
    x = same(D.Normal, 1)(w, a, 1).rsample(2)
    x.grad = double.xp.ones_like(x.array)
    x.backward()
    assert double.xp.counts["syncs"] == 0
    check_equivalent(host(a.grad).sum(0), np.float32([2, 2, 2]), rtol=1e-5)  # a common shift


@numpy_only
def test_draws_that_saturate_keep_their_gradients(cpu):
    w, a = leaf([0, 0]), leaf([14, 15])
    x = same(D.TanhNormal)(w, a, 1).rsample(5, rng())
    wide = leaf([0, 0], "d"), leaf([14, 15], "d")
    u = D.MixtureSameFamily(D.Categorical(logit=w), D.Normal(a, 1)).sample(5, rng()).array
    free = same(D.Normal)(*wide, 1)
    u = free.icdf(free.cdf(u.astype("d")).array)
    assert (host(x) < 1).all()
    check_equivalent(slopes(x, w, a), slopes(u, *wide, upstream=np.cosh(u.array) ** -2), rtol=1e-4)


@numpy_only
def test_a_weight_of_zero_has_its_gradient_and_a_masked_one_none(cpu):
    p, logit = leaf([1, 0], "d"), leaf([0, 0], "d")
    x = D.MixtureSameFamily(D.Categorical(p), D.Normal(A, 1)).rsample(rng=rng())
    gain = (stats.norm.cdf(x.item()) - stats.norm.cdf(x.item(), A[1])) / stats.norm.pdf(x.item())
    check_equivalent(slopes(x, p), [np.array([0, gain])], atol=1e-15)
    loc, mixing = leaf(A, "d"), D.Categorical(logit=logit, mask=[0, 1])
    x = D.MixtureSameFamily(mixing, D.Normal(loc, 1)).rsample(rng=rng())
    check_equivalent(slopes(x, logit, loc), [np.zeros(2), np.array([0.0, 1])], atol=1e-15)


@numpy_only
def test_through_wrappers_and_a_pickle(cpu):
    w = leaf(A, "d")
    dist = same(D.Normal)(w, GRID.T, 1)
    expected = slopes(dist.rsample(4, rng()), w)[0]
    for factor, other in [
        (1, D.Independent(dist, 1)),
        (1, D.Masked(dist, True)),
        (1, D.Censored(dist, low=-50)),
        (3, D.TransformedDistribution(D.Independent(dist, 1), transforms.Affine(0, 3))),
    ]:
        check_equivalent(slopes(other.rsample(4, rng()), w)[0], factor * expected)
        assert not other.has_rsample
        assert not other.sample().requires_grad
    twin = pickle.loads(pickle.dumps(dist))
    check_equivalent(slopes(twin.rsample(4, rng()), twin.mixing.logit)[0], expected)
    with pytest.raises(NotImplementedError, match="pathwise"):
        D.ZeroInflated(dist, 0.5).rsample()
    assert dist[:0].rsample(2).shape == (2, 0)


@pytest.mark.parametrize("name", ["Normal", "TanhNormal vector", "two families"])
@pytest.mark.quick(when=lambda name: name == "Normal")
def test_it_is_recorded(name):
    make, _, a, b, _ = CASES[name]
    calls = [[leaf(x * k) for x in (A, a, b)] for k in (1, 0.7)]
    assert in_python(check_like_eager(lambda *x: make(*x).rsample(4), *calls)) == []


@numpy_only
def test_estimators_take_it_only_on_request(cpu):
    w = leaf(A, "d")
    dist = same(D.Normal)(w, A, B)

    def slope(gradient):
        return slopes(estimators.expectation(F.square, dist, 50, rng(), gradient=gradient), w)

    check_equivalent(slope("pathwise"), slopes(F.mean(dist.rsample(50, rng()) ** 2), w))
    check_equivalent(slope("auto"), slope("score"), rtol=0)
    stepped = CASES["two families"][0](w, A, B)
    with pytest.raises(NotImplementedError, match="supports differ"):
        estimators.monte_carlo_entropy(stepped, gradient="pathwise")


@numpy_only
@pytest.mark.parametrize(
    ("components", "reason"),
    [
        (lambda: D.Poisson([1, 2]), "its Poisson has point masses"),
        (lambda: D.Censored(D.Normal([0, 1], 1), 0), "its Censored has point masses"),
        (lambda: D.Dirichlet([[1, 2], [2, 1]]), "its Dirichlet is not a distribution of scalars"),
        (lambda: D.Masked(D.Normal([0, 1], 1), True), "is masked"),
        (lambda: D.Uniform([0, 2], [1, 3]), "supports leave a gap"),
        (lambda: D.Independent(D.Uniform([[0, 0], [0.5, 0]], 1), 1), "supports differ"),
    ],
)
def test_it_refuses_a_gradient_that_would_be_biased(components, reason, cpu):
    with pytest.raises(NotImplementedError, match=f"no pathwise gradient.*{reason}"):
        D.MixtureSameFamily(D.Categorical(logit=leaf([0, 0])), components()).rsample()


@numpy_only
def test_a_gap_spoils_only_the_weights_of_its_own_member(cpu):
    w, low = leaf([[0, 0], [0, 0]]), leaf([[0, 2], [0, 1]])
    parts = D.Uniform(loc=low, scale=1)
    x = D.MixtureSameFamily(D.Categorical(logit=w), parts, validate_args=False).rsample(9, rng())
    assert np.isfinite(x.array).all()
    assert np.isnan(slopes(x, w)[0]).tolist() == [[True, True], [False, False]]
    x = D.MixtureSameFamily(D.Categorical([0.5, 0.5]), parts).rsample(9, rng())
    check_equivalent(slopes(x, low)[0].sum(1), np.float32([9, 9]))
