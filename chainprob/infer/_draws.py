"""Functions of each draw, and ArviZ's data made of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import chainer
import numpy as np

from chainprob._jit import JitError, jit
from chainprob.infer._warnings import warn

Arrays = dict[str, np.ndarray]


def by_name(result: Any) -> dict[str, Any]:
    return dict(result) if isinstance(result, Mapping) else {"y": result}


def for_each(function: Callable[..., Any], draws: Arrays, what: str, *args: Any) -> dict[Any, Any]:
    """The dict that ``function`` gives for the Variables of each draw, by chain and draw."""

    def on_arrays(values: Arrays, *args: Any) -> Any:
        return function({k: chainer.as_variable(x) for k, x in values.items()}, *args)

    recorded, lead = jit(on_arrays), next(iter(draws.values())).shape[:2]
    stacks: dict[Any, np.ndarray] = {}
    with chainer.no_backprop_mode():
        for index in np.ndindex(lead):
            values = {name: x[(*index, ...)] for name, x in draws.items()}
            try:
                results = recorded(values, *args)
            except JitError as error:
                warn(f"{what} cannot be recorded, so it runs slowly. {error}")
                recorded = on_arrays
                results = on_arrays(values, *args)
            for name, result in results.items():
                array = np.asarray(chainer.as_array(result))
                if name not in stacks:
                    stacks[name] = np.empty((*lead, *array.shape), array.dtype)
                stacks[name][index] = array
    return stacks


def check_labels(caller: str, shapes: dict[str, Any], coords: Any, dims: Any) -> None:
    """``dims`` names the axes of some variables, and ``coords`` labels some of those axes."""
    sizes = {axis: (len(labels), "coords") for axis, labels in coords.items()}
    for name, axes in dims.items():
        if name not in shapes:
            raise ValueError(f"{caller}: dims names {name!r}, which is not one of {list(shapes)}")
        if len(axes) != len(shapes[name]):
            raise ValueError(f"{caller}: dims gives {name} {axes}, but its shape is {shapes[name]}")
        for axis, size in zip(axes, shapes[name], strict=True):
            expected, source = sizes.setdefault(axis, (size, name))
            if size != expected:
                raise ValueError(
                    f"{caller}: the axis {axis!r} has length {size} in {name}, "
                    f"but {expected} in {source}"
                )
    if taken := [name for name in shapes if name in ("chain", "draw", *sizes)]:
        raise ValueError(f"{caller}: {taken[0]!r} cannot name both a variable and an axis")


def read_labels(coords: Any, dims: Any) -> tuple[Arrays, dict[str, list[str]]]:
    return (
        {axis: np.asarray(labels) for axis, labels in (coords or {}).items()},
        {name: [x] if isinstance(x, str) else list(x) for name, x in (dims or {}).items()},
    )


def to_arviz(arviz: Any, groups: dict[str, Arrays], coords: Any, dims: Any) -> Any:
    groups = {name: group for name, group in groups.items() if group}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)
