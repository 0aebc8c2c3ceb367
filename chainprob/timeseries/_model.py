"""A sum of components, as a state-space model."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import chainer
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, Given, Literal
from chainprob._distribution import Distribution
from chainprob.distributions import GaussianNoise, LinearGaussianSSM
from chainprob.kernels import Shape
from chainprob.timeseries import _matrices
from chainprob.timeseries._numbers import Numbers, checked


class Component(NamedTuple):
    kind: str
    """The function of ``_matrices`` that takes the settings and the values."""
    settings: dict[str, Any]
    values: dict[str, Given]


def _delegated(name: str) -> Any:
    """A member of the state-space model. Its data may also be a flat series."""
    member = getattr(LinearGaussianSSM, name)
    if isinstance(member, property):
        return property(lambda self: getattr(self.state_space, name), doc=member.__doc__)

    @functools.wraps(member)
    def method(self: StructuralModel, x: ArrayLike, *args: Any, **named: Any) -> Any:
        return getattr(self.state_space, name)(_as_column(x, "x"), *args, **_as_columns(named))

    return method


def _as_column(series: ArrayLike, name: str) -> Any:
    given = _arrays.read(series, f"StructuralModel: {name}")
    if len(given.shape) != 1:
        return series
    if isinstance(given, Variable):
        return given[:, None] if given.requires_grad else given.array[:, None]
    return [[value] for value in given.array.tolist()]


def _as_columns(named: dict[str, Any]) -> dict[str, Any]:
    if named.get("observed") is None:
        return named
    return named | {"observed": _as_column(named["observed"], "observed")}


class StructuralModel(Distribution):
    """A series that is a sum of components, and of noise. :meth:`Components.model` makes one.

    It has the methods of its :attr:`state_space`. Data have shape (..., T, 1), or (T,) for one
    series. An ARMA starts from its stationary law, and every other state is diffuse.

    >>> from chainprob import timeseries as ts
    >>> model = (ts.level(0) + ts.seasonal(2, 0)).model(noise_scale=1)
    >>> parts = model.components([4, 8, 6, 10])
    >>> parts["level"].mean.array.ravel(), parts["seasonal"].mean.array.ravel()
    (array([7., 7., 7., 7.], dtype=float32), array([-2.,  2., -2.,  2.], dtype=float32))
    """

    domain = LinearGaussianSSM.domain
    support = "real"
    has_rsample = True

    def __init__(
        self,
        components: Any,
        noise_scale: ArrayLike = None,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self._components: dict[str, Component] = components._by_name
        self._num_steps, self._validate_args, self._noise = num_steps, validate_args, {}
        if noise_scale is not None:
            scale = checked(
                type(self).__name__, "noise_scale", noise_scale, constraints.nonnegative
            )
            self._noise = {"noise_scale": scale}

    def _given(self) -> dict[str, Given]:
        parts = self._components.items()
        return {f"{name}.{k}": v for name, c in parts for k, v in c.values.items()} | self._noise

    def _assembled(self) -> tuple[LinearGaussianSSM, dict[str, slice]]:
        numbers = Numbers(type(self).__name__, self._given())
        A: _matrices.Pieces = []
        G: _matrices.Pieces = []
        C: _matrices.Pieces = []
        initial, states, n, k = [], {}, 0, 0
        for name, (kind, settings, values) in self._components.items():
            arguments = {key: numbers.converted(key, value) for key, value in values.items()}
            part = getattr(_matrices, kind)(numbers.constant, **settings, **arguments)
            A += [((n + i, n + j), x) for (i, j), x in part.transition]
            G += [((n + i, k + j), x) for (i, j), x in part.noise]
            C += [((i, n + j), x) for (i, j), x in part.observation]
            initial += [("diffuse", part.diffuse), ("stationary", part.stationary)]
            states[name] = slice(n, n + part.diffuse + part.stationary)
            n, k = (
                states[name].stop,
                k + max(j + (x.shape[-1] if x.ndim else 1) for (_, j), x in part.noise),
            )
        checks, noise = self._validate_args, None
        for name, value in self._noise.items():
            scale = numbers.converted(name, value)
            factor = numbers.matrix((1, 1), [((0, 0), _matrices.entry(scale))])
            noise = GaussianNoise(factor, validate_args=checks)
        model = LinearGaussianSSM(
            [block for block in initial if block[1]],
            numbers.matrix((n, n), A),
            GaussianNoise(numbers.matrix((n, k), G), validate_args=checks),
            numbers.matrix((1, n), C),
            noise,
            self._num_steps,
            validate_args=checks,
        )
        return model, states

    @property
    def state_space(self) -> LinearGaussianSSM:
        """The model in matrices, made afresh from the parameters as they are now."""
        return self._assembled()[0]

    @property
    def states(self) -> dict[str, slice]:
        """Where each component's states are in the state vector, to read a slope or coefficient."""
        with chainer.no_backprop_mode():
            return self._assembled()[1]

    def components(self, x: ArrayLike, **gaps: ArrayLike) -> dict[str, Any]:
        """What each component adds to the series, given all the data, by name.

        Each is a normal with batch shape (..., T) and event shape (1,). ``gaps`` are ``lengths``,
        ``mask`` and ``observed``. Missing steps at the end give the components' forecasts.
        """
        model, states = self._assembled()
        return model._smoothed_parts("components", _as_column(x, "x"), states, **_as_columns(gaps))

    log_prob, forecast = _delegated("log_prob"), _delegated("forecast")
    filter, smooth = _delegated("filter"), _delegated("smooth")
    predict, innovations = _delegated("predict"), _delegated("innovations")
    sample_posterior = _delegated("sample_posterior")
    batch_shape, event_shape = _delegated("batch_shape"), _delegated("event_shape")
    mean, mode = _delegated("mean"), _delegated("mode")
    crps, median = _delegated("crps"), _delegated("median")
    variance, entropy = _delegated("variance"), _delegated("entropy")

    @property
    def params(self) -> dict[str, Variable]:
        given = self._given().items()
        return {name: value for name, value in given if not isinstance(value, Literal)}

    def interval(self, level: ArrayLike) -> tuple[Variable, Variable]:
        return self.state_space.interval(level)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self.state_space.sample_n(n, rng)

    def _expanded(self, shape: Shape) -> Distribution:
        return self.state_space._expanded(shape)

    def _indexed(self, index: tuple[Any, ...], shape: Shape) -> Distribution:
        return self.state_space._indexed(index, shape)

    def __repr__(self) -> str:
        return f"StructuralModel({' + '.join([*self._components, *['noise'] * len(self._noise)])})"
