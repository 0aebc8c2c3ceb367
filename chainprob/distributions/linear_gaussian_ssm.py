"""The linear Gaussian state-space model."""

from __future__ import annotations

from typing import Any, ClassVar

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._batch_view import BatchView
from chainprob._random import Noise
from chainprob.distributions._bases.observations import Observations
from chainprob.distributions._bases.sequence import Axes, SequenceModel
from chainprob.distributions._core.digits import widened, would_lose_digits
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions.independent import Independent
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.normal import Normal
from chainprob.functions import (
    Filter,
    KalmanLogProb,
    System,
    as_dtype,
    at_step,
    joined,
    kalman,
    plus,
    product,
    root_of,
    scan,
    square,
    times,
)
from chainprob.kernels import FLOAT64, Shape

_FACTORED = MultivariateNormal | chainer.distributions.MultivariateNormal


def _is_normal(part: Any) -> bool:
    if isinstance(part, BatchView):
        return _is_normal(part.base)
    if isinstance(part, Independent):
        return isinstance(part.distribution, Normal) and len(part.event_shape) == 1
    return isinstance(part, _FACTORED | LowRankMultivariateNormal)


def _loc_and_root(part: Any) -> tuple[Variable, Variable]:
    if isinstance(part, _FACTORED):
        return part.loc, part.scale_tril
    return part.mean, root_of(as_dtype(part.covariance, FLOAT64))


