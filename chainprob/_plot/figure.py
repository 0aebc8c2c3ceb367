"""``chainprob.plot``."""

from __future__ import annotations

from typing import Any

import chainer
import numpy as np

from chainprob import _arrays
from chainprob._extras import needed
from chainprob._plot.subject import Subject

_MOST_CURVES = 10


def plot(
    d: chainer.Distribution,
    data: Any = None,
    ax: Any = None,
    *,
    limits: Any = None,
    entries: Any = (0, 1),
    **style: Any,
) -> Any:
    """Draw a distribution, and how it fits ``data``. It needs Matplotlib.

    Scalars get their density and point masses, over the data's histogram. Pairs get the contours
    that hold 50%, 80% and 95%, over the data's points. Where contours would not show, and for
    larger events, draws stand in.

    With data, a second panel has the probability integral transform. For a distribution that was
    not fitted to these data and is right, the curve stays in the band 19 times in 20; a fit makes
    it stay closer. Pairs are ranked by their density.

    Args:
        d: Any distribution. A batch is averaged, and each observation is checked against its own
            member. Without data, up to 10 members are drawn one by one.
        data: Observations. NaN marks a missing one.
        ax: Matplotlib's axes, or a pair of them for the two panels. With one, the check is an
            inset. By default pyplot makes a new figure.
        limits: ``(low, high)``, or for pairs one of those for each axis.
        entries: Which two entries of each event to draw, as indices.
        style: For Matplotlib, such as ``color`` and ``label``.

    Returns:
        The axes of the distribution.
    """
    if not isinstance(d, chainer.Distribution):
        raise TypeError(f"plot takes a distribution, not {_arrays.type_name(type(d))}")
    painters = needed("chainprob._plot.painters", "plot", "plot")
    with chainer.no_backprop_mode(), np.errstate(all="ignore"):
        subject = Subject(d)
        x = None if data is None else subject.read(data)
        levels = None if x is None else subject.levels(x)
        if levels is not None and not levels.size:
            raise ValueError("plot: data holds no observations")
        draws = _chosen(subject.draws, subject.event, entries)
        shown = None if x is None else _chosen(x, subject.event, entries)
        if limits is None:
            columns = zip(draws.T, [None] * 2 if shown is None else shown.T, strict=False)
            limits = [painters.span(*column) for column in columns]
        box = np.reshape(limits, (-1, 2)).tolist()
        if len(box) != draws.shape[1] or not all(low < high for low, high in box):
            raise ValueError(f"plot: limits must be a rising pair for each axis, not {limits}")
        ax, check = _panels(ax, x is not None)
        is_several = x is None and 1 < subject.members <= _MOST_CURVES
        for index in np.ndindex(subject.batch) if is_several else [()]:
            own = {"label": f"member {list(index)}"} if is_several else {}
            own |= {"color": f"C{len(ax.get_legend_handles_labels()[0])}", **style}
            own.setdefault("label", type(d).__name__)
            member = Subject(subject.dist[index]) if is_several else subject
            _paint(painters, ax, member, shown, box, entries, own)
        if levels is not None:
            painters.calibration(check, levels, own)
    return ax


def _chosen(x: np.ndarray, event: tuple[int, ...], entries: Any) -> np.ndarray:
    """A row of one or two numbers for each event that is not missing."""
    x = x.reshape(-1, *event)
    if np.prod(event) == 1:
        rows = x.reshape(-1, 1)
    else:
        places = np.arange(np.prod(event)).reshape(event)
        try:
            first, second = (places[i] if isinstance(i, tuple) else places.flat[i] for i in entries)
            rows = x.reshape(len(x), -1)[:, [int(first), int(second)]]
        except (IndexError, TypeError, ValueError):
            raise ValueError(f"plot: entries {entries} are not two of an event {event}") from None
    return rows[~np.isnan(rows).any(axis=1)]


def _panels(ax: Any, has_check: bool) -> tuple[Any, Any]:
    if ax is None:
        size = 5 + 4 * has_check, 3.5
        ax = needed("matplotlib.pyplot", "plot", "plot").subplots(
            1, 1 + has_check, figsize=size, layout="constrained"
        )[1]
    main, *others = np.ravel(ax)
    if others or not has_check:
        return main, others[0] if others else None
    inset = main.inset_axes((0.66, 0.68, 0.32, 0.3))
    inset.tick_params(labelsize="xx-small")
    for axis in inset.xaxis, inset.yaxis:
        axis.label.set_size("xx-small")
    return main, inset


def _paint(
    painters: Any, ax: Any, subject: Subject, data: Any, box: Any, entries: Any, style: Any
) -> None:
    if len(box) == 1:
        painters.scalars(ax, subject, None if data is None else data[:, 0], tuple(box[0]), style)
        ax.set(xlabel="x")
        return
    is_pair = subject.event == (2,) and tuple(entries) == (0, 1) and not subject.is_discrete
    if not (is_pair and painters.contours(ax, subject, box, style)):
        painters.pairs(
            ax, _chosen(subject.draws, subject.event, entries), subject.is_discrete, style
        )
    if data is not None:
        painters.points(ax, data)
    first, second = (f"x{np.ravel(index).tolist()}" for index in entries)
    ax.set(xlabel=first, ylabel=second)
    if not subject.is_discrete:
        others = len(ax.get_legend_handles_labels()[0]) > 1 + (data is not None)
        now = (ax.get_xlim(), ax.get_ylim()) if others else box
        x, y = ((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(now, box, strict=True))
        ax.set(xlim=x, ylim=y)
