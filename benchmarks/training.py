"""Time whole training steps and log densities in float32, recorded and eager, beside the peers."""

import argparse
import csv
import statistics
import tempfile
from typing import Any

import chainer
import numpy as np

from measuring import milliseconds
from run import FIGURES, describe, show
from startup import in_new_process
from steps.libraries import LIBRARIES, Step
from steps.models import MODELS, Model

PEERS = ["PyTorch", "torch.compile", "JAX"]
STEPS, FIRST, LAST = 150, 30, 50

FIRST_CALL = """
import time
from steps.libraries import LIBRARIES
from steps.models import MODELS
start = time.perf_counter()
LIBRARIES["jit"](next(model for model in MODELS if model.key == "{key}"))()
print(time.perf_counter() - start)
"""


def _outcome(model: Model, step: Step) -> np.ndarray:
    if model.trains:
        return np.array([float(step()) for _ in range(STEPS)])
    value, gradients = step()
    return np.concatenate([np.ravel(x) for _, x in [("", value), *sorted(gradients.items())]])


def check_alike(model: Model, steps: dict[str, Step]) -> None:
    """From one start, the losses must fall together.

    Training magnifies rounding, so late steps agree only on average. With draws, so do all.
    """
    outcomes = {name: _outcome(model, step) for name, step in steps.items()}
    ours = outcomes["jit"]
    if model.trains and not ours[-LAST:].mean() < ours[0]:
        raise SystemExit(f"{model.title}: the loss does not fall")
    for name, theirs in outcomes.items():
        errors = (theirs - ours) / (np.ptp(ours) if model.trains else ours)
        exact = errors[: 0 if model.draws else FIRST if model.trains else None]
        early = np.abs(exact).max(initial=0)
        late = abs(errors[-LAST:].mean())
        if not (early <= (1e-3 if model.trains else 1e-4) and late <= 1e-2):
            raise SystemExit(f"{model.title}: jit and {name} disagree by {early:.2g}, {late:.2g}")


def seconds_until_ready(model: Model) -> list[float]:
    """Building the step and its first call, in a new process: with no kernels, then with all."""
    code = FIRST_CALL.format(key=model.key)
    with tempfile.TemporaryDirectory() as cache:
        in_new_process("import chainprob._jit, steps.libraries; print(0)", cache)  # for bytecode
        cold, *warm = (in_new_process(code, cache) for _ in range(4))
    return [cold, statistics.median(warm)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[model.key for model in MODELS])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER")
    args = parser.parse_args()
    notes, ratios = [describe(chainer.get_device(-1)).split(". A copy")[0] + "."], []
    print(notes[0], "Times are in microseconds, and a ratio below 1 is a loss.\n", sep="\n")
    names = ["jit", "eager", *args.peers]
    rows: list[list[Any]] = [["Step", *names, "vs fastest", "Cold, s", "Warm, s"]]
    show(rows[0], rows[0])
    for model in (model for model in MODELS if args.only is None or model.key in args.only):
        steps = {name: LIBRARIES[name](model) for name in names}
        check_alike(model, steps)
        times = milliseconds(steps)
        ratios.append(min(times[name] for name in names[1:]) / times["jit"])
        numbers = [f"{1e3 * times[name]:.0f}" for name in names]
        numbers += [f"{x:.2f}" for x in (ratios[-1], *seconds_until_ready(model))]
        rows.append([model.title, *numbers])
        show(rows[-1], rows[0])
    summary = f"the geometric mean is {statistics.geometric_mean(ratios):.2f}"
    notes.append(f"Against the fastest peer {summary}, and the lowest ratio {min(ratios):.2f}.")
    print("", notes[-1], sep="\n")
    if args.only is None and args.peers == PEERS:
        with (FIGURES / "steps.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)
        (FIGURES / "steps.txt").write_text("\n".join(notes) + "\n")


if __name__ == "__main__":
    main()
