"""Follows a function's NumPy calls and kernels, and adds them to a graph."""

from __future__ import annotations

import contextlib
import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from chainprob import kernels
from chainprob._chainer_internals import setting
from chainprob._jit import escapes
from chainprob._jit.builder import BOOL, Builder, NotNative, interpreted
from chainprob._jit.graph import OBJECT, Python, Value, View
from chainprob._jit.nesting import template
from chainprob._jit.outside import Outside
from chainprob._jit.rules import RULES, moves, products, writes
from chainprob._jit.traced import (
    Held,
    HeldGenerator,
    Storage,
    Traced,
    as_kind,
    is_operand,
    is_traced,
    located,
    plain,
    stale,
    tape_of,
    varies,
)
from chainprob._tracing import Unrecordable, paused
from chainprob.kernels import Program, Shape

_NUMBERS = np.ndarray, np.generic, float, int
_OF_LAYOUT = frozenset(
    """shape ndim size result_type can_cast iscomplexobj isrealobj may_share_memory shares_memory
    zeros_like ones_like empty_like full_like""".split()
)


def _thing(x: Any) -> Any:
    return x._thing if isinstance(x, Held) else plain(x)


def _read_only(x: Any) -> Any:
    if type(x) is np.ndarray:
        x = x.view()
        x.flags.writeable = False
    return x


def _describe(x: Any) -> Any:
    return (np.shape(x), np.asarray(x).dtype) if isinstance(x, _NUMBERS) else None


def _is_result(x: Any) -> bool:
    return x is not None and not isinstance(x, tuple | list)


