"""The likelihood of a linear Gaussian state-space model, as one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import quietly_on
from chainprob._chainer_internals import new_variable
from chainprob.functions._arithmetic import as_dtype, kept_where, plus
from chainprob.functions._node import Node
from chainprob.functions._sequences._kalman import Filter, System
from chainprob.functions._sequences._kalman_arrays import Likelihood
from chainprob.kernels import FLOAT64, cast
from chainprob.kernels.recursions import INF


class KalmanLogProb(Node):
    """Takes the fields of a ``System``, then data (..., T, m).

    Args:
        seen: Booleans (..., T) that are false at missing steps, or None.
    """

    input_names = (
        *("loc", "scale_tril"),
        *("transition_matrix", "loc", "scale_tril"),
        *("observation_matrix", "loc", "scale_tril"),
        "x",
    )

    def __init__(self, seen: Any) -> None:
        self.seen = seen

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        with quietly_on(inputs[0]) as xp:
            self.found = found = Likelihood(
                xp, inputs, xp.ones(1) if self.seen is None else self.seen
            )
            found.total = cast(found.total, _arrays.native(inputs[0].dtype))
            return (found.total.reshape(found.batch).copy(),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Any]:
        inputs = self.kept_inputs()
        wanted = [index for index in indexes if inputs[index].dtype.kind == "f"]
        if chainer.config.enable_backprop:
            found = self._differentiable_gradients(inputs, wanted, upstream[0])
        else:
            with quietly_on(upstream[0].array) as xp:
                arrays = self.found.gradients(xp, cast(upstream[0].array, FLOAT64))
                arrays = [cast(arrays[i], inputs[i].dtype).reshape(inputs[i].shape) for i in wanted]
            found = [new_variable(array, False) for array in arrays]
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(index) for index in indexes]

    def _differentiable_gradients(
        self, inputs: Sequence[Variable], wanted: Sequence[int], upstream: Variable
    ) -> list[Any]:
        # Fresh Variables keep the partial derivatives apart when inputs share their ancestors.
        *fields, x = fresh = [F.identity(value) for value in inputs]
        log_prob = Filter(System(*fields).prepared(), x, self.seen).log_prob()
        with quietly_on(upstream.array) as xp:
            total = self.found.total.reshape(self.found.batch)
            possible = xp.asarray(total != -INF)
            faults = xp.where((total != total) & (upstream.array != 0), total, 0)
        weight = plus(kept_where(as_dtype(upstream, FLOAT64), possible), faults)
        targets = [fresh[index] for index in wanted]
        return chainer.grad([log_prob], targets, [weight], enable_double_backprop=True)
