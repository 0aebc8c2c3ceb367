"""A batch of sequences, with the steps that count."""

from __future__ import annotations

from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, at_index, first_index, quietly_on
from chainprob.kernels import Shape


class Observations(NamedTuple):
    x: Variable
    steps: int
    batch_shape: Shape
    """That of the model, the data, the mask and the lengths together."""
    seen: Any
    """Booleans (..., T) that are false where nothing was seen, or None if every step counts."""
    lengths: Any
    observed: Any = None
    """Booleans (..., T, *observation) that also mark single entries, or None."""

    def entries(self, ndim: int) -> Any:
        """Which entries of x count, or None for all. An observation has ``ndim`` axes."""
        if self.observed is not None or self.seen is None:
            return self.observed
        return self.seen[(..., *[None] * ndim)]

    def ends(self) -> Any:
        """The length of each sequence."""
        with quietly_on(self.x.array) as xp:
            return xp.full((), self.steps, np.int64) if self.lengths is None else self.lengths


def whole_numbers(what: str, value: ArrayLike, high: int, device: Any, check: bool) -> Any:
    """Integers from 0 to ``high``, on ``device``."""
    array = _arrays.read(value, what).array
    if isinstance(array, np.ndarray) or check:
        host = np.asarray(chainer.backends.cuda.to_cpu(array), np.float64)
        wrong = ~((host >= 0) & (host <= high) & (np.floor(host) == host))
        if (index := first_index(wrong)) is not None:
            kind = (
                "booleans"
                if what.endswith(("mask", "observed"))
                else f"whole numbers from 0 to {high}"
            )
            found = str(chainer.backends.cuda.to_cpu(array)[index]).removesuffix(".0")
            raise ValueError(f"{what} must hold {kind}, but is {found}{at_index(index)}")
    array = device.send(array)
    with quietly_on(array) as xp:
        return xp.asarray(xp.clip(array.astype(np.int64), 0, high))


def read_observations(
    owner: str,
    x: Variable,
    lengths: ArrayLike,
    mask: ArrayLike,
    observed: ArrayLike,
    batch_shape: Shape,
    observation_shape: Shape,
    validate_args: bool | None,
) -> Observations:
    axis = x.ndim - len(observation_shape) - 1
    if axis < 0 or x.shape[axis + 1 :] != observation_shape or not x.shape[axis]:
        wanted = ", ".join(["...", "steps", *map(str, observation_shape)])
        raise ValueError(
            f"{owner}: x must have shape ({wanted}) with at least one step, not {x.shape}"
        )
    steps, device, seen = x.shape[axis], _arrays.device_of(x.array), None
    shapes = {f"x {x.shape} with batch": x.shape[:axis], "batch shape": batch_shape}
    check = _arrays.should_validate(validate_args, on_host=False)  # the host's are always checked
    if mask is not None:
        mask = whole_numbers(f"{owner}: mask", mask, 1, device, check)
        if mask.shape[-1:] != (steps,):
            raise ValueError(
                f"{owner}: mask must have shape (..., {steps}), one entry for each step of x "
                f"{x.shape}, not {mask.shape}"
            )
        shapes[f"mask {mask.shape} with batch"] = mask.shape[:-1]
    if observed is not None:
        observed = whole_numbers(f"{owner}: observed", observed, 1, device, check)
        split = observed.ndim - len(observation_shape) - 1
        if split < 0 or observed.shape[split:] != x.shape[axis:]:
            raise ValueError(
                f"{owner}: observed must end in {x.shape[axis:]}, like x {x.shape}, "
                f"but has shape {observed.shape}; for whole steps, give mask"
            )
        shapes[f"observed {observed.shape} with batch"] = observed.shape[:split]
    if lengths is not None:
        lengths = whole_numbers(f"{owner}: lengths", lengths, steps, device, check)
        shapes["lengths"] = lengths.shape
    batch_shape = _arrays.broadcast_shape(owner, shapes)
    with quietly_on(x.array) as xp:
        if lengths is not None:
            seen = xp.arange(steps) < lengths[..., None]
        if mask is not None:
            seen = mask != 0 if seen is None else seen & (mask != 0)
        if observed is not None:
            lift = (..., *[None] * len(observation_shape))
            observed = observed != 0 if seen is None else (observed != 0) & seen[lift]
            seen = observed.any(axis=tuple(range(-len(observation_shape), 0)))
    return Observations(x, steps, batch_shape, seen, lengths, observed)
