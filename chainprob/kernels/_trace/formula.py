"""Formulas: named compositions of operations, with their derivatives."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, overload

from chainprob.kernels._trace import expr as e
from chainprob.kernels._trace.expr import Expr, Op, Operand, node, number

Body = Callable[..., Operand]
Partials = Callable[..., Any]


class Domain(Protocol):
    discrete: bool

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
        relations: Sequence[Callable[..., Expr]] = (),
        float64: bool = False,
    ) -> None:
        super().__init__(name or body.__name__)
        self.__doc__ = body.__doc__
        self.arguments = tuple(
            inspect.signature(body).parameters if arguments is None else arguments
        )
        self.domain = dict(domain or {})
        self.relations, self.float64 = relations, float64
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
        args = list(map(in_float64, args)) if self.float64 else args  # so that the slope is too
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
        checks += [holds(named) for holds in self.relations]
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
        float64: Compute the value and its derivatives in float64, whatever the dtype of the arrays.
        domain: A constraint for any argument. Outside it, value and gradients are NaN.
    """
    make = functools.partial(Formula, domain=domain, float64=float64)
    return make if body is None else make(body)


@formula(float64=True)
def in_float64(x: Expr) -> Expr:
    """``x``. Any kernel that contains this computes in float64."""
    return x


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


@formula
def frozen(x: Expr) -> Expr:
    """``x``, as a constant that no gradient passes through."""
    return x


frozen.partials(lambda x: 0)
weighted.partials(lambda weight, value: (value, weight))
times.partials(lambda a, b: (b, a))

_PRIMITIVE_SLOPES: dict[Op, Callable[..., tuple[Operand, ...]]] = {
    e.ADD: lambda y, a, b: (1, 1),
    e.SUB: lambda y, a, b: (1, -1),
    e.MUL: lambda y, a, b: (b, a),
    e.DIV: lambda y, a, b: (1 / b, -(y * y if a.is_constant(1) else y / b)),
    e.NEG: lambda y, a: (-1,),
    e.ABS: lambda y, a: (where(a < 0, -1, a > 0),),
    e.SQRT: lambda y, a: (0.5 / y,),
    e.FLOOR: lambda y, a: (0,),
    e.FMA: lambda y, a, b, c: (b, a, 1),
}


def _chain(slope: Expr, tangent: Expr, *, guarded: bool) -> Expr:
    if slope.is_constant(0):
        return slope
    # A density of 0 at an infinite argument must not turn into NaN.
    plain = not guarded or e.CONSTANT in (slope.op, tangent.op)
    return slope * tangent if plain else times(slope, tangent)


def derivative(root: Expr, variable: Expr) -> Expr:
    """Differentiate symbolically, in forward mode, so an untaken branch is never multiplied in."""
    return _push_forward([root], {variable: e.constant(1)}, guarded=True)[0]


def _push_forward(roots: Sequence[Expr], seeds: dict[Expr, Expr], *, guarded: bool) -> list[Expr]:
    zero = e.constant(0)
    tangents = dict(seeds)
    for expr in e.schedule(roots, tangents, _differentiable_args):
        incoming = [tangents.get(arg, zero) for arg in expr.args]
        if expr.op.boolean or all(tangent is zero for tangent in incoming):
            tangents[expr] = zero
        elif expr.op is e.WHERE or expr.op is e.RARELY:
            tangents[expr] = (where if expr.op is e.WHERE else rarely)(expr.args[0], *incoming[1:])
        elif expr.op is e.BY_PRECISION:
            tangents[expr] = by_precision(*incoming)
        elif isinstance(expr.op, e.Loop):
            seeded = frozenset(i for i, tangent in enumerate(incoming) if tangent is not zero)
            loop, moving = _with_tangents(expr.op, seeded)
            tangents[expr] = node(loop, *expr.args, *(incoming[i] for i in moving), payload=moving)
        elif expr.op is e.ITEM:
            moving, size = incoming[0].payload, len(expr.args[0].args)
            index = size + moving.index(expr.payload) if expr.payload in moving else None
            tangents[expr] = zero if index is None else node(e.ITEM, incoming[0], payload=index)
        else:
            terms = [(_slope(expr, i), t) for i, t in enumerate(incoming) if t is not zero]
            tangents[expr] = sum((_chain(*term, guarded=guarded) for term in terms), zero)
    return [tangents[root] for root in roots]


def _differentiable_args(expr: Expr) -> Sequence[Expr]:
    return () if expr.op.boolean or expr.op is frozen else expr.args


def unconverged(term: Expr, total: Expr) -> Expr:
    """Whether a term still matters in the result's dtype. False for NaN."""
    eps = node(e.LIMIT, payload="eps")
    return abs(term) > where(eps > 1e-10, 1e-9, 1e-16) * abs(total)


@functools.cache
def _with_tangents(loop: e.Loop, seeded: frozenset[int]) -> tuple[e.Loop, tuple[int, ...]]:
    """Extend a loop to carry the derivative of each part of its state that can change."""
    size, moving = len(loop.state), tuple(sorted(seeded))
    while True:
        state = e.placeholders(size + len(moving))
        seeds = dict(zip([state[i] for i in moving], state[size:], strict=True))
        slopes = _push_forward(loop.updates, seeds, guarded=False)
        reached = {i for i, slope in enumerate(slopes) if not slope.is_constant(0)}
        if reached.issubset(moving):
            break
        moving = tuple(sorted(reached.union(moving)))
    slot = {index: size + position for position, index in enumerate(moving)}
    series = [(slot[term], slot[total]) for term, total in loop.series if term in slot]
    running = loop.running
    for term, total in series:  # a derivative can converge later than the value
        running |= unconverged(state[term], state[total])
    updates = [*loop.updates, *(slopes[i] for i in moving)]
    return e.Loop(updates, running, loop.cap, [*loop.series, *series], loop), moving


def _slope(expr: Expr, index: int) -> Expr:
    if isinstance(expr.op, Formula):
        return expr.op.slope(index, expr.args)
    if expr.op not in _PRIMITIVE_SLOPES:
        raise NotImplementedError(f"the derivative of {expr.op.name} is not implemented")
    return number(_PRIMITIVE_SLOPES[expr.op](expr, *expr.args)[index])
