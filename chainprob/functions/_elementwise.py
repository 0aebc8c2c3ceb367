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
from chainprob._chainer_internals import array_of, is_observed, new_variable, setting
from chainprob.functions._node import Node
from chainprob.functions._slopes import scaled, with_slopes
from chainprob.kernels import Formula, Program, Shape, formula, run

N = TypeVar("N", bound=type)


@functools.cache
def named(base: N, name: str) -> N:
    """A subclass that differs only in name, because Chainer's profilers report the class."""
    return type(name, (base,), {"__module__": base.__module__})  # type: ignore[return-value]


class KernelNode(Node):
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
    only_for_slopes: Sequence[str] = ()
    """Inputs by which the derivative is 0, though second derivatives pass through them."""
    _slopes: tuple[tuple[int, ...], list[Any]] | None = None
    """Some inputs' indexes and partial derivatives, which the first backward pass uses up."""

    def backward(
        self, indexes: tuple[int, ...], upstream: Sequence[Variable | None]
    ) -> Sequence[Variable | None]:
        ready, self._slopes = self._slopes, None
        if ready and ready[0] == indexes and upstream[0] is not None and not needs_node():
            return [new_variable(x, False) for x in scaled(ready[1], array_of(upstream[0]))]
        nodes, names = self.inputs, self.input_names
        excluded = (*self.without_gradient, *self.only_for_slopes)
        wanted = tuple(
            [i for i in indexes if nodes[i].dtype.kind == "f" and names[i] not in excluded]
        )
        present = {j: gradient for j, gradient in enumerate(upstream) if gradient is not None}
        if not wanted or not present:
            return [None] * len(indexes)
        inputs = self.kept_inputs() if needs_node() else self.kept_arrays()
        gradients = self.pull_back(f"{type(self).__name__}Grad", inputs, wanted, present)
        if len(wanted) == len(indexes):
            return gradients
        return [dict(zip(wanted, gradients, strict=True)).get(i) for i in indexes]

    def pull_back(
        self,
        name: str,
        inputs: Sequence[Any],
        wanted: tuple[int, ...],
        upstream: dict[int, Variable],
    ) -> Sequence[Variable]:
        """The gradients of some ``inputs``, given those of some outputs, by their indexes."""
        operands = [*inputs, *upstream.values()]
        if needs_node():
            return named(_Gradient, name)(self, wanted, tuple(upstream)).apply(operands)
        arrays = [array_of(x) if isinstance(x, Variable) else x for x in operands]
        frames = [*self.input_frames, *[self.output_frames[j] for j in upstream]]
        program = self.program.pullback(wanted, tuple(upstream))
        gradients = _pull_back(program, arrays, frames, wanted, self.dtype, self.shape)
        return [new_variable(array, False) for array in gradients]


def needs_node() -> bool:
    """Otherwise nobody will look at a gradient's node, and making it would be a waste."""
    return setting("enable_backprop") or is_observed()


class _Gradient(KernelNode):
    def __init__(
        self, parent: KernelNode, wanted: tuple[int, ...], present: tuple[int, ...]
    ) -> None:
        self.program = parent.program.pullback(wanted, present)
        self.dtype, self.shape, self.wanted = parent.dtype, parent.shape, wanted
        self.without_gradient = parent.without_gradient
        self.input_names = [*parent.input_names, *["upstream gradient"] * len(present)]
        self.input_frames = [*parent.input_frames, *(parent.output_frames[j] for j in present)]
        self.output_frames = [parent.input_frames[i] for i in wanted]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.keep_inputs(inputs)
        frames = self.input_frames
        return tuple(_pull_back(self.program, inputs, frames, self.wanted, self.dtype, self.shape))


def _pull_back(
    program: Program,
    inputs: Sequence[Any],
    frames: Sequence[Shape],
    wanted: tuple[int, ...],
    dtype: np.dtype,
    shape: Shape,
) -> list[Any]:
    targets, dtypes = [frames[i] for i in wanted], [inputs[i].dtype for i in wanted]
    if [x.shape for x in inputs] == frames:
        return run(program, inputs, dtype, shape, targets, dtypes)
    gradients = run(program, list(map(_reshaped, inputs, frames)), dtype, shape, targets, dtypes)
    return [_reshaped(g, inputs[i].shape) for g, i in zip(gradients, wanted, strict=True)]


