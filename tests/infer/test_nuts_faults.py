"""What NUTS does when a model, a start or a run goes wrong."""

import importlib
import itertools
import signal
import sys

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer.utils.type_check import InvalidType
from scipy import stats

import chainprob.distributions as D
from chainprob import constraints, infer
from chainprob import transforms as T
from chainprob._jit.plan import Plan

from support.posteriors import assert_moments, sample, standard

POSITIVE = constraints.positive


@pytest.mark.parametrize(
    "wall",
    [
        lambda x: 0 * D.Normal(0, x).log_prob(0),  # raises
        lambda x: 0 * F.log(x),  # NaN
        lambda x: D.Uniform(0, 50).log_prob(x),  # -inf
    ],
)
def test_an_invalid_point_is_a_divergence(wall):
    eager = []

    def log_density(p):
        eager.extend([p["x"].item()] if type(p["x"].array) is np.ndarray else [])
        return standard(p) + wall(p["x"])

    fit, warned = sample(log_density, {"x": 0.01}, draws=4000)
    assert sum(x > 0 for x in eager) < 10  # valid points stay in machine code, on every thread
    assert "divergence" in warned
    assert_moments(fit.posterior["x"].values, stats.halfnorm.mean(), stats.halfnorm.std())


def test_debug_mode_runs_eagerly_and_survives_a_nan():
    with chainer.using_config("debug", True):
        options = {"chains": 1, "warmup": 30, "draws": 30}
        fit, warned = sample(lambda p: standard(p) + 0 * F.log(p["x"]), {"x": 1}, **options)
    assert (fit.posterior["x"] > 0).all()
    assert "recorded" not in warned


def test_a_prior_that_was_built_in_float32():
    prior = D.Normal(0, 1)
    with pytest.raises(InvalidType, match="Build priors inside log_density"):
        infer.nuts(lambda p: prior.log_prob(p["x"]) + standard(p), {"x": 0})


def test_python_is_not_entered_for_each_gradient():
    entered = []

    def log_density(p):
        entered.append(0)
        return standard(p)

    with pytest.MonkeyPatch.context() as patch:
        run = Plan.run
        patch.setattr(Plan, "run", lambda *args: entered.append(0) or run(*args))
        fit = sample(log_density, {"x": np.zeros(3)})[0]
    assert len(entered) < 50 < 4000 < fit.sample_stats["n_steps"].sum()


@pytest.mark.exhaustive
def test_a_posterior_that_lies_off_the_path_of_its_start():
    calls = []

    def log_density(p):
        calls.append(0)
        # The shares underflow in the posterior alone, and the map then takes its careful branch.
        shares = F.log_softmax(F.stack([0 * p["x"], 0 * p["x"], -p["x"]]), 0)
        free = T.transform_to(constraints.log_simplex).inverse(shares)
        return D.Normal(300, 1).log_prob(p["x"]) + 0 * F.sum(free)

    first, again = (sample(log_density, {"x": 0})[0].posterior["x"].values for _ in range(2))
    assert_moments(first, 300, 1)
    np.testing.assert_array_equal(first, again)
    assert 600 < len(calls) < 1500


def test_a_model_that_cannot_be_recorded_says_why():
    def log_density(p):
        return standard(p) if p["x"].item() < 100 else -p["x"]

    fit, warned = sample(log_density, {"x": 0}, chains=1, warmup=100, draws=100)
    assert "cannot be recorded" in warned
    assert 'p["x"].item()' in warned
    assert 0.6 < fit.posterior["x"].std() < 1.5


def test_chains_that_disagree_or_crawl():
    def two_peaks(p):
        return F.logsumexp(D.Normal([-0.3, 0.3], 0.02).log_prob(p["x"][1])) - p["x"][0] ** 2

    warned = sample(two_peaks, {"x": [0, 0]}, chains=8, draws=500)[1]
    assert "disagree on x[1]: R-hat" in warned
    assert "effective sample size of x[1] is" in warned
    assert "max_depth=1" in sample(standard, {"x": np.zeros(30)}, max_depth=1, draws=50)[1]


def test_draws_that_round_onto_a_bound():
    given = {"x": constraints.unit_interval}
    assert (
        "nearer to its bound"
        in sample(lambda p: D.Beta(2, 0.01).log_prob(p["x"]), {"x": 0.5}, given)[1]
    )


class Counted(chainer.FunctionNode):
    """Runs in Python at every gradient, and acts on the 3000th."""

    def __init__(self, calls, action):
        self.act = lambda: next(calls) != 3000 or action()

    def forward(self, inputs):
        self.act()
        return (inputs[0].copy(),)

    def backward(self, indexes, gradients):
        return gradients


