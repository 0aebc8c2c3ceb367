"""The components, as users give them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, as_int
from chainprob.timeseries._model import Component, StructuralModel
from chainprob.timeseries._numbers import checked


class Components:
    """One or more named components of a series. ``+`` joins them."""

    def __init__(self, by_name: Mapping[str, Component]) -> None:
        self._by_name = dict(by_name)

    def __add__(self, other: Components) -> Components:
        if not isinstance(other, Components):
            return NotImplemented
        for name in self._by_name.keys() & other._by_name.keys():
            raise ValueError(f"two components are named {name!r}: give one of them name=")
        return Components(self._by_name | other._by_name)

    def model(
        self,
        noise_scale: ArrayLike = None,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> StructuralModel:
        """The model of their sum, seen through noise of this standard deviation, if any."""
        return StructuralModel(self, noise_scale, num_steps, validate_args=validate_args)

    def __repr__(self) -> str:
        return " + ".join(self._by_name)


def _component(name: str, kind: str, settings: dict[str, Any], **values: ArrayLike) -> Components:
    given = {}
    for key, value in values.items():
        allowed = constraints.nonnegative if key.endswith("scale") else constraints.real
        given[key] = checked(name, key, value, allowed)
    return Components({name: Component(kind, settings, given)})


def level(scale: ArrayLike, *, name: str = "level") -> Components:
    """A random walk whose steps have the standard deviation ``scale``. With 0 it is a constant."""
    return _component(name, "trend", {}, scale=scale)


def trend(level_scale: ArrayLike, slope_scale: ArrayLike, *, name: str = "trend") -> Components:
    """A level that moves by a slope. Both states are random walks; a scale of 0 fixes the drift."""
    return _component(name, "trend", {}, level_scale=level_scale, slope_scale=slope_scale)


def seasonal(
    period: float, scale: ArrayLike, harmonics: int | None = None, *, name: str = "seasonal"
) -> Components:
    """A pattern that repeats, and changes slowly.

    Args:
        period: The steps in a cycle. With ``harmonics`` it need not be whole.
        scale: The standard deviation of the sum over a cycle or, with ``harmonics``, of each
            wave's steps. With 0 the pattern is fixed.
        harmonics: The number of sine waves, up to ``period / 2``. With None, each season has an
            effect of its own.
        name: The component's name.
    """
    if harmonics is None:
        whole = as_int(period, f"{name}: without harmonics, period", least=2)
        return _component(name, "dummy_seasonal", {"period": whole}, scale=scale)
    harmonics = as_int(harmonics, f"{name}: harmonics", least=1)
    if not (isinstance(period, numbers.Real) and 2 * harmonics <= float(period) < math.inf):
        raise ValueError(
            f"{name}: {harmonics} harmonics need a period of at least {2 * harmonics}, "
            f"not {period!r}"
        )
    return _component(name, "waves", {"period": float(period), "harmonics": harmonics}, scale=scale)


def regression(
    regressors: ArrayLike, scale: ArrayLike = 0, *, name: str = "regression"
) -> Components:
    """The effect of known series, whose coefficients are states.

    Args:
        regressors: Shape (..., T, k), or (T,). To forecast, include the future steps.
        scale: The standard deviation of each coefficient's steps: a number, or shape (..., k).
        name: The component's name.
    """
    shape = _arrays.read(regressors, f"{name}: regressors").shape
    if not shape or 0 in shape[-2:]:
        raise ValueError(f"{name}: regressors must have shape (..., steps, k), not {shape}")
    scales, k = _arrays.read(scale, f"{name}: scale").shape, shape[-1] if shape[1:] else 1
    if scales[-1:] not in ((), (1,), (k,)):
        raise ValueError(f"{name}: there are {k} regressors, but scale has shape {scales}")
    return _component(name, "regression", {}, regressors=regressors, scale=scale)


def arma(
    ar: ArrayLike = (),
    ma: ArrayLike = (),
    scale: ArrayLike = 1,
    *,
    differences: int = 0,
    period: int | None = None,
    seasonal_ar: ArrayLike = (),
    seasonal_ma: ArrayLike = (),
    seasonal_differences: int = 0,
    name: str = "arma",
) -> Components:
    """``y[t] = ar[0] y[t-1] + ... + e[t] + ma[0] e[t-1] + ...``, from its stationary law.

    Args:
        ar: Shape (..., p). :class:`~chainprob.transforms.StationaryAR` keeps it stationary.
        ma: Shape (..., q).
        scale: The standard deviation of ``e``.
        differences: How often the component must be differenced to give ``y``.
        period: The steps in a season. The three seasonal arguments act at its multiples, and their
            polynomials multiply the others.
        seasonal_ar: Shape (..., P).
        seasonal_ma: Shape (..., Q).
        seasonal_differences: Likewise, at a lag of ``period``.
        name: The component's name.
    """
    orders = {"differences": differences, "seasonal_differences": seasonal_differences}
    settings = {key: as_int(order, f"{name}: {key}", least=0) for key, order in orders.items()}
    seasonal = {"seasonal_ar": seasonal_ar, "seasonal_ma": seasonal_ma}
    sizes = [math.prod(_arrays.read(v, f"{name}: {key}").shape) for key, v in seasonal.items()]
    if period is None and (seasonal_differences or any(sizes)):
        raise ValueError(f"{name}: the seasonal arguments need a period")
    settings["period"] = 1 if period is None else as_int(period, f"{name}: period", least=1)
    return _component(name, "arma", settings, ar=ar, ma=ma, **seasonal, scale=scale)
