"""Higher derivatives of a plan: run it again with a node for each step, and differentiate that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._chainer_internals import new_variable
from chainprob.contraction._limit import check_size
from chainprob.contraction._matmul import best_terms
from chainprob.contraction._plan import Plan
from chainprob.contraction._semirings import LOG, MAX
from chainprob.contraction._steps import Context, Fill, Matmul, Step, Times
from chainprob.functions import (
    Labels,
    Node,
    Pick,
    as_dtype,
    logsumexp_last,
    plus,
    product,
    times,
    without_slope_at_zero,
)
from chainprob.kernels import FLOAT64


class Affine(Node):
    """A step that is affine in its inputs, or the transpose of its linear part."""

    def __init__(self, context: Context, step: Step, transposed_for: int = 0) -> None:
        self.context, self.step, self.transposed_for = context, step, transposed_for

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            if self.transposed_for:
                ys = self.step.backward(self.context, None, [True] * self.transposed_for, inputs)
            else:
                ys = self.step.forward(self.context, inputs)[0]
        self.shapes = [y.shape for y in ys]
        return tuple(self.context.xp.asarray(y).copy() for y in ys)

    def backward(self, indexes: Any, upstream: Sequence[Any]) -> tuple[Variable, ...]:
        gs = [
            self.context.xp.zeros(shape, FLOAT64) if g is None else g
            for g, shape in zip(upstream, self.shapes, strict=True)
        ]
        count = 0 if self.transposed_for else len(self.inputs)
        return Affine(self.context, self.step.linear_part(), count).apply(gs)


def _matmul(context: Context, a: Variable, b: Variable) -> Variable:
    if not context.semiring.is_additive:
        return product(a, b)
    rows, columns = F.expand_dims(a, 2), F.expand_dims(F.swapaxes(b, 1, 2), 1)
    if context.semiring is MAX:
        with np.errstate(all="ignore"):
            best = best_terms(context.xp, a.array, b.array)[1]
        return plus(*(Pick(Labels(best, x.shape, "max")).apply((x,))[0] for x in (rows, columns)))
    return logsumexp_last(plus(rows, columns))


def replay(
    plan: Plan,
    context: Context,
    inputs: Sequence[Variable],
    matmul: Callable[[Variable, Variable], Variable],
) -> list[Variable]:
    """Run ``plan`` on float64 Variables, with ``matmul`` as its matrix product."""
    values = dict(zip(plan.inputs, inputs, strict=True))
    for step, slots, outputs in plan.instructions:
        operands = [values[slot] for slot in slots]
        results: Sequence[Variable]
        if isinstance(step, Fill):
            results = [new_variable(step.forward(context, ())[0][0], False)]
        elif isinstance(step, Matmul):
            results = [matmul(*operands)]
        elif isinstance(step, Times) and not context.semiring.is_additive:
            results = [times(*operands)]
        else:
            results = Affine(context, step).apply(operands)
        values.update(zip(outputs, results, strict=True))
    return [values[slot] for slot in plan.outputs]


def differentiable_gradients(
    owner: str,
    plan: Plan,
    context: Context,
    inputs: Sequence[Variable],
    wanted: Sequence[int],
    upstream: Sequence[Variable | None],
) -> list[Variable]:
    for step, slots, _ in plan.instructions:
        if isinstance(step, Matmul) and plan.semiring is LOG:
            (batch, height, depth), (_, _, width) = (plan.shapes[slot] for slot in slots)
            what = "the largest intermediate of the second derivative"
            check_size(owner, batch * height * depth * width, what)
    context = context._replace(working=FLOAT64)
    # Fresh nodes keep apart inputs that are one Variable, or that depend on one another.
    starts = [as_dtype(F.identity(x), FLOAT64) for x in inputs]
    results = replay(plan, context, starts, functools.partial(_matmul, context))
    ys, gs = [], []
    for result, g in zip(results, upstream, strict=True):
        if g is not None:
            y = as_dtype(F.identity(result), g.dtype)
            ys.append(without_slope_at_zero(y) if plan.semiring.is_additive else y)
            gs.append(g)
    with np.errstate(all="ignore"):
        found = chainer.grad(ys, [starts[i] for i in wanted], gs, enable_double_backprop=True)
    return [
        Variable(context.xp.zeros_like(x.array), requires_grad=False)
        if g is None
        else as_dtype(g, x.dtype)
        for g, x in zip(found, (inputs[index] for index in wanted), strict=True)
    ]
