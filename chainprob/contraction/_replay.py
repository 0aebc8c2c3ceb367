"""Higher derivatives of a plan: run it again with a node for each step, and differentiate that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob.contraction._matmul import FLOAT64, best_terms
from chainprob.contraction._plan import Plan
from chainprob.contraction._semirings import LOG, MAX, check_size
from chainprob.contraction._steps import Context, Fill, Matmul, Step, Times
from chainprob.functions._categorical import Labels, Pick
from chainprob.functions._elementwise import node_for
from chainprob.functions._log_space import without_slope_at_zero
from chainprob.functions._node import Node
from chainprob.functions._softmax import logsumexp_last
from chainprob.kernels import Expr, formula


@formula
def _add(a: Expr, b: Expr) -> Expr:
    return a + b


@formula
def _multiply(a: Expr, b: Expr) -> Expr:
    return a * b


def add(a: Variable, b: Variable) -> Variable:
    """``a + b``, broadcast, with no warning when infinities meet."""
    return node_for(_add).over((a, b))


def convert(x: Variable, dtype: np.dtype) -> Variable:
    """``x`` in ``dtype``, with no warning on overflow in either direction."""
    return x if x.dtype == dtype else _Convert(dtype).apply((x,))[0]


class _Convert(Node):
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.source = inputs[0].dtype
        with np.errstate(all="ignore"):
            return (inputs[0].astype(self.dtype),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable]:
        return (convert(upstream[0], self.source),)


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


class RealMatmul(Node):
    """``a @ b`` for equal batch shapes, with no warning on overflow."""

    input_names = ("a", "b")

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        with np.errstate(all="ignore"):
            return (inputs[0] @ inputs[1],)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> list[Variable]:
        a, b = (F.swapaxes(x, -1, -2) for x in self.kept_inputs())
        pairs = [(upstream[0], b), (a, upstream[0])]
        return [RealMatmul().apply(pairs[index])[0] for index in indexes]


def _matmul(context: Context, a: Variable, b: Variable) -> Variable:
    if not context.semiring.is_additive:
        return RealMatmul().apply((a, b))[0]
    rows, columns = F.expand_dims(a, 2), F.expand_dims(F.swapaxes(b, 1, 2), 1)
    if context.semiring is MAX:
        with np.errstate(all="ignore"):
            best = best_terms(context.xp, a.array, b.array)[1]
        return add(*(Pick(Labels(best, x.shape, "max")).apply((x,))[0] for x in (rows, columns)))
    return logsumexp_last(add(rows, columns))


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
            results = [_arrays.new_variable(step.forward(context, ())[0][0], False)]
        elif isinstance(step, Matmul):
            results = [matmul(*operands)]
        elif isinstance(step, Times) and not context.semiring.is_additive:
            results = [node_for(_multiply).over(operands)]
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
    starts = [_Convert(FLOAT64).apply((x,))[0] for x in inputs]
    results = replay(plan, context, starts, functools.partial(_matmul, context))
    ys, gs = [], []
    for result, g in zip(results, upstream, strict=True):
        if g is not None:
            y = _Convert(g.dtype).apply((result,))[0]
            ys.append(without_slope_at_zero(y) if plan.semiring.is_additive else y)
            gs.append(g)
    with np.errstate(all="ignore"):
        found = chainer.grad(ys, [starts[i] for i in wanted], gs, enable_double_backprop=True)
    return [
        Variable(context.xp.zeros_like(x.array), requires_grad=False)
        if g is None
        else convert(g, x.dtype)
        for g, x in zip(found, (inputs[index] for index in wanted), strict=True)
    ]
