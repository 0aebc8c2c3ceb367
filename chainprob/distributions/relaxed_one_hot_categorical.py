"""The Concrete, or Gumbel-softmax, distribution, and that of its logarithm."""

from typing import Any, ClassVar

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.constraints import simplex_tolerance
from chainprob.distributions._bases.class_weights import ClassWeights, class_mask
from chainprob.distributions._bases.scored_noise import keeps_methods
from chainprob.distributions._bases.vectors import OverClasses, column
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions.relaxed_bernoulli import straight_through
from chainprob.functions import log_softmax, node_for
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Formula, Shape, formula, ops
from chainprob.transforms import Point, Shares, positive_exp


@formula(temperature=constraints.positive)
def _gumbel_logit(log_p: Expr, temperature: Expr, uniform: Expr) -> Expr:
    perturbed = ops.finite((log_p - ops.log(-ops.log(uniform))) / temperature)
    return ops.where(log_p == -INF, -INF, perturbed)


@formula(float64=True)
def _relaxed_draw(log_x: Expr) -> Expr:
    return positive_exp(log_x)


@formula(float64=True)
def _log_relaxed_draw(log_x: Expr) -> Expr:
    return ops.where(log_x == -INF, -INF, ops.finite(log_x))


@formula(float64=True)
def _hard_draw(log_x: Expr, label: Expr, position: Expr) -> Expr:
    return straight_through(label == position, ops.exp(log_x))


@formula
def _log_of_shares(x: Expr) -> Expr:
    return ops.where(x < 0, INF, ops.where(x == 0, -INF, ops.log(x)))  # +inf is off the simplex


@formula
def _log_shares(x: Expr) -> Expr:
    return x


@formula
def _share_if_allowed(log_p: Expr, log_x: Expr) -> Expr:
    """A class has a share of 0 if and only if it is masked."""
    agrees = ((log_p == -INF) & (log_x == -INF)) | ((log_p != -INF) & (log_x != -INF))
    return ops.where(agrees | ops.isnan(log_x), ops.exp(log_x), INF)


@formula
def _is_unmasked(log_p: Expr) -> Expr:
    return ops.where(log_p == -INF, 0, 1)


@formula
def _concrete_score(log_p: Expr, log_x: Expr, temperature: Expr) -> Expr:
    return ops.where(
        log_p == -INF, -INF, log_p - temperature * ops.where(ops.isinf(log_x), 0, log_x)
    )


@formula
def _concrete_term(log_share: Expr, log_p: Expr, log_x: Expr) -> Expr:
    return ops.where(log_p == -INF, 0, log_share - ops.where(ops.isinf(log_x), 0, log_x))


@formula
def _log_concrete_term(log_share: Expr, log_p: Expr, log_x: Expr) -> Expr:
    return ops.where(log_p == -INF, 0, log_share)


@formula(float64=True, temperature=constraints.positive)
def _concrete_log_prob(
    terms: Expr, temperature: Expr, classes: Expr, total: Expr, tolerance: Expr
) -> Expr:
    value = ops.finite(terms + ops.lgamma(classes) + (classes - 1) * ops.log(temperature))
    edge = ops.where((total == total) & (terms == terms), -INF, NAN)
    return ops.where(abs(total - 1) <= tolerance, value, edge)


