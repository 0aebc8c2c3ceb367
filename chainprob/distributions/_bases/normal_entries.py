"""What a Gaussian array offers entry by entry, although its entries depend on one another."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob._arrays import ArrayLike
from chainprob._distribution import assignable
from chainprob.distributions.independent import Independent
from chainprob.distributions.normal import Normal
from chainprob.functions import node_for, zeros_beside
from chainprob.kernels import Expr, formula, ops


@formula
def _quantile(mean: Expr, stddev: Expr, z: Expr) -> Expr:
    return mean + ops.times(z, stddev)


class NormalEntries:
    """For a class with a ``mean`` and a ``stddev``."""

    @assignable
    def median(self: Any) -> Variable:
        """That of each entry, which is its mean."""
        return self.mean

    def interval(self: Any, level: ArrayLike) -> tuple[Variable, Variable]:
        """The ends of the central interval that holds the share ``level`` of each entry's mass."""
        mean, stddev = self.mean, self.stddev
        standard = Normal(zeros_beside(mean, *mean.shape), 1)
        low, high = (node_for(_quantile).over([mean, stddev, z]) for z in standard.interval(level))
        return low, high

    def crps(self: Any, x: ArrayLike) -> Variable:
        """The continuous ranked probability score of each entry, summed over the event."""
        entries = Normal(self.mean, self.stddev, validate_args=False)
        return Independent(entries, len(self.event_shape)).crps(x)
