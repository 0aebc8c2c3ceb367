"""Pictures of a distribution, and of how it fits data."""

from chainprob._plot.figure import plot
