"""The filter's covariances as a node, and the gains that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import kept_where, minus, plus
from chainprob.functions._kalman.passes import Covariances
from chainprob.functions._kalman.system import root_of
from chainprob.functions._linalg import solve_triangular
from chainprob.functions._linalg._algebra import identity_like
from chainprob.functions._node import Node
from chainprob.functions._sequences._linear import scan
from chainprob.functions._sequences._steps import (
    but_first,
    but_last,
    flipped,
    joined,
    product,
    sandwich,
    shrink,
    zeros_beside,
)


class Update(NamedTuple):
    """What observing each step does to its covariance, as in ``recursions``."""

    root_S: Variable
    """With the identity's rows and columns at missing entries."""
    whitener: Variable
    gain: Variable
    carry: Variable
    """The identity less ``gain @ C``."""
    filtered: Variable

    @classmethod
    def of(cls, ahead: Variable, C: Variable, R: Variable, seen: Any) -> Update:
        with quietly_on(ahead.array):
            both = None if seen is None else seen & seen.swapaxes(-1, -2)
        root_S = root_of(kept_where(plus(sandwich(C, ahead), R), both, identity_like(R)))
        whitener = kept_where(solve_triangular(root_S, identity_like(R), validate_args=False), both)
        gain = product(flipped(product(whitener, C, ahead)), whitener)
        carry = minus(identity_like(ahead), product(gain, C))
        return cls(root_S, whitener, gain, carry, plus(sandwich(carry, ahead), sandwich(gain, R)))


class Riccati(Node):
    """The covariance of each state, given the entries before it that were ``seen`` (..., T, m, 1).

    ``singular`` then has the steps with no density, as ``Covariances`` does.
    """

    input_names = ("first covariance", "transition_matrix", "Q", "observation_matrix", "R")

    def __init__(self, steps: int, seen: Any, is_definite: bool) -> None:
        self.steps, self.seen, self.is_definite = steps, seen, is_definite

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        self.retain_outputs((0,))
        with quietly_on(inputs[0]) as xp:
            seen = xp.ones((1, 1)) if self.seen is None else self.seen[..., 0]
            matrices = inputs[0][..., 0, :, :], *inputs[1:]
            found = Covariances(xp, matrices, seen, self.steps, self.is_definite)
        self.singular = found.singular
        return (found.ahead.reshape(found.batch + found.ahead.shape[1:]),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Variable]:
        inputs = _, A, _, C, R = self.kept_inputs()
        step = Update.of(self.get_retained_outputs()[0], C, R, self.seen)
        # The gain is optimal, so to first order it stays put: dP[t + 1] = A J dP[t] J' A' + ...
        maps = flipped(product(A, but_last(step.carry)))
        half = scan(maps, upstream[0], reverse=True, two_sided=True)
        twice = plus(half, flipped(half))
        by_A = product(but_first(twice), A, but_last(step.filtered))
        by_filtered = sandwich(flipped(A), but_first(twice))
        gain, filtered = flipped(but_last(step.gain)), but_last(step.filtered)
        before_last = -product(gain, by_filtered, filtered), sandwich(gain, by_filtered) / 2
        # The last observation changes no prediction.
        by_C, by_R = (
            joined((g, self.steps - 1), (zeros_beside(g, *g.shape[-2:]), 1)) for g in before_last
        )
        found = twice[..., :1, :, :] / 2, by_A, but_first(twice) / 2, by_C, by_R
        return [shrink(found[index], inputs[index].shape) for index in indexes]
