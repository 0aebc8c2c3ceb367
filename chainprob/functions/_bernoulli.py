"""The Bernoulli log-probability."""

import functools

from chainprob import constraints
from chainprob.functions._elementwise import Elementwise
from chainprob.kernels import INF, NAN, Expr, Formula, formula, log1p_of_fraction, ops, strains_exp


def _not_binary(x: Expr) -> Expr:
    return (x != 0) & (x != 1)


def _if_infinite(logit: Expr, special: Expr | float, ordinary: Expr) -> Expr:
    return ops.rarely(strains_exp(logit), ops.where(ops.isinf(logit), special, ordinary), ordinary)


@formula
def _residual(logit: Expr, x: Expr) -> Expr:
    """``x - sigmoid(logit)``, from the smaller of the two probabilities, to keep its digits."""
    odds = ops.exp(-abs(logit))
    lesser = odds / (1 + odds)
    return ops.where(logit > 0, (x - 1) + lesser, x - lesser)


_residual.partials(lambda logit, x: (-ops.sigmoid(logit) * ops.sigmoid(-logit), 1))


@functools.cache
def _from_logit(binary_check: bool, extreme_grad: str) -> Formula:
    def refused(logit: Expr, x: Expr) -> Expr:
        return _not_binary(x) & (x == x) & (logit == logit)

    @formula  # NaN carries through by itself, so this hot formula does without a guard
    def bernoulli_log_prob(logit: Expr, x: Expr) -> Expr:
        ordinary = ops.where(logit > 0, x - 1, x) * logit - log1p_of_fraction(ops.exp(-abs(logit)))
        certain = ops.log(ops.where(logit > 0, x, 1 - x))
        value = _if_infinite(logit, certain, ordinary)
        return ops.where(refused(logit, x), -INF, value) if binary_check else value

    @bernoulli_log_prob.partials
    def _(logit: Expr, x: Expr) -> tuple[Expr, Expr]:
        by_logit = _residual(logit, x)
        gap = ops.where(logit > 0, x, x - 1)
        by_x = _if_infinite(logit, ops.where(gap == 0, 0, 1 / gap), logit)
        if extreme_grad == "nan":
            by_logit = _if_infinite(logit, NAN, by_logit)
        if binary_check:
            by_logit = ops.where(refused(logit, x), NAN if extreme_grad == "nan" else 0, by_logit)
            by_x = ops.where(refused(logit, x), 0, by_x)
        return by_logit, by_x

    return bernoulli_log_prob


@functools.cache
def _from_p(binary_check: bool) -> Formula:
    def is_certain(p: Expr) -> Expr:
        return (p == 0) | (p == 1)

    def is_impossible(p: Expr, x: Expr) -> Expr:
        opposite = is_certain(p) & (x == 1 - p)
        return opposite | _not_binary(x) if binary_check else opposite

    @formula(p=constraints.unit_interval, x=constraints.extended_real)
    def bernoulli_log_prob(p: Expr, x: Expr) -> Expr:
        ordinary = x * ops.log(p) + (1 - x) * ops.log1p(-p)
        value = ops.rarely(is_certain(p), ops.log(ops.where(p == 1, x, 1 - x)), ordinary)
        return ops.where(is_impossible(p, x), -INF, value)

    @bernoulli_log_prob.partials
    def _(p: Expr, x: Expr) -> list[Expr]:
        by_p = ops.quotient(x, p) - ops.quotient(1 - x, 1 - p)
        by_x = ops.rarely(is_certain(p), 1 / (x - (1 - p)), ops.logit(p))
        return [ops.where(is_impossible(p, x), 0, slope) for slope in (by_p, by_x)]

    return bernoulli_log_prob


def check_extreme_grad(extreme_grad: str) -> None:
    if extreme_grad not in ("nan", "limit"):
        raise ValueError(f"Bernoulli: extreme_grad must be 'nan' or 'limit', not {extreme_grad!r}")


class BernoulliLogProb(Elementwise):
    """``x * logit - softplus(logit)``, applied to ``(logit, x)``.

    Args:
        binary_check: Score any ``x`` but 0 and 1 as ``-inf``.
        extreme_grad: The gradient at an infinite logit or a refused ``x``: ``"nan"``, as in
            Chainer, or ``"limit"``.
        given: ``"p"`` to apply the node to ``(p, x)`` instead.
    """

    def __init__(
        self, binary_check: bool = False, extreme_grad: str = "nan", *, given: str = "logit"
    ) -> None:
        check_extreme_grad(extreme_grad)
        if given not in ("logit", "p"):
            raise ValueError(f"BernoulliLogProb: given must be 'logit' or 'p', not {given!r}")
        checked = bool(binary_check)
        super().__init__(_from_p(checked) if given == "p" else _from_logit(checked, extreme_grad))
