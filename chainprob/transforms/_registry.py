"""The transform that maps unconstrained numbers onto each constraint."""

from __future__ import annotations

import functools

from chainprob import constraints
from chainprob._arrays import type_name
from chainprob.constraints import Constraint
from chainprob.kernels import INF
from chainprob.transforms import _supports
from chainprob.transforms._base import Transform
from chainprob.transforms._compose import Compose, Independent
from chainprob.transforms._matrices import (
    CorrCholesky,
    Correlation,
    LowerCholesky,
    PositiveDefinite,
)
from chainprob.transforms._scalars import Exp, IntoInterval, Sigmoid
from chainprob.transforms._surfaces import Normalize, ZeroSum
from chainprob.transforms._vectors import LogStickBreaking, Ordered, PositiveOrdered, StickBreaking


@functools.singledispatch
def transform_to(constraint: Constraint) -> Transform:
    """A bijection from unconstrained numbers onto the inside of ``constraint``.

    ``inverse`` gives the numbers behind a value, and ``inverse_shape`` their shape. Add a rule for
    a class of your own with ``@transform_to.register(YourConstraint)``. The map onto
    ``unit_vector`` alone is no bijection: see :doc:`/transforms`.

    Raises:
        ValueError: If the set is discrete.
        NotImplementedError: If no rule covers it.

    >>> chainprob.transforms.transform_to(chainprob.constraints.Interval(2, 4))(0).item()
    3.0
    """
    if not isinstance(constraint, Constraint):
        raise TypeError(f"transform_to takes a Constraint, not {type_name(type(constraint))}")
    _refuse_discrete(constraint)
    raise NotImplementedError(
        f"transform_to has no rule for {constraint}: add one with "
        f"transform_to.register({type(constraint).__name__})"
    )


def _refuse_discrete(constraint: Constraint) -> None:
    if constraint.discrete:
        raise ValueError(f"transform_to: no smooth map leads onto a discrete set: {constraint}")


@transform_to.register
def _(constraint: constraints.Interval) -> Transform:
    _refuse_discrete(constraint)
    bounds = (constraint.low, constraint.high) if _supports.is_fixed(constraint) else None
    if bounds == (-INF, INF):
        return Compose()
    if bounds == (0, INF):
        return Exp()
    return Sigmoid() if bounds == (0, 1) else IntoInterval(constraint)


@transform_to.register
def _(constraint: constraints.Independent) -> Transform:
    return Independent(transform_to(constraint.base), constraint.ndim)


transform_to.register(type(constraints.logits), lambda _: Independent(Compose(), 1))
transform_to.register(type(constraints.simplex), lambda _: StickBreaking())
transform_to.register(type(constraints.log_simplex), lambda _: LogStickBreaking())
transform_to.register(type(constraints.increasing), lambda _: Ordered())
transform_to.register(type(constraints.lower_cholesky), lambda _: LowerCholesky())
transform_to.register(type(constraints.corr_cholesky), lambda _: CorrCholesky())
transform_to.register(type(constraints.positive_definite), lambda _: PositiveDefinite())
transform_to.register(type(constraints.correlation), lambda _: Correlation())
transform_to.register(type(constraints.positive_increasing), lambda _: PositiveOrdered())
transform_to.register(type(constraints.zero_sum), lambda _: ZeroSum())
transform_to.register(type(constraints.unit_vector), lambda _: Normalize())
