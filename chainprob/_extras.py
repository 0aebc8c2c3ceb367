"""Import what only an extra installs."""

from typing import Any

from chainprob import kernels


def needed(module: str, caller: str, extra: str) -> Any:
    try:
        return kernels.imported(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{caller} needs {error.name}: pip install 'chainprob[{extra}]'", name=error.name
        ) from error
