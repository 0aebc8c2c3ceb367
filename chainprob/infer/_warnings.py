"""The warnings about a fit."""

import inspect
import warnings


class InferenceWarning(RuntimeWarning):
    """A result that should not be trusted as it stands, or a model that runs slowly."""

    __module__ = "chainprob.infer"


def warn(message: str) -> None:
    """At the user's line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("chainprob."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, InferenceWarning, stacklevel=level)
