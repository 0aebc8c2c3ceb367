"""The steps that plans are made of.

Inputs keep their dtype, but whatever a step adds up is float64: a long chain's running total would
otherwise round away the differences between its states.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from chainprob.contraction import _matmul
from chainprob.contraction._semirings import LOG, MAX, Semiring
from chainprob.kernels import FLOAT64, Shape, cached_attribute

Arrays: TypeAlias = Sequence[Any]


class Context(NamedTuple):
    xp: Any
    semiring: Semiring
    working: np.dtype
    """The precision of exponentials and of gradients."""


class Step:
    """A function of arrays that never writes into them."""

    allocates = True

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        """Return the outputs, and whatever ``backward`` will need."""
        raise NotImplementedError

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        """Return a gradient for each input, or anything for one that is not ``needed``."""
        raise NotImplementedError

    def linear_part(self) -> Step:
        """For an affine step, the same without its constant term."""
        return self


@dataclass(frozen=True)
class Fill(Step):
    shape: Shape
    value: float

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        return (context.xp.full(self.shape, self.value, context.working),), None


@dataclass(frozen=True)
class Arrange(Step):
    """Reshape ``source`` to ``axes``, transpose those by ``order``, and reshape to ``target``."""

    source: Shape
    axes: Shape
    order: tuple[int, ...]
    target: Shape
    allocates = False

    @cached_attribute
    def inverse(self) -> Arrange:
        undo = tuple(sorted(range(len(self.order)), key=self.order.__getitem__))
        return Arrange(self.target, tuple(self.axes[i] for i in self.order), undo, self.source)

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        x = inputs[0].reshape(self.axes).transpose(self.order) if self.order else inputs[0]
        return (x.reshape(self.target),), None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return self.inverse.forward(context, gs)[0]


@dataclass(frozen=True)
class Split(Step):
    """Take disjoint pieces of the middle axis of three."""

    shape: Shape
    pieces: tuple[slice, ...]
    allocates = False

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        return [inputs[0][:, piece] for piece in self.pieces], None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return Merge(self.shape, self.pieces, 0).forward(context, gs)[0]


@dataclass(frozen=True)
class Merge(Step):
    """Put the pieces of a Split back, with ``background`` wherever there is none."""

    shape: Shape
    pieces: tuple[slice, ...]
    background: float

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        whole = context.xp.full(self.shape, self.background, FLOAT64)
        for piece, x in zip(self.pieces, inputs, strict=True):
            if x is not None:
                whole[:, piece] = x
        return (whole,), None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return [gs[0][:, piece] for piece in self.pieces]

    def linear_part(self) -> Step:
        return replace(self, background=0)


@dataclass(frozen=True)
class Total(Step):
    """Add along the middle axis of three: a plate's product, in log space."""

    shape: Shape

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        return (inputs[0].sum(axis=1, dtype=FLOAT64, keepdims=True),), None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return (context.xp.broadcast_to(gs[0], self.shape),)


class Others(Step):
    """For each slice, the Total of the rest. Subtracting it from the whole fails at ``-inf``."""

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        (x,) = inputs
        rest = context.xp.zeros(x.shape, FLOAT64)
        if x.size and x.shape[1] > 1:
            rest[:, 1:] = x[:, :-1].cumsum(axis=1, dtype=FLOAT64)
            rest[:, :-1] += x[:, :0:-1].cumsum(axis=1, dtype=FLOAT64)[:, ::-1]
        return (rest,), None

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return self.forward(context, gs)[0]


@dataclass(frozen=True)
class Times(Step):
    """The semiring's product of two arrays, each broadcast along its own ``spread`` axes."""

    spread: tuple[tuple[int, ...], tuple[int, ...]]

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        if context.semiring.is_additive:
            return (context.xp.add(*inputs, dtype=FLOAT64),), None
        return (context.xp.multiply(*inputs, dtype=FLOAT64),), inputs

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        found = [None, None]
        for side, axes in enumerate(self.spread):
            if needed[side]:
                g = gs[0]
                if saved is not None:
                    g = context.xp.multiply(g, saved[1 - side], dtype=FLOAT64)
                found[side] = g.sum(axis=axes, dtype=FLOAT64, keepdims=True) if axes else g
        return found


class Matmul(Step):
    """The semiring's product of (B, I, K) and (B, K, J), none of them 0."""

    def forward(self, context: Context, inputs: Arrays) -> tuple[Arrays, Any]:
        (a, b), xp = inputs, context.xp
        if context.semiring is LOG:
            y, pullback = _matmul.log_matmul(xp, a, b, context.working)
        elif context.semiring is MAX:
            y, pullback = _matmul.max_matmul(xp, a, b)
        else:
            y, pullback = _matmul.real_matmul(xp, a, b)
        return (y,), pullback

    def backward(self, context: Context, saved: Any, needed: Sequence[bool], gs: Arrays) -> Arrays:
        return saved(gs[0], *needed)
