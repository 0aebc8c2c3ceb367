"""A user's function, seen as a map from flat host arrays to flat host arrays."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import chainer
import numpy
from numpy import ndarray

from chainprob import _nesting
from chainprob.testing._differences import Line
from chainprob.testing._equivalence import index_of

RTOL = 1e-5


class Port(NamedTuple):
    """One input or output array: what to call it, and its value at the point under test."""

    path: str
    value: ndarray
    device: Any

    def element(self, position: int) -> str:
        """Names the element at `position` in C order."""
        shape = self.value.shape
        return f"{self.path} at {index_of(position, shape)}" if shape else self.path


class Call(NamedTuple):
    """One evaluation. Each input has several holders if it is a tied parameter."""

    holders: list[list[Any]]
    outputs: list[chainer.Variable]
    paths: list[str]


Runner = Callable[[Sequence[ndarray]], contextlib.AbstractContextManager[Call]]


class Target:
    """A function under test, evaluated once at the point `inputs`."""

    def __init__(self, caller: str, run: Runner, inputs: list[Port]):
        self.caller, self.run = caller, run
        self.inputs = inputs
        self.point = [port.value for port in inputs]
        with run(self.point) as call:
            self.outputs = [
                Port(path, _nesting.to_host(y.array).copy(), y.device)
                for path, y in zip(call.paths, call.outputs, strict=True)
            ]
        self.y = join([port.value for port in self.outputs])
        self.eps = join([numpy.full(p.value.size, _eps(p.value.dtype)) for p in self.outputs])
        self.x_eps = max(_eps(array.dtype) for array in self.point)
        #: Why the function last refused a point, to explain a derivative that cannot be taken.
        self.refusal: Exception | None = None
        self._check_point()

    def _check_point(self) -> None:
        if self.y.size == 0:
            raise ValueError(f"{self.caller}: f returned no numbers, so there is nothing to check")
        for port in self.outputs:
            nans = numpy.flatnonzero(numpy.isnan(port.value))
            if nans.size:
                raise AssertionError(f"{port.element(nans[0])} is NaN")
        # Fresh random draws would pass for rounding noise, and excuse any gradient. Sums on a GPU
        # may change order from call to call, so the last digits are free to differ.
        again = self.evaluate(self.point)
        size = abs(self.y[numpy.isfinite(self.y)]).max(initial=0)
        if not ((again == self.y) | (abs(again - self.y) <= 1000 * self.eps * size)).all():
            raise ValueError(
                f"{self.caller}: f gave two different results for the same arguments; "
                "if it draws random numbers, seed a new generator inside it"
            ) from self.refusal

    def evaluate(self, point: Sequence[ndarray]) -> ndarray:
        """Returns all outputs as one vector, or NaNs if `point` is outside the domain."""
        try:
            with self.run(point) as call:
                if [y.shape for y in call.outputs] != [p.value.shape for p in self.outputs]:
                    raise ValueError("the shapes of the outputs changed")
                return join([_nesting.to_host(y.array) for y in call.outputs])
        except (ValueError, ArithmeticError, RuntimeError) as error:
            self.refusal = error
            return numpy.full(self.y.size, numpy.nan)

    def along_element(self, i: int, position: int) -> Line:
        """Returns the function of one element of input `i`."""
        point = list(self.point)
        point[i] = moved = point[i].copy()

        def at(x: float) -> ndarray:
            moved.flat[position] = x
            return self.evaluate(point)

        return Line(at, float(moved.flat[position]), self.y, self.eps, self.x_eps)

    def along_direction(self, direction: Sequence[ndarray]) -> Line:
        """Returns the function along `direction`, which should be in proportion to the point."""

        def at(t: float) -> ndarray:
            pairs = zip(self.point, direction, strict=True)
            return self.evaluate([numpy.asarray(x + (t - 1) * d, x.dtype) for x, d in pairs])

        speed = abs(join(direction)).max(initial=1)
        # The point sits at t = 1, where steps in t round as relative steps in the inputs do.
        return Line(at, 1.0, self.y, self.eps, self.x_eps, 1 / speed)

    def backward(self, call: Call, upstream: ndarray) -> list[ndarray | None]:
        """Returns each input's gradient, given one upstream vector for all the outputs."""
        ends = numpy.cumsum([port.value.size for port in self.outputs])
        seeds = [
            _variable(part.reshape(port.value.shape).astype(port.value.dtype), port.device)
            for part, port in zip(numpy.split(upstream, ends[:-1]), self.outputs, strict=True)
        ]
        grads = _backpropagate(call, seeds, differentiable=False)
        return [
            None if grad is None else _checked(_nesting.to_host(grad.array), port)
            for grad, port in zip(grads, self.inputs, strict=True)
        ]

    def no_derivative(self, what: str) -> AssertionError:
        """Returns the failure for a derivative that finite differences cannot take."""
        error = AssertionError(
            f"finite differences give no derivative of {what}: "
            "the function jumps there, or the point is at the edge of its domain"
        )
        error.__cause__ = self.refusal
        return error

    def derivative(self, rng: numpy.random.Generator) -> Target:
        """Returns backward as a function of the inputs and of the upstream gradients."""
        count = len(self.inputs)
        upstream = [
            Port(
                f"the upstream gradient of {port.path}",
                random_weights(rng, port.value.shape),
                port.device,
            )
            for port in self.outputs
        ]

        @contextlib.contextmanager
        def run(point: Sequence[ndarray]) -> Iterator[Call]:
            with self.run(point[:count]) as call:
                given = [
                    _variable(g, p.device) for g, p in zip(point[count:], upstream, strict=True)
                ]
                seeds = [
                    chainer.functions.cast(g, y.dtype) if y.dtype.kind == "f" else g
                    for g, y in zip(given, call.outputs, strict=True)
                ]
                grads = _backpropagate(call, seeds, differentiable=True)
                outputs = [
                    _variable(numpy.zeros_like(port.value), port.device) if grad is None else grad
                    for grad, port in zip(grads, self.inputs, strict=True)
                ]
                paths = [f"the gradient of {port.path}" for port in self.inputs]
                yield Call(call.holders + [[g] for g in given], outputs, paths)

        return Target(self.caller, run, self.inputs + upstream)


