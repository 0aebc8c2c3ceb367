"""A record of contractions, which runs backward in their own semiring."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Sequence
from typing import Any

import chainer.functions as F
from chainer import Variable

from chainprob.contraction._node import execute, filled
from chainprob.contraction._plan import Builder, Plan
from chainprob.contraction._semirings import Semiring
from chainprob.kernels import Shape

_OWNER = "AdjointTape.adjoint"
_ACTIVE: contextvars.ContextVar[tuple[AdjointTape, ...]] = contextvars.ContextVar(
    "chainprob_tapes", default=()
)


class Operation:
    """One call on a tape. It holds on to its operands and result, so their ids stay unique.

    Args:
        given: The operands as the caller passed them.
        operands: The same, as the operation read them.
        result: A new object, never one of the operands.
    """

    def __init__(
        self, semiring: Semiring, given: Sequence[Any], operands: Sequence[Any], result: Any
    ) -> None:
        self.semiring, self.given, self.operands, self.result = semiring, given, operands, result

    def record(self) -> Any:
        """Put the operation on every open tape, and return its result."""
        for tape in _ACTIVE.get():
            tape._operations.append(self)
        return self.result

    def adjoints(self, seed: Any, wanted: tuple[int, ...]) -> Sequence[Any]:
        """The adjoints of the ``wanted`` operands, given the result's."""
        raise NotImplementedError

    def constant(self, like: Any, value: float) -> Any:
        """A factor that has ``value`` everywhere."""
        raise NotImplementedError

    def variables(self, factor: Any) -> Sequence[Variable]:
        """The Variables that a factor consists of."""
        raise NotImplementedError


@functools.lru_cache(maxsize=64)
def _sum_plan(semiring: Semiring, count: int, shape: Shape) -> Plan:
    builder = Builder(semiring)
    flat = builder.reshape(builder.input((count, *shape)), (count, math.prod(shape)))
    return Plan(builder, [builder.reshape(builder.sum(flat, [0]), shape)])


def _total(semiring: Semiring, terms: Sequence[Variable]) -> Variable:
    """The sum over a factor's uses. Only tables have several: no call takes two Gaussians."""
    if len({(term.dtype, term.device.name) for term in terms}) > 1:
        raise TypeError(f"{_OWNER}: one operand was used with several dtypes or devices")
    return execute(_OWNER, _sum_plan(semiring, len(terms), terms[0].shape), [F.stack(terms)])[0]


class TableOperation(Operation):
    """Runs a plan on tables. Operands beyond those ``given`` are the plan's own constants."""

    def __init__(
        self, owner: str, plan: Plan, given: Sequence[Any], operands: Sequence[Variable]
    ) -> None:
        super().__init__(plan.semiring, given, operands, execute(owner, plan, operands)[0])
        self.plan = plan

    def adjoints(self, seed: Variable, wanted: tuple[int, ...]) -> Sequence[Variable]:
        return execute(_OWNER, self.plan.adjoint(wanted), [*self.operands, seed])

    def constant(self, like: Variable, value: float) -> Variable:
        return filled(like, value)

    def variables(self, factor: Variable) -> Sequence[Variable]:
        return (factor,)


