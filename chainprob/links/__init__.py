"""Trainable distributions and normalising flows."""

from chainprob.links._autoregressive import MaskedAutoregressive, SplineAutoregressive
from chainprob.links._coupling import AffineCoupling, SplineCoupling
from chainprob.links._flow import Flow
from chainprob.links._head import DistributionHead
from chainprob.links._invertible_linear import InvertibleLinear
from chainprob.links._trainable import Trainable

__all__ = [
    "AffineCoupling",
    "DistributionHead",
    "Flow",
    "InvertibleLinear",
    "MaskedAutoregressive",
    "SplineAutoregressive",
    "SplineCoupling",
    "Trainable",
]
