"""Sum-products written as equations."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence

from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob.contraction._elimination import Names, cached_problem
from chainprob.contraction._limit import check_size
from chainprob.contraction._node import execute, filled
from chainprob.contraction._plan import Plan
from chainprob.contraction._semirings import semiring_named
from chainprob.contraction._tape import TableOperation

_WITHOUT_SPACES = str.maketrans("", "", string.whitespace)


def _letters(owner: str, text: str, where: str) -> Names:
    for letter in text:
        # Anything beyond ASCII passes: opt_einsum.get_symbol gives signs as well as letters.
        if letter.isascii() and not letter.isalpha():
            hint = "; name each axis, with no ellipsis" if letter == "." else ""
            raise ValueError(f"{owner}: {letter!r} in {where} is not a letter{hint}")
    return tuple(text)


@functools.lru_cache(maxsize=256)
def _parse(owner: str, equation: str, plates: str) -> tuple[tuple[Names, ...], Names, Names]:
    where = f"the equation {equation!r}"
    sides = equation.translate(_WITHOUT_SPACES).split("->")
    if len(sides) != 2:
        raise ValueError(f"{owner}: {where} must have exactly one '->'")
    if "," in sides[1]:
        raise ValueError(f"{owner}: {where} must have exactly one output")
    inputs = tuple(_letters(owner, term, where) for term in sides[0].split(","))
    output = _letters(owner, sides[1], where)
    plate_names = _letters(owner, plates.translate(_WITHOUT_SPACES), f"plates={plates!r}")
    for name in output:
        having = sum(name in term for term in inputs)
        if output.count(name) > 1:
            raise ValueError(f"{owner}: the output of {where} repeats {name!r}")
        if not having:
            raise ValueError(f"{owner}: the output of {where} has {name!r}, which no operand has")
        if name in plate_names and having < len(inputs):
            raise ValueError(
                f"{owner}: the output of {where} keeps the plate {name!r}, which not every "
                "operand has; for marginals inside a plate, use einsum_adjoint"
            )
    return inputs, output, plate_names


def _prepare(
    owner: str, equation: str, operands: Sequence[ArrayLike], plates: str, semiring: str
) -> tuple[Plan, list[Variable]]:
    for name, text in (("equation", equation), ("plates", plates)):
        if not isinstance(text, str):
            raise TypeError(f"{owner}: {name} must be a string, not {type(text).__name__}")
    ring = semiring_named(owner, semiring)
    inputs, output, plate_names = _parse(owner, equation, plates)
    if len(inputs) != len(operands):
        raise ValueError(
            f"{owner}: the equation {equation!r} names {len(inputs)} operands, "
            f"but {len(operands)} were given"
        )
    tables = _arrays.as_floats(owner, {f"operand {i}": x for i, x in enumerate(operands)})
    shapes = tuple(table.shape for table in tables)
    return cached_problem(owner, inputs, output, plate_names, shapes, ring).plan, tables


def einsum(
    equation: str, *operands: ArrayLike, plates: str = "", semiring: str = "log"
) -> Variable:
    """Multiply the operands and sum out every variable that the output lacks, in a semiring.

    Args:
        equation: Such as ``"ab,bc->ac"``. Any Unicode letter names an axis.
        operands: Variables, arrays, lists or numbers.
        plates: The letters of axes that are multiplied over. A summed variable is local to the
            plates that all of its operands have: there is one copy of it for each slice. An axis
            that the output keeps is neither summed nor multiplied over, and has no copies.
        semiring: ``"log"`` (logsumexp, +), ``"max"`` (max, +) or ``"real"`` (+, \\*).

    Raises:
        ValueError: If the equation is malformed, sizes disagree, the plates allow no
            polynomial-time order, or an intermediate would have more elements than
            ``chainer.config.chainprob_max_elements``.

    A coin is fair or shows heads 9 times in 10. The probability of three heads is:

    >>> from chainprob.contraction import einsum
    >>> prior, heads = np.log([0.5, 0.5]), np.log([[0.5] * 3, [0.9] * 3])
    >>> F.exp(einsum("c,ci->", prior, heads, plates="i"))
    variable(0.427)
    """
    plan, tables = _prepare("einsum", equation, operands, plates, semiring)
    return TableOperation("einsum", plan, operands, tables).record()


def einsum_adjoint(
    equation: str, *operands: ArrayLike, plates: str = "", semiring: str = "log"
) -> list[Variable]:
    """For each operand of :func:`einsum`, the semiring sum of all the other factors, in its shape.

    The other factors include the operand's own other plate slices. An adjoint times its operand
    is the unnormalised marginal (``"log"``, ``"real"``) or the max-marginal (``"max"``). Axes that
    the output keeps are summed. Each position counts as a factor of its own, even if an array
    is passed twice.

    >>> from chainprob.contraction import einsum_adjoint
    >>> einsum_adjoint("i->", np.array([-np.inf, 1, 2]), plates="i")
    [variable([  3., -inf, -inf])]
    """
    owner = "einsum_adjoint"
    plan, tables = _prepare(owner, equation, operands, plates, semiring)
    check_size(owner, plan.largest)
    seed = filled(tables[0], plan.semiring.one, plan.shapes[plan.outputs[0]])
    return list(execute(owner, plan.adjoint(tuple(range(len(tables)))), [*tables, seed]))
