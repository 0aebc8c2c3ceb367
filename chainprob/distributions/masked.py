"""A batch in which only some members count."""

from __future__ import annotations

import warnings
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike, quietly_on
from chainprob._distribution import assignable, crps_of, draw, median_of
from chainprob._kl import kl_divergence, register_kl
from chainprob.distributions._bases.observations import whole_numbers
from chainprob.distributions._core.fused import ElementwiseDistribution
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._laws.law import Context, Law
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._wrappers.base import Wrapper
from chainprob.distributions.independent import Independent
from chainprob.functions import kept_where, node_for
from chainprob.kernels import Expr, Shape, formula, ops
from chainprob.transforms import Point, draw_point, exact_log_prob_at, quantile_at


@formula(mask=constraints.binary)
def _mask(value: Expr, mask: Expr, otherwise: Expr) -> Expr:
    return ops.where(mask != 0, value, otherwise)


def _has_an_entry_for_each_class(base: Any, mask: Shape) -> bool:
    """Whether the mask's last axis is as long as the classes, and the batch's last is not."""
    classes = (getattr(base, "_classes", None),)
    return mask[-1:] == classes != (1,) and base.batch_shape[-1:] != classes


def _of_base(name: str) -> Any:
    def read(self: Masked) -> Variable:
        base = self._part("base")
        value = getattr(base, name)
        return self._to_batch(value, value.ndim - len(base.batch_shape))

    return property(read, doc="That of the base, whatever the mask.")


