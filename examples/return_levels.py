"""How warm does the sea off Peru get once in a century? An extreme-value fit to El Niño's maxima.

Fits a generalised extreme value distribution to each year's warmest month, starting from a shape of
exactly 0. Return levels are its quantiles. They get intervals from the exact Hessian, and from the
profile likelihood, which follows the skew that the data leave. SciPy checks each figure.
"""

import functools

import chainer
import chainer.functions as F
import numpy as np
from _common import compare, parse_args, progress, save, to_host
from matplotlib.figure import Figure
from scipy import optimize, stats
from statsmodels.datasets import elnino
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import chainprob.distributions as D
from chainprob.optimize import hessian, minimize

CENTURY, Z95 = 0.99, 1.959964


def model(theta) -> D.GeneralizedExtremeValue:
    """The last axis of ``theta`` holds the location, the log scale and the shape."""
    return D.GeneralizedExtremeValue(theta[..., 0], F.exp(theta[..., 1]), theta[..., 2])


def delta_method(theta, covariance: np.ndarray, quantiles) -> tuple[np.ndarray, np.ndarray]:
    """Return levels and their standard errors. Each level gets its own copy of ``theta``."""
    copies = chainer.Variable(F.broadcast_to(theta, (len(quantiles), 3)).array.copy())
    levels = model(copies).icdf(quantiles)
    slopes = to_host(chainer.grad([F.sum(levels)], [copies])[0])
    return to_host(levels), np.sqrt(np.sum(slopes @ covariance * slopes, axis=1))


def pinned_loss(rest, level: float, x) -> chainer.Variable:
    """The negative log-likelihood, with the location that gives this 100-year level."""
    scale, shape = F.exp(rest[0]), rest[1]
    loc = level - D.GeneralizedExtremeValue(0, scale, shape).icdf(CENTURY)
    return -F.sum(D.GeneralizedExtremeValue(loc, scale, shape).log_prob(x))


def profile_interval(best_given, least: float, level: float, error: float) -> list[float]:
    """The return levels whose best fit is 1.92 short of the best log-likelihood of all."""

    def shortfall(level: float) -> float:
        return best_given(level) - least - Z95**2 / 2

    return [optimize.brentq(shortfall, level, level + k * error, xtol=1e-4) for k in (-2, 5)]


def scipy_fit(maxima: np.ndarray) -> tuple[float, np.ndarray, float, float, list[float]]:
    """The same without chainprob, by the simplex method and finite differences."""

    def loss(theta: np.ndarray) -> float:
        return stats.genextreme.nnlf((-theta[2], *theta[:2]), maxima)

    def century(theta: np.ndarray) -> float:
        return stats.genextreme.ppf(CENTURY, -theta[2], *theta[:2])

    def best_given(level: float) -> float:
        def pinned(rest: np.ndarray) -> float:
            return loss([level - century([0, *rest]), *rest])

        start = [(level - theta[0]) / stats.gumbel_r.ppf(CENTURY), 0.01]
        return optimize.fmin(pinned, start, ftol=1e-7, full_output=True, disp=False)[1]

    polish = functools.partial(optimize.fmin, xtol=1e-8, ftol=1e-12)
    c, loc, scale = stats.genextreme.fit(maxima, optimizer=polish)
    theta = np.array([loc, scale, -c])
    slope, level = approx_fprime(theta, century, centered=True), century(theta)
    error = np.sqrt(slope @ np.linalg.solve(approx_hess(theta, loss), slope))
    return loss(theta), theta, level, error, profile_interval(best_given, loss(theta), level, error)


def main() -> None:
    args = parse_args(__doc__)
    months = elnino.load_pandas().data.set_index("YEAR")
    years, maxima = months.index.to_numpy(), months.max(axis=1).to_numpy()
    x = args.device.send(maxima)

    def loss(theta) -> chainer.Variable:
        return -F.sum(model(theta).log_prob(x))

    start = args.device.send(np.array([maxima.mean(), np.log(maxima.std()), 0]))
    fit = minimize(loss, start, tol=1e-12, callback=progress(3))
    fitted, covariance = model(fit.params), np.linalg.inv(hessian(loss, fit.params))
    periods = np.append(np.geomspace(1.02, 300, 80), 1 / (1 - CENTURY))
    levels, errors = delta_method(fit.params, covariance, args.device.send(1 - 1 / periods))

    def best_given(level: float) -> float:
        # At a shape of 0 every observation is in the support, whatever the location.
        scale = (level - fit.x[0]) / -np.log(-np.log(CENTURY))
        return minimize(pinned_loss, args.device.send(np.array([np.log(scale), 0])), (level, x)).fun

    interval = profile_interval(best_given, fit.fun, levels[-1], errors[-1])

    least, theta, level, error, theirs = scipy_fit(maxima)
    compare("log-likelihood", -fit.fun, "SciPy", -least)
    for name, value in zip(["loc", "scale", "concentration"], theta, strict=True):
        compare(name, to_host(getattr(fitted, name)).item(), "SciPy", value, 4)
    compare("100-year level", levels[-1], "SciPy", level, 3)
    compare("its standard error", errors[-1], "SciPy", error, 3)
    for end, ours, value in zip(["lower", "upper"], interval, theirs, strict=True):
        compare(f"{end} end of its profile interval", ours, "SciPy", value, 3)

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(years, maxima, "k.-", linewidth=0.5)
    left.axhline(levels[-1], color="C1", label="100-year level")
    left.set(xlabel="year", ylabel="warmest month (°C)")
    left.legend(fontsize="small", loc=(0.02, 0.82))
    grid, curve, reach = periods[:-1], levels[:-1], Z95 * errors[:-1]
    right.fill_between(grid, curve - reach, curve + reach, alpha=0.2)
    right.semilogx(grid, curve, label="fit, with the delta method's 95% band")
    right.vlines(periods[-1], *interval, "C1", linewidth=2, label="95% profile interval")
    right.plot((len(maxima) + 1) / np.arange(len(maxima), 0, -1), np.sort(maxima), "k.")
    right.set(xlabel="return period (years)", ylabel="return level (°C)")
    right.legend(fontsize="small", loc="upper left")
    save(figure, args.out / "return_levels.png")


if __name__ == "__main__":
    main()
