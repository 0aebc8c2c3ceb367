"""The Gaussian random walk."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob._arrays import ArrayLike, as_int, module_of, quietly_on
from chainprob._chainer_internals import new_variable
from chainprob._kl import register_kl
from chainprob.distributions._bases.isotropic import Isotropic, exponent, kl_between_scales
from chainprob.distributions._bases.multivariate import real_vector, without_nan
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import Node, as_dtype, times, working_dtype
from chainprob.functions import algebra as la
from chainprob.kernels import FLOAT64, Expr, formula, ops
from chainprob.transforms import differences


@formula
def _step_exponent(x: Expr, before: Expr, scale: Expr) -> Expr:
    return exponent(x - before, scale)


@formula
def _step_slope(step: Expr, scale: Expr, upstream: Expr) -> Expr:
    return ops.weighted(upstream, -ops.quotient(ops.quotient(step, scale), scale))


@formula
def _entry_slope(x: Expr, before: Expr, after: Expr, scale: Expr, upstream: Expr) -> Expr:
    return _step_slope((x - before) - (after - x), scale, upstream)


class _WalkExponent(Node):
    """The exponent at a constant scale, in one pass each way, with no array of the steps."""

    input_names = ("x", "scale")

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        x, scale = inputs
        with quietly_on(x) as xp:
            first = la.each(_step_exponent, x[..., :1], xp.zeros((), x.dtype), scale, summed=1)
            later = la.each(_step_exponent, x[..., 1:], x[..., :-1], scale, summed=1)
            return (xp.asarray(first + later),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Any]:
        (x, scale), weight = self.kept_inputs(), la.with_axis(upstream[0], 0)
        if chainer.config.enable_backprop or x.shape[:-1] != upstream[0].shape or x.shape[-1] < 2:
            by_step = la.each(_step_slope, differences(x), scale, weight)
            by_x = F.sum_to(differences(by_step[..., ::-1])[..., ::-1], x.shape)
            return [by_x if index == 0 else None for index in indexes]
        a, rest = x.array, (scale.array, weight.array)
        with quietly_on(a) as xp:
            slope, zero = xp.empty(a.shape, a.dtype), xp.zeros((), a.dtype)
            slope[..., :1] = la.each(_entry_slope, a[..., :1], zero, a[..., 1:2], *rest)
            slope[..., 1:-1] = la.each(_entry_slope, a[..., 1:-1], a[..., :-2], a[..., 2:], *rest)
            slope[..., -1:] = la.each(_entry_slope, a[..., -1:], a[..., -2:-1], a[..., -1:], *rest)
        return [Variable(slope, requires_grad=False) if index == 0 else None for index in indexes]


class GaussianRandomWalk(Isotropic):
    r"""The running sum of independent normal steps. It starts from 0, which is not an entry.

    .. math:: p(x) = \prod_{t=1}^n \mathcal{N}(x_t \mid x_{t-1}, \sigma^2), \quad x_0 = 0

    Args:
        num_steps: The number of entries, :math:`n`.

    >>> D.GaussianRandomWalk(2, 3).variance.array
    array([ 4.,  8., 12.], dtype=float32)
    """

    domain = real_vector
    support = "real"

    def __init__(
        self, scale: ArrayLike, num_steps: int, *, validate_args: bool | None = None
    ) -> None:
        self._size = self._rank = as_int(num_steps, f"{type(self).__name__}: num_steps", least=1)
        super().__init__({"scale": scale}, validate_args)

    @property
    def num_steps(self) -> int:
        """The number of entries."""
        return self._size

    def _exponent(self, x: Variable, scale: Any) -> tuple[Variable, Any, Any]:
        working = working_dtype(self._dtype)
        wide = as_dtype(x, FLOAT64 if x.dtype.kind != "f" else max(working, x.dtype))
        (total,) = _WalkExponent().apply((wide, new_variable(scale, False)))
        known = without_nan(x, total)
        return total, known, known

    def _from_white(self, white: Any) -> Any:
        return white.cumsum(axis=-1)

    def _unit_covariance(self, row: Any, column: Any) -> Any:
        return module_of(row).minimum(row, column) + 1

    def _dense(self) -> MultivariateNormal:
        scale = la.with_axis(la.with_axis(as_dtype(self.scale, FLOAT64), 0), 0)
        with quietly_on(scale.array) as xp:
            loc, ones = xp.zeros(self._size), xp.tril(xp.ones(self.event_shape * 2))
        return MultivariateNormal(loc, scale_tril=times(scale, ones), validate_args=False)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, num_steps={self._size})"


register_kl(GaussianRandomWalk, GaussianRandomWalk)(kl_between_scales)
