"""The base of wrappers that reshape one distribution of scalars."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import ArrayLike, as_shape, quietly_on
from chainprob._distribution import draw
from chainprob._random import Noise
from chainprob.distributions._domains import Lattice, snapped
from chainprob.distributions._wrappers.base import Wrapper, widened
from chainprob.distributions._wrappers.intervals import number_beside
from chainprob.distributions._wrappers.quantiles import Level, level_of, quantile
from chainprob.functions import as_dtype, node_for, safe_exp
from chainprob.kernels import FLOAT64, INF, Expr, formula, ops

_LOG_NEGLIGIBLE = -42.0
_MOST_TERMS = 2**24


@formula
def _expected_value(weight: Expr, x: Expr) -> Expr:
    return ops.where(weight == 0, ops.weighted(weight, ops.where(abs(x) < INF, x, 0)), weight * x)


@formula
def _expected_square(weight: Expr, x: Expr, mean: Expr) -> Expr:
    return ops.where((weight == 0) | ops.isinf(x), 0 * weight, weight * (x - mean) * (x - mean))


@formula
def _expected_surprise(weight: Expr, log_prob: Expr) -> Expr:
    # A node of negligible weight can round onto an edge of the support.
    return ops.where((weight == 0) | ops.isinf(log_prob), 0, -weight * log_prob)


class ScalarWrapper(Wrapper):
    """A subclass defines ``log_prob``, the two log tails and ``sample_n``.

    For moments it defines ``_nodes``, or else the moments themselves.
    """

    def __init__(
        self,
        base: chainer.Distribution,
        parameters: Mapping[str, ArrayLike],
        validate_args: bool | None,
    ) -> None:
        super().__init__({"base": base}, parameters, validate_args)

    def _check_event_shapes(self) -> None:
        base = self._parts["base"]
        if base.event_shape:
            raise ValueError(
                f"{type(self).__name__}: base must be a distribution of scalars, but has event "
                f"shape {base.event_shape} and batch shape {base.batch_shape}; "
                "wrap the scalars first, and then join them with Independent"
            )

    @property
    def base(self) -> Any:
        """The distribution that is wrapped."""
        return self._as_given("base")

    @property
    def _wide_base(self) -> Any:
        """Differences of logarithms far in a tail need more digits than the result does."""
        return widened(self._part("base"))

    def _comparable(self, x: Variable) -> Variable:
        """``x``, such that it equals a bound or a 0 that was written as the same number."""
        domain = self._part("base").domain
        if domain.discrete:
            with quietly_on(x.array):
                return Variable(snapped(domain, x.array), requires_grad=False)
        return as_dtype(x, self._dtype) if x.dtype.kind == "f" else x

    def _read_exactly(self, x: ArrayLike, method: str) -> tuple[Any, Variable]:
        d, x = self._read_data(x, method)
        return d, d._comparable(x)

    def _draw_unwrapped(self, base: Any, n: int, rng: Any) -> Variable:
        """Draws that follow the base's cdf, which those of an angle do not: they are wrapped."""
        if not base.is_circular:
            return draw(base, (n,), rng)
        shape = as_shape(n, "n") + base.batch_shape
        return base.icdf(Noise(self._parameters.device, rng).open_uniform(shape))

    def _result(self, rule: Any, *operands: Any) -> Variable:
        """A formula over the batch, in this distribution's dtype."""
        return node_for(rule).over(operands, self._batch_shape, dtype=self._dtype)

    def _narrowed(self, value: Variable) -> Variable:
        return self._to_batch(as_dtype(value, self._dtype))

    def cdf(self, x: ArrayLike) -> Variable:
        return safe_exp(self.log_cdf(x))

    def survival_function(self, x: ArrayLike) -> Variable:
        return safe_exp(self.log_survival_function(x))

    def _quantile(self, level: Level) -> Variable:
        return quantile(widened(self), level)

    def icdf(self, x: ArrayLike) -> Variable:
        d, q = self._read_data(x, "icdf")
        return d._narrowed(d._quantile(level_of(d, q)))

    def _nodes(self, wanted: str) -> tuple[Variable, Variable]:
        """Points and weights in float64, along a first axis, that stand in for the distribution."""
        raise NotImplementedError

    def _nodes_on(self, lattice: Lattice, wanted: str) -> tuple[Variable, Variable]:
        """Every value but those in tails too thin to matter."""
        like = next(iter(self._parameters.variables().values()))
        thin, rest = number_beside(_LOG_NEGLIGIBLE, like), number_beside(0, like)
        with chainer.no_backprop_mode():
            first, last = (self._quantile(Level(*s)).array for s in ((thin, rest), (rest, thin)))
        with quietly_on(first) as xp:
            steps = cuda.to_cpu(xp.asarray((last - first) / lattice.step))
            count = np.max(steps, initial=0, where=steps == steps) + 1.5
            if count * first.size > _MOST_TERMS:
                raise NotImplementedError(
                    f"{type(self).__name__}: the {wanted} is a sum of {count:.3g} terms for each "
                    f"of {first.size} distributions, which is too many; estimate it from samples"
                )
            index = xp.arange(int(count)).reshape((-1,) + (1,) * first.ndim)
            points = Variable(first + index * lattice.step, requires_grad=False)
        return points, safe_exp(as_dtype(widened(self).log_prob(points), FLOAT64))

    def _expectation(self, rule: Any, weights: Variable, values: Variable, *rest: Any) -> Variable:
        operands = [F.moveaxis(weights, 0, -1), F.moveaxis(values, 0, -1), *rest]
        return node_for(rule).over(operands, (*self._batch_shape, 1), 1, FLOAT64)

    def _finished(self, moment: Variable, wanted: str) -> Variable:
        """A sum over the nodes, as a result."""
        return self._narrowed(moment)

    @property
    def mean(self) -> Variable:
        points, weights = self._nodes("mean")
        return self._finished(self._expectation(_expected_value, weights, points), "mean")

    @property
    def variance(self) -> Variable:
        points, weights = self._nodes("variance")
        mean = self._expectation(_expected_value, weights, points)[..., None]
        return self._finished(
            self._expectation(_expected_square, weights, points, mean), "variance"
        )

    @property
    def entropy(self) -> Variable:
        points, weights = self._nodes("entropy")
        log_prob = widened(self).log_prob(points)
        return self._narrowed(self._expectation(_expected_surprise, weights, log_prob))
