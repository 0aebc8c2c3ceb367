"""For families that can compute either tail directly."""

from chainprob.kernels import Expr, ops


def log_tail(log_near: Expr, log_far: Expr) -> Expr:
    """The near tail. Close to 1 it is known best from the far one, which is then small."""
    return ops.where(log_far < -1, ops.log1mexp(log_far), log_near)
