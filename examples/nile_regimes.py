"""Find when the Nile's yearly flow changed, with a two-state hidden Markov model.

Prints the likelihood and the year of the change beside hmmlearn's, and saves a picture of the
regimes.
"""

import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from statsmodels.datasets import nile

import chainprob.distributions as D
from chainprob.optimize import minimize

# What hmmlearn 0.3.3 finds from the same start.
HMMLEARN = {"log-likelihood": -629.804456, "year": 1899}
UNIT = 100  # L-BFGS does best when all parameters are of about one size


def model(params: dict) -> D.HiddenMarkovModel:
    emission = D.Normal(UNIT * params["mean"], log_scale=params["log_scale"])
    return D.HiddenMarkovModel(params["initial"], params["transition"], emission)


def main() -> None:
    args = parse_args(__doc__)
    send = args.device.send
    years, flow = nile.load_pandas().data[["year", "volume"]].to_numpy().T
    x = send(flow)

    start = {
        "initial": send(np.log([0.5, 0.5])),
        "transition": send(np.log([[0.9, 0.1], [0.1, 0.9]])),
        "mean": send(np.array([1100, 850]) / UNIT),
        "log_scale": send(np.log([15000, 15000]) / 2),
    }
    fit = minimize(lambda p: -model(p).log_prob(x), start, tol=1e-12, callback=progress(5))
    hmm = model(fit.params)
    states = to_host(hmm.viterbi(x).states)
    changes = years[to_host(hmm.sample_posterior(x, 2000)).argmax(axis=-1)]

    compare("log-likelihood", -fit.fun, "hmmlearn", HMMLEARN["log-likelihood"])
    compare("first year of low flow", years[states.argmax()], "hmmlearn", HMMLEARN["year"], 0)
    print("90% of posterior draws change in {:.0f}-{:.0f}".format(*np.percentile(changes, [5, 95])))

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    mean, stddev = to_host(hmm.emission.mean)[states], to_host(hmm.emission.stddev)[states]
    top.fill_between(years, mean - 1.96 * stddev, mean + 1.96 * stddev, step="mid", alpha=0.2)
    top.step(years, mean, where="mid", label="mean and 95% band on the Viterbi path")
    top.plot(years, flow, "k.")
    top.set(ylabel="flow ($10^8$ m$^3$)")
    top.legend()
    bottom.plot(years, to_host(hmm.filter(x).p)[:, 1], "C1", label="given the years so far")
    bottom.plot(years, to_host(hmm.smooth(x).p)[:, 1], "C0", label="given all years")
    bottom.set(xlabel="year", ylabel="P(low flow)")
    bottom.legend(loc="center right")
    save(figure, args.out / "nile_regimes.png")


if __name__ == "__main__":
    main()
