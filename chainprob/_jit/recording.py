"""Make one recording of a function: run it on stand-ins, and compile what it did."""

from __future__ import annotations

import copy
import dataclasses
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob._chainer_internals import new_variable, settings
from chainprob._jit import escapes, patches
from chainprob._jit.arguments import inputs_in, rebuilder
from chainprob._jit.escapes import JitError
from chainprob._jit.graph import Python, Value
from chainprob._jit.nesting import template
from chainprob._jit.outside import Outside
from chainprob._jit.patches import RunsEagerly
from chainprob._jit.plan import Plan
from chainprob._jit.subgraph import Subgraph, gradients_of
from chainprob._jit.tape import Tape
from chainprob._jit.traced import Traced, as_kind, is_traced
from chainprob._tracing import Unrecordable, recording

_MOST_IN_PYTHON = 32
_MOST_RUNS = 3

Pattern = tuple[int, ...]
"""The results that get an upstream gradient."""


class Collector(chainer.Reporter):
    """Keeps what is reported, to whichever observer."""

    def __init__(self) -> None:
        super().__init__()
        self.reports: list[tuple[dict[str, Any], Any]] = []

    def report(self, values: dict[str, Any], observer: Any = None) -> None:
        detached = {k: copy.copy(x) if isinstance(x, Variable) else x for k, x in values.items()}
        self.reports.append((detached, observer))


@dataclasses.dataclass
class Run:
    """One call on stand-ins."""

    tape: Tape
    result: Any
    reports: list[tuple[dict[str, Any], Any]]
    arguments: list[Any]

    def differentiable_inputs(self) -> list[Variable]:
        given = [x for x in self.arguments if isinstance(x, Variable) and x.requires_grad]
        return given + self.tape.outside.variables


def is_result(x: Any) -> bool:
    return is_traced(x) or isinstance(x, Variable | np.ndarray)


def _maker(leaf: Any) -> Callable[[np.ndarray], Any] | None:
    """What turns an array into a result like ``leaf``, unless it is one already."""
    if isinstance(leaf, Variable):
        wants_gradient = leaf.requires_grad
        return lambda array: new_variable(array, wants_gradient)
    kind = leaf.__class__
    return None if kind in (np.ndarray, np.random.Generator) else lambda array: as_kind(kind, array)


def _unchanged(x: Any) -> Any:
    return x


class Recording:
    """``patterns`` asks for backward passes: None stands for every differentiable result."""

    def __init__(
        self, run: Run, rebuild_arguments: Any, patterns: Sequence[Pattern | None]
    ) -> None:
        tape = run.tape
        self.outside, self.config, self.rebuild_arguments = (
            tape.outside,
            settings(),
            rebuild_arguments,
        )
        leaves, self.rebuild = template(run.result, is_result)
        reported, self._rebuild_reports = template(run.reports, is_result)
        self.count, self.has_reports = len(leaves), bool(run.reports)
        self._makers = [(i, make) for i, x in enumerate(leaves + reported) if (make := _maker(x))]
        self.results = [[tape.view(chainer.as_array(x)) for x in leaves + reported]]
        self.differentiable = [
            i
            for i, y in enumerate(leaves)
            if getattr(y, "requires_grad", 0) and y.dtype.kind == "f"
        ]
        self.backward: dict[Pattern, tuple[int, list[bool]]] = {}
        """For each pattern, its phase and which inputs get a gradient."""
        self.upstream: list[list[Value]] = []
        self.upstream_layouts: list[list[tuple[Any, ...]]] = []
        self.as_given = [_maker(x) or _unchanged for x in run.arguments]
        if self.differentiable and run.differentiable_inputs():
            every = tuple(self.differentiable)
            for pattern in dict.fromkeys(every if x is None else x for x in patterns):
                if set(pattern) <= set(every):
                    self._add_backward(run, pattern, [leaves[i] for i in pattern])

    def _add_backward(self, run: Run, pattern: Pattern, outputs: list[Variable]) -> None:
        tape, phase = run.tape, len(self.results)
        tape.graph.phase = phase
        seeds = [tape.input((phase, i), np.ones(y.shape, y.dtype)) for i, y in enumerate(outputs)]
        with chainer.no_backprop_mode():
            upstream = [new_variable(seed, False) for seed in seeds]
            gradients = gradients_of(outputs, run.differentiable_inputs(), upstream)
        self.upstream.append([tape.view(seed).value for seed in seeds])
        self.upstream_layouts.append([(y.shape, y.dtype) for y in outputs])
        self.results.append([tape.view(g.array) for g in gradients if g is not None])
        self.backward[pattern] = phase, [g is not None for g in gradients]

    def compile(self, tape: Tape, argument_count: int) -> None:
        keys = [("argument", i) for i in range(argument_count)] + self.outside.keys()
        inputs = [_value_of(tape.inputs.get(key)) for key in keys]
        self.plan = Plan(tape.graph, inputs, self.upstream, self.results)
        scheduled = [op for phase in self.plan.phases for op in phase]
        read = {value for op in scheduled if not isinstance(op, Python) for value in op.needs}
        if read & tape.updated:
            raise RunsEagerly("it computes with a persistent array that a node also updates")
        self.has_effects = any(isinstance(op, Python) and op.has_effect for op in scheduled)
        self.outside.settle()

    def finished(self, arrays: list[Any]) -> list[Any]:
        """The leaves of the result, from the first phase's arrays. This also makes the reports."""
        for index, make in self._makers:
            arrays[index] = make(arrays[index])
        if self.has_reports:
            for values, observer in self._rebuild_reports(arrays[self.count :]):
                chainer.report(values, observer)
        return arrays


