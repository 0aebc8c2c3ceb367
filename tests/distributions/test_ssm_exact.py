"""Singular noises, diffuse, stationary and wide starts, and missing entries, against mpmath."""

import pickle

import chainer
import chainer.functions as F
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.state_space import DIGITS, Exact, exactly, rounded

Y = np.array([[1], [2.5], [2], [4.5], [5]])
ONE = D.GaussianNoise([[1]])


class Problem:
    """Random arrays, of which the first states are diffuse and the next stationary."""

    def __init__(self, seed, diffuse, stationary, known, m, ranks, steps=5):
        rng, n = np.random.default_rng(seed), diffuse + stationary + known
        self.kinds, self.known = {"diffuse": diffuse, "stationary": stationary}, known
        shapes = [(known,), (known, ranks[0]), (n, n), (n,), (n, ranks[1]), (steps, m, n)]
        self.arrays = [rng.uniform(-1, 1, shape) for shape in [*shapes, (m,), (m, ranks[2])]]
        own = slice(diffuse, diffuse + stationary)
        self.arrays[2][own, own] *= 0.45
        self.x, self.observed = rng.normal(size=(steps, m)), rng.random((steps, m)) < 0.8

    def model(self, arrays, steps=None, **options):
        loc, root, A, drift, G, C, offset, H = arrays
        initial = [block for block in self.kinds.items() if block[1]]
        initial += [D.GaussianNoise(root, loc)] * bool(self.known)
        w, v = D.GaussianNoise(G, drift), D.GaussianNoise(H, offset)
        return D.LinearGaussianSSM(initial, A, w, C, v, steps, **options)

    def exact(self, arrays=None, observed=None):
        observed = self.observed if observed is None else observed
        return Exact(arrays or self.arrays, self.x, observed, **self.kinds)


@st.composite
def problems(draw):
    sizes = draw(st.tuples(*[st.integers(0, 2)] * 3).filter(lambda sizes: 0 < sum(sizes) < 5))
    m = draw(st.integers(1, 2))
    noise = draw(st.integers(0, m))
    # Fewer noises than outputs would leave the data no density.
    ranks = draw(st.integers(m - noise, 2)), draw(st.integers(m - noise, 2)), noise
    return Problem(draw(st.integers(0, 10**6)), *sizes, min(m, noise + sum(sizes)), ranks)


def check_moments(found, expected, tolerance=1e-8):
    """Each mean and covariance to a share of its standard deviations, however small or large."""
    mean, covariance = (rounded(list(column)) for column in zip(*expected, strict=True))
    variance = covariance.diagonal(0, -2, -1)
    is_flat = np.isinf(variance)
    assert (np.isinf(host(found.variance)) == is_flat).all()
    size = np.sqrt(np.where(is_flat, 1, abs(variance))) + 1e-5 * abs(mean).max()
    assert (abs(host(found.mean) - mean) <= tolerance * (size + abs(mean))).all()
    proper = ~(is_flat[..., None] & is_flat[..., None, :])
    allowed = tolerance * (size[..., None] * size[..., None, :] + abs(covariance))
    assert (abs(host(found.covariance)[proper] - covariance[proper]) <= allowed[proper]).all()
    assert (host(found.covariance)[np.isinf(covariance)] == covariance[np.isinf(covariance)]).all()


def check_methods(model, x, observed, exact, tolerance=1e-8):
    gaps = {"observed": observed}
    check_equivalent(model.log_prob(x, **gaps), float(exact.log_prob), tolerance, tolerance)
    check_moments(model.filter(x, **gaps), exact.filtered, tolerance)
    check_moments(model.smooth(x, **gaps), exact.smoothed, tolerance)
    check_moments(model.predict(x, **gaps), exact.predicted, tolerance)
    check_equivalent(model.innovations(x, **gaps), exact.innovations, tolerance, tolerance)


@settings(max_examples=8)
@given(problems())
def test_every_method_matches_mpmath(device, problem):
    leaves = [leaf(a, np.float64, device) for a in problem.arrays]
    x = leaf(np.where(problem.observed, problem.x, np.nan), np.float64, device)
    model = problem.model(leaves)
    check_methods(model, x, problem.observed, problem.exact(), 1e-6)

    past = problem.observed & (np.arange(5) < 2)[:, None]
    future, before = model.forecast(x[:2], 3, observed=past[:2]), problem.exact(observed=past)
    mean, covariance = (rounded(list(v)) for v in zip(*before.predicted[2:], strict=True))
    check_equivalent(
        (future.mean, future.variance), (mean, covariance.diagonal(0, 1, 2)), 1e-7, 1e-9
    )
    total = model.log_prob(x, observed=problem.observed)
    rest = future.log_prob(x[2:], observed=problem.observed[2:])
    check_equivalent(rest + model.log_prob(x, observed=past), total, 1e-7, 1e-7)

    # The hand-derived backward and the composed one share no formula.
    used = [v for v in [*leaves, x] if v.size]
    fused, composed = (chainer.grad([total], used, enable_double_backprop=b) for b in (False, True))
    check_equivalent(fused, composed, 1e-6, 1e-7)


