"""The Gaussian random walk."""

from __future__ import annotations

from typing import Any

from chainer import Variable

from chainprob._arrays import ArrayLike, as_int, module_of, quietly_on
from chainprob._kl import register_kl
from chainprob.distributions._bases.isotropic import Isotropic, exponent, kl_between_scales
from chainprob.distributions._bases.multivariate import real_vector, without_nan
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, node_for, times, working_dtype
from chainprob.kernels import FLOAT64, Formula
from chainprob.transforms import differences

_walk_exponent = Formula(exponent, name="walk_exponent")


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
        steps = differences(as_dtype(x, FLOAT64 if x.dtype.kind != "f" else max(working, x.dtype)))
        total = node_for(_walk_exponent).over((steps, scale), summed_axes=1, dtype=working)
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
