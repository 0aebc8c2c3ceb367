"""Unchecked, a scale of exactly 0 gives its limit."""

import numpy as np
import pytest

import chainprob
import chainprob.distributions as D

from support import host, leaf, slopes
from support.families import FAMILIES

INF = np.inf
ROWS = {
    **{name: ({"loc": 1}, "scale", 1) for name in "Normal Laplace Logistic Gumbel Cauchy".split()},
    "StudentT": ({"df": 3, "loc": 1}, "scale", 1),
    "Uniform": ({"loc": 1}, "scale", 1),
    "GeneralizedPareto": ({"loc": 1, "concentration": -0.2}, "scale", 1),
    "GeneralizedExtremeValue": ({"loc": 1, "concentration": 0.2}, "scale", 1),
    "GeneralizedNormal": ({"loc": 1, "power": 1.5}, "scale", 1),
    "AsymmetricLaplace": ({"loc": 1, "asymmetry": 2}, "scale", 1),
    "SkewNormal": ({"loc": 1, "skew": 2}, "scale", 1),
    "Gompertz": ({"concentration": 0.5}, "scale", 0),
    "LogLogistic": ({"k": 3}, "scale", 0),
    "TruncatedNormal": ({"loc": 1, "low": 0, "high": 2}, "scale", 1),
    "TanhNormal": ({"loc": 0.5}, "scale", np.tanh(0.5)),
    "LogNormal": ({"mu": 1}, "sigma", np.e),
    "HalfNormal": ({}, "scale", 0),
    "HalfCauchy": ({}, "scale", 0),
    "Gamma": ({"k": 2}, "theta", 0),
    "InverseGamma": ({"k": 3}, "scale", 0),
    "Weibull": ({"k": 2}, "scale", 0),
    "Pareto": ({"alpha": 3}, "scale", 0),
}


def build(name, scale, validate_args=False):
    others, key, _ = ROWS[name]
    return getattr(D, name)(**others, **{key: scale}, validate_args=validate_args)


def test_every_family_of_scalars_with_a_scale_has_a_row():
    classes = {getattr(D, row.name.split("-")[0], None) for row in FAMILIES}
    scaled = {
        cls.__name__
        for cls in classes - {None}
        if issubclass(cls, D.ElementwiseDistribution)
        and {"scale", "sigma", "theta"} & cls.arg_constraints.keys()
    }
    assert scaled == ROWS.keys()


@pytest.mark.parametrize("name", ROWS)
def test_a_point_mass(name):
    with pytest.raises(ValueError, match="must hold positive"):
        build(name, 0, None)
    d, point = build(name, np.zeros(())), ROWS[name][2]
    x, own = d.sample_and_log_prob(5)
    np.testing.assert_allclose(host(x), point, 1e-14)
    assert (host(own) == INF).all()
    around = host(x)[0] + np.array([-0.1, 0, 0.1, np.nan])
    expected = {
        "log_prob": [-INF, INF, -INF],
        "cdf": [0, 1, 1],
        "log_cdf": [-INF, 0, 0],
        "survival_function": [1, 0, 0],
        "log_survival_function": [0, -INF, -INF],
    }
    for method, values in expected.items():
        np.testing.assert_array_equal(host(getattr(d, method)(around)), [*values, np.nan], method)
    np.testing.assert_allclose(host(d.icdf([0, 0.3, 1, 2])), [point] * 3 + [np.nan], 1e-14)
    if name != "TanhNormal":  # it has no moments
        near = build(name, np.array(1e-12))
        for moment in ("mean", "mode", "variance", "stddev"):
            found, limit = (host(getattr(member, moment)) for member in (d, near))
            np.testing.assert_allclose(found, limit, atol=1e-9, err_msg=moment)
        assert d.entropy.item() == -INF


@pytest.mark.parametrize("name", ROWS)
def test_gradients_are_the_limits_too(name):
    found = []
    for value in (0, 1e-9):
        scale = leaf(value, "d")
        found += slopes(build(name, scale).sample(5, np.random.default_rng(0)), scale)
    np.testing.assert_allclose(*found, atol=1e-6)
    scale = leaf(0, "d")
    assert slopes(build(name, scale).log_prob(ROWS[name][2] + 0.1), scale) == [0]


def test_only_that_member_changes(device):
    loc, scale = leaf([1, 1, 1, np.nan], device=device), leaf([0, 1, -1, 0], device=device)
    d = D.Normal(loc, scale, validate_args=False)
    x = d.sample()
    assert host(x)[0] == 1
    assert np.isfinite(host(x)).tolist() == [True, True, False, False]
    np.testing.assert_array_equal(slopes(x, loc)[0], [1, 1, np.nan, np.nan])
    np.testing.assert_allclose(host(d.log_prob(1)), [INF, -0.9189385, np.nan, np.nan], 1e-6)
    np.testing.assert_array_equal(host(d.log_scale), [-INF, 0, np.nan, -INF])
    prior = D.Normal(1, 1)
    for pair in ((d, prior), (prior, d)):
        np.testing.assert_array_equal(
            host(chainprob.kl_divergence(*pair)), [INF, 0, np.nan, np.nan]
        )
    assert np.isnan(host(chainprob.kl_divergence(d, d))[0])  # it depends on the path


def test_other_forms_of_a_zero_scale():
    assert D.Normal(1, log_scale=-INF, validate_args=False).sample().item() == 1
    assert D.Independent(D.Normal([1], 0, validate_args=False), 1).sample().item() == 1
    assert D.TruncatedNormal(3, 0, 0, 2, validate_args=False).sample().item() == 2
    x = D.LogisticNormal([0], 0, validate_args=False).sample()
    np.testing.assert_allclose(host(x), [0.5, 0.5])