def _value_of(stand_in: Any) -> Value | None:
    if stand_in is None:
        return None
    storage = stand_in._storage if type(stand_in) is Traced else None
    return stand_in._value if storage is None else storage.value


def _run(function: Any, call: tuple[Any, Any], tape: Tape) -> Run:
    def stand_in(index: int, given: Any) -> Any:
        if not isinstance(given, Variable):
            return tape.input(("argument", index), given)
        array = tape.input(("argument", index), chainer.as_array(given))
        return new_variable(array, given.requires_grad)

    given = list(inputs_in(call))
    for rng in (x for x in given if isinstance(x, np.random.Generator)):
        tape.outside.note_first_state(rng)
    arguments = [stand_in(index, x) for index, x in enumerate(given)]
    args, named = rebuilder(call)(iter(arguments))
    collector = Collector()
    with collector, recording(tape):
        return Run(tape, function(*args, **named), collector.reports, arguments)


def _repeats(first: Tape, second: Tape) -> bool:
    """Whether two runs did the same. If so, they must also have frozen the same numbers."""
    if [op.label for op in first.graph.ops] != [op.label for op in second.graph.ops]:
        return False
    if len(first.constants) != len(second.constants):
        return False
    for (line, before), (_, after) in zip(first.constants, second.constants, strict=True):
        if before != after:
            what = "this uses a value that differs from call to call, and is no argument"
            raise escapes.error(what, "changing", line)
    if first.inputs.keys() != second.inputs.keys():
        raise RunsEagerly("it makes a new Generator or Parameter in each call")
    return True


def _culprits(error: BaseException) -> Iterator[Any]:
    """The nodes, and public methods of distributions or transforms, that ran: innermost first."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        if code is patches.APPLY:
            owner = frame.f_locals["node"]
        is_node = isinstance(owner, chainer.FunctionNode | chainer.Function)
        if is_node and not isinstance(owner, Subgraph):
            yield type(patches.node_behind(owner))
        is_ours = isinstance(owner, chainer.Distribution) or hasattr(type(owner), "codomain")
        if is_ours and escapes.is_in(frame, escapes.LIBRARIES) and (found := _method(owner, frame)):
            yield found


def _runs(function: types.FunctionType, frame: types.FrameType) -> bool:
    """Methods that come from one factory differ only in what they close over."""
    if function.__code__ is not frame.f_code:
        return False
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return all(frame.f_locals.get(name) is cell.cell_contents for name, cell in cells)


def _method(owner: Any, frame: types.FrameType) -> tuple[type, str] | None:
    for base in type(owner).__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            while isinstance(function, types.FunctionType) and not name.startswith("_"):
                if _runs(function, frame):
                    return base, name
                function = getattr(function, "__wrapped__", None)
    return None


def _attempt(
    function: Any, call: Any, finish: Any, patterns: Any, in_python: set[Any]
) -> tuple[Recording, Run]:
    outside = Outside()
    outside.note_first_state(np.random)
    try:
        with patches.installed([x for x in in_python if isinstance(x, tuple)]):
            # A second run shows what the first kept, and what changes by itself.
            run = _run(function, call, Tape(outside, in_python))
            for _ in range(1, _MOST_RUNS):
                outside.repeat_draws()
                first, run = run.tape, _run(function, call, Tape(outside, in_python))
                if _repeats(first, run.tape):
                    break
            with recording(run.tape):
                run.result = finish(run)
                return Recording(run, rebuilder(call), patterns), run
    finally:
        outside.rewind()


def record(
    function: Callable[..., Any],
    call: tuple[tuple[Any, ...], dict[str, Any]],
    finish: Callable[[Run], Any],
    patterns: Sequence[Pattern | None],
) -> Recording:
    """``finish`` gives what is to be returned, and may add to the tape. Nothing else changes."""
    in_python: set[Any] = set()
    while True:
        try:
            found, run = _attempt(function, call, finish, patterns, in_python)
            break
        except JitError as error:
            raise escapes.with_line(error) from None
        except (Unrecordable, Exception) as error:
            # If the function itself is at fault, the eager call will say so.
            culprit = next((x for x in _culprits(error) if x not in in_python), None)
            if not culprit or len(in_python) == _MOST_IN_PYTHON:
                reason = error if isinstance(error, Unrecordable) else repr(error)
                raise RunsEagerly(f"part of it cannot be recorded: {reason}") from error
            in_python.add(culprit)
    found.compile(run.tape, len(run.arguments))
    return found
