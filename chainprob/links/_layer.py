"""The base of flow layers, which are both Links and Transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob.kernels import Shape
from chainprob.links._maps import AffineMap, SplineMap
from chainprob.links._network import Network, as_input, check_size
from chainprob.transforms import Transform

Activation = Callable[[Variable], Variable] | None
Mapped = tuple[Variable, Variable]

_VECTORS = constraints.Independent(constraints.real, 1)


class FlowLayer(chainer.Chain, Transform):
    """A bijection of vectors, in which a network sets a monotone map for each coordinate."""

    domain = codomain = _VECTORS
    _fewest_coordinates = 1

    def __init__(
        self,
        coordinate_map: AffineMap | SplineMap,
        dim: int,
        hidden: int | Sequence[int],
        flip: bool,
        context_size: int,
        activation: Activation,
        dtype: Any,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        self.dim = check_size(owner, "dim", dim, self._fewest_coordinates)
        self.context_size = check_size(owner, "context_size", context_size, 0)
        widths = hidden if isinstance(hidden, tuple | list) else [hidden]
        self.hidden = tuple(check_size(owner, "each hidden size", width, 1) for width in widths)
        self.flip, self._map = bool(flip), coordinate_map
        if not (activation is None or callable(activation)):
            raise TypeError(f"{owner}: activation must be a function, not {activation!r}")
        if chainer.get_dtype(dtype).kind != "f":
            raise TypeError(f"{owner}: dtype must be a float type, not {np.dtype(dtype)}")
        with self.init_scope():
            self.network = self._make_network(activation, chainer.get_dtype(dtype))

    def _make_network(self, activation: Activation, dtype: np.dtype) -> Network:
        raise NotImplementedError

    def _map_rows(self, x: Variable, context: Variable | None, inverse: bool) -> Mapped:
        raise NotImplementedError

    def _step(self, x: Variable, seen: Variable, context: Variable | None, inverse: bool) -> Mapped:
        """Map the coordinates ``x``, as the network directs from those that it has ``seen``."""
        raw = self.network(seen if context is None else F.concat([seen, context]))
        return self._map(x, F.reshape(raw, (*x.shape, self._map.size)), inverse)

    def given(self, context: ArrayLike) -> Transform:
        """The map for a context of shape ``(..., context_size)``, whose batch broadcasts."""
        if not self.context_size:
            raise ValueError(f"{type(self).__name__} takes no context: its context_size is 0")
        return _Conditioned(self, context)

    def forward_and_log_det(self, x: ArrayLike) -> Mapped:
        return self._apply(x, None, inverse=False)

    def inverse_and_log_det(self, y: ArrayLike) -> Mapped:
        return self._apply(y, None, inverse=True)

    def forward_shape(self, shape: Shape) -> Shape:
        if tuple(shape[-1:]) != (self.dim,):
            raise ValueError(
                f"{type(self).__name__} maps shape (..., {self.dim}), not {tuple(shape)}"
            )
        return tuple(shape)

    inverse_shape = forward_shape

    def _input(self, name: str, value: ArrayLike, size: int) -> Variable:
        return as_input(type(self).__name__, name, value, self.network[0].W, size)

    def _shape_with(self, context: Variable, shape: Shape) -> Shape:
        batches = {"batch": self.forward_shape(shape)[:-1], "context's batch": context.shape[:-1]}
        return (*_arrays.broadcast_shape(type(self).__name__, batches), self.dim)

    def _apply(self, value: ArrayLike, context: ArrayLike, inverse: bool) -> Mapped:
        x = self._input("y" if inverse else "x", value, self.dim)
        batch = x.shape[:-1]
        if context is not None:
            context = self._input("context", context, self.context_size)
            batch = self._shape_with(context, x.shape)[:-1]
            context = _rows(context, batch)
        elif self.context_size:
            raise TypeError(f"{type(self).__name__} needs a context: use its given(context)")
        y, log_det = self._map_rows(_rows(x, batch), context, inverse)
        return F.reshape(y, (*batch, self.dim)), F.reshape(log_det, batch)

    def __repr__(self) -> str:
        names = "dim", "hidden", "flip", "context_size"
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


def _rows(x: Variable, batch: Shape) -> Variable:
    size = x.shape[-1]
    return F.reshape(F.broadcast_to(x, (*batch, size)), (math.prod(batch), size))


class _Conditioned(Transform):
    """A flow layer with its context."""

    domain = codomain = _VECTORS

    def __init__(self, layer: FlowLayer, context: ArrayLike) -> None:
        self.layer, self.context = layer, layer._input("context", context, layer.context_size)

    def forward_and_log_det(self, x: ArrayLike) -> Mapped:
        return self.layer._apply(x, self.context, inverse=False)

    def inverse_and_log_det(self, y: ArrayLike) -> Mapped:
        return self.layer._apply(y, self.context, inverse=True)

    def forward_shape(self, shape: Shape) -> Shape:
        return self.layer._shape_with(self.context, shape)

    inverse_shape = forward_shape

    def __repr__(self) -> str:
        return f"{self.layer!r}.given(<{self.context.dtype} {self.context.shape}>)"
