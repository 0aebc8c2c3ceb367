"""The public methods of a distribution of scalars, from its law."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.distributions._foreign import first_array
from chainprob.distributions._laws.law import Context, Cut, Law
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._pushforward import beside
from chainprob.functions import as_dtype, kept_where
from chainprob.kernels import FLOAT64, INF, Expr, formula, ops
from chainprob.transforms import Place


@contextlib.contextmanager
def context_of(
    dtype: np.dtype, device: Any, *data: Variable, coarse: np.dtype = FLOAT64
) -> Iterator[Context]:
    coarse = min([dtype, coarse, *(x.dtype for x in data if x.dtype.kind == "f")])
    with np.errstate(all="ignore"), cuda.DummyDevice if device.xp is np else device.device:
        yield Context(device, dtype, coarse)


@formula
def _log_tail(near: Expr, far: Expr) -> Expr:
    """A tail near 1 is known best from the other, small one."""
    return ops.where(far < -1, ops.where(far == -INF, 0, ops.log1mexp(far)), near)


def shown(law: Law, x: Variable) -> Variable:
    """``x`` with something harmless under a mask."""
    return kept_where(x, law.kept)


def finished(law: Law, value: Variable, dtype: np.dtype, masked: float = 0) -> Variable:
    value = law.masked(value, masked)
    return as_dtype(value, dtype, np.broadcast_shapes(value.shape, law.shape))


def log_prob(law: Law, x: Variable, dtype: np.dtype) -> Variable:
    return finished(law, law.score(shown(law, x)).value, dtype)


def tail(law: Law, method: str, x: Variable, dtype: np.dtype) -> Variable:
    below, above = law.tails(Cut(shown(law, x)))
    value = law.run(_log_tail, *((below, above) if method.endswith("cdf") else (above, below)))
    if method.startswith("log"):
        return finished(law, value, dtype)
    return finished(law, law.run(ops.exp, value), dtype, 1)


def is_atom(d: Any, x: Variable) -> Any:
    """Where ``log_prob(x)`` is that of a mass. ``x`` has the dtype and device of the draws."""
    with context_of(x.dtype, _arrays.device_of(x.array), x) as context:
        return law_of(d, context).score(x).is_mass


def log_interval_prob(d: Any, low: ArrayLike, high: ArrayLike) -> Variable:
    owner = f"{type(d).__name__}.log_interval_prob"
    given = {k: _arrays.read(v, f"{owner}: {k}") for k, v in (("low", low), ("high", high))}
    shapes = {name: value.shape for name, value in given.items()}
    _arrays.broadcast_shape(owner, shapes | {"batch shape": tuple(d.batch_shape)})
    held, like = getattr(d, "_parameters", None), first_array(d)
    if held is not None:  # whose first array may be a part's plain numbers, still on the host
        like = _arrays.constant(np.zeros(()), held.device) if held.has_own_device else None
    placed = given if like is None else {"it": like, **given}
    device = _arrays.common_device(owner, placed) or _arrays.CPU
    dtype = held.dtype if held else chainer.get_dtype() if like is None else like.dtype
    d = beside(d, Place(dtype, device))
    bounds = [_arrays.as_float(value, FLOAT64, device) for value in given.values()]
    with context_of(dtype, device, *bounds) as context:
        law = law_of(d, context.wide)
        return finished(law, law.between(*(Cut(shown(law, x)) for x in bounds)), dtype)
