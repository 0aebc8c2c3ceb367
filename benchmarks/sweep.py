"""Time every family that PyTorch also has, at the sizes that training scripts use.

A cell is one method of one family at one size, in float32, from the constructor to the backward
pass of a negated mean. Its bar is the larger of eager PyTorch's time and 1.4 floors. The floor is
the same script with a node that does nothing.
"""

import argparse
import csv
import itertools
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
import torch

import chainprob

import measuring
from chart import draw_sweep
from workloads.shared_families import FAMILIES, Family

SIZES = 8, 256, 4096, 30_000, 100_000
METHODS = "log_prob", "draw", "entropy", "KL"
FLOORS = 1.4
NOISE = 1.15  # a time that falls by less than this as the size grows is taken for a tie
FIGURES = Path(__file__).parents[1] / "docs" / "figures"


class Cell(NamedTuple):
    family: str
    method: str
    size: int
    chainprob: float
    pytorch: float
    floor: float

    @property
    def share_of_bar(self) -> float:
        return self.chainprob / max(self.pytorch, FLOORS * self.floor)


class Nothing(chainer.FunctionNode):
    def __init__(self, result: np.ndarray, gradients: list[np.ndarray]) -> None:
        self.result, self.gradients = result, gradients

    def forward(self, inputs: Any) -> Any:
        return (self.result,)

    def backward(self, indexes: Any, upstream: Any) -> Any:
        return [chainer.Variable(gradient) for gradient in self.gradients]


def steps_for(family: Family, method: str, size: int) -> dict[str, Callable[[], Any]] | None:
    """None where either library lacks the method."""
    rng = np.random.default_rng(0)
    given = [family.parameters(rng, size) for _ in range(1 + (method == "KL"))]
    x = family.data(rng, given[0])
    their_x = torch.from_numpy(x)
    is_pathwise = family.theirs(*map(torch.from_numpy, given[0].values())).has_rsample

    def value_of(members: list[Any], x: Any, kl: Any) -> Any:
        d = members[0]
        if method == "draw":  # without a pathwise gradient, a script scores its draw
            return d.rsample() if is_pathwise else d.log_prob(getattr(y := d.sample(), "array", y))
        if method == "entropy":
            return d.entropy() if isinstance(x, torch.Tensor) else d.entropy
        return kl(*members) if method == "KL" else d.log_prob(x)

    def ours() -> Any:
        leaves = [
            {k: chainer.Variable(v) if k in family.wrt else v for k, v in p.items()} for p in given
        ]
        value = value_of([family.ours(**p) for p in leaves], x, chainprob.kl_divergence)
        (-F.mean(value)).backward()
        return value.array

    def theirs() -> Any:
        leaves = [
            [torch.from_numpy(v).requires_grad_(k in family.wrt) for k, v in p.items()]
            for p in given
        ]
        value = value_of(
            [family.theirs(*p) for p in leaves], their_x, torch.distributions.kl_divergence
        )
        (-value.mean()).backward()
        return value.detach().numpy()

    try:
        expected, found = theirs(), ours()
    except NotImplementedError:
        return None
    # PyTorch's KL between Wisharts disagrees with the mean over its own draws.
    is_comparable = method != "draw" and (family.name, method) != ("Wishart", "KL")
    if is_comparable and not np.allclose(found, expected, 5e-3, 5e-3):
        raise SystemExit(f"{family.name} {method}: chainprob and PyTorch disagree")
    arrays = [v for p in given for k, v in p.items() if k in family.wrt]

    def floor() -> None:
        (-F.mean(Nothing(found, arrays).apply([chainer.Variable(v) for v in arrays])[0])).backward()

    return {"chainprob": ours, "pytorch": theirs, "floor": floor}


def report(cells: list[Cell]) -> None:
    over = [cell for cell in cells if cell.share_of_bar > 1]
    print(f"{len(cells) - len(over)} of {len(cells)} cells are within their bar.")
    for size, group in itertools.groupby(sorted(cells, key=lambda c: c.size), lambda c: c.size):
        speed = statistics.geometric_mean(cell.pytorch / cell.chainprob for cell in group)
        print(f"At {size}: {speed:.2f} times as fast as eager PyTorch, as a geometric mean.")
    for a, b in itertools.pairwise(cells):
        if a[:2] == b[:2] and a.chainprob > NOISE * b.chainprob:
            print(f"{a.family} {a.method} is slower at {a.size} than at {b.size}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="FAMILY", help="and write no figures")
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="likewise")
    parser.add_argument("--seconds", type=float, default=0.004, help="for each of 15 rounds")
    args = parser.parse_args()
    torch.distributions.Distribution.set_default_validate_args(False)
    warnings.filterwarnings("ignore", "Singular sample")
    # Many short rounds, because a shared machine changes speed several times a second.
    measuring.ROUNDS, measuring.SECONDS_PER_ROUND, measuring.PAUSE = 15, args.seconds, 0.002

    cells: list[Cell] = []
    print("Microseconds for chainprob, and its share of the bar, at", *args.sizes)
    families = [family for family in FAMILIES if not args.only or family.name in args.only]
    for family, method in itertools.product(families, METHODS):
        row = []
        for size in args.sizes:
            if steps := steps_for(family, method, size):
                times = {k: round(1e3 * ms) for k, ms in measuring.milliseconds(steps).items()}
                row.append(Cell(family.name, method, size, **times))
        if row:
            shown = (f"{cell.chainprob:7} {cell.share_of_bar:4.2f}" for cell in row)
            print(f"{family.name + ' ' + method:34}", *shown, flush=True)
        cells += row
    report(cells)
    if not args.only and args.sizes == SIZES:
        with (FIGURES / "sweep.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([Cell._fields, *cells])
        draw_sweep({cell[:3]: cell.share_of_bar for cell in cells}, FIGURES / "sweep.png")


if __name__ == "__main__":
    main()
