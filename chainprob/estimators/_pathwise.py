"""Tells which gradient estimator is unbiased for a distribution."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from typing import Any

import chainer
from chainer import Variable

from chainprob import constraints
from chainprob import distributions as D
from chainprob._cache import reachable

# Besides these, `low` and `high` are edges in any class that has them.
_EDGES: dict[type, tuple[str, ...]] = {
    D.Delta: ("value",),
    D.GeneralizedPareto: ("loc",),
    D.Pareto: ("scale",),
    chainer.distributions.Pareto: ("scale",),
}


def _parts(q: chainer.Distribution) -> list[Any]:
    """``q`` and the distributions inside it."""
    return [part for _, part in reachable(q) if isinstance(part, chainer.Distribution)]


def _wanting(holder: Any) -> list[Variable]:
    return [v for _, v in reachable(holder) if isinstance(v, Variable) and v.requires_grad]


def _upstream(variable: Variable, stop: Container[int] = ()) -> Iterator[Any]:
    """The graph nodes that ``variable`` came from, its own included, short of those in ``stop``."""
    stack, seen = [variable.node], {id(variable.node)}
    while stack:
        node = stack.pop()
        yield node
        for source in node.creator_node.inputs if node.creator_node else ():
            if source.requires_grad and id(source) not in seen and id(source) not in stop:
                seen.add(id(source))
                stack.append(source)


def carries_whole_gradient(q: chainer.Distribution, x: Variable, scored: bool) -> bool:
    """Whether differentiating through ``x``, a draw from ``q``, is unbiased.

    ``scored`` says that the estimate includes ``q.log_prob(x)``, which jumps at a censored bound.
    """
    declared = getattr(q, "has_rsample", None)
    if declared is False or x.dtype.kind != "f" or not x.requires_grad:
        return False
    biased = (D.OneHotCategoricalStraightThrough, *[D.Censored] * scored)
    if any(isinstance(part, biased) for part in _parts(q)):
        return False
    if declared:
        return True
    # Chainer's own Gamma passes on the gradient of theta but not of k, which may share a source.
    if any(isinstance(p, chainer.distributions.Gamma) and p.k.requires_grad for p in _parts(q)):
        return False
    held = _wanting(q)
    held_nodes = {id(variable.node) for variable in held}
    reached = {id(node) for node in _upstream(x)}

    def is_derived(variable: Variable) -> bool:
        return all(node.creator_node for node in _upstream(variable, held_nodes))

    return all(id(variable.node) in reached or is_derived(variable) for variable in held)


def _has_edge(q: Any) -> bool:
    domain = getattr(q, "domain", constraints.real)
    while isinstance(domain, constraints.Independent):
        domain = domain.base
    if domain.discrete or not isinstance(domain, constraints.Interval):
        return domain.discrete
    return not all(isinstance(b, float) and math.isinf(b) for b in (domain.low, domain.high))


def moving_edge(q: chainer.Distribution) -> str | None:
    """Name a parameter that wants a gradient and moves a jump in the density, if there is one."""
    for part in _parts(q):
        names = [n for family, edges in _EDGES.items() if isinstance(part, family) for n in edges]
        for name in (*names, "low", "high"):
            edge = getattr(part, name, None)
            if isinstance(edge, Variable) and edge.requires_grad:
                return f"{type(part).__name__}'s {name}"
        if isinstance(part, D.TransformedDistribution) and _wanting(part.transforms):
            inner = [p for p in _parts(part.base)[1:] if not isinstance(p, D.Categorical)]
            if any(map(_has_edge, [part.base, *inner])):
                return "a parameter of its transforms"
    return None