def join(arrays: Sequence[ndarray]) -> ndarray:
    """Returns the elements of `arrays` as one new float64 vector."""
    return numpy.concatenate([numpy.zeros(0), *(a.ravel() for a in arrays)], dtype=numpy.float64)


def random_weights(rng: Any, shape: tuple[int, ...]) -> ndarray:
    """Draws numbers of either sign, none so small that its element goes unchecked."""
    uniform = _nesting.to_host(rng.uniform(-1.0, 1.0, math.prod(shape)))
    return (uniform + numpy.copysign(0.5, uniform)).reshape(shape)


def _checked(grad: ndarray, port: Port) -> ndarray:
    """Returns `grad` as a float64 vector, unless it cannot be any gradient of `port`."""
    x = port.value
    if (grad.shape, grad.dtype) != (x.shape, x.dtype):
        hint = ": is it transposed?" if x.shape != grad.shape == x.shape[::-1] else ""
        raise AssertionError(
            f"{port.path} has shape {x.shape} and dtype {x.dtype}, but "
            f"its gradient has shape {grad.shape} and dtype {grad.dtype}{hint}"
        )
    bad = numpy.flatnonzero(~numpy.isfinite(grad))
    if bad.size:
        what = "NaN" if numpy.isnan(grad.flat[bad[0]]) else "infinite"
        raise AssertionError(f"the gradient of {port.element(bad[0])} is {what}")
    return join([grad])


def _eps(dtype: numpy.dtype) -> float:
    return float(numpy.finfo(dtype if dtype.kind == "f" and dtype.itemsize < 8 else float).eps)


def _variable(array: ndarray, device: Any) -> chainer.Variable:
    return chainer.Variable(device.send(array.copy()))


def _backpropagate(
    call: Call, seeds: Sequence[chainer.Variable], differentiable: bool
) -> list[chainer.Variable | None]:
    live = [i for i, y in enumerate(call.outputs) if y.dtype.kind == "f"]
    outputs, upstream = [call.outputs[i] for i in live], [seeds[i] for i in live]
    try:
        return _nesting.gradients(outputs, upstream, call.holders, differentiable)
    except RuntimeError as error:  # How Chainer, and this library, report an absent derivative.
        raise AssertionError(f"backward raised {type(error).__name__}: {error}") from error
