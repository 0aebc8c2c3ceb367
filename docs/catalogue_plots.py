"""The plot of each family in the reference. A new family needs a row in ``PLOTS``."""

from collections.abc import Callable
from pathlib import Path

import chainer
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import chainprob
import chainprob.distributions as D

Painter = Callable[[Axes, chainprob.Distribution, dict], None]

# One grey and three colours that read on both the light and the dark theme.
GREY = "#808080"
COLOURS = ["#2f7fd6", "#e8710a", "#1fa37a"]
STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "chainprob",
    **dict.fromkeys(
        ["axes.edgecolor", "axes.labelcolor", "text.color", "xtick.color", "ytick.color"], GREY
    ),
}


def density(low: float, high: float, top: float | None = None) -> Painter:
    def paint(axes, d, style):
        x = np.linspace(low, high, 302)[1:-1]
        axes.plot(x, d.prob(x).array, **style)
        axes.set(xlabel="x", ylabel="density", xlim=(low, high))
        if top:
            axes.set_ylim(-0.03 * top, top)

    return paint


def mass(low: int, high: int) -> Painter:
    def paint(axes, d, style):
        x = np.arange(low, high + 1)
        left = x + 0.25 * COLOURS.index(style["color"]) - 0.125
        axes.bar(left, d.prob(x).array, 0.25, **style)
        axes.set(xlabel="x", ylabel="probability")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    return paint


def draws(d: chainprob.Distribution, count: int) -> np.ndarray:
    return d.sample(count, np.random.default_rng(0)).array


def histogram(low: float, high: float) -> Painter:
    """For a family with both a density and point masses."""

    def paint(axes, d, style):
        axes.hist(draws(d, 5000), np.linspace(low, high, 62), **style)
        axes.set(xlabel="x", ylabel="count in 5000 draws")

    return paint


def cloud(first: tuple = (0,), second: tuple = (1,)) -> Painter:
    """Two entries of each draw."""

    def paint(axes, d, style):
        x = draws(d, 250)
        axes.plot(x[(..., *first)], x[(..., *second)], ".", markersize=4, alpha=0.55, **style)
        axes.set(xlabel=f"x{list(first)} of 250 draws", ylabel=f"x{list(second)}")

    return paint


def counts(axes, d, style):
    """Two entries of integer draws, with the area of a dot in proportion to its frequency."""
    pairs, times = np.unique(draws(d, 1000)[:, :2], axis=0, return_counts=True)
    axes.scatter(*pairs.T, s=times * 0.6, alpha=0.6, linewidths=0, **style)
    axes.set(xlabel="x[0] of 1000 draws", ylabel="x[1]")
    axes.margins(0.15)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(integer=True))


def one_hot(axes, d, style):
    k = np.arange(d.event_shape[0])
    left = k + 0.25 * COLOURS.index(style["color"]) - 0.125
    axes.bar(left, d.prob(np.eye(len(k))).array, 0.25, **style)
    axes.set(xlabel="position of the 1", ylabel="probability", xticks=k)


def path(axes, d, style):
    axes.plot(draws(d, 1).reshape(-1), **style)
    axes.set(xlabel="step of one draw", ylabel="x")


# What the rows below may name.
SCOPE = {
    **vars(chainprob.transforms),
    **vars(D),
    "eye": np.eye,
    "inf": np.inf,
    "unit": D.MultivariateNormal([0], [[1]]),
}

