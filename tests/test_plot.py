"""What is drawn, read back from the axes and compared with SciPy."""

import chainer
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import chainprob
import chainprob.distributions as D

from support.cases import every_family, example


def drawn(*args, **named):
    panels = Figure().subplots(1, 2)
    assert chainprob.plot(*args, ax=panels, **named) is panels[0]
    return panels


def largest_gap(check):
    return abs(check.lines[-1].get_ydata()).max()


def test_a_density_over_a_histogram_and_kolmogorovs_statistic():
    data = stats.gamma(3).rvs(400, random_state=0)
    ax, check = drawn(D.Gamma(2, 1.5), pd.Series([*data, None]), color="red")
    x, y = ax.lines[0].get_data()
    law = stats.gamma(2, scale=1.5)
    assert_allclose(y, law.pdf(x), atol=1e-6)
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(
        np.mean((edges[0] <= data) & (data <= edges[-1]))
    )
    assert largest_gap(check) == pytest.approx(stats.kstest(data, law.cdf).statistic, abs=1e-6)
    assert ax.lines[0].get_color() == "red"


def test_masses():
    ax = drawn(D.Poisson(3), limits=(0, 9))[0]
    assert_allclose(ax.lines[0].get_data(), [range(10), stats.poisson(3).pmf(range(10))], rtol=1e-5)
    curve, dots = drawn(D.Censored(D.Normal(0, 1), -1, 2))[0].lines
    assert_allclose(dots.get_data(), [[-1, 2], stats.norm.cdf([-1, -2])], rtol=1e-5)
    x, y = curve.get_data()
    assert_allclose(y, stats.norm.pdf(x) * (abs(x - 0.5) < 1.5), atol=1e-6)


def test_contours_hold_their_shares():
    covariance = np.array([[2, 1], [1, 1.0]])
    (rings,) = drawn(D.MultivariateNormal(np.zeros(2), covariance))[0].collections
    for (ring,), share in zip(rings.allsegs, [0.95, 0.8, 0.5], strict=True):
        squares = np.sum(ring @ np.linalg.inv(covariance) * ring, axis=1)
        assert_allclose(stats.chi2(2).cdf(squares), share, atol=0.025)


LEVELS = np.linspace(0, 20, 1500)
FITS = {
    "counts": lambda wrong: D.Poisson(0.7 + wrong),
    "many counts": lambda wrong: D.Poisson(1e4 + 100 * wrong),
    "atom and density": lambda wrong: D.ZeroInflated(D.Gamma(2, 1), p=0.3 + wrong),
    "regression": lambda wrong: D.Normal(LEVELS, 1 + 2 * wrong),
    "pairs": lambda wrong: D.MultivariateNormal(
        np.stack([LEVELS] * 2, 1), np.eye(2) * (1 + 3 * wrong)
    ),
    "simplex": lambda wrong: D.Dirichlet([2, 3, 4 + 10 * wrong]),
    "no cdf": lambda wrong: chainer.distributions.Gamma(np.array(2.0 + 2 * wrong), np.array(1.0)),
}


@pytest.mark.parametrize("name", FITS)
def test_the_check_passes_the_truth_and_fails_the_rest(name):
    np.random.seed(0)
    truth, other = FITS[name](0), FITS[name](0.4)
    data = truth.sample(() if truth.batch_shape else len(LEVELS))
    state = np.random.get_state()[1:3]
    bound = stats.kstwo.isf(0.001, len(LEVELS))
    assert largest_gap(drawn(truth, data)[1]) < bound < largest_gap(drawn(other, data)[1])
    np.testing.assert_equal(np.random.get_state()[1:3], state)


def test_a_small_batch_one_by_one_and_an_inset():
    ax = drawn(D.Normal([0, 5], 1))[0]
    assert [round(line.get_xdata()[line.get_ydata().argmax()]) for line in ax.lines] == [0, 5]
    assert len(chainprob.plot(D.Normal(0, 1), [0, 1], Figure().subplots()).child_axes) == 1


def test_on_the_gpu(gpu):
    dist = D.Normal(gpu.send(np.zeros(())), 1)
    x, y = drawn(dist, gpu.send(np.arange(3.0)))[0].lines[0].get_data()
    assert_allclose(y, stats.norm.pdf(x), atol=1e-9)


@every_family
@pytest.mark.exhaustive
def test_every_family_with_its_own_draws(family):
    dist = example(family)
    ax, check = drawn(dist, dist.sample(100, np.random.default_rng(0)))
    assert ax.has_data()
    if "Masked" not in family.name:  # whose hidden members score 0
        assert largest_gap(check) < stats.kstwo.isf(
            1e-4, 100 * np.prod(dist.batch_shape, dtype=int)
        )


@pytest.mark.parametrize(
    ("error", "message", "args", "named"),
    [
        (TypeError, "takes a distribution", ([1, 2],), {}),
        (ValueError, r"\(3,\) do not fit .* \(2,\)", (D.Normal([0, 1], 1), [1, 2, 3]), {}),
        (ValueError, r"\(2, 1\) do not fit", (D.Dirichlet([1, 1]), [[1], [2]]), {}),
        (ValueError, "no observations", (D.Normal(0, 1), [np.nan]), {}),
        (ValueError, "limits", (D.Normal(0, 1),), {"limits": (1, 0)}),
        (ValueError, "entries", (D.Dirichlet([1, 1, 1]),), {"entries": (0, 3)}),
    ],
)
def test_bad_input(error, message, args, named):
    with pytest.raises(error, match=message):
        drawn(*args, **named)
