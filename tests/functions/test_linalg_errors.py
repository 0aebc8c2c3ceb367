"""Bad matrices are named, and unchecked they give NaN."""

import chainer
import numpy as np
import pytest

from chainprob import constraints
from chainprob.functions import _linalg as L

from support import host

BAD = {
    "indefinite": ([[1, 2], [2, 1]], "positive definite.* from -1 to 3 {}.*add_diagonal"),
    "singular": ([[1, 1], [1, 1]], "positive definite.* {}.*add_diagonal"),
    "tiny": ([[1e-6, 2e-6], [2e-6, 1e-6]], "positive definite.* {}"),
    "negative": ([[-1, 0], [0, 1]], "positive definite.* {}"),
    "asymmetric": ([[2, 1], [0, 2]], r"symmetric, but entry \[0, 1\] is 1 .* {}.*symmetrize"),
    "nan": ([[1, np.nan], [0, 1]], r"finite, but entry \[0, 1\] is nan {}"),
    "inf": ([[1, 0], [0, np.inf]], r"finite, but entry \[1, 1\] is inf {}"),
}


def among_good(corner, size=2):
    batch = np.tile(np.eye(size), (2, 3, 1, 1))
    batch[1, 2, :2, :2] = corner
    return batch


@pytest.mark.parametrize("fault", BAD)
@pytest.mark.parametrize("size", [2, 20])
def test_a_matrix_with_no_factor(fault, size, device):
    corner, message = BAD[fault]
    batch = device.send(among_good(corner, size))
    for function in L.cholesky, L.logdet:
        place = r"at index \(1, 2\)"
        with pytest.raises(
            ValueError, match=f"^{function.__name__}: a must be {message.format(place)}"
        ):
            function(batch, validate_args=True)
        with pytest.raises(ValueError, match="a must be"):
            function(batch[1, 2], validate_args=True)
        found = host(function(batch, validate_args=False)).reshape(6, -1)
        assert np.isnan(found[5]).all()
        assert np.isfinite(found[:5]).all()
    assert host(constraints.positive_definite.check(batch)).ravel().tolist() == [1] * 5 + [0]


def test_a_gpu_checks_only_on_request_or_in_debug_mode(gpu):
    a = gpu.send(np.array([[1.0, 2], [2, 1]]))
    assert np.isnan(host(L.cholesky(a))).all()
    with chainer.using_config("debug", True), pytest.raises(ValueError, match="add_diagonal"):
        L.cholesky(a)


@pytest.mark.parametrize(
    ("dtype", "gap"), [("float32", 1e-6), ("float64", 1e-7), ("float16", 1e-3)]
)
def test_rounding_is_not_asymmetry(dtype, gap, device):
    a = np.array([[2, 1 + gap], [1, 2]], dtype)
    assert a[0, 1] != a[1, 0]
    assert (host(L.cholesky(device.send(a))) == host(L.cholesky(device.send(a.T.copy())))).all()


def test_an_asymmetric_matrix_has_no_eigh_or_congruence(device):
    batch, u = device.send(among_good([[2, 1], [0, 2]])), device.send(np.eye(2))
    for call in lambda **o: L.eigh(batch, **o)[0], lambda **o: L.congruence(batch, u, **o):
        with pytest.raises(ValueError, match=r"must be symmetric.*\(1, 2\)"):
            call(validate_args=True)
        found = host(call(validate_args=False)).reshape(6, -1)
        assert np.isnan(found).all(axis=1).tolist() == [0] * 5 + [1]


@pytest.mark.parametrize("solve", [L.solve_triangular, L.cholesky_solve])
def test_bad_triangles(solve, device):
    b = device.send(np.ones(2))
    for junk in 5, np.nan:
        stray = device.send(among_good([[1, junk], [0, 1]]))
        with pytest.raises(ValueError, match=rf"entry \[0, 1\] is {junk} at index \(1, 2\)"):
            solve(stray, b, validate_args=True)
        assert (host(solve(stray, b, validate_args=False)) == 1).all()
    singular = device.send(among_good([[1, 0], [3, 0]]))
    with pytest.raises(ValueError, match=r"singular, but entry \[1, 1\] is 0 at index \(1, 2\)"):
        solve(singular, b, validate_args=True)
    finite = np.isfinite(host(solve(singular, b, validate_args=False))).all(axis=-1)
    assert finite.ravel().tolist() == [1] * 5 + [0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.cholesky(np.ones((2, 3))), r"cholesky: a must be square.*\(2, 3\)"),
        (lambda: L.logdet([1, 2]), r"logdet: a must be square.*\(2,\)"),
        (lambda: L.eigh(1), "eigh: a must be square"),
        (lambda: L.symmetrize(np.ones((1, 3))), "symmetrize: a must be square"),
        (lambda: L.pack_tril(np.ones((2, 3))), "pack_tril: a must be square"),
        (lambda: L.unpack_tril(np.ones(4)), r"fill a triangle.*\(4,\)"),
        (lambda: L.add_diagonal(np.eye(2), np.ones(3)), r"add_diagonal: .*\(2, 2\).*\(3,\)"),
        (lambda: L.add_diagonal(np.eye(1), np.ones(3)), "too long"),
        (lambda: L.congruence(np.eye(2), np.ones((3, 2))), r"u must have shape.*\(3, 2\)"),
        (lambda: L.solve_triangular(np.eye(2), np.ones((5, 2))), r"b must have shape.*\(5, 2\)"),
        (lambda: L.solve_triangular(np.tri(2), np.ones(2), lower=False), "upper triangular"),
        (lambda: L.cholesky_solve(np.ones((2, 1, 1)), np.ones((3, 1, 1))), "do not broadcast"),
    ],
)
def test_bad_shapes(call, message):
    with pytest.raises(ValueError, match=message):
        call()
