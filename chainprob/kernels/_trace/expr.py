"""Traced values: the nodes of the graph that a formula builds when it is called."""

from __future__ import annotations

import numbers
import operator
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from chainprob.kernels._fork import new_lock

Operand: TypeAlias = "Expr | float"


class Op:
    """An operation that every backend knows how to run."""

    def __init__(self, name: str, *, boolean: bool = False) -> None:
        self.name = name
        self.boolean = boolean

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


INPUT, CONSTANT, LIMIT = Op("input"), Op("constant"), Op("limit")
ADD, SUB, MUL, DIV, NEG = Op("add"), Op("sub"), Op("mul"), Op("div"), Op("neg")
ABS, SQRT, FLOOR, FMA = Op("abs"), Op("sqrt"), Op("floor"), Op("fma")
LT, LE, EQ, NE, AND, OR, NOT = (
    Op(name, boolean=True) for name in ("lt", "le", "eq", "ne", "and", "or", "not")
)
WHERE, RARELY, BY_PRECISION = Op("where"), Op("rarely"), Op("by_precision")
ROW_SUM, ROW_MAX = Op("row_sum"), Op("row_max")
ITEM = Op("item")  # one part of a loop's final state, or one word of a random block
# Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011). Words are whole float64 numbers.
PHILOX = Op("philox")
PHILOX_ROUNDS, PHILOX_FACTORS, PHILOX_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
LIBM_SIN, LIBM_COS = Op("libm_sin"), Op("libm_cos")
# Bit manipulation, from which the CPU loops build exp and log.
POWER_OF_TWO, EXPONENT, MANTISSA = Op("power_of_two"), Op("exponent"), Op("mantissa")


