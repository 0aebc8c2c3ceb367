"""Differentiable probability distributions for Chainer."""

import chainprob_compat

chainprob_compat.require_chainer()

from chainprob import (  # noqa: E402
    constraints,
    contraction,
    distributions,
    estimators,
    functions,
    kernels,
    links,
    optimize,
    transforms,
)
from chainprob._cache import cached_property  # noqa: E402
from chainprob._distribution import Distribution  # noqa: E402
from chainprob._flatten import flatten, flatten_func  # noqa: E402
from chainprob._kl import cross_entropy, kl_divergence, register_kl  # noqa: E402

__version__ = "0.1.0"

__all__ = [
    "Distribution",
    "cached_property",
    "constraints",
    "contraction",
    "cross_entropy",
    "distributions",
    "estimators",
    "flatten",
    "flatten_func",
    "functions",
    "kernels",
    "kl_divergence",
    "links",
    "optimize",
    "register_kl",
    "transforms",
]
