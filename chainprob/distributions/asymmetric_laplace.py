"""The asymmetric Laplace distribution."""

from chainprob import constraints
from chainprob._arrays import ArrayLike
from chainprob.distributions._bases.location_scale import Standardised
from chainprob.distributions._core import free_laws
from chainprob.distributions._core.fused import Traced, fused, fused_property
from chainprob.distributions._core.parametric import parameter
from chainprob.kernels import INF, Expr, log1p_square, ops


def _log_below(z: Expr, kappa: Expr) -> Expr:
    """The standard log cdf. Negating ``z`` and inverting ``kappa`` gives the other tail."""
    left, right = -log1p_square(1, kappa), -log1p_square(kappa, 1)
    above = right - z * kappa
    # Where kappa is so small that the left side's mass underflows, it is still all there is at 0.
    return ops.where((z < 0) | (above == 0), left + z / kappa, ops.log1mexp(above))


def _quantile(below: Expr, above: Expr, kappa: Expr) -> Expr:
    """The standard quantile with these log tails."""
    left, right = below + log1p_square(1, kappa), above + log1p_square(kappa, 1)
    is_left = ops.where(kappa < 1, left, -right) < 0  # the smaller side has the more digits
    return ops.where(is_left, left * kappa, -right / kappa)


class AsymmetricLaplace(Standardised):
    r"""Two exponential tails of different rates, the likelihood behind quantile regression.

    .. math:: p(x) = \frac{1}{s (\kappa + 1/\kappa)}
        \begin{cases} e^{z / \kappa} & z < 0 \\ e^{-\kappa z} & z \ge 0 \end{cases},
        \quad z = \frac{x - \mu}{s}

    It is SciPy's ``laplace_asymmetric``. ``loc`` is the quantile at
    :math:`\kappa^2 / (1 + \kappa^2)`.

    >>> print(f"{D.AsymmetricLaplace(0, 1, 3).cdf(0).item():.4f}")
    0.9000
    """

    asymmetry = parameter(constraints.positive, r":math:`\kappa`. Above 1 the left tail is longer.")

    def __init__(
        self,
        loc: ArrayLike,
        scale: ArrayLike,
        asymmetry: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__({"loc": loc, "scale": scale, "asymmetry": asymmetry}, validate_args)

    @property
    def _log_width(self: Traced) -> Expr:
        """The logarithm of the reciprocal of the peak."""
        spread = self.asymmetry + 1 / self.asymmetry
        width = self.scale * spread
        return ops.rarely(width == INF, ops.log(self.scale) + ops.log(spread), ops.log(width))

    def _rate(self: Traced, z: Expr) -> Expr:
        return ops.where(z < 0, -(1 / self.asymmetry), self.asymmetry)

    @property
    def _free_law(self: Traced) -> free_laws.Law:
        def quantile(t: Expr) -> Expr:
            z = _quantile(-ops.softplus(-t), -ops.softplus(t), self.asymmetry)
            return self.loc + self.scale * z

        return free_laws.Law(self.log_prob, self._logit_cdf, quantile)

    def _log_prob_bulk(self: Traced, x: Expr) -> Expr:
        z = self._standardise(x)
        return -(z * self._rate(z))

    @fused
    def log_prob(self: Traced, x: Expr) -> Expr:
        return self._log_prob_bulk(x) - self._log_width

    @log_prob.partials
    def _(self: Traced, x: Expr) -> dict[str, Expr]:
        z, kappa = self._standardise(x), self.asymmetry
        rate, inverse = self._rate(z), 1 / kappa
        by_loc = ops.where(z == 0, 0, rate) * (1 / self.scale)
        by_kappa = ((inverse - kappa) / (inverse + kappa) - z * abs(rate)) * inverse
        by_scale = (z * rate - 1) * (1 / self.scale)
        return {"x": -by_loc, "loc": by_loc, "scale": by_scale, "asymmetry": by_kappa}

    @fused
    def log_cdf(self: Traced, x: Expr) -> Expr:
        return _log_below(self._standardise(x), self.asymmetry)

    @fused
    def log_survival_function(self: Traced, x: Expr) -> Expr:
        return _log_below(-self._standardise(x), 1 / self.asymmetry)

    @fused
    def icdf(self: Traced, x: Expr) -> Expr:
        return self.loc + self.scale * _quantile(ops.log(x), ops.log1p(-x), self.asymmetry)

    @fused_property
    def mean(self: Traced) -> Expr:
        kappa = self.asymmetry
        return self.loc + self.scale * ((1 - kappa) * (1 + 1 / kappa))

    @fused_property
    def stddev(self: Traced) -> Expr:
        longer = ops.where(self.asymmetry < 1, 1 / self.asymmetry, self.asymmetry)
        return self.scale * longer * ops.sqrt(1 + (1 / longer) ** 4)

    @fused_property
    def mode(self: Traced) -> Expr:
        return self.loc

    @fused_property
    def entropy(self: Traced) -> Expr:
        return 1 + self._log_width
