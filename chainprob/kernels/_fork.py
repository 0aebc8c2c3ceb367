"""Keep locks usable in a forked child."""

import os
from typing import Any


def hold_across_fork(lock: Any) -> None:
    """Make a fork wait for ``lock``, so that the child never finds it held by a lost thread."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
