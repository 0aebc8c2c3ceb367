"""Compile a CUDA kernel for the host with g++, and run its whole grid."""

import ctypes
import ctypes.util
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import numpy

from cupy._array import ndarray
from cupy._device import counts, current, require

SHIM = Path(__file__).with_name("cuda_on_host.h")
# Contraction into fused multiply-adds is on, as it is in NVRTC.
FLAGS = "-O1 -fexpensive-optimizations -march=native -ffp-contract=fast".split()
FLAGS += "-x c++ -shared -fPIC -fno-exceptions -w -pipe".split()
LIBRARIES = ["-lm"]
if sys.platform == "linux":  # linking takes as long as compiling, and the loader can do it instead
    LIBRARIES = ["-nostdlib"]
    ctypes.CDLL(ctypes.util.find_library("m"), ctypes.RTLD_GLOBAL)


def _library(code, name, arity):
    folder = Path(os.environ["CHAINPROB_TEST_CUDA_DIR"])
    stem = hashlib.sha256((code + SHIM.read_text()).encode()).hexdigest()[:24]
    target = folder / f"{stem}.so"
    if collection := os.environ.get("CHAINPROB_TEST_CUDA_SOURCES"):
        Path(collection, f"{stem}.cu").write_text(code)
    if not target.exists():
        types = ", ".join(["long long"] * arity)
        values = ", ".join(f"arguments[{index}]" for index in range(arity))
        call = f"static void run_thread() {{ ((void (*)({types})){name})({values}); }}"
        draft = folder / f"{stem}.{os.getpid()}"
        command = ["gcc", *FLAGS, "-include", SHIM, "-o", draft, "-", *LIBRARIES]
        subprocess.run(command, input=f"{code}\n{call}\n", text=True, check=True)
        draft.replace(target)
    return ctypes.CDLL(str(target))


def compile_using_nvrtc(source, options, arch):
    """The "machine code" is the source, which a launch compiles for the host."""
    if "-ftz=true" in options:
        raise NotImplementedError("the stand-in's kernels keep subnormals")
    return source.encode(), {}


class Module:
    def load(self, cubin):
        self.code, self.device = cubin.decode(), current()

    def get_function(self, name):
        return Function(self.code, name, self.device)


class Function:
    def __init__(self, code, name, device):
        self.code, self.name, self.device, self.library = code, name, device, None
        self.arity = code.split(f"{name}(")[1].split(")")[0].count(",") + 1

    def __call__(self, grid, block, args):
        if len(args) != self.arity or not all(isinstance(a, ndarray | numpy.int64) for a in args):
            raise TypeError(f"the kernel takes {self.arity} device arrays and int64 scalars")
        if not (grid[0] > 0 and 0 < block[0] <= 1024 and block[0] % 32 == 0):
            raise ValueError(f"invalid launch configuration {grid}, {block}")
        for device in self.device, *(a.device.id for a in args if isinstance(a, ndarray)):
            require(device)
        counts["launches"] += 1
        self.library = self.library or _library(self.code, self.name, self.arity)
        words = [a._host.ctypes.data if isinstance(a, ndarray) else int(a) for a in args]
        packed = (ctypes.c_longlong * len(words))(*words)
        self.library.launch(packed, grid[0], block[0], "__shfl" in self.code)
