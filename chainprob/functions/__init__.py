"""Differentiable functions and the FunctionNodes behind the distributions."""

from chainprob.functions import _kalman as kalman
from chainprob.functions import _mixture as mixtures
from chainprob.functions._arithmetic import (
    add,
    as_dtype,
    choose,
    kept_where,
    minus,
    plus,
    rounded,
    subtract,
    times,
)
from chainprob.functions._bernoulli import BernoulliLogProb, check_extreme_grad
from chainprob.functions._categorical import CategoricalLogProb, Labels, Pick, row_indices
from chainprob.functions._elementwise import (
    Elementwise,
    KernelNode,
    elementwise,
    named,
    node_for,
    row_totals,
    sum_last,
)
from chainprob.functions._gamma_sampler import log_of_draw, log_standard_gamma
from chainprob.functions._linalg import _algebra as algebra
from chainprob.functions._linalg import _checks as matrix_checks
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
from chainprob.functions._linalg._algebra import gram, identity_like, take, transposed
from chainprob.functions._linalg._blas import call_of as blas_call
from chainprob.functions._linalg._cholesky import CorrelationLogdet, factorise, succeeded
from chainprob.functions._linalg._fold import as_stack
from chainprob.functions._linalg._node import linear, working_dtype
from chainprob.functions._linalg._stacks import is_triangular, log_diagonal
from chainprob.functions._log_space import (
    joint_log,
    may_hold_nan,
    safe_exp,
    safe_log,
    without_slope_at_zero,
)
from chainprob.functions._mvn.base import LOG_2PI, gate_from, replaced
from chainprob.functions._mvn.dense import MVNLogProb
from chainprob.functions._mvn.low_rank import LowRankMVNLogProb
from chainprob.functions._mvn.root import COVARIANCE, PRECISION, TRIANGLE, Root, factor_of
from chainprob.functions._mvn.woodbury import Woodbury, factor_of_sum, in_float64
from chainprob.functions._node import Node
from chainprob.functions._sequences import _hmm as hmm
from chainprob.functions._sequences._crf import Chain
from chainprob.functions._sequences._linear import scan
from chainprob.functions._sequences._steps import (
    at_step,
    concatenated,
    flipped,
    joined,
    picked,
    product,
    side_by_side,
    zeros_beside,
)
from chainprob.functions._softmax import log_softmax, logsumexp_last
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
