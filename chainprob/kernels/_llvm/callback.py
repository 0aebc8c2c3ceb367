"""A batch of steps as a C function of one vector, for a sampler's threads to call without the GIL.

Both functions have the signatures that nutpie gives to PyMC's compiled models.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm import machine_code, threads
from chainprob.kernels._llvm.builder import I64, call_at, counting, word_at

I32 = ir.IntType(32)
_FALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 4)
_REJECTED, _FATAL = 1, -1  # a divergence; more threads than seats
_HEADER, _SEAT = 8, 8  # words
_EXPONENT = 0x7FF << 52


def _define(module: ir.Module, name: str) -> ir.IRBuilder:
    function = ir.Function(module, ir.FunctionType(I32, [I64] * 5), name)
    return ir.IRBuilder(function.append_basic_block())


def _copy(b: ir.IRBuilder, source: ir.Value, target: ir.Value, count: ir.Value) -> None:
    with counting(b, I64(0), count) as index:
        b.store(b.load(word_at(b, source, index)), word_at(b, target, index))


def _call(b: ir.IRBuilder, kind: Any, address: ir.Value, *args: ir.Value) -> ir.Value:
    return b.call(b.inttoptr(address, ir.FunctionType(kind, [I64] * len(args)).as_pointer()), args)


def _write_identity(module: ir.Module, name: str) -> None:
    b = _define(module, name)
    size, _, x, out, _ = b.function.args
    _copy(b, x, out, size)
    b.ret(I32(0))


def _write_gradient(module: ir.Module, name: str) -> None:
    b = _define(module, name)
    size, x, gradient, value, header = b.function.args
    count, driver, identify, fallback = (b.load(word_at(b, header, i)) for i in range(4))
    caller = _call(b, I64, identify)
    with counting(b, I64(0), count) as row:
        seat = b.add(header, b.mul(b.add(b.mul(row, I64(_SEAT)), I64(_HEADER)), I64(8)))
        # A thread keeps the seat that it first takes, so the seat's memory stays in its cache.
        owner = word_at(b, seat)
        with b.if_then(b.icmp_signed("==", b.load_atomic(owner, "monotonic", 8), I64(0))):
            b.cmpxchg(owner, I64(0), caller, "monotonic")
        with b.if_then(b.icmp_signed("==", b.load_atomic(owner, "monotonic", 8), caller)):
            table, arrays, alarm, own_x, own_value, own_gradient = (
                b.load(word_at(b, seat, i)) for i in range(1, 7)
            )
            _copy(b, x, own_x, size)
            call_at(b, driver, table, arrays, I64(0))
            with b.if_then(b.icmp_signed("==", b.load(word_at(b, alarm)), I64(0))):
                _copy(b, own_gradient, gradient, size)
                b.store(bits := b.load(word_at(b, own_value)), word_at(b, value))
                is_finite = b.icmp_signed("!=", b.and_(bits, I64(_EXPONENT)), I64(_EXPONENT))
                b.ret(b.select(is_finite, I32(0), I32(_REJECTED)))
            b.ret(_call(b, I32, fallback, size, x, gradient, value))
    b.ret(I32(_FATAL))


def _vector_at(address: int, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_double * size).from_address(address))


class Callback:
    """``int gradient(size, x, gradient, value, data)``, and an ``identity`` that copies ``x``.

    Args:
        batch: Steps for one thread.
        seats: For each thread that may call: scratch memory, the batch's arrays, and those of them
            which are the vector, the value and the gradient.
        fallback: Gives the value and gradient where the steps raise the alarm. It must not raise.
    """

    def __init__(
        self,
        batch: Any,
        seats: Sequence[tuple[np.ndarray, tuple[Any, ...], Sequence[np.ndarray]]],
        fallback: Callable[[np.ndarray], tuple[float, np.ndarray]],
    ) -> None:
        def in_python(size: int, x: int, gradient: int, value: int) -> int:
            found, _vector_at(gradient, size)[:] = fallback(_vector_at(x, size).copy())
            _vector_at(value, 1)[0] = found
            return 0 if np.isfinite(found) else _REJECTED

        tables = [batch.table_for(scratch) for scratch, _, _ in seats]
        self._keeps = batch, seats, tables, (python := _FALLBACK(in_python))
        self._words = np.zeros((1 + len(seats), _SEAT), np.int64)
        functions = batch.driver, ctypes.pythonapi.PyThread_get_thread_ident, python
        self._words[0, :4] = len(seats), *map(threads.address_of, functions)
        for row, table, (scratch, arrays, ends) in zip(self._words[1:], tables, seats, strict=True):
            row[1:7] = table.ctypes.data, id(arrays), *(x.ctypes.data for x in (scratch, *ends))
        self.data: int = self._words.ctypes.data
        self.gradient = machine_code.address_of("callback", _write_gradient)
        self.identity = machine_code.address_of("identity", _write_identity)
