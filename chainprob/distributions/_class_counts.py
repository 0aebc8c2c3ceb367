"""The base of the families that count the classes of categorical draws."""

from typing import Any

from chainer import Variable

from chainprob import constraints
from chainprob.constraints._scalars import count
from chainprob.constraints._vectors import CountVectors
from chainprob.distributions._class_weights import ClassWeights
from chainprob.distributions._vectors import OverClasses
from chainprob.kernels import Expr, formula
from chainprob.kernels._layout import Shape


@formula(n=count)
def _multinomial_mean(p: Expr, n: Expr) -> Expr:
    return n * p


@formula(n=count)
def _multinomial_covariance(row: Expr, other: Expr, same: Expr, n: Expr) -> Expr:
    return n * row * (same - other)


@formula
def _multinomial_variance(p: Expr, n: Expr) -> Expr:
    return _multinomial_covariance(p, p, 1, n)


class ClassCounts(ClassWeights, OverClasses):
    """A subclass gives the number of draws as an array, from ``_trials()``."""

    has_rsample = False

    def _trials(self) -> Any:
        raise NotImplementedError

    @property
    def event_shape(self) -> Shape:
        return (self._classes,)

    @property
    def domain(self) -> constraints.Constraint:
        return CountVectors(self._trials())

    @property
    def mean(self) -> Variable:
        return self._each(_multinomial_mean, self._checked_p(), self._trials()[..., None])

    @property
    def variance(self) -> Variable:
        return self._each(_multinomial_variance, self._checked_p(), self._trials()[..., None])

    @property
    def covariance(self) -> Variable:
        return self._each_pair(
            _multinomial_covariance, self._checked_p(), self._trials()[..., None]
        )
