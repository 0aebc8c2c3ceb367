"""What happens when code asks a stand-in for its numbers."""

from __future__ import annotations

import inspect
import linecache
import traceback
from types import FrameType
from typing import NoReturn

from chainprob._tracing import Unrecordable

_PASSED_THROUGH = "chainprob._jit.", "numpy.", "scipy.", "chainer.variable.", "contextlib."
LIBRARIES = "chainprob.", "chainer."

ADVICE = {
    "branch": "Choose with chainer.functions.where or numpy.where, or pass a bool as an argument.",
    "number": "Keep it as a Variable or an array. To see it, return it or use chainer.report.",
    "array": "Use the functions of Chainer or NumPy on it. To index an array by it, use "
    "numpy.take, or pass that array as an argument too.",
    "write": "Make a new array instead. To change state, return the new value.",
    "stale": "Return it, and pass it to the next call as an argument; or use chainer.report.",
    "changing": "Pass it as an argument. For random numbers, pass the Generator.",
    "backward": "Use chainer.grad, or return the loss to jit_update or jit_value_and_grad.",
}


class JitError(RuntimeError):
    """A recorded function took a value out of the graph, where a replay could not follow it."""

    __module__ = "chainprob"


def is_in(frame: FrameType, packages: tuple[str, ...]) -> bool:
    return f"{frame.f_globals.get('__name__')}.".startswith(packages)


def _first_outside(packages: tuple[str, ...]) -> FrameType:
    frame = inspect.currentframe()
    while frame and frame.f_back and is_in(frame, packages):
        frame = frame.f_back
    assert frame
    return frame


def asked_by_library() -> bool:
    return is_in(_first_outside(_PASSED_THROUGH), LIBRARIES)


def users_line() -> tuple[str, int]:
    frame = _first_outside(_PASSED_THROUGH + LIBRARIES)
    return frame.f_code.co_filename, frame.f_lineno


def error(what: str, advice: str, line: tuple[str, int] | None = None) -> JitError:
    path, number = line or users_line()
    source = linecache.getline(path, number).strip()
    quoted = f"\n    {source}\n" if source else " "
    return JitError(f'File "{path}", line {number}: {what}.{quoted}{ADVICE[advice]}')


def with_line(caught: JitError) -> JitError:
    """Some C code, such as older SciPy's, keeps an error's class and replaces its message."""
    if str(caught).startswith('File "'):
        return caught
    frames = traceback.walk_tb(caught.__traceback__)
    own = [
        (f.f_code.co_filename, n) for f, n in frames if not is_in(f, _PASSED_THROUGH + LIBRARIES)
    ]
    return error(f"this call cannot be recorded: {caught}", "array", own[-1] if own else None)


def refuse(what: str, advice: str) -> NoReturn:
    """The library's own code can stay in Python. The user's has to be rewritten."""
    raise Unrecordable(what) if asked_by_library() else error(what, advice)