CASES = {
    "mixed": Problem(0, 1, 2, 1, 2, (1, 1, 1)),
    "exact": Problem(1, 2, 1, 0, 1, (0, 1, 0)),
    "unfinished": Problem(2, 3, 0, 0, 1, (0, 1, 1), steps=2),
}
READINGS = {
    "log_prob": lambda model, x, **gaps: model.log_prob(x, **gaps),
    "filter": lambda model, x, **gaps: finite_moments(model.filter(x, **gaps)),
    "smooth": lambda model, x, **gaps: finite_moments(model.smooth(x, **gaps)),
    "predict": lambda model, x, **gaps: finite_moments(model.predict(x, **gaps)),
    "innovations": lambda model, x, **gaps: finite(model.innovations(x, **gaps)),
    "forecast": lambda model, x, observed: finite_moments(
        model.forecast(x[:-1], observed=observed[:-1])
    ),
    "draw": lambda model, x, **gaps: model.sample_posterior(x, 2, np.random.default_rng(0), **gaps),
}


def finite(value):
    return F.where(np.isfinite(value.array), value, np.zeros_like(value.array))


def finite_moments(normal):
    return F.stack([normal.mean, finite(normal.variance)])


def grid():
    for case in CASES:
        for reading in READINGS:
            if (case, reading) != ("unfinished", "draw"):
                is_quick = reading == "log_prob"
                yield pytest.param(case, reading, marks=[pytest.mark.exhaustive] * (not is_quick))


@pytest.mark.parametrize(("case", "reading"), list(grid()))
def test_two_orders_of_gradients(case, reading):
    problem, rng = CASES[case], np.random.default_rng(1)
    lines = [(a, *rng.normal(size=(2, *a.shape))) for a in [*problem.arrays, problem.x]]

    def evaluate(step):
        *arrays, x = (a + step[0] * u + step[1] * v for a, u, v in lines)
        return READINGS[reading](problem.model(arrays), x, observed=problem.observed)

    check_grads(evaluate, np.zeros(2), order=2)


@pytest.mark.parametrize("case", CASES)
def test_each_gradient_of_the_likelihood_of_a_batch(case):
    problem = CASES[case]
    x = np.stack([problem.x, 1 - problem.x])
    check_grads(
        lambda a, x: problem.model(a).log_prob(x, observed=problem.observed), problem.arrays, x
    )


def seasonal_trend(width, log_scales, constant=np.asarray):
    """The arrays of a trend with three seasons, from a first state of standard deviation width."""
    A = np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, -1, -1], [0, 0, 1, 0]], float)
    root = width * (np.eye(4) + 0.25 * np.eye(4, k=-1))
    C = np.tile([[1.0, 0, 1, 0]], (7, 1, 1))
    scales = np.e**log_scales
    G, H = scales[:3] * constant(np.eye(4, 3)), scales[3:] * constant(np.ones((1, 1)))
    return [np.zeros(4), root, A, np.zeros(4), G, C, np.zeros(1), H]


