"""Coupling layers: one half of a vector sets the map of the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob.links._layer import Activation, FlowLayer, Mapped
from chainprob.links._maps import AffineMap, SplineMap
from chainprob.links._network import Network


class _Coupling(FlowLayer):
    _fewest_coordinates = 2

    def _make_network(self, activation: Activation, dtype: np.dtype) -> Network:
        changed = self.dim // 2 if self.flip else self.dim - self.dim // 2
        inputs = self.dim - changed + self.context_size
        return Network([inputs, *self.hidden, changed * self._map.size], activation, dtype)

    def _map_rows(self, x: Variable, context: Variable | None, inverse: bool) -> Mapped:
        order = -1 if self.flip else 1
        kept, changed = F.split_axis(x, [self.dim // 2], 1)[::order]
        changed, log_det = self._step(changed, kept, context, inverse)
        return F.concat((kept, changed)[::order]), log_det


class AffineCoupling(_Coupling):
    r"""Keeps the first ``dim // 2`` coordinates :math:`x_a`, and shifts and scales the others.

    .. math:: y_b = m(x_a) + x_b \exp s(x_a)

    It starts as the identity. Both directions take one pass of the network, and :math:`s` is held
    smoothly within (-5, 5).

    Args:
        dim: The length of the vectors.
        hidden: The sizes of the network's hidden layers.
        flip: Swap the roles of the halves. Alternate it along a flow.
        context_size: The length of a context that the network also reads; see :meth:`given`.
        activation: The network's nonlinearity; by default ``x * sigmoid(x)``.
        dtype: The Parameters' dtype, and the results'.

    >>> y, log_det = chainprob.links.AffineCoupling(2).forward_and_log_det([1, 2])
    >>> y.array.tolist(), log_det.item()
    ([1.0, 2.0], 0.0)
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


class SplineCoupling(_Coupling):
    """A coupling layer whose map is a monotone rational-quadratic spline.

    It starts as the identity, and stays so outside ``[-bound, bound]``: standardise the data. The
    other arguments are those of :class:`AffineCoupling`.

    Args:
        num_bins: The number of pieces.
        bound: Half the length of the interval that the pieces cover.

    >>> layer = chainprob.links.SplineCoupling(2, hidden=16, num_bins=4)
    >>> layer.inverse([[0.5, 1.5]]).array.round(4)
    array([[0.5, 1.5]], dtype=float32)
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
