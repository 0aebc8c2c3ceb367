"""Exact inference: sums of products in a semiring, with plates, adjoints and Markov chains."""

from chainprob.contraction._einsum import einsum, einsum_adjoint
from chainprob.contraction._factor_graph import FactorGraph
from chainprob.contraction._gaussian import GaussianFactor
from chainprob.contraction._markov import markov_product
from chainprob.contraction._tape import AdjointTape

__all__ = [
    "AdjointTape",
    "FactorGraph",
    "GaussianFactor",
    "einsum",
    "einsum_adjoint",
    "markov_product",
]
