"""Any distribution of scalars, with its zeros replaced."""

from __future__ import annotations

from typing import Any

import chainer
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import at_index, first_index, quietly_on
from chainprob._random import Noise
from chainprob.distributions._wrappers.base import widened
from chainprob.distributions._wrappers.intervals import has_atoms, log_atom, run_wide
from chainprob.distributions._wrappers.quantiles import Level, quantile
from chainprob.distributions._wrappers.zero_gate import ZeroGate
from chainprob.kernels import INF, NAN, Expr, formula, ops

_QUICK_REDRAWS = 3
_MOST_REDRAWS = 10000


@formula
def _log_nonzero(at_zero: Expr) -> Expr:
    return ops.where(at_zero == -INF, 0, ops.where(at_zero < 0, ops.log1mexp(at_zero), NAN))


def _away_and_toward(log_cdf: Expr, log_sf: Expr, log_kept: Expr, x: Expr) -> tuple[Expr, Expr]:
    """The rest's log tails. The one that points away from 0 is the base's, rescaled."""
    away = ops.minimum(ops.where(x < 0, log_cdf, log_sf) - log_kept, 0)
    return away, ops.where(away == 0, -INF, ops.where(away == -INF, 0, ops.log1mexp(away)))


@formula
def _nonzero_log_cdf(log_cdf: Expr, log_sf: Expr, log_kept: Expr, x: Expr) -> Expr:
    return ops.where(x < 0, *_away_and_toward(log_cdf, log_sf, log_kept, x))


@formula
def _nonzero_log_survival_function(log_cdf: Expr, log_sf: Expr, log_kept: Expr, x: Expr) -> Expr:
    return ops.where(x >= 0, *_away_and_toward(log_cdf, log_sf, log_kept, x))


class Hurdle(ZeroGate):
    r"""0 with probability ``p``, and otherwise a draw from ``base`` that is not 0.

    .. math:: P(0) = p, \qquad
        P(x) = (1 - p) \frac{p_\mathrm{base}(x)}{1 - P_\mathrm{base}(X = 0)}

    Give exactly one of ``p`` and ``logit``. With a continuous base this is the same as
    :class:`ZeroInflated`. Samples carry no gradient.

    Args:
        base: A distribution of scalars, discrete or continuous.
        validate_args: With False, a base that is always 0 gives NaN, not ``ValueError``.

    >>> D.Hurdle(D.Binomial(1, 0.5), p=0.2).prob([0, 1]).array.round(2)
    array([0.2, 0.8], dtype=float32)
    """

    def _validate(self) -> None:
        super()._validate()
        with chainer.no_backprop_mode():
            at_zero = cuda.to_cpu(log_atom(self._wide_base, self._constant(0)).array)
        if (index := first_index(at_zero == 0)) is not None:
            raise ValueError(
                f"{type(self).__name__}: {type(self.base).__name__} has no mass but at 0"
                + at_index(index)
            )

    @property
    def _drops_zeros(self) -> bool:
        return has_atoms(self._part("base"))

    def _log_kept(self) -> Variable:
        return run_wide(_log_nonzero, log_atom(self._wide_base, self._constant(0)))

    def _rest_at_zero(self, log_prob: Variable) -> Variable:
        return self._constant(-INF)

    def _rest_tail(self, method: str, x: Variable) -> Variable:
        if not self._drops_zeros:
            return super()._rest_tail(method, x)
        base = self._wide_base
        rule = _nonzero_log_cdf if method == "log_cdf" else _nonzero_log_survival_function
        tails = base.log_cdf(x), base.log_survival_function(x)
        return run_wide(rule, *tails, self._log_kept(), x.array)

    def _by_inversion(self, n: int, rng: Any) -> Any:
        rest = widened(Hurdle(self._part("base"), 0, validate_args=False))
        shape = _arrays.as_shape(n, "n") + self._batch_shape
        uniform = Noise(self._parameters.device, rng).open_uniform(shape)
        return quantile(rest, Level.of(Variable(uniform, requires_grad=False))).array

    def _draw_rest(self, n: int, rng: Any) -> Variable:
        """Draws again where the base gave 0, and inverts the cdf where that keeps happening."""
        x = self._draw_from("base", n, rng).array
        if not self._drops_zeros:
            return Variable(x)
        with quietly_on(x) as xp:
            x = xp.where(xp.isnan(self._log_kept().array), NAN, x)
            for count in range(_MOST_REDRAWS):
                if not cuda.to_cpu((x == 0).any()):
                    return Variable(x)
                if count == _QUICK_REDRAWS:
                    try:
                        return Variable(xp.where(x == 0, self._by_inversion(n, rng), x))
                    except NotImplementedError:
                        pass
                x = xp.where(x == 0, self._draw_from("base", n, rng).array, x)
        raise RuntimeError(
            f"{type(self).__name__}: {type(self.base).__name__} drew 0 {_MOST_REDRAWS} times in a "
            "row; give it a cdf, so that it can be sampled by inversion"
        )
