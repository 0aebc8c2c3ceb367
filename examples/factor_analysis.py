"""Factor analysis of the wine data: a low-rank normal, fitted by L-BFGS.

Prints the likelihood beside scikit-learn's, and saves a picture of the loadings and the factors.
"""

import chainer.functions as F
import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from sklearn.datasets import load_wine
from sklearn.decomposition import FactorAnalysis

import chainprob.distributions as D
from chainprob.optimize import minimize

FACTORS = 2


def model(params: dict) -> D.LowRankMultivariateNormal:
    return D.LowRankMultivariateNormal(
        params["loc"], params["loadings"], F.exp(params["log_noise"])
    )


def main() -> None:
    args = parse_args(__doc__)
    wine = load_wine()
    data = (wine.data - wine.data.mean(axis=0)) / wine.data.std(axis=0)
    x, xp, size = args.device.send(data), args.device.xp, data.shape[1]

    start = {
        "loc": xp.zeros(size),
        "loadings": 0.1 * xp.random.standard_normal((size, FACTORS)),
        "log_noise": xp.zeros(size),
    }
    fit = minimize(lambda p: -F.sum(model(p).log_prob(x)), start, tol=1e-12, callback=progress(5))
    fitted = model(fit.params)

    theirs = FactorAnalysis(FACTORS, tol=1e-9, svd_method="lapack").fit(data)
    compare("log-likelihood", -fit.fun, "scikit-learn", theirs.score_samples(data).sum())
    noise = to_host(fitted.cov_diag)
    compare("mean noise variance", noise.mean(), "scikit-learn", theirs.noise_variance_.mean(), 4)

    # Any rotation of the loadings fits as well, so show the one along their principal axes.
    directions, lengths, _ = np.linalg.svd(to_host(fitted.cov_factor), full_matrices=False)
    loadings = directions * lengths * np.sign(directions[0])
    factors = (data - to_host(fitted.mean)) @ to_host(fitted.precision_matrix) @ loadings

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for k, column in enumerate(loadings.T):
        left.barh(np.arange(size) + 0.4 * k - 0.2, column, 0.4, label=f"factor {k + 1}")
    left.set_yticks(range(size), [name.replace("_", " ") for name in wine.feature_names])
    left.set(xlabel="loading")
    left.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    for k, colour in enumerate(["C2", "C3", "C4"]):
        right.plot(*factors[wine.target == k].T, ".", color=colour, label=f"cultivar {k + 1}")
    right.set(xlabel="factor 1", ylabel="factor 2", title="The fit never saw the cultivars")
    right.legend(fontsize="small")
    save(figure, args.out / "factor_analysis.png")


if __name__ == "__main__":
    main()