def acting(action):
    calls = itertools.count()  # which two threads can share
    return lambda p: Counted(calls, action).apply([standard(p)])[0]


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_returns_the_draws_so_far():
    fit, warned = sample(acting(interrupt), {"x": 0}, warmup=50, draws=10**5, chains=3)
    assert "was stopped" in warned
    assert 50 < fit.posterior.sizes["draw"] == fit.sample_stats.sizes["draw"] < 10**5
    assert np.isfinite(fit.posterior["x"]).all()
    with pytest.raises(KeyboardInterrupt, match="warm-up"):
        sample(acting(interrupt), {"x": 0}, warmup=10**5)


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_stops_machine_code_too():
    refusals = itertools.count()

    def log_density(p):  # only the points beyond the wall at 0 reach Python
        if type(p["x"].array) is np.ndarray and p["x"].array < 0 and next(refusals) == 300:
            interrupt()
        return standard(p) + 0 * D.Normal(0, p["x"]).log_prob(0)

    fit, warned = sample(log_density, {"x": 2}, warmup=20, draws=10**5)
    assert "was stopped" in warned
    assert "recorded" not in warned
    assert (fit.posterior["x"] > 0).all()


def test_a_bug_in_the_model_is_raised():
    with pytest.raises(KeyError, match="typo"):
        sample(acting(lambda: {}["typo"]), {"x": 0}, draws=10**5)


class Reversed(T.Affine):
    def forward(self, x):
        return x[::-1]


def scaled(p):
    return D.Normal(p["loc"], p["scale"]).log_prob(1)


@pytest.mark.parametrize(
    ("error", "message", "arguments", "options"),
    [
        (
            ValueError,
            r"start\['x'\] .* x\[1\] is -2",
            (standard, {"x": [1, -2]}, {"x": POSITIVE}),
            {},
        ),
        (ValueError, r"start\['x'\] .* x is nan", (standard, {"x": np.nan}), {}),
        (ValueError, r"'x'.* sum is 2", (standard, {"x": [1, 1]}, {"x": constraints.simplex}), {}),
        (
            ValueError,
            r"'x'.* \(0, 1\), but x is 0",
            (standard, {"x": 0}, {"x": constraints.unit_interval}),
            {},
        ),
        (ValueError, r"'x'.* edge", (standard, {"x": [0, 1]}, {"x": constraints.simplex}), {}),
        (ValueError, r"'x'.* 1 axes", (standard, {"x": 1}, {"x": constraints.simplex}), {}),
        (ValueError, "Normal: scale.*value of scale mends", (scaled, {"loc": 0, "scale": -1}), {}),
        (
            ValueError,
            "-inf at the start. Another value of y mends",
            (lambda p: standard(p) + D.Gamma(2, 1).log_prob(p["y"]), {"x": 0, "y": -1}),
            {},
        ),
        (ValueError, "gradient for x", (lambda p: F.sqrt(p["x"]), {"x": 0}), {}),
        (ValueError, r"flat in y\[0\], y\[1\]", (standard, {"x": 0, "y": [0, 0]}), {}),
        (ValueError, "must not draw", (lambda p: D.Normal(p["x"], 1).sample(), {"x": 0}), {}),
        (ValueError, "names 'y'", (standard, {"x": 0}, {"y": POSITIVE}), {}),
        (ValueError, "sum over x", (standard, {"x": 0}, {"x": constraints.count}), {}),
        (ValueError, "leading axes", (standard, {"x": [0, 1]}, {"x": Reversed(0, 1)}), {}),
        (ValueError, "bijection", (standard, {"x": 1}, {"x": T.Abs()}), {}),
        (TypeError, "constraint or a transform", (standard, {"x": 1}, {"x": "positive"}), {}),
        (TypeError, "dict by name", (standard, [0]), {}),
        (TypeError, "must return a Variable", (lambda p: 1.0, {"x": 0}), {}),
        (ValueError, r"not shape \(2,\)", (lambda p: -p["x"], {"x": [0, 0]}), {}),
        (ValueError, "draws must be at least 1", (standard, {"x": 0}), {"draws": 0}),
        (ValueError, "target_accept", (standard, {"x": 0}), {"target_accept": 1}),
        (ValueError, "derived returns 'x'", (standard, {"x": 0}), {"derived": dict}),
        (ValueError, "must not sum", (standard, {"x": 0}), {"log_likelihood": standard}),
        (
            ValueError,
            "length 2 in x, but 3 in coords",
            (standard, {"x": [0, 0]}),
            {"dims": {"x": "k"}, "coords": {"k": range(3)}},
        ),
    ],
)
def test_bad_input_is_named(error, message, arguments, options):
    with pytest.raises(error, match=message):
        infer.nuts(*arguments, **options)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nutpie", None)
    monkeypatch.setattr("chainprob.kernels.imported", importlib.import_module)  # has no memory
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'chainprob\[mcmc\]'"):
        infer.nuts(standard, {"x": 0})
