"""The base of families whose parameters are vectors and matrices.

Their methods compute on harmless stand-ins for any bad member, so that no NaN enters a matrix
product or a factorisation, and put the NaN back at the end.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._cache import cached_property
from chainprob._chainer_internals import new_variable
from chainprob.distributions._core.fused import kl_shape
from chainprob.distributions._core.parameter_set import describe_violation
from chainprob.distributions._core.parametric import Parametric
from chainprob.functions import (
    COVARIANCE,
    PRECISION,
    TRIANGLE,
    Root,
    algebra,
    as_dtype,
    as_stack,
    factor_of,
    gate_from,
    log_diagonal,
    matrix_checks,
    node_for,
    replaced,
    succeeded,
    working_dtype,
)
from chainprob.kernels import FLOAT64, INF, Expr, Shape, formula, ops

real_vector = constraints.Independent(constraints.real, 1)
real_matrix = constraints.Independent(constraints.real, 2)
_OF_UNIT_ROWS = constraints.unit_vector, constraints.corr_cholesky


@formula
def _gated(value: Expr, gate: Expr) -> Expr:
    return value * gate


@formula
def gated_log_prob(value: Expr, gate: Expr) -> Expr:
    # With valid parameters and data, NaN can only be what a distance that overflowed has left.
    impossible = (gate == 0) | ((gate == 1) & ~(value >= -ops.limit("max")))
    return ops.where(impossible, -INF, value * gate)


@formula
def _shifted_draw(offset: Expr, loc: Expr, gate: Expr) -> Expr:
    return ops.finite(loc + offset) * gate


def without_nan(x: Variable, result: Variable, event_ndim: int = 1) -> Any:
    """Which points are free of NaN. Any would show in ``result``, which mostly saves a pass."""
    with _arrays.quietly_on(x.array):
        known = result.array == result.array
        if _arrays.surely(known):
            return known
        return (x.array == x.array).all(axis=tuple(range(-event_ndim, 0)))


def form_of(name: str) -> str:
    """What a matrix parameter is, which the end of its name tells."""
    return next((form for form in (TRIANGLE, PRECISION) if name.endswith(form)), COVARIANCE)


class CheckedParameters:
    """The parameters for one method call, in at least float32, with bad members replaced."""

    def __init__(self, owner: Multivariate) -> None:
        self.owner, self.dtype = owner, owner._parameters.dtype
        self.working = working_dtype(self.dtype)
        self.given = owner._parameters.variables()
        self.factors = owner._factors()
        self.context = _arrays.cuda.get_device_from_array(*(v.array for v in self.given.values()))
        with self.context, np.errstate(all="ignore"):
            self.ok = {name: self._test(name, v.array) for name, v in self.given.items()}
            self.all_ok = functools.reduce(operator.and_, self.ok.values())

    def _test(self, name: str, array: Any) -> Any:
        if name in self.factors:
            return succeeded(self.factors[name])
        if self.owner.arg_constraints[name] is constraints.lower_cholesky:
            total = log_diagonal(as_stack(as_dtype(array, self.working)))
            return (total == total).reshape(array.shape[:-2])
        return self.owner._constraint(name).holds(array)

    def __getitem__(self, name: str) -> Variable:
        """A parameter that is not a square matrix."""
        filler = self.owner._harmless_value(name)
        ndim = self.owner._event_ndims()[name]
        return replaced(as_dtype(self.given[name], self.working), self.ok[name], filler, ndim)

    def root(self, name: str) -> Root:
        matrix = as_dtype(self.given[name], self.working)
        factor = self.factors.get(name)
        if factor is not None:  # the node keeps no claim on the matrix, only on its factor
            matrix = replaced(matrix, np.True_, 0, 2)
        return Root.on_graph(form_of(name), matrix, factor, self.ok[name])

    def constant(self, make: Callable[[Any], Any]) -> Variable:
        """``make(xp)``, on the parameters' device and in the working dtype."""
        with self.context, np.errstate(all="ignore"):
            return new_variable(as_dtype(make(self.owner.xp), self.working), False)

    def gate(self, event_ndim: int = 0, known: Any = True, inside: Any = None) -> Any:
        with self.context:
            known = self.all_ok & known
            gate = gate_from(known, known if inside is None else inside, self.working)
        return gate.reshape(gate.shape + (1,) * event_ndim)

    def result(self, value: Variable, event_ndim: int = 0, known: Any = True) -> Variable:
        """A new array over the whole batch, in the parameters' dtype, NaN in the bad members."""
        shape = self.owner.batch_shape + (1,) * event_ndim
        return node_for(_gated).over((value, self.gate(event_ndim, known)), shape, dtype=self.dtype)

    def log_prob(self, value: Variable, known: Any, inside: Any) -> Variable:
        """The same for a log-density, of data that is free of NaN and in the support, or not."""
        operands = value, self.gate(0, known, inside)
        return node_for(gated_log_prob).over(operands, self.owner.batch_shape, dtype=self.dtype)

    def shifted(self, offset: Variable) -> Variable:
        """A draw, from its offset from ``loc``."""
        operands = offset, self["loc"], self.gate(len(self.owner.event_shape))
        return node_for(_shifted_draw).over(operands, dtype=self.dtype)

    def real_points(self, x: Variable) -> tuple[Variable, Any, Any]:
        """Data with its non-finite points replaced, which are free of NaN, and which are finite."""
        x, ndim = as_dtype(x, self.working), len(self.owner.event_shape)
        axes = tuple(range(-ndim, 0))
        with self.context:
            known = (x.array == x.array).all(axis=axes)
            inside = self.owner.xp.isfinite(x.array).all(axis=axes)
        return replaced(x, inside, 0, ndim), known, inside


