"""Let Ctrl-C stop machine code, during which Python cannot handle a signal.

A kernel's last operand is a flag, which it reads in its outer loops, and returns at once if set. A
long call runs on a thread of its own, while the main thread waits and can raise.
"""

import threading
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from chainprob.kernels._llvm.builder import I64, word_at

NEVER = np.zeros(1, np.int64)
_WAIT = 0.1  # seconds; on Windows a signal does not end a wait


def return_if_set(b: ir.IRBuilder, flag: ir.Value) -> None:
    is_set = b.icmp_signed("!=", b.load_atomic(word_at(b, flag), "monotonic", 8), I64(0))
    with b.if_then(is_set, likely=False):
        b.ret_void()


def run_stoppable(work: Callable[[np.ndarray], None]) -> None:
    """Call ``work(flag)``. If a signal's handler raises meanwhile, set the flag and raise too."""
    if threading.current_thread() is not threading.main_thread():
        return work(NEVER)
    flag, done = np.zeros(1, np.int64), threading.Event()
    errors: list[BaseException] = []

    def run() -> None:
        try:
            work(flag)
        except BaseException as error:
            errors.append(error)
        done.set()

    try:
        try:
            threading.Thread(None, run, "chainprob", daemon=True).start()
        except RuntimeError:  # no more threads, or the interpreter is exiting
            run()
        while not done.wait(_WAIT):
            pass
    finally:
        flag[0] = 1
        done.wait(1)  # so that the interpreter does not exit under running code
    if errors:
        raise errors[0]
    return None
