"""A mixture of different families."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob._arrays import quietly_on
from chainprob.distributions._domains import Union
from chainprob.distributions._wrappers.mixture import MixtureBase, as_mixing, flat_moment
from chainprob.distributions.categorical import Categorical
from chainprob.distributions.delta import Delta
from chainprob.functions import as_dtype
from chainprob.kernels import cast


class Mixture(MixtureBase):
    r"""A mixture whose components are separate distributions, of any families.

    .. math:: p(x) = \sum_k \pi_k \, p_k(x)

    Weights may be 0, and the components may differ in support. Where one of them has a point mass,
    as :class:`Delta` does, ``log_prob`` is that mass alone. Draws from ``sample`` carry no
    gradient, and those from ``rsample`` an implicit one.

    Args:
        mixing: A :class:`Categorical` over K classes.
        components: K distributions of one event shape, all discrete or all continuous. Their batch
            shapes broadcast with that of ``mixing``.
        validate_args: Whether :meth:`posterior` refuses impossible data.

    >>> d = D.Mixture(D.Categorical([0.5, 0.5]), [D.Uniform(-1, 0), D.Exponential(1)])
    >>> d.prob([-2, -0.5, 1]).array.round(3)
    array([0.   , 0.5  , 0.184], dtype=float32)
    """

    def __init__(
        self,
        mixing: Categorical,
        components: Sequence[chainer.Distribution],
        *,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        if not isinstance(components, list | tuple):
            raise TypeError(
                f"{owner}: components must be a list of distributions, not "
                f"{type(components).__name__}; for one batch of them, use MixtureSameFamily"
            )
        parts = {f"components[{index}]": part for index, part in enumerate(components)}
        super().__init__({"mixing": as_mixing(owner, mixing), **parts}, {}, validate_args)

    def _check_event_shapes(self) -> None:
        owner, (mixing, *parts) = type(self).__name__, self._parts.values()
        if len(parts) != mixing._classes:
            raise ValueError(
                f"{owner}: mixing of shape {(*mixing.batch_shape, mixing._classes)} has "
                f"{mixing._classes} classes, but there are {len(parts)} components"
            )
        shapes = [tuple(part.event_shape) for part in parts]
        if len(set(shapes)) > 1:
            listed = ", ".join(map(str, shapes))
            raise ValueError(f"{owner}: the components must have one event shape, not {listed}")
        discrete = [index for index, part in enumerate(parts) if part.domain.discrete]
        continuous = [
            index
            for index, part in enumerate(parts)
            if not (part.domain.discrete or isinstance(part, Delta))
        ]
        if discrete and continuous:
            first, second = (
                f"components[{i}] ({parts[i]!r})" for i in (discrete[0], continuous[0])
            )
            raise ValueError(
                f"{owner}: {first} is discrete but {second} is continuous, and a mass cannot be "
                "added to a density; see Discretized and ZeroInflated"
            )

    @property
    def _names(self) -> list[str]:
        return [name for name in self._parts if name != "mixing"]

    @property
    def _families(self) -> list[Any]:
        return [part._strict() for part in super()._families]

    @property
    def components(self) -> tuple[Any, ...]:
        """The distributions that are mixed."""
        return tuple(map(self._as_given, self._names))

    @property
    def support(self) -> str:
        return " or ".join(dict.fromkeys(part.support for part in self._families))

    @property
    def domain(self) -> constraints.Constraint:
        members = list({id(d): d for d in [part.domain for part in self._families]}.values())
        return members[0] if len(members) == 1 else Union(members)

    def _stacked(self, values: Sequence[Variable]) -> Variable:
        shape = np.broadcast_shapes(*(value.shape for value in values))
        dtype = np.result_type(self._dtype, *(v.dtype for v in values if v.dtype.kind == "f"))
        return F.stack([F.broadcast_to(as_dtype(value, dtype), shape) for value in values], -1)

    def _of_each(self, name: str) -> Variable:
        return self._stacked([flat_moment(part, name) for part in self._families])

    def _draw_each(self, n: int, rng: Any) -> Any:
        draws = [self._draw_from(name, n, rng).array for name in self._names]
        if any(x.dtype.kind == "f" for x in draws):
            draws = [cast(x, self._dtype) for x in draws]
        with quietly_on(draws[0]) as xp:
            return xp.stack(draws, axis=1 + len(self._batch_shape))

    def _shown_parts(self) -> list[str]:
        return [repr(self.mixing), repr(list(self.components))]
