"""A structural fit against statsmodels, and a CRF's step against Chainer's crf1d."""

import csv
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from statsmodels.datasets import co2
from statsmodels.tsa.statespace.structural import UnobservedComponents

import chainprob
import chainprob.distributions as D
from chainprob import timeseries as ts
from chainprob.optimize import minimize

from measuring import milliseconds
from run import FIGURES, show

Steps = dict[str, Callable[[], Any]]


def co2_fits(on_log_scale: bool) -> Steps:
    """Both start from statsmodels' own guess. It searches over the standard deviations."""
    x = co2.load_pandas().data["co2"].resample("MS").mean().to_numpy()
    theirs = UnobservedComponents(x, "lltrend", seasonal=12, use_exact_diffuse=True)
    start, mask = np.sqrt(theirs.start_params), ~np.isnan(x)

    start, to_scales = (np.log(start), F.exp) if on_log_scale else (start, F.absolute)

    def loss(free: chainer.Variable) -> chainer.Variable:
        noise, level, slope, season = to_scales(free)
        model = (ts.trend(level, slope) + ts.seasonal(12, season)).model(noise)
        return -model.log_prob(x, mask=mask)

    steps: Steps = {
        "eager": lambda: -minimize(loss, start).fun,
        "jit": lambda: -minimize(loss, start, jit=True).fun,
        "peer": lambda: theirs.fit(disp=False, return_params=True),
    }
    reached = theirs.loglike(steps["peer"]())
    for name in "eager", "jit":
        if not reached - 1e-7 <= (found := steps[name]()) <= reached + 0.1:
            raise SystemExit(f"CO2: {name} ends at {found}, and statsmodels at {reached}")
    return steps


def crf_steps(lengths: np.ndarray | None) -> Steps:
    rng = np.random.default_rng(0)
    scores = [rng.standard_normal(shape, np.float32) for shape in [(32, 50, 20), (20, 20)]]
    tags = rng.integers(20, size=(32, 50), dtype=np.int32)
    # crf1d takes a list over time, of the sequences that have not ended.
    counts = [32 if lengths is None else (lengths > t).sum() for t in range(50)]
    xs, ys = ([a[:n, t].copy() for t, n in enumerate(counts)] for a in (scores[0], tags))

    def loss(scores: Any, tags: Any, lengths: Any) -> chainer.Variable:
        return -F.mean(D.LinearChainCRF(*scores, lengths).log_prob(tags))

    def differentiated(function: Any, arrays: list[np.ndarray]) -> tuple[Any, list[Any]]:
        leaves = [chainer.Variable(array) for array in arrays]
        value = function(leaves)
        value.backward()
        return value.array, [leaf.grad for leaf in leaves]

    recorded = chainprob.jit_value_and_grad(loss)
    steps: Steps = {
        "eager": lambda: differentiated(lambda v: loss(v, tags, lengths), scores),
        "jit": lambda: recorded(scores, tags, lengths),
        "peer": lambda: differentiated(lambda v: F.crf1d(v[-1], v[:-1], ys), [*xs, scores[1]]),
    }
    results = [step() for step in steps.values()]
    for value, gradients in results[:2]:
        np.testing.assert_allclose(value, results[2][0], 1e-5)
        np.testing.assert_allclose(gradients[-1], results[2][1][-1], 0, 1e-4)
    return steps


CASES = {
    "CO2 fit in log scales, against statsmodels": lambda: co2_fits(True),
    "The same, in the scales themselves": lambda: co2_fits(False),
    "CRF, 32 x 50 steps, 20 tags, against crf1d": lambda: crf_steps(None),
    "The same, with lengths from 50 to 19": lambda: crf_steps(50 - np.arange(32)),
}


def main() -> None:
    rows = [["Task", "chainprob", "jit", "Peer", "Ratio", "Ratio with jit"]]
    show(rows[0], rows[0])
    for title, make in CASES.items():
        eager, recorded, peer = times = milliseconds(make()).values()
        ratios = f"{peer / eager:.1f}", f"{peer / recorded:.1f}"
        rows.append([title, *(f"{time:.{2 * (time < 10)}f}" for time in times), *ratios])
        show(rows[-1], rows[0])
    with (FIGURES / "series.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
