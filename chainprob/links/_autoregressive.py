"""Autoregressive layers: the earlier coordinates set the map of each one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from chainer import Variable

from chainprob.links._layer import Activation, FlowLayer, Mapped
from chainprob.links._maps import AffineMap, SplineMap
from chainprob.links._network import Network, autoregressive_masks


class _Autoregressive(FlowLayer):
    def _make_network(self, activation: Activation, dtype: np.dtype) -> Network:
        places = np.arange(1, self.dim + 1)[:: -1 if self.flip else 1]
        masks = autoregressive_masks(places, self.context_size, self.hidden, self._map.size)
        sizes = [self.dim + self.context_size, *self.hidden, self.dim * self._map.size]
        return Network(sizes, activation, dtype, masks)

    def _map_rows(self, x: Variable, context: Variable | None, inverse: bool) -> Mapped:
        # The network reads the output, so going forward each pass settles one more coordinate.
        y = x
        for _ in range(1 if inverse else self.dim):
            y, log_det = self._step(x, y, context, inverse)
        return y, log_det


class MaskedAutoregressive(_Autoregressive):
    r"""Shifts and scales each coordinate by a masked network of the outputs before it.

    .. math:: y_i = m_i(y_{<i}) + x_i \exp s_i(y_{<i})

    It starts as the identity. A density takes one pass of the network, and a sample ``dim``; with
    its ``inv``, an inverse autoregressive flow, it is the other way round. The arguments are those
    of :class:`AffineCoupling`, and ``flip`` reverses the order of the coordinates.

    >>> chainprob.links.MaskedAutoregressive(3).inv([1, 2, 3]).array
    array([1., 2., 3.], dtype=float32)
    """

    def __init__(
        self,
        dim: int,
        hidden: int | Sequence[int] = (64, 64),
        *,
        flip: bool = False,
        context_size: int = 0,
        activation: Activation = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(AffineMap(), dim, hidden, flip, context_size, activation, dtype)


class SplineAutoregressive(_Autoregressive):
    """A :class:`MaskedAutoregressive` layer with the map and arguments of :class:`SplineCoupling`.

    With ``dim=1`` it is a single trainable spline.

    >>> chainprob.links.SplineAutoregressive(1, hidden=())([0.5]).array.round(4)
    array([0.5], dtype=float32)
    """

    def __init__(
        self,
        dim: int,
        hidden: int | Sequence[int] = (64, 64),
        *,
        num_bins: int = 8,
        bound: float = 4.0,
        flip: bool = False,
        context_size: int = 0,
        activation: Activation = None,
        dtype: Any = None,
    ) -> None:
        spline = SplineMap(type(self).__name__, num_bins, bound)
        super().__init__(spline, dim, hidden, flip, context_size, activation, dtype)
