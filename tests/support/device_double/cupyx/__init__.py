import contextlib

_state = {"linalg": "ignore"}


def geterr():
    return dict(_state)


@contextlib.contextmanager
def errstate(*, linalg=None):
    if linalg not in (None, "ignore", "raise"):
        raise NotImplementedError
    saved = geterr()
    _state["linalg"] = linalg or saved["linalg"]
    try:
        yield
    finally:
        _state.update(saved)
