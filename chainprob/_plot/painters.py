"""Draw a distribution of scalars, two entries of a vector, or a check of the fit."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.ticker import MaxNLocator
from scipy import stats

from chainprob._plot.subject import Subject

Limits = tuple[float, float]

_DATA = {"color": "0.6", "alpha": 0.5, "label": "data", "zorder": 0.5}
_MOST_BARS = 80
_COVERAGE = 0.95, 0.8, 0.5


def span(*samples: Any) -> Limits:
    """Most of each sample, short of the far tail that would flatten the rest."""
    ends: list[float] = []
    for x in (x[np.isfinite(x)] for x in samples if x is not None):
        if x.size:
            least, low, lower, upper, high, most = np.quantile(
                x, [0.001, 0.02, 0.1, 0.9, 0.98, 0.999]
            )
            reach = 2 * (upper - lower) or np.inf
            ends += np.clip(lower - reach, least, low), np.clip(upper + reach, high, most)
    if not ends:
        raise ValueError("plot: no draw is finite, so the parameters must be invalid")
    margin = 0.05 * (max(ends) - min(ends)) or 1
    return min(ends) - margin, max(ends) + margin


def scalars(ax: Any, subject: Subject, data: Any, limits: Limits, style: dict[str, Any]) -> None:
    low, high = limits
    is_whole = subject.is_discrete and (subject.draws == np.floor(subject.draws)).all()
    if is_whole and high - low > _MOST_BARS:
        _many_counts(ax, subject, data, limits, style)
        return
    seen = np.arange(np.ceil(low), np.floor(high) + 1) if is_whole else np.unique(subject.draws)
    seen = seen[(low <= seen) & (seen <= high)]
    masses = subject.average(seen, of_mass=True)
    atoms, masses = seen[masses > 0], masses[masses > 0]
    if not subject.is_discrete:
        _curve(ax, subject, data, atoms, limits, style)
        style = {**style, "label": None}
    if atoms.size:
        _stems(ax, atoms, masses, style)
    if subject.is_discrete:
        ax.set(ylabel="probability", xlim=(low - 0.5 * is_whole, high + 0.5 * is_whole))
        ax.xaxis.set_major_locator(MaxNLocator(integer=bool(is_whole)))
        if data is not None:
            values, counts = np.unique(data, return_counts=True)
            width = 0.8 * np.diff(atoms).min() if atoms.size > 1 else 0.8
            ax.bar(values, counts / data.size, width, **_DATA)
    elif atoms.size:
        ax.set(ylabel="density; mass at dots")
        if data is not None:
            shares = [np.mean(_is_among(data, atom)) for atom in atoms]
            ax.vlines(atoms, 0, shares, linewidth=8, **{**_DATA, "label": None})


def _is_among(data: np.ndarray, atoms: Any) -> np.ndarray:
    return np.isin(data.astype(np.float32), np.float32(atoms))  # either may have been rounded


def _stems(ax: Any, atoms: np.ndarray, masses: np.ndarray, style: dict[str, Any]) -> None:
    ax.vlines(atoms, 0, masses, color=style["color"], linewidth=1, alpha=0.6)
    ax.plot(atoms, masses, **{"marker": "o", "markersize": 4, "linestyle": "", **style})
    ax.set_ylim(0, max(1.05 * masses.max(), ax.get_ylim()[1]), auto=None)


def _bin_count(data: np.ndarray) -> int:
    return int(np.clip(3 * np.cbrt(data.size), 8, 60))


def _histogram(ax: Any, data: np.ndarray, total: int, edges: np.ndarray) -> float:
    """Scaled by all the data, those out of view too. Returns its height."""
    heights = np.histogram(data, edges)[0] / (total * np.diff(edges))
    ax.stairs(heights, edges, fill=True, **_DATA)
    return heights.max()


def _curve(
    ax: Any, subject: Subject, data: Any, atoms: np.ndarray, limits: Limits, style: dict[str, Any]
) -> None:
    # The draws add points where the mass is, so that no narrow peak is missed.
    inside = subject.draws[(limits[0] < subject.draws) & (subject.draws < limits[1])]
    x = np.unique([*np.linspace(*limits, 400), *inside[:200]])
    x = x[~_is_among(x, atoms)]
    y = subject.average(x, of_mass=False)
    earlier = ax.get_ylim()[1] if ax.has_data() else 0
    ax.plot(x, y, **style)
    finite = np.where(np.isfinite(y), y, 0)
    peak = int(finite.argmax())
    is_pole = min(finite[max(peak - 1, 0) : peak + 2]) < 0.5 * finite[peak]
    usual = np.quantile(np.interp(inside, x, finite), 0.25) if inside.size else 0
    top = min(finite[peak], 6 * usual) if is_pole and usual else finite[peak]
    if data is not None:
        rest = data[~_is_among(data, atoms)]
        shown = rest[(limits[0] <= rest) & (rest <= limits[1])]
        edges = np.histogram_bin_edges(shown, _bin_count(data), None if shown.size else limits)
        top = max(top, _histogram(ax, rest, data.size, edges))
    ax.set(xlim=limits, ylim=(0, max(1.05 * top, earlier) or 1), ylabel="density")


def _many_counts(ax: Any, subject: Subject, data: Any, limits: Limits, style: Any) -> None:
    x = np.unique(np.round(np.linspace(*limits, 400)))
    ax.plot(x, subject.average(x, of_mass=True), **style)
    if data is not None:
        edges = np.unique(np.round(np.linspace(*limits, _bin_count(data)))) - 0.5
        _histogram(ax, data, data.size, edges)
    ax.set(xlim=limits, ylabel="probability")
    ax.set_ylim(bottom=0, auto=None)


def pairs(ax: Any, draws: np.ndarray, is_discrete: bool, style: dict[str, Any]) -> None:
    """Draws as dots. Of a discrete distribution, the area of a dot is its frequency."""
    if is_discrete:
        values, counts = np.unique(draws, axis=0, return_counts=True)
        ax.scatter(*values.T, **{"s": 600 * counts / len(draws), "alpha": 0.6, "lw": 0, **style})
        ax.margins(0.15)
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_locator(MaxNLocator(integer=True))
    else:
        dots = {"marker": ".", "markersize": 4, "linestyle": "", "alpha": 0.5}
        ax.plot(*draws[:300].T, **{**dots, **style})


def contours(ax: Any, subject: Subject, box: list[Limits], style: dict[str, Any]) -> bool:
    """The densest regions that hold 50%, 80% and 95%. False if no grid can show them."""
    grid = np.stack(np.meshgrid(*(np.linspace(*limits, 120) for limits in box)), axis=-1)
    density = subject.average(grid.reshape(-1, 2), of_mass=False).reshape(grid.shape[:2])
    at_draws = subject.average(subject.draws, of_mass=False)
    levels = np.quantile(at_draws, 1 - np.array(_COVERAGE))
    is_resolved = (
        np.mean(density > levels[-1]) > 0.005 and (np.diff(levels) > 1e-4 * levels[1:]).all()
    )
    if not is_resolved:  # a flat density, or one on a line
        return False
    colours = [to_rgba(style["color"], alpha) for alpha in (0.4, 0.7, 1)]
    ax.contour(
        *grid.transpose(2, 0, 1), np.minimum(density, 2 * levels[-1]), levels, colors=colours
    )
    ax.plot([], [], **style)  # for a legend
    return True


def points(ax: Any, data: np.ndarray) -> None:
    ax.plot(*data.T, ".", markersize=4, **_DATA)


def calibration(ax: Any, levels: np.ndarray, style: dict[str, Any]) -> None:
    """The gap between the levels' distribution and a uniform one, in Kolmogorov's 95% band."""
    ordered, count = np.sort(levels), len(levels)
    reach = stats.kstwo.ppf(0.95, count)
    ax.axhspan(-reach, reach, color="0.6", alpha=0.25, linewidth=0)
    ax.axhline(0, color="0.6", linewidth=0.8)
    x, shares = np.repeat([0, *ordered, 1], 2)[1:-1], np.repeat(np.arange(count + 1) / count, 2)
    ax.plot(x, shares - x, color=style["color"])
    ax.set(xlim=(0, 1), xlabel="PIT")
    if ax in ax.figure.axes:  # an inset has no room
        ax.set(xlabel="probability integral transform", ylabel="share below, less expected")
