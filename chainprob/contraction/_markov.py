"""The product of a chain of transition factors."""

from __future__ import annotations

import functools
import math
from typing import overload

import chainer
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._chainer_internals import new_variable
from chainprob.contraction._gaussian import GaussianFactor
from chainprob.contraction._gaussian_chain import GaussianChain, chain_shape
from chainprob.contraction._limit import max_elements
from chainprob.contraction._plan import Builder, Plan
from chainprob.contraction._semirings import Semiring, semiring_named
from chainprob.contraction._tape import TableOperation
from chainprob.kernels import Shape

_OWNER = "markov_product"


@functools.lru_cache(maxsize=32)
def _plan(shape: Shape, semiring: Semiring, parallel: bool) -> Plan:
    *batch, length, states, _ = shape
    chains, builder = math.prod(batch), Builder(semiring)
    steps = builder.reshape(builder.input(shape), (chains, length, states * states))

    def matrices(x: int) -> int:
        return builder.reshape(x, (chains * builder.shapes[x][1], states, states))

    def combine(a: int, b: int) -> int:
        return builder.reshape(builder.matmul(matrices(a), matrices(b)), builder.shapes[a])

    if not length:  # the identity matrix arrives as a second input
        result = builder.times(builder.product(steps), builder.input((1, 1, states * states)))
    elif parallel:
        result = builder.fold_in_pairs(steps, combine)
    else:
        pieces = builder.split(steps, *(slice(t, t + 1) for t in range(length)))
        result = functools.reduce(builder.matmul, map(matrices, pieces))
    return Plan(builder, [builder.reshape(result, (*batch, states, states))])


def _choose(shape: Shape, semiring: Semiring, method: str) -> Plan:
    plan = _plan(shape, semiring, method != "sequential")
    if method == "auto" and plan.largest > max_elements():
        return _plan(shape, semiring, False)
    return plan


def _identity(like: Variable, semiring: Semiring) -> Variable:
    with chainer.using_device(like.device):
        matrix = like.xp.where(like.xp.eye(like.shape[-1]) == 1, semiring.one, semiring.zero)
        return new_variable(matrix.astype(like.dtype).reshape(1, 1, -1), False)


@overload
def markov_product(
    trans: GaussianFactor, semiring: str = ..., method: str = ...
) -> GaussianFactor: ...
@overload
def markov_product(trans: ArrayLike, semiring: str = ..., method: str = ...) -> Variable: ...
def markov_product(
    trans: ArrayLike, semiring: str = "log", method: str = "auto"
) -> Variable | GaussianFactor:
    """Multiply a chain of factors, and sum out every state but the first and the last.

    Args:
        trans: Shape (..., T, K, K), where ``trans[..., t, i, j]`` joins state i before step t to
            state j after it. Or a :class:`GaussianFactor` of batch shape (..., T), over the state
            before a step followed by the state after it.
        semiring: ``"log"``, ``"max"`` or, for tables only, ``"real"``.
        method: ``"sequential"`` takes T - 1 products in turn. ``"parallel"`` does the same work in
            about ``log2(T)`` batched rounds. ``"auto"`` is parallel, unless only the sequential
            method fits ``chainer.config.chainprob_max_elements``.

    Returns:
        Shape (..., K, K), or a :class:`GaussianFactor` of batch shape (...).

    >>> from chainprob.contraction import markov_product
    >>> step = np.log([[0.5, 0.5], [0.25, 0.75]])
    >>> F.exp(markov_product(np.stack([step, step])))
    variable([[0.375 , 0.625 ],
              [0.3125, 0.6875]])
    """
    ring = semiring_named(_OWNER, semiring)
    if not isinstance(method, str) or method not in ("auto", "sequential", "parallel"):
        raise ValueError(
            f"{_OWNER}: method must be 'auto', 'sequential' or 'parallel', not {method!r}"
        )
    if isinstance(trans, GaussianFactor):
        return GaussianChain(_choose(chain_shape(trans, ring), ring, method), trans).record()
    (table,) = operands = _arrays.as_floats(_OWNER, {"trans": trans})
    if table.ndim < 3 or table.shape[-1] != table.shape[-2]:
        raise ValueError(f"{_OWNER}: trans must have shape (..., T, K, K), not {table.shape}")
    plan = _choose(table.shape, ring, method)
    if not table.shape[-3]:
        operands.append(_identity(table, ring))
    return TableOperation(_OWNER, plan, [trans], operands).record()
