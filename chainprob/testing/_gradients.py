"""Checks backward against finite differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
from numpy import ndarray

from chainprob.kernels import cached_attribute
from chainprob.testing import _diagnosis
from chainprob.testing._arguments import Arguments
from chainprob.testing._differences import Line, Slope, confirms
from chainprob.testing._options import check_call, check_order, check_tolerances
from chainprob.testing._target import RTOL, Port, Target, random_weights

_ROWS = 64  # Backward passes per output array. A larger array shares them among its elements.
_EVIDENCE = 16  # Wrong input elements to measure carefully before reporting.


def numerical_grad(f: Callable[..., Any], *args: Any, step: float | None = None) -> tuple[Any, ...]:
    """Returns the gradient of ``f(*args)`` by central differences, without running backward.

    Args:
        f: Gets float64 copies of `args`: Variables for Variables, else arrays. If it returns more
            than one number, their sum is differentiated.
        args: Nested arrays, Variables, Python numbers and Links.
        step: A fixed absolute step. By default one is chosen for each element.

    Returns:
        A tuple shaped like `args`, of float64 arrays. It holds a dict keyed by parameter name for a
        Link, ``None`` for an integer or boolean array, and NaN where `f` has no derivative.
    """
    check_call("numerical_grad", f, args, step)
    arguments = Arguments("numerical_grad", args, "args")
    grads: list[Any] = [None] * len(arguments.leaves)
    with numpy.errstate(all="ignore"):
        target = arguments.target(lambda value: f(*value), variables=False)
        for i, (leaf, port) in enumerate(arguments.ports.items()):
            grad = numpy.zeros(port.value.shape)
            for position in numpy.flatnonzero(numpy.isfinite(port.value)):
                grad.flat[position] = _measure(target.along_element(i, int(position)), step).sum()
            grads[leaf] = port.device.send(grad)
    return arguments.structure.rebuild(grads, links="dict")


def _measure(line: Line, step: float | None) -> ndarray:
    if step is not None:
        return line.central(step).value
    guess = line.extrapolated(50 * line.usual_step)
    return guess if confirms(line, guess, lambda s: s, 1e-8, 0.0)[0] else line.slope().value


def check_grads(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    rtol: float = RTOL,
    atol: float = 0.0,
    step: float | None = None,
) -> None:
    """Checks the backward pass of ``f(*args)`` against finite differences, in float64.

    Each derivative of each output must be within ``atol + rtol * abs(d)`` of its finite difference
    ``d``, plus the measured error of ``d`` itself. An infinite output counts as a constant, so its
    gradient must be 0. The arguments and NumPy's global random state are left as they were.

    Args:
        f: Gets `args` with every float array and Python number as a float64 Variable, and returns
            any nesting of Variables, arrays and numbers.
        args: Nested arrays, Variables, Python numbers and Links. Integer and boolean arrays are
            held constant; Python ints count as floats.
        order: Derivatives up to this order are checked: 2 adds double backward.
        rtol: Relative tolerance.
        atol: Absolute tolerance.
        step: A fixed absolute step. By default one is chosen for each derivative.

    Raises:
        AssertionError: If a gradient is wrong, missing or NaN, or `f` has no derivative there.
    """
    caller = "check_grads"
    check_call(caller, f, args, step)
    check_tolerances(caller, rtol=rtol, atol=atol)
    check_order(caller, order)
    rng = numpy.random.default_rng(0)
    with numpy.errstate(all="ignore"):
        target = Arguments(caller, args, "args").target(lambda value: f(*value))
        given = len(target.inputs)
        _JacobianCheck(target, rng, rtol, atol, step).run(given)
        for reached in range(2, order + 1):
            try:
                target = target.derivative(rng)
                _JacobianCheck(target, rng, rtol, atol, step).run(given)
            except AssertionError as error:
                name = "second order (double backward)" if reached == 2 else f"order {reached}"
                raise AssertionError(
                    f"at {name}: {error}\nThe lower orders are right. Backward can be "
                    "differentiated only if it computes on Variables throughout."
                ) from error.__cause__


class _JacobianCheck:
    """Compares the Jacobian entry by entry, so that a large entry cannot hide a small one."""

    def __init__(
        self,
        target: Target,
        rng: numpy.random.Generator,
        rtol: float,
        atol: float,
        step: float | None,
    ):
        self.target, self.rng, self.rtol, self.atol, self.step = target, rng, rtol, atol, step
        #: For each row, the output and the position in it of the row's first element.
        self.rows: list[tuple[Port, int]] = []
        row_of, weights = [], []
        for port in target.outputs:
            size = port.value.size
            row_of.append(len(self.rows) + numpy.arange(size) % _ROWS)
            weights.append(numpy.where(numpy.arange(size) < _ROWS, 1, random_weights(rng, (size,))))
            self.rows += [(port, position) for position in range(min(size, _ROWS))]
        self.row_of, self.weights = numpy.concatenate(row_of), numpy.concatenate(weights)
        # Upstream gradients of 1 would let a backward pass that ignores or squares them go by.
        self.scales = abs(random_weights(rng, (len(self.rows),))) + 1
        self.scales[::2] *= -1
        self.claims = self._backward(self.scales)

    def project(self, slope: Slope) -> Slope:
        return Slope(
            numpy.bincount(self.row_of, self.weights * slope.value),
            numpy.bincount(self.row_of, abs(self.weights) * slope.error),
        )

    def run(self, given: int) -> None:
        """Checks the first `given` inputs in full, and a sample of the upstream gradients."""
        for i, port in enumerate(self.target.inputs):
            # No step moves an infinite input, so its gradient need only be finite.
            positions = numpy.flatnonzero(numpy.isfinite(port.value))
            if i >= given:
                positions = self.rng.permutation(positions)[:_ROWS]
            self._compare(i, positions)

    def _backward(self, scales: ndarray) -> list[ndarray | None]:
        """Returns each input's Jacobian, transposed, or None if no gradient reaches the input."""
        target = self.target
        claims: list[ndarray | None] = [None] * len(target.inputs)
        with target.run(target.point) as call:
            for row, scale in enumerate(scales):
                upstream = numpy.where(self.row_of == row, scale * self.weights, 0.0)
                for i, grad in enumerate(target.backward(call, upstream)):
                    if grad is not None:
                        if (claim := claims[i]) is None:
                            claim = claims[i] = numpy.zeros((grad.size, len(scales)))
                        claim[:, row] = grad / scale
        return claims

    @cached_attribute
    def _rounding(self) -> list[ndarray]:
        """Measures backward's own rounding error, as in ``gy - gy * y * y`` near ``y = 1``.

        A linear backward pass rounds alike when its upstream gradient is doubled, and differently
        under other factors. One that is not linear gets no allowance.
        """
        reruns = [self._backward(self.scales * factor) for factor in (-2, 1.13, 1.37, 1.61, 1.83)]
        allowances = []
        for i, port in enumerate(self.target.inputs):
            allowance = numpy.zeros((port.value.size, len(self.rows)))
            claims = [self.claims[i], *(rerun[i] for rerun in reruns)]
            if all(claim is not None for claim in claims):
                spread = numpy.ptp(numpy.array(claims), axis=0)
                allowance = numpy.where(claims[0] == claims[1], 4 * spread, 0)
            allowances.append(allowance)
        return allowances

    def _compare(self, i: int, positions: ndarray) -> None:
        port, found = self.target.inputs[i], self.claims[i]
        missing = found is None
        claim = numpy.zeros((len(positions), len(self.rows))) if found is None else found[positions]
        value, error = numpy.zeros((2, *claim.shape))
        measured = numpy.ones(len(positions), bool)
        wrong = numpy.zeros(claim.shape, bool)
        failures = 0
        for k, position in enumerate(positions):
            line = self.target.along_element(i, int(position))
            self.target.refusal = None
            if self.step is not None:
                value[k], error[k] = self.project(line.central(self.step))
            else:
                right, (value[k], error[k]) = confirms(
                    line, claim[k], self.project, self.rtol, self.atol
                )
                if right:
                    continue
                if failures >= _EVIDENCE:
                    measured[k] = False
                    continue
                value[k], error[k] = self.project(line.slope())
            if numpy.isnan(value[k]).any():
                row = int(numpy.argmax(numpy.isnan(value[k])))
                what = f"{self._name(row)} with respect to {port.element(position)}"
                raise self.target.no_derivative(what)
            allowed = self.atol + self.rtol * abs(value[k]) + error[k]
            gap = abs(claim[k] - value[k])
            if (gap > allowed).any():
                wrong[k] = gap > allowed + self._rounding[i][position]
            failures += bool(wrong[k].any())
        if not failures:
            return

        worst = numpy.argmax(numpy.where(wrong, abs(claim - value), -1))
        k, row = divmod(int(worst), len(self.rows))
        lines = [
            f"the gradient of {port.path} is {'missing' if missing else 'wrong'}",
            f"  derivative of:      {self._name(row)}",
            f"  with respect to:    {port.element(positions[k])}",
            f"  backward:           {'None' if missing else format(claim[k, row], '.9g')}",
            f"  finite differences: {value[k, row]:.9g} +/- {error[k, row]:.1g}",
        ]
        output, first = self.rows[row]
        if numpy.isinf(output.value.flat[first]):
            lines.append("That output is infinite, so it counts as a constant, with gradient 0.")
        elif not missing:
            # Other outputs may well be right, and would blur the pattern.
            rows = numpy.array([other is output for other, _ in self.rows])
            claim, value, error = claim[:, rows], value[:, rows], error[:, rows]
            ports = [*self.target.inputs, *self.target.outputs]
            lines.append(
                _diagnosis.constant_factor(claim[measured], value[measured], error[measured], ports)
                or _diagnosis.misplaced(claim, value)
            )
        raise AssertionError("\n".join(lines).rstrip())

    def _name(self, row: int) -> str:
        port, first = self.rows[row]
        if first + _ROWS < port.value.size:
            return f"a weighted sum of {port.element(first)} and every {_ROWS}th element after it"
        return port.element(first)
