"""For families that can compute either tail directly."""

from chainprob.kernels import Expr, formula, ops


def log_tail(log_near: Expr, log_far: Expr) -> Expr:
    """The near tail. Close to 1 it is known best from the far one, which is then small."""
    return ops.where(log_far < -1, ops.log1mexp(log_far), log_near)


@formula
def tail_given_far(near: Expr, far: Expr) -> Expr:
    """The same for tails that are sums over classes or components."""
    return ops.where(far < 0.5, 1 - far, near)


@formula
def log_tail_given_far(log_near: Expr, far: Expr) -> Expr:
    return ops.where(far < 0.5, ops.log1p(-far), log_near)
