"""What the Gaussian log-densities share: their inputs, their edges and their higher derivatives.

A point or a member that has no ordinary density is swapped for a harmless one, so that no NaN
enters a matrix product. Its *gate* then scales its gradient: 1 for an ordinary density, 0 where the
density is 0, and NaN for NaN. A gate of None is 1 throughout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import module_of
from chainprob.functions._arithmetic import as_dtype, subtract
from chainprob.functions._linalg import _algebra as la
from chainprob.functions._linalg import _stacks
from chainprob.functions._linalg._node import MatrixNode, linear
from chainprob.functions._node import Node
from chainprob.kernels import Shape, cast, ops

LOG_2PI = math.log(2 * math.pi)


def replaced(x: Variable, ok: Any, filler: Any, event_ndim: int) -> Variable:
    """A copy with ``filler`` in the members that are not ``ok``. Gradients pass unchanged."""

    def fill(a: Any) -> Any:
        if _stacks.surely(ok):
            return a.copy()
        other = a.dtype.type(filler) if isinstance(filler, int) else filler
        return module_of(a).where(ok.reshape(ok.shape + (1,) * event_ndim), a, other)

    return _Replace(fill).apply((x,))[0]


class _Replace(Node):
    def __init__(self, fill: Any) -> None:
        self.fill = fill

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        return (self.fill(inputs[0]),)

    def backward(self, indexes: Any, upstream: Sequence[Variable]) -> Sequence[Variable]:
        return upstream


def gate_from(known: Any, inside: Any, dtype: np.dtype) -> Any:
    if _stacks.surely(known) and _stacks.surely(inside):
        return np.ones(_arrays.broadcast((known.shape, inside.shape)), dtype)
    xp = module_of(known)
    return cast(xp.asarray(xp.where(known, xp.where(inside, 1.0, 0.0), np.nan)), dtype)


def squared_norms(rows: Any) -> Any:
    # Short rows, and float64 ones, gather little rounding error.
    if isinstance(rows, np.ndarray) and (rows.shape[-1] <= 256 or rows.itemsize == 8):
        return np.einsum("...i,...i->...", rows, rows)
    return la.each(la.square, rows, summed=1)


def as_one_number(weight: Any) -> float | None:
    """The value of the stride-0 array that a sum hands down, if this is one."""
    if type(weight) is np.ndarray and weight.size and not any(weight.strides):
        return float(weight.flat[0])
    return None


class GaussianLogProb(MatrixNode):
    """Takes ``loc``, then the parameters of the spread, then ``x``."""

    gate: Any = None
    shape: Shape

    def result_dtype(self, inputs: Sequence[Any]) -> np.dtype:
        named = dict(zip(self.input_names[:-1], inputs, strict=False))
        given = {name: Variable(array, requires_grad=False) for name, array in named.items()}
        dtype = _arrays.common_dtype(self.label, given)
        return _arrays.native(dtype) if dtype else chainer.get_dtype()

    def check_points(self, size: int, batches: dict[str, Shape], loc: Any, x: Any) -> None:
        for name, array in ("loc", loc), ("x", x):
            if array.shape[-1:] != (size,):
                raise ValueError(
                    f"{self.label}: {name} must have a last axis of length {size}, "
                    f"but has shape {array.shape}"
                )
            batches[f"{name} {array.shape} with batch"] = array.shape[:-1]
        self.shape = _arrays.broadcast_shape(self.label, batches)

    def with_edges(self, value: Any, member_ok: Any, loc: Any, x: Any) -> Any:
        """Set the gate, and settle which of the values that are not finite are ``-inf``."""
        xp = module_of(value)
        finite = xp.isfinite(cast(value, self.dtype)) & member_ok
        if _stacks.surely(finite):
            return value
        known = member_ok & xp.isfinite(loc).all(axis=-1) & ~xp.isnan(x).any(axis=-1)
        self.gate = gate_from(known, finite, x.dtype)
        return xp.where(self.gate == 1, value, self.gate - np.inf)

    def pullback(self, wanted: Any, inputs: Any, outputs: Any, upstream: Any) -> Sequence[Any]:
        (weight,) = upstream
        if self.gate is not None:
            weight = la.each(ops.weighted, weight, self.gate)
        if not isinstance(weight, Variable):
            return self.gradients(wanted, inputs, weight)
        # Each input gets a node of its own, or one that came from another would count twice.
        inputs = [linear("Identity", _same, _same, x) for x in inputs]
        loc, *spread, x = inputs
        residual = la.each(subtract, x, loc)
        if self.gate is not None:
            residual = la.each(ops.weighted, (self.gate == 1)[..., None], residual)
        value = as_dtype(self.on_graph(residual, *spread), weight.dtype)
        chosen = [inputs[i] for i in wanted]
        found = chainer.grad([value], chosen, [weight], enable_double_backprop=True)
        return [dict(zip(wanted, found, strict=True)).get(i) for i in range(len(inputs))]

    def gradients(self, wanted: Any, inputs: Any, weight: Any) -> Sequence[Any]:
        """The hand-derived first derivatives, on arrays."""
        raise NotImplementedError

    def on_graph(self, residual: Variable, *spread: Variable) -> Variable:
        """The value less a constant, from differentiable parts, for the higher derivatives."""
        raise NotImplementedError


def _same(array: Any) -> Any:
    return array
