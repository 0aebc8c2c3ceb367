"""The linear Gaussian state-space model."""

from __future__ import annotations

from typing import Any, ClassVar

from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._random import Noise
from chainprob.distributions._bases.normal_entries import NormalEntries
from chainprob.distributions._bases.observations import Observations
from chainprob.distributions._bases.sequence import Axes, SequenceModel
from chainprob.distributions._core.digits import widened, would_lose_digits
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._state_space import normals
from chainprob.distributions._state_space.estimate import UNDETERMINED, StateEstimate, estimate_of
from chainprob.functions import (
    as_dtype,
    at_step,
    joined,
    kalman,
    kept_where,
    plus,
    product,
    scan,
    zeros_beside,
)
from chainprob.kernels import FLOAT64, INF, NAN, Shape

_NO_DENSITY = (
    "the data have no density at step {step}{place}: given the earlier steps, what is observed "
    "there has a variance of 0, to within rounding; add noise, or mark those entries as missing"
)
_UNSTABLE = (
    "a stationary start needs a transition_matrix whose eigenvalues, for those states, are below 1 "
    'in size, but they are not{place}; start such states as "diffuse"'
)


class LinearGaussianSSM(NormalEntries, SequenceModel):
    r"""Sequences of vectors that observe a linear Gaussian process through noise.

    .. math:: z_t = A_t z_{t-1} + w_t, \qquad x_t = C_t z_t + v_t

    The first observation comes from the initial state. Data have shape (..., T, m). Every method
    that takes data also takes ``lengths`` (...), the number of steps before each sequence's
    padding, ``mask`` (..., T), which is false at missing steps, and ``observed`` (..., T, m), which
    is false at missing entries. The recursions run in float64.

    Args:
        initial: The normal of :math:`z_0`, with n entries; ``"diffuse"``; ``"stationary"``; or a
            list of independent blocks, such as ``[("diffuse", 2), ("stationary", 3), normal]``.
        transition_matrix: Shape (n, n), (..., 1, n, n), or (..., T - 1, n, n) to vary in time.
        transition_noise: A multivariate normal or :class:`GaussianNoise` of batch shape (),
            (..., 1) or (..., T - 1), or None. Its mean is the drift.
        observation_matrix: Shape (m, n), (..., 1, m, n), or (..., T, m, n) to vary in time.
        observation_noise: Likewise, of batch shape (), (..., 1) or (..., T).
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

    _blocks: tuple[tuple[str, int], ...] | None = None
    """For each block of the first state, its kind or its name among the parts, and its size."""

    def __init__(
        self,
        initial: Any,
        transition_matrix: ArrayLike,
        transition_noise: Any,
        observation_matrix: ArrayLike,
        observation_noise: Any,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        owner, parts = type(self).__name__, {}
        shape = _arrays.read(transition_matrix, f"{owner}: transition_matrix").shape
        blocks = normals.read_blocks(owner, initial, shape[-1] if shape else 1)
        if isinstance(initial, str | list | tuple):
            parts = {
                f"initial[{i}]": b for i, (b, _) in enumerate(blocks) if not isinstance(b, str)
            }
            self._blocks = tuple(
                (block if isinstance(block, str) else f"initial[{i}]", size)
                for i, (block, size) in enumerate(blocks)
            )
        else:
            parts["initial"] = initial
        noises = {"transition_noise": transition_noise, "observation_noise": observation_noise}
        for name, noise in noises.items():
            if noise is not None:
                normals.require_normal(owner, name, noise, "or None")
                parts[name] = noise
        arrays = {"transition_matrix": transition_matrix, "observation_matrix": observation_matrix}
        super().__init__(arrays, parts, num_steps, validate_args)

    def _check_event_shapes(self) -> None:
        owner, (m,) = type(self).__name__, self._observation_shape
        n = sum(size for _, size in self._initial_blocks())
        outputs = "observation_" + ("matrix" if self.observation_noise is None else "noise")
        if not (n and m):
            raise ValueError(
                f"{owner}: states and observations need at least one entry, "
                f"but initial has {n} and {outputs} has {m}"
            )
        shapes = {name: value.shape[-2:] for name, value in self._parameters.given.items()}
        shapes["transition_noise"] = getattr(self.transition_noise, "event_shape", (n,))
        for name, wanted in zip(shapes, [(n, n), (m, n), (n,)], strict=True):
            if shapes[name] != wanted:
                raise ValueError(
                    f"{owner}: initial has {n} entries and {outputs} has {m}, "
                    f"so the shape of {name} must end in {wanted}, not {shapes[name]}"
                )

    def _initial_blocks(self) -> list[tuple[Any, int]]:
        if self._blocks is None:
            return [(self._parts["initial"], self._parts["initial"].event_shape[0])]
        return [(self._parts.get(name, name), size) for name, size in self._blocks]

    @property
    def initial(self) -> Any:
        """The distribution of the first state, its kind, or the list of its blocks."""
        blocks = self._initial_blocks()
        if len(blocks) == 1:
            return blocks[0][0]
        return [(block, size) if isinstance(block, str) else block for block, size in blocks]

    @property
    def transition_noise(self) -> Any:
        """The distribution of :math:`w`, or None."""
        return self._parts.get("transition_noise")

    @property
    def observation_noise(self) -> Any:
        """The distribution of :math:`v`, or None."""
        return self._parts.get("observation_noise")

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._axes}

    @property
    def _observation_shape(self) -> Shape:
        if self.observation_noise is None:
            return self._parameters.given["observation_matrix"].shape[-2:-1]
        return tuple(self.observation_noise.event_shape)

    def _widened(self) -> Any:
        parts = {name: widened(part) for name, part in self._parts.items()}
        if None in parts.values():
            return self
        wide = self._with_wide_parameters()
        wide._parts = parts
        return wide

    def _system(self, method: str) -> tuple[kalman.System, kalman.Form]:
        A, C = self.transition_matrix, self.observation_matrix
        w = normals.Rooted.of(self.transition_noise, A.shape[-1], A)
        v = normals.Rooted.of(self.observation_noise, C.shape[-2], A)
        start = normals.Start.of(self._initial_blocks(), A, w)
        self._refuse(method, start.unstable, _UNSTABLE, waits=False)
        form = kalman.Form(start.diffuse, tuple(x.is_triangular for x in (start.first, w, v)))
        return kalman.System(*start.first[:2], start.spread, A, *w[:2], C, *v[:2]), form

    def log_prob(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Variable:
        """The log-likelihood of each sequence, with the states integrated out.

        With a diffuse start, it is the limit as the variance k of those states grows, after
        ``log(k) / 2`` is added for each direction that the data determine.
        """
        d, data = self._observe("log_prob", x, lengths, mask, observed)
        system, form = d._system("log_prob")
        node = kalman.KalmanLogProb(form, data.entries(1))
        (value,) = node.apply((*system, data.x))
        d._refuse("log_prob", node.singular, _NO_DENSITY, waits=False)
        return self._to_batch(value)

    def _filter(self, method: str, data: Observations) -> kalman.Filter:
        model = self._widened() if would_lose_digits(self, method, data.x) else self
        system, form = model._system(method)
        found = kalman.Filter(system, form, data.x, data.entries(1))
        self._refuse(method, found.singular, _NO_DENSITY)
        self._require_possible(method, found.impossible)
        return found

    def _estimate(self, moments: kalman.Moments, shape: Shape) -> Any:
        parts = self.initial, self.transition_noise, self.observation_noise
        is_regular, dtype = all(map(normals.is_regular, parts)), self._parameters.dtype
        return estimate_of(moments, shape, dtype, is_regular, self._validate_args)

    def filter(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Any:
        """The state at each step given the data up to it: a normal with batch shape (..., T)."""
        d, data = self._observe("filter", x, lengths, mask, observed)
        return d._estimate(d._filter("filter", data).filtered(), (*data.batch_shape, data.steps))

    def smooth(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Any:
        """The state at each step given all the data: a normal with batch shape (..., T)."""
        d, data = self._observe("smooth", x, lengths, mask, observed)
        return d._estimate(d._filter("smooth", data).smoothed(), (*data.batch_shape, data.steps))

    def _smoothed_parts(
        self,
        method: str,
        x: ArrayLike,
        states: dict[str, slice],
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> dict[str, Any]:
        """What each span of the states adds to the observations, given all the data."""
        d, data = self._observe(method, x, lengths, mask, observed)
        found, parts = d._filter(method, data), {}
        moments, C = found.smoothed(), found.system.C
        for name, span in states.items():
            with quietly_on(C.array) as xp:
                index = xp.arange(C.shape[-1])
                own = kept_where(C, (index >= span.start) & (index < span.stop))
            parts[name] = d._estimate(moments.mapped(own), (*data.batch_shape, data.steps))
        return parts

    def predict(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Any:
        """Each observation given the data before it: a normal with batch shape (..., T)."""
        d, data = self._observe("predict", x, lengths, mask, observed)
        return d._estimate(d._filter("predict", data).outputs(), (*data.batch_shape, data.steps))

    def innovations(
        self,
        x: ArrayLike,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Variable:
        """The errors of :meth:`predict`, standardised: independent standard normal, if all is well.

        Each entry is standardised given the entries before it. It is NaN if it is missing, and at
        a step whose prediction has an infinite variance.
        """
        d, data = self._observe("innovations", x, lengths, mask, observed)
        shape = (*data.batch_shape, data.steps, *self._observation_shape)
        return as_dtype(d._filter("innovations", data).innovations(), d._parameters.dtype, shape)

    def sample_posterior(
        self,
        x: ArrayLike,
        sample_shape: int | Shape = (),
        rng: Any = None,
        *,
        lengths: ArrayLike = None,
        mask: ArrayLike = None,
        observed: ArrayLike = None,
    ) -> Variable:
        """Draw whole paths of states given the data, pathwise: ``sample_shape + (..., T, n)``."""
        d, data = self._observe("sample_posterior", x, lengths, mask, observed)
        shape = (*_arrays.as_shape(sample_shape, "sample_shape"), *data.batch_shape)
        noise = Noise(d._parameters.device, rng)
        found = d._filter("sample_posterior", data).draw(
            lambda *own: Variable(noise.normal((*shape, *own, 1), FLOAT64), requires_grad=False)
        )
        path = d._determined("sample_posterior", found, UNDETERMINED + ", so there is no posterior")
        return as_dtype(path[..., 0], d._parameters.dtype)

    def _determined(self, method: str, draw: kalman.Moments, fault: str) -> Variable:
        if draw.diffuse is None:
            return draw.mean
        with quietly_on(draw.mean.array) as xp:
            is_flat = (abs(draw.diffuse.array) > 0).any(axis=-1, keepdims=True)
            self._refuse(method, xp.asarray(is_flat.any(axis=(-3, -2, -1))), fault)
            return plus(draw.mean, xp.where(is_flat, NAN, 0.0))

    def _start_at(self, data: Observations, step: Any) -> dict[str, Any]:
        moments = self._filter("forecast", data).predicted().each(lambda x: at_step(x, step, 2))
        return {"initial": self._estimate(moments, data.batch_shape)}

    def _result(self, system: kalman.System, value: Variable, shape: Shape) -> Variable:
        """Turn columns (..., T, m, 1) into the result, of shape ``shape + event_shape``."""
        value = plus(value, system.nan_if_invalid())[..., 0]
        return as_dtype(value, self._parameters.dtype, shape + self.event_shape)

    def _pushes(self, first: Variable, later: Variable) -> Variable:
        return joined((first, 1), (later, self._steps - 1))

    @property
    def mean(self) -> Variable:
        d = self._aligned()
        system = kalman.System.prepared(*d._system("mean"))
        states = scan(system.A, d._pushes(system.loc, system.drift))
        return d._result(system, plus(product(system.C, states), system.offset), d._batch_shape)

    @property
    def mode(self) -> Variable:
        return self.mean

    def _outputs_alone(self, method: str) -> kalman.Moments:
        """Each observation, given none. Only its spread has gradients."""
        system, form = self._system(method)
        means = {name: getattr(system, name).array for name in ("loc", "drift", "offset")}
        system = system._replace(**{k: Variable(v, requires_grad=False) for k, v in means.items()})
        nothing = zeros_beside(system.A, *self.event_shape)
        with quietly_on(nothing.array):
            return kalman.Filter(system, form, nothing, nothing.array != 0).outputs()

    @property
    def variance(self) -> Variable:
        d = self._aligned()
        variance = StateEstimate(d._outputs_alone("variance"), FLOAT64, False).variance
        return as_dtype(variance, d._parameters.dtype, d._batch_shape + self.event_shape)

    @property
    def entropy(self) -> Variable:
        d, (steps, m) = self._aligned(), self.event_shape
        system, form = d._system("entropy")
        centred = {name: getattr(system, name) * 0 for name in ("loc", "drift", "offset")}
        system = system._replace(**centred)
        node = kalman.KalmanLogProb(form, None)
        inputs = *system, zeros_beside(system.A, steps, m)
        entropy = steps * m / 2 - node.apply([as_dtype(x, FLOAT64) for x in inputs])[0]
        d._refuse("entropy", node.singular, _NO_DENSITY, waits=False)
        if form.diffuse and (flat := d._outputs_alone("entropy").diffuse) is not None:
            with quietly_on(flat.array) as xp:
                is_flat = xp.asarray((abs(flat.array) > 0).any(axis=(-3, -2, -1)))
                entropy = kept_where(entropy, xp.asarray(~is_flat), xp.asarray(entropy.array + INF))
        return as_dtype(entropy, d._parameters.dtype, d._batch_shape)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        d, shape = self._aligned(), _arrays.as_shape(n, "n") + self._batch_shape
        noise, steps, (system, form) = (
            Noise(d._parameters.device, rng),
            d._steps,
            d._system("sample"),
        )
        system = system.prepared(form)
        first = plus(system.loc, _scatter(shape, noise, system.root, 1))
        later = plus(system.drift, _scatter(shape, noise, system.root_Q, steps - 1))
        errors = plus(system.offset, _scatter(shape, noise, system.root_R, steps))
        if not normals.is_regular(d.initial):
            first = plus(first, _scatter(shape, noise, kalman.semidefinite_root(system.spread), 1))
        x = plus(product(system.C, scan(system.A, d._pushes(first, later))), errors)
        if form.diffuse:
            fault = (
                "a diffuse state{place} has no distribution to draw from: condition on data first"
            )
            x = d._determined("sample", d._outputs_alone("sample")._replace(mean=x), fault)
        return d._result(system, x, shape)


def _scatter(shape: Shape, noise: Noise, root: Variable, steps: int) -> Variable:
    """Normal columns of shape ``shape + (steps, size, 1)``."""
    return product(root, noise.normal((*shape, steps, root.shape[-1], 1), FLOAT64))
