"""Draw each workload's speed against its fastest peer."""

from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

WIN, LOSS = "#2a7f62", "#c0392b"


def draw(ratios: dict[str, float], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(ratios)), layout="constrained")
    axes, values = figure.subplots(), list(ratios.values())
    colours = [WIN if ratio >= 1 else LOSS for ratio in values]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in values], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in values], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(0.5, min(values) / 1.5), max(2, max(values) * 1.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the fastest peer (below 1 is a loss)")
    figure.suptitle(f"Value and gradients in float32, median time, on {hardware}", fontsize=11)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chainprob"}):
        figure.savefig(path, metadata={"Date": None})


def draw_sweep(shares: dict[tuple[str, str, int], float], path: Path) -> None:
    """Each family is a row, and each method a block of sizes."""
    families, methods, sizes = (list(dict.fromkeys(axis)) for axis in zip(*shares, strict=True))
    figure = Figure(figsize=(11, 1.8 + 0.22 * len(families)), layout="constrained")
    colours = LinearSegmentedColormap.from_list("", [WIN, "white", LOSS]).with_extremes(bad="0.85")
    for axes, method in zip(figure.subplots(1, len(methods), sharey=True), methods, strict=True):
        grid = np.array([[shares.get((f, method, n), np.nan) for n in sizes] for f in families])
        axes.imshow(np.ma.log(grid), cmap=colours, vmin=-2, vmax=2, aspect="auto")
        for row, column in np.argwhere(grid == grid):
            axes.text(column, row, f"{grid[row, column]:.2f}", ha="center", va="center", size=7)
        axes.set_xticks(range(len(sizes)), [f"{size:,}" for size in sizes], size=7)
        axes.set_yticks(range(len(families)), families, size=8)
        axes.set_title(method)
    figure.supxlabel("elements", size=10)
    figure.suptitle("Time, over the larger of eager PyTorch's and 1.4 floors (above 1 is a miss)")
    figure.savefig(path, dpi=100)
