"""A small pool of threads that wait for work in machine code, without the GIL.

A job is a function ``work(a, b, part)`` and a count of parts. The caller posts it on a board, and
it and every worker claim parts until none is left. So a job finishes even if no worker comes. After
a job the workers keep looking for a while, because waking takes as long as a whole kernel.
It is safe under concurrent use and in a forked child, as OpenMP's pools are not.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from chainprob.kernels._fork import no_fork
from chainprob.kernels._llvm import machine_code, stopping
from chainprob.kernels._llvm.builder import (
    I32,
    I64,
    call_at,
    counting,
    define,
    forever,
    variable,
    word_at,
)

_FUNCTION = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)

# The words of the board. TICKET is odd while a job is open. Each group has its own cache line.
_TICKET, _WORK, _A, _B, _PARTS = range(5)
_NEXT_PART, _INSIDE, _TAKEN = 8, 16, 24
_YIELD, _SLEEP, _WAKE, _WORKERS = range(32, 36)
_SEATS = 40  # for each worker, whether it is asleep and the lock that it sleeps on
_LOOKS = 3000  # about a millisecond


def _call(b: ir.IRBuilder, slot: ir.Value, *args: ir.Value) -> None:
    call_at(b, b.load(slot), *args)


def _load(b: ir.IRBuilder, slot: ir.Value) -> ir.Value:
    return b.load_atomic(slot, "seq_cst", 8)


def _change(b: ir.IRBuilder, how: str, slot: ir.Value, by: int) -> ir.Value:
    return b.atomic_rmw(how, slot, I64(by), "seq_cst")


def _claim_parts(b: ir.IRBuilder, word: Callable[[int], ir.Value], ticket: ir.Value) -> None:
    with forever(b) as finished:
        part = _change(b, "add", word(_NEXT_PART), 1)
        with b.if_then(b.icmp_signed(">=", part, b.load(word(_PARTS)))):
            b.branch(finished)
        # Jobs take turns to run backwards, and so start on what the last one left in the cache.
        is_reversed = b.icmp_signed("!=", b.and_(ticket, I64(2)), I64(0))
        part = b.select(is_reversed, b.sub(b.sub(b.load(word(_PARTS)), part), I64(1)), part)
        _call(b, word(_WORK), b.load(word(_A)), b.load(word(_B)), part)


def _seat(b: ir.IRBuilder, board: ir.Value, worker: ir.Value) -> tuple[ir.Value, ir.Value]:
    start = b.add(board, b.mul(worker, I64(16)))
    return word_at(b, start, _SEATS), word_at(b, start, _SEATS + 1)


def _wake(b: ir.IRBuilder, word: Callable[[int], ir.Value], asleep: Any, lock: Any) -> None:
    with b.if_then(b.icmp_signed("!=", _change(b, "xchg", asleep, 0), I64(0))):
        _call(b, word(_WAKE), b.load(lock))


def _write_serve(module: ir.Module, name: str) -> None:
    b = define(module, name, 2)
    board, worker = b.function.args
    word = functools.partial(word_at, b, board)
    asleep, lock = _seat(b, board, worker)
    served, looks = variable(b, I64(0)), variable(b, I64(0))
    with forever(b):
        ticket = _load(b, word(_TICKET))
        is_open = b.icmp_signed("!=", b.and_(ticket, I64(1)), I64(0))
        with b.if_else(b.and_(is_open, b.icmp_signed("!=", ticket, b.load(served)))) as (new, none):
            with new:
                _change(b, "add", word(_INSIDE), 1)
                # The caller closes the job before it looks at INSIDE, so one of the two notices.
                with b.if_then(b.icmp_signed("==", _load(b, word(_TICKET)), ticket)):
                    _claim_parts(b, word, ticket)
                _change(b, "sub", word(_INSIDE), 1)
                b.store(ticket, served)
                b.store(I64(0), looks)
            with none:
                _call(b, word(_YIELD))
                b.store(b.add(b.load(looks), I64(1)), looks)
                with b.if_then(b.icmp_signed(">", b.load(looks), I64(_LOOKS))):
                    _change(b, "xchg", asleep, 1)
                    # A job posted just now has missed that flag. Whoever clears it does the waking.
                    with b.if_then(b.icmp_signed("!=", _load(b, word(_TICKET)), ticket)):
                        _wake(b, word, asleep, lock)
                    _call(b, word(_SLEEP), b.load(lock), I32(1))
                    b.store(I64(0), looks)
    b.ret_void()


def _write_share(module: ir.Module, name: str) -> None:
    b = define(module, name, 5)
    board, work, first, second, parts = b.function.args
    word = functools.partial(word_at, b, board)
    with b.if_then(b.icmp_signed("!=", _change(b, "xchg", word(_TAKEN), 1), I64(0))):
        with counting(b, I64(0), parts) as part:  # another thread has the workers
            _call(b, variable(b, work), first, second, part)
        b.ret_void()
    for slot, value in (_WORK, work), (_A, first), (_B, second), (_PARTS, parts):
        b.store(value, word(slot))
    b.store(I64(0), word(_NEXT_PART))
    ticket = b.add(_change(b, "add", word(_TICKET), 1), I64(1))
    with counting(b, I64(0), _load(b, word(_WORKERS))) as worker:
        asleep, lock = _seat(b, board, worker)
        needed = b.icmp_signed("<", b.add(worker, I64(1)), parts)
        with b.if_then(needed):
            _wake(b, word, asleep, lock)
    _claim_parts(b, word, ticket)
    _change(b, "add", word(_TICKET), 1)
    with forever(b) as finished:
        with b.if_then(b.icmp_signed("==", _load(b, word(_INSIDE)), I64(0))):
            b.branch(finished)
        _call(b, word(_YIELD))
    _change(b, "xchg", word(_TAKEN), 0)
    b.ret_void()


def _compiled(write: Callable[[ir.Module, str], None], arity: int) -> Any:
    address = machine_code.address_of(write.__name__, write)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arity)(address)


def address_of(function: Any) -> int:
    # ctypes.cast would leave a cycle, and so keep a callback's arrays until the next collection.
    return ctypes.c_void_p.from_address(ctypes.addressof(function)).value or 0


@functools.cache
def thread_count() -> int:
    """What the environment asks for, or else the number of cores that this process may use."""
    for name in "CHAINPROB_NUM_THREADS", "NUMBA_NUM_THREADS", "OMP_NUM_THREADS":
        text = os.environ.get(name, "")
        chosen = text.partition(",")[0].strip()  # OpenMP takes a number for each level of nesting
        if chosen.isdecimal() and int(chosen):
            return int(chosen)
        if text and name.startswith("CHAINPROB"):  # the others are not ours to judge
            raise ValueError(f"{name} must be a positive whole number, not {text!r}")
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Pool:
    def __init__(self) -> None:
        self.serve, self.share = _compiled(_write_serve, 2), _compiled(_write_share, 5)
        self.workers, self.limit = 0, thread_count() - 1
        # Never freed, because the workers outlive the interpreter.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        size = _SEATS + 2 * self.limit
        self.address = allocate(("PyMem_RawCalloc", ctypes.pythonapi))(size + 8, 8) + 63 & -64
        self.board = (ctypes.c_int64 * size).from_address(self.address)
        if sys.platform == "win32":
            self.board[_YIELD] = address_of(ctypes.windll.kernel32.SwitchToThread)
        else:
            self.board[_YIELD] = address_of(ctypes.CDLL(None).sched_yield)
        # Python's low-level locks are portable, and need no GIL.
        self.board[_SLEEP] = address_of(ctypes.pythonapi.PyThread_acquire_lock)
        self.board[_WAKE] = address_of(ctypes.pythonapi.PyThread_release_lock)

    def hire(self, count: int) -> None:
        api = ctypes.pythonapi
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        with no_fork:
            while self.workers < min(count, self.limit):
                lock = self.board[_SEATS + 2 * self.workers + 1] = new_lock()
                acquire(("PyThread_acquire_lock", api))(lock, 1)
                seat = self.address, self.workers
                try:
                    threading.Thread(None, self.serve, "chainprob", seat, daemon=True).start()
                except RuntimeError:  # no more threads, or the interpreter is exiting
                    self.limit = self.workers
                else:
                    self.workers = self.board[_WORKERS] = self.workers + 1


_pool = functools.cache(_Pool)
callable_at = functools.lru_cache(maxsize=1024)(_FUNCTION)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def share(work: int, first: int, second: int, parts: int) -> None:
    """Call the machine code at ``work`` with ``(first, second, part)`` for each part."""
    if parts == 1:
        callable_at(work)(first, second, 0)
        return
    _pool().share(board_for(parts), work, first, second, parts)


def board_for(parts: int) -> int:
    """The address of this process's board, with enough workers at it."""
    pool = _pool()
    if pool.workers < min(parts - 1, pool.limit):
        pool.hire(parts - 1)
    return pool.address


