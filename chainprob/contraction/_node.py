"""A whole plan as one FunctionNode."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._chainer_internals import new_variable
from chainprob.contraction._limit import check_size
from chainprob.contraction._plan import Plan
from chainprob.contraction._replay import differentiable_gradients
from chainprob.contraction._steps import Context
from chainprob.functions import Node
from chainprob.kernels import Shape, cast


def _own_copy(xp: Any, array: Any, dtype: np.dtype) -> Any:
    return xp.asarray(array).astype(dtype, order="C")


def run_on_arrays(
    plan: Plan, arrays: Sequence[Any], saved: list[Any] | None = None
) -> tuple[Context, Sequence[Any]]:
    working = np.promote_types(arrays[0].dtype, np.float32)
    context = Context(_arrays.device_of(arrays[0]).xp, plan.semiring, working)
    widened = [cast(x, working) if x.dtype == np.float16 else x for x in arrays]
    with np.errstate(all="ignore"):
        return context, plan.run(context, widened, saved)


class Contraction(Node):
    """Runs a plan, and its gradient, on arrays. Only higher derivatives need a node per step."""

    def __init__(self, owner: str, plan: Plan, dtype: np.dtype, for_backward: bool) -> None:
        self.owner, self.plan, self.dtype = owner, plan, dtype
        self.input_names = plan.input_names
        self.saved: list[Any] | None = [] if for_backward else None

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.keep_inputs(inputs)
        self.context, results = run_on_arrays(self.plan, inputs, self.saved)
        with np.errstate(all="ignore"):
            outputs = tuple(_own_copy(self.context.xp, y, self.dtype) for y in results)
        if self.saved is not None and self.plan.semiring.is_additive:
            self.impossible = [y == -math.inf for y in outputs]
        return outputs

    def backward(
        self, indexes: Sequence[int], upstream: Sequence[Any]
    ) -> Sequence[Variable | None]:
        inputs = self.kept_inputs()
        if self.saved is None:
            return [None] * len(indexes)
        if chainer.config.enable_backprop:
            return differentiable_gradients(
                self.owner, self.plan, self.context, inputs, indexes, upstream
            )
        xp = self.context.xp
        gs = [None if g is None else g.array for g in upstream]
        if self.plan.semiring.is_additive:
            # Masking the results is enough: no finite result has a slope along a term of -inf.
            pairs = zip(gs, self.impossible, strict=True)
            gs = [None if g is None else xp.where(mask, 0, g) for g, mask in pairs]
        with np.errstate(all="ignore"):
            gs = [g if g is None or g.itemsize > 2 else g.astype(np.float32) for g in gs]
            found = self.plan.pull_back(self.context, self.saved, indexes, gs)
            arrays = [
                xp.zeros(x.shape, x.dtype) if g is None else _own_copy(xp, g, x.dtype)
                for g, x in zip(found, (inputs[index].array for index in indexes), strict=True)
            ]
        return [new_variable(array, False) for array in arrays]


def execute(
    owner: str, plan: Plan, inputs: Sequence[Variable], dtype: np.dtype | None = None
) -> tuple[Variable, ...]:
    """Apply a plan that fits the limit. The results have ``dtype``, or the first input's."""
    check_size(owner, plan.largest)
    for_backward = chainer.config.enable_backprop and any(x.requires_grad for x in inputs)
    return Contraction(owner, plan, dtype or inputs[0].dtype, for_backward).apply(inputs)


def filled(like: Variable, value: float, shape: Shape | None = None) -> Variable:
    """A constant with the dtype and device of ``like``, and by default its shape."""
    with chainer.using_device(like.device):
        array = like.xp.full(like.shape if shape is None else shape, value, like.dtype)
    return new_variable(array, False)