# How to draw the family, and then the arguments of each instance, which the legend shows.
PLOTS: dict[str, tuple] = {
    "Bernoulli": (mass(0, 1), "p=0.2", "logit=1"),
    "Beta": (density(0, 1, 3), "2, 5", "0.5, 0.5", "3, 3"),
    "BetaBinomial": (mass(0, 10), "10, 2, 5", "10, 0.5, 0.5"),
    "Binomial": (mass(0, 10), "10, p=0.2", "10, p=0.7"),
    "Categorical": (mass(0, 3), "[0.1, 0.2, 0.3, 0.4]", "logit=[1, 0, -inf, 0]"),
    "Cauchy": (density(-6, 6), "0, 1", "2, 0.5"),
    "Censored": (histogram(-3, 3), "Normal(0, 1), -1, 1.5"),
    "Chisquare": (density(0, 14), "2", "3", "6"),
    "ContinuousBernoulli": (density(0, 1), "p=0.1", "p=0.5", "p=0.8"),
    "Delta": (mass(0, 4), "1", "3"),
    "Dirichlet": (cloud(), "[0.3, 0.3, 0.3]", "[20, 10, 5]"),
    "DirichletMultinomial": (counts, "10, [1, 1, 1]", "10, [20, 5, 5]"),
    "Discretized": (mass(0, 10), "Logistic(5, 1)", "Logistic(8, 1.5), high=10"),
    "ExpRelaxedOneHotCategorical": (cloud(), "0.5, [0.2, 0.3, 0.5]", "3, [0.2, 0.3, 0.5]"),
    "Exponential": (density(0, 4), "0.5", "2"),
    "FisherSnedecor": (density(0, 4), "5, 2", "20, 20"),
    "Gamma": (density(0, 10), "1, 2", "2, 1", "9, 0.5"),
    "GeneralizedPareto": (density(0, 4), "0, 1, -0.4", "0, 1, 0", "0, 1, 1"),
    "Geometric": (mass(1, 10), "0.2", "0.6"),
    "Gumbel": (density(-3, 9), "0, 1", "2, 2"),
    "HalfCauchy": (density(0, 6), "1", "2"),
    "HalfNormal": (density(0, 6), "1", "2"),
    "HiddenMarkovModel": (path, "[0, 0], 3 * eye(2), Normal([0, 5], 1), 100"),
    "Hurdle": (mass(0, 10), "Poisson(4), p=0.3", "Poisson(1), p=0.05"),
    "Independent": (cloud(), "Normal([0, 0], [2, 0.5]), 1", "Uniform([1, 1], 3), 1"),
    "InverseGamma": (density(0, 3), "1, 1", "3, 1", "3, 3"),
    "InverseWishart": (cloud((0, 0), (0, 1)), "10, 7 * eye(2)", "40, 80 * eye(2)"),
    "Kumaraswamy": (density(0, 1, 3), "2, 5", "0.5, 0.5", "5, 2"),
    "LKJCholesky": (cloud((1, 0), (2, 0)), "3, 1", "3, 20"),
    "Laplace": (density(-6, 6), "0, 1", "2, 2"),
    "LinearGaussianSSM": (
        path,
        "unit, [[1]], unit, [[1]], unit, 100",
        "unit, [[0.5]], unit, [[1]], unit, 100",
    ),
    "LogNormal": (density(0, 4), "0, 1", "0, 0.25"),
    "Logistic": (density(-8, 10), "0, 1", "2, 2"),
    "LogisticNormal": (cloud(), "[0, 0], 2", "[1, 1], 0.3"),
    "LogitRelaxedBernoulli": (density(-10, 12), "0.5, p=0.7", "2, p=0.7"),
    "LowRankMultivariateNormal": (cloud(), "[0, 0], [[1], [2]], [0.1, 0.1]"),
    "Masked": (density(-3, 3), "Normal(0, 1), True", "Normal(0, 1), False"),
    "MatrixNormal": (cloud((0, 0), (1, 0)), "0 * eye(2), [[1, -0.8], [-0.8, 1]], eye(2)"),
    "Mixture": (density(-3, 5), "Categorical([0.3, 0.7]), [Uniform(-2, -1), Gamma(2, 0.7)]"),
    "MixtureSameFamily": (density(-5, 6), "Categorical([0.3, 0.7]), Normal([-2, 2], 1)"),
    "Multinomial": (counts, "10, [0.2, 0.6, 0.2]", "10, [0.7, 0.1, 0.2]"),
    "MultivariateNormal": (cloud(), "[0, 0], [[1, 0.9], [0.9, 1]]", "[4, 0], eye(2)"),
    "MultivariateStudentT": (cloud(), "3, [0, 0], eye(2)", "30, [8, 0], eye(2)"),
    "NegativeBinomial": (mass(0, 15), "2, p=0.5", "10, p=0.6"),
    "Normal": (density(-5, 7), "0, 1", "2, 2", "-2, log_scale=-1"),
    "OneHotCategorical": (one_hot, "[0.2, 0.3, 0.5]", "logit=[1, 0, -1]"),
    "OneHotCategoricalStraightThrough": (one_hot, "[0.2, 0.3, 0.5]", "logit=[1, 0, -1]"),
    "OrderedLogistic": (mass(0, 3), "-1, [-1, 0, 2]", "2, [-1, 0, 2]"),
    "Pareto": (density(0, 5), "1, 1", "2, 3"),
    "Poisson": (mass(0, 14), "1.5", "6"),
    "RelaxedBernoulli": (density(0, 1, 4.5), "0.3, p=0.7", "1, p=0.7", "4, p=0.7"),
    "RelaxedOneHotCategorical": (cloud(), "0.3, [0.2, 0.3, 0.5]", "4, [0.2, 0.3, 0.5]"),
    "StudentT": (density(-6, 6), "1", "3", "30"),
    "TanhNormal": (density(-1, 1, 2.5), "0, 0.3", "0.5, 0.5", "0, 1.5"),
    "TransformedDistribution": (density(0, 4), "Normal(0, 1), Exp()", "Normal(1, 1), Softplus()"),
    "Truncated": (density(-3, 4), "Laplace(0, 1), -1, 2", "Cauchy(0, 1), low=1"),
    "TruncatedNormal": (density(-3, 4), "0, 1, -1, 2", "0, 1, 1, inf"),
    "Uniform": (density(-1, 4), "0, 1", "loc=0.5, scale=3"),
    "VonMises": (density(-np.pi, np.pi), "0, 1", "2.5, 4"),
    "Weibull": (density(0, 3), "1, 1", "1.5, 1", "5, 1"),
    "Wishart": (cloud((0, 0), (0, 1)), "3, eye(2)", "10, [[1, 0.8], [0.8, 1]]"),
    "ZeroInflated": (mass(0, 10), "Poisson(4), p=0.3", "Poisson(1), p=0.05"),
}


def save_plot(name: str, file: Path) -> None:
    paint, *instances = PLOTS[name]
    backend = chainer.using_config("chainprob_cpu_backend", "numpy")
    with backend, matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(5.6, 2.6))
        # Fixed margins: a layout engine would draw every figure twice.
        axes = figure.add_axes((0.125, 0.16, 0.84, 0.81 - 0.068 * len(instances)))
        for arguments, colour in zip(instances, COLOURS, strict=False):
            source = f"{name}({arguments})"
            paint(axes, eval(source, SCOPE), {"color": colour, "label": source})
        figure.legend(loc="upper left", frameon=False, borderaxespad=0, labelspacing=0.3)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, transparent=True, metadata={"Date": None})
