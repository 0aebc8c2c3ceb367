"""The two kinds of matrix node: fixed linear maps, and those with a hand-derived pullback."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, kernels
from chainprob._arrays import module_of
from chainprob._chainer_internals import new_variable
from chainprob.functions._arithmetic import as_dtype
from chainprob.functions._elementwise import named, needs_node
from chainprob.functions._node import Node
from chainprob.kernels import Shape, cast

Map = Callable[[Any], Any]


@functools.cache
def working_dtype(dtype: np.dtype) -> np.dtype:
    return np.promote_types(_arrays.native(dtype), np.float32)


class _Linear(Node):
    """A linear map of one array. It keeps nothing, and its gradient is the adjoint map."""

    def __init__(self, function: Map, adjoint: Map) -> None:
        self.function, self.adjoint = function, adjoint

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        with np.errstate(all="ignore"):
            return (chainer.utils.force_array(self.function(inputs[0])),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> tuple[Variable, ...]:
        adjoint = type(self)(self.adjoint, self.function)
        if needs_node():
            return adjoint.apply(upstream)
        return (new_variable(adjoint.forward((upstream[0].array,))[0], False),)


def linear(name: str, function: Map, adjoint: Map, x: Any) -> Any:
    """Apply ``function`` to an array, or as a node to a Variable."""
    if isinstance(x, Variable):
        return named(_Linear, name)(function, adjoint).apply((x,))[0]
    return function(x)


def sum_to(x: Any, shape: Shape) -> Any:
    """Undo broadcasting, accumulating in float64."""
    full = x.shape
    if full == shape:
        return x

    def total(a: Any) -> Any:
        if a.size == math.prod(shape) and a.size:
            return a.reshape(shape)
        return cast(kernels.sum_to(a, shape), a.dtype)

    return linear("SumTo", total, lambda a: module_of(a).broadcast_to(a, full), x)


class MatrixNode(Node):
    """Computes in at least float32, with NumPy's warnings off, and un-broadcasts its gradients.

    ``pullback`` gets plain arrays, unless its result is itself to be differentiated. Written with
    the operations of ``_algebra``, which take either, it serves for every order.
    """

    keeps_outputs = False

    def compute(self, *inputs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> Sequence[Any]:
        """One gradient for each input: anything for those whose index is not ``wanted``."""
        raise NotImplementedError

    def result_dtype(self, inputs: Sequence[Any]) -> np.dtype:
        return _arrays.native(inputs[0].dtype)

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.name_inputs(inputs)
        self.dtype = self.result_dtype(inputs)
        working = working_dtype(self.dtype)
        self.keep_inputs(inputs)
        with np.errstate(all="ignore"):
            outputs = self.compute(*[cast(x, working) for x in inputs])
        if self.keeps_outputs:
            self.retain_outputs(tuple(range(len(outputs))))
        return tuple(chainer.utils.force_array(cast(y, self.dtype)) for y in outputs)

    def backward(self, indexes: Any, upstream: Sequence[Any]) -> list[Variable | None]:
        inputs, working = self.kept_inputs(), working_dtype(self.dtype)
        outputs = self.get_retained_outputs() if self.keeps_outputs else ()
        wanted = [i for i in indexes if inputs[i].dtype.kind == "f"]
        if not wanted or all(gradient is None for gradient in upstream):
            return [None] * len(indexes)
        with_graph = chainer.config.enable_backprop

        def widened(group: Sequence[Any]) -> list[Any]:
            return [
                x if x is None else as_dtype(x if with_graph else x.array, working) for x in group
            ]

        with np.errstate(all="ignore"):
            gradients = self.pullback(wanted, widened(inputs), widened(outputs), widened(upstream))
            found = {
                i: as_dtype(sum_to(gradients[i], inputs[i].shape), inputs[i].dtype) for i in wanted
            }
        if not with_graph:
            force = chainer.utils.force_array
            found = {i: new_variable(force(array), False) for i, array in found.items()}
        return [found.get(i) for i in indexes]
