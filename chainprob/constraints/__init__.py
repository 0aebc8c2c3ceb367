"""Constraints: the sets that parameters and samples must lie in."""

from chainprob.constraints._base import Constraint, Independent
from chainprob.constraints._matrices import (
    corr_cholesky,
    correlation,
    lower_cholesky,
    positive_definite,
    unit_tolerance,
)
from chainprob.constraints._scalars import (
    Interval,
    binary,
    count,
    extended_real,
    nonnegative,
    pass_together,
    positive,
    real,
    unit_interval,
)
from chainprob.constraints._stationary import stationary
from chainprob.constraints._vectors import (
    CountVectors,
    increasing,
    is_total,
    log_simplex,
    logits,
    permutations,
    positive_increasing,
    simplex,
    simplex_tolerance,
    unit_vector,
    zero_sum,
)

__all__ = [
    "Constraint",
    "Independent",
    "Interval",
    "binary",
    "corr_cholesky",
    "correlation",
    "count",
    "extended_real",
    "increasing",
    "log_simplex",
    "logits",
    "lower_cholesky",
    "nonnegative",
    "positive",
    "positive_definite",
    "positive_increasing",
    "real",
    "simplex",
    "stationary",
    "unit_interval",
    "unit_vector",
    "zero_sum",
]
