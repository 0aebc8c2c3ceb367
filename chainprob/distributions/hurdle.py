"""Any distribution of scalars, with its zeros replaced."""

from __future__ import annotations

import contextlib
from typing import Any

import chainer
from chainer import Variable
from chainer.backends import cuda

from chainprob._arrays import at_index, first_index, surely
from chainprob.distributions._laws.law import Context, Cut, once
from chainprob.distributions._laws.leaves import law_of
from chainprob.distributions._laws.quantiles import quantile
from chainprob.distributions._wrappers.zero_gate import Gated, ZeroGate
from chainprob.kernels import INF, NAN, Expr, formula, ops

_QUICK_REDRAWS = 3
_MOST_REDRAWS = 10000


@formula
def _log_nonzero(at_zero: Expr) -> Expr:
    return ops.where(at_zero == -INF, 0, ops.where(at_zero < 0, ops.log1mexp(at_zero), NAN))


class _Hurdled(Gated):
    """The rest is the base without its atom at 0."""

    @once
    def log_kept(self) -> Variable:
        return self.run(_log_nonzero, self.base_at_zero())

    def keeps_at_zero(self, is_mass: Any) -> Any:
        return False

    def spans(self, a: Cut | None, b: Cut | None) -> list[tuple[Cut | None, Cut | None]]:
        if not self.base.has_atoms:
            return [(a, b)]
        # A side that is known to be empty is left out, so a hurdle inside need not split again.
        sides = [(None, Cut(self.zero, False)), (Cut(self.zero), None)]
        if surely(self.base.ends()[0] >= 0) or (a and surely(a.x.array >= 0)):
            del sides[0]
        elif b and surely(b.x.array <= 0):
            del sides[1]
        return [self.part_of(a, b, *side) for side in sides]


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

    def _law(self, context: Context) -> Gated:
        return _Hurdled(self, context, law_of(self._part("base"), context.wide))

    def _validate(self) -> None:
        super()._validate()
        with chainer.no_backprop_mode(), self._context() as context:
            index = first_index(self._law(context).base_at_zero().array == 0)
        if index is not None:
            raise ValueError(
                f"{type(self).__name__}: {type(self.base).__name__} has no mass but at 0"
                + at_index(index)
            )

    def _draw_rest(self, law: Gated, n: int, rng: Any) -> Variable:
        """Draws again where the base gave 0, and inverts the cdf where that keeps happening."""

        def draw() -> Any:
            return law.snapped(self._draw_from("base", n, rng)).array

        if not law.base.has_atoms:
            return law.variable(draw())
        xp = law.xp
        x = xp.where(xp.isnan(law.log_kept().array), NAN, draw())
        for count in range(_MOST_REDRAWS):
            if not cuda.to_cpu((x == 0).any()):
                return law.variable(x)
            if count == _QUICK_REDRAWS:
                rest = Hurdle(self._part("base"), 0, validate_args=False)._law(law.context.wide)
                with contextlib.suppress(NotImplementedError):
                    return law.either(x == 0, quantile(rest, self._uniform(n, rng)), x)
            x = xp.where(x == 0, draw(), x)
        raise RuntimeError(
            f"{type(self).__name__}: {type(self.base).__name__} drew 0 {_MOST_REDRAWS} times in a "
            "row; give it a cdf, so that it can be sampled by inversion"
        )
