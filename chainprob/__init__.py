"""Differentiable probability distributions for Chainer."""

from typing import TYPE_CHECKING, Any

import chainprob_compat

chainprob_compat.require_chainer()

from chainprob import constraints, distributions, functions, kernels, transforms  # noqa: E402
from chainprob._cache import cached_property  # noqa: E402
from chainprob._distribution import Distribution  # noqa: E402
from chainprob._flatten import flatten, flatten_func  # noqa: E402
from chainprob._kl import cross_entropy, kl_divergence, register_kl  # noqa: E402
from chainprob.distributions import concatenate, stack  # noqa: E402

if TYPE_CHECKING:
    from chainprob import contraction, estimators, infer, links, optimize, timeseries
    from chainprob._jit import JitError, JitUpdater, jit, jit_update, jit_value_and_grad
    from chainprob._plot import plot

__version__ = "0.1.0"

__all__ = [
    "Distribution",
    "JitError",
    "JitUpdater",
    "cached_property",
    "concatenate",
    "constraints",
    "contraction",
    "cross_entropy",
    "distributions",
    "estimators",
    "flatten",
    "flatten_func",
    "functions",
    "infer",
    "jit",
    "jit_update",
    "jit_value_and_grad",
    "kernels",
    "kl_divergence",
    "links",
    "optimize",
    "plot",
    "register_kl",
    "stack",
    "timeseries",
    "transforms",
]


def __getattr__(name: str) -> Any:
    """Import on first use the modules that the distributions do not need."""
    if name in ("contraction", "estimators", "infer", "links", "optimize", "testing", "timeseries"):
        return kernels.imported(f"{__name__}.{name}")
    if name in __all__:
        module = "_plot" if name == "plot" else "_jit"
        return getattr(kernels.imported(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
