"""``jit`` and ``jit_value_and_grad``."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob._arrays import type_name
from chainprob._chainer_internals import QuickNode, array_of, configured, new_variable, setting
from chainprob._jit import outside
from chainprob._jit.arguments import inputs_in
from chainprob._jit.nesting import template
from chainprob._jit.recorder import Recorder, Replay
from chainprob._jit.recording import Collector, Pattern, is_result
from chainprob._jit.subgraph import Inner, Subgraph, gradients_of

_MOST_PATTERNS = 4


class Jit(QuickNode):
    """One replay, whose frame it keeps for as long as a backward pass may need it."""

    def __init__(self, function: Callable[..., Any], replay: Replay, arrays: Sequence[Any]) -> None:
        self.function, self.replay, self.arrays = function, replay, tuple(arrays)

    def __del__(self) -> None:
        self.replay.recording.plan.give_back(self.replay.frame)

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        self.retain_inputs(tuple(range(len(inputs))))
        return self.arrays

    def backward(self, indexes: tuple[int, ...], upstream: Sequence[Any]) -> Sequence[Any]:
        recording, paths = self.replay.recording, self.replay.paths
        pairs = zip(recording.differentiable, upstream, strict=True)
        given = {index: gradient for index, gradient in pairs if gradient is not None}
        pattern = tuple(given)
        if not given:
            return [None] * len(indexes)
        if not setting("enable_backprop"):
            if pattern in recording.backward:
                if (found := self._replayed(pattern, list(given.values()))) is not None:
                    return [found[index] for index in indexes]
            elif pattern not in paths.patterns and len(paths.patterns) < _MOST_PATTERNS:
                paths.patterns, paths.recordings, paths.attempts = [*paths.patterns, pattern], [], 0
        return self._eagerly(indexes, given)

    def _replayed(self, pattern: Pattern, upstream: list[Variable]) -> list[Any] | None:
        recording, slots = self.replay.recording, self.replay.slots.copy()
        (phase, is_reached), plan = recording.backward[pattern], recording.plan
        for slot, gradient in zip(plan.input_slots[phase - 1], upstream, strict=True):
            array = array_of(gradient)
            slots[slot] = array if array.flags.carray else np.require(array, None, ["C", "A"])
        layouts = [(array_of(gradient).shape, array_of(gradient).dtype) for gradient in upstream]
        if layouts != recording.upstream_layouts[phase - 1]:
            return None
        if (arrays := plan.run(self.replay.frame, phase, slots)) is None:
            return None
        found = iter(arrays)
        return [new_variable(next(found), False) if flag else None for flag in is_reached]

    def _eagerly(self, indexes: tuple[int, ...], upstream: dict[int, Variable]) -> Sequence[Any]:
        """Run the function again, on the same draws, for a gradient that has a graph."""
        inputs, count = self.get_retained_inputs(), len(self.replay.arguments.variables)
        reached = list(inputs[count:])
        again = functools.partial(_again, self.function, self.replay, indexes, list(upstream))
        node = Subgraph("Jit backward", again, (), Inner(reached, []), len(reached))
        return node.result([*reached, *inputs[:count], *upstream.values()])


def _again(
    function: Any, replay: Replay, wanted: Any, present: Any, parent: Inner, variables: Any, _: Any
) -> Any:
    recording, arguments = replay.recording, replay.arguments
    count = len(arguments.variables)
    own = dict(zip(arguments.variables, variables, strict=False))
    inputs = (
        own[index] if index in own else restore(x)
        for index, (restore, x) in enumerate(zip(recording.as_given, arguments.inputs, strict=True))
    )
    args, named = recording.rebuild_arguments(inputs)
    now = outside.state_like(replay.state)
    outside.restore(replay.state)
    try:
        with configured(recording.config), Collector(), np.errstate(all="ignore"):
            results, _ = template(function(*args, **named), is_result)
    finally:
        outside.restore(now)
    leaves = variables[:count] + parent.inputs
    outputs = [results[index] for index in present]
    return gradients_of(outputs, [leaves[index] for index in wanted], variables[count:])


class Function(Recorder):
    def __init__(self, function: Callable[..., Any], caller: str = "jit") -> None:
        super().__init__(function, caller)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _first_patterns(self) -> list[Pattern | None]:
        return [None] if setting("enable_backprop") else []

    def _returned(self, replay: Replay) -> Any:
        recording = replay.recording
        if not recording.backward:
            return super()._returned(replay)
        arrays = [replay.results[index] for index in recording.differentiable]
        leaves = recording.finished(replay.results)
        inputs = [*replay.arguments.variables.values(), *recording.outside.variables]
        outputs = Jit(self._function, replay._replace(results=[]), arrays).apply(inputs)
        for index, output in zip(recording.differentiable, outputs, strict=True):
            leaves[index] = output
        return recording.rebuild(leaves)


def jit(f: Callable[..., Any]) -> Any:
    """Record ``f`` on its first call, and replay it as machine code from then on.

    Args:
        f: Ordinary define-by-run code. It takes any nesting of arrays, Variables, numbers, Links
            and Generators. :doc:`/jit` says what it may do.

    Returns:
        A function with the same arguments and results, whose Variables come from one node. Its
        ``explain()`` prints the kernels, and what stayed in Python.

    Raises:
        JitError: From the call, if ``f`` takes a value out of the graph.
    """
    return Function(f)


def scalar_loss(caller: str, value: Any) -> Variable:
    if not isinstance(value, Variable):
        raise TypeError(f"{caller}: f must return a Variable, not {type_name(value.__class__)}")
    if value.size != 1 or value.dtype.kind != "f":
        raise ValueError(
            f"{caller}: f must return one float, not {value.dtype} of shape {value.shape}"
        )
    return value


def gradients_of_loss(loss: Variable, inputs: Sequence[Variable]) -> list[Any]:
    with chainer.no_backprop_mode():
        seed = new_variable(loss.xp.ones(loss.shape, loss.dtype), False)
        return [g if g is None else g.array for g in gradients_of([loss], inputs, [seed])]


def _mapped(value: Any, leaf: Callable[[Any], Any], link: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        new = value.copy()
        new.update({name: _mapped(item, leaf, link) for name, item in value.items()})
        return new
    if isinstance(value, tuple | list):
        make = getattr(type(value), "_make", type(value))
        return make([_mapped(item, leaf, link) for item in value])
    return link(value) if isinstance(value, chainer.Link) else leaf(value)


def _as_leaf(value: Any) -> Variable:
    array = chainer.as_array(value)
    if isinstance(array, np.floating):
        array = np.asarray(array)
    elif isinstance(array, numbers.Real):
        array = np.asarray(array, chainer.get_dtype())
    if not isinstance(array, chainer.get_array_types()) or array.dtype.kind != "f":
        found = getattr(array, "dtype", type_name(type(array)))
        raise TypeError(f"jit_value_and_grad: params must hold floats or Links, not {found}")
    return Variable(array)


class ValueAndGrad(Recorder):
    def __init__(self, function: Callable[..., Any], caller: str = "jit_value_and_grad") -> None:
        super().__init__(function, caller)

    def _traced(self, params: Any, /, *args: Any, **named: Any) -> Any:
        variables = _mapped(params, _as_leaf, lambda link: link)
        with chainer.force_backprop_mode():
            return scalar_loss(self._caller, self._function(variables, *args, **named)), variables

    def _finish(self, run: Any) -> Any:
        return self._with_gradients(*run.result)

    def _eagerly(self, *args: Any, **named: Any) -> Any:
        return self._with_gradients(*self._traced(*args, **named))

    @staticmethod
    def _with_gradients(value: Variable, variables: Any) -> Any:
        def by_name(link: chainer.Link) -> dict[str, Variable]:
            return dict(sorted(link.namedparams(include_uninit=False)))

        leaves = _mapped(variables, lambda x: x, by_name)
        inputs = list(inputs_in(leaves))
        found = zip(inputs, gradients_of_loss(value, inputs), strict=True)
        arrays = (x.xp.zeros_like(x.array) if g is None else g.copy() for x, g in found)
        return value.array, _mapped(leaves, lambda _: next(arrays), by_name)


def jit_value_and_grad(f: Callable[..., Any]) -> Any:
    """Record a scalar function together with its gradient.

    Args:
        f: Gets ``params`` with a Variable in place of each array or number, then the other
            arguments, and returns a Variable that holds one float.

    Returns:
        ``g(params, *args)``, which returns the value and the gradients as arrays. The gradients
        are nested like ``params``; a Link's are a dict by parameter name. No ``grad`` changes.
    """
    return ValueAndGrad(f)
