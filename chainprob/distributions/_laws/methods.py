"""The public methods of a distribution of scalars, from its law."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._distribution import instead, needed_for
from chainprob._tracing import local
from chainprob.distributions._foreign import first_array
from chainprob.distributions._laws.law import Context, Cut, Law
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._laws.ranked import ranked_score
from chainprob.distributions._pushforward import beside
from chainprob.functions import as_dtype, kept_where, node_for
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


def _placed(d: Any, method: str, **data: ArrayLike) -> tuple[Any, Place, list[Variable]]:
    """Any distribution beside float64 data, with the dtype and device of the result."""
    owner = f"{type(d).__name__}.{method}"
    given = {name: _arrays.read(value, f"{owner}: {name}") for name, value in data.items()}
    shapes = {name: value.shape for name, value in given.items()}
    _arrays.broadcast_shape(owner, shapes | {"batch shape": tuple(d.batch_shape)})
    held, like = getattr(d, "_parameters", None), first_array(d)
    if held is not None:  # whose first array may be a part's plain numbers, still on the host
        like = _arrays.constant(np.zeros(()), held.device) if held.has_own_device else None
    placed = given if like is None else {"it": like, **given}
    device = _arrays.common_device(owner, placed) or _arrays.CPU
    dtype = held.dtype if held else chainer.get_dtype() if like is None else like.dtype
    place = Place(dtype, device)
    return beside(d, place), place, [_arrays.as_float(v, FLOAT64, device) for v in given.values()]


def log_interval_prob(d: Any, low: ArrayLike, high: ArrayLike) -> Variable:
    d, place, bounds = _placed(d, "log_interval_prob", low=low, high=high)
    with context_of(*place, *bounds) as context:
        law = law_of(d, context.wide)
        return finished(law, law.between(*(Cut(shown(law, x)) for x in bounds)), place.dtype)


def crps(d: Any, x: ArrayLike) -> Variable:
    if d.event_shape:
        raise NotImplementedError(
            f"{type(d).__name__} has no crps, which scores scalars, for event shape "
            f"{tuple(d.event_shape)}: {instead(d, 'crps')}"
        )
    d, place, (x,) = _placed(d, "crps", x=x)
    with context_of(*place) as context, needed_for(d, "crps"):
        law = law_of(d, context.wide)
        return finished(law, ranked_score(law, as_dtype(shown(law, x), FLOAT64)), place.dtype)


def central_levels(d: Any, level: ArrayLike) -> list[Any]:
    """The two levels of ``interval``, in float64. Plain numbers stay fit for any device."""
    owner = f"{type(d).__name__}.interval: level"
    given = _arrays.read(level, owner)
    is_plain = isinstance(given, _arrays.Literal)
    share = _arrays.as_float(given, FLOAT64, _arrays.CPU)
    if _arrays.should_validate(None, share.xp is np):
        with _arrays.quietly_on(share.array):
            index = _arrays.first_index((share.array < 0) | (share.array > 1))
        if index is not None:
            raise ValueError(
                f"{owner} must be in [0, 1], such as 0.95, but is "
                f"{cuda.to_cpu(share.array)[index]:g}{_arrays.at_index(index)}"
            )
    levels = [node_for(rule).over([share], dtype=FLOAT64) for rule in (_lower_level, _upper_level)]
    return [q.array.tolist() for q in levels] if is_plain and not local.tape else levels


@formula(level=constraints.unit_interval)
def _lower_level(level: Expr) -> Expr:
    return 0.5 * (1 - level)


@formula(level=constraints.unit_interval)
def _upper_level(level: Expr) -> Expr:
    return 0.5 * (1 + level)