class Multivariate(Parametric):
    """Checks shapes and matrices, and factorises each matrix once, for that and all methods."""

    has_rsample = True

    _axes: ClassVar[dict[str, str]] = {}
    """A letter for each trailing axis of each parameter. Axes with one letter have one length."""
    _event_axes: ClassVar[str]

    def _sizes(self) -> dict[str, int]:
        owner, given = type(self).__name__, self._parameters.given
        sizes: dict[str, int] = {}
        sources: dict[str, str] = {}
        for name, value in given.items():
            axes = self._axes.get(name, "")
            if len(axes) == 2 and axes[0] == axes[1]:
                matrix_checks.check_square(f"{owner}: {name}", value.shape)
            for axis, size in zip(reversed(axes), reversed(value.shape), strict=False):
                first = sources.setdefault(axis, name)
                if sizes.setdefault(axis, size) != size:
                    raise ValueError(
                        f"{owner}: {first} of shape {given[first].shape} and {name} of shape "
                        f"{value.shape} disagree on the size of the event"
                    )
        return sizes

    def _check_event_shapes(self) -> None:
        sizes = self._sizes()
        self._event_shape = tuple(sizes[axis] for axis in self._event_axes)

    @property
    def event_shape(self) -> Shape:
        return self._event_shape

    def _constraint(self, name: str) -> constraints.Constraint:
        return self.arg_constraints[name]

    def _harmless_value(self, name: str) -> int:
        return 1

    def _given(self, *names: str) -> str:
        return next(name for name in names if name in self._parameters.given)

    def _definite_names(self) -> list[str]:
        wanted = constraints.positive_definite
        return [name for name in self._parameters.given if self.arg_constraints[name] is wanted]

    @cached_property
    def _cached_factors(self) -> dict[str, Any]:
        given = self._parameters.variables()
        return {n: factor_of(form_of(n), given[n].array) for n in self._definite_names()}

    def _factors(self) -> dict[str, Any]:
        if not self._definite_names():
            return {}
        with chainer.no_backprop_mode():  # these are arrays, so one entry serves both modes
            return self._cached_factors

    @cached_property
    def _cached_wide(self) -> Any:
        return super()._widened()

    def _widened(self) -> Any:
        factorises = self._definite_names() and self._dtype != FLOAT64
        return self._cached_wide if factorises else super()._widened()

    def _in_float64(self, name: str, value: Variable) -> Variable:
        wide = super()._in_float64(name, value)
        if (allowed := self.arg_constraints[name]) in _OF_UNIT_ROWS:
            with _arrays.quietly_on(value.array) as xp:
                ok = allowed.holds(value.array)
                gate = gate_from(ok, ok, FLOAT64).reshape(ok.shape + (1,) * allowed.event_ndim)
                gate = gate / xp.sqrt((wide.array * wide.array).sum(axis=-1, keepdims=True))
            return node_for(_gated).over((wide, gate))
        if name not in self._definite_names():
            return wide
        with _arrays.quietly_on(value.array):
            ok = matrix_checks.is_symmetric(value.array)
            gate = gate_from(ok, ok, FLOAT64)[..., None, None]
        return node_for(_gated).over((algebra.symmetric_part(wide), gate))

    def _validate(self) -> None:
        owner, factors = type(self).__name__, self._factors()
        for name, value in self._parameters.variables().items():
            what, array, constraint = f"{owner}: {name}", value.array, self._constraint(name)
            with _arrays.cuda.get_device_from_array(array):
                if name in factors:
                    matrix_checks.require(
                        succeeded(factors[name]), what, array, "positive definite"
                    )
                elif constraint is constraints.lower_cholesky:
                    matrix_checks.require(constraint.holds(array), what, array, "factor")
                elif not constraint.holds_everywhere(array):
                    raise ValueError(f"{owner}: {describe_violation(name, array, constraint)}")

    def _other_form(self, given: str, wanted: str) -> Variable:
        """One form of a matrix parameter from another, over that parameter's own batch."""
        checked = CheckedParameters(self)
        checked.all_ok, root = checked.ok[given], checked.root(given)
        forms = {COVARIANCE: root.covariance, PRECISION: root.precision, TRIANGLE: root.scale_tril}
        return node_for(_gated).over(
            (forms[form_of(wanted)](), checked.gate(2)), dtype=checked.dtype
        )


def check_comparable(p: Any, q: Any) -> Shape:
    """Raise unless a divergence can be taken, and return its shape."""
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: p has event shape {p.event_shape} but q has {q.event_shape}"
        )
    return kl_shape(p, q)


@formula
def _divergence(value: Expr, p_gate: Expr, q_gate: Expr) -> Expr:
    return ops.where(value < 0, 0, value) * (p_gate * q_gate)


# A value below 0 is rounding. Its derivatives are right, and the second ones matter there.
_divergence.partials(lambda value, p_gate, q_gate: (p_gate * q_gate, 0, 0))


def divergence(
    value: Variable, p_gate: Any, q_gate: Any, shape: Shape, dtype: np.dtype
) -> Variable:
    return node_for(_divergence).over((value, p_gate, q_gate), shape, dtype=dtype)


class Centred(Multivariate):
    """A family whose mean and mode are both ``loc``."""

    @property
    def mean(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(checked["loc"], len(self.event_shape))

    @property
    def mode(self) -> Variable:
        return self.mean