@pytest.mark.parametrize(("width", "unit"), [(1e3, 1), (1e9, 1), (1, 1e-9)])
def test_a_wide_start_keeps_its_digits_in_values_and_gradients(width, unit):
    x, observed = unit * np.array([3, 1, 4, 1, 5, 9, 2.0])[:, None], np.arange(7)[:, None] != 4
    theta = np.log(unit * np.array([0.7, 0.1, 0.3, 1.1]))

    def model(theta):
        loc, root, A, _, G, C, _, H = seasonal_trend(width, theta)
        initial = D.MultivariateNormal(loc, scale_tril=root)
        return D.LinearGaussianSSM(initial, A, D.GaussianNoise(G), C, D.GaussianNoise(H))

    def exact(shift):
        with mp.workdps(DIGITS):
            moved = exactly(theta) + shift * exactly(direction)
            return Exact(seasonal_trend(width, moved, exactly), x, observed)

    direction, step = np.array([1, -2, 0.5, 1]), mp.mpf(10) ** -30
    here, there = exact(0), exact(step)
    check_methods(model(leaf(theta, float)), x, observed, here, 1e-6)
    readings = [
        (lambda d: d.log_prob(x, observed=observed), lambda e: e.log_prob),
        (lambda d: d.smooth(x, observed=observed).mean[0, 1], lambda e: e.smoothed[0][0][1]),
        (lambda d: d.smooth(x, observed=observed).variance[0, 2], lambda e: e.smoothed[0][1][2, 2]),
        (lambda d: d.filter(x, observed=observed).mean[5, 0], lambda e: e.filtered[5][0][0]),
    ]
    for ours, theirs in readings:
        with mp.workdps(DIGITS):
            expected = float((theirs(there) - theirs(here)) / step)
        variable = leaf(theta, float)
        check_equivalent(slopes(ours(model(variable)), variable)[0] @ direction, expected, 1e-6)
    # Before the data outnumber the states, the means barely depend on the noises.
    variable = leaf(theta, float)
    early = slopes(model(variable).filter(x, observed=observed).mean[:3], variable)[0]
    assert abs(early).max() < unit * max(1e-9, 1e3 * (unit / width) ** 2)


def test_a_wide_start_of_the_released_kind_still_gives_multivariate_normals():
    arrays = seasonal_trend(1e9, np.zeros(4))
    arrays[4] = np.eye(4)
    _, root, A, _, G, C, _, H = arrays
    initial, w, v = (D.MultivariateNormal(0 * L[0], scale_tril=L) for L in (root, G, H))
    model, x, observed = D.LinearGaussianSSM(initial, A, w, C, v), np.c_[:7.0] ** 2, np.ones((7, 1))
    check_methods(model, x, observed, Exact(arrays, x, observed), 1e-6)
    assert type(model.filter(x)) is type(model.forecast(x[:2]).initial) is D.MultivariateNormal
    rest = model.forecast(x[:2], 5).log_prob(x[2:])
    check_equivalent(rest + model.log_prob(x, lengths=2), model.log_prob(x), 1e-7)


@pytest.mark.parametrize("scales", [(1e-8, 1e8), (1e6, 1e-3)])
def test_the_units_of_diffuse_states_do_not_matter(scales):
    problem = Problem(3, 2, 0, 0, 1, (0, 1, 1), steps=6)
    units = np.array(scales)
    loc, root, A, drift, G, C, offset, H = problem.arrays
    scaled = [loc, root, units[:, None] * A / units, units * drift, units[:, None] * G, C / units]
    found, expected = problem.model([*scaled, offset, H]), problem.model(problem.arrays)
    x = problem.x
    check_equivalent(found.log_prob(x), expected.log_prob(x) + np.log(units).sum(), 1e-10)
    check_equivalent(found.smooth(x).stddev / units, expected.smooth(x).stddev, 1e-9)


def test_posterior_draws_have_the_exact_joint_law(device):
    problem, count = CASES["mixed"], 4000
    model, exact = problem.model([device.send(a) for a in problem.arrays]), problem.exact()
    rng, x = device.xp.random.default_rng(0), device.send(problem.x)
    draws = host(model.sample_posterior(x, count, rng, observed=problem.observed)).reshape(
        count, -1
    )
    index = np.r_[tuple(exact.states(t) for t in range(5))]
    values, vectors = np.linalg.eigh(rounded(exact.cov[np.ix_(index, index)]))
    rotated, varies = (draws - rounded(exact.mean[index])) @ vectors, values > 1e-12
    assert 0 < varies.sum() < 20
    assert abs(rotated[:, ~varies]).max() < 1e-5
    white = rotated[:, varies] / np.sqrt(values[varies])
    assert abs(white.mean(0)).max() < 4 / count**0.5
    assert abs(np.cov(white.T) - np.eye(varies.sum())).max() < 4 * (2 / count) ** 0.5


def test_the_prior_of_a_stationary_model():
    problem, count = Problem(4, 0, 2, 0, 1, (0, 1, 0), steps=3), 20000
    model, exact = problem.model(problem.arrays), problem.exact(observed=np.zeros((3, 1)))
    index = np.r_[tuple(exact.outputs(t) for t in range(3))]
    mean, covariance = rounded(exact.mean[index]), rounded(exact.cov[np.ix_(index, index)])
    joint = D.MultivariateNormal(mean, covariance)
    found = model.mean[:, 0], model.variance[:, 0], model.entropy
    check_equivalent(found, (joint.mean, joint.variance, joint.entropy), 1e-10)
    draws = host(model.sample(count, np.random.default_rng(0)))[..., 0]
    white = np.linalg.solve(np.linalg.cholesky(covariance), (draws - mean).T)
    assert abs(np.cov(white) - np.eye(3)).max() < 4 * (2 / count) ** 0.5