def share_address() -> int:
    """``share`` for machine code, which passes the board first."""
    return address_of(_pool().share)


def run_kernel(
    code: int, numbers: np.ndarray, operands: Sequence[Any], parts: int, is_long: bool
) -> None:
    """Share a kernel that takes ``numbers``, and a tuple of arrays that ends in its stop flag."""
    if is_long:
        stopping.run_stoppable(functools.partial(_run_until, code, numbers, operands, parts))
    elif parts == 1:
        arrays = (*operands, stopping.NEVER)
        callable_at(code)(id(numbers), id(arrays), 0)
    else:
        _run_until(code, numbers, operands, parts, stopping.NEVER)


def _run_until(
    code: int, numbers: np.ndarray, operands: Sequence[Any], parts: int, flag: np.ndarray
) -> None:
    arrays = (*operands, flag)
    share(code, id(numbers), id(arrays), parts)


def in_parts(work: Callable[[int, int], Any], count: int, parts: int) -> None:
    """Call ``work(start, stop)``, which should release the GIL, on slices of ``range(count)``."""
    # ctypes drops what a callback raises, and an interrupt can come before any ``try``.
    errors: list[BaseException] = []
    finished: list[int] = []

    def run_part(_: int, __: int, part: int) -> None:
        try:
            if not errors:
                work(count * part // parts, count * (part + 1) // parts)
                finished.append(part)
        except BaseException as error:
            errors.append(error)

    callback = _FUNCTION(run_part)
    share(address_of(callback), 0, 0, parts)
    if len(finished) < parts:
        raise errors[0] if errors else KeyboardInterrupt
