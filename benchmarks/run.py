"""Time a loss plus its gradients, from constructor to backward, beside the peers, in float32."""

import argparse
import csv
import os
import platform
import statistics
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np

from contenders import CONTENDERS, wait_for
from measuring import check_agreement, milliseconds, peak_megabytes, release_memory
from workloads import WORKLOADS, Workload
from workloads.catalogue import EVERY_FAMILY

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
OURS = ["chainprob", "jit"]


class Result(NamedTuple):
    workload: Workload
    times: dict[str, float]
    megabytes: float
    bytes_moved: int
    """The least that a step must read and write."""

    def ratio(self, peers: tuple[str, ...] = ("PyTorch", "torch.compile", "JAX")) -> float | None:
        theirs = [self.times[name] for name in peers if name in self.times]
        return min(theirs) / self.best if theirs else None

    @property
    def best(self) -> float:
        return min(self.times[name] for name in OURS if name in self.times)

    def cells(self, names: list[str]) -> list[str]:
        numbers = [self.times.get(name) for name in names]
        numbers += [self.ratio(("PyTorch",)), self.ratio(), self.megabytes]
        numbers += [self.bytes_moved / self.best / 1e6]
        shown = (
            "n/a" if x is None else f"{x:.{3 if x < 0.5 else 2 if x < 10 else 1}f}" for x in numbers
        )
        return [self.workload.title, *shown]


def measure(workload: Workload, names: list[str], device: Any, scale: int | None) -> Result:
    inputs = workload.inputs_on(device, scale)
    offered = {name: CONTENDERS[name].step_for(workload, inputs, device) for name in names}
    steps = {name: step for name, step in offered.items() if step}
    check_agreement(workload, steps)
    value, gradients = steps["chainprob"]()
    moved = sum(x.nbytes for x in [*inputs.values(), value, *gradients])
    del value, gradients
    return Result(workload, milliseconds(steps), peak_megabytes(steps["chainprob"], device), moved)


def describe(device: Any) -> str:
    """The hardware and versions, with the two floors: a copy, and Chainer's own overhead."""
    if device.xp is np:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
        hardware = f"{os.cpu_count()} cores of {models[0] if models else platform.machine()}"
    else:
        hardware = device.xp.cuda.runtime.getDeviceProperties(device.device.id)["name"].decode()

    versions = []
    for package in "NumPy", "llvmlite", "torch", "JAX", "NumPyro", "Pyro-ppl":
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue

    source, target = device.xp.ones((2, 10**6 if device.xp is np else 2**27), np.float32)

    def copy() -> None:
        target[...] = source
        wait_for(device)

    def trivial() -> None:
        F.sum(F.identity(chainer.Variable(source[:1]))).backward()
        wait_for(device)

    floors = milliseconds({"copy": copy, "trivial": trivial})
    return (
        f"{hardware}; {', '.join(versions)}. A copy moves "
        f"{2 * source.nbytes / floors['copy'] / 1e6:.0f} GB/s, and Chainer takes "
        f"{floors['trivial']:.3f} ms for a trivial node, its sum and their gradient."
    )


def show(cells: list[str], header: list[str]) -> None:
    numbers = (c.rjust(max(len(h), 7)) for c, h in zip(cells[1:], header[1:], strict=True))
    print(cells[0].ljust(44), *numbers, sep="  ", flush=True)


def show_growth(workloads: list[Workload], device: Any) -> None:
    header = ["Ten times the size", "time", "memory"]
    show(header, header)
    for workload in workloads:
        small, large = (measure(workload, ["chainprob"], device, scale) for scale in (1, 10))
        time = large.times["chainprob"] / small.times["chainprob"]
        show([workload.title, f"{time:.1f}x", f"{large.megabytes / small.megabytes:.1f}x"], header)


def save(rows: list[list[str]], results: list[Result], notes: list[str], stem: Path) -> None:
    import chart

    stem.parent.mkdir(exist_ok=True)
    with stem.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    stem.with_suffix(".txt").write_text("\n".join(notes) + "\n")
    ratios = {r.workload.title: r.ratio() or np.nan for r in results}
    chart.draw(ratios, notes[0].split(";")[0], stem.with_suffix(".svg"))
    print(f"Wrote {stem}.csv, .txt and .svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    keys = [workload.key for workload in WORKLOADS + EVERY_FAMILY]
    peers = [name for name in CONTENDERS if name not in OURS]
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--only", nargs="+", choices=keys, metavar="WORKLOAD")
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers, metavar="PEER")
    parser.add_argument("--scale", type=int, help="multiply each size by this")
    parser.add_argument("--families", action="store_true", help="time each family's log_prob")
    parser.add_argument("--growth", action="store_true", help="compare with ten times the size")
    args = parser.parse_args()

    device = chainer.get_device(args.device)
    device.use()
    listed = EVERY_FAMILY if args.families else WORKLOADS
    workloads = [w for w in listed if args.only is None or w.key in args.only]
    notes = [describe(device)]
    print(notes[0], "Times are in ms, and a ratio below 1 is a loss.\n", sep="\n")
    if args.growth:
        show_growth(workloads, device)
        return

    names, results = [*OURS, *args.peers], []
    rows = [["Workload", *names, "vs PyTorch", "vs fastest", "Peak MB", "GB/s"]]
    show(rows[0], rows[0])
    for workload in workloads:
        results.append(measure(workload, names, device, args.scale))
        release_memory(device)
        rows.append(results[-1].cells(names))
        show(rows[-1], rows[0])
    if ratios := [ratio for r in results if (ratio := r.ratio())]:
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        summary = f"the geometric mean is {mean:.2f}, and the lowest ratio {worst:.2f}"
        notes.append(f"Against the fastest peer {summary}.")
        print("", notes[-1], sep="\n")
    if workloads == WORKLOADS and args.peers == peers and not args.scale:
        save(rows, results, notes, FIGURES / ("cpu" if device.xp is np else "gpu"))


if __name__ == "__main__":
    main()
