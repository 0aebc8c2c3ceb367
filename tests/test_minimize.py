"""Hard likelihoods for `minimize`, against the optima of SciPy and statsmodels."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
import scipy.optimize
import statsmodels.api as sm
from chainer.utils.type_check import InvalidType
from scipy import stats

import chainprob
import chainprob.distributions as D
from chainprob.optimize import minimize

exhaustive = pytest.mark.exhaustive
SEEDS = [seed if seed < 2 else pytest.param(seed, marks=exhaustive) for seed in range(20)]
METHODS = ["L-BFGS-B", "BFGS", "CG", "Newton-CG", "TNC", "SLSQP", "trust-constr"]
WITH_HESSIAN = ["dogleg", "trust-ncg", "trust-exact", "trust-krylov"]
WITHOUT_GRADIENT = ["Nelder-Mead", "Powell", "COBYLA"]


def pareto_loss(p, x):
    return -F.sum(D.GeneralizedPareto(0, F.exp(p[0]), p[1]).log_prob(x))


def poisson_loss(b, x, y):
    return -F.sum(D.Poisson(F.exp(F.matmul(x, b[:, None])[:, 0])).log_prob(y))


def weibull_loss(p, x):
    return -F.sum(D.Weibull(F.exp(p[0]), F.exp(p[1])).log_prob(x - p[2]))


def el_nino():
    readings = sm.datasets.elnino.load_pandas().data.to_numpy()[:, 1:].ravel()
    return readings[readings > 25.5] - 25.5


def executions():
    data = sm.datasets.cpunish.load_pandas()
    return sm.add_constant(data.exog).to_numpy(), data.endog.to_numpy()


def unscaled_regression(seed, rows=200, columns=4):
    rng = np.random.default_rng(seed)
    scales = 10 ** rng.uniform(-3, 5, columns)
    x = rng.normal(size=(rows, columns))
    y = rng.poisson(np.exp(1 + x @ rng.normal(0, 0.6 / columns**0.5, columns)))
    x = sm.add_constant((x + rng.uniform(0, 5, columns)) * scales)
    return x, y, sm.GLM(y, x, sm.families.Poisson()).fit(tol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_a_first_step_off_the_support_is_retried(method):
    fit = minimize(pareto_loss, np.array([0, 0.1]), (el_nino(),), method)
    assert fit.success
    assert fit.x == pytest.approx([0.04315, -0.15798], abs=1e-4)
    assert fit.fun == pytest.approx(120.38185, abs=1e-5)
    assert abs(fit.get("grad", fit.jac)).max() < 1e-5


@pytest.mark.parametrize(
    "method", [METHODS[0], *[pytest.param(name, marks=exhaustive) for name in METHODS[1:]]]
)
def test_a_first_step_to_invalid_parameters_is_retried(method):
    x, y = executions()
    fit = minimize(poisson_loss, np.zeros(7), (x, y), method)
    assert fit.success
    assert fit.fun == pytest.approx(32.125599, abs=1e-6)


@pytest.mark.filterwarnings("ignore:Method .* does not use gradient")
@pytest.mark.parametrize("method", METHODS + WITH_HESSIAN + WITHOUT_GRADIENT)
@pytest.mark.parametrize("beyond", ["inf", "-inf", "nan", "1e300", "raise"])
def test_every_method_backs_off(method, beyond):
    """The loss is -50 x - log(0.1 - x), and a step of ordinary length leaves its domain."""
    seen, calls = [], []

    def loss(p):
        calls.append(p.array[0])
        if p.array[0] < 0.1:
            return F.sum(-50 * p - F.log(0.1 - p))
        if beyond == "raise":
            raise ValueError("out of range")
        return F.sum(p) + float(beyond)

    more = {"hess": lambda x: np.diag((0.1 - x) ** -2)} if method in WITH_HESSIAN else {}
    fit = minimize(
        loss, np.array([-0.3]), (), method, callback=lambda x, *_: seen.append(x), **more
    )
    assert max(calls) >= 0.1
    assert fit.success
    assert fit.x == pytest.approx([0.08], abs=1e-7)
    assert seen[-1] == pytest.approx(fit.x)
    assert fit.nfev == len(calls)


@pytest.mark.parametrize("seed", SEEDS)
def test_generalised_pareto(seed):
    rng = np.random.default_rng(seed)
    x = stats.genpareto(rng.uniform(-0.4, 0.6), 0, 10 ** rng.uniform(-1, 2)).rvs(200, rng)
    shape, _, scale = stats.genpareto.fit(x, floc=0)
    fit = minimize(pareto_loss, np.array([0, 0.1]), (x,))
    assert fit.success
    assert fit.fun <= stats.genpareto.nnlf((shape, 0, scale), x) + 1e-9
    assert fit.x == pytest.approx([np.log(scale), shape], abs=1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_poisson_regression_with_unscaled_inputs(seed):
    x, y, expected = unscaled_regression(seed)
    fit = minimize(poisson_loss, np.zeros(5), (x, y))
    assert fit.success
    assert fit.fun == pytest.approx(-expected.llf, abs=1e-8)
    assert abs((fit.x - expected.params) / expected.bse).max() < 1e-4


@pytest.mark.parametrize("seed", SEEDS)
def test_weibull_with_a_free_threshold(seed):
    rng = np.random.default_rng(seed)
    k, threshold, scale = rng.uniform(1.5, 4), rng.uniform(-5, 50), 10 ** rng.uniform(-0.5, 1.5)
    x = stats.weibull_min(k, threshold, scale).rvs(300, rng)
    k, threshold, scale = found = stats.weibull_min.fit(x, k, loc=threshold, scale=scale)
    fit = minimize(weibull_loss, np.array([0, 0, x.min() - 1]), (x,))
    assert fit.success
    assert fit.fun <= stats.weibull_min.nnlf(found, x) + 1e-9
    assert fit.x == pytest.approx([np.log(k), np.log(scale), threshold], abs=1e-2)


@exhaustive
def test_hundreds_of_unscaled_inputs():
    x, y, expected = unscaled_regression(0, 1000, 150)
    fit = minimize(poisson_loss, np.zeros(151), (x, y), options={"ftol": 1e-5})
    assert fit.success
    assert fit.fun == pytest.approx(-expected.llf, abs=1e-6)


def test_thousands_of_parameters_cost_no_call_each():
    weights = np.linspace(1, 30, 5000)
    fit = minimize(lambda p: F.sum(weights * F.cosh(p - 1)), np.zeros(5000))
    assert fit.success
    assert fit.x == pytest.approx(np.ones(5000), abs=1e-5)
    assert fit.nfev < 500


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_float32_succeeds_at_its_own_precision(seed):
    x, y, expected = unscaled_regression(seed)
    fit = minimize(poisson_loss, np.zeros(5, "f4"), (x.astype("f4"), y))
    assert fit.success
    assert abs((fit.x - expected.params) / expected.bse).max() < 0.02


@pytest.mark.parametrize(
    ("factor", "offset", "unit"),
    [(1e-14, 0, 1), (1e14, 0, 1), (1, 1e9, 1), (1, 0, 1e9), (1, 0, 1e-9)],
)
def test_units_do_not_matter(factor, offset, unit):
    x = el_nino()
    fit = minimize(lambda p: factor * pareto_loss(p / unit, x) + offset, np.array([0, 0.1 * unit]))
    assert fit.success
    assert fit.x / unit == pytest.approx([0.04315, -0.15798], abs=1e-4)


@pytest.mark.parametrize("method", ["L-BFGS-B", "TNC", "SLSQP", "trust-constr"])
def test_a_gradient_that_presses_on_a_bound_is_no_failure(method):
    x, bounds = el_nino(), [(None, None), (0, 1)]
    fit = minimize(pareto_loss, np.array([1.0, 0.5]), (x,), method, bounds=bounds)
    assert fit.success
    assert fit.x == pytest.approx([np.log(x.mean()), 0], abs=1e-6)


@pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
def test_nor_is_one_that_presses_on_a_constraint(method):
    x, level = el_nino(), scipy.optimize.LinearConstraint([[0, 1]], 0, 0)
    fit = minimize(pareto_loss, np.array([1.0, 0.5]), (x,), method, constraints=level)
    assert fit.success
    assert fit.x == pytest.approx([np.log(x.mean()), 0], abs=1e-3)


def test_a_constrained_search_that_stops_short_fails():
    circle = {"type": "ineq", "fun": lambda x: 1 - x @ x}
    fit = minimize(F.sum, np.zeros(2), method="SLSQP", constraints=circle)
    assert fit.success
    assert fit.x == pytest.approx([-(0.5**0.5)] * 2, abs=1e-4)
    fit = minimize(lambda p: 1e-9 * F.sum(p), np.zeros(2), method="SLSQP", constraints=circle)
    assert not fit.success
    assert "within the constraints" in fit.message
    loose = {"type": "ineq", "fun": lambda b: 100 - b[0]}
    fit = minimize(poisson_loss, np.zeros(7), executions(), "SLSQP", constraints=loose, tol=1e-3)
    assert fit.success == (fit.fun < 32.2)


@pytest.mark.parametrize("seed", SEEDS[:8])
def test_a_minimum_on_a_kink_is_a_success(seed):
    x = np.random.default_rng(seed).laplace(3, 2, 51)
    fit = minimize(lambda p: -F.sum(D.Laplace(p[0], F.exp(p[1])).log_prob(x)), np.zeros(2))
    assert fit.success
    assert [fit.x[0], np.exp(fit.x[1])] == pytest.approx(stats.laplace.fit(x), abs=1e-4)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=exhaustive) for seed in range(6)])
def test_a_kink_short_of_the_minimum_is_no_success(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 4))
    y = x @ rng.normal(size=4) + rng.laplace(size=60)
    least = scipy.optimize.linprog(
        np.r_[np.zeros(4), np.ones(120)],
        A_eq=np.c_[x, np.eye(60), -np.eye(60)],
        b_eq=y,
        bounds=[(None, None)] * 4 + [(0, None)] * 120,
    ).fun
    fit = minimize(lambda b: F.sum(F.absolute(F.matmul(x, b[:, None])[:, 0] - y)), np.zeros(4))
    assert fit.fun - least < (1e-5 if fit.success else 0.1)


def test_redundant_and_unbounded_logits_are_a_success():
    fit = minimize(lambda p: -F.sum(D.Categorical(logit=p).log_prob([0, 1, 1, 1])), np.zeros(3))
    assert fit.success
    assert F.softmax(fit.params, 0).array == pytest.approx([0.25, 0.75, 0], abs=1e-6)
    assert abs(fit.x).max() < 100


@pytest.mark.parametrize(
    ("loss", "start"),
    [
        (F.sum, [0.0]),
        (lambda p: -F.sum(F.log(p)), [1.0]),
        (lambda p: -F.sum(D.Uniform(0, p).log_prob(np.array([1.0, 2.0]))), [5.0]),
        (lambda p: -D.Normal(p[0], F.exp(p[1])).log_prob(np.array(1.0)), [0.0, 0.0]),
        (lambda p: weibull_loss(p, 5 + np.linspace(0.1, 2, 30) ** 4), [0.0, 0.0, 4.0]),
    ],
    ids=["line", "logarithm", "edge", "collapse", "pole"],
)
def test_no_success_where_the_gradient_never_vanishes(loss, start):
    fit = minimize(loss, np.array(start), options={"maxfun": 600})
    assert not fit.success
    assert np.isfinite(fit.fun)
    assert fit.fun == loss(fit.params).item() < loss(chainer.Variable(np.array(start))).item()


def test_a_random_loss_is_no_success():
    rng = np.random.default_rng(0)
    fit = minimize(lambda p: F.sum(D.Normal(p, 1).sample(rng=rng) ** 2), np.ones(2))
    assert not fit.success
    assert "different losses" in fit.message


def test_a_bad_start_is_an_error():
    with pytest.raises(ValueError, match=r"loss is infinite \(inf\) at the start"):
        minimize(pareto_loss, np.array([0, -2.0]), (el_nino(),))
    with pytest.raises(ValueError, match="loss is NaN at the start"):
        minimize(lambda p: F.sum(p * np.nan), np.zeros(1))
    with np.errstate(all="ignore"), pytest.raises(ValueError, match=r"gradient of .*'b'.* is inf"):
        minimize(lambda p: p["a"] + F.sqrt(p["b"]), {"a": 0, "b": 0})
    with pytest.raises(ValueError, match="Normal: scale must"):
        minimize(lambda p: D.Normal(0, p).log_prob(1), -1.0)


def test_other_errors_and_a_callbacks_stop_get_through():
    def loss(p):
        return F.sum({0.0: (p - 1) ** 2}[p.array[0]])

    def stop(intermediate_result):
        raise StopIteration

    with pytest.raises(KeyError):
        minimize(loss, np.zeros(1))
    fit = minimize(pareto_loss, np.array([0, 0.1]), (el_nino(),), callback=stop)
    assert (fit.success, fit.nit) == (False, 1)


def test_a_float32_prior_beside_a_float64_term_names_the_setting():
    def loss(p):
        return F.sum((p - 1) ** 2) + D.Normal(0, 1).entropy

    with pytest.raises(InvalidType, match=r"(?s)Expect.*chainer\.config\.dtype = numpy\.float64"):
        minimize(loss, np.zeros(1))
    with chainer.using_config("dtype", np.float64):
        assert minimize(loss, np.zeros(1)).x == pytest.approx([1])


def rosenbrock(p, steepness):
    return F.sum(steepness * (p["x"][1:] - p["x"][:-1] ** 2) ** 2 + (1 - p["x"][:-1]) ** 2)


def test_the_hessian():
    x = np.array([0.3, -1.2, 2])
    found = chainprob.optimize.hessian(rosenbrock, {"x": x, "y": np.ones(1)}, 100)
    np.testing.assert_allclose(found, np.pad(scipy.optimize.rosen_hess(x), (0, 1)), rtol=1e-13)
    link, data = chainer.links.Linear(2, 1), np.float32([[1, 2], [3, 5]])
    design = np.column_stack([data, np.ones(2)])
    found = chainprob.optimize.hessian(lambda m: F.sum(m(data) ** 2), link)
    np.testing.assert_allclose(found, 2 * design.T @ design, rtol=1e-6)
    assert link.W.grad_var is None or np.isnan(link.W.grad).all()


@pytest.mark.parametrize("method", ["dogleg", "trust-exact", "trust-ncg", "trust-krylov"])
def test_methods_that_need_the_hessian_get_it(method):
    data = np.array([0.01, 0.03, 0.02])
    fit = minimize(lambda rate: -F.sum(D.Exponential(rate).log_prob(data)), 900.0, method=method)
    assert fit.success
    assert fit.x == pytest.approx([50])
    assert fit.nhev > 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_recorded_objective(dtype):
    calls = []
    start = {"x": np.zeros(4, dtype)}
    fit = minimize(lambda p, *args: calls.append(0) or rosenbrock(p, *args), start, 100, jit=True)
    assert fit.success
    np.testing.assert_allclose(fit.x, 1, atol=1e-3 if dtype == "float32" else 1e-7)
    assert len(calls) <= 4 < 20 < fit.nfev

    with chainer.using_config("dtype", np.dtype(dtype)):
        link, x = chainer.links.Linear(1, 1, initialW=0), np.arange(3, dtype=dtype)[:, None]
    calls.clear()
    fit = minimize(lambda m: calls.append(0) or F.sum((link(x) - 2 * x - 1) ** 2), link, jit=True)
    np.testing.assert_allclose(fit.x, [2, 1], atol=1e-4)
    assert len(calls) <= 4 < fit.nfev
    assert link.W.item() == 0
    with pytest.raises(chainprob.JitError):
        minimize(lambda x: x * x.item(), 1.0, jit=True)
