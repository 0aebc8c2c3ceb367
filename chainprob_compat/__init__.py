"""Make Chainer 7.8.1 import and run on current Python, NumPy and CuPy.

``chainprob.pth`` imports this module at every interpreter start, so that ``import chainer`` works
before ``import chainprob``. It therefore only registers an import hook, and imports nothing that
the interpreter has not loaded already. The repairs are loaded when Chainer is.
"""

import os
import sys

TYPE_CHECKING = False  # Importing ``typing`` alone would take several milliseconds.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

__all__ = ["install", "require_chainer"]

# setup.py puts Chainer here, beside this package.
_BUNDLE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_chainprob_chainer")

_NO_CHAINER = """\
chainprob needs Chainer 7.8.1, and none is installed. Either reinstall chainprob with \
CHAINPROB_BUNDLE_CHAINER unset, so that it brings its own copy, or install Chainer yourself:

    pip install "setuptools>=77,<81"
    pip install --no-build-isolation chainer==7.8.1"""


class _ChainerFinder:
    """A ``sys.meta_path`` entry that passes on everything but Chainer's broken modules."""

    @staticmethod
    def find_spec(
        name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not name.startswith(("chainer.", "chainermn.")):
            return None
        from chainprob_compat import _loading

        return _loading.find_spec(name, path, target, skip=_ChainerFinder)


def install() -> None:
    """Repair Chainer, whether it is imported later or has been already.

    Importing :mod:`chainprob_compat` calls this. Calling it again does no harm.
    """
    # Last on the path, so that the user's own Chainer wins. Where .pth files are read it is there.
    if _BUNDLE not in sys.path and os.path.isdir(_BUNDLE):
        sys.path.append(_BUNDLE)
    if _ChainerFinder in sys.meta_path:
        return
    sys.meta_path.insert(0, _ChainerFinder)
    if any(name.startswith("chainer.") for name in list(sys.modules)):
        from chainprob_compat import _loading

        _loading.catch_up()


def require_chainer() -> None:
    """Call :func:`install` and check that there is a Chainer, without importing it.

    Raises:
        ImportError: If there is none. The message says what to install.
    """
    from importlib.util import find_spec

    install()
    if sys.modules.get("chainer") is not None:
        return
    spec = find_spec("chainer")
    # Any folder called "chainer" is found as a namespace package, which has no origin.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(_NO_CHAINER, name="chainer")


install()
