"""Lets SciPy's optimisers minimise a function written in Chainer."""

from chainprob.optimize._hessian import hessian
from chainprob.optimize._minimize import minimize
from chainprob.optimize._objective import value_and_grad

__all__ = ["hessian", "minimize", "value_and_grad"]