class AdjointTape:
    """Records calls of :func:`einsum` and :func:`markov_product`, to give their adjoints.

    An operand's adjoint is the semiring sum of all the other factors, in that operand's shape. The
    tape works under ``no_backprop_mode``, and otherwise its results are differentiable. It sees the
    calls of its own thread, and keeps their operands, uncopied, for as long as it lives.

    >>> from chainprob.contraction import AdjointTape, einsum
    >>> x, m = np.array([1.0, 2.0]), np.array([[1.0, 2.0], [3.0, 4.0]])
    >>> with AdjointTape() as tape:
    ...     y = einsum("a,ab->b", x, m, semiring="real")
    ...     total = einsum("b->", y, semiring="real")
    >>> tape.adjoint(total, [x, y])
    [variable([3., 7.]), variable([1., 1.])]
    """

    def __init__(self) -> None:
        self._operations: list[Operation] = []

    def __enter__(self) -> AdjointTape:
        if self in _ACTIVE.get():
            raise RuntimeError(
                "AdjointTape: this tape is already recording; open a new one to nest"
            )
        _ACTIVE.set((*_ACTIVE.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _ACTIVE.set(tuple(tape for tape in _ACTIVE.get() if tape is not self))

    def adjoint(self, output: Any, operands: Sequence[Any]) -> list[Any]:
        """Return the adjoint of each of ``operands``, with all of ``output``'s entries summed.

        Args:
            output: The result of a recorded call.
            operands: The very objects that recorded calls took or returned. One that was used
                several times gets the semiring sum over its uses. One that ``output`` was not
                computed from gets the semiring's zero.

        Raises:
            ValueError: If the tape never saw one of them, or the calls in between mix semirings or
                are joined by functions that the tape cannot record.
        """
        if not isinstance(operands, list | tuple):
            raise TypeError(f"{_OWNER}: operands must be a list, not {type(operands).__name__}")
        known = self._known(output, operands)
        last = known[id(output)][0]
        varying = {id(operand) for operand in operands}
        path = []
        for operation in self._operations:
            if any(id(x) in varying for x in operation.given):
                varying.add(id(operation.result))
                path.append(operation)
        self._check_for_gaps(last, path)

        terms = {id(output): [last.constant(output, last.semiring.one)]}

        def collect(key: int) -> Any:
            operation, factor = known[key]
            if key not in terms:
                return operation.constant(factor, last.semiring.zero)
            if len(terms[key]) > 1:
                terms[key] = [_total(last.semiring, terms[key])]
            return terms[key][0]

        for operation in reversed(path):
            if id(operation.result) not in terms:
                continue
            if operation.semiring is not last.semiring:
                raise ValueError(
                    f"{_OWNER}: the calls that lead to the output mix the semirings "
                    f"{operation.semiring.name!r} and {last.semiring.name!r}"
                )
            wanted = tuple(i for i, x in enumerate(operation.given) if id(x) in varying)
            found = operation.adjoints(collect(id(operation.result)), wanted)
            for index, adjoint in zip(wanted, found, strict=True):
                terms.setdefault(id(operation.given[index]), []).append(adjoint)
        return [collect(id(operand)) for operand in operands]

    def _known(self, output: Any, operands: Sequence[Any]) -> dict[int, tuple[Operation, Any]]:
        """Each recorded object's id, with the call that made or first took it, and its value."""
        known = {id(call.result): (call, call.result) for call in self._operations}
        if id(output) not in known:
            raise ValueError(
                f"{_OWNER}: output is not the result of a call that this tape recorded"
            )
        for operation in self._operations:
            for given, operand in zip(operation.given, operation.operands, strict=False):
                known.setdefault(id(given), (operation, operand))
        for index, operand in enumerate(operands):
            if id(operand) not in known:
                raise ValueError(
                    f"{_OWNER}: operands[{index}] was not passed to any call that this tape "
                    "recorded; pass the same object, not a copy or a view"
                )
        return known

    def _check_for_gaps(self, last: Operation, path: Sequence[Operation]) -> None:
        """Refuse a result on ``path`` that reaches ``last`` through Chainer's own functions."""
        makers = {id(operation.result): operation for operation in self._operations}
        reached, nodes = {id(last.result)}, []
        for operation in reversed(self._operations):
            if id(operation.result) in reached:
                for given, operand in zip(operation.given, operation.operands, strict=False):
                    reached.add(id(given))
                    if id(given) not in makers:
                        nodes += [x.node for x in operation.variables(operand)]
        results = {x.node for call in path for x in call.variables(call.result)}
        lowest, seen = min((node.rank for node in results), default=math.inf), set()
        while nodes:
            node = nodes.pop()
            if node in results:
                raise ValueError(
                    f"{_OWNER}: a recorded result reaches the output through a function that the "
                    "tape cannot record; join the calls with einsum or markov_product only"
                )
            creator = node.creator_node
            if creator is not None and creator not in seen and node.rank > lowest:
                seen.add(creator)
                nodes += creator.inputs
