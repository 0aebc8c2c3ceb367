"""Values and gradients of the linear algebra, on every backend and every route through it."""

import chainer
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from chainprob.functions import _linalg as L
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes
from support.families.multivariate import definite, triangle


def T(a):
    return a.swapaxes(-1, -2)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def spd(*shape):
    half = normal(*shape, 2 * shape[-1])
    return half @ T(half) / shape[-1] + np.eye(shape[-1])


def cases(batch, n, k):
    """For each function: it, a reference, and inputs."""
    a, b = spd(*batch, n), normal(2, *batch, n, k)
    lower = np.linalg.cholesky(a)
    unchecked = {"validate_args": False}

    def solver(**options):
        return lambda a, b: L.solve_triangular(a, b, **options, **unchecked)

    def transposed_solve(a, b):
        return np.linalg.solve(T(a), b)

    def rebuilt(a):
        values, vectors = L.eigh(L.symmetrize(a))
        return values, vectors * vectors

    return {
        "cholesky": (lambda a: L.cholesky(L.symmetrize(a)), np.linalg.cholesky, [a]),
        "logdet": (lambda a: L.logdet(L.symmetrize(a)), lambda a: np.linalg.slogdet(a)[1], [a]),
        "lower": (solver(), np.linalg.solve, [lower, b]),
        "lower.T": (solver(transpose=True), transposed_solve, [lower, b]),
        "upper": (solver(lower=False), np.linalg.solve, [T(lower), b]),
        "upper.T": (solver(lower=False, transpose=True), transposed_solve, [T(lower), b]),
        "vector": (solver(), lambda a, b: np.linalg.inv(a) @ b, [lower, normal(n)]),
        "cholesky_solve": (
            lambda lower, b: L.cholesky_solve(lower, b, **unchecked),
            lambda lower, b: np.linalg.solve(lower @ T(lower), b),
            [lower, b],
        ),
        "eigh": (rebuilt, lambda a: (np.linalg.eigvalsh(a), np.linalg.eigh(a)[1] ** 2), [a]),
        "symmetrize": (L.symmetrize, lambda a: (a + T(a)) / 2, [normal(*batch, n, n)]),
        "add_diagonal": (
            L.add_diagonal,
            lambda a, c: a + c[..., None] * np.eye(n),
            [a, normal(2, *batch, 1)],
        ),
        "congruence": (
            lambda s, u: L.congruence(L.symmetrize(s), u),
            lambda s, u: T(u) @ s @ u,
            [a, b],
        ),
        "pack": (
            lambda a: L.unpack_tril(L.pack_tril(a, diagonal=False), diagonal=False),
            lambda a: np.tril(a, -1),
            [a],
        ),
    }


NAMES = list(cases((), 2, 1))


@pytest.mark.parametrize("name", NAMES)
def test_two_orders_of_gradients(name):
    function, _, inputs = cases((2,), 3, 2)[name]
    check_grads(function, *inputs, order=2)


@pytest.mark.parametrize(
    ("batch", "n", "k"), [((), 1, 1), ((), 4, 2), ((2, 3), 4, 2), ((), 70, 40), ((2,), 70, 40)]
)
def test_values_and_directional_derivatives(batch, n, k, device):
    for name, (function, reference, inputs) in cases(batch, n, k).items():
        leaves = [leaf(x, np.float64, device) for x in inputs]
        found, expected = function(*leaves), reference(*inputs)
        check_equivalent(found, expected, rtol=1e-9, atol=1e-10, name=name)

        # A direction that keeps the zeros and the symmetry of each input.
        directions = [x * np.cos(7 * x) for x in inputs]
        ahead, behind = (
            reference(*(x + h * d for x, d in zip(inputs, directions, strict=True)))
            for h in (1e-6, -1e-6)
        )
        if name == "eigh":
            found, ahead, behind = found[0], ahead[0], behind[0]
        weight = normal(*found.shape)
        gradients = slopes(found, *leaves, upstream=weight)
        slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
        assert slope == pytest.approx((weight * (ahead - behind)).sum() / 2e-6, 1e-6), name


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-2), ("float32", 2e-5)])
@pytest.mark.parametrize("batch", [(3,), (0,)])
def test_narrow_dtypes_and_empty_batches(dtype, tolerance, batch, device):
    for name, (function, reference, inputs) in cases(batch, 3, 2).items():
        leaves = [leaf(x, dtype, device) for x in inputs]
        found = function(*leaves)
        check_equivalent(found, reference(*inputs), tolerance, tolerance, name=name)
        found = found[0] if name == "eigh" else found
        for x, gradient in zip(leaves, slopes(found, *leaves), strict=True):
            assert (found.dtype, gradient.dtype, gradient.shape) == (dtype, dtype, x.shape)


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3), st.integers(0, 99))
def test_any_broadcast_matches_one_solve_at_a_time(shapes, seed):
    rng, (a_batch, b_batch) = np.random.default_rng(seed), shapes.input_shapes
    a, b = triangle(3)(rng, a_batch), rng.normal(size=(*b_batch, 3, 2))
    found, full = host(L.solve_triangular(a, b)), shapes.result_shape
    for index in np.ndindex(full):
        one_a, one_b = (
            np.broadcast_to(a, (*full, 3, 3))[index],
            np.broadcast_to(b, found.shape)[index],
        )
        expected = scipy.linalg.solve_triangular(one_a, one_b, lower=True)
        check_equivalent(found[index], expected, 1e-12, 1e-13)


