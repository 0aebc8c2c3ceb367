"""MultivariateNormal beyond conformance: broadcasting, conditioning, bad input and real data."""

import itertools
import tracemalloc

import chainer
import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from sklearn import datasets

from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import _linalg as L
from chainprob.functions._mvn.dense import MVNLogProb
from chainprob.testing import check_equivalent, check_grads, quick_grad_check

from support import host, leaf, slopes
from support.families.multivariate import definite

FORMS = {
    "covariance_matrix": np.copy,
    "precision_matrix": np.linalg.inv,
    "scale_tril": np.linalg.cholesky,
}
every_form = pytest.mark.parametrize("form", FORMS)


def build(form, loc, matrix):
    """Finite differences step off the constraint, so come back to it."""
    retract = MultivariateNormal.arg_constraints[form].retract
    return MultivariateNormal(loc, **{form: retract(chainer.as_variable(matrix))})


def textbook(form, loc, matrix, x, weight):
    """The log-density, and the gradients of its weighted sum, from explicit inverses."""
    if form == "scale_tril":
        precision = np.linalg.inv(matrix @ matrix.swapaxes(-1, -2))
    else:
        precision = matrix if form == "precision_matrix" else np.linalg.inv(matrix)
    r = (x - loc)[..., None]
    pull, weight = precision @ r, weight[..., None, None]
    value = np.linalg.slogdet(precision / (2 * np.pi))[1] - (r * pull).sum((-2, -1))
    by_matrix = (pull * pull.swapaxes(-1, -2) - precision) / 2
    if form == "scale_tril":
        by_matrix = np.tril(2 * by_matrix @ matrix)
    elif form == "precision_matrix":
        by_matrix = (np.linalg.inv(matrix) - r * r.swapaxes(-1, -2)) / 2
    full = (weight * pull)[..., 0], weight * by_matrix, -(weight * pull)[..., 0]
    shapes = loc.shape, matrix.shape, x.shape
    return value / 2, list(map(chainer.utils.sum_to, full, shapes))


@every_form
@pytest.mark.parametrize(
    ("loc_batch", "matrix_batch", "sample_shape"),
    list(itertools.product([(), (5,), (6, 5)], [(), (6, 5)], [(), (2,), (2, 7)])),
    ids=str,
)
def test_shapes_values_and_gradients(form, loc_batch, matrix_batch, sample_shape):
    rng = np.random.default_rng(0)
    loc, covariance = rng.normal(size=(*loc_batch, 3)), definite(3)(rng, matrix_batch)
    matrix, batch = FORMS[form](covariance), np.broadcast_shapes(loc_batch, matrix_batch)
    d = MultivariateNormal(loc, **{form: matrix})
    x = host(d.sample(sample_shape, rng))
    assert x.shape == (*sample_shape, *batch, 3)
    assert d.covariance.shape == (*batch, 3, 3)
    last = (-1,) * 4
    reference = stats.multivariate_normal(
        loc[last[: len(loc_batch)]], covariance[last[: len(matrix_batch)]]
    )
    index = last[: x.ndim - 1]
    assert host(d.log_prob(x))[index] == pytest.approx(reference.logpdf(x[index]), 1e-12)

    def score(loc, matrix, x):
        return build(form, loc, matrix).log_prob(x)

    def draw(loc, matrix):
        return build(form, loc, matrix).sample(sample_shape, np.random.default_rng(1))

    quick_grad_check(lambda inputs: score(*inputs), (loc, matrix, x))
    quick_grad_check(lambda inputs: score(*inputs, x), (loc, matrix))
    quick_grad_check(lambda inputs: draw(*inputs), (loc, matrix))


@every_form
@pytest.mark.parametrize(
    ("loc_batch", "matrix_batch", "x_batch", "size"),
    [
        ((), (), (), 60),  # a Gaussian process
        ((), (), (90,), 40),  # many points to one matrix
        ((90,), (), (), 40),
        ((), (), (17000,), 8),
        ((2,), (2,), (90, 1), 40),
        ((2,), (2,), (3, 2), 40),
        ((9,), (9,), (9,), 8),  # many small matrices
        ((), (9,), (10, 9), 8),
        ((4, 1, 1), (3, 1), (4, 3, 5), 2),
    ],
    ids=str,
)
def test_every_route_gives_the_textbook_gradient(
    form, loc_batch, matrix_batch, x_batch, size, device
):
    rng = np.random.default_rng(0)
    half = rng.normal(size=(*matrix_batch, size, 3 * size))
    matrix = FORMS[form](half @ half.swapaxes(-1, -2) / size)
    inputs = rng.normal(size=(*loc_batch, size)), matrix, rng.normal(size=(*x_batch, size))
    for count, uniform in itertools.product((2, 3), (True, False)):
        leaves = [leaf(array, np.float64, device) for array in inputs]
        leaves[2] = leaves[2] if count == 3 else leaves[2].array
        (value,) = MVNLogProb(form).apply(leaves)
        weight = np.full(value.shape, -2.0) if uniform else rng.normal(size=value.shape)
        total = F.sum(value) * -2 if uniform else F.sum(value * device.send(weight))
        expected, gradients = textbook(form, *inputs, weight)
        found = slopes(total, *leaves[:count])
        check_equivalent((value, found), (expected, gradients[:count]), 1e-9, 1e-9)
        assert form == "scale_tril" or (found[1] == found[1].swapaxes(-1, -2)).all()


