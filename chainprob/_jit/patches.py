"""The entry points of Chainer and NumPy that are wrapped while some thread is recording.

Each wrapper is ``rule(tape, original, *args)``, and other threads go straight to the original.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import numpy as np
from chainer import Variable
from chainer.functions.connection.embed_id import EmbedIDGrad
from chainer.functions.util.forget import Forget

from chainprob._chainer_internals import Private, array_of, persistent_names, slot_of
from chainprob._jit import escapes, subgraph
from chainprob._jit.nesting import template
from chainprob._jit.traced import Traced, is_traced, varies
from chainprob._tracing import Unrecordable, local, paused
from chainprob.kernels import buffers, new_lock

Target = tuple[Any, str]

_STATELESS = """activation array evaluation loss math noise rnn connection.linear
    connection.embed_id normalization.l2_normalization normalization.layer_normalization"""
_FOLLOWED = ("chainprob.", *(f"chainer.functions.{name}." for name in _STATELESS.split()))
"""Nodes from here keep no state between calls, so their NumPy calls say all that they do."""

_MOST_OPS = 2000  # in one node; more come from a loop over the data
_NOT_DRAWS = {"RandomState", "get_state", "get_bit_generator", "set_bit_generator"}


class RunsEagerly(BaseException):
    """No recording can be made. ``for_now`` if a later call may do better."""

    def __init__(self, reason: str, *, for_now: bool = False, is_expected: bool = False) -> None:
        super().__init__(reason)
        self.for_now, self.is_expected = for_now, is_expected or for_now


def _require_numpy(array: Any) -> None:
    if array is not None and type(array) not in (np.ndarray, Traced):
        raise RunsEagerly("its arrays are not NumPy's", is_expected=True)


def node_behind(node: Any) -> Any:
    return node.function if isinstance(node, chainer.FunctionAdapter) else node


def _apply(tape: Any, original: Any, node: Any, inputs: Any) -> Any:
    own = node_behind(node)
    if isinstance(node, Forget):  # it reaches Parameters that are not its inputs
        outputs = node.func(*map(chainer.as_variable, inputs))
        return outputs if isinstance(outputs, tuple) else (outputs,)
    if isinstance(node, subgraph.Subgraph):
        return original(node, inputs)
    for x in inputs:
        if isinstance(x, Variable | chainer.backends.cuda.ndarray):
            _require_numpy(x.raw_array if isinstance(x, Variable) else x)
    if type(own) in tape.in_python or not f"{type(own).__module__}.".startswith(_FOLLOWED):
        return subgraph.apply_in_python(tape, own, inputs)
    outer, tape.node, count = tape.node, type(own).__name__, len(tape.graph.ops)
    outputs = original(node, inputs)
    if len(tape.graph.ops) > count + _MOST_OPS:
        raise Unrecordable("it loops over its data")
    tape.node = outer
    return outputs


APPLY = _apply.__code__


def _node_inputs(tape: Any, original: Any, inputs: Any) -> Any:
    """Constants get stand-ins too, so that they can be indexed by what varies."""
    arrays = (x.raw_array if isinstance(x, Variable) else x for x in inputs)
    return False, tuple(Traced(x, None) if type(x) is np.ndarray else x for x in arrays)


def _is_outside(tape: Any, x: Variable) -> bool:
    is_input = x.requires_grad or isinstance(x, chainer.Parameter)
    return is_input and id(slot_of(x)) not in tape.made and not is_traced(array_of(x))


def _raw_array(tape: Any, original: Any, x: Variable) -> Any:
    array = original(x)
    if array is None or not _is_outside(tape, x):
        return array
    _require_numpy(array)
    if x.creator_node is not None:
        raise RunsEagerly("it closes over the result of another computation: pass that in")
    return tape.input(tape.outside.variable(x), array)


def _new_variable(tape: Any, original: Any, x: Variable, *args: Any) -> None:
    with paused():
        original(x, *args)
    tape.made[id(slot_of(x))] = slot_of(x)


def _retain_data(tape: Any, original: Any, node: Any) -> None:
    """A Parameter's node outlives the recording, and must not keep a stand-in."""
    node.data = array_of(node.get_variable())


def _refused_outside(what: str) -> Any:
    def rule(tape: Any, original: Any, x: Variable, *args: Any, **named: Any) -> Any:
        if _is_outside(tape, x):
            escapes.refuse(what, "write")
        return original(x, *args, **named)

    return rule


def _backward(tape: Any, original: Any, *args: Any, **named: Any) -> None:
    escapes.refuse("backward() would leave gradients outside the graph", "backward")


def _initialise(tape: Any, original: Any, *args: Any, **named: Any) -> None:
    raise RunsEagerly("it makes Parameters", for_now=True)


def _link_attribute(tape: Any, original: Any, link: Any, name: str) -> Any:
    value = original(link, name)
    if name.startswith("_") or Private.PERSISTENT not in (own := original(link, "__dict__")):
        return value
    tape.outside.links[id(link)] = link
    if name in persistent_names(link) and isinstance(value, chainer.get_array_types()):
        _require_numpy(value)
        if not (value.flags.c_contiguous and value.flags.aligned):
            raise RunsEagerly(f"the persistent array {name} is not contiguous")
        return tape.input(tape.outside.persistent(own, name), value)
    return value


