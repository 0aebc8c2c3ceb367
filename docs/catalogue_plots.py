"""The plot of each family in the reference. A new family needs a row in ``PLOTS``."""

from collections.abc import Callable
from pathlib import Path

import chainer
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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


def between(low: float, high: float) -> Painter:
    return lambda axes, d, style: chainprob.plot(d, ax=axes, limits=(low, high), **style)


def cloud(*entries: tuple) -> Painter:
    return lambda axes, d, style: chainprob.plot(d, ax=axes, entries=entries or (0, 1), **style)


def one_hot(axes, d, style):
    k = np.arange(d.event_shape[0])
    left = k + 0.25 * COLOURS.index(style["color"]) - 0.125
    axes.bar(left, d.prob(np.eye(len(k))).array, 0.25, **style)
    axes.set(xlabel="position of the 1", ylabel="probability", xticks=k)


def first_places(axes, d, style):
    k, winners = np.arange(d.event_shape[0]), d.sample(4000, np.random.default_rng(0)).array[:, :1]
    left = k + 0.25 * COLOURS.index(style["color"]) - 0.125
    axes.bar(left, (winners == k).mean(axis=0), 0.25, **style)
    axes.set(xlabel="item", ylabel="share of first places", xticks=k)


def path(axes, d, style):
    axes.plot(d.sample(rng=np.random.default_rng(0)).array.reshape(-1), **style)
    axes.set(xlabel="step of one draw", ylabel="x")


# What the rows below may name.
SCOPE = {
    **vars(chainprob.transforms),
    **vars(D),
    "eye": np.eye,
    "inf": np.inf,
    "ring": np.roll(np.eye(100), 1, 0) + np.roll(np.eye(100), -1, 0),
    "unit": D.MultivariateNormal([0], [[1]]),
}