def test_one_factorisation_and_one_solve_for_each_matrix(double, monkeypatch):
    from cupyx.scipy import linalg

    seen, solve = [], linalg.solve_triangular

    def spy(a, b, *args, **options):
        seen.append((a.shape, b.shape))
        return solve(a, b, *args, **options)

    monkeypatch.setattr(linalg, "solve_triangular", spy)
    monkeypatch.setattr(double.xp, "__version__", "14.2.0")
    covariance = double.send(definite(8)(np.random.default_rng(0), (9,)))
    double.xp.counts.clear()
    d = MultivariateNormal(double.send(np.zeros((10, 9, 8))), covariance, validate_args=True)
    d.log_prob(double.send(np.ones((10, 9, 8))))
    assert seen == [((9, 8, 8), (9, 8, 10))]
    d.sample(), d.entropy, d.scale_tril, d.precision_matrix
    assert double.xp.counts["factorisations"] == 1


@every_form
def test_all_three_matrices_and_the_same_draws_from_any(form):
    covariance = definite(3)(np.random.default_rng(0), (2,))
    d = MultivariateNormal(np.zeros((4, 1, 3)), **{form: FORMS[form](covariance)})
    for name, convert in FORMS.items():
        check_equivalent(getattr(d, name), convert(covariance), 1e-12, 1e-14, name=name)
        assert getattr(d, name) is getattr(d, name)
    plain = MultivariateNormal(d.loc, covariance)
    check_equivalent(*(m.sample(2, np.random.default_rng(0)) for m in (d, plain)), 1e-12, 1e-14)

    def matrices(matrix):
        d = build(form, np.zeros(3), matrix)
        return [getattr(d, name) for name in (*FORMS, "covariance")]

    check_grads(matrices, FORMS[form](covariance[0]), order=2)


def test_a_batch_of_means_with_one_factor(device):
    d = MultivariateNormal(leaf([[0, 0], [1, 1]], device=device), scale_tril=[[1, 0], [1, 1]])
    check_equivalent(d.log_prob([[1, 1], [1, 1]]), np.array([-2.337877, -1.837877]), rtol=1e-6)


@pytest.mark.parametrize("junk", [5, np.nan])
def test_an_upper_triangle_is_refused_or_ignored(junk, device):
    def outcome(corner):
        lower = leaf([[1, corner], [0.5, 2]], device=device)
        d = MultivariateNormal([0, 1], scale_tril=lower, validate_args=False)
        values = [d.log_prob([1, 2]), d.sample(2, device.xp.random.default_rng(0)), d.entropy]
        values += [d.variance, d.covariance, d.covariance_matrix, d.precision_matrix]
        values += [d.marginal([1, 0]).covariance, d.condition(1, 0.5).log_prob([0])]
        return values, [slopes(value, lower) for value in values]

    check_equivalent(outcome(junk), outcome(0), rtol=0)
    with pytest.raises(ValueError, match=rf"scale_tril must be .*, but entry \[0, 1\] is {junk}"):
        MultivariateNormal(
            [0, 0], scale_tril=leaf([[1, junk], [0, 1]], device=device), validate_args=True
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"covariance_matrix": np.eye(2), "scale_tril": np.eye(2)}, "exactly one of"),
        ({"covariance_matrix": np.ones((2, 3))}, r"square.*\(2, 3\)"),
        ({"covariance_matrix": [1, 1]}, r"2 axes.*\(2,\)"),
        ({"covariance_matrix": np.eye(3)}, r"loc of shape \(2,\) and .* \(3, 3\)"),
        ({"covariance_matrix": [np.eye(2), np.ones((2, 2))]}, r"definite.*\(1,\).*add_diagonal"),
        (
            {"precision_matrix": [np.eye(2), np.tri(2)]},
            r"precision_matrix must be symmetric.*\(1,\)",
        ),
        ({"scale_tril": [np.eye(2), np.diag([1, 0])]}, r"positive diagonal.*\(1,\)"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=f"MultivariateNormal: .*{message}"):
        MultivariateNormal([0, 0], **arguments)


def test_points_of_the_wrong_shape():
    d = MultivariateNormal(np.zeros((4, 2)), np.eye(2))
    for x in 1.0, np.ones(1), np.ones((4, 3)), np.ones((3, 2)):
        with pytest.raises(ValueError, match=r"MultivariateNormal.log_prob: .*shape"):
            d.log_prob(x)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_extreme_scales(scale, device):
    d = MultivariateNormal(np.zeros(9).tolist(), scale_tril=leaf(scale * np.eye(9), device=device))
    assert host(d.log_prob([scale] * 9)) == pytest.approx(9 * stats.norm(0, scale).logpdf(scale))


