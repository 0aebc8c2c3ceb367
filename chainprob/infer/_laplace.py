"""The mode of a log density, and the normal distribution that fits it there."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from scipy import special

from chainprob._jit import JitError
from chainprob.infer._draws import Arrays
from chainprob.infer._model import INVALID, Model, in_float64
from chainprob.infer._space import Params, Space, entry_name, listed
from chainprob.optimize import hessian, minimize, value_and_grad

_SINGULAR = 1e-12  # an eigenvalue of the Hessian, once its diagonal is 1
_PROBE = 1e-3  # in standard errors


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Laplace:
    """What :func:`laplace` returns. It prints as a table, and can be pickled."""

    estimates: Arrays
    """The mode, by name, on the constrained scale."""
    standard_errors: Arrays
    """Shaped like the estimates."""
    covariance: np.ndarray
    """Of all the estimates' entries, in the order of :attr:`names`."""
    names: list[str]
    """The name of each entry, such as ``"beta[1]"``."""
    log_density: float
    """At the mode, with no Jacobian term: for a likelihood, its maximum."""
    log_evidence: float
    """Laplace's estimate of the logarithm of the density's integral."""
    _space: Space
    _mode: np.ndarray
    _axes: np.ndarray

    def sample(self, draws: int = 1000, rng: np.random.Generator | None = None) -> Arrays:
        """Draws that are normal on the free scale, and so obey the constraints, along axis 0."""
        noise = (rng or np.random).standard_normal((draws, len(self._mode)))
        return self._space.arrays(self._mode + noise @ self._axes.T)

    def interval(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Wald's intervals. Those of a bounded scalar are made on the free scale, and mapped."""
        if not 0 < level < 1:
            raise ValueError(f"interval: level must lie between 0 and 1, not {level}")
        reach, found = special.ndtri(0.5 + level / 2), {}
        spread = reach * np.linalg.norm(self._axes, axis=1)
        with in_float64(), chainer.no_backprop_mode():
            sides = [self._space.split(Variable(self._mode + x)) for x in (-spread, spread)]
            for name, onto in self._space.maps.items():
                centre, error = self.estimates[name], reach * self.standard_errors[name]
                ends = [centre - error, centre + error]
                if onto.sign is not None:
                    ends = [onto(side[name]).array for side in sides]
                found[name] = np.asarray(np.minimum(*ends)), np.asarray(np.maximum(*ends))
        return found

    def __repr__(self) -> str:
        width = max(map(len, self.names))
        header = (f"{title:>12}" for title in ("estimate", "std. error", "2.5%", "97.5%"))
        lines = [" " * width + "".join(header)]
        for name, ends in self.interval().items():
            columns = self.estimates[name], self.standard_errors[name], *ends
            for index in np.ndindex(columns[0].shape):
                numbers = "".join(f"{column[index]:#12.4g}" for column in columns)
                lines.append(entry_name(name, index).ljust(width) + numbers)
        lines.append(f"log density {self.log_density:.3f}, log evidence {self.log_evidence:.3f}")
        return "\n".join(lines)


def laplace(
    log_density: Callable[[Params], Variable],
    start: Mapping[str, Any],
    constraints: Mapping[str, Any] | None = None,
    *,
    jacobian: bool = False,
) -> Laplace:
    """Find the mode, and its standard errors from the exact Hessian.

    Args:
        log_density: As for :func:`nuts`.
        start: Where the search begins.
        constraints: As for :func:`nuts`.
        jacobian: False maximises ``log_density`` itself, which for a likelihood is maximum
            likelihood. True maximises the density of the free numbers, which usually stands for a
            posterior better.

    Raises:
        ValueError: If there is no mode, or the density is flat in some direction there. The message
            names the parameters.
    """
    with in_float64():
        model = Model("laplace", log_density, start, constraints)
        model.check_start()
        density, space = model.with_jacobian if jacobian else model.without_jacobian, model.space

        def loss(x: Variable) -> Variable:
            return -density(space.split(x))

        try:
            fit = minimize(loss, space.start, jit=True)
        except JitError:  # the search is short, so eager calls are quick enough
            fit = minimize(loss, space.start)
        if not fit.success:
            raise ValueError(_no_mode(space, fit))
        axes = _principal_axes(space, loss, fit.x)
        params, log_dets = space.with_log_dets(space.split(Variable(fit.x)))
        peak = model.log_density(dict(params)).item()
        spread = _jacobian(space, fit.x) @ axes
    log_volume = np.linalg.slogdet(axes)[1] + len(axes) / 2 * math.log(2 * math.pi)
    ends = np.cumsum([x.size for x in params.values()])
    errors = np.split(np.linalg.norm(spread, axis=1), ends[:-1])
    return Laplace(
        {name: x.array for name, x in params.items()},
        {name: e.reshape(x.shape) for (name, x), e in zip(params.items(), errors, strict=True)},
        spread @ spread.T,
        space.entries(),
        peak,
        float(peak + sum(x.item() for x in log_dets) + log_volume),
        space,
        fit.x,
        axes,
    )


def _no_mode(space: Space, fit: Any) -> str:
    steepest = space.name_at(int(np.argmax(abs(fit.jac) * np.maximum(abs(fit.x), 1))))
    return (
        f"laplace found no mode: log_density still rises with {steepest}. It may have no maximum, "
        "or one at an edge or a kink. Add a prior or a constraint, or try another start"
    )


def _principal_axes(space: Space, loss: Any, mode: np.ndarray) -> np.ndarray:
    """Columns of one standard error each, whose outer product is the inverse Hessian."""
    curvature = hessian(loss, mode)
    diagonal = np.diagonal(curvature)
    is_flat = ~((diagonal > 0) & np.isfinite(curvature).all(axis=1))
    if not is_flat.any():
        unit = diagonal**-0.5  # so that the parameters' units do not matter
        values, vectors = np.linalg.eigh(curvature * unit * unit[:, None])
        axes = unit[:, None] * vectors / np.sqrt(abs(values))
        objective = value_and_grad(loss, mode)[0]
        if not (is_bad := values <= _SINGULAR).any():
            if not (is_bad := _misbehave(objective, mode, curvature, axes)).any():
                return axes
            is_flat = _misbehave(objective, mode, curvature, np.diag(unit))
        if not is_flat.any():  # no one number is to blame
            shares = np.linalg.norm(vectors[:, is_bad], axis=1)
            is_flat = shares > 0.1 * shares.max()
    names = listed(map(space.name_at, np.flatnonzero(is_flat)))
    raise ValueError(
        f"laplace: the Hessian is not positive definite at the mode: log_density is flat, or not "
        f"smooth, in a direction that moves {names}. These may be redundant, or have run to a "
        "bound or to infinity. Add a prior, or drop one of them"
    )


def _misbehave(objective: Any, mode: np.ndarray, curvature: Any, axes: np.ndarray) -> np.ndarray:
    """The columns along which the gradient does not change as the Hessian forecasts.

    A parameter that has run off leaves a tiny positive curvature, which only this exposes.
    """
    rounding = np.max(np.spacing(abs(mode)) * np.diagonal(curvature) ** 0.5)
    ratios = np.full(len(mode), np.nan)
    for index, step in enumerate(axes.T * max(_PROBE, 1000 * rounding)):
        above, below = mode + step, mode - step
        with contextlib.suppress(*INVALID):
            move, change = above - below, objective(above)[1] - objective(below)[1]
            ratios[index] = (move @ change) / (move @ curvature @ move)
    return ~(abs(ratios - 1) < 0.01)


def _jacobian(space: Space, x: np.ndarray) -> np.ndarray:
    """Of every constrained entry, by the free vector."""
    free = Variable(x)
    with chainer.force_backprop_mode():
        values = F.concat([F.flatten(y) for y in space.constrained(space.split(free)).values()], 0)
    rows = (chainer.grad([values], [free], [Variable(row)])[0] for row in np.eye(values.size))
    return np.array([row.array for row in rows])
