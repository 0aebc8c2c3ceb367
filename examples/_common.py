"""What the examples share: their flags, and how they print and save results."""

import argparse
import itertools
from pathlib import Path

import chainer
import numpy as np
from matplotlib.figure import Figure


def parse_args(description: str, **counts: int) -> argparse.Namespace:
    """Read the flags, select the device and seed it. Each of ``counts`` is one more flag."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("result"), help="the picture's folder")
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    for name in counts:
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if not 0 <= args.seed < 2**32:
        parser.error("--seed must be from 0 to 2**32 - 1")
    try:
        args.device = chainer.get_device(args.device)
        args.device.use()
    except (RuntimeError, ValueError) as error:
        parser.error(f"cannot use device {args.device} (a GPU needs a cuda extra): {error}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot use {args.out} as the picture's folder: {error}")
    np.random.seed(args.seed)
    args.device.xp.random.seed(args.seed)
    return args


def to_host(x: chainer.Variable | np.ndarray) -> np.ndarray:
    return chainer.backend.CpuDevice().send(chainer.as_array(x))


def progress(every: int):
    """A callback for ``minimize`` that prints the log-likelihood."""
    steps = itertools.count(1)

    def callback(intermediate_result) -> None:
        if (step := next(steps)) % every == 0:
            print(f"step {step:4}  log-likelihood {-intermediate_result.fun:.6f}", flush=True)

    return callback


def compare(label: str, value: float, source: str, reference: float, digits: int = 6) -> None:
    print(f"{label}: {value:.{digits}f}  ({source}: {reference:.{digits}f})")


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=100)
    print(f"picture: {path}")
