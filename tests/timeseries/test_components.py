"""The building blocks with the rest of the library, and the map onto stationary coefficients."""

import pickle

import chainer
import chainer.functions as F
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.tsa.statespace.tools import constrain_stationary_univariate

import chainprob
import chainprob.distributions as D
from chainprob import constraints
from chainprob import timeseries as ts
from chainprob.optimize import minimize
from chainprob.testing import check_equivalent, check_grads
from chainprob.transforms import StationaryAR, transform_to

from support import host, leaf, slopes
from support.state_space import DIGITS, exactly, settled

RNG = np.random.default_rng(0)
X, REGRESSORS = RNG.normal(size=(16, 1)).cumsum(0), RNG.normal(size=(16, 2))
VALUES = {"scale": np.array(0.4), "ar": np.array([0.5, -0.25]), "ma": np.array([0.375])}


def everything(scale, ar, ma, regressors=REGRESSORS):
    seasons = {"period": 2, "seasonal_ar": ma / 2, "seasonal_ma": -ma}
    parts = ts.trend(scale, 0) + ts.seasonal(4, scale / 2, 2) + ts.arma(ar, ma, 0.5, **seasons)
    return (parts + ts.regression(regressors, 0.125)).model(scale * 2)


def test_gradients_reach_every_parameter():
    check_grads(lambda p: everything(**p).log_prob(X), VALUES)


def test_the_components_add_up_to_the_signal(device):
    leaves = {name: leaf(value, np.float64, device) for name, value in VALUES.items()}
    model = everything(**leaves, regressors=device.send(REGRESSORS))
    parts, states = model.components(device.send(X)), host(model.smooth(device.send(X)).mean)
    assert list(parts) == list(model.states) == ["trend", "seasonal", "arma", "regression"]
    signal = (host(model.state_space.observation_matrix) @ states[..., None])[..., 0]
    check_equivalent(sum(host(part.mean) for part in parts.values()), signal, 1e-10)
    effect = (states[:, model.states["regression"]] * REGRESSORS).sum(1)
    check_equivalent(parts["regression"].mean[:, 0], effect, 1e-10)


def test_fixed_components_are_least_squares():
    design = np.c_[np.ones(16), np.arange(16), REGRESSORS]
    model = (ts.trend(0, 0) + ts.regression(REGRESSORS)).model(2)
    first = model.smooth(X)[0]
    expected = np.linalg.lstsq(design, X[:, 0], rcond=None)[0], 4 * np.linalg.inv(design.T @ design)
    check_equivalent((first.mean, first.covariance), expected, 1e-10)


def test_a_constant_beside_a_level_is_undetermined_but_forecasts_are_not():
    ones = np.ones((16, 1))
    twice, once = (
        (ts.level(1.0) + ts.regression(3 * ones)).model(1),
        ts.level(np.float64(1)).model(1),
    )
    assert np.isinf(host(twice.components(X)["level"].variance)).all()
    found, expected = (model.forecast(X[:12], 4) for model in (twice, once))
    check_equivalent((found.mean, found.variance), (expected.mean, expected.variance), 1e-10)
    check_equivalent(twice.log_prob(X), once.log_prob(X) - np.log(10) / 2, 1e-12)


def test_both_kinds_of_fixed_seasons_agree():
    dummy, waves = ((ts.level(np.float64(1)) + ts.seasonal(4, 0, k)).model(1) for k in (None, 2))
    gaps = {"mask": np.arange(16) != 1}
    found, expected = (model.components(X, **gaps)["seasonal"] for model in (dummy, waves))
    check_equivalent((found.mean, found.variance), (expected.mean, expected.variance), 1e-9)


def test_batches_broadcast():
    scale, ar = np.array([[0.25], [0.5]]), np.array([[0.5, -0.25], [0.125, 0.25], [0, 0]])
    model = everything(scale, ar, VALUES["ma"])
    assert (model.batch_shape, model.event_shape) == ((2, 3), (16, 1))
    expected = everything(scale[1, 0], ar[1], VALUES["ma"]).log_prob(X)
    check_equivalent((model.log_prob(X)[1, 1], model[1, 1].log_prob(X)), (expected,) * 2, 1e-12)


def test_a_model_follows_its_parameters_and_pickles():
    scale = chainer.Parameter(np.array(1.0))
    model, optimizer = ts.level(scale).model(1), chainer.optimizers.SGD(0.01)
    link = chainer.Link()
    with link.init_scope():
        link.scale = scale
    optimizer.setup(link).update(lambda: -model.log_prob(X))
    assert scale.array != 1
    expected = ts.level(scale.array.copy()).model(1).log_prob(X)
    check_equivalent(
        [d.log_prob(X) for d in (model, pickle.loads(pickle.dumps(model)))], [expected] * 2
    )
    scale.array[...] = -1
    with pytest.raises(ValueError, match="factor must hold"):
        model.log_prob(X)


