"""The few points at which the lower layers meet a recording of ``jit``."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Local(threading.local):
    tape: Any = None
    """The recording that this thread is making. Its arrays are then stand-ins."""


local = _Local()


@contextlib.contextmanager
def recording(tape: Any) -> Iterator[None]:
    before, local.tape = local.tape, tape
    try:
        yield
    finally:
        local.tape = before


def paused() -> contextlib.AbstractContextManager[None]:
    return recording(None)


class Unrecordable(BaseException):
    """Library code needs the numbers themselves, so its node or method has to stay in Python.

    It is no ``Exception``, so that no handler on the way takes it for a failure of its own.
    """


def searches() -> None:
    """Say that the data decide how many steps follow, which no recording could repeat."""
    if local.tape:
        raise Unrecordable("it searches")
