"""Batched, broadcasting linear algebra, differentiable to any order."""

from chainprob.functions._linalg._cholesky import cholesky, logdet
from chainprob.functions._linalg._eigh import eigh
from chainprob.functions._linalg._solves import cholesky_solve, solve_triangular
from chainprob.functions._linalg._structure import (
    add_diagonal,
    congruence,
    pack_tril,
    symmetrize,
    unpack_tril,
)

__all__ = [
    "add_diagonal",
    "cholesky",
    "cholesky_solve",
    "congruence",
    "eigh",
    "logdet",
    "pack_tril",
    "solve_triangular",
    "symmetrize",
    "unpack_tril",
]
