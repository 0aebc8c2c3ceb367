"""Apply the repairs as Chainer's modules load, or afterwards if they already have."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from chainprob_compat._repairs import REPAIRS, Repair


class _RepairingLoader:
    """Runs a module's real loader inside its repair."""

    def __init__(self, loader: Any, repair: Repair) -> None:
        self._loader = loader
        self._repair = repair

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # Step aside, so that inspect, pkgutil and debuggers see an ordinary module.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        if self._repair.run_source:
            with self._repair.while_loading():
                self._loader.exec_module(module)
        self._repair.once_loaded(module)


def find_spec(
    name: str, path: Sequence[str] | None, target: ModuleType | None, *, skip: object
) -> ModuleSpec | None:
    """Return a spec that loads and repairs ``name``, or None if it needs no repair.

    Locating the module is left to the finders on ``sys.meta_path`` other than ``skip``.
    """
    if name not in REPAIRS:
        return None
    for finder in sys.meta_path:
        if finder is skip or not hasattr(finder, "find_spec"):
            continue
        spec = finder.find_spec(name, path, target)
        if spec is not None:
            loader: Any = _RepairingLoader(spec.loader, REPAIRS[name])
            spec.loader = loader
            return spec
    return None


def catch_up() -> None:
    """Deal with an ``import chainer`` that ran before the hook was registered."""
    if "chainer" not in sys.modules:
        # It failed part way. The submodules it left refer to the abandoned package object, and
        # a second import would reuse them.
        for name in [name for name in sys.modules if name.startswith("chainer.")]:
            del sys.modules[name]
        return
    for name, repair in REPAIRS.items():
        module = sys.modules.get(name)
        if module is not None:
            repair.once_loaded(module)