class LinearGaussianSSM(SequenceModel):
    r"""Sequences of vectors that observe a linear Gaussian process through noise.

    .. math:: z_t = A_t z_{t-1} + w_t, \qquad x_t = C_t z_t + v_t

    The first observation comes from the initial state. Data have shape (..., T, m). Every method
    that takes data also takes ``lengths`` (...), the number of steps before each sequence's
    padding, and ``mask`` (..., T), which is false at missing steps. The recursions run in float64.

    Args:
        initial: The multivariate normal of :math:`z_0`, with n entries.
        transition_matrix: Shape (n, n), (..., 1, n, n), or (..., T - 1, n, n) to vary in time.
        transition_noise: A multivariate normal of batch shape (), (..., 1) or (..., T - 1). Its
            mean is the drift.
        observation_matrix: Shape (m, n), (..., 1, m, n), or (..., T, m, n) to vary in time.
        observation_noise: A multivariate normal of batch shape (), (..., 1) or (..., T).
        num_steps: T. Samples and moments need it, unless a parameter varies in time.
        validate_args: With False, bad matrices and impossible evidence give NaN, not an error.

    >>> unit = D.MultivariateNormal([0], scale_tril=[[1]])
    >>> walk = D.LinearGaussianSSM(unit, [[1]], unit, [[1]], unit)
    >>> print(f"{walk.log_prob([[1], [3]]).item():.4f}")
    -4.1426
    >>> walk.smooth([[1], [3]]).mean.array
    array([[1.],
           [2.]], dtype=float32)
    """

    transition_matrix = parameter(constraints.real, "The matrix :math:`A`.")
    observation_matrix = parameter(constraints.real, "The matrix :math:`C`.")

    domain = constraints.Independent(constraints.real, 2)
    support = "real"
    has_rsample = True
    _axes: ClassVar = {
        "initial": Axes(0, None),
        "transition_matrix": Axes(2, 1),
        "transition_noise": Axes(0, 1),
        "observation_matrix": Axes(2, 0),
        "observation_noise": Axes(0, 0),
    }

    def __init__(
        self,
        initial: chainer.Distribution,
        transition_matrix: ArrayLike,
        transition_noise: chainer.Distribution,
        observation_matrix: ArrayLike,
        observation_noise: chainer.Distribution,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        parts = {
            "initial": initial,
            "transition_noise": transition_noise,
            "observation_noise": observation_noise,
        }
        for name, part in parts.items():
            if not _is_normal(part):
                raise TypeError(
                    f"LinearGaussianSSM: {name} must be a MultivariateNormal, a LowRank"
                    f"MultivariateNormal or Independent(Normal, 1), "
                    f"not {_arrays.type_name(type(part))}"
                )
        arrays = {"transition_matrix": transition_matrix, "observation_matrix": observation_matrix}
        super().__init__(arrays, parts, num_steps, validate_args)

    def _check_event_shapes(self) -> None:
        (n,), (m,) = self.initial.event_shape, self._observation_shape
        if not (n and m):
            raise ValueError(
                "LinearGaussianSSM: states and observations need at least one entry, "
                f"but initial has {n} and observation_noise has {m}"
            )
        shapes = {name: value.shape[-2:] for name, value in self._parameters.given.items()}
        shapes["transition_noise"] = self.transition_noise.event_shape
        for name, wanted in zip(shapes, [(n, n), (m, n), (n,)], strict=True):
            if shapes[name] != wanted:
                raise ValueError(
                    f"LinearGaussianSSM: initial has {n} entries and observation_noise has {m}, "
                    f"so the shape of {name} must end in {wanted}, not {shapes[name]}"
                )

    @property
    def initial(self) -> Any:
        """The distribution of the first state."""
        return self._parts["initial"]

    @property
    def transition_noise(self) -> Any:
        """The distribution of :math:`w`."""
        return self._parts["transition_noise"]

    @property
    def observation_noise(self) -> Any:
        """The distribution of :math:`v`."""
        return self._parts["observation_noise"]

    @property
    def _observation_shape(self) -> Shape:
        return tuple(self.observation_noise.event_shape)

    def _widened(self) -> Any:
        parts = {name: widened(part) for name, part in self._parts.items()}
        if None in parts.values():
            return self
        wide = self._with_wide_parameters()
        wide._parts = parts
        return wide

    def _system(self) -> System:
        first, w, v = map(_loc_and_root, self._parts.values())
        return System(*first, self.transition_matrix, *w, self.observation_matrix, *v)

    def log_prob(
        self, x: ArrayLike, *, lengths: ArrayLike = None, mask: ArrayLike = None
    ) -> Variable:
        """The log-likelihood of each sequence, with the states integrated out."""
        d, data = self._observe("log_prob", x, lengths, mask)
        return self._to_batch(KalmanLogProb(data.seen).apply((*d._system(), data.x))[0])

    def _filter(self, method: str, data: Observations) -> Filter:
        model = self._widened() if would_lose_digits(self, method, data.x) else self
        found = Filter(model._system().prepared(), data.x, data.seen)
        self._require_possible(method, found.impossible)
        return found

    def _normal(self, mean: Variable, covariance: Variable, shape: Shape) -> Any:
        # Rounding the factor, rather than the covariance, cannot lose positive definiteness.
        loc, root = (as_dtype(v, self._parameters.dtype) for v in (mean, root_of(covariance)))
        return MultivariateNormal(loc[..., 0], scale_tril=root, validate_args=False).expand(shape)

    def filter(
        self, x: ArrayLike, *, lengths: ArrayLike = None, mask: ArrayLike = None
    ) -> MultivariateNormal:
        """The state at each step given the data up to it, with batch shape (..., T)."""
        d, data = self._observe("filter", x, lengths, mask)
        found = d._filter("filter", data)
        shape = (*data.batch_shape, data.steps)
        return d._normal(plus(found.mean, found.nan_from_fault), found.step.filtered, shape)

    def smooth(
        self, x: ArrayLike, *, lengths: ArrayLike = None, mask: ArrayLike = None
    ) -> MultivariateNormal:
        """The state at each step given all the data, with batch shape (..., T)."""
        d, data = self._observe("smooth", x, lengths, mask)
        found = d._filter("smooth", data)
        maps, shift, spread = found.backwards()
        mean = plus(scan(maps, shift, reverse=True), found.nan_from_fault[..., -1:, :, :])
        covariance = scan(maps, spread, reverse=True, two_sided=True)
        return d._normal(mean, covariance, (*data.batch_shape, data.steps))

    def sample_posterior(
        self,
        x: ArrayLike,
        sample_shape: int | Shape = (),
        rng: Any = None,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
    ) -> Variable:
        """Draw whole paths of states given the data, pathwise: ``sample_shape + (..., T, n)``."""
        d, data = self._observe("sample_posterior", x, lengths, mask)
        shape = (*_arrays.as_shape(sample_shape, "sample_shape"), *data.batch_shape, data.steps)
        found = d._filter("sample_posterior", data)
        maps, shift, spread = found.backwards()
        terms = _scatter(shift, root_of(spread), shape, Noise(d._parameters.device, rng))
        path = plus(scan(maps, terms, reverse=True), found.nan_from_fault[..., -1:, :, :])
        return as_dtype(path[..., 0], d._parameters.dtype)

    def _start_at(self, data: Observations, step: Any) -> dict[str, Any]:
        found = self._filter("forecast", data)
        mean = at_step(plus(found.ahead_mean, found.nan_from_fault), step, 2)
        return {"initial": self._normal(mean, at_step(found.ahead, step, 2), data.batch_shape)}

    def _result(self, system: System, value: Variable, shape: Shape) -> Variable:
        """Turn columns (..., T, m, 1) into the result, of shape ``shape + event_shape``."""
        value = plus(value, system.nan_if_invalid())[..., 0]
        return as_dtype(value, self._parameters.dtype, shape + self.event_shape)

    def _pushes(self, first: Variable, later: Variable) -> Variable:
        return joined((first, 1), (later, self._steps - 1))

    @property
    def mean(self) -> Variable:
        d = self._aligned()
        system = d._system().prepared()
        states = scan(system.A, d._pushes(system.loc, system.drift))
        return d._result(system, plus(product(system.C, states), system.offset), d._batch_shape)

    @property
    def mode(self) -> Variable:
        return self.mean

    @property
    def variance(self) -> Variable:
        d = self._aligned()
        system = d._system().prepared()
        pushes = d._pushes(square(system.root), square(system.root_Q))
        states = scan(system.A, pushes, two_sided=True)
        pairs = (product(system.C, states), system.C), (system.root_R, system.root_R)
        signal, noise = (times(*pair, summed_axes=1) for pair in pairs)
        return d._result(system, plus(signal, noise)[..., None], d._batch_shape)

    @property
    def entropy(self) -> Variable:
        d = self._aligned()
        system, (steps, m) = d._system().prepared(), self.event_shape
        step = kalman.predict_covariances(system, steps, None)[1]
        entropy = plus(
            kalman.log_normaliser(step, None), F.sum(system.nan_if_invalid(), (-3, -2, -1))
        )
        return as_dtype(entropy + steps * m / 2, d._parameters.dtype, d._batch_shape)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        d, shape = self._aligned(), _arrays.as_shape(n, "n") + self._batch_shape
        system, noise, steps = d._system().prepared(), Noise(d._parameters.device, rng), d._steps
        first = _scatter(system.loc, system.root, (*shape, 1), noise)
        later = _scatter(system.drift, system.root_Q, (*shape, steps - 1), noise)
        states = scan(system.A, d._pushes(first, later))
        errors = _scatter(system.offset, system.root_R, (*shape, steps), noise)
        return d._result(system, plus(product(system.C, states), errors), shape)


def _scatter(loc: Variable, root: Variable, shape: Shape, noise: Noise) -> Variable:
    """Normal columns of shape ``shape + (size, 1)``."""
    return plus(loc, product(root, noise.normal((*shape, root.shape[-1], 1), FLOAT64)))
