"""A Link that turns a network's output into a distribution."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Parameter, Variable

from chainprob._arrays import ArrayLike
from chainprob.distributions import SequenceModel
from chainprob.links._network import Dense, as_input, check_size
from chainprob.links._trainable import Trainable
from chainprob.links._unconstrained import Unconstrained, declared_constraints


class DistributionHead(Trainable):
    """A :class:`Trainable` whose unconstrained parameters are affine functions of an input.

    For input ``h`` of shape ``(..., in_size)``, argument ``name`` comes from
    ``W_name @ h + raw_name``. The leading axes of ``h`` become the leading axes of the batch, and
    ``h = 0`` gives the initial values.

    Args:
        family: As for :class:`Trainable`, as are ``*args`` and the other keywords.
        in_size: The size of the input's last axis; by default, that of the first input.
        shared: The names of arguments that are trained, but do not depend on the input.
        initialW: The initializer of the weights; by default a tenth of ``Linear``'s.

    A scale is the ``exp`` of its affine function unless ``constraints`` says otherwise. The
    softplus is safer on large inputs:

    >>> softplus = {"scale": chainprob.transforms.Softplus()}
    >>> head = chainprob.links.DistributionHead(D.Normal, [0, 0], [1, 1], constraints=softplus)
    >>> head(np.ones((5, 16), np.float32)).batch_shape
    (5, 2)

    Keywords at the call go to the family, as the actions that each state allows do here:

    >>> policy = chainprob.links.DistributionHead(D.Categorical, logit=[0, 0, 0])
    >>> policy(np.zeros((1, 16), np.float32), mask=[[True, False, True]]).p.array
    array([[0.5, 0. , 0.5]], dtype=float32)
    """

    _dtype_is_from_arrays = False

    def __init__(
        self,
        family: Callable[..., Any],
        /,
        *args: Any,
        in_size: int | None = None,
        shared: str | Iterable[str] = (),
        initialW: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(family, *args, **kwargs)
        free = {k: v for k, v in self._held.items() if isinstance(v, Unconstrained)}
        shared = self._names("shared", shared, free)
        self._driven = [name for name in free if name not in shared]
        if self._driven and isinstance(family, type) and issubclass(family, SequenceModel):
            raise ValueError(
                f"{self._title}: the input's axes would be taken for time; use a Trainable "
                "with a head among its arguments"
            )
        if not (self._driven or self._takes_context):
            raise ValueError(f"{self._title}: no argument depends on the input; use a Trainable")
        if in_size is not None:
            check_size(self._title, "in_size", in_size, 1)
        self._dtype_is_from_arrays = kwargs.get("dtype") is None and any(
            getattr(self, f"raw_{name}").dtype != chainer.get_dtype() for name in self._driven
        )
        self._takes_context, self._padding = True, self._batch_padding()
        with self.init_scope():
            for name in self._driven:
                raw = getattr(self, f"raw_{name}")
                initializer = (
                    chainer.initializers.LeCunNormal(0.1) if initialW is None else initialW
                )
                weights = Parameter(_InDtype(initializer, raw.dtype))
                weights.to_device(self.device)
                weights.cleargrad()
                if in_size is not None:
                    weights.initialize((raw.size, in_size))
                setattr(self, f"W_{name}", weights)

    def _batch_padding(self) -> dict[str, int]:
        """For each argument, how many of the batch's axes it lacks."""
        declared, ranks = declared_constraints(self.family, {}), {}
        for name, value in self._held.items():
            if isinstance(value, Unconstrained):
                ranks[name] = getattr(self, f"raw_{name}").ndim - value.transform.domain.event_ndim
            elif name in declared and value is not None and not isinstance(value, chainer.Link):
                ndim = value.ndim if hasattr(value, "ndim") else np.ndim(value)
                ranks[name] = ndim - declared[name].event_ndim
        return {name: max(self._batch_rank, *ranks.values()) - ranks[name] for name in self._driven}

    def _raw(self, name: str, context: ArrayLike) -> Variable:
        raw = super()._raw(name, context)
        if context is None or name not in self._driven:
            return raw
        weights = getattr(self, f"W_{name}")
        in_size = None if weights.array is None else weights.shape[1]
        h = as_input(self._title, "the input", context, raw, in_size)
        if self._dtype_is_from_arrays and name == self._driven[0]:
            self._warn_if_widened(getattr(context, "dtype", None), raw.dtype)
        leading, in_size = h.shape[:-1], h.shape[-1]
        if weights.array is None:
            weights.initialize((raw.size, in_size))
        rows = F.reshape(h, (math.prod(leading), in_size))
        (outputs,) = Dense().apply((rows, weights, F.reshape(raw, (raw.size,))))
        return F.reshape(outputs, (*leading, *(1,) * self._padding[name], *raw.shape))

    def _warn_if_widened(self, given: Any, own: np.dtype) -> None:
        if isinstance(given, np.dtype) and given.kind == "f" and given.itemsize < own.itemsize:
            warnings.warn(
                f"{self._title} gives {own} results on {given} input, because its initial values "
                f"are {own} arrays. Pass dtype=np.{given} to match the network, or dtype=np.{own} "
                "to keep this",
                stacklevel=2,
            )


class _InDtype(chainer.Initializer):
    """Any of the initializers that Chainer's Links take, in a chosen dtype."""

    def __init__(self, initializer: Any, dtype: Any) -> None:
        super().__init__(dtype)
        self.initializer = chainer.initializers._get_initializer(initializer)

    def __call__(self, array: Any) -> None:
        self.initializer(array)
