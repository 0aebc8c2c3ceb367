"""A distribution's cdf as a transform."""

from __future__ import annotations

import types
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._distribution import Distribution
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import Expr, Shape, formula
from chainprob.transforms import _supports
from chainprob.transforms._base import Transform
from chainprob.transforms._compose import read_for
from chainprob.transforms._declared import declared_support
from chainprob.transforms._placement import Place, own_variables


@formula
def _open_cdf(cdf: Expr, x: Expr) -> Expr:
    return _supports.open_range(cdf, x, 0, 1)


class Cdf(Transform):
    """``y = distribution.cdf(x)``, whose slope is the density. Copulas are built with it.

    Args:
        distribution: A continuous distribution of scalars. The inverse needs its ``icdf``.

    >>> chainprob.transforms.Cdf(D.Normal(3, 2))(3).item()
    0.5
    """

    codomain = _supports.open_unit_interval
    sign = 1

    def __init__(self, distribution: chainer.Distribution) -> None:
        name = _arrays.type_name(type(distribution))
        if not isinstance(distribution, chainer.Distribution):
            raise TypeError(f"Cdf takes a distribution, not {name}")
        if distribution.event_shape:
            raise ValueError(
                f"Cdf needs scalars, but {name} has event shape {distribution.event_shape}"
            )
        self.distribution: Any = distribution
        if getattr(distribution, "is_circular", False):
            raise ValueError(f"Cdf needs a distribution on the line, but {name} is circular")
        if self.domain.discrete:
            raise ValueError(f"Cdf needs a continuous distribution, but {name} is discrete")

    domain: Any = property(lambda self: declared_support(self.distribution) or constraints.real)

    def _call(self, method: str, x: Variable) -> Variable:
        d, shape = self.distribution, self.forward_shape(x.shape)
        held = getattr(d, "_parameters", None)
        if (
            hasattr(d, "_matched_to") and held is not None and not own_variables(d)
        ):  # plain numbers follow the data
            d = d._matched_to(types.SimpleNamespace(_parameters=held.adopting(*Place.of(x))))
            return as_dtype(getattr(d, method)(x), x.dtype)
        broadcasts = isinstance(d, Distribution) or x.shape == shape
        return getattr(d, method)(x if broadcasts else F.broadcast_to(x, shape))

    def forward(self, x: ArrayLike) -> Variable:
        x = read_for(self, x, "x")
        return node_for(_open_cdf).over([self._call("cdf", x), x])

    def inverse(self, y: ArrayLike) -> Variable:
        return self._call("icdf", read_for(self, y, "y"))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return self._call("log_prob", read_for(self, x, "x"))

    def forward_shape(self, shape: Shape) -> Shape:
        shapes = {"value": tuple(shape), "batch": tuple(self.distribution.batch_shape)}
        return _arrays.broadcast_shape("Cdf", shapes)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def __repr__(self) -> str:
        return f"Cdf({self.distribution!r})"