@every_form
@pytest.mark.parametrize("twice", [False, True])
def test_bad_members_and_points_stay_out_of_shared_gradients(form, twice, device):
    def gradients(members, points, weight):
        loc, matrix = leaf([0, 1], "d", device), leaf(members, "d", device)
        value = MultivariateNormal(loc, **{form: matrix}, validate_args=False).log_prob(points)
        seed = chainer.Variable(device.send(np.array(weight, "d")))
        found = chainer.grad([value], [loc, matrix], [seed], enable_double_backprop=twice)
        return host(found[0]), host(found[1])

    good, points = np.diag([2, 3]), [[[1, 2]], [[np.inf, 0]], [[np.nan, 0]]]
    expected = gradients([good], points[:1], [[1]])
    by_loc, by_matrix = gradients([good, -good], points, [[1, 0], [1, 0], [0, 0]])
    check_equivalent((by_loc, by_matrix[:1]), expected, 1e-12)
    assert (by_matrix[1] == 0).all()
    assert np.isnan(gradients([-good], points[:1], [[1]])[0]).all()


def test_second_derivatives_where_one_input_comes_from_another():
    check_grads(lambda x: MVNLogProb().apply((x, np.eye(2), x * x))[0], np.array([0.3, 2]), order=3)


@every_form
@given(st.permutations(range(5)), st.integers(0, 5))
def test_marginal_and_condition_match_the_schur_complement(form, order, count):
    rng, seen, rest = np.random.default_rng(count), order[:count], sorted(order[count:])
    loc, covariance, x = rng.normal(size=5), definite(5)(rng, ()), rng.normal(size=(2, 5))
    d = MultivariateNormal(loc, **{form: FORMS[form](covariance)})
    marginal, conditional = d.marginal(seen), d.condition(seen, x[:, seen])
    block, cross = covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, rest)]
    gain = np.linalg.inv(block) @ cross
    schur = covariance[np.ix_(rest, rest)] - cross.T @ gain
    check_equivalent((marginal.mean, marginal.covariance), (loc[seen], block), 1e-10, 1e-12)
    expected = loc[rest] + (x - loc)[:, seen] @ gain, np.stack([schur, schur])
    check_equivalent((conditional.mean, conditional.covariance), expected, 1e-10, 1e-12)
    parts = marginal.log_prob(x[:, seen]) + conditional.log_prob(x[:, rest])
    check_equivalent(parts, d.log_prob(x), 1e-10)


@every_form
@pytest.mark.quick(when=lambda form: form == "scale_tril")
def test_gradients_of_marginal_and_condition(form):
    def both(loc, matrix, values):
        d = build(form, loc, matrix)
        return d.marginal([2, 0]).log_prob([1, 2]), d.condition([1], values).log_prob([1, 2])

    matrix = FORMS[form](definite(3)(np.random.default_rng(0), ()))
    check_grads(both, np.arange(3.0), matrix, np.array([[0.5], [1]]), order=2)


def test_conditioning_keeps_a_tiny_variance(device):
    lower = leaf([[1, 0], [1, 1e-5]], device=device)
    conditional = MultivariateNormal([0, 0], scale_tril=lower).condition([False, True], [2])
    check_equivalent((conditional.mean, conditional.stddev), (np.r_[2.0], np.r_[1e-5]), rtol=1e-5)


@pytest.mark.parametrize(
    ("indices", "error", "message"),
    [
        ([0, -3], ValueError, "must not repeat"),
        ([3], IndexError, "3 coordinates"),
        ([0.5], TypeError, "vector of ints"),
        (slice(2), ValueError, "last axis of length 2"),
    ],
)
def test_bad_indices(indices, error, message):
    with pytest.raises(error, match=message):
        MultivariateNormal(np.zeros(3), np.eye(3)).condition(indices, [1.0])


def test_gaussian_process_on_diabetes():
    X, y = (stats.zscore(array[:150]) for array in datasets.load_diabetes(return_X_y=True))
    distances = ((X[:, None] - X) ** 2).sum(-1)

    def loss(logs):
        logs = chainer.Variable(logs)
        kernel = F.exp(logs[0] - 0.5 * F.exp(-2 * logs[1]) * distances)
        value = -MultivariateNormal(np.zeros(150), L.add_diagonal(kernel, F.exp(logs[2]))).log_prob(
            y
        )
        return value.item(), slopes(value, logs)[0]

    assert -loss(np.zeros(3))[0] == pytest.approx(-223.458684, abs=1e-6)
    fit = optimize.minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", tol=1e-13)
    assert -fit.fun == pytest.approx(-174.401356, abs=1e-6)


@every_form
def test_peak_memory_for_many_points(form):
    x = np.random.default_rng(0).standard_normal((2000, 100), np.float32)

    def step():
        inputs = leaf(np.zeros(100)), leaf(np.eye(100)), chainer.Variable(x)
        F.sum(MultivariateNormal(inputs[0], **{form: inputs[1]}).log_prob(inputs[2])).backward()

    step()  # imports and compiles
    tracemalloc.start()
    try:
        step()
        assert tracemalloc.get_traced_memory()[1] < 4e6
    finally:
        tracemalloc.stop()
