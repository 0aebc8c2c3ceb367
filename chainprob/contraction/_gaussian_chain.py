"""Chains of Gaussian factors, on the plans that chains of tables use.

A packed factor over ``(x, y, 1)`` is held with its columns in the order ``(y, x, 1)``. Transposing
that matrix then exchanges ``x`` and ``y``, just as transposing a table does. So only the matrix
product needs a new meaning, and the plan's adjoint carries over.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import chainer
from chainer import Variable

from chainprob.contraction._gaussian import GaussianFactor
from chainprob.contraction._limit import check_size
from chainprob.contraction._node import filled
from chainprob.contraction._plan import Plan
from chainprob.contraction._quadratic import add_to_corner, eliminate_first, place, take
from chainprob.contraction._replay import replay
from chainprob.contraction._semirings import LOG, Semiring
from chainprob.contraction._steps import Context
from chainprob.contraction._tape import Operation
from chainprob.functions import plus
from chainprob.kernels import FLOAT64, Shape

_OWNER = "markov_product"


def chain_shape(trans: GaussianFactor, semiring: Semiring) -> Shape:
    if not semiring.is_additive:
        raise ValueError(f"{_OWNER}: Gaussian factors need the semiring 'log' or 'max'")
    if not trans.batch_shape or not trans.batch_shape[-1]:
        raise ValueError(
            f"{_OWNER}: trans must have batch shape (..., T) with T > 0, not {trans.batch_shape}"
        )
    if trans.size % 2:
        raise ValueError(
            f"{_OWNER}: trans must be over two states of equal size, not {trans.size} numbers"
        )
    return trans._packed.shape


def _exchange_columns(matrix: Variable) -> Variable:
    d = matrix.shape[-1] // 2
    return take(matrix, [range(2 * d + 1)], [range(d, 2 * d), range(d), range(2 * d, 2 * d + 1)])


def _compose(integrate: bool, complaint: str, a: Variable, b: Variable) -> Variable:
    """Eliminate ``y`` from a factor over ``(x, y)`` times one over ``(y, z)``."""
    d = a.shape[-1] // 2
    y, x, z, one = range(d), range(d, 2 * d), range(2 * d, 3 * d), range(3 * d, 3 * d + 1)
    whole = (3 * d + 1, 3 * d + 1)
    joint = plus(
        place(a, [x, y, one], [y, x, one], whole), place(b, [y, z, one], [z, y, one], whole)
    )
    return _exchange_columns(eliminate_first(joint, d, integrate, complaint))


def _run(plan: Plan, factors: Sequence[GaussianFactor], complaint: str) -> GaussianFactor:
    check_size(_OWNER, plan.largest)
    first = factors[0]._packed
    compose = functools.partial(_compose, plan.semiring is LOG, complaint)
    with chainer.using_device(first.device):
        inputs = [_exchange_columns(factor._packed) for factor in factors]
        (result,) = replay(plan, Context(first.xp, plan.semiring, FLOAT64), inputs, compose)
    return GaussianFactor._from_packed(_exchange_columns(result), factors[0].dtype)


class GaussianChain(Operation):
    def __init__(self, plan: Plan, trans: GaussianFactor) -> None:
        complaint = (
            f"{_OWNER}: the integral over a state diverges, because the factors on its two sides "
            "do not give it a positive definite precision"
        )
        super().__init__(plan.semiring, [trans], [trans], _run(plan, [trans], complaint))
        self.plan = plan

    def adjoints(self, seed: GaussianFactor, wanted: tuple[int, ...]) -> list[GaussianFactor]:
        complaint = (
            "AdjointTape.adjoint: the integral over the chain's other states diverges; "
            "does its first factor lack a prior?"
        )
        return [_run(self.plan.adjoint(wanted), [*self.operands, seed], complaint)]

    def constant(self, like: GaussianFactor, value: float) -> GaussianFactor:
        packed = like._packed
        flat = add_to_corner(filled(packed, 0), filled(packed, -2 * value, (1, 1)))
        return GaussianFactor._from_packed(flat, like.dtype)

    def variables(self, factor: GaussianFactor) -> Sequence[Variable]:
        return (factor._packed,)
