"""Call a C function once for each member of a stack, with no return to Python in between."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm import machine_code
from chainprob.kernels._llvm.builder import call_at, counting, data_of, define, word_at


def _write(module: ir.Module, name: str, arity: int) -> None:
    b = define(module, name, 4)
    function, table, start, stop = b.function.args
    words = [b.load(word_at(b, data_of(b, table), index)) for index in range(2 * arity)]
    with counting(b, start, stop) as member:
        pairs = zip(words[:arity], words[arity:], strict=True)
        call_at(b, function, *(b.add(first, b.mul(member, step)) for first, step in pairs))
    b.ret_void()


def caller_address(arity: int) -> int:
    return machine_code.address_of(f"call {arity}", functools.partial(_write, arity=arity))


@functools.cache
def _caller(arity: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(caller_address(arity))


def call_on_each(function: int, arrays: Sequence[np.ndarray], start: int, stop: int) -> None:
    steps = [x.strides[0] if x.ndim else 0 for x in arrays]
    table = np.array([*(x.ctypes.data for x in arrays), *steps], np.int64)
    _caller(len(arrays))(function, id(table), start, stop)