def test_series_as_users_hold_them():
    series = pd.Series(np.where(np.arange(16) == 5, np.nan, X[:, 0]))
    frame = pd.DataFrame(REGRESSORS)
    expected = everything(**VALUES).log_prob(X, mask=np.arange(16) != 5)
    found = everything(**VALUES, regressors=frame).log_prob(series, observed=series.notna())
    check_equivalent(found, expected, 1e-12)
    narrow = everything(**{name: value.astype("f") for name, value in VALUES.items()})
    assert narrow.log_prob(X).dtype == ts.level(1).model(1).log_prob(X).dtype == np.float32
    check_equivalent(host(narrow.log_prob(X)).astype(float), everything(**VALUES).log_prob(X), 1e-6)


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_fitted_autoregression_maximises_the_closed_form(jit):
    x = host(ts.arma([0.7], scale=np.float64(1)).model(num_steps=60).sample(rng=RNG))

    def loss(p):
        return -ts.arma(StationaryAR()(p["ar"]), scale=F.exp(p["log_scale"])).model().log_prob(x)

    def closed_form(p):
        ar, scale = F.tanh(p[0]), F.exp(p[1])
        first = D.Normal(0, scale / F.sqrt(1 - ar * ar)).log_prob(x[0, 0])
        return -first - F.sum(D.Normal(ar * x[:-1], scale).log_prob(x[1:]))

    fit = minimize(loss, {"ar": np.zeros(1), "log_scale": np.zeros(())}, jit=jit)
    assert fit.success
    check_equivalent(fit.fun, minimize(closed_form, np.zeros(2)).fun, 1e-10)


@pytest.mark.parametrize("roots", [[0.999999], [0.99, 0.99], [0.95] * 3, [-0.999, 0.999, 0.5]])
def test_stationary_variances_near_a_unit_root(roots):
    model = ts.arma(-np.poly(roots)[1:]).model(num_steps=1)
    A, n = host(model.state_space.transition_matrix)[0], len(roots)
    with mp.workdps(DIGITS):
        expected = settled(exactly(A), exactly(np.zeros(n)), exactly(np.eye(n, 1)))[1][0, 0]
    check_equivalent(model.variance[0, 0], float(expected), 1e-8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ts.level(-1), "level: scale must hold non-negative"),
        (lambda: ts.level(1).model(np.nan), "noise_scale must hold"),
        (lambda: ts.level(1) + ts.level(2), "two components are named 'level'"),
        (lambda: ts.seasonal(52.18, 1), "without harmonics, period"),
        (lambda: ts.seasonal(12, 1, 7), "7 harmonics need a period of at least 14"),
        (lambda: ts.regression([[1, np.nan]]), r"regressors must hold .* at index \(0, 1\)"),
        (lambda: ts.regression(REGRESSORS, [1, 2, 3]), "2 regressors, but scale has shape"),
        (lambda: ts.arma(seasonal_ma=[0.5]), "need a period"),
        (lambda: ts.arma([1.0]).model().log_prob(X), "stationary start needs"),
        (lambda: ts.trend(np.ones(2), np.ones(3)).model().log_prob(X), "do not broadcast"),
        (
            lambda: ts.trend(np.ones(2), np.ones(2, "f")).model().log_prob(X),
            "level_scale is float64",
        ),
        (lambda: ts.level(0).model().log_prob(X), "no density at step 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


@settings(max_examples=25)
@given(st.lists(st.floats(-5, 5), min_size=1, max_size=6))
def test_the_map_onto_stationary_coefficients(values):
    onto, x = transform_to(constraints.stationary), leaf(values, float)
    y, log_det = onto.forward_and_log_det(x)
    check_equivalent(y, constrain_stationary_univariate(-host(x)), 1e-12, 1e-12)
    assert constraints.stationary.check(y)
    check_equivalent(onto.inverse(y), x, 1e-7, 1e-7)
    jacobian = np.array([slopes(y[i], x)[0] for i in range(len(values))])
    check_equivalent(log_det, np.linalg.slogdet(jacobian)[1], 1e-8, 1e-8)


@given(st.lists(st.floats(-1.5, 1.5), min_size=1, max_size=4))
def test_the_constraint_agrees_with_the_roots(values):
    size = abs(np.roots([1, *-np.array(values)])).max()
    if abs(size - 1) > 1e-3:
        assert constraints.stationary.check(np.array(values)) == (size < 1)
        assert np.isfinite(host(StationaryAR().inverse(np.array(values)))).all() == (size < 1)


def test_a_prior_on_stationary_coefficients_is_recorded():
    prior = D.TransformedDistribution(D.Independent(D.Normal(np.zeros(3), 1), 1), StationaryAR())
    y, log_prob = prior.sample_and_log_prob(4, np.random.default_rng(0))
    check_equivalent(chainprob.jit(prior.log_prob)(y.array), log_prob, 1e-9)


def test_forecasts_have_intervals_and_scores_entry_by_entry():
    model = ts.level(np.float64(1)).model(2)
    future, outcome = model.forecast(X, 3), X[-3:]
    mean, stddev = host(future.mean), host(future.stddev)
    check_equivalent(future.interval(0.9), stats.norm(mean, stddev).interval(0.9), 1e-12)
    z = (outcome - mean) / stddev
    each = stddev * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    check_equivalent((future.median, future.crps(outcome)), (mean, each.sum()), 1e-12)
    assert [end.item() for end in model.predict(X)[0].interval(0.5)] == [-np.inf, np.inf]
    joint = D.MultivariateNormal(mean[:2, 0], [[4, 1], [1, 9]])
    check_equivalent(joint.interval(0.9), stats.norm(mean[:2, 0], [2, 3]).interval(0.9), 1e-12)
    check_grads(lambda s: ts.level(s).model(2).forecast(X, 3).crps(outcome), np.array(1.0))
