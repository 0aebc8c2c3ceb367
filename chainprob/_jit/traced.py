"""The stand-in for an array or a number while a function is recorded.

It claims the class of what it stands for, so Python code takes it for one. It is no subclass, so C
code can get its numbers only by asking, and none leaves the recording unnoticed.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import chainer
import numpy as np

from chainprob._jit import escapes
from chainprob._jit.graph import Value, View
from chainprob._tracing import local

_DESCRIPTIONS = {
    "shape",
    "dtype",
    "ndim",
    "size",
    "itemsize",
    "nbytes",
    "strides",
    "flags",
    "device",
}
_BINARY = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


@dataclasses.dataclass(eq=False)
class Storage:
    """The memory that a stand-in shares with its views. A write gives it a new value."""

    tape: Any
    memory: np.ndarray
    value: Value | None
    """None while it depends on no input."""
    is_writable: bool = True


def as_kind(kind: type, array: np.ndarray) -> Any:
    return array if kind is np.ndarray else kind(array[()])


class Traced:
    __slots__ = ("_array", "_kind", "_storage", "_summarises")

    def __init__(self, array: np.ndarray, storage: Storage | None, kind: type = np.ndarray) -> None:
        """With no storage it is a constant, and cannot be written to."""
        self._array, self._storage, self._kind = array, storage, kind
        self._summarises: tuple[str, View] | None = None  # as the result of all() or any()

    __class__ = property(lambda self: self._kind)
    __hash__ = None  # type: ignore[assignment]
    base = None
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real = property(lambda self: call("real", np.real, self))
    imag = property(lambda self: call("imag", np.imag, self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(plain(self), name)
        if name in _DESCRIPTIONS:
            return member
        if name in ("item", "tolist"):
            return getattr(_numbers(self, f".{name}() takes a value out of the graph"), name)
        if not callable(member) or name in ("tobytes", "tofile", "dump", "dumps"):
            return getattr(_numbers(self, f".{name} reads the array's memory", "array"), name)
        return functools.partial(call, name, _method(name), self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        numbers = _numbers(
            self, "a value leaves the graph for code that cannot be recorded", "array"
        )
        return np.array(numbers, dtype) if copy else np.asarray(numbers, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **named: Any) -> Any:
        if method == "__call__":
            return call(ufunc.__name__, ufunc, *args, **named)
        return call(f"{ufunc.__name__}.{method}", getattr(ufunc, method), *args, **named)

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        return call(function.__name__, function, *args, **named)

    def __getitem__(self, key: Any) -> Any:
        return call("getitem", operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        call("setitem", operator.setitem, self, key, value)

    def __len__(self) -> int:
        return len(plain(self))

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        if varies(self) and escapes.asked_by_library():
            return tape_of(self).decide(self)
        return bool(_numbers(self, "Python branches on a value of the graph", "branch"))

    def __float__(self) -> float:
        return float(_numbers(self, "a value of the graph becomes a Python float"))

    def __int__(self) -> int:
        return int(_numbers(self, "a value of the graph becomes a Python int"))

    def __index__(self) -> int:
        operator.index(plain(self))
        return int(_numbers(self, "a value of the graph is used as a Python index", "array"))

    def __round__(self, *digits: int) -> Any:
        return round(_numbers(self, "a value of the graph is rounded by Python"), *digits)

    def __format__(self, spec: str) -> str:
        return format(_numbers(self, "a value of the graph is formatted"), spec)

    def __repr__(self) -> str:
        if not varies(self):
            return repr(plain(self))
        return f"<recorded {self._array.dtype} {self._array.shape}>"

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy() if self._kind is np.ndarray else self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _numbers(self, "a value of the graph is pickled").__reduce_ex__(protocol)


def is_traced(x: Any) -> bool:
    return type(x) is Traced


def varies(x: Any) -> bool:
    return type(x) is Traced and x._storage is not None and x._storage.value is not None


def plain(x: Any) -> Any:
    """What ``x`` stands for, in the call that is being recorded."""
    return as_kind(x._kind, x._array) if type(x) is Traced else x


def located(x: Any, value: Value) -> View:
    array, width = x._array, x._array.itemsize
    offset = (array.ctypes.data - x._storage.memory.ctypes.data) // width if array.size else 0
    return View(value, array.shape, tuple(step // width for step in array.strides), offset)


def is_operand(x: Any) -> bool:
    return type(x) in (Traced, Held, HeldGenerator) or (
        type(x) is np.ndarray and not x.dtype.hasobject
    )


def stale() -> NoReturn:
    raise escapes.error("this uses a value that was kept from a recorded call", "stale")


def tape_of(x: Any) -> Any:
    return local.tape if x._storage.tape is local.tape else stale()


def _numbers(x: Traced, what: str, advice: str = "number") -> Any:
    if varies(x):
        tape_of(x)
        escapes.refuse(what, advice)
    return plain(x)


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda x, *args, **named: getattr(x, name)(*args, **named)


def unwrapped(value: Any) -> Any:
    """With constants as themselves, for use outside any recording."""
    if type(value) in (tuple, list):
        return type(value)(map(unwrapped, value))
    if type(value) is dict:
        return {key: unwrapped(item) for key, item in value.items()}
    return stale() if varies(value) else plain(value)


def call(name: str, function: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """A NumPy function, by the name under which its rule is listed."""
    if local.tape:
        return local.tape.call(name, function, args, named)
    return function(*unwrapped(args), **unwrapped(named))


def _define_operators() -> None:
    def binary(name: str, function: Any, is_reflected: bool = False) -> Any:
        def method(self: Traced, other: Any) -> Any:
            if isinstance(other, chainer.Variable) or getattr(other, "__array_ufunc__", 1) is None:
                return NotImplemented
            return call(name, function, *((other, self) if is_reflected else (self, other)))

        return method

    def in_place(name: str) -> Any:
        def method(self: Traced, other: Any) -> Any:
            if self._kind is not np.ndarray or isinstance(other, chainer.Variable):
                return NotImplemented
            return call(name, getattr(np, name), self, other, out=self)

        return method

    for short, name in (_BINARY | _COMPARISONS).items():
        function = getattr(operator, f"__{short}__")
        setattr(Traced, f"__{short}__", binary(name, function))
        if short in _BINARY:
            setattr(Traced, f"__r{short}__", binary(name, function, is_reflected=True))
            setattr(Traced, f"__i{short}__", in_place(name))
    for short, name in _UNARY.items():
        function = getattr(operator, short)
        setattr(Traced, f"__{short}__", lambda self, n=name, f=function: call(n, f, self))


_define_operators()


class Held:
    """Stands for a Python object that each replay makes or is given anew."""

    def __init__(self, tape: Any, value: Value, thing: Any) -> None:
        self._tape, self._value, self._thing = tape, value, thing


class HeldGenerator(Held):
    __class__ = np.random.Generator  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._tape is not local.tape:
            stale()
        if not callable(getattr(self._thing, name)):
            escapes.refuse(f"the Generator's {name} leaves the recording", "changing")
        return functools.partial(self._tape.draw, name, _method(name), self)
