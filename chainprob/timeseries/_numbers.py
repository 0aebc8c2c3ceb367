"""Checks the components' parameters, and brings them to one dtype and device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, Given
from chainprob.constraints import Constraint
from chainprob.distributions import describe_violation
from chainprob.functions import as_dtype, kalman, kept_where
from chainprob.kernels import FLOAT64, NAN, Shape, cast
from chainprob.timeseries._matrices import Pieces


def checked(owner: str, name: str, value: ArrayLike, allowed: Constraint) -> Given:
    given = _arrays.read(value, f"{owner}: {name}")
    checks = _arrays.should_validate(None, isinstance(given.array, np.ndarray))
    if checks and not allowed.holds_everywhere(given.array):
        raise ValueError(f"{owner}: {describe_violation(name, given.array, allowed)}")
    return given


class Numbers:
    def __init__(self, owner: str, given: Mapping[str, Given]) -> None:
        # Regressors are data, so they decide the dtype only if nothing else does.
        own = {name: value for name, value in given.items() if not name.endswith(".regressors")}
        dtype = _arrays.common_dtype(owner, own) or _arrays.common_dtype(owner, given)
        device, default = _arrays.common_device(owner, given), _arrays.default_dtype(given)
        self.is_plain = dtype is None and device is None and default != FLOAT64
        self.dtype = FLOAT64 if self.is_plain else dtype or default
        self.owner, self.device = owner, device or _arrays.CPU

    def constant(self, numbers: Any) -> Variable:
        return _arrays.constant(cast(np.asarray(numbers), self.dtype), self.device)

    def converted(self, name: str, value: Given) -> Variable:
        """A scale that was not checked, or has since been updated, is NaN if it is negative."""
        x = as_dtype(_arrays.as_float(value, self.dtype, self.device), self.dtype)
        with _arrays.quietly_on(x.array) as xp:
            if not name.endswith("scale") or _arrays.surely(is_valid := x.array >= 0):
                return x
            return kept_where(x, xp.asarray(is_valid), xp.full((), NAN, self.dtype))

    def matrix(self, shape: Shape, pieces: Pieces) -> Any:
        batches = {
            f"part {i} with batch and steps": x.shape[:-2] for i, (_, x) in enumerate(pieces)
        }
        _arrays.broadcast_shape(self.owner, batches)
        whole = kalman.placed(shape, pieces)
        # What plain numbers made stays plain, so that it is not rounded and follows the data.
        return whole.array.tolist() if self.is_plain else whole
