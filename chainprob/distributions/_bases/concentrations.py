"""The base of the families that take a vector of concentrations."""

from chainer import Variable

from chainprob import constraints
from chainprob._cache import cached_property
from chainprob._random import Noise
from chainprob.distributions._bases.vectors import OverClasses, sum_of_others
from chainprob.distributions._core.parametric import parameter
from chainprob.functions import log_softmax, log_standard_gamma, row_totals, sum_last
from chainprob.kernels import FLOAT64, Expr, Shape, formula


@formula(alpha=constraints.positive)
def _concentration_total(alpha: Expr) -> Expr:
    return alpha


def total_of(alpha: Variable) -> Variable:
    """The sum of positive concentrations in float64, with the last axis kept; NaN for a bad row."""
    return row_totals(_concentration_total, [alpha], FLOAT64)


class Concentrations(OverClasses):
    """Holds ``alpha``, with the classes along the last axis."""

    alpha = parameter(
        constraints.Independent(constraints.positive, 1), "The concentrations, along the last axis."
    )

    @cached_property
    def alpha0(self) -> Variable:
        """The sum of the concentrations."""
        return sum_last(self.alpha, 1)

    @property
    def event_shape(self) -> Shape:
        return self._parameters.given["alpha"].shape[-1:]

    def _check_event_shapes(self) -> None:
        if self.event_shape == (0,):
            raise ValueError(f"{type(self).__name__}: alpha of shape {self.alpha.shape} is empty")

    def _total_and_rest(self) -> tuple[Variable, Variable]:
        total = total_of(self.alpha)
        return total, sum_of_others(self.alpha, total)

    def _log_shares(self, shape: Shape, noise: Noise) -> Variable:
        """The logarithms of a Dirichlet draw, in float64."""
        return log_softmax(log_standard_gamma(self.alpha, shape + self.event_shape, noise, FLOAT64))
