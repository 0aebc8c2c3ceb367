"""A function written in Chainer, as SciPy's optimisers call it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy
from chainer.utils.type_check import InvalidType

from chainprob import _nesting
from chainprob._flatten import Layout
from chainprob._jit import VectorGradient, jit

_MIXED_FLOATS = (
    "A distribution of plain numbers gives results in chainer.config.dtype, which is {}. To work "
    "in float64, set chainer.config.dtype = numpy.float64, or use "
    'chainer.using_config("dtype", numpy.float64).'
)


class Objective:
    """Maps a float64 vector to `func`'s value and gradient there."""

    _recorded: VectorGradient | None = None

    def __init__(self, func: Callable[..., chainer.Variable], example: Any) -> None:
        leaves, structure = _nesting.split(example, "example")
        self.func, self.layout = func, Layout(leaves, structure)
        if self.layout.whole.stop == 0:
            raise ValueError("example holds no numbers to optimise")
        self.start = self._to_scipy(leaves)
        # The rounding of the coarsest float type among the leaves and the losses so far.
        self.eps = max(float(numpy.finfo(slot.dtype).eps) for slot in self.layout.slots)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> tuple[float, numpy.ndarray]:
        if self._recorded:
            loss, grad = self._recorded(numpy.array(x, self.layout.whole.dtype))
            return loss, grad.astype(numpy.float64, copy=False)
        with self._differentiated(x, args, kwargs) as (loss, grads, _):
            return float(_nesting.to_host(loss.array).item()), self._joined(grads)

    def hessian_times(self, x: Any, rows: numpy.ndarray, /, *args: Any) -> numpy.ndarray:
        with self._differentiated(x, args, {}, twice=True) as (_, grads, holders):
            products = numpy.empty_like(rows)
            for row, product in zip(rows, products, strict=True):
                pairs = zip(grads, self._cut(row), strict=True)
                used = [(g, chainer.Variable(v)) for g, v in pairs if g is not None]
                outputs, upstream = zip(*used, strict=True)
                product[:] = self._joined(_nesting.gradients(outputs, list(upstream), holders))
            return products

    def record(self, x: numpy.ndarray, args: tuple[Any, ...]) -> None:
        """Replay `func` from now on, with these `args` frozen."""
        func = self.func
        if self.layout.structure.owners or self.layout.device.xp is not numpy:
            recorded = jit(lambda value: func(value, *args))
            self.func = lambda value, *_: recorded(value)
            return
        self._recorded = VectorGradient(lambda v: func(self.layout.unflatten(v), *args), "minimize")
        if reason := self._recorded.record(x.astype(self.layout.whole.dtype)):
            warnings.warn(f"minimize: func runs eagerly, because {reason}", RuntimeWarning, 3)

    @contextlib.contextmanager
    def _differentiated(
        self, x: Any, args: Any, kwargs: Any, *, twice: bool = False
    ) -> Iterator[tuple[chainer.Variable, list[Any], Any]]:
        """The loss, its gradient for each leaf or None, and the Variables that hold the leaves."""
        structure, arrays = self.layout.structure, self._cut(x)
        variables = [chainer.Variable(array) for array in arrays]
        with (
            chainer.using_device(self.layout.device),
            chainer.force_backprop_mode(),
            _nesting.substitute(structure, variables) as (value, holders),
        ):
            loss = self._loss(value, *args, **kwargs)
            grads = _nesting.gradients([loss], None, holders, twice)
            # SciPy would take an all-zero gradient for convergence.
            if all(grad is None for grad in grads):
                raise ValueError("no gradient reaches func's argument: its result is not connected")
            for grad, array, path in zip(grads, arrays, structure.paths, strict=True):
                if grad is not None and grad.shape != array.shape:
                    raise ValueError(
                        f"{path} has shape {array.shape} but its gradient has shape {grad.shape}"
                    )
            self.eps = max(self.eps, float(numpy.finfo(loss.dtype).eps))
            yield loss, grads, holders

    def _joined(self, grads: list[Any]) -> numpy.ndarray:
        zeros, pairs = self.layout.device.xp.zeros, zip(grads, self.layout.slots, strict=True)
        return self._to_scipy([zeros(s.shape, s.dtype) if g is None else g for g, s in pairs])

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