def test_known_likelihoods():
    unit, pair = (D.MultivariateNormal(np.zeros(n), np.eye(n)) for n in (1, 2))
    drifting = D.LinearGaussianSSM(
        pair, [[1, 1], [0, 1]], D.GaussianNoise([[1], [0]]), [[1, 0]], unit
    )
    bare = D.LinearGaussianSSM(unit, [[0.5]], unit, [[1]], None)
    twice = D.LinearGaussianSSM(unit, [[1]], unit, [[1], [1]], pair)
    x = np.array([[1, 2], [3, np.nan], [2, 4]])
    found = drifting.log_prob(Y), bare.log_prob(Y), twice.log_prob(x, observed=x == x)
    check_equivalent(found, (-8.894247, -17.282193, -9.312823), 0, 1e-6)


ROTATION = np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]])
SHIFT = np.eye(3, k=-1)
NO_DENSITY = {
    "constant": (lambda **o: D.LinearGaussianSSM("diffuse", [[1]], None, [[0.3]], None, **o), 1),
    "wave": (lambda **o: D.LinearGaussianSSM("diffuse", ROTATION, None, [[1, 0.1]], None, **o), 2),
    "twins": (lambda **o: D.LinearGaussianSSM(ONE, [[1]], ONE, [[0.1], [0.7]], None, **o), 0),
    "echo": (
        lambda **o: D.LinearGaussianSSM(
            D.GaussianNoise([[0.7], [0], [0]]),
            SHIFT * 0.3,
            D.GaussianNoise([[0.9], [0], [0]]),
            np.array([[[0.1, 0, 0]]] * 2 + [[[0, 0, 1]]] * 3),
            None,
            **o,
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", NO_DENSITY)
def test_data_with_no_density_name_their_step(name):
    make, step = NO_DENSITY[name]
    x = np.tile(Y, make().observation_matrix.shape[-2])
    for method in "log_prob", "smooth":
        with pytest.raises(ValueError, match=f"{method}: the data have no density at step {step}:"):
            getattr(make(), method)(x)
    assert np.isnan(host(make(validate_args=False).log_prob(x)))
    assert np.isnan(host(make(validate_args=False).filter(x).mean)[:, 0]).tolist() == [
        t >= step for t in range(5)
    ]
    assert np.isfinite(host(make().log_prob(x, lengths=step)))
    with pytest.raises(ValueError, match=rf"at step {step} at batch index \(1,\)"):
        make().log_prob(x, lengths=[step, 5])


WALK = D.LinearGaussianSSM("diffuse", [[1]], ONE, [[1]], ONE, 5)


def test_a_diffuse_model_has_infinite_spread_until_it_sees_data():
    assert host(WALK.variance).tolist() == [[np.inf]] * 5
    assert host(WALK.entropy) == np.inf
    assert host(WALK.forecast(Y, lengths=[0, 1]).variance).ravel().tolist() == [np.inf, 3]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (WALK.sample, "diffuse state has no distribution to draw from"),
        (lambda: WALK.sample_posterior(Y, lengths=0), "not yet determined every diffuse state"),
        (lambda: WALK.predict(Y).sample(), r"at batch index \(0,\) have not yet determined"),
        (
            lambda: WALK.log_prob(Y, observed=[True] * 5),
            r"observed must end in \(5, 1\).*give mask",
        ),
        (lambda: WALK.log_prob(Y, observed=Y), "observed must hold booleans, but is 2.5"),
        (lambda: D.LinearGaussianSSM("vague", [[1]], ONE, [[1]], ONE), "\"diffuse\".*not 'vague'"),
        (lambda: D.LinearGaussianSSM(["diffuse"] * 2, [[1]], ONE, [[1]], ONE), "initial has 2"),
        (lambda: D.LinearGaussianSSM([("diffuse", 0)], [[1]], ONE, [[1]], ONE), "size of initial"),
        (
            lambda: D.LinearGaussianSSM(
                "stationary", [[[[0.5]]], [[[1]]]], ONE, [[1]], ONE
            ).log_prob(Y),
            r"stationary start needs .* not at batch index \(1,\)",
        ),
        (lambda: D.GaussianNoise([[1], [2]]).log_prob([1, 2]), "singular, so it has no density"),
        (lambda: D.GaussianNoise([[1], [2]], [0, 0, 0]), "disagree on the size of the event"),
        (lambda: D.GaussianNoise([[np.inf]]), "factor must hold"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_batches_of_models_index_and_pickle(device):
    first, second = (Problem(seed, 1, 1, 1, 2, (1, 2, 1)) for seed in (5, 6))
    arrays = [np.stack(pair) for pair in zip(first.arrays, second.arrays, strict=True)]
    arrays = [a if i in (0, 1, 5) else a[:, None] for i, a in enumerate(arrays)]
    both = pickle.loads(pickle.dumps(first.model(arrays)))
    both = both if device.xp is np else first.model([device.send(a) for a in arrays])
    x = np.stack([first.x, second.x, -first.x])[:, None]
    expected = second.model(second.arrays)
    check_equivalent(both.log_prob(device.send(x))[2, 1], expected.log_prob(x[2, 0]), 1e-10)
    check_equivalent(both[1].log_prob(x[2, 0].tolist()), expected.log_prob(x[2, 0]), 1e-10)
    check_equivalent(both.smooth(device.send(x))[2, 1].mean, expected.smooth(x[2, 0]).mean, 1e-10)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_narrow_dtypes_round_only_their_results(dtype):
    problem = CASES["mixed"]
    narrow = [a.astype(dtype) for a in [*problem.arrays, problem.x]]
    for name in "log_prob", "smooth", "innovations":
        found, expected = (
            READINGS[name](problem.model(arrays[:-1]), arrays[-1], observed=problem.observed)
            for arrays in (narrow, [a.astype(float) for a in narrow])
        )
        assert found.dtype == dtype
        check_equivalent(host(found).astype(float), expected, 4 * np.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize(
    ("case", "reading"),
    [
        ("mixed", "log_prob"),
        pytest.param("unfinished", "log_prob", marks=pytest.mark.exhaustive),
        pytest.param("mixed", "smooth", marks=pytest.mark.exhaustive),
    ],
)
def test_a_recording_follows_new_parameters_data_and_gaps(case, reading):
    problem = CASES[case]

    def loss(arrays, x, observed):
        result = getattr(problem.model(arrays), reading)(x, observed=observed)
        return result if reading == "log_prob" else F.sum(result.mean + result.variance)

    recorded = chainprob.jit_value_and_grad(loss)
    for scale, observed in (1, problem.observed), (0.9, problem.observed[::-1].copy()):
        arrays, x = [scale * a for a in problem.arrays], scale * problem.x
        leaves = [leaf(a, float) for a in arrays]
        value, found = loss(leaves, x, observed), recorded(arrays, x, observed)
        used = [i for i, a in enumerate(arrays) if a.size]
        expected = slopes(value, *[leaves[i] for i in used])
        check_equivalent(
            (found[0], [found[1][i] for i in used]), (value, list(expected)), 1e-9, 1e-12
        )


def test_the_gpu_waits_for_nothing_when_unchecked(double):
    problem = CASES["mixed"]
    leaves = [leaf(a, np.float64, double) for a in problem.arrays]
    model, x = problem.model(leaves, validate_args=False), double.send(problem.x)
    double.xp.counts.clear()
    for value in model.log_prob(x), model.smooth(x).variance, model.forecast(x[:4]).mean:
        F.sum(value).backward()
    assert "syncs" not in +double.xp.counts


def test_hidden_markov_models_take_missing_entries():
    rng = np.random.default_rng(0)
    start, moves, loc, x = (rng.normal(size=shape) for shape in [3, (3, 3), (3, 2), (4, 2)])
    observed = np.array([[1, 0], [1, 1], [0, 0], [0, 1]], bool)
    gappy = np.where(observed, x, np.nan)
    model = D.HiddenMarkovModel(start, moves, D.Independent(D.Normal(loc, 1), 1))
    masked = D.Independent(D.Masked(D.Normal(loc, 1), observed[:, None]), 1)
    expected = D.HiddenMarkovModel(start, moves, masked)
    check_equivalent(model.log_prob(gappy, observed=observed), expected.log_prob(x), 1e-12)
    ahead = model.forecast(gappy, observed=observed).mean[0]
    chance = host(expected.filter(x).p)[-1] @ host(F.softmax(moves))
    check_equivalent(ahead, chance @ loc, 1e-12)
    joint = D.HiddenMarkovModel(start, moves, D.MultivariateNormal(loc, np.eye(2)))
    with pytest.raises(ValueError, match="needs an emission that is Independent"):
        joint.log_prob(gappy, observed=observed)
