"""Lets SciPy's optimisers minimise a function written in Chainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chainer
import numpy

from chainprob import _nesting
from chainprob._flatten import Layout

__all__ = ["minimize", "value_and_grad"]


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
    leaves, structure = _nesting.split(example, "example")
    layout = Layout(leaves, structure)
    if layout.whole.stop == 0:
        raise ValueError("example holds no numbers to optimise")

    def cut(x: Any) -> Any:
        return layout.cut(layout.device.send(_nesting.as_array(x, "the vector")))

    def to_scipy(parts: list[Any]) -> numpy.ndarray:
        with chainer.no_backprop_mode():
            return _nesting.to_host(chainer.as_array(layout.join(parts))).astype(numpy.float64)

    def objective(x: Any, /, *args: Any, **kwargs: Any) -> tuple[float, numpy.ndarray]:
        arrays = cut(x)
        variables = [chainer.Variable(array) for array in arrays]
        with (
            chainer.using_device(layout.device),
            chainer.force_backprop_mode(),
            _nesting.substitute(structure, variables) as (value, holders),
        ):
            loss = func(value, *args, **kwargs)
            if not isinstance(loss, chainer.Variable):
                raise TypeError(f"func must return a Variable, not {type(loss).__name__}")
            if loss.size != 1:
                raise ValueError(f"func must return one number, not shape {loss.shape}")
            grads = _nesting.gradients([loss], None, holders)
            # SciPy would take an all-zero gradient for convergence.
            if all(grad is None for grad in grads):
                raise ValueError("no gradient reaches func's argument: its result is not connected")
            parts = [
                layout.device.xp.zeros_like(array) if grad is None else grad
                for array, grad in zip(arrays, grads, strict=True)
            ]
            for part, array, path in zip(parts, arrays, structure.paths, strict=True):
                if part.shape != array.shape:
                    raise ValueError(
                        f"{path} has shape {array.shape} but its gradient has shape {part.shape}"
                    )
            return float(_nesting.to_host(loss.array).item()), to_scipy(parts)

    def unflatten(x: Any) -> Any:
        return structure.rebuild(cut(x))

    return objective, unflatten, to_scipy(leaves)


def minimize(
    func: Callable[..., chainer.Variable],
    start: Any,
    args: Any = (),
    method: str = "L-BFGS-B",
    **keywords: Any,
) -> Any:
    """Minimises `func` with ``scipy.optimize.minimize`` and its exact gradient.

    Args:
        func: As for `value_and_grad`.
        start: The starting point: anything that `chainprob.flatten` takes. It is left unchanged.
        args: More arguments for `func`.
        method: One of SciPy's methods that use a gradient.
        keywords: Passed on to SciPy, such as ``tol``, ``callback`` and ``options``.

    Returns:
        SciPy's ``OptimizeResult``, with one more entry: ``params``, the minimiser as `func` takes
        it: the nesting of `start` with Variables for leaves, and a copy of each Link. As in SciPy,
        ``success`` tells whether it converged.

    >>> from chainprob.optimize import minimize
    >>> x = np.array([1.0, 2.0, 6.0])
    >>> fit = minimize(lambda p: -F.sum(D.Normal(**p).log_prob(x)), {"loc": 0, "log_scale": 0})
    >>> print(f"{fit.params['loc'].item():.3f}")
    3.000
    """
    import scipy.optimize  # slow to import, and value_and_grad does without it

    if "jac" in keywords:
        raise TypeError("minimize takes no jac: the gradient comes from func's graph")
    objective, unflatten, x0 = value_and_grad(func, start)
    result = scipy.optimize.minimize(objective, x0, args, method, jac=True, **keywords)
    # Not arrays: arithmetic on one of shape () gives a scalar, which Chainer's functions refuse.
    leaves, structure = _nesting.split(unflatten(result.x), "start")
    result.params = structure.rebuild([chainer.as_variable(leaf) for leaf in leaves])
    return result
