from types import SimpleNamespace

from cupy._device import Device  # noqa: F401
from cupy.cuda._module import Module, compile_using_nvrtc  # noqa: F401

_CARD = {"name": b"the stand-in for CuPy (no GPU)", "totalGlobalMem": 2**34}

cublas = None
compiler = SimpleNamespace(compile_using_nvrtc=compile_using_nvrtc)
nvrtc = SimpleNamespace(getVersion=lambda: (0, 0))
runtime = SimpleNamespace(
    getDeviceCount=lambda: 2,
    getDeviceProperties=lambda device: _CARD,
)


class Event:
    pass


class Stream:
    pass