@given(st.integers(1, 5), st.integers(-15, 15), st.integers(0, 99))
def test_cholesky_is_indifferent_to_the_units_of_each_coordinate(n, power, seed):
    rng = np.random.default_rng(seed)
    a, units = definite(n)(rng, (2,)), 10.0 ** rng.uniform(min(power, 0), max(power, 0), (n, 1))
    found = L.cholesky((a * units * units.T).astype("f"))
    check_equivalent(host(found) / units, np.linalg.cholesky(a), 1e-5, 1e-5)


def test_each_function_is_one_node_and_leaves_its_inputs_alone():
    a, b = leaf(spd(3), np.float64), leaf(normal(3, 2), np.float64)
    lower, c = leaf(np.linalg.cholesky(a.array), np.float64), leaf([1, 2, 3], np.float64)
    before = [x.array.copy() for x in (a, b, lower)]
    results = [f(a) for f in (L.cholesky, L.logdet, L.symmetrize, L.pack_tril)]
    results += [L.solve_triangular(lower, b), L.cholesky_solve(lower, b), L.congruence(a, b)]
    for y in [*results, *L.eigh(a), L.add_diagonal(a, c), L.unpack_tril(c)]:
        assert y.rank == 1
        slopes(y, a, b, lower)
    check_equivalent([a, b, lower], before, rtol=0)


def test_gradients_by_symmetric_matrices_are_symmetric(device):
    a, u = leaf(spd(2, 4), np.float64, device), device.send(normal(4, 3))
    for y in [L.cholesky(a), L.logdet(a), *L.eigh(a), L.congruence(a, u)]:
        (gradient,) = slopes(y, a, upstream=normal(*y.shape))
        assert gradient.any()
        assert (gradient == T(gradient)).all()


def test_eigenvectors_are_columns_with_the_same_signs_everywhere(device):
    a = spd(3, 5)
    values, vectors = map(host, L.eigh(device.send(a)))
    assert (np.diff(values) > 0).all()
    check_equivalent(a @ vectors, vectors * values[:, None], 1e-10, 1e-12)
    check_equivalent(vectors[1], L.eigh(a[1])[1], 1e-10, 1e-12)


def test_repeated_eigenvalues_have_a_finite_gradient(device):
    a = leaf(np.diag([2, 2, 5]), np.float64, device)
    values, vectors = L.eigh(a)
    check_equivalent(slopes(values * values, a), [np.diag([4.0, 4, 10])], atol=1e-12)
    last_only = np.array([[0, 0, 1], [0, 0, 0], [0, 0, 0]])
    expected = np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]]) / 6
    check_equivalent(slopes(vectors, a, upstream=last_only), [expected], atol=1e-12)
    assert not np.isfinite(slopes(vectors, a, upstream=normal(3, 3))[0]).all()


def test_packing_goes_row_by_row():
    assert host(L.pack_tril(np.arange(9).reshape(3, 3))).tolist() == [0, 3, 4, 6, 7, 8]
    assert host(L.unpack_tril([5], diagonal=False)).tolist() == [[0, 0], [5, 0]]


def test_masked_nan_breeds_none(device):
    lower, b = leaf([[2, 0], [1, 4]], device=device), leaf([[2, np.nan], [9, 1]], device=device)
    for solve in L.solve_triangular, L.cholesky_solve:
        found = slopes(solve(lower, b), lower, upstream=[1, 0])
        check_equivalent(found, slopes(solve(lower, b[:, :1]), lower))
    a = leaf([np.eye(2), -np.eye(2)], device=device)
    for function, upstream in (L.logdet, [1, 0]), (L.cholesky, [[[1]], [[0]]]):
        assert (slopes(function(a, validate_args=False), a, upstream=upstream)[0][1] == 0).all()


def test_nothing_waits_for_the_device(double):
    import cupyx

    for function, _, inputs in cases((2,), 3, 2).values():
        leaves = [leaf(x, np.float64, double) for x in inputs]
        double.xp.counts.clear()
        with cupyx.errstate(linalg="raise"):
            y = function(*leaves)
        chainer.functions.sum(y[1] if isinstance(y, tuple) else y).backward()
        assert double.xp.counts["syncs"] == 0
