"""Track the level of the Nile's yearly flow with a Kalman smoother, and forecast it.

Fits a random walk seen through noise by L-BFGS, prints it beside statsmodels' fit, and saves a
picture of the level and the forecast.
"""

import chainer
import chainer.functions as F
import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.structural import UnobservedComponents

import chainprob.distributions as D
from chainprob.optimize import minimize

FIRST_VARIANCE, AHEAD = 1e7, 15


def model(log_variances: dict) -> D.LinearGaussianSSM:
    xp = chainer.backend.get_array_module(log_variances["level"])
    zero, one = xp.zeros(1), xp.eye(1)
    return D.LinearGaussianSSM(
        initial=D.MultivariateNormal(zero, FIRST_VARIANCE * one),
        transition_matrix=one,
        transition_noise=D.MultivariateNormal(zero, F.exp(log_variances["level"])),
        observation_matrix=one,
        observation_noise=D.MultivariateNormal(zero, F.exp(log_variances["observation"])),
    )


def statsmodels_fit(flow: np.ndarray):
    theirs = UnobservedComponents(flow, "local level", loglikelihood_burn=0)
    theirs.initialize_known(np.zeros(1), np.array([[FIRST_VARIANCE]]))
    return theirs.fit(method="nm", xtol=1e-6, ftol=1e-12, maxiter=500, disp=False)


def draw_band(axes, years: np.ndarray, belief: chainer.Distribution, label: str) -> None:
    mean, stddev = to_host(belief.mean)[:, 0], to_host(belief.stddev)[:, 0]
    axes.fill_between(years, mean - 1.96 * stddev, mean + 1.96 * stddev, alpha=0.2)
    axes.plot(years, mean, linewidth=2, label=f"{label}, with its 95% band")


def main() -> None:
    args = parse_args(__doc__)
    years, flow = nile.load_pandas().data[["year", "volume"]].to_numpy().T
    x = args.device.send(flow[:, None])

    guess = args.device.send(np.log([[flow.var() / 2]]))
    start = {"level": guess, "observation": guess}
    fit = minimize(lambda p: -model(p).log_prob(x), start, tol=1e-12, callback=progress(2))
    walk = model(fit.params)
    level = walk.smooth(x)

    theirs = statsmodels_fit(flow)
    compare("log-likelihood", -fit.fun, "statsmodels", theirs.llf)
    for name, variance in zip(["observation", "level"], theirs.params, strict=True):
        ours = np.exp(to_host(fit.params[name]).item())
        compare(f"{name} variance", ours, "statsmodels", variance, 1)
    first, last = to_host(level.mean)[0, 0], to_host(walk.filter(x).mean)[-1, 0]
    compare("first smoothed level", first, "statsmodels", theirs.smoothed_state[0, 0], 4)
    compare("last filtered level", last, "statsmodels", theirs.filtered_state[0, -1], 4)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    draw_band(axes, years, level, "smoothed level")
    draw_band(axes, years[-1] + np.arange(1, AHEAD + 1), walk.forecast(x, AHEAD), "forecast flow")
    paths = axes.plot(years, to_host(walk.sample_posterior(x, 3))[..., 0].T, "C0", linewidth=0.5)
    paths[0].set_label("posterior draws of the level")
    axes.plot(years, flow, "k.")
    axes.set(xlabel="year", ylabel="flow ($10^8$ m$^3$)")
    axes.legend(fontsize="small")
    save(figure, args.out / "nile_level.png")


if __name__ == "__main__":
    main()
