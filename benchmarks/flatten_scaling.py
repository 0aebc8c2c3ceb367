"""Times flatten, unflatten and their backward passes on 1,000 and 10,000 leaves.

A cost that is linear in the number of leaves gives a ratio near 10; a quadratic one, near 100.
"""

import argparse
import gc
import time
from collections.abc import Iterator

import chainer
import numpy

from chainprob import flatten

SIZES = (1_000, 10_000)


def stages(count: int) -> Iterator[str]:
    """Sets up, yields, then runs one stage before each further yield of that stage's name."""
    value = {f"w{i}": chainer.Variable(numpy.ones((2, 3), numpy.float32)) for i in range(count)}
    upstream = [chainer.Variable(numpy.ones((2, 3), numpy.float32)) for _ in range(count)]
    source = chainer.Variable(numpy.ones(6 * count, numpy.float32))
    whole_upstream = chainer.Variable(numpy.ones(6 * count, numpy.float32))
    gc.collect()
    gc.disable()  # as timeit does: a full collection would fall on one stage of one size
    yield "setup"
    vector, unflatten = flatten(value)
    yield "flatten"
    chainer.backward([vector], [whole_upstream])
    yield "flatten backward"
    rebuilt = unflatten(source)
    yield "unflatten"
    chainer.backward(list(rebuilt.values()), upstream)
    yield "unflatten backward"
    gc.enable()


def best_times(count: int, repeats: int) -> dict[str, float]:
    """Returns each stage's shortest time, in seconds."""
    best: dict[str, float] = {}
    for _ in range(repeats):
        start = time.perf_counter()
        for name in stages(count):
            elapsed = time.perf_counter() - start
            best[name] = min(elapsed, best.get(name, elapsed))
            start = time.perf_counter()
    del best["setup"]
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="runs to take the best of")
    repeats = parser.parse_args().repeats
    if repeats < 1:
        parser.error("--repeats must be at least 1")
    few, many = (best_times(count, repeats) for count in SIZES)
    print(f"{'leaves':20}{SIZES[0]:>12,}{SIZES[1]:>12,}{'ratio':>8}")
    for name in few:
        times = "".join(f"{1000 * t[name]:9.2f} ms" for t in (few, many))
        print(f"{name:20}{times}{many[name] / few[name]:8.1f}")


if __name__ == "__main__":
    main()