class Expr:
    """A traced number or condition. Equal expressions are one object, so work is never repeated."""

    __slots__ = ("__weakref__", "args", "op", "payload")
    __array_ufunc__ = None  # NumPy functions must refuse these, and NumPy scalars defer to them
    op: Op
    args: tuple[Expr, ...]
    payload: Any

    __hash__ = object.__hash__

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no truth value: use ops.where instead of 'if', "
            "and &, |, ~ instead of 'and', 'or', 'not'"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("a traced value is not a Python number: use chainprob.kernels.ops on it")

    def __repr__(self) -> str:
        return f"<traced {self.op.name}>"

    def is_constant(self, value: float) -> bool:
        return self.op is CONSTANT and self.payload == value

    def __add__(self, other: Operand) -> Expr:
        a, b = number(self), number(other)
        return a if b.is_constant(0) else b if a.is_constant(0) else node(ADD, a, b)

    def __sub__(self, other: Operand) -> Expr:
        a, b = number(self), number(other)
        return a if b.is_constant(0) else -b if a.is_constant(0) else node(SUB, a, b)

    def __mul__(self, other: Operand) -> Expr:
        a, b = number(self), number(other)
        for factor, rest in ((a, b), (b, a)):
            if factor.is_constant(1):
                return rest
            if factor.is_constant(-1):
                return -rest
        return node(MUL, a, b)

    def __truediv__(self, other: Operand) -> Expr:
        a, b = number(self), number(other)
        return a if b.is_constant(1) else node(DIV, a, b)

    def __neg__(self) -> Expr:
        if self.op is CONSTANT:
            return constant(0.0 - self.payload)
        return self.args[0] if self.op is NEG else node(NEG, number(self))

    def __pow__(self, power: int) -> Expr:
        if isinstance(power, Expr) or power != int(power):
            raise TypeError("** takes a whole-number power: use ops.sqrt or ops.power")
        if power < 0:
            return 1 / self**-power
        if power <= 1:
            return number(self if power else 1)
        half = self ** (power // 2)
        return half * half * self ** (power % 2)

    def __radd__(self, other: float) -> Expr:
        return number(other) + self

    def __rsub__(self, other: float) -> Expr:
        return number(other) - self

    def __rmul__(self, other: float) -> Expr:
        return number(other) * self

    def __rtruediv__(self, other: float) -> Expr:
        return number(other) / self

    def __abs__(self) -> Expr:
        return node(ABS, number(self))

    def __lt__(self, other: Operand) -> Expr:
        return node(LT, number(self), number(other))

    def __le__(self, other: Operand) -> Expr:
        return node(LE, number(self), number(other))

    def __gt__(self, other: Operand) -> Expr:
        return node(LT, number(other), number(self))

    def __ge__(self, other: Operand) -> Expr:
        return node(LE, number(other), number(self))

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return node(EQ, number(self), number(other))

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return node(NE, number(self), number(other))

    def __and__(self, other: Expr) -> Expr:
        return node(AND, condition(self), condition(other))

    def __or__(self, other: Expr) -> Expr:
        return node(OR, condition(self), condition(other))

    def __invert__(self) -> Expr:
        return self.args[0] if self.op is NOT else node(NOT, condition(self))


class Loop(Op):
    """Replaces its arguments by ``updates`` while ``running`` holds, at most ``cap`` times.

    Both are written over placeholders for the arguments. ``series`` pairs the index of each term
    with that of its total. A loop that carries derivatives knows the ``parent`` that it extends.
    """

    def __init__(
        self,
        updates: Sequence[Expr],
        running: Expr,
        cap: int,
        series: Sequence[tuple[int, int]] = (),
        parent: Loop | None = None,
    ) -> None:
        super().__init__("loop")
        self.updates, self.running, self.cap = tuple(updates), running, cap
        self.series, self.parent = tuple(series), parent
        self.state = placeholders(len(updates))
        self.changing = [i for i, x in enumerate(self.state) if self.updates[i] is not x]


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning_lock = new_lock()


def node(op: Op, *args: Expr, payload: Any = None) -> Expr:
    # repr tells 0.0 from -0.0, and makes NaN equal itself.
    key = (op, repr(payload) if op is CONSTANT else payload, *map(id, args))
    with _interning_lock:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Expr()
            found.op, found.args, found.payload = op, args, payload
        return found


def constant(value: float) -> Expr:
    return node(CONSTANT, payload=float(value))


def placeholders(count: int) -> list[Expr]:
    return [node(INPUT, payload=index) for index in range(count)]


def number(value: Operand) -> Expr:
    """Return ``value`` as a traced number; a condition counts as 0 or 1."""
    if isinstance(value, Expr):
        return node(WHERE, value, constant(1), constant(0)) if value.op.boolean else value
    if isinstance(value, numbers.Real):
        return constant(value)
    raise TypeError(
        f"a formula works on traced values and Python numbers, not {type(value).__name__}: "
        "pass arrays as its arguments, through chainprob.functions.elementwise"
    )


def condition(value: Expr) -> Expr:
    if not (isinstance(value, Expr) and value.op.boolean):
        raise TypeError(f"expected a traced comparison such as x > 0, not {value!r}")
    return value


def schedule(
    roots: Iterable[Expr],
    known: Container[Expr] = (),
    needs: Callable[[Expr], Sequence[Expr]] = operator.attrgetter("args"),
) -> list[Expr]:
    """List what ``roots`` need and is not ``known``, each after its arguments."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for expr in pending[-1]:
            if expr not in seen and expr not in known:
                seen.add(expr)
                path.append(expr)
                pending.append(iter(needs(expr)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def eager_args(expr: Expr) -> Sequence[Expr]:
    """The arguments to compute up front: the rare branch waits until an element needs it."""
    return expr.args[::2] if expr.op is RARELY else expr.args


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    if all(old is new for old, new in replacements.items()):
        return list(roots)
    new = dict(replacements)
    for expr in schedule(roots, new):
        new[expr] = node(expr.op, *[new[arg] for arg in expr.args], payload=expr.payload)
    return [new[root] for root in roots]
