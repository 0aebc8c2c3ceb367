"""Gaussian process regression on the diabetes data, with its kernel fitted by L-BFGS.

Prints the marginal likelihood and the held-out error beside scikit-learn's, and saves a picture of
the predictive bands.
"""

import chainer
import chainer.functions as F
import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import chainprob.distributions as D
from chainprob.functions import add_diagonal
from chainprob.optimize import minimize

TRAIN, BMI = 150, 2  # the number of training rows, and the column of the body mass index


def prior(params: dict, x: np.ndarray) -> D.MultivariateNormal:
    """The distribution of noisy observations at ``x``."""
    distances = ((x[:, None] - x) ** 2).sum(axis=-1)
    kernel = F.exp(params["log_variance"] - distances * F.exp(-2 * params["log_length"]) / 2)
    xp = chainer.backend.get_array_module(x)
    return D.MultivariateNormal(xp.zeros(len(x)), add_diagonal(kernel, F.exp(params["log_noise"])))


def predict(params: dict, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> tuple:
    """The predictive mean and standard deviation at ``new``."""
    xp = chainer.backend.get_array_module(x)
    prediction = prior(params, xp.concatenate([x, new])).condition(range(len(x)), y)
    return to_host(prediction.mean), to_host(prediction.stddev)


def draw_band(axes, position: np.ndarray, mean: np.ndarray, stddev: np.ndarray) -> None:
    axes.fill_between(position, mean - 1.96 * stddev, mean + 1.96 * stddev, alpha=0.2, label="95%")
    axes.plot(position, mean, label="predictive mean")


def main() -> None:
    args = parse_args(__doc__)
    send = args.device.send
    table = np.column_stack(load_diabetes(return_X_y=True))
    table = (table - table[:TRAIN].mean(axis=0)) / table[:TRAIN].std(axis=0)
    train, test = table[:TRAIN], table[TRAIN:]
    x, y = send(train[:, :-1]), send(train[:, -1])

    start = {name: send(np.zeros(())) for name in ["log_variance", "log_length", "log_noise"]}
    fit = minimize(lambda params: -prior(params, x).log_prob(y), start, callback=progress(2))
    mean, stddev = predict(fit.params, x, y, send(test[:, :-1]))

    kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    theirs = GaussianProcessRegressor(kernel).fit(train[:, :-1], train[:, -1])
    errors, their_errors = test[:, -1] - mean, test[:, -1] - theirs.predict(test[:, :-1])
    compare("log-likelihood", -fit.fun, "scikit-learn", theirs.log_marginal_likelihood_value_)
    rmse, their_rmse = np.sqrt(np.mean(np.square([errors, their_errors]), axis=1))
    compare("held-out RMSE", rmse, "scikit-learn", their_rmse, 4)
    compare("share inside the band", np.mean(abs(errors) < 1.96 * stddev), "nominal", 0.95, 3)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    line = np.zeros((60, x.shape[1]))
    line[:, BMI] = np.linspace(-4, 6, len(line))
    draw_band(left, line[:, BMI], *predict(fit.params, x, y, send(line)))
    left.plot(train[:, BMI], train[:, -1], "k.", markersize=3, label="training patients")
    left.set(xlabel="body mass index (z-score), other inputs at their means")
    left.set(ylabel="disease progression (z-score)")
    left.legend(loc="upper left")
    order = np.argsort(mean)
    draw_band(right, np.arange(len(test)), mean[order], stddev[order])
    right.plot(test[order, -1], "k.", markersize=3)
    right.set(xlabel="held-out patients, in order of prediction")
    save(figure, args.out / "gaussian_process.png")


if __name__ == "__main__":
    main()
