"""The small networks inside flow layers, and the reading of their inputs."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable, initializers

from chainprob import _arrays
from chainprob._arrays import ArrayLike, quietly_on
from chainprob.functions import Node, as_dtype, node_for
from chainprob.kernels import Expr, formula, ops


def check_size(owner: str, name: str, size: Any, least: int) -> int:
    if not isinstance(size, numbers.Integral):
        raise TypeError(f"{owner}: {name} must be an int, not {size!r}")
    if size < least:
        raise ValueError(f"{owner}: {name} must be at least {least}, not {size}")
    return int(size)


def as_input(owner: str, name: str, x: ArrayLike, weights: Variable, size: int | None) -> Variable:
    """``x`` in the dtype of ``weights``, checked to end in an axis of ``size``."""
    given = _arrays.read(x, f"{owner}: {name}")
    device = _arrays.common_device(owner, {"the Link": weights, name: given})
    if not given.shape or size not in (None, given.shape[-1]):
        wanted = f"(..., {size or 'in_size'})"
        raise ValueError(f"{owner}: {name} must have shape {wanted}, but has {given.shape}")
    return as_dtype(_arrays.as_float(given, weights.dtype, device), weights.dtype)


class Dense(Node):
    """``x @ (W * mask).T + b`` for a matrix ``x``, with one node in each direction."""

    input_names = ("x", "W", "b")

    def __init__(self, mask: Any = None) -> None:
        self.mask = mask

    def _masked(self, weights: Any) -> Any:
        return weights if self.mask is None else weights * self.mask

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        x, weights, biases = inputs
        with quietly_on(x):
            return (x @ self._masked(weights).T + biases,)

    def backward(self, indexes: tuple[int, ...], upstream: Sequence[Variable]) -> list[Variable]:
        x, weights, _ = self.kept_inputs()
        (g,), xp = upstream, x.xp
        with quietly_on(x.array):
            # The same expressions serve Variables, for higher derivatives, and bare arrays.
            total = F.sum if chainer.config.enable_backprop else xp.sum
            if not chainer.config.enable_backprop:
                x, weights, g = x.array, weights.array, g.array
            rules = (
                lambda: g @ self._masked(weights),
                lambda: self._masked(g.T @ x),
                lambda: total(g, axis=0),
            )
            return [chainer.as_variable(rules[index]()) for index in indexes]


@formula
def _gate(x: Expr) -> Expr:
    """The sigmoid, without the care for its far tail that would triple the cost."""
    return 1 / (1 + ops.exp(-x))


_gate.partials(lambda x: _gate(x) * (1 - _gate(x)))


@formula
def _silu(x: Expr) -> Expr:
    return x * _gate(x)


_silu.partials(lambda x: _gate(x) * (1 + x * (1 - _gate(x))))


@formula
def _tame(x: Expr) -> Expr:
    return ops.where(ops.isinf(x), 0, x)


class Network(chainer.ChainList):
    """A perceptron whose output starts at 0. Each mask marks the weights that a layer may use."""

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[Variable], Variable] | None,
        dtype: np.dtype,
        masks: Sequence[np.ndarray] = (),
    ) -> None:
        super().__init__()
        self.activation = activation
        self.masks = [mask.astype(dtype) for mask in masks]
        for depth, (fan_in, fan_out) in enumerate(itertools.pairwise(sizes), 2):
            if depth == len(sizes):
                weights = biases = initializers.Zero(dtype)
            else:
                weights = initializers.HeNormal(dtype=dtype)
                # With few inputs, biases of 0 would make every unit bend at the same place.
                biases = initializers.Uniform(fan_in**-0.5, dtype)
            self.append(
                chainer.links.Linear(fan_in, fan_out, initialW=weights, initial_bias=biases)
            )
        self.cleargrads()

    def device_resident_accept(self, visitor: Any) -> None:
        super().device_resident_accept(visitor)
        self.masks = [visitor.visit_array(mask) for mask in self.masks]

    def forward(self, x: Variable) -> Variable:
        # An infinite coordinate has no density anyway, and must not fill the gradients with NaN.
        h = x if x.xp is np and not np.isinf(x.array).any() else node_for(_tame).over([x])
        for depth, layer in enumerate(self):
            if depth:
                h = self.activation(h) if self.activation else node_for(_silu).over([h])
            (h,) = Dense(self.masks[depth] if self.masks else None).apply((h, layer.W, layer.b))
        return h


def autoregressive_masks(
    places: np.ndarray, context_size: int, hidden: Sequence[int], outputs_each: int
) -> list[np.ndarray]:
    """Masks under which a coordinate's outputs see the context, and coordinates of earlier place.

    Args:
        places: Each coordinate's place in the order, from 1. The context has place 0.
    """
    lowest = 0 if context_size or len(places) == 1 else 1
    degrees, masks = np.concatenate([places, np.zeros(context_size, int)]), []
    for width in hidden:
        # Spread evenly, so that a narrow layer still has units at both ends of the order.
        following = np.linspace(lowest, len(places), width, endpoint=False).astype(int)
        masks.append(following[:, None] >= degrees)
        degrees = following
    return [*masks, np.repeat(places, outputs_each)[:, None] > degrees]
