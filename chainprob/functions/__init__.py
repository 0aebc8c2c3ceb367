"""Differentiable functions and the FunctionNodes behind the distributions."""

from chainprob.functions._bernoulli import BernoulliLogProb
from chainprob.functions._categorical import CategoricalLogProb
from chainprob.functions._elementwise import Elementwise, elementwise
from chainprob.functions._linalg import (
    add_diagonal,
    cholesky,
    cholesky_solve,
    congruence,
    eigh,
    logdet,
    pack_tril,
    solve_triangular,
    symmetrize,
    unpack_tril,
)
from chainprob.functions._mvn import MVNLogProb
from chainprob.functions._mvn_low_rank import LowRankMVNLogProb
from chainprob.functions._special import (
    betainc,
    gammainc,
    gammaincc,
    lbeta,
    log1mexp,
    log_i0,
    log_i1,
    log_ndtr,
    logsumexp,
    xlog1py,
    xlogy,
)

__all__ = [
    "BernoulliLogProb",
    "CategoricalLogProb",
    "Elementwise",
    "LowRankMVNLogProb",
    "MVNLogProb",
    "add_diagonal",
    "betainc",
    "cholesky",
    "cholesky_solve",
    "congruence",
    "eigh",
    "elementwise",
    "gammainc",
    "gammaincc",
    "lbeta",
    "log1mexp",
    "log_i0",
    "log_i1",
    "log_ndtr",
    "logdet",
    "logsumexp",
    "pack_tril",
    "solve_triangular",
    "symmetrize",
    "unpack_tril",
    "xlog1py",
    "xlogy",
]
