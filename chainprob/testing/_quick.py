"""Checks a gradient along one random direction, for models too large to check in full."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import chainer
import numpy

from chainprob import _nesting
from chainprob.testing import _diagnosis
from chainprob.testing._arguments import Arguments
from chainprob.testing._differences import Slope, confirms
from chainprob.testing._options import check_call, check_tolerances
from chainprob.testing._target import RTOL, Target, random_weights


def quick_grad_check(
    f: Callable[..., Any],
    x: Any,
    extra_args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    rng: Any = None,
    *,
    rtol: float = RTOL,
    atol: float = 0.0,
) -> None:
    """Checks the gradient of ``f(x, *extra_args, **kwargs)`` along one random direction in `x`.

    It takes one backward pass and a number of forward passes that does not depend on the size of
    `x`. It works in float64, to which it also casts the float arrays that `extra_args` and
    `kwargs` list. If `f` rejects float64, as one that closes over float32 data does, it works in
    float32, less precisely.

    Args:
        f: The function, as for `check_grads`.
        x: A nested value or a Link. A Link is passed as itself, and left as it was.
        extra_args: Further arguments, not differentiated.
        kwargs: Keyword arguments, not differentiated.
        rng: A random generator or a seed, for the direction. By default a fixed seed.
        rtol: Relative tolerance.
        atol: Absolute tolerance.

    Raises:
        AssertionError: If the gradient is wrong, missing or NaN.
    """
    caller = "quick_grad_check"
    check_call(caller, f, (x,), None)
    check_tolerances(caller, rtol=rtol, atol=atol)
    if not isinstance(extra_args, tuple | list):
        raise TypeError(
            f"{caller}: extra_args must be a tuple or a list, not {type(extra_args).__name__}"
        )
    if not hasattr(rng, "uniform"):
        rng = numpy.random.default_rng(0 if rng is None else rng)
    options = dict(kwargs or {})
    arguments = Arguments(caller, x, "x")
    wide_args = [_widen(arg) for arg in extra_args]
    wide_options = {key: _widen(arg) for key, arg in options.items()}
    with numpy.errstate(all="ignore"):
        try:
            target = arguments.target(lambda value: f(value, *wide_args, **wide_options))
        except (chainer.utils.type_check.InvalidType, TypeError, ValueError):
            if min(dtype.itemsize for dtype in arguments.dtypes) != 4:
                raise
            narrow = Arguments(caller, x, "x", widen=False)
            target = narrow.target(lambda value: f(value, *extra_args, **options))
        _check_direction(target, rng, rtol, atol)


def _widen(arg: Any) -> Any:
    if not _nesting.is_array(arg) or arg.dtype.kind != "f":
        return arg
    array = chainer.as_array(arg)
    with chainer.using_device(chainer.backend.get_device_from_array(array)):
        array = array.astype(numpy.float64)
    return chainer.Variable(array) if isinstance(arg, chainer.Variable) else array


def _check_direction(target: Target, rng: Any, rtol: float, atol: float) -> None:
    upstream = random_weights(rng, target.y.shape)
    with target.run(target.point) as call:
        grads = target.backward(call, upstream)
    signs = [random_weights(rng, x.shape) * numpy.isfinite(x) for x in target.point]
    # Moving each element in proportion to its size keeps its sign, and usually suits its scale.
    sizes = [numpy.where((x == 0) | ~numpy.isfinite(x), 1, x) for x in target.point]
    # Tiny inputs, as in exp(1e-12), may move too little that way to show any slope.
    attempts = [sizes]
    if any(0 < abs(size).max(initial=0) < 1e-3 for size in sizes):
        attempts.append([numpy.maximum(abs(size), 1) for size in sizes])

    # Float32 needs steps long enough to cross the kinks of a ReLU network, which biases them.
    margin = 1 if all(x.dtype == numpy.float64 for x in target.point) else 4

    def project(slope: Slope) -> Slope:
        # The outputs round independently, so their errors add in quadrature.
        error = numpy.hypot.reduce(abs(upstream) * slope.error)
        return Slope(numpy.array([upstream @ slope.value]), numpy.array([error]))

    def refute(moving: list[bool]) -> tuple[float, Slope] | None:
        """Returns backward's slope and the measured one, if they differ."""
        defined = False
        for scales in attempts:
            direction = [d * s * m for d, s, m in zip(signs, scales, moving, strict=True)]
            pairs = zip(grads, direction, strict=True)
            claim = float(sum(grad @ d.ravel() for grad, d in pairs if grad is not None))
            line = target.along_direction(direction)
            right, slope = confirms(line, numpy.array([claim]), project, rtol, atol)
            if not right:
                slope = project(line.slope())
                if abs(claim - slope.value) > atol + rtol * abs(slope.value) + margin * slope.error:
                    return claim, slope
            if slope.error < 1e-3 * abs(slope.value):
                return None
            defined = defined or not numpy.isnan(slope.value[0])
        if not defined:
            raise target.no_derivative("the output along a random direction in x")
        return None

    # Inputs without a gradient move on their own first, lest the others drown them out.
    absent = [port.path for port, grad in zip(target.inputs, grads, strict=True) if grad is None]
    if absent and refute([grad is None for grad in grads]):
        raise AssertionError(
            "a gradient is missing: the output changes with inputs that got none, among "
            + ", ".join(absent[:8] + ["..."] * (len(absent) > 8))
        )
    if refuted := refute([True] * len(grads)):
        claim, slope = refuted
        ports = [*target.inputs, *target.outputs]
        lines = [
            "the gradient of x is wrong along a random direction",
            f"  backward:           {claim:.9g}",
            f"  finite differences: {slope.value[0]:.9g} +/- {slope.error[0]:.1g}",
            _diagnosis.constant_factor(numpy.array([claim]), *slope, ports, single=True),
            "check_grads can name the element.",
        ]
        raise AssertionError("\n".join(filter(None, lines)))