# How to draw the family, and then the arguments of each instance, which the legend shows.
PLOTS: dict[str, tuple] = {
    "AsymmetricLaplace": (between(-6, 6), "0, 1, 1", "0, 1, 0.4", "0, 1, 2"),
    "Bernoulli": (between(0, 1), "p=0.2", "logit=1"),
    "Beta": (between(0, 1), "2, 5", "0.5, 0.5", "3, 3"),
    "BetaBinomial": (between(0, 10), "10, 2, 5", "10, 0.5, 0.5"),
    "Binomial": (between(0, 10), "10, p=0.2", "10, p=0.7"),
    "CAR": (path, "0, 0.999, 1, ring", "0, 0.2, 1, ring"),
    "Categorical": (between(0, 3), "[0.1, 0.2, 0.3, 0.4]", "logit=[1, 0, -inf, 0]"),
    "Cauchy": (between(-6, 6), "0, 1", "2, 0.5"),
    "Censored": (between(-3, 3), "Normal(0, 1), -1, 1.5"),
    "Chisquare": (between(0, 14), "2", "3", "6"),
    "ContinuousBernoulli": (between(0, 1), "p=0.1", "p=0.5", "p=0.8"),
    "Delta": (between(0, 4), "1", "3"),
    "Dirichlet": (cloud(), "[0.3, 0.3, 0.3]", "[20, 10, 5]"),
    "DirichletMultinomial": (cloud(), "10, [1, 1, 1]", "10, [20, 5, 5]"),
    "DiscreteUniform": (between(-3, 7), "1, 6", "-2, 0"),
    "Discretized": (between(0, 10), "Logistic(5, 1)", "Logistic(8, 1.5), high=10"),
    "ExpRelaxedOneHotCategorical": (cloud(), "0.5, [0.2, 0.3, 0.5]", "3, [0.2, 0.3, 0.5]"),
    "Empirical": (between(0, 4), "[0.5, 1, 1, 3.2]", "[1.5, 2.5], log_weights=[0, 1]"),
    "Exponential": (between(0, 4), "0.5", "2"),
    "FisherSnedecor": (between(0, 4), "5, 2", "20, 20"),
    "Gamma": (between(0, 10), "1, 2", "2, 1", "9, 0.5"),
    "GaussianNoise": (cloud(), "[[1, 0], [-1, 0.5]], [3, 0]", "[[1, 0.2, 0], [2, 0, 0.3]]"),
    "GaussianCopula": (cloud(), "[Gamma(2, 1), Beta(2, 2)], [[1, 0], [0.96, 0.28]]"),
    "GaussianRandomWalk": (path, "1, 100", "0.3, 100"),
    "GeneralizedExtremeValue": (between(-3, 5), "0, 1, -0.5", "0, 1, 0", "0, 1, 0.5"),
    "GeneralizedNormal": (between(-3, 3), "0, 1, 1", "0, 1, 2", "0, 1, 8"),
    "GeneralizedPareto": (between(0, 4), "0, 1, -0.4", "0, 1, 0", "0, 1, 1"),
    "Geometric": (between(1, 10), "0.2", "0.6"),
    "Gompertz": (between(0, 7), "0.01, 1", "0.3, 1", "1, 2"),
    "Gumbel": (between(-3, 9), "0, 1", "2, 2"),
    "HalfCauchy": (between(0, 6), "1", "2"),
    "HalfNormal": (between(0, 6), "1", "2"),
    "HiddenMarkovModel": (path, "[0, 0], 3 * eye(2), Normal([0, 5], 1), 100"),
    "Hurdle": (between(0, 10), "Poisson(4), p=0.3", "Poisson(1), p=0.05"),
    "Hypergeometric": (between(0, 12), "50, 10, 12", "20, 14, 12"),
    "Independent": (cloud(), "Normal([0, 0], [2, 0.5]), 1", "Uniform([1, 1], 3), 1"),
    "InverseGamma": (between(0, 3), "1, 1", "3, 1", "3, 3"),
    "InverseGaussian": (between(0, 4), "1, 0.5", "1, 3", "2, 30"),
    "InverseWishart": (cloud((0, 0), (0, 1)), "10, 7 * eye(2)", "40, 80 * eye(2)"),
    "Kumaraswamy": (between(0, 1), "2, 5", "0.5, 0.5", "5, 2"),
    "LKJ": (cloud((1, 0), (2, 0)), "3, 1", "3, 20"),
    "LKJCholesky": (cloud((1, 0), (2, 0)), "3, 1", "3, 20"),
    "Laplace": (between(-6, 6), "0, 1", "2, 2"),
    "LinearChainCRF": (path, "0 * eye(40, 3), 3 * eye(3)"),
    "LinearGaussianSSM": (
        path,
        "unit, [[1]], unit, [[1]], unit, 100",
        "unit, [[0.5]], unit, [[1]], unit, 100",
    ),
    "LogLogistic": (between(0, 3), "1, 1", "2, 1", "8, 1"),
    "LogNormal": (between(0, 4), "0, 1", "0, 0.25"),
    "Logistic": (between(-8, 10), "0, 1", "2, 2"),
    "LogisticNormal": (cloud(), "[0, 0], 2", "[1, 1], 0.3"),
    "LogitRelaxedBernoulli": (between(-10, 12), "0.5, p=0.7", "2, p=0.7"),
    "LowRankMultivariateNormal": (cloud(), "[0, 0], [[1], [2]], [0.1, 0.1]"),
    "Masked": (between(-3, 3), "Normal(0, 1), True", "Normal(0, 1), False"),
    "MatrixNormal": (cloud((0, 0), (1, 0)), "0 * eye(2), [[1, -0.8], [-0.8, 1]], eye(2)"),
    "Mixture": (between(-3, 5), "Categorical([0.3, 0.7]), [Uniform(-2, -1), Gamma(2, 0.7)]"),
    "MixtureSameFamily": (between(-5, 6), "Categorical([0.3, 0.7]), Normal([-2, 2], 1)"),
    "Multinomial": (cloud(), "10, [0.2, 0.6, 0.2]", "10, [0.7, 0.1, 0.2]"),
    "MultivariateNormal": (cloud(), "[0, 0], [[1, 0.9], [0.9, 1]]", "[4, 0], eye(2)"),
    "MultivariateStudentT": (cloud(), "3, [0, 0], eye(2)", "30, [8, 0], eye(2)"),
    "NegativeBinomial": (between(0, 15), "2, p=0.5", "10, p=0.6"),
    "Normal": (between(-5, 7), "0, 1", "2, 2", "-2, log_scale=-1"),
    "OneHotCategorical": (one_hot, "[0.2, 0.3, 0.5]", "logit=[1, 0, -1]"),
    "OneHotCategoricalStraightThrough": (one_hot, "[0.2, 0.3, 0.5]", "logit=[1, 0, -1]"),
    "OrderedLogistic": (between(0, 3), "-1, [-1, 0, 2]", "2, [-1, 0, 2]"),
    "Pareto": (between(0, 5), "1, 1", "2, 3"),
    "PlackettLuce": (first_places, "[2, 0, 1, -1]", "[0, 0, 0, 0]"),
    "Poisson": (between(0, 14), "1.5", "6"),
    "RelaxedBernoulli": (between(0, 1), "0.3, p=0.7", "1, p=0.7", "4, p=0.7"),
    "RelaxedOneHotCategorical": (cloud(), "0.3, [0.2, 0.3, 0.5]", "4, [0.2, 0.3, 0.5]"),
    "Skellam": (between(-6, 10), "1, 1", "5, 2"),
    "SkewNormal": (between(-3, 3), "0", "4", "-2"),
    "StudentT": (between(-6, 6), "1", "3", "30"),
    "TanhNormal": (between(-1, 1), "0, 0.3", "0.5, 0.5", "0, 1.5"),
    "TransformedDistribution": (between(0, 4), "Normal(0, 1), Exp()", "Normal(1, 1), Softplus()"),
    "Triangular": (between(-1, 5), "0, 1, 4", "2, 4, 4"),
    "Truncated": (between(-3, 4), "Laplace(0, 1), -1, 2", "Cauchy(0, 1), low=1"),
    "TruncatedNormal": (between(-3, 4), "0, 1, -1, 2", "0, 1, 1, inf"),
    "Tweedie": (between(0, 6), "2, 1, 1.5", "2, 1, 1.05"),
    "Uniform": (between(-1, 4), "0, 1", "loc=0.5, scale=3"),
    "VonMises": (between(-np.pi, np.pi), "0, 1", "2.5, 4"),
    "VonMisesFisher": (cloud(), "[0, 0, 1], 2", "[0.6, 0, 0.8], 50"),
    "Weibull": (between(0, 3), "1, 1", "1.5, 1", "5, 1"),
    "Wishart": (cloud((0, 0), (0, 1)), "3, eye(2)", "10, [[1, 0.8], [0.8, 1]]"),
    "ZeroInflated": (between(0, 10), "Poisson(4), p=0.3", "Poisson(1), p=0.05"),
    "ZeroSumNormal": (cloud(), "1, 3", "1, 2"),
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