def _reshaped(array: Any, shape: Shape) -> Any:
    return array if array.shape == shape else array.reshape(shape)


@functools.lru_cache(maxsize=4096)
def _program_of(function: Formula) -> Program:
    return Program.trace(function, len(function.arguments))


class Elementwise(KernelNode):
    """A FunctionNode that applies a formula to inputs that broadcast, in one kernel each way.

    The result has the dtype of the first float input.

    Args:
        formula: Takes one argument for each input.
    """

    _min_shape: Shape = ()
    _summed_axes = 0
    _keeps_axes = False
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
        self.check_inputs(inputs)
        self.input_frames = [array.shape for array in inputs]
        try:
            self.shape = _arrays.broadcast((*self.input_frames, self._min_shape))
        except ValueError:
            shapes = dict(zip(self.input_names, self.input_frames, strict=True))
            shapes |= {"batch shape": self._min_shape} if self._min_shape else {}
            self.shape = _arrays.broadcast_shape(self.label, shapes)  # raises, with the names
        self.dtype = _first_float(inputs) if self._chosen_dtype is None else self._chosen_dtype
        kept = self.shape[: len(self.shape) - self._summed_axes]
        self.output_frames = [kept + (1,) * self._summed_axes]
        self.keep_inputs(inputs)
        if self._prepares_slopes() and (
            found := with_slopes(self.program, inputs, self.needs_grad, self.dtype, self.shape)
        ):
            self._slopes = self.needs_grad, found[1:]
            return (found[0],)
        (y,) = run(self.program, inputs, self.dtype, self.shape, self.output_frames)
        return (y if self._keeps_axes else _reshaped(y, kept),)

    def _prepares_slopes(self) -> bool:
        excluded = self.without_gradient
        if excluded and any(self.input_names[i] in excluded for i in self.needs_grad):
            return False
        return bool(self.needs_grad) and not self._summed_axes


def _first_float(arrays: Sequence[Any]) -> np.dtype:
    for array in arrays:
        if array.dtype.kind == "f":
            return _arrays.native(array.dtype)
    return chainer.get_dtype()


def node_for(function: Formula) -> Elementwise:
    """A new node for ``function``, named after it: ``log_ndtr`` gives ``LogNdtr``."""
    return _node_class(function.name)(function)


@functools.cache
def _node_class(name: str) -> type[Elementwise]:
    return named(Elementwise, "".join(word[:1].upper() + word[1:] for word in name.split("_")))


def elementwise(formula: Formula) -> Callable[..., Variable]:
    """Turn a formula into a differentiable function of Variables, arrays, lists and numbers."""
    Elementwise(formula)  # reports a missing @formula here rather than at the first call

    def function(*args: ArrayLike, **keywords: ArrayLike) -> Variable:
        names = formula.arguments
        if len(args) > len(names) or keywords.keys() != set(names[len(args) :]):
            given = f"{len(args)} arguments" + "".join(f" and {name}" for name in keywords)
            raise TypeError(f"{formula.name} takes {names}, not {given}")
        values = dict(zip(names, (*args, *map(keywords.get, names[len(args) :])), strict=True))
        return node_for(formula).apply(_arrays.as_floats(formula.name, values))[0]

    function.__name__ = function.__qualname__ = formula.name
    function.__doc__ = formula.__doc__
    return function


@formula
def _sum_last(x: Any) -> Any:
    return x


def row_totals(rule: Formula, inputs: Sequence[ArrayLike], dtype: np.dtype) -> Variable:
    """A formula summed along the last axis, which stays, with a length of 1."""
    node = node_for(rule)
    node._keeps_axes = True
    return node.over(inputs, summed_axes=1, dtype=dtype)


def sum_last(x: Variable, ndim: int) -> Variable:
    """Sum the last ``ndim`` axes in float64, with no warning when infinities meet."""
    return node_for(_sum_last).over([x], summed_axes=ndim) if ndim else x
