"""Time value plus gradients, from constructor to backward, beside the peers, in float32."""

import argparse
import os
import platform
import statistics
import time
import tracemalloc
from importlib.metadata import version

import numpy as np

from contenders import CONTENDERS, Step
from workloads import WORKLOADS, Workload
from workloads.catalogue import EVERY_FAMILY

ROUNDS = 9
SECONDS_PER_ROUND = 0.15
AGREEMENT = 1e-3  # of the largest entry: loose enough for the peers' float32 rounding


def check_agreement(workload: Workload, steps: dict[str, Step]) -> None:
    value, gradients = steps["chainprob"]()
    for name, step in steps.items():
        their_value, their_gradients = step()
        for ours, theirs in zip([value, *gradients], [their_value, *their_gradients], strict=True):
            error = np.abs(ours - np.asarray(theirs)).max() / np.abs(ours).max()
            if workload.random:  # within five standard errors
                gap = abs(ours.mean() - np.asarray(theirs).mean())
                error = AGREEMENT * gap / (5 * ours.std() * np.sqrt(2 / ours.size))
            if ours.shape != tuple(theirs.shape) or not error <= AGREEMENT:
                raise SystemExit(f"{workload.title}: chainprob and {name} disagree by {error:.2g}")


def milliseconds(steps: dict[str, Step]) -> dict[str, float]:
    """Median times. The contenders take turns, so that a slow spell falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(0.05)  # lets the last contender's threads stop spinning
            step()
            end = time.perf_counter() + SECONDS_PER_ROUND
            while (start := time.perf_counter()) < end:
                step()
                times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(taken) for name, taken in times.items()}


def megabytes(step: Step) -> tuple[float, float]:
    """The peak allocated during a step, and the size of what it returns."""
    tracemalloc.start()
    value, gradients = step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6, sum(array.nbytes for array in [value, *gradients]) / 1e6


def measure(workload: Workload, names: list[str], scale: int) -> list[str]:
    inputs = workload.inputs(np.random.default_rng(0), scale)
    offered = {name: CONTENDERS[name].step_for(workload, inputs) for name in names}
    steps = {name: step for name, step in offered.items() if step}
    check_agreement(workload, steps)
    times = milliseconds(steps)
    ours = times["chainprob"]
    peers = [taken for name, taken in times.items() if name != "chainprob"]
    return [
        workload.title,
        *(f"{times[name]:.2f}" if name in times else "-" for name in names),
        f"{times['PyTorch'] / ours:.1f}" if "PyTorch" in times else "-",
        f"{min(peers) / ours:.2f}" if peers else "-",
        *(f"{size:.2f}" for size in megabytes(steps["chainprob"])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    keys = [workload.key for workload in WORKLOADS + EVERY_FAMILY]
    peers = list(CONTENDERS)[1:]
    parser.add_argument("--only", nargs="+", choices=keys, metavar="WORKLOAD")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, metavar="PEER")
    parser.add_argument("--scale", type=int, default=1, help="multiply each size by this")
    parser.add_argument("--families", action="store_true", help="time each family's log_prob")
    args = parser.parse_args()

    names = ["chainprob", *args.peers]
    packages = ", ".join(f"{p} {version(p)}" for p in ("numpy", "numba", "torch", "jax", "numpyro"))
    print(f"{platform.machine()}, {os.cpu_count()} cores; {packages}\nTimes in ms.\n")
    header = ["workload", *names, "vs PyTorch", "vs fastest", "peak MB", "results MB"]

    def show(cells: list[str]) -> None:
        numbers = (c.rjust(max(len(h), 7)) for c, h in zip(cells[1:], header[1:], strict=True))
        print(cells[0].ljust(44), *numbers, sep="  ", flush=True)

    show(header)
    for workload in EVERY_FAMILY if args.families else WORKLOADS:
        if args.only is None or workload.key in args.only:
            show(measure(workload, names, args.scale))


if __name__ == "__main__":
    main()
