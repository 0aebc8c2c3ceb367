"""What wrappers of continuous scalars need to answer at Points, which they do in float64."""

from __future__ import annotations

from typing import Any

import chainer
from chainer import Variable
from chainer.backends import cuda

from chainprob.distributions._wrappers.base import float64_copy
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import FLOAT64, NAN, Expr, formula, ops
from chainprob.transforms import (
    Between,
    Place,
    Rounded,
    exact_log_prob_at,
    intervals,
    logit_cdf_at,
    supports,
)

_MOST_STEPS = 60


@formula
def _reachable_level(logit: Expr) -> Expr:
    return ops.sigmoid(ops.clip(logit, -690, 20))


@formula
def _is_far(logit: Expr) -> Expr:
    return ops.where((logit > 12) | (logit < -690), 1, 0)


@formula
def _newton_step(u: Expr, wanted: Expr, found: Expr, log_prob: Expr) -> Expr:
    step = (wanted - found) * ops.exp(intervals.log_sigmoid_slope(found) - log_prob)
    return ops.where(ops.isinf(wanted), wanted, u + step)


@formula
def _unsettled(before: Expr, after: Expr) -> Expr:
    return ops.where(abs(after - before) > 1e-9 * (1 + abs(after)), 1, 0)


@formula
def _if_settled(u: Expr, unsettled: Expr) -> Expr:
    return u * ops.where(unsettled == 0, 1, NAN)


def quantile_point(d: Any, logit: Variable, x: Variable | None = None) -> Between | None:
    """The quantile of ``d``: from its ``icdf``, or from ``x``, and where that saturates by Newton.

    This waits for a GPU, as the search for a wrapper's quantile does.
    """
    wide = float64_copy(d)
    domain: Any = supports.hull(d.domain)
    if wide is None or supports.is_unbounded(domain):
        return None
    logit, low, high = as_dtype(logit, FLOAT64), domain.low, domain.high
    bounds = [Place.of(logit).put(bound) for bound in (low, high)]
    x = wide.icdf(node_for(_reachable_level).over([logit])) if x is None else x
    inside = node_for(supports.strictly_within).over([x, *bounds])
    u = node_for(intervals.into_interval_inverse).over([inside, *bounds])

    def stepped(u: Variable) -> Any:
        point = Between(u, low, high)
        found, log_prob = logit_cdf_at(wide, point), exact_log_prob_at(wide, point)
        if found is None or log_prob is None:
            return None
        return node_for(_newton_step).over([u, logit, found, log_prob])

    def is_any(mask: Any) -> bool:
        return bool(cuda.to_cpu(mask.any()))

    drift = Rounded(x, low, high).drift(x)
    if is_any(node_for(_is_far).over([logit]).array) or (drift and is_any(drift[1])):
        with chainer.no_backprop_mode():
            for _ in range(_MOST_STEPS):
                if (after := stepped(u)) is None:
                    return None
                u, unsettled = after, node_for(_unsettled).over([u, after]).array
                if not is_any(unsettled):
                    break
        if chainer.config.enable_backprop:  # from a root, two steps give three derivatives
            u = stepped(stepped(u))
        u = node_for(_if_settled).over([u, unsettled])
    return Between(as_dtype(u, d._dtype), low, high)
