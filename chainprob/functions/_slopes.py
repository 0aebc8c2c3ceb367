"""Find partial derivatives in the forward kernel, where they share most of the value's work.

Backward then only scales them. They are held for longer, but nothing more of size is allocated.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from chainprob.kernels import Program, Shape, derivative, run, weighted
from chainprob.kernels import expr as e

# The most that the slopes may add to a forward pass, which is wasted if no backward one follows.
_EXTRA_COST = 0.6


@functools.lru_cache(maxsize=1024)
def _joint(program: Program, wanted: tuple[int, ...], dtype: np.dtype) -> Program | None:
    (value,), inputs = program.outputs, e.placeholders(program.arity)
    if program.iterates:
        return None
    try:
        slopes = [derivative(value, inputs[i]) for i in wanted]
    except (NotImplementedError, TypeError):  # backward will say what is wrong
        return None
    joint = Program(program.arity, [value, *slopes])
    # In a wider type, a slope could be out of range until its weight brings it back.
    if joint.working_dtype(dtype) != dtype or any(slope.op is e.CONSTANT for slope in slopes):
        return None

    def cost(p: Program) -> int:
        return len(e.schedule(p.lower((), dtype, dtype).outputs, needs=e.eager_args))

    return joint if cost(joint) <= (1 + _EXTRA_COST) * cost(program) else None


def with_slopes(
    program: Program, arrays: Sequence[Any], wanted: tuple[int, ...], dtype: np.dtype, shape: Shape
) -> list[Any] | None:
    """The value and then its slopes, or None where that would not pay."""
    for i in wanted:
        if arrays[i].shape != shape or arrays[i].dtype != dtype:
            return None
    joint = _joint(program, wanted, dtype)
    return run(joint, arrays, dtype, shape, [shape] * len(joint.outputs)) if joint else None


@functools.cache
def _scaling(count: int) -> Program:
    return Program.trace(lambda weight, *slopes: [weighted(weight, x) for x in slopes], 1 + count)


def scaled(slopes: list[Any], weight: Any) -> list[Any]:
    """The gradients. Large ones take the place of ``slopes``."""
    dtype, shape = slopes[0].dtype, slopes[0].shape
    if weight.size and not any(weight.strides) and weight.item(0) == 1:
        return slopes
    into = slopes if all(x.flags.c_contiguous for x in slopes) else None
    targets = [shape] * len(slopes)
    return run(_scaling(len(slopes)), [weight, *slopes], dtype, shape, targets, into=into)
