"""Likelihoods, smoothed states and forecasts against statsmodels, on its own data, with gaps."""

import warnings

import numpy as np
import pytest
from statsmodels import datasets
from statsmodels.tsa.statespace import dynamic_factor, sarimax, structural

import chainprob.distributions as D
from chainprob import timeseries as ts
from chainprob.testing import check_equivalent

from support import host

AHEAD = 6


def with_gaps(x):
    x = np.array(x, float).reshape(len(x), -1)
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)


@pytest.fixture(scope="module")
def co2():
    return with_gaps(datasets.co2.load().data["co2"].resample("MS").mean())


@pytest.fixture(scope="module")
def macro():
    return datasets.macrodata.load().data


@pytest.fixture(scope="module")
def nile():
    return datasets.nile.load().data["volume"].to_numpy(float)[:, None]


def smoothed(theirs, parameters):
    theirs.ssm.tolerance = 0  # By default it freezes the covariances once they nearly settle.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return theirs.smooth(parameters, cov_type="none")


def close(found, expected):
    """To 1e-7 of the largest value, since a state may pass through 0."""
    check_equivalent(found, np.asarray(expected), 0, 1e-7 * np.nanmax(abs(expected)))


def compare(ours, x, result, states=slice(None), longer=None, **future):
    gaps = {"observed": ~np.isnan(x)}
    check_equivalent(ours.log_prob(x, **gaps), result.llf_obs.sum(), 0, 1e-7)
    found, start = ours.smooth(x, **gaps), result.nobs_diffuse
    close(host(found.mean)[:, states], result.smoothed_state[states].T)
    close(host(found.covariance)[:, states, states], result.smoothed_state_cov[states, states].T)
    close(host(ours.filter(x, **gaps).mean)[:, states], result.filtered_state[states].T)
    ahead, expected = (
        (longer or ours).forecast(x, AHEAD, **gaps),
        result.get_forecast(AHEAD, **future),
    )
    close(ahead.mean, np.reshape(expected.predicted_mean, (AHEAD, -1)))
    close(ahead.stddev, np.reshape(expected.se_mean, (AHEAD, -1)))
    if x.shape[1] == 1:
        found = ours.predict(x, **gaps)[start:]
        close(found.mean, result.forecasts.T[start:])
        close(found.variance[:, 0], result.forecasts_error_cov[0, 0, start:])
        errors = result.standardized_forecasts_error.T + 0 * x
        close(ours.innovations(x, **gaps)[start:], errors[start:])


def unobserved(x, parameters, **options):
    return smoothed(
        structural.UnobservedComponents(x, use_exact_diffuse=True, **options), parameters
    )


def test_the_nile(nile):
    model = ts.level(np.sqrt(1469.1)).model(np.sqrt(15099))
    check_equivalent(model.log_prob(nile), -633.464564, 0, 1e-6)
    check_equivalent(model.smooth(nile).mean[0, 0], 1111.6683, 0, 1e-4)
    compare(model, with_gaps(nile), unobserved(with_gaps(nile), [15099, 1469.1], level="llevel"))
    arma = ts.arma([0.86], [-0.52], np.sqrt(19900)).model()
    check_equivalent(arma.log_prob(nile - nile.mean()), -637.040163, 0, 1e-6)


def test_a_trend_with_seasons_and_their_components(co2):
    variances = np.array([0.03, 0.05, 1e-5, 1e-3])
    noise, *scales = np.sqrt(variances)
    model = (ts.trend(*scales[:2]) + ts.seasonal(12, scales[2])).model(noise)
    result = unobserved(co2, variances, level="lltrend", seasonal=12)
    compare(model, co2, result)
    parts = model.components(co2, observed=~np.isnan(co2))
    for name, expected in ("trend", result.level), ("seasonal", result.seasonal):
        close(parts[name].mean[:, 0], expected.smoothed)
        close(parts[name].variance[:, 0], expected.smoothed_cov)


