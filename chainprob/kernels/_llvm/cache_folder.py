"""Where machine code is kept between processes, and what makes it fit this machine."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import llvmlite.binding

from chainprob.kernels._buffers import megabytes

_CHECKSUM_BYTES = 32
_MAX_BYTES = megabytes("CHAINPROB_CACHE_MB", 256)
_OURS = re.compile(r"chainprob_[0-9a-f]{32}(\.o)?")  # earlier releases also made folders
_room: dict[Path, float] = {}  # what this process may write before it looks at a folder again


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
    with contextlib.suppress(OSError):
        os.utime(path)  # what is in use is not old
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


def _trim(root: Path) -> float:
    """Delete the oldest entries of a full folder, and return the bytes that are then free."""
    entries = []
    for path in filter(lambda path: _OURS.fullmatch(path.name), root.iterdir()):
        with contextlib.suppress(OSError):  # another process is trimming too
            files = path.rglob("*") if path.is_dir() else [path]
            entries.append((path.stat().st_mtime, sum(x.stat().st_size for x in files), path))
    free = _MAX_BYTES - sum(size for _, size, _ in entries)
    wanted = 0 if free >= 0 else _MAX_BYTES // 10  # so that the next write need not look again
    for _, size, path in sorted(entries):
        if free >= wanted:
            break
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
        free += size
    return free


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
            room = _room.get(path.parent, 0) - len(code) - _CHECKSUM_BYTES
            _room[path.parent] = room if room >= 0 else _trim(path.parent)
    return code