def _set_link_attribute(tape: Any, original: Any, link: Any, name: str, value: Any) -> None:
    own = vars(link)
    if Private.PERSISTENT in own and name in persistent_names(link):
        if own[name] is None:
            raise RunsEagerly("it makes persistent arrays", for_now=True)
        escapes.refuse(f"this replaces the persistent value {name}", "write")
    tape.outside.note_attribute(link, name)
    original(link, name, value)


def _constant_like(tape: Any, original: Any, x: Any, value: Any) -> Any:
    return np.asarray(value, x.dtype)[()] if is_traced(value) else original(x, value)


def _label_of(tape: Any, original: Any, value: Any) -> Any:
    return "_" if is_traced(value) else original(value)


def _embedding_gradient(tape: Any, original: Any, node: Any, inputs: Any) -> Any:
    node.retain_inputs((0,))
    labels, upstream = inputs
    if node.ignore_label is not None:
        is_ignored = labels == node.ignore_label
        labels = np.where(is_ignored, 0, labels)
        upstream = np.where(is_ignored[..., None], 0, upstream)
    gradient = tape.blank(np.zeros(node.w_shape, upstream.dtype))
    np.add.at(gradient, labels, upstream)
    return (gradient,)


def _called_from(packages: tuple[str, ...]) -> bool:
    return escapes.is_in(sys._getframe(3), packages)  # past this, the rule and the wrapper


def _conversion(tape: Any, original: Any, *args: Any, **named: Any) -> Any:
    first = args[0] if args else None
    if is_traced(first) or (type(first) in (list, tuple) and template(first, is_traced)[0]):
        return tape.call(original.__name__, original, args, named)
    return original(*args, **named)


def _take(tape: Any, original: Any, *args: Any, **named: Any) -> Any:
    """NumPy would ask only the first argument whether it wants to take over."""
    return (
        tape.call("take", original, args, named)
        if any(map(varies, args))
        else original(*args, **named)
    )


def _creation(tape: Any, original: Any, *args: Any, **named: Any) -> Any:
    """The library may go on to fill a new array with what varies."""
    if original.__name__ == "full" and len(args) > 1 and varies(args[1]):
        return np.broadcast_to(np.asarray(args[1], *args[2:], **named), args[0]).copy()
    array = original(*args, **named)
    is_library = _called_from(("chainprob.", "chainer.functions."))
    if is_library and not _called_from(("chainprob._jit.", "chainprob.kernels._")):
        return tape.blank(array)
    return array


def _draw(tape: Any, original: Any, *args: Any, **named: Any) -> Any:
    tape.outside.uses_global_state = True
    return tape.draw(original.__name__, original, *args, **named)


def _method_in_python(target: Target, tape: Any, original: Any, *args: Any, **named: Any) -> Any:
    if target not in tape.in_python:
        return original(*args, **named)
    name = f"{type(args[0]).__name__}.{target[1]}"
    return subgraph.in_python(tape, name, lambda a, k: original(*a, **k), args, named)


_RULES: dict[Target, Callable[..., Any]] = {
    (chainer.FunctionNode, "apply"): _apply,
    Private.NODE_INPUTS: _node_inputs,
    (Variable, "raw_array"): _raw_array,
    Private.NEW_VARIABLE: _new_variable,
    Private.SET_ARRAY: _refused_outside("this replaces a Parameter's array"),
    Private.GET_GRADIENT: _refused_outside("this reads a gradient from an earlier step"),
    **dict.fromkeys(Private.SET_GRADIENT, _refused_outside("it sets a Parameter's gradient")),
    (Variable, "backward"): _backward,
    (chainer, "backward"): _backward,
    (chainer.variable.VariableNode, "retain_data"): _retain_data,
    (chainer.Parameter, "__init__"): _initialise,
    (chainer.Parameter, "initialize"): _initialise,
    (chainer.Link, "__getattribute__"): _link_attribute,
    (chainer.Link, "__setattr__"): _set_link_attribute,
    Private.CAST_CONSTANT: _constant_like,
    Private.LABEL_CONSTANT: _label_of,
    (np, "take"): _take,
    (EmbedIDGrad, "forward"): _embedding_gradient,
    **{
        (np, name): _conversion
        for name in "array asarray asanyarray ascontiguousarray require".split()
    },
    **{(np, name): _creation for name in "empty zeros ones full".split()},
    **{(buffers, name): _creation for name in ("empty", "aligned")},
    **{
        (np.random, name): _draw for name in {*np.random.mtrand.__all__, "default_rng"} - _NOT_DRAWS
    },
}

_lock = new_lock()
_users: collections.Counter[Target] = collections.Counter()
_originals: dict[Target, Any] = {}


def _wrapped(original: Any, rule: Callable[..., Any]) -> Any:
    if isinstance(original, property):
        return property(_wrapped(original.fget, rule), original.fset, doc=original.__doc__)

    @functools.wraps(original)
    def wrapper(*args: Any, **named: Any) -> Any:
        tape = local.tape
        return rule(tape, original, *args, **named) if tape else original(*args, **named)

    return wrapper


@contextlib.contextmanager
def installed(methods: list[Target]) -> Iterator[None]:
    """With the fixed wrappers, and one for each method that is to stay in Python."""
    rules = _RULES | {target: functools.partial(_method_in_python, target) for target in methods}
    with _lock:
        for (owner, name), rule in rules.items():
            if not _users[owner, name]:
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, _wrapped(getattr(owner, name), rule))
        _users.update(rules.keys())
    try:
        yield
    finally:
        with _lock:
            _users.subtract(rules.keys())
            for owner, name in (target for target in rules if not _users[target]):
                if (original := _originals.pop((owner, name))) is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
