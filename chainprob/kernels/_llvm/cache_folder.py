"""Where machine code is kept between processes, and what makes it fit this machine."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding

_CHECKSUM_BYTES = 32


def cache_root() -> Path:
    """The folder. Raises ``OSError`` or ``RuntimeError`` if there is none that is safe to use."""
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
def processor() -> tuple[str, str]:
    """The name and features of the CPU to compile for, which Numba's variables override."""
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None and name != "generic":
        try:
            features = llvmlite.binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot tell on every system
            features = ""
    return name or llvmlite.binding.get_host_cpu_name(), features or ""


@functools.cache
def _toolchain() -> str:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return repr((digest.hexdigest(), processor(), sys.version, llvmlite.__version__))


def entry_name(identity: str) -> str:
    """A name for the code that ``identity`` and the source of ``kernels`` determine."""
    return "chainprob_" + hashlib.sha256((identity + _toolchain()).encode()).hexdigest()[:32]


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    checksum, code = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(path: Path, code: bytes) -> None:
    handle, draft = tempfile.mkstemp(prefix="draft-", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def cached_code(name: str, make: Callable[[], bytes]) -> bytes:
    """What ``make`` returns, through a file that starts with a checksum of the rest."""
    try:
        path = cache_root() / f"{name}.o"
    except (OSError, RuntimeError):  # no usable folder: work from memory
        return make()
    code = _read(path)
    if code is None:
        code = make()
        with contextlib.suppress(OSError):
            _write(path, code)
    return code
