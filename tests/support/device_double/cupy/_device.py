"""Two devices, of which the libraries find the wrong one current.

Tests put their arrays on device 1, and their own calls run there, as if inside ``with device:``.
Chainer and chainprob see device 0 until they enter another. So every test on the stand-in is also
a test that the libraries follow their arrays.
"""

import collections
import sys
import threading

counts = collections.Counter()
_TESTS, _LIBRARIES = 1, 0


class _Entered(threading.local):
    def __init__(self):
        self.stack = [None]


_entered = _Entered()


def current():
    if _entered.stack[-1] is not None:
        return _entered.stack[-1]
    frame = sys._getframe()
    while (package := frame.f_globals.get("__name__", "").split(".")[0]) in ("cupy", "cupyx"):
        frame = frame.f_back
    return _LIBRARIES if package in ("chainer", "chainprob") else _TESTS


def require(device):
    if device != current():
        raise ValueError(f"the array is on device {device}, but device {current()} is current")


class Device:
    compute_capability = "00"

    def __init__(self, device=None):
        self.id = current() if device is None else int(device)
        if self.id not in (0, 1):
            raise RuntimeError(f"there is no device {self.id}")

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __hash__(self):
        return self.id

    def __enter__(self):
        _entered.stack.append(self.id)
        return self

    def __exit__(self, *error):
        _entered.stack.pop()

    def synchronize(self):
        counts["syncs"] += 1

    def use(self):
        _entered.stack[-1] = self.id


def reset():
    """Undo ``Device.use``."""
    _entered.stack = [None]
