"""Differentiable functions and the FunctionNodes behind the distributions."""

from chainprob.functions._bernoulli import BernoulliLogProb
from chainprob.functions._categorical import CategoricalLogProb
from chainprob.functions._elementwise import Elementwise, elementwise

__all__ = ["BernoulliLogProb", "CategoricalLogProb", "Elementwise", "elementwise"]
