"""What a family's row of test data holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

MOMENTS = ("mean", "variance", "stddev", "mode", "entropy")
TAILS = ("cdf", "log_cdf", "survival_function", "log_survival_function")
METHODS = ("log_prob", "prob", *TAILS, "icdf", *MOMENTS)


@dataclass(frozen=True)
class Values:
    """Draws ordinary values of a parameter, and knows one that is not allowed."""

    draw: Callable
    bad: object
    event_shape: tuple = ()
    count: bool = False

    def __call__(self, rng, batch_shape):
        values = self.draw(rng, batch_shape + self.event_shape)
        # Exact in float32, so that every dtype is scored on the same numbers.
        return np.asarray(values, np.float32).astype(np.float64)


def between(low, high, bad=np.nan, event_shape=()):
    return Values(lambda rng, shape: rng.uniform(low, high, shape), bad, event_shape)


def simplex(size):
    def draw(rng, shape):
        return (rng.multinomial(256 - 8 * size, np.ones(size) / size, shape[:-1]) + 8) / 256

    return Values(draw, 0.7, (size,))


REAL = between(-2, 2)
POSITIVE = between(0.5, 2.5, bad=-1)
PROBABILITY = between(0.1, 0.9, bad=1.5)


@dataclass(frozen=True)
class Family:
    """
    name: The test id.
    make: Builds the distribution from the parameters, and ``validate_args``.
    parameters: A ``Values`` for each keyword.
    reference: Takes one member's parameters and returns a frozen SciPy distribution.
    expected: Replaces SciPy for a method: ``f(**parameters)``, or ``f(x, **parameters)``.
    lacks: The methods that must raise NotImplementedError.
    outside: Points outside the support.
    has_rsample: Given only where that is not the same as being continuous.
    waits: The methods, and ``sample``, that may wait for a GPU, because they search or sum.
    """

    name: str
    make: Callable
    parameters: dict
    reference: Callable
    expected: dict = field(default_factory=dict)
    lacks: tuple = ()
    outside: tuple = (-np.inf, np.inf)
    has_rsample: bool | None = None
    waits: tuple = ()

    @property
    def methods(self):
        return [method for method in METHODS if method not in self.lacks]
