"""A function written in Chainer, as SciPy's optimisers call it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
import numpy
from chainer.utils.type_check import InvalidType

from chainprob import _nesting
from chainprob._flatten import Layout

_MIXED_FLOATS = (
    "A distribution of plain numbers gives results in chainer.config.dtype, which is {}. To work "
    "in float64, set chainer.config.dtype = numpy.float64, or use "
    'chainer.using_config("dtype", numpy.float64).'
)


class Objective:
    """Maps a float64 vector to `func`'s value and gradient there."""

    def __init__(self, func: Callable[..., chainer.Variable], example: Any) -> None:
        leaves, structure = _nesting.split(example, "example")
        self.func, self.layout = func, Layout(leaves, structure)
        if self.layout.whole.stop == 0:
            raise ValueError("example holds no numbers to optimise")
        self.start = self._to_scipy(leaves)
        # The rounding of the coarsest float type among the leaves and the losses so far.
        self.eps = max(float(numpy.finfo(slot.dtype).eps) for slot in self.layout.slots)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> tuple[float, numpy.ndarray]:
        device, structure = self.layout.device, self.layout.structure
        arrays = self._cut(x)
        variables = [chainer.Variable(array) for array in arrays]
        with (
            chainer.using_device(device),
            chainer.force_backprop_mode(),
            _nesting.substitute(structure, variables) as (value, holders),
        ):
            loss = self._loss(value, *args, **kwargs)
            grads = _nesting.gradients([loss], None, holders)
            # SciPy would take an all-zero gradient for convergence.
            if all(grad is None for grad in grads):
                raise ValueError("no gradient reaches func's argument: its result is not connected")
            parts = [
                device.xp.zeros_like(array) if grad is None else grad
                for array, grad in zip(arrays, grads, strict=True)
            ]
            for part, array, path in zip(parts, arrays, structure.paths, strict=True):
                if part.shape != array.shape:
                    raise ValueError(
                        f"{path} has shape {array.shape} but its gradient has shape {part.shape}"
                    )
            self.eps = max(self.eps, float(numpy.finfo(loss.dtype).eps))
            return float(_nesting.to_host(loss.array).item()), self._to_scipy(parts)

    def unflatten(self, x: Any) -> Any:
        return self.layout.structure.rebuild(self._cut(x))

    def rounded(self, x: numpy.ndarray) -> numpy.ndarray:
        """`x` as `func` sees it, in each leaf's float type."""
        parts = [x[slot.start : slot.stop].astype(slot.dtype) for slot in self.layout.slots]
        return numpy.concatenate(parts, dtype=numpy.float64)

    def path_at(self, index: int) -> str:
        slots = zip(self.layout.slots, self.layout.structure.paths, strict=True)
        return next(path for slot, path in slots if index < slot.stop)

    def _loss(self, /, *args: Any, **kwargs: Any) -> chainer.Variable:
        try:
            loss = self.func(*args, **kwargs)
        except InvalidType as error:
            default = chainer.get_dtype().name
            if default != "float64" and default in str(error) and "float64" in str(error):
                error.args = (f"{error}\n\n{_MIXED_FLOATS.format(default)}",)
            raise
        if not isinstance(loss, chainer.Variable):
            raise TypeError(f"func must return a Variable, not {type(loss).__name__}")
        if loss.size != 1:
            raise ValueError(f"func must return one number, not shape {loss.shape}")
        return loss

    def _cut(self, x: Any) -> Any:
        return self.layout.cut(self.layout.device.send(_nesting.as_array(x, "the vector")))

    def _to_scipy(self, parts: list[Any]) -> numpy.ndarray:
        with chainer.no_backprop_mode():
            vector = chainer.as_array(self.layout.join(parts))
        return _nesting.to_host(vector).astype(numpy.float64)


def value_and_grad(
    func: Callable[..., chainer.Variable], example: Any
) -> tuple[Callable[..., tuple[float, numpy.ndarray]], Callable[[Any], Any], numpy.ndarray]:
    """Prepares `func` for ``scipy.optimize.minimize(objective, x0, jac=True)``.

    Args:
        func: Takes a value shaped like `example` with Variables for leaves, then any other
            arguments, and returns a Variable of one element. A Link is passed as itself, holding
            the trial parameters only until the call ends.
        example: The starting point: anything that `chainprob.flatten` takes.

    Returns:
        ``(objective, unflatten, x0)``. ``objective(x, *args, **kwargs)`` returns a float and its
        gradient. That gradient and ``x0`` are float64 NumPy vectors, whatever the dtype and device
        of `example`. ``unflatten(x)`` returns a value like `example`, on its device; train a Link
        with ``link.copyparams(unflatten(result.x))``.
    """
    objective = Objective(func, example)
    return objective, objective.unflatten, objective.start
