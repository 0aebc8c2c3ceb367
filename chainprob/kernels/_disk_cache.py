"""Compile a Numba function once for each user and machine.

Numba caches only functions that have a source file, and trusts what it reads back. So each
kernel gets a folder with a stub module and Numba's files. The folder is filled under a temporary
name, sealed with a checksum, and renamed into place; one whose seal is broken is rebuilt.
"""

import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding
import numba

from chainprob.kernels._expr import hold_across_fork

_EXP_SOURCES = "_elementary.py", "_coefficients.py"
_SEAL = "sha256"
_loaded: dict[str, Any] = {}
_lock = threading.RLock()

# A child forked in the middle of a compile would inherit Numba's lock, held for ever.
hold_across_fork(_lock)


def _cache_root() -> Path:
    if chosen := os.environ.get("CHAINPROB_CACHE_DIR"):
        root = Path(chosen)
    else:
        base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
        root = Path(base or Path.home() / ".cache", "chainprob")
    root = root.absolute() / "kernels"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = root.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others could plant machine code in {root}")
    return root


@functools.cache
def _toolchain() -> str:
    """Everything besides the program that shapes the machine code."""
    here = Path(__file__).parent
    digest = hashlib.sha256()
    for name in (
        "_disk_cache.py",
        "_loop_nest.py",
        "_loops.py",
        "_rows.py",
        "_simd.py",
        *_EXP_SOURCES,
    ):
        digest.update((here / name).read_bytes())
    cpu = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    features = numba.core.codegen.get_host_cpu_features(), numba.config.CPU_FEATURES
    versions = sys.version, numba.__version__, llvmlite.__version__
    return repr((digest.hexdigest(), cpu, features, versions))


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != _SEAL:
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest().encode()


def _is_sealed(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _jit(name: str, source: str, body: Any, signature: Any, folder: Path | None) -> Any:
    module = sys.modules[name] = types.ModuleType(name)  # Numba looks it up to load the cache
    module.__dict__["body"] = body
    filename = str(folder / "kernel.py") if folder else f"<{name}>"
    exec(compile(source, filename, "exec"), module.__dict__)
    jit = numba.njit(
        signature, nogil=True, error_model="numpy", no_cfunc_wrapper=True, cache=bool(folder)
    )
    return jit(module.kernel)


def _through_disk(name: str, source: str, body: Any, signature: Any) -> Any:
    root = _cache_root()
    folder = root / name
    if _is_sealed(folder):
        return _jit(name, source, body, signature, folder)
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=root))
    try:
        (draft / "kernel.py").write_text(source)
        kernel = _jit(name, source, body, signature, draft)
        (draft / _SEAL).write_bytes(_checksum(draft))
        if not _is_sealed(folder):  # another process may have finished first
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                draft.rename(folder)
        return kernel
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def compiled(identity: str, body: Any, signature: Any) -> Callable[..., Any]:
    """Return a GIL-free function that calls ``body``, which ``identity`` must determine fully."""
    text = repr((identity, str(signature), _toolchain()))
    name = "chainprob_" + hashlib.sha256(text.encode()).hexdigest()[:32]
    arguments = ", ".join(f"x{index}" for index in range(len(signature.args)))
    source = f"def kernel({arguments}):\n    return body({arguments})\n"
    with _lock:
        if name not in _loaded:
            try:
                _loaded[name] = _through_disk(name, source, body, signature)
            except (OSError, RuntimeError):  # no usable folder: work from memory
                _loaded[name] = _jit(name, source, body, signature, None)
        return _loaded[name]