def test_a_fixed_drift_with_waves_and_an_autoregression(co2):
    noise, level, waves, shocks = np.sqrt(variances := [0.02, 0.01, 1e-4, 0.03])
    parts = ts.trend(level, 0) + ts.seasonal(12, waves, 2) + ts.arma([0.5, 0.2], scale=shocks)
    seasons = [{"period": 12, "harmonics": 2}]
    options = {"level": "lldtrend", "freq_seasonal": seasons, "autoregressive": 2}
    result = unobserved(co2, [*variances, 0.5, 0.2], **options)
    compare(parts.model(noise), co2, result, slice(7))  # Its last state is a lag, unscaled.


def test_a_regression(macro):
    x, regressors = with_gaps(macro["infl"][:-AHEAD]), macro[["unemp", "tbilrate"]].to_numpy()
    past, future = regressors[:-AHEAD], regressors[-AHEAD:]
    result = unobserved(x, [3, 0.5], level="llevel", exog=past, mle_regression=False)
    short, longer = (
        (ts.level(0.5**0.5) + ts.regression(X)).model(3**0.5) for X in (past, regressors)
    )
    compare(short, x, result, longer=longer, exog=future)


@pytest.mark.parametrize("ma", [[0.3, -0.2], [0.0, 0.0], [1.5, 0.1]])
def test_an_arma(macro, ma):
    x = with_gaps(macro["infl"] - 4)
    theirs = sarimax.SARIMAX(x, order=(3, 0, 2), enforce_invertibility=False)
    model = ts.arma([0.4, 0.2, 0.1], ma, np.float64(2)).model()
    compare(model, x, smoothed(theirs, [0.4, 0.2, 0.1, *ma, 4]))


def test_a_seasonal_arima(co2):
    orders = {"order": (1, 1, 1), "seasonal_order": (1, 1, 1, 12)}
    x = np.where(np.arange(200)[:, None] < 14, np.nan_to_num(co2[:200], nan=316), co2[:200])
    result = smoothed(
        sarimax.SARIMAX(x, use_exact_diffuse=True, **orders), [0.3, -0.6, 0.1, -0.8, 0.09]
    )
    seasons = {"seasonal_ar": 0.1, "seasonal_ma": -0.8, "seasonal_differences": 1, "period": 12}
    model = ts.arma([0.3], [-0.6], np.float64(0.3), differences=1, **seasons).model()
    # The first 13 states are past values here, and past differences there.
    compare(model, x, result, slice(13, None))


@pytest.mark.parametrize("errors", ["unstructured", "autoregressive"])
def test_a_dynamic_factor(macro, errors):
    x = with_gaps(100 * np.diff(np.log(macro[["realgdp", "realcons", "realinv"]]), axis=0))
    loadings, phi = [0.7, 0.4, 3.0], [0.4, 0.2]
    if errors == "unstructured":
        root = np.array([[0.4, 0, 0], [0.2, 0.5, 0], [0.5, -1, 2]])
        theirs = dynamic_factor.DynamicFactor(x, 1, 2, error_cov_type=errors)
        result = smoothed(theirs, [*loadings, *root[np.tril_indices(3)], *phi])
        C, w, v = np.c_[loadings, np.zeros(3)], D.GaussianNoise([[1], [0]]), D.GaussianNoise(root)
        model = D.LinearGaussianSSM("stationary", [phi, [1, 0]], w, C, v)
    else:
        scales, rho = np.array([0.3, 0.5, 2]), [0.1, -0.2, 0.3]
        theirs = dynamic_factor.DynamicFactor(x, 1, 2, error_order=1)
        result = smoothed(theirs, [*loadings, *scales**2, *phi, *rho])
        A = np.diag([0, 0, *rho])
        A[:2, :2] = phi, [1, 0]
        w, C = D.GaussianNoise(np.diag([1, 0, *scales])), np.c_[loadings, np.zeros(3), np.eye(3)]
        model = D.LinearGaussianSSM("stationary", A, w, C, None)
    compare(model, x, result)