class Masked(Wrapper):
    r"""Scores only the members of a batch that a mask keeps, for missing data and for padding.

    .. math:: \log p(x) = \begin{cases} \log p_\mathrm{base}(x) & \text{where the mask is true} \\
        0 & \text{elsewhere} \end{cases}

    Whatever the data hold under the mask, NaN included, reaches neither a value nor a gradient.
    The entropy, the CRPS and KL divergences are 0 there, and the cdf and the survival function
    are 1. Samples, quantiles and moments are those of the base.

    Args:
        base: Any distribution.
        mask: Booleans, or 0 and 1, that broadcast with the batch shape. To mask single entries of
            an event, put ``Masked`` inside :class:`Independent`.

    >>> x = np.array([0, np.nan], np.float32)
    >>> D.Masked(D.Normal(0, 1), ~np.isnan(x)).log_prob(x).array
    array([-0.9189385,  0.       ], dtype=float32)
    """

    mask = parameter(constraints.binary, "1 where a member counts, and 0 where it does not.")

    def __init__(
        self, base: chainer.Distribution, mask: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        what = f"{type(self).__name__}: mask"
        given = _arrays.read(mask, what)
        if isinstance(given, Variable) and given.dtype.kind == "f":  # its dtype is not the result's
            check = _arrays.should_validate(validate_args, on_host=False)
            mask = whole_numbers(what, given, 1, _arrays.device_of(given.array), check)
        elif isinstance(given, _arrays.Literal) and given.preferred:
            mask = given.array.tolist()
        if _has_an_entry_for_each_class(base, given.shape):
            warnings.warn(
                f"{what} of shape {given.shape} has an entry for each class of this "
                f"{type(base).__name__} with batch shape {base.batch_shape}, but it hides members "
                "of the batch. To forbid classes, give it the mask as mask=; to hide members, "
                "expand() the distribution first",
                stacklevel=2,
            )
        super().__init__({"base": base}, {"mask": mask}, validate_args)

    @property
    def base(self) -> Any:
        """The distribution that is wrapped."""
        return self._as_given("base")

    @property
    def event_shape(self) -> Shape:
        return tuple(self._parts["base"].event_shape)

    support: Any = property(lambda self: self._part("base").support)
    domain: Any = property(lambda self: self._part("base").domain)
    has_rsample: Any = property(lambda self: self._part("base").has_rsample)
    is_circular: Any = property(lambda self: self._part("base").is_circular)

    mean = _of_base("mean")
    mode = _of_base("mode")
    variance = _of_base("variance")
    stddev = _of_base("stddev")
    covariance = _of_base("covariance")

    def _masked(self, value: Variable, otherwise: float = 0) -> Variable:
        operands = (
            value,
            self.mask.array,
            _arrays.constant(np.array(float(otherwise)), self._parameters.device),
        )
        return node_for(_mask).over(operands, self._batch_shape)

    def _filled(self, x: Variable) -> Variable:
        """``x`` with something harmless under the mask."""
        base = inner = self._part("base")
        while isinstance(inner, Independent):
            inner = inner.distribution
        mask = self.mask.array
        with quietly_on(mask) as xp, chainer.no_backprop_mode():
            if isinstance(inner, ElementwiseDistribution):  # these take any number
                filler = xp.zeros((), x.dtype)
            else:
                filler = draw(base, (), xp.random.default_rng(0)).array
        return kept_where(x, mask.reshape(mask.shape + (1,) * len(self.event_shape)), filler)

    def _where_kept(self, method: str, x: ArrayLike, otherwise: float) -> Variable:
        d, x = self._read_data(x, method)
        return d._masked(getattr(d._part("base"), method)(d._filled(x)), otherwise)

    def log_prob(self, x: ArrayLike) -> Variable:
        return self._where_kept("log_prob", x, 0)

    def _log_prob_at(self, point: Point) -> Variable | None:
        value = exact_log_prob_at(self._part("base"), point)
        if value is None:
            return None
        operands = value, self.mask.array, point.log_det(len(self.event_shape))
        return node_for(_mask).over(operands, self._batch_shape)

    def _draw_point(self, sample_shape: Shape, rng: Any) -> Point | None:
        return draw_point(self._spread("base"), sample_shape, rng)

    def _quantile_at(self, logit: Variable) -> Variable | Point | None:
        return quantile_at(self._spread("base"), logit)

    def _law(self, context: Context) -> Law:
        """That of the base, with a note for the outermost wrapper of what to leave out."""
        law = law_of(self._part("base"), context)
        law.kept = law.xp.asarray((self.mask.array != 0) & (law.kept is None or law.kept))
        law.shape = self._batch_shape
        return law

    def log_interval_prob(self, low: ArrayLike, high: ArrayLike) -> Variable:
        d, low = self._read_data(low, "log_interval_prob")
        d, high = d._read_data(high, "log_interval_prob")
        return d._masked(d._part("base").log_interval_prob(d._filled(low), d._filled(high)))

    def cdf(self, x: ArrayLike) -> Variable:
        return self._where_kept("cdf", x, 1)

    def log_cdf(self, x: ArrayLike) -> Variable:
        return self._where_kept("log_cdf", x, 0)

    def survival_function(self, x: ArrayLike) -> Variable:
        return self._where_kept("survival_function", x, 1)

    def log_survival_function(self, x: ArrayLike) -> Variable:
        return self._where_kept("log_survival_function", x, 0)

    def icdf(self, x: ArrayLike) -> Variable:
        d, q = self._read_data(x, "icdf")
        return d._to_batch(d._part("base").icdf(q), len(self.event_shape))

    @assignable
    def median(self) -> Variable:
        """That of the base, whatever the mask."""
        return self._to_batch(median_of(self._part("base")), len(self.event_shape))

    def crps(self, x: ArrayLike) -> Variable:
        d, x = self._read_data(x, "crps")
        return d._masked(crps_of(d._part("base"), d._filled(x)))

    @property
    def entropy(self) -> Variable:
        return self._masked(self._part("base").entropy)

    def sample_n(self, n: int, rng: Any = None) -> Variable:
        return self._draw_from("base", n, rng)


@register_kl(Masked, Masked)
@register_kl(Masked, chainer.Distribution)
@register_kl(chainer.Distribution, Masked)
def _kl(p: Any, q: Any) -> Variable:
    """0 wherever either mask is false."""
    _arrays.broadcast_shape("kl_divergence", {"p": p.batch_shape, "q": q.batch_shape})
    kl = kl_divergence(*(d.base if isinstance(d, Masked) else d for d in (p, q)))
    for d in p, q:
        kl = d._masked(kl) if isinstance(d, Masked) else kl
    return kl
