"""The families. ``import chainprob.distributions as D`` replaces Chainer's module."""

from chainprob.distributions._fused import (
    ElementwiseDistribution,
    fused,
    fused_kl,
    fused_property,
)
from chainprob.distributions._parametric import parameter
from chainprob.distributions.bernoulli import Bernoulli
from chainprob.distributions.categorical import Categorical
from chainprob.distributions.independent import Independent
from chainprob.distributions.normal import Normal

__all__ = [
    "Bernoulli",
    "Categorical",
    "ElementwiseDistribution",
    "Independent",
    "Normal",
    "fused",
    "fused_kl",
    "fused_property",
    "parameter",
]
