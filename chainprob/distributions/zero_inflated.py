"""Any distribution of scalars, with extra zeros."""

from chainprob.distributions._wrappers.zero_gate import ZeroGate


class ZeroInflated(ZeroGate):
    r"""0 with probability ``p``, and otherwise a draw from ``base``, which may be 0 too.

    .. math:: P(0) = p + (1 - p) P_\mathrm{base}(X = 0), \qquad
        P(x) = (1 - p) \, p_\mathrm{base}(x)

    Give exactly one of ``p`` and ``logit``. With a continuous base, ``log_prob(0)`` is the mass
    ``log(p)``, to which the density adds nothing. Samples carry no gradient.

    Args:
        base: A distribution of scalars, discrete or continuous.

    >>> D.ZeroInflated(D.Binomial(1, 0.5), p=0.2).prob([0, 1]).array.round(2)
    array([0.6, 0.4], dtype=float32)
    """
