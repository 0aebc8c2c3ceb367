"""Checks of gradients, nested values and whole distributions, on NumPy and CuPy."""

from chainprob.testing._distribution import check_distribution
from chainprob.testing._equivalence import check_equivalent
from chainprob.testing._gradients import check_grads, numerical_grad
from chainprob.testing._quick import quick_grad_check
from chainprob.testing._scalar import to_scalar

__all__ = [
    "check_distribution",
    "check_equivalent",
    "check_grads",
    "numerical_grad",
    "quick_grad_check",
    "to_scalar",
]
