"""Compile a Numba function once for each user and machine.

Numba caches only functions that have a source file, and trusts what it reads back. So each
kernel gets a folder with a stub module and Numba's files. The folder is filled under a temporary
name, sealed with a checksum, and renamed into place; one whose seal is broken is rebuilt.
"""

import contextlib
import hashlib
import shutil
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from chainprob.kernels._fork import no_fork
from chainprob.kernels._llvm.cache_folder import cache_root, entry_name

_SEAL = "sha256"
_loaded: dict[str, Any] = {}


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
        signature,
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        _nrt=False,
        cache=bool(folder),
    )
    return jit(module.kernel)


def _through_disk(name: str, source: str, body: Any, signature: Any) -> Any:
    root = cache_root()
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
    name = entry_name(repr((identity, str(signature), numba.__version__)))
    arguments = ", ".join(f"x{index}" for index in range(len(signature.args)))
    source = f"def kernel({arguments}):\n    return body({arguments})\n"
    with no_fork:
        if name not in _loaded:
            try:
                _loaded[name] = _through_disk(name, source, body, signature)
            except (OSError, RuntimeError):  # no usable folder: work from memory
                _loaded[name] = _jit(name, source, body, signature, None)
        return _loaded[name]
