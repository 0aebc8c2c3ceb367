"""Formulas: named compositions of operations, with their derivatives."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, overload

from chainprob.kernels import _expr as e
from chainprob.kernels._expr import Expr, Op, Operand, node, number

Body = Callable[..., Operand]
Partials = Callable[..., Any]


class Domain(Protocol):
    def holds(self, x: Any) -> Any: ...


class Formula(Op):
    """An elementwise function, written once for every backend. Made by :func:`formula`."""

    def __init__(
        self,
        body: Body,
        *,
        name: str | None = None,
        arguments: Sequence[str] | None = None,
        domain: Mapping[str, Domain] | None = None,
        float64: bool = False,
    ) -> None:
        super().__init__(name or body.__name__)
        self.__doc__ = body.__doc__
        self.arguments = tuple(
            inspect.signature(body).parameters if arguments is None else arguments
        )
        self.domain = dict(domain or {})
        self.float64 = float64
        self._body = body
        self._partials: Partials | None = None
        self._slopes: dict[int, Expr] = {}
        for argument in self.domain.keys() - self.arguments:
            raise TypeError(f"{self.name} has no argument {argument!r} to constrain")

    def partials(self, function: Partials) -> Partials:
        """Decorate a function that returns one hand-derived partial derivative per argument.

        For ``None`` in place of one, or with no such function, the body is differentiated.
        ``NotImplemented`` makes backward raise for that argument.
        """
        self._partials = function
        self._slopes.clear()
        return function

    def __call__(self, *args: Operand) -> Expr:
        if len(args) != len(self.arguments):
            raise TypeError(f"{self.name} takes {self.arguments}, not {len(args)} arguments")
        return node(self, *map(number, args))

    def expand(self, *args: Expr) -> Expr:
        """Return the value at ``args`` in terms of simpler operations."""
        return self._guard(self._body(*args), args)

    def slope(self, index: int, args: Sequence[Expr]) -> Expr:
        """Return the partial derivative by argument ``index``, at ``args``."""
        inputs = e.placeholders(len(args))
        if index not in self._slopes:
            self._slopes[index] = self._trace_slope(index, inputs)
        return e.substitute([self._slopes[index]], dict(zip(inputs, args, strict=True)))[0]

    def _trace_slope(self, index: int, inputs: Sequence[Expr]) -> Expr:
        declared = self._partials(*inputs) if self._partials else [None] * len(inputs)
        declared = declared if isinstance(declared, tuple | list) else (declared,)
        if len(declared) != len(inputs):
            raise TypeError(
                f"{self.name} takes {self.arguments}, but its partials give {len(declared)} values"
            )
        if declared[index] is NotImplemented:
            raise NotImplementedError(
                f"the derivative of {self.name} by {self.arguments[index]} is not implemented"
            )
        if declared[index] is None:
            return self._guard(derivative(number(self._body(*inputs)), inputs[index]), inputs)
        return self._guard(declared[index], inputs)

    def _guard(self, value: Operand, args: Sequence[Expr]) -> Expr:
        named = dict(zip(self.arguments, args, strict=True))
        checks = [domain.holds(named[name]) for name, domain in self.domain.items()]
        if not checks:
            return number(value)
        return rarely(~functools.reduce(Expr.__and__, checks), math.nan, value)


@overload
def formula(body: Body, /) -> Formula: ...
@overload
def formula(*, float64: bool = False, **domain: Domain) -> Callable[[Body], Formula]: ...
def formula(
    body: Body | None = None, /, *, float64: bool = False, **domain: Domain
) -> Formula | Callable[[Body], Formula]:
    """Decorate a function of numbers, written with operators and :mod:`chainprob.kernels.ops`.

    Args:
        float64: Compute in float64 whatever the dtype of the arrays.
        domain: A constraint for any argument. Outside it, value and gradients are NaN.
    """
    make = functools.partial(Formula, domain=domain, float64=float64)
    return make if body is None else make(body)


def where(test: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Choose elementwise. The branch not taken reaches neither the value nor any gradient."""
    a, b = number(if_true), number(if_false)
    return a if a is b else node(e.WHERE, e.condition(test), a, b)


def rarely(test: Expr, careful: Operand, ordinary: Operand) -> Expr:
    """The same as :func:`where`, but ``careful`` is skipped while no nearby element needs it."""
    a, b = number(careful), number(ordinary)
    return a if a is b else node(e.RARELY, e.condition(test), a, b)


def by_precision(single: Operand, double: Operand) -> Expr:
    """``single`` in a kernel that computes in float32, else ``double``."""
    a, b = number(single), number(double)
    return a if a is b else node(e.BY_PRECISION, a, b)


@formula
def weighted(weight: Expr, value: Expr) -> Expr:
    """``weight * value``, and 0 where the weight is 0, even if the value is infinite or NaN."""
    product = weight * value
    return rarely(product != product, where(weight == 0, 0, product), product)


@formula
def times(a: Expr, b: Expr) -> Expr:
    """``a * b``, and 0 where either is 0."""
    product = a * b
    return rarely(product != product, where((a == 0) | (b == 0), 0, product), product)


weighted.partials(lambda weight, value: (value, weight))
times.partials(lambda a, b: (b, a))

_PRIMITIVE_SLOPES: dict[Op, Callable[..., tuple[Operand, ...]]] = {
    e.ADD: lambda y, a, b: (1, 1),
    e.SUB: lambda y, a, b: (1, -1),
    e.MUL: lambda y, a, b: (b, a),
    e.DIV: lambda y, a, b: (1 / b, -(y / b)),
    e.NEG: lambda y, a: (-1,),
    e.ABS: lambda y, a: (where(a < 0, -1, a > 0),),
    e.SQRT: lambda y, a: (0.5 / y,),
    e.FLOOR: lambda y, a: (0,),
    e.FMA: lambda y, a, b, c: (b, a, 1),
}


def _chain(slope: Expr, tangent: Expr) -> Expr:
    if slope.is_constant(0):
        return slope
    # A density of 0 at an infinite argument must not turn into NaN.
    return slope * tangent if e.CONSTANT in (slope.op, tangent.op) else times(slope, tangent)


def derivative(root: Expr, variable: Expr) -> Expr:
    """Differentiate symbolically, in forward mode, so an untaken branch is never multiplied in."""
    zero = e.constant(0)
    tangents = {variable: e.constant(1)}
    for expr in e.schedule([root], tangents):
        incoming = [tangents[arg] for arg in expr.args]
        if expr.op.boolean or all(tangent is zero for tangent in incoming):
            tangents[expr] = zero
        elif expr.op is e.WHERE or expr.op is e.RARELY:
            tangents[expr] = (where if expr.op is e.WHERE else rarely)(expr.args[0], *incoming[1:])
        elif expr.op is e.BY_PRECISION:
            tangents[expr] = by_precision(*incoming)
        else:
            terms = (_chain(_slope(expr, i), t) for i, t in enumerate(incoming) if t is not zero)
            tangents[expr] = sum(terms, zero)
    return tangents[root]


def _slope(expr: Expr, index: int) -> Expr:
    if isinstance(expr.op, Formula):
        return expr.op.slope(index, expr.args)
    if expr.op not in _PRIMITIVE_SLOPES:
        raise NotImplementedError(f"the derivative of {expr.op.name} is not implemented")
    return number(_PRIMITIVE_SLOPES[expr.op](expr, *expr.args)[index])
