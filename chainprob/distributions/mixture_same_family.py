"""A mixture whose components are one batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import constraints
from chainprob._chainer_internals import new_variable
from chainprob.distributions._domains import Union, varies
from chainprob.distributions._wrappers.mixture import MixtureBase, as_mixing, flat_moment
from chainprob.distributions.categorical import Categorical
from chainprob.transforms import Point


class MixtureSameFamily(MixtureBase):
    r"""A mixture whose components lie along the last batch axis of one distribution.

    .. math:: p(x) = \sum_k \pi_k \, p_k(x)

    Weights may be 0, and the components may differ in support. Draws from ``sample`` carry no
    gradient, and those from ``rsample`` an implicit one.

    Args:
        mixing: A :class:`Categorical` over K classes.
        components: Any distribution of batch shape (..., K). Its other batch axes broadcast with
            those of ``mixing``.
        validate_args: Whether :meth:`posterior` refuses impossible data.

    >>> d = D.MixtureSameFamily(D.Categorical([0.25, 0.75]), D.Normal([-2, 2], 1))
    >>> d.mean.item(), d.variance.item()
    (1.0, 4.0)
    >>> round(d.mode.item(), 4)
    1.9996
    >>> d.responsibilities(0).array.round(2)
    array([0.25, 0.75], dtype=float32)
    """

    def __init__(
        self,
        mixing: Categorical,
        components: chainer.Distribution,
        *,
        validate_args: bool | None = None,
    ) -> None:
        parts = {"mixing": as_mixing(type(self).__name__, mixing), "components": components}
        super().__init__(parts, {}, validate_args)

    def _check_event_shapes(self) -> None:
        mixing, shape = self._parts["mixing"], self._parts["components"].batch_shape
        if shape[-1:] != (mixing._classes,):
            raise ValueError(
                f"{type(self).__name__}: mixing of shape {(*mixing.batch_shape, mixing._classes)} "
                f"has {mixing._classes} classes, so the components' batch shape must end in "
                f"{mixing._classes}, but it is {shape}"
            )

    def _inner_axes(self, name: str) -> int:
        return int(name == "components")

    @property
    def components(self) -> Any:
        """The distribution whose last batch axis lists the components."""
        return self._as_given("components")

    @property
    def support(self) -> str:
        return self._part("components").support

    @property
    def domain(self) -> constraints.Constraint:
        inner = self._part("components").domain
        return Union([inner], stacked=True) if varies(inner) else inner

    def _of_each(self, name: str) -> Variable:
        components = self._part("components")
        return F.moveaxis(flat_moment(components, name), len(components.batch_shape) - 1, -1)

    def _with_component_axis(self, x: Variable) -> Variable:
        split = x.ndim - len(self.event_shape)
        if split <= 0:
            return x
        shape = (*x.shape[:split], 1, *x.shape[split:])
        if x.requires_grad:
            return F.reshape(x, shape)
        return new_variable(x.array.reshape(shape), False)

    def _lifted_point(self, point: Point) -> Point:
        return point.with_batch_axis(len(self.event_shape))

    def _stacked(self, values: Sequence[Variable]) -> Variable:
        return values[0]

    def _draw_each(self, n: int, rng: Any) -> Any:
        return self._draw_from("components", n, rng).array
