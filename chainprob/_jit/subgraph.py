"""A stretch of ordinary Chainer code as one node, which a recording calls and does not follow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob._chainer_internals import configured, new_variable, settings
from chainprob._jit.nesting import template
from chainprob._jit.traced import Held, Traced
from chainprob._tracing import local


@dataclasses.dataclass
class Inner:
    """The graph of one call. Its inputs are leaves, so its gradients are partial derivatives."""

    inputs: list[Variable]
    outputs: list[Any]


class _Call:
    """Holds nothing of any one call, because every replay shares it."""

    def __init__(self, function: Callable[..., Any], wants_gradient: list[bool]) -> None:
        self.function, self.wants_gradient, self.config = function, wants_gradient, settings()
        self.rebuild: Any = None
        self.differentiable: list[bool | None] = []
        """For each output; None if it is a bare array."""

    def __call__(self, parent: Inner | None, arrays: Any, extras: Any) -> tuple[Inner, list[Any]]:
        # The graph outlives this step, and a replay reuses the memory of its operands.
        variables = list(map(new_variable, [x.copy() for x in arrays], self.wants_gradient))
        extras = [
            x.copy() if type(x) is np.ndarray and not x.flags.writeable else x for x in extras
        ]
        held = getattr(self.function, "parameters", [])  # which the function reaches by itself
        variables[len(variables) - len(held) :] = held
        with configured(self.config):
            result = self.function(parent, variables, extras)
        outputs, rebuild = template(result, lambda x: isinstance(x, Variable | np.ndarray))
        if self.rebuild is None:
            self.rebuild = rebuild
            self.differentiable = [getattr(y, "requires_grad", None) for y in outputs]
        inner = Inner((parent.inputs if parent else []) + variables, outputs)
        return inner, list(map(chainer.as_array, outputs))


class Subgraph(chainer.FunctionNode):
    """``function(parent, variables, extras)``. The first ``shared`` inputs are the parent's."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        extras: Sequence[Any] = (),
        parent: Any = None,
        shared: int = 0,
    ) -> None:
        self.name, self.function, self.extras = name, function, list(extras)
        self.parent, self.shared = parent, shared

    def result(self, inputs: Sequence[Variable]) -> Any:
        self.call = _Call(self.function, [x.requires_grad for x in inputs[self.shared :]])
        pairs = zip(self.apply(inputs), self.call.differentiable, strict=True)
        return self.call.rebuild(
            [
                y if flag else y.array if flag is None else new_variable(y.array, False)
                for y, flag in pairs
            ]
        )

    def forward(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        self.retain_inputs(tuple(range(len(arrays))))
        args = self.parent, arrays[self.shared :], self.extras
        if local.tape:
            self.inner, outputs = local.tape.python(self.name, self.call, args, {}, has_effect=True)
        else:
            self.inner, outputs = self.call(*args)
        return tuple(outputs)

    def backward(self, indexes: tuple[int, ...], upstream: Sequence[Any]) -> Sequence[Any]:
        present = [j for j, gradient in enumerate(upstream) if gradient is not None]
        if not present:
            return [None] * len(indexes)
        inputs = self.get_retained_inputs()
        pull = functools.partial(_pulled_back, indexes, present)
        node = Subgraph(f"{self.name} backward", pull, (), self.inner, len(inputs))
        return node.result([*inputs, *(upstream[j] for j in present)])


def gradients_of(
    outputs: Sequence[Variable], inputs: Sequence[Variable], upstream: Sequence[Variable]
) -> list[Variable | None]:
    """``chainer.grad``, for outputs that may repeat or be inputs too."""
    if not inputs:
        return []
    builds_graph = chainer.config.enable_backprop
    with chainer.force_backprop_mode():
        distinct = [F.identity(y) for y in outputs]
    return chainer.grad(distinct, list(inputs), list(upstream), enable_double_backprop=builds_graph)


def _pulled_back(wanted: Any, present: Any, inner: Inner, upstream: Any, _: Any) -> Any:
    outputs, inputs = [inner.outputs[j] for j in present], [inner.inputs[i] for i in wanted]
    return gradients_of(outputs, inputs, upstream)


def _is_leaf(x: Any) -> bool:
    return type(x) is Traced or isinstance(x, Variable | Held | np.random.Generator)


def in_python(tape: Any, name: str, function: Callable[..., Any], *args: Any) -> Any:
    """``function(*args)``, which every replay calls on a copy of ``args`` that holds its data."""
    leaves, build = template(args, _is_leaf)
    is_variable = [isinstance(x, Variable) for x in leaves]

    def call(_: Any, variables: Any, extras: Any) -> Any:
        queues = iter(extras), iter(variables)
        return function(*build([next(queues[flag]) for flag in is_variable]))

    links = template(args, lambda x: isinstance(x, chainer.Link))[0]
    held = list({id(p): p for link in links for p in link.params(include_uninit=False)}.values())
    call.parameters = held  # type: ignore[attr-defined]
    extras = [tape.generator(x) for x in leaves if not isinstance(x, Variable)]
    tape.outside.uses_global_state = True
    for x in extras:
        tape.may_update(x)
    return Subgraph(name, call, extras).result(
        [x for x in leaves if isinstance(x, Variable)] + held
    )


def _applied(node: Any, inputs: Sequence[Variable]) -> tuple[Any, dict[str, Any]]:
    """The outputs, and the arrays that the node has kept, such as a pooling's indexes."""
    given = {name for name, value in vars(node).items() if value is not None}
    outputs = node(*inputs) if isinstance(node, chainer.Function) else node.apply(inputs)
    kept = {k: x for k, x in vars(node).items() if k not in given and type(x) is np.ndarray}
    return outputs if isinstance(outputs, tuple) else (outputs,), kept


def apply_in_python(tape: Any, node: Any, inputs: Sequence[Any]) -> tuple[Variable, ...]:
    for array in template(node, lambda x: type(x) is np.ndarray)[0]:
        if array.flags.writeable:
            tape.outside.may_update(array)
    variables = list(map(chainer.as_variable, inputs))
    outputs, kept = in_python(tape, type(node).__name__, _applied, node, variables)
    vars(node).update(kept)
    return outputs
