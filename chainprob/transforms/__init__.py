"""Differentiable maps with inverses and log-determinants, for changes of variable."""

from chainprob.transforms._base import Transform
from chainprob.transforms._cdf import Cdf
from chainprob.transforms._compose import Compose, Independent
from chainprob.transforms._joined import Cat, Stack
from chainprob.transforms._matrices import CorrCholesky, LowerCholesky, PositiveDefinite
from chainprob.transforms._rearranging import Permute, Reshape
from chainprob.transforms._registry import transform_to
from chainprob.transforms._scalars import Abs, Affine, Exp, Power, Sigmoid, Softplus, Tanh
from chainprob.transforms._vectors import Ordered, Softmax, StickBreaking

__all__ = [
    "Abs",
    "Affine",
    "Cat",
    "Cdf",
    "Compose",
    "CorrCholesky",
    "Exp",
    "Independent",
    "LowerCholesky",
    "Ordered",
    "Permute",
    "PositiveDefinite",
    "Power",
    "Reshape",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Stack",
    "StickBreaking",
    "Tanh",
    "Transform",
    "transform_to",
]
