"""One formula, run on NumPy, as a compiled loop and as a CUDA kernel. Arrays only, no Variables."""

from chainprob.kernels import ops
from chainprob.kernels._expr import Expr
from chainprob.kernels._formula import Formula, formula

__all__ = ["Expr", "Formula", "formula", "ops"]
