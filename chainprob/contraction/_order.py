"""The order in which to multiply factors, from opt_einsum."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

from chainprob.kernels import imported

# opt_einsum's own choice of method is its greedy one from this many factors on.
_GREEDY_FROM = 15


def _hub(inputs: Sequence[frozenset[int]], output: frozenset[int]) -> frozenset[int]:
    """The axes, such as a global switch in a chain, that a large share of many factors all have.

    The search takes quadratic time unless it is told to leave them until last.
    """
    uses = collections.Counter(axis for axes in inputs for axis in axes - output)
    for axis, count in uses.most_common(1):
        if count > max(64, len(inputs) // 4):
            return frozenset.intersection(*(axes for axes in inputs if axis in axes))
    return frozenset()


def pairs_in_order(
    inputs: list[frozenset[int]], output: frozenset[int], sizes: Mapping[int, int]
) -> Sequence[Sequence[int]]:
    """The order of contraction. Each pair's result takes the next unused number."""
    if len(inputs) <= 2:
        return [(0, 1)] * (len(inputs) - 1)
    paths = imported("opt_einsum.paths")
    if len(inputs) >= _GREEDY_FROM:  # the same order, without a quadratic renumbering
        return paths.ssa_greedy_optimize(inputs, output | _hub(inputs, output), sizes)
    waiting, pairs = list(range(len(inputs))), []
    for positions in paths.auto(inputs, output, sizes):
        chosen = [waiting.pop(position) for position in sorted(positions, reverse=True)]
        while len(chosen) > 1:
            pairs.append((chosen.pop(), chosen.pop()))
            chosen.append(len(inputs) + len(pairs) - 1)
        waiting += chosen
    return pairs
