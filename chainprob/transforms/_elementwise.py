"""The base of maps of scalars that are written as formulas."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike, Literal, at_index, first_index
from chainprob._distribution import summarise
from chainprob.functions import node_for
from chainprob.kernels import FLOAT64, Formula, Shape, in_float64
from chainprob.transforms._base import Transform


@functools.cache
def _unrounded(rule: Formula) -> Formula:
    """The same formula, which rounds only its result."""
    return Formula(
        lambda *args: rule(*map(in_float64, args)), name=rule.name, arguments=rule.arguments
    )


class ElementwiseTransform(Transform):
    """Each formula takes the value, then the parameters, whose constraints ``_forward`` states."""

    _forward: ClassVar[Formula]
    _inverse: ClassVar[Formula]
    _log_det: ClassVar[Formula]
    _inverse_log_det: ClassVar[Formula]

    _given: Mapping[str, Any] = {}
    """Variables, and as plain arrays the Python numbers, which adopt the dtype of the data."""

    _selections: tuple[tuple[Shape, tuple[Any, ...], int], ...] = ()
    """Indexing that is done on demand, so that a slice follows the Parameters it came from."""

    def _hold(self, parameters: Mapping[str, ArrayLike], validate_args: bool | None) -> None:
        owner = type(self).__name__
        given = {name: _arrays.read(v, f"{owner}: {name}") for name, v in parameters.items()}
        _arrays.broadcast_shape(owner, {name: value.shape for name, value in given.items()})
        _arrays.common_dtype(owner, given)
        device = _arrays.common_device(owner, given) or _arrays.CPU
        self._given = {k: v.array if isinstance(v, Literal) else v for k, v in given.items()}
        validate_args = _arrays.should_validate(validate_args, device is _arrays.CPU)
        for name, allowed in self._forward.domain.items() if validate_args else ():
            array = chainer.backends.cuda.to_cpu(given[name].array)
            if (index := first_index(~allowed.holds(array))) is not None:
                raise ValueError(
                    f"{owner}: {name} must hold {allowed}, but is {array[index]}{at_index(index)}"
                )

    def _parameters(self) -> dict[str, _arrays.Given]:
        selected = {name: self._selected(value) for name, value in self._given.items()}
        return {k: v if isinstance(v, Variable) else Literal(v) for k, v in selected.items()}

    def _selected(self, value: Any) -> Any:
        module = chainer.functions if isinstance(value, Variable) else np
        for shape, index, event_ndim in self._selections:
            if value.ndim > event_ndim:
                value = module.broadcast_to(value, shape)[index]
        return value if isinstance(value, Variable) else np.asarray(value)

    def _selecting(self, shape: Shape, index: tuple[Any, ...], event_ndim: int) -> Transform:
        """This map for the part of a batch that ``index`` takes from values of ``shape``."""
        if all(value.ndim <= event_ndim for value in self._given.values()):
            return self
        other = copy.copy(self)
        other._selections = (*self._selections, (shape, index, event_ndim))
        return other

    def _parameter(self, name: str) -> Variable:
        owner, given = type(self).__name__, self._parameters()
        dtype = _arrays.common_dtype(owner, given) or chainer.get_dtype()
        device = _arrays.common_device(owner, given) or _arrays.CPU
        return _arrays.as_float(given[name], dtype, device)

    def _sign_of(self, name: str) -> Any:
        array = self._parameters()[name].array
        with chainer.backends.cuda.get_device_from_array(array):
            rises = array > 0
            if isinstance(array, np.ndarray) and (rises.all() or not rises.any()):
                return 1 if rises.all() else -1
            return chainer.backend.get_array_module(array).where(rises, 1, -1)

    def _apply(self, rule: Formula, value: ArrayLike) -> Variable:
        owner, parameters = type(self).__name__, self._parameters()
        data = {rule.arguments[0]: _arrays.read(value, f"{owner}: {rule.arguments[0]}")}
        given = data | parameters
        device = _arrays.common_device(owner, given) or _arrays.CPU
        dtype = (
            _arrays.common_dtype(owner, parameters)
            or _arrays.common_dtype(owner, data)
            or _arrays.default_dtype(data)
        )
        working = dtype
        if dtype != FLOAT64 and _arrays.is_float64(*data.values()):
            working, rule = FLOAT64, _unrounded(rule)
        operands = [_arrays.as_float(operand, working, device) for operand in given.values()]
        return node_for(rule).over(operands, dtype=dtype)

    def forward(self, x: ArrayLike) -> Variable:
        return self._apply(self._forward, x)

    def inverse(self, y: ArrayLike) -> Variable:
        return self._apply(self._inverse, y)

    def log_det_jacobian(self, x: ArrayLike) -> Variable:
        return self._apply(self._log_det, x)

    def inverse_and_log_det(self, y: ArrayLike) -> tuple[Variable, Variable]:
        return self.inverse(y), self._apply(self._inverse_log_det, y)

    def forward_shape(self, shape: Shape) -> Shape:
        shapes = {name: value.shape for name, value in self._parameters().items()}
        return _arrays.broadcast_shape(type(self).__name__, {"value": tuple(shape), **shapes})

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def __repr__(self) -> str:
        shown = ", ".join(f"{k}={summarise(v.array)}" for k, v in self._parameters().items())
        return f"{type(self).__name__}({shown})"
