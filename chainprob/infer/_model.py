"""A user's log density as a function of free numbers, and the checks on its start."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.utils.type_check import InvalidType

from chainprob import _arrays, _nesting
from chainprob._jit import JitError, VectorGradient
from chainprob.functions import as_dtype
from chainprob.infer._space import Params, Space, listed
from chainprob.infer._warnings import warn
from chainprob.kernels import FLOAT64
from chainprob.transforms import Normalize

INVALID = ValueError, ArithmeticError
"""What a log density raises at a point that it refuses."""

_NOT_FLOAT64 = (
    "The parameters are float64. Build priors inside log_density, where plain numbers are float64 "
    "too, and convert float32 data and Links."
)


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    with chainer.using_config("dtype", FLOAT64), np.errstate(all="ignore"):
        yield


class Model:
    def __init__(self, caller: str, log_density: Any, start: Any, constraints: Any) -> None:
        if not callable(log_density):
            raise TypeError(f"{caller}: log_density must be a function, not {log_density!r}")
        self.caller, self.space = caller, Space(caller, start, constraints)
        self._log_density: Callable[[Params], Any] = log_density

    def log_density(self, params: Params) -> Variable:
        try:
            value = self._log_density(params)
        except InvalidType as error:
            if "float32" in str(error):
                error.args = (f"{error}\n\n{_NOT_FLOAT64}",)
            raise
        if not isinstance(value, Variable):
            kind = _arrays.type_name(value.__class__)
            raise TypeError(f"{self.caller}: log_density must return a Variable, not {kind}")
        if value.size != 1:
            raise ValueError(
                f"{self.caller}: log_density must return one number, not shape {value.shape}. "
                "Add up its terms with chainer.functions.sum"
            )
        return as_dtype(F.reshape(value, ()), FLOAT64)

    def with_jacobian(self, free: Params) -> Variable:
        params, log_dets = self.space.with_log_dets(free)
        return sum(log_dets, self.log_density(params))

    def without_jacobian(self, free: Params) -> Variable:
        spheres = ((name, t) for name, t in self.space.maps.items() if isinstance(t, Normalize))
        anchors = (F.sum(onto.off_sphere(free[name])) for name, onto in spheres)
        return sum(anchors, self.log_density(self.space.constrained(free)))

    def recorded(self) -> VectorGradient:
        """The density of the free vector. This checks the start too."""
        gradient = VectorGradient(lambda x: self.with_jacobian(self.space.split(x)), self.caller)
        try:
            reason = gradient.record(self.space.start)
        except JitError as error:
            reason = str(error)
        if gradient.may_draw or not np.isfinite(np.hstack(gradient(self.space.start))).all():
            self.check_start()
        if reason:
            warn(f"{self.caller}: log_density cannot be recorded, so it runs slowly. {reason}")
        return gradient

    def _at(self, values: dict[str, np.ndarray]) -> tuple[float, dict[str, Any]]:
        params = {name: Variable(np.array(value)) for name, value in values.items()}
        with chainer.force_backprop_mode():
            value = self.log_density(dict(params))
        gradients = _nesting.gradients([value], None, [[x] for x in params.values()])
        return value.item(), dict(zip(params, gradients, strict=True))

    def check_start(self) -> None:
        try:
            value, gradients = self._at(self.space.values)
        except INVALID as error:
            if not (blame := self._blame()):
                raise
            raise ValueError(f"{self.caller}: the start is invalid: {error}. {blame}") from error
        if not math.isfinite(value):
            blame = self._blame() or (
                f"Start {listed(self.space.values)} where every term is finite, and check the "
                "data for NaN and for values outside the support."
            )
            raise ValueError(f"{self.caller}: log_density is {value} at the start. {blame}")
        for name, gradient in gradients.items():
            if gradient is not None and not np.isfinite(gradient.array).all():
                raise ValueError(
                    f"{self.caller}: the gradient for {name} is not finite at the start: move it"
                )
        if not math.isclose(self._at(self.space.values)[0], value, rel_tol=1e-10):
            raise ValueError(f"{self.caller}: log_density varies at one point: it must not draw")

    def _blame(self) -> str:
        """Name the variables that, moved alone or else together, make the density finite."""
        alone = [name for name in self.space.values if self._is_mended_by_moving([name])]
        needed = list(self.space.values)
        if not alone:
            if not self._is_mended_by_moving(needed):
                return ""
            for name in self.space.values:
                if self._is_mended_by_moving(fewer := [x for x in needed if x != name]):
                    needed = fewer
        moved = " or ".join(alone) or " and ".join(needed)
        return f"Another value of {moved} mends that: change start, or add a constraint."

    def _is_mended_by_moving(self, names: list[str]) -> bool:
        for level in 0.5, 2, -0.5, 30, -30, 1e4, -1e4:
            values = dict(self.space.values)
            with contextlib.suppress(*INVALID), chainer.no_backprop_mode():
                for name in names:
                    shape = self.space.free[name].shape
                    rising = np.linspace(0, 0.25, math.prod(shape)).reshape(shape)
                    values[name] = self.space.maps[name](np.asarray(level + rising)).array
                params = {name: Variable(np.array(x)) for name, x in values.items()}
                if math.isfinite(self.log_density(params).item()):
                    return True
        return False
