"""A normal vector mapped onto the simplex."""

from typing import Any

from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._distribution import Distribution
from chainprob._kl import kl_divergence, register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.scored_noise import keeps_methods
from chainprob.distributions._bases.vectors import OverClasses
from chainprob.distributions._core.fused import kl_shape
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions.independent import Independent
from chainprob.distributions.normal import Normal
from chainprob.distributions.transformed_distribution import TransformedDistribution
from chainprob.kernels import Shape
from chainprob.transforms import Point, StickBreaking, carried


class LogisticNormal(OverClasses):
    r"""``K - 1`` independent normals, mapped onto the simplex of ``K`` by breaking a stick.

    .. math:: p(x) = \frac{\prod_{i < K} \mathcal{N}(u_i \mid \mu_i, \sigma_i)}
        {\prod_{i \le K} x_i},
        \qquad u_i = \log\frac{(K - i)\,x_i}{x_{i + 1} + \dots + x_K}

    The map is :class:`~chainprob.transforms.StickBreaking`. The last axes of ``loc`` and ``scale``
    broadcast to ``K - 1``.

    >>> D.LogisticNormal([0, 0], 1).sample(5).shape
    (5, 3)
    """

    loc = parameter(constraints.Independent(constraints.real, 1), "The means of the normals.")
    scale = parameter(
        constraints.Independent(constraints.positive, 1), "Their standard deviations."
    )

    domain = constraints.simplex
    support = "[0, 1]"
    has_rsample = True

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        given = {"loc": loc, "scale": scale}
        shapes = {k: _arrays.read(v, f"{type(self).__name__}: {k}").shape for k, v in given.items()}
        self._ranks = {name: min(len(shape), 1) for name, shape in shapes.items()}
        self._normals = (1, *_arrays.broadcast_shape(type(self).__name__, shapes))[-1]
        super().__init__(given, validate_args)

    def _event_ndims(self) -> dict[str, int]:
        return self._ranks  # a single number serves for every entry

    def _validate(self) -> None:
        self._parameters.validate({"loc": constraints.real, "scale": constraints.positive})

    @property
    def event_shape(self) -> Shape:
        return (self._normals + 1,)

    def _normal(self) -> Distribution:
        normal = Normal(self.loc, self.scale, validate_args=False)
        return Independent(normal.expand((*self._batch_shape, self._normals)), 1)

    def _transformed(self) -> TransformedDistribution:
        return TransformedDistribution(self._normal(), StickBreaking())

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        return d._transformed().log_prob(x)

    def _log_prob_at(self, point: Point) -> Variable | None:
        free = carried(StickBreaking().inv, point, False)
        return None if free is None else self._normal().log_prob(free[0])

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point:
        return StickBreaking()._point(self._normal().sample(sample_shape, rng))

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        normal = Normal(self.loc, self.scale, validate_args=False)
        return StickBreaking().forward(normal._draw((*shape, self._normals), noise))

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        """Return a sample, and the log density that it had before rounding."""
        if not keeps_methods(self, LogisticNormal):
            return super().sample_and_log_prob(sample_shape, rng)
        return self._transformed().sample_and_log_prob(sample_shape, rng)


@register_kl(LogisticNormal, LogisticNormal)
def _kl(p: LogisticNormal, q: LogisticNormal) -> Variable:
    kl_shape(p, q)
    if p.event_shape != q.event_shape:
        raise ValueError(
            f"kl_divergence: p has event shape {p.event_shape} but q has {q.event_shape}"
        )
    return kl_divergence(p._normal(), q._normal())
