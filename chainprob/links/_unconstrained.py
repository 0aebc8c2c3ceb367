"""How one argument of a family is made from an unconstrained Parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import constraints
from chainprob import distributions as D
from chainprob._cache import Holder
from chainprob.distributions import describe_violation
from chainprob.functions import as_dtype, node_for
from chainprob.kernels import Expr, formula, ops
from chainprob.transforms import Transform, intervals, transform_to


@formula
def _pin(value: Expr, pinned: Expr) -> Expr:
    return ops.where(ops.isinf(pinned), pinned, value)


@formula
def _above(raw: Expr, low: Expr) -> Expr:
    return ops.where(ops.isinf(low), raw, low + ops.exp(raw))


@formula
def _below(raw: Expr, high: Expr) -> Expr:
    return ops.where(ops.isinf(high), raw, high - ops.exp(raw))


def declared_constraints(family: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The constraint on each argument, as far as ``family`` states them."""
    if (getattr(family, "__module__", None) or "").startswith("chainer.distributions."):
        family = getattr(D, family.__name__, family)
    declared = dict(getattr(family, "arg_constraints", {}))
    if isinstance(family, type) and issubclass(family, D.Wishart | D.InverseWishart):
        for name in ("scale_matrix", "scale_tril"):
            scale: Any = arguments.get(name)
            shape = scale.shape if hasattr(scale, "shape") else np.shape(scale)
            if shape:
                declared["df"] = constraints.Interval(shape[-1] - 1.0, np.inf, "neither")
    return declared


def _is_built_in(family: Any) -> bool:
    bases = getattr(family, "__mro__", ())
    return any(
        getattr(D, base.__name__, None) is base
        for base in bases
        if base is not D.ElementwiseDistribution
    )


def settings(family: Any) -> list[str]:
    """The continuous arguments that describe the data or the method, and are not usually learnt."""
    if not _is_built_in(family) or issubclass(family, D.Uniform):
        return []
    names = "low", "high", "width", "temperature", "adjacency"
    return [name for name in names if name in declared_constraints(family, {})]


def ordered_pair(family: Any) -> tuple[str, str]:
    """The names of two arguments of which the first must stay below the second."""
    return getattr(family, "ordered", None) or (
        ("low", "high") if "low" in settings(family) else ("", "")
    )


class Unconstrained(Holder):
    """Maps the reals onto an argument's constraint. Its infinite entries stay where they are.

    Args:
        constraint: A Constraint, or the Transform to use.
        bound: Instead, the argument that this one stays beyond, with 1 for above or -1 for below.
    """

    def __init__(self, constraint: Any, bound: tuple[str, int] | None = None) -> None:
        given = isinstance(constraint, Transform)
        self.transform = constraint if given else transform_to(constraint)
        self.constraint = constraint.codomain if given else constraint
        self.bound = bound
        self.pinned: Variable | None = None

    @property
    def edges(self) -> tuple[str, ...]:
        """The arguments that this one is computed from."""
        return self.bound[:1] if self.bound else ()

    def start(self, what: str, name: str, value: np.ndarray, *edges: Any) -> np.ndarray:
        """Check the initial ``value``, and return it unconstrained."""
        ndim = self.constraint.event_ndim
        if value.ndim < ndim:
            raise ValueError(
                f"{what}: {name} needs at least {ndim} axes, but has shape {value.shape}"
            )
        if not self.constraint.holds_everywhere(value):
            raise ValueError(f"{what}: {describe_violation(name, value, self.constraint)}")
        infinite = np.isinf(value)
        if infinite.any():
            self.pinned = Variable(np.where(infinite, value, 0), requires_grad=False)
        # Pinned entries get a finite stand-in, or weight decay would turn them into NaN.
        with chainer.no_backprop_mode(), np.errstate(all="ignore"):
            if self.bound:
                (other, side), (edge,) = self.bound, edges
                gap = side * (value - edge)
                if not np.all(gap > 0):
                    raise ValueError(
                        f"{what}: {name} must be {'above' if side > 0 else 'below'} {other}"
                    )
                raw = np.where(infinite, 0, np.where(np.isinf(edge), value, np.log(gap)))
            else:
                raw = self.transform.inverse(np.where(infinite, 1, value).astype(value.dtype)).array
        if not np.isfinite(raw).all():
            raise ValueError(
                f"{what}: {name} lies on the edge of the {self.constraint}, where no gradient can "
                f"move it; start inside, or pass fixed={name!r}"
            )
        return np.array(raw, value.dtype)

    def __call__(self, raw: Variable, *edges: Variable) -> Variable:
        if self.bound:
            value = node_for(_above if self.bound[1] > 0 else _below).over([raw, *edges])
        else:
            value = as_dtype(self.transform(raw), raw.dtype)
        return value if self.pinned is None else node_for(_pin).over([value, self.pinned])


class Enclosed(Unconstrained):
    """Keeps an argument between two others, which may be trained too."""

    def __init__(self, low: str, high: str) -> None:
        super().__init__(constraints.real)
        self.limits = low, high

    @property
    def edges(self) -> tuple[str, ...]:
        return self.limits

    def start(self, what: str, name: str, value: np.ndarray, *edges: Any) -> np.ndarray:
        value = super().start(what, name, value)
        if not np.all((edges[0] < value) & (value < edges[1])):
            raise ValueError(
                f"{what}: {name} must start strictly between {' and '.join(self.limits)}, "
                f"unless you pass fixed={name!r}"
            )
        return np.array(np.log(value - edges[0]) - np.log(edges[1] - value), value.dtype)

    def __call__(self, raw: Variable, *edges: Variable) -> Variable:
        return node_for(intervals.into_interval).over([raw, *edges])
