"""Split Mauna Loa's monthly CO2 into a trend and a season, and forecast the last five years.

Fits the four noises by L-BFGS from an exact diffuse start, prints the result beside statsmodels',
and saves a picture of the forecast's bands and the components.
"""

import chainer.functions as F
import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.structural import UnobservedComponents

from chainprob import timeseries as ts
from chainprob.optimize import minimize

AHEAD = 60


def model(log_scales) -> ts.StructuralModel:
    noise, level, slope, season = F.exp(log_scales)
    return (ts.trend(level, slope) + ts.seasonal(12, season)).model(noise)


def draw_band(axes, years: np.ndarray, belief, levels=(0.95,), **style) -> None:
    (line,) = axes.plot(years, to_host(belief.mean)[:, 0], linewidth=1, **style)
    for level in levels:
        low, high = (to_host(end)[:, 0] for end in belief.interval(level))
        axes.fill_between(years, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def main() -> None:
    args = parse_args(__doc__)
    series = co2.load_pandas().data["co2"].resample("MS").mean()
    years = (series.index.year + (series.index.month - 0.5) / 12).to_numpy()
    past = series.to_numpy()[:-AHEAD]
    x, gaps = args.device.send(past[:, None]), {"mask": ~np.isnan(past)}

    start = args.device.send(np.log(np.full(4, 0.1)))
    fit = minimize(lambda p: -model(p).log_prob(x, **gaps), start, callback=progress(5))
    fitted = model(fit.params)
    future, parts = fitted.forecast(x, AHEAD, **gaps), fitted.components(x, **gaps)
    slope = to_host(fitted.smooth(x, **gaps).mean)[:, fitted.states["trend"]][:, 1]
    errors = to_host(fitted.innovations(x, **gaps))[:, 0]

    theirs = UnobservedComponents(past, "lltrend", seasonal=12, use_exact_diffuse=True)
    theirs = theirs.fit(theirs.fit(disp=False).params, method="nm", maxiter=2000, disp=False)
    ahead, their_errors = theirs.get_forecast(AHEAD), theirs.standardized_forecasts_error[0]
    their_spread = their_errors[~np.isnan(errors)].std()
    compare("log-likelihood", -fit.fun, "statsmodels", theirs.llf)
    compare(
        "rise a year at the end", 12 * slope[-1], "statsmodels", 12 * theirs.trend.smoothed[-1], 3
    )
    compare(
        "last forecast", to_host(future.mean)[-1, 0], "statsmodels", ahead.predicted_mean[-1], 3
    )
    compare(
        "its standard deviation", to_host(future.stddev)[-1, 0], "statsmodels", ahead.se_mean[-1], 3
    )
    compare("spread of the innovations", np.nanstd(errors), "statsmodels", their_spread, 3)

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    axes = figure.subplot_mosaic([["forecast"] * 2, ["trend", "seasonal"]], height_ratios=[3, 2])
    top = axes["forecast"]
    top.plot(years[-3 * AHEAD : -AHEAD], past[-2 * AHEAD :], "k.", markersize=3, label="fitted")
    top.plot(years[-AHEAD:], series.iloc[-AHEAD:], "C3.", markersize=3, label="held out")
    draw_band(top, years[-AHEAD:], future, (0.5, 0.95), label="forecast, 50% and 95% bands")
    top.set(ylabel="CO$_2$ (ppm)")
    top.legend(fontsize="small")
    for name, span in ("trend", slice(None)), ("seasonal", slice(-AHEAD, None)):
        draw_band(axes[name], years[:-AHEAD][span], parts[name][span])
        axes[name].set(xlabel="year", ylabel=f"{name} (ppm)")
    save(figure, args.out / "co2_forecast.png")


if __name__ == "__main__":
    main()
