import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
import scipy.optimize

from chainprob.optimize import minimize, value_and_grad
from chainprob.testing import check_equivalent


def rosenbrock(p, steepness):
    x = F.concat([p["head"][None], p["tail"]], axis=0)
    return F.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_value_and_gradient_are_scipys_own():
    example = {"head": -1, "tail": np.array([0.5, 2.0]), "unused": 7.0}
    objective, unflatten, x0 = value_and_grad(rosenbrock, example)
    with chainer.no_backprop_mode():
        value, grad = objective(x0, 100)
    assert type(value) is float
    expected = scipy.optimize.rosen(x0[:3]), np.append(scipy.optimize.rosen_der(x0[:3]), 0)
    check_equivalent((value, grad), expected, 1e-14)
    result = scipy.optimize.minimize(objective, x0, args=(100,), jac=True)
    check_equivalent(unflatten(result.x), {"head": 1, "tail": np.ones(2), "unused": 7}, 1e-5)


def test_a_float32_link_trains_to_the_least_squares_fit():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(20, 2)).astype("f4"), rng.normal(size=(20, 1)).astype("f4")
    link = L.Linear(2, 1, initialW=0)
    array, grad = link.W.array, link.W.grad
    objective, unflatten, x0 = value_and_grad(lambda m: F.mean_squared_error(m(x), y), link)
    assert x0.dtype == objective(x0)[1].dtype == np.float64
    result = scipy.optimize.minimize(objective, x0, jac=True, method="L-BFGS-B")
    assert link.W.array is array
    assert link.W.grad is grad
    assert not array.any()
    link.copyparams(unflatten(result.x))
    fit = np.linalg.lstsq(np.c_[x, np.ones(20)], y, rcond=None)[0]
    check_equivalent(link, {"/W": fit[:2].T, "/b": fit[2]}, 0, 1e-3)


@pytest.mark.parametrize(
    ("func", "error", "message"),
    [
        (lambda m: m.b.array.sum(), TypeError, "must return a Variable"),
        (lambda m: m.b, ValueError, r"one number, not shape \(2,\)"),
        (lambda m: F.sum(m.b.array), ValueError, "no gradient reaches"),
    ],
)
def test_a_bad_objective_is_named_and_the_link_restored(func, error, message):
    link = L.Bias(shape=(2,))
    objective, _, x0 = value_and_grad(func, link)
    with pytest.raises(error, match=message):
        objective(x0 + 1)
    assert not link.b.array.any()


def test_an_empty_example_is_refused():
    with pytest.raises(ValueError, match="no numbers"):
        value_and_grad(F.sum, {})


def test_minimize_returns_the_minimiser_in_the_form_of_its_start():
    start, values = {"head": -1, "tail": np.array([0.5, 2.0])}, []

    def record(intermediate_result):
        values.append(intermediate_result.fun)

    fit = minimize(rosenbrock, start, (100,), tol=1e-14, callback=record)
    check_equivalent(fit.params, {"head": 1, "tail": np.ones(2)}, 1e-5)
    assert F.exp(2 * fit.params["head"]).item() == pytest.approx(np.exp(2), rel=1e-4)
    assert start["tail"].tolist() == [0.5, 2.0]
    assert len(values) == fit.nit
    assert values[-1] == fit.fun
    assert not minimize(rosenbrock, start, (100,), "BFGS", options={"maxiter": 1}).success
    with pytest.raises(TypeError, match="takes no jac"):
        minimize(rosenbrock, start, (100,), jac=True)


def test_minimize_fits_a_copy_of_a_link():
    link = L.Bias(shape=(2,))
    fit = minimize(lambda m: F.sum((m.b - np.float32([1, 2])) ** 2), link)
    check_equivalent(fit.params, {"/b": np.array([1, 2])}, 1e-5)
    assert not link.b.array.any()
    assert isinstance(fit.params.b, chainer.Parameter)
