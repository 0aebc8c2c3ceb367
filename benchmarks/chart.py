"""Draw each workload's speed against its fastest peer."""

from pathlib import Path

import matplotlib as mpl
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
