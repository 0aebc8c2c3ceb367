"""Running NUTS in tests, and judging its draws."""

import warnings

import arviz
import chainer.functions as F
import numpy as np
import pytest

import chainprob.distributions as D
from chainprob import infer


def sample(log_density, start, given=None, **options):
    """Warnings about the draws are collected in the result, for the tests that are about them."""
    options = {"seed": 0, "progress": False, "chains": 2, "warmup": 400, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", infer.InferenceWarning)
        fit = infer.nuts(log_density, start, given, **options)
    assert {warning.filename for warning in caught} <= {__file__}
    return fit, "\n".join(str(warning.message) for warning in caught)


def assert_moments(draws, mean, stddev):
    """Within 4.5 Monte Carlo standard errors, which must themselves be small."""
    draws = np.asarray(draws).reshape(*draws.shape[:2], -1)
    mean, stddev = (np.broadcast_to(np.ravel(x), draws.shape[2]) for x in (mean, stddev))
    for x, centre, spread in zip(np.moveaxis(draws, 2, 0), mean, stddev, strict=True):
        for values, expected in (x - centre, 0), ((x - centre) ** 2, spread**2):
            size = float(arviz.ess(values, method="mean"))
            assert size > 150
            assert values.mean() == pytest.approx(expected, abs=4.5 * values.std() / size**0.5)


def standard(p):
    return F.sum(D.Normal(0, 1).log_prob(p["x"]))
