"""A write in place gives the array, and every view of it, a new value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob._jit import escapes
from chainprob._jit.builder import NotNative
from chainprob._jit.graph import View
from chainprob._jit.nesting import template
from chainprob._jit.rules import moves
from chainprob._jit.traced import Traced, is_operand, is_traced, located, stale

_WRITES = "setitem copyto fill put putmask place put_along_axis fill_diagonal shuffle".split()


def is_write(name: str, function: Any, named: dict[str, Any]) -> bool:
    is_sorting = name in ("sort", "partition") and function.__module__ == Traced.__module__
    return name in _WRITES or name.endswith(".at") or is_sorting or named.get("out") is not None


def place_of(tape: Any, x: Any) -> View:
    """Where a write to ``x`` goes."""
    if not is_traced(x) or x._storage is None or not x._storage.is_writable:
        escapes.refuse("this writes into an array that the function did not make", "write")
    if x._storage.tape is not tape:
        stale()
    value = x._storage.value or tape.graph.constant(x._storage.memory, is_dense=True).value
    return located(x, value)


def _assign(tape: Any, x: Any, source: Any) -> None:
    place, view = place_of(tape, x), tape.view(source)
    if not place.size or view == place:
        return
    if place.is_whole:
        value = tape.graph.whole(tape.graph.cast(view, place.dtype).broadcast(place.shape)).value
    else:
        place = tape.graph.renewed(place)
        tape.graph.store(view, place)
        value = place.value
    x._storage.value = value


def write(
    tape: Any, name: str, function: Any, args: Any, named: Any, perform: Callable[[], Any]
) -> Any:
    """Record a call that changes an array in place. ``perform`` makes it on the numbers."""
    target = named.get("out", args[0])
    target = target[0] if isinstance(target, tuple) and len(target) == 1 else target
    place, source = place_of(tape, target), None
    if "out" in named and "where" not in named:
        source = tape.call(name, function, args, {k: v for k, v in named.items() if k != "out"})
    elif name in ("copyto", "fill") and "where" not in named:
        source = args[1]
    with tape.natively(name):
        if source is not None:
            _assign(tape, target, source)
        elif name == "setitem" and moves.is_basic(args[1]):
            _assign(tape, moves.part_of(target, args[1]), args[2])
        elif name == "add.at" and moves.is_basic(args[1]):
            part = moves.part_of(target, args[1])
            _assign(tape, part, part + args[2])
        elif name in ("setitem", "add.at"):
            new = moves.scatter(tape, place, *args[1:], adds=name == "add.at")
            target._storage.value = new.value
        else:
            raise NotNative
        with np.errstate(all="ignore"):
            perform()
        return target if "out" in named else None
    _in_python(tape, name, function, args, named, target)
    return target if "out" in named else None


def _in_python(tape: Any, name: str, function: Any, args: Any, named: Any, x: Any) -> None:
    place = place_of(tape, x)
    others, build = template((args, named), is_operand)
    at = next(index for index, leaf in enumerate(others) if leaf is x)

    def written(memory: np.ndarray, *operands: Any) -> np.ndarray:
        memory = memory.copy()
        numbers, keywords = build([*operands[:at], place.on(memory), *operands[at + 1 :]])
        function(*numbers, **keywords)
        return memory

    memory = x._storage.memory
    new = tape.python(
        f"{tape.node} {name}".strip(), written, [Traced(memory, x._storage), *others], {}
    )
    memory[...], x._storage.value = new._array, new._storage.value