class _Concrete(ClassWeights, OverClasses):
    """Works on the logarithms of the shares, in float64. A subclass says how they are written."""

    temperature = parameter(constraints.positive, r"The temperature, :math:`\tau`.")
    mask = class_mask()

    has_rsample = True
    _to_logs: ClassVar[Formula]
    _from_logs: ClassVar[Formula]
    _term: ClassVar[Formula]

    def __init__(
        self,
        temperature: ArrayLike,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        mask: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        given = {"temperature": temperature, **self._weights_from(p, logit, mask, validate_args)}
        super().__init__(given, validate_args)

    @property
    def event_shape(self) -> Shape:
        return (self._classes,)

    def _constant(self, value: Any) -> Variable:
        return _arrays.constant(np.asarray(value), self._parameters.device)

    def _score(
        self, log_p: Variable, log_x: Variable, tolerance: float, term: Formula | None = None
    ) -> Variable:
        temperature = self.temperature
        with chainer.no_backprop_mode():
            classes = node_for(_is_unmasked).over([log_p], (), 1, FLOAT64).array
            total = node_for(_share_if_allowed).over([log_p, log_x], (), 1, FLOAT64).array
        scores = node_for(_concrete_score).over([log_p, log_x, column(temperature)], dtype=FLOAT64)
        terms = node_for(term or self._term).over(
            [log_softmax(scores), log_p, log_x], summed_axes=1
        )
        operands = terms, temperature, classes, total, self._constant(tolerance)
        return node_for(_concrete_log_prob).over(
            operands, self._batch_shape, dtype=self._parameters.dtype
        )

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        # Data may carry the rounding of its own dtype or of the parameters'.
        dtype = min(dtype for dtype in (x.dtype, d._parameters.dtype) if dtype.kind == "f")
        log_x = node_for(self._to_logs).over([x], dtype=FLOAT64)
        return d._score(d._fresh_log_p(), log_x, simplex_tolerance(dtype, self._classes))

    def _log_draw(self, log_p: Variable, shape: Shape, noise: Noise) -> Variable:
        operands = log_p, column(self.temperature), noise.uniform(shape + self.event_shape)
        return log_softmax(node_for(_gumbel_logit).over(operands, dtype=FLOAT64))

    def _written(self, log_x: Variable) -> Variable:
        return node_for(self._from_logs).over([log_x], dtype=self._parameters.dtype)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        return self._written(self._log_draw(self._fresh_log_p(), shape, noise))

    def sample_and_log_prob(
        self, sample_shape: int | Shape = (), rng: Any = None
    ) -> tuple[Variable, Variable]:
        """Return a sample, and the log density that it had before rounding."""
        if not keeps_methods(self, _Concrete):
            return super().sample_and_log_prob(sample_shape, rng)
        log_p = self._fresh_log_p()
        log_x = self._log_draw(log_p, *self._noise_for(sample_shape, rng))
        return self._written(log_x), self._score(log_p, log_x, INF)


class ExpRelaxedOneHotCategorical(_Concrete):
    r"""The logarithm of a :class:`RelaxedOneHotCategorical` draw, which does not underflow.

    .. math:: p(x) = (K - 1)!\,\tau^{K - 1} \prod_i
        \frac{p_i e^{-\tau x_i}}{\sum_j p_j e^{-\tau x_j}}

    This is the density of the differences :math:`x_i - x_K`. Give ``temperature`` and exactly one
    of ``p`` and ``logit``. A masked class draws ``-inf``.

    >>> d = D.ExpRelaxedOneHotCategorical(1, p=[0.5, 0.5])
    >>> round(d.prob(np.log([0.5, 0.5])).item(), 4)
    0.25
    """

    domain = constraints.log_simplex
    support = "log-probability vectors"
    _to_logs, _from_logs, _term = _log_shares, _log_relaxed_draw, _log_concrete_term


class RelaxedOneHotCategorical(_Concrete):
    r"""The Concrete, or Gumbel-softmax, distribution: a differentiable stand-in for a one-hot draw.

    .. math:: p(x) = (K - 1)!\,\tau^{K - 1} \prod_i
        \frac{p_i x_i^{-\tau - 1}}{\sum_j p_j x_j^{-\tau}}

    Give ``temperature`` and exactly one of ``p`` and ``logit``. A class of probability 0 draws
    exactly 0 and is left out of the density; every other share is above 0. At low temperatures
    shares underflow: ``sample_and_log_prob`` is exact all the same, but to score a draw under a
    second distribution, use :class:`ExpRelaxedOneHotCategorical`.

    >>> d = D.RelaxedOneHotCategorical(0.5, logit=[0, -np.inf, 1])
    >>> d.sample().array[1].item(), d.sample_straight_through().array.sum().item()
    (0.0, 1.0)
    """

    domain = constraints.simplex
    support = "[0, 1]"
    _to_logs, _from_logs, _term = _log_of_shares, _relaxed_draw, _concrete_term

    def _log_prob_at(self, point: Point) -> Variable | None:
        if not isinstance(point, Shares):
            return None
        tolerance = simplex_tolerance(FLOAT64, self._classes)
        return self._score(self._fresh_log_p(), point.free, tolerance, _log_concrete_term)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point:
        log_x = self._log_draw(self._fresh_log_p(), *self._noise_for(sample_shape, rng))
        return Shares(log_x, self._parameters.dtype)

    def sample_straight_through(self, sample_shape: int | Shape = (), rng: Any = None) -> Variable:
        """A one-hot draw, with the gradient of the relaxed draw whose largest class it marks."""
        shape, noise = self._noise_for(sample_shape, rng)
        log_x = self._log_draw(self._fresh_log_p(), shape, noise)
        with noise.context:
            label = log_x.array.argmax(axis=-1)[..., None]
        operands = log_x, label, self._constant(np.arange(self._classes))
        return node_for(_hard_draw).over(operands, dtype=self._parameters.dtype)
