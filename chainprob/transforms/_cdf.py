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
from chainprob.kernels import INF, Expr, Shape, formula, ops
from chainprob.transforms import _supports
from chainprob.transforms._at_points import log_prob_at, logit_cdf_at, quantile_at
from chainprob.transforms._base import Carried, Transform, negative
from chainprob.transforms._compose import read_for
from chainprob.transforms._declared import declared_support
from chainprob.transforms._intervals import log_sigmoid_slope
from chainprob.transforms._placement import Place, own_variables
from chainprob.transforms._points import Between, Point, enter, summed


@formula
def _open_cdf(cdf: Expr, x: Expr) -> Expr:
    return _supports.open_range(cdf, x, 0, 1)


@formula
def _logit_log_det(log_prob: Expr, logit: Expr) -> Expr:
    return ops.rarely(log_prob == -INF, -INF, log_prob - log_sigmoid_slope(logit))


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

    _may_saturate = True

    def _following(self, x: Variable) -> Any:
        """If it is made of plain numbers, the distribution in the dtype and place of ``x``."""
        d, held = self.distribution, getattr(self.distribution, "_parameters", None)
        if not hasattr(d, "_matched_to") or held is None or own_variables(d):
            return None
        return d._matched_to(types.SimpleNamespace(_parameters=held.adopting(*Place.of(x))))

    def _call(self, method: str, x: Variable) -> Variable:
        d, shape = self.distribution, self.forward_shape(x.shape)
        if (matched := self._following(x)) is not None:
            return as_dtype(getattr(matched, method)(x), x.dtype)
        broadcasts = isinstance(d, Distribution) or x.shape == shape
        return getattr(d, method)(x if broadcasts else F.broadcast_to(x, shape))

    def forward(self, x: ArrayLike) -> Variable:
        x = read_for(self, x, "x")
        return node_for(_open_cdf).over([self._call("cdf", x), x])

    def _map_end(self, x: Variable) -> Variable:
        return self._call("cdf", x)

    def inverse(self, y: ArrayLike) -> Variable:
        return self._call("icdf", read_for(self, y, "y"))

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return self._call("log_prob", read_for(self, x, "x"))

    def _carry(self, x: Variable | Point, scored: bool) -> Carried:
        if isinstance(x, Point) and not (
            isinstance(x, Between) and x.spans(_supports.hull(self.domain))
        ):
            return None
        d = self._following(x.free if isinstance(x, Point) else x) or self.distribution
        if (logit := logit_cdf_at(d, x)) is None:
            return None
        log_det = node_for(_logit_log_det).over([log_prob_at(d, x), logit]) if scored else None
        return Between(logit, 0, 1), log_det

    def _carry_back(self, y: Variable | Point, scored: bool) -> Carried:
        if not isinstance(y, Point) and _supports.is_unbounded(self.domain):
            return None  # there is no bound to round onto
        if (entered := enter(y, self.codomain, scored)) is None:
            return None
        logit, log_det = entered[0].free, entered[1]
        d = self._following(logit) or self.distribution
        if (x := quantile_at(d, logit)) is None:
            return None
        if not scored:
            return x, None
        return x, summed(
            log_det, negative(node_for(_logit_log_det).over([log_prob_at(d, x), logit]))
        )

    def forward_shape(self, shape: Shape) -> Shape:
        shapes = {"value": tuple(shape), "batch": tuple(self.distribution.batch_shape)}
        return _arrays.broadcast_shape("Cdf", shapes)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def __repr__(self) -> str:
        return f"Cdf({self.distribution!r})"
