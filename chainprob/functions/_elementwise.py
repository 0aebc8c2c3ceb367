"""The two nodes that carry a formula: its value, and its fused gradients of any order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.functions._node import Node, is_observed
from chainprob.kernels import Formula, formula
from chainprob.kernels._layout import Shape
from chainprob.kernels._program import Program
from chainprob.kernels._run import run

N = TypeVar("N", bound=type)


@functools.cache
def named(base: N, name: str) -> N:
    """A subclass that differs only in name, because Chainer's profilers report the class."""
    return type(name, (base,), {"__module__": base.__module__})  # type: ignore[return-value]


class _Kernel(Node):
    """Runs a program over a broadcast shape, and sums each output to a shape of its own.

    The gradient of such a node is another. A summed output may drop its trailing axes of length 1,
    so each operand has a frame: its shape with those axes put back.
    """

    program: Program
    dtype: np.dtype
    shape: Shape
    input_frames: Sequence[Shape]
    output_frames: Sequence[Shape]
    without_gradient: Sequence[str] = ()

    def backward(
        self, indexes: tuple[int, ...], upstream: Sequence[Variable | None]
    ) -> list[Variable | None]:
        inputs = self.kept_inputs()
        wanted = tuple(
            i
            for i in indexes
            if inputs[i].dtype.kind == "f" and self.input_names[i] not in self.without_gradient
        )
        present = {j: gradient for j, gradient in enumerate(upstream) if gradient is not None}
        if not wanted or not present:
            return [None] * len(indexes)
        node = named(_Gradient, f"{type(self).__name__}Grad")(self, wanted, tuple(present))
        operands = (*inputs, *present.values())
        if chainer.config.enable_backprop or is_observed(node):
            gradients = node.apply(operands)
        else:  # nobody will look at the node, so spare the cost of applying it
            arrays = node.compute([operand.array for operand in operands])
            gradients = [_arrays.new_variable(array, False) for array in arrays]
        found = dict(zip(wanted, gradients, strict=True))
        return [found.get(i) for i in indexes]


class _Gradient(_Kernel):
    def __init__(self, parent: _Kernel, wanted: tuple[int, ...], present: tuple[int, ...]) -> None:
        self.program = parent.program.pullback(wanted, present)
        self.dtype, self.shape, self.wanted = parent.dtype, parent.shape, wanted
        self.without_gradient = parent.without_gradient
        self.input_names = [*parent.input_names, *["upstream gradient"] * len(present)]
        self.input_frames = [*parent.input_frames, *(parent.output_frames[j] for j in present)]
        self.output_frames = [parent.input_frames[i] for i in wanted]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.keep_inputs(inputs)
        return self.compute(inputs)

    def compute(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        framed = list(map(_reshaped, inputs, self.input_frames))
        dtypes = [inputs[i].dtype for i in self.wanted]
        gradients = run(self.program, framed, self.dtype, self.shape, self.output_frames, dtypes)
        return tuple(map(_reshaped, gradients, (inputs[i].shape for i in self.wanted)))


def _reshaped(array: Any, shape: Shape) -> Any:
    return array if array.shape == shape else array.reshape(shape)


@functools.lru_cache(maxsize=4096)
def _program_of(function: Formula) -> Program:
    return Program.trace(function, len(function.arguments))


class Elementwise(_Kernel):
    """A FunctionNode that applies a formula to inputs that broadcast, in one kernel each way.

    The result has the dtype of the first float input.

    Args:
        formula: Takes one argument for each input.
    """

    _min_shape: Shape = ()
    _summed_axes = 0
    _chosen_dtype: np.dtype | None = None

    def __init__(self, formula: Formula) -> None:
        if not isinstance(formula, Formula):
            raise TypeError(f"expected a function decorated with @formula, not {formula!r}")
        self.program = _program_of(formula)
        self.input_names = formula.arguments

    def over(
        self,
        inputs: Sequence[ArrayLike],
        shape: Shape = (),
        summed_axes: int = 0,
        dtype: np.dtype | None = None,
    ) -> Variable:
        """Apply the node and return its result.

        Args:
            inputs: Variables or arrays.
            shape: Broadcast to this shape as well.
            summed_axes: Sum this many trailing axes, inside the kernel.
            dtype: The result's dtype, if not the first float input's.
        """
        self._min_shape, self._summed_axes, self._chosen_dtype = shape, summed_axes, dtype
        return self.apply(inputs)[0]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        shapes = {name: array.shape for name, array in self.name_inputs(inputs).items()}
        self.input_frames = list(shapes.values())
        if self._min_shape:
            shapes["batch shape"] = self._min_shape
        self.shape = _arrays.broadcast_shape(self.label, shapes)
        floats = (_arrays.native(x.dtype) for x in inputs if x.dtype.kind == "f")
        self.dtype = self._chosen_dtype or next(floats, None) or _arrays.default_dtype({})
        kept = self.shape[: len(self.shape) - self._summed_axes]
        self.output_frames = [kept + (1,) * self._summed_axes]
        self.keep_inputs(inputs)
        (y,) = run(self.program, inputs, self.dtype, self.shape, self.output_frames)
        return (_reshaped(y, kept),)


def node_for(function: Formula) -> Elementwise:
    """A new node for ``function``, named after it: ``log_ndtr`` gives ``LogNdtr``."""
    return _node_class(function.name)(function)


@functools.cache
def _node_class(name: str) -> type[Elementwise]:
    return named(Elementwise, "".join(word[:1].upper() + word[1:] for word in name.split("_")))


def elementwise(formula: Formula) -> Callable[..., Variable]:
    """Turn a formula into a differentiable function of Variables, arrays, lists and numbers."""
    Elementwise(formula)  # reports a missing @formula here rather than at the first call

    def function(*args: ArrayLike) -> Variable:
        if len(args) != len(formula.arguments):
            raise TypeError(f"{formula.name} takes {formula.arguments}, not {len(args)} arguments")
        values = dict(zip(formula.arguments, args, strict=True))
        return node_for(formula).apply(_arrays.as_floats(formula.name, values))[0]

    function.__name__ = function.__qualname__ = formula.name
    function.__doc__ = formula.__doc__
    return function


@formula
def _sum_last(x: Any) -> Any:
    return x


def sum_last(x: Variable, ndim: int) -> Variable:
    """Sum the last ``ndim`` axes in float64, with no warning when infinities meet."""
    return node_for(_sum_last).over([x], summed_axes=ndim) if ndim else x