class Tape:
    def __init__(self, outside: Outside, in_python: set[Any]) -> None:
        self.graph, self.outside = Builder(), outside
        self.in_python = in_python
        """The classes of nodes, and the methods, that are called and not followed."""
        self.inputs: dict[Any, Any] = {}
        """The stand-in for each input, by the key that ``outside`` finds it with."""
        self.constants: list[tuple[tuple[str, int], int]] = []
        """The user's line and a checksum, for each array or number that is frozen."""
        self.made: dict[int, Any] = {}
        self.updated: set[Value] = set()
        self.node = ""
        self._cache: dict[Any, Any] = {}

    def input(self, key: Any, given: Any) -> Any:
        if key not in self.inputs:
            if isinstance(given, np.random.Generator):
                self.inputs[key] = HeldGenerator(self, Value(0, OBJECT), given)
            else:
                array = np.asarray(given, order="C")
                storage = Storage(self, array, Value(array.size, array.dtype), is_writable=False)
                self.inputs[key] = Traced(array, storage, type(given))
        return self.inputs[key]

    def generator(self, rng: Any) -> Any:
        if type(rng) is not np.random.Generator:
            return rng
        return self.input(self.outside.generator(rng), rng)

    def cached(self, function: Callable[[Any], Any], owner: Any) -> Any:
        key = function, id(owner), setting("enable_backprop")
        if key not in self._cache:
            self._cache[key] = function(owner), owner
        return self._cache[key][0]

    def blank(self, array: Any) -> Any:
        """A new array as a constant that may later be written to."""
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return array
        array = np.asarray(array, order="C")
        return Traced(array, Storage(self, array, None))

    def view(self, x: Any) -> View:
        if varies(x):
            tape_of(x)
            return located(x, x._storage.value)
        if isinstance(x, list | tuple):
            leaves, build = template(x, is_traced)
            if any(map(varies, leaves)):
                raise NotNative
            x = build(list(map(plain, leaves)))
        view = self.graph.constant(plain(x))
        self.constants.append((escapes.users_line(), zlib.crc32(view.value.constant)))
        return view

    def _wrapped(self, result: Any, view: View) -> Traced:
        """``result`` is what NumPy found for this call, and ``view`` is that for every call."""
        array = np.array(result, order="C")
        if view.size != array.size or view.dtype != array.dtype:
            raise NotNative
        return Traced(array, Storage(self, array, self.graph.whole(view).value), type(result))

    @contextlib.contextmanager
    def natively(self, name: str) -> Iterator[None]:
        """Goes on after the block, with nothing added, if it turns out not to be native."""
        self.graph.label = self.node or name
        with contextlib.suppress(NotNative), self.graph.undone_on_error():
            yield

    def call(self, name: str, function: Any, args: Sequence[Any], named: dict[str, Any]) -> Any:
        if name == "getitem" and self.node and moves.is_mask_for(self, *args):
            return moves.Selection(args[0].copy(), args[1])
        if name == "setitem" and moves.is_mask_for(self, *args[:2]):
            x, mask, value = args
            if isinstance(value, moves.Selection) or not np.ndim(value):
                x[...] = np.where(mask, np.asarray(moves.Selection.under(mask, value), x.dtype), x)
                return None
        if any(isinstance(x, moves.Selection) for x in args):
            raise Unrecordable("a shape depends on the data")
        leaves, build = template((args, named), is_traced)
        is_constant = not any(map(varies, leaves))
        numbers, keywords = build(list(map(plain, leaves)))
        if is_constant or (
            name in _OF_LAYOUT and not any(map(varies, (*args[1:], *named.values())))
        ):
            result = function(*numbers, **keywords)
            return self._constant(result, leaves)
        if writes.is_write(name, function, named):
            return writes.write(
                self, name, function, args, named, lambda: function(*numbers, **keywords)
            )
        if name == "broadcast_arrays":
            shape = np.broadcast_shapes(*map(np.shape, numbers))
            return tuple(np.broadcast_to(x, shape) for x in args)
        named = {key: value for key, value in named.items() if key != "out"}
        with np.errstate(all="ignore"):
            result = function(*numbers, **keywords)
        may_be_view = name in moves.VIEWS and sum(map(varies, leaves)) == 1 and varies(args[0])
        if may_be_view and (views := self._views_of(args[0], result)) is not None:
            return views
        found = self._computed(name, function, args, named, result)
        # Here a view is a copy, so a write to either would not reach the other.
        for x in filter(varies, leaves):
            if type(result) is np.ndarray and np.may_share_memory(result, x._array):
                x._storage.is_writable = found._storage.is_writable = False
        return found

    def _computed(self, name: str, function: Any, args: Any, named: Any, result: Any) -> Any:
        if name in RULES and isinstance(result, _NUMBERS) and _accepts(RULES[name], args, named):
            if not np.size(result) and name != "getitem":  # a mask may select more next time
                return self.blank(result)
            with self.natively(name):
                found = self._wrapped(result, RULES[name](self, np.asarray(result), *args, **named))
                if name in ("all", "any") and not found.ndim:
                    found._summarises = name, self.view(args[0])
                return found
        if isinstance(result, str):
            escapes.refuse("a value of the graph is printed", "number")
        return self.python(f"{self.node} {name}".strip(), function, args, named)

    def _constant(self, result: Any, leaves: Sequence[Traced]) -> Any:
        if type(result) in (list, tuple):
            return type(result)(self._constant(item, leaves) for item in result)
        if type(result) is not np.ndarray:
            return result
        for leaf in leaves:
            if result is leaf._array:
                return leaf
            if np.may_share_memory(result, leaf._array):
                return Traced(result, leaf._storage if result.dtype == leaf.dtype else None)
        return self.blank(result)

    def _views_of(self, x: Any, result: Any) -> Any:
        if isinstance(result, list | tuple):
            parts = [self._views_of(x, item) for item in result]
            return None if any(part is None for part in parts) else type(result)(parts)
        if type(result) is not np.ndarray or result.dtype != x._array.dtype:
            return None
        if not result.size:
            return self.blank(result)
        if result is x._array:
            return x
        return Traced(result, x._storage) if np.may_share_memory(result, x._array) else None

    def python(
        self, label: str, function: Any, args: Any, named: Any, *, has_effect: bool = False
    ) -> Any:
        """Call ``function`` now and in every replay. Its results must keep their shapes."""
        leaves, build = template((args, named), is_operand)
        if any(isinstance(x, Held) and x._tape is not self for x in leaves):
            stale()
        reads = [View.of(x._value, ()) if isinstance(x, Held) else self.view(x) for x in leaves]
        kinds = [x._kind if is_traced(x) else np.ndarray for x in leaves]
        is_state = [has_effect and view.value in self.updated for view in reads]

        def results_for(operands: Sequence[Any]) -> Any:
            pairs = zip(operands, is_state, strict=True)
            numbers, keywords = build([x if is_own else _read_only(x) for x, is_own in pairs])
            return function(*numbers, **keywords)

        with paused(), self.outside.drawing() if has_effect else contextlib.nullcontext():
            found, rebuild = template(results_for(list(map(_thing, leaves))), _is_result)
        expected = list(map(_describe, found))

        def replay(*operands: Any) -> list[Any] | None:
            result = results_for(list(map(as_kind, kinds, operands)))
            again = [result] if _is_result(result) else template(result, _is_result)[0]
            if list(map(_describe, again)) != expected:
                return None
            return [np.array(x, order="C") if isinstance(x, _NUMBERS) else x for x in again]

        made = [View.new(*(layout or ((), OBJECT))) for layout in expected]
        self.graph.ops.append(Python(label, self.graph.phase, reads, made, replay, has_effect))
        return rebuild(list(map(self._held, found, made)))

    def _persistent(self, x: Any) -> Any:
        """The place of the Link's persistent array that ``x`` is part of, if there is one."""
        for (kind, index), item in self.inputs.items():
            if kind == "persistent" and varies(x) and item._storage is x._storage:
                return self.outside.persistents[index]
        return None

    def may_update(self, x: Any) -> None:
        """Let the Python that gets ``x`` write into it, if it is a persistent array."""
        if place := self._persistent(x):
            self.outside.may_update(place)
            self.updated.add(x._storage.value)

    def _held(self, result: Any, view: View) -> Any:
        if isinstance(result, _NUMBERS):
            return self._wrapped(result, view)
        kind = HeldGenerator if isinstance(result, np.random.Generator) else Held
        return kind(self, view.value, result)

    def draw(self, name: str, function: Any, *args: Any, **named: Any) -> Any:
        if name == "shuffle" or "out" in named:
            escapes.refuse("this draws into an array in place", "write")
        return self.python(f"draw {name}", function, args, named, has_effect=True)

    def uniforms(self, rng: Any, count: int) -> Traced:
        """``rng.random(count)``, which keys our samplers, with none of ``draw``'s checks."""
        function: Callable[..., list[Any]]
        if rng is np.random:
            self.outside.uses_global_state = True
            reads, function = [], lambda: [np.random.random(count)]
        else:
            held = self.generator(rng)
            reads, function = [View.of(held._value, ())], lambda rng: [rng.random(count)]
        drawn = View.new((count,), kernels.FLOAT64)
        self.graph.ops.append(Python("draw key", self.graph.phase, reads, [drawn], function, True))
        with paused(), self.outside.drawing():
            return self._wrapped(_thing(rng).random(count), drawn)

    def decide(self, x: Traced) -> bool:
        """Library code branches on ``x``. The recording is for data that go the same way."""
        answer, (summary, parts) = bool(plain(x)), x._summarises or ("", None)
        with self.natively("check"):
            view = parts if parts and (summary == "all") == answer else self.view(x)
            truths = self.graph.cast(view, BOOL)
            self.graph.require(lambda x: x != 0 if answer else x == 0, [truths])
            return answer
        raise Unrecordable(f"it branches on a {x._array.dtype}")

    def run(
        self,
        program: Program,
        arrays: Sequence[Any],
        dtype: np.dtype,
        shape: Shape,
        targets: Sequence[Shape],
        dtypes: Sequence[np.dtype] | None,
    ) -> list[Any]:
        """As ``kernels.run``."""
        found = interpreted(program, list(map(plain, arrays)), dtype, shape, targets, dtypes)
        if 0 in shape or not any(map(varies, arrays)):
            for array in arrays:
                self.view(array)
            return list(map(self.blank, found))
        with self.natively("kernel"):
            reads, working = list(map(self.view, arrays)), program.working_dtype(dtype)
            views = self.graph.run(program, reads, working, dtype, shape, targets, dtypes)
            return list(map(self._wrapped, found, views))

        def kernel(*operands: Any) -> list[Any]:
            return kernels.run(program, operands, dtype, shape, targets, dtypes)

        return self.python(self.node or "kernel", kernel, arrays, {})

    @contextlib.contextmanager
    def _operands(self, arrays: Sequence[Any], written: Sequence[int]) -> Iterator[list[View]]:
        """Contiguous views for a routine, which is run for this call once the block has ended."""
        self.graph.label = self.node or "loop"
        views = [
            writes.place_of(self, x) if i in written else self.view(x) for i, x in enumerate(arrays)
        ]
        renewed = {arrays[i]._storage: self.graph.renewed(views[i]).value for i in written}
        for index in written:
            views[index] = views[index]._replace(value=renewed[arrays[index]._storage])
        for index, view in enumerate(views):
            if not view.is_contiguous:  # a constant, whose repeats were left out
                views[index] = self.graph.constant(plain(arrays[index]), is_dense=True)
        yield views
        for storage, value in renewed.items():
            storage.value = value

    def loop(
        self, function: Any, count: int, parts: int, arrays: Any, sizes: Any, **options: bool
    ) -> None:
        """As ``kernels.run_indexed``."""
        if any(map(varies, arrays)):
            with self._operands(arrays, kernels.written_by(function)) as views:
                self.graph.loop(function, count, parts, views, sizes, trusts_data=True, **options)
        with paused():
            kernels.run_indexed(function, count, parts, tuple(map(plain, arrays)), sizes, **options)

    def on_each(self, address: int, cells: Any, count: int, written: Sequence[int]) -> None:
        """As ``kernels.call_on_each``."""
        if any(map(varies, cells)):
            with self._operands(cells, written) as views:
                products.on_each(self.graph, address, views, count, written)
        kernels.call_on_each(address, list(map(plain, cells)), 0, count)


def _accepts(rule: Any, args: Sequence[Any], named: dict[str, Any]) -> bool:
    try:
        inspect.signature(rule).bind(None, None, *args, **named)
    except TypeError:
        return False
    return True
