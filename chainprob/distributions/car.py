"""The conditional autoregressive distribution.

A fixed graph is diagonalised once, and nothing is factorised after that. An adjacency matrix that
may differ from call to call is a parameter like any other, and goes through the dense precision.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays, constraints
from chainprob._arrays import ArrayLike
from chainprob._random import Noise
from chainprob.distributions._bases.multivariate import (
    CheckedParameters,
    Multivariate,
    check_comparable,
    divergence,
    real_vector,
    without_nan,
)
from chainprob.distributions._core.parametric import parameter
from chainprob.distributions._graph import adjacency_matrices, graph_of, is_sparse
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.functions import algebra as la
from chainprob.functions import (
    as_dtype,
    matrix_checks,
    node_for,
    row_totals,
    subtract,
    times,
)
from chainprob.kernels import (
    FLOAT64,
    INF,
    LOG_SQRT_2PI,
    Expr,
    Formula,
    Shape,
    exp_excess,
    formula,
    ops,
    precise_log_ratio,
)


def _force(r: Expr, pull: Expr, degree: Expr, correlation: Expr, precision: Expr) -> Expr:
    """The precision matrix times the residual, in two parts that do not cancel near a pole."""
    size = ops.where(correlation < 0, -correlation, correlation)
    return precision * ((1 - size) * degree * r + size * pull)


@formula
def _car_exponent(
    x: Expr, loc: Expr, pull: Expr, degree: Expr, correlation: Expr, precision: Expr
) -> Expr:
    return -0.5 * (x - loc) * _force(x - loc, pull, degree, correlation, precision)


@_car_exponent.partials
def _(x: Expr, loc: Expr, *rest: Expr) -> tuple[Any, ...]:
    # The whole sum's derivatives, so the graph is not walked again.
    force = _force(x - loc, *rest)
    return -force, force, 0, 0, None, None


def _log_gain(correlation: Expr, eigenvalue: Expr) -> Expr:
    return ops.log1p(-correlation * eigenvalue)


@formula
def _car_log_peak(correlation: Expr, eigenvalue: Expr, log_degree: Expr) -> Expr:
    return 0.5 * (_log_gain(correlation, eigenvalue) + log_degree) - LOG_SQRT_2PI


@formula
def _car_log_prob(log_peak: Expr, precision: Expr, size: Expr, exponent: Expr) -> Expr:
    # Its terms have both signs, and either can be the first to overflow.
    return log_peak + 0.5 * size * ops.log(precision) + ops.where(exponent == INF, -INF, exponent)


@formula
def _car_entropy(log_peak: Expr, precision: Expr, size: Expr) -> Expr:
    return 0.5 * size * (1 - ops.log(precision)) - log_peak


@formula
def _mode_variance(correlation: Expr, precision: Expr, eigenvalue: Expr) -> Expr:
    return 1 / (precision * (1 - correlation * eigenvalue))


@formula
def _mode_draw(correlation: Expr, precision: Expr, eigenvalue: Expr, white: Expr) -> Expr:
    return white / (ops.sqrt(precision) * ops.sqrt(1 - correlation * eigenvalue))


@formula
def _precision_entry(
    weight: Expr, degree: Expr, identity: Expr, correlation: Expr, precision: Expr
) -> Expr:
    return precision * (identity * degree - correlation * weight)


@formula
def _mode_divergence(
    p_correlation: Expr, p_precision: Expr, q_correlation: Expr, q_precision: Expr, eigenvalue: Expr
) -> Expr:
    turn = (p_correlation - q_correlation) * eigenvalue / (1 - p_correlation * eigenvalue)
    far = _log_gain(q_correlation, eigenvalue) - _log_gain(p_correlation, eigenvalue)
    log_ratio = ops.where(abs(turn) < 0.5, ops.log1p(turn), far)
    return 0.5 * exp_excess(log_ratio + precise_log_ratio(q_precision, p_precision))


def _column(checked: CheckedParameters, name: str, dtype: np.dtype = FLOAT64) -> Variable:
    return la.with_axis(as_dtype(checked[name], dtype), 0)


class CAR(Multivariate):
    r"""The conditional autoregressive distribution: a Gaussian field on the sites of a graph.

    .. math:: x \sim \mathcal{N}\left(\mu, [\tau (D - \alpha W)]^{-1}\right),
        \quad D = \operatorname{diag}(W 1)

    Given the rest, a site's residual has :math:`\alpha` times the weighted mean of its neighbours'.
    One graph on the host, dense or a SciPy sparse matrix, is copied and diagonalised once, however
    many distributions are made of it. ``log_prob`` then costs one pass over the edges. A batch of
    graphs, a Variable that wants a gradient, a GPU array or an argument of :func:`~chainprob.jit`
    costs a dense factorisation at each call.

    >>> path = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    >>> D.CAR(0, 0.5, 3, path).variance.array.round(4)
    array([0.3889, 0.2222, 0.3889], dtype=float32)
    """

    loc = parameter(real_vector, r"The mean, :math:`\mu`, which may be one number for all sites.")
    correlation = parameter(
        constraints.Interval(-1, 1, "neither"), r"The spatial dependence, :math:`\alpha`."
    )
    precision = parameter(
        constraints.positive, r"The conditional precision for each neighbour, :math:`\tau`."
    )
    adjacency = parameter(
        constraints.Independent(constraints.nonnegative, 2),
        "The symmetric weights :math:`W`, usually 0 and 1. Every site needs a neighbour.",
        otherwise=lambda d: Variable(d._fixed("matrix", d._dtype).copy(), requires_grad=False),
    )

    domain = real_vector
    support = "real"

    def __init__(
        self,
        loc: ArrayLike,
        correlation: ArrayLike,
        precision: ArrayLike,
        adjacency: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        owner = type(self).__name__
        given = {"loc": loc, "correlation": correlation, "precision": precision}
        read = {name: _arrays.read(value, f"{owner}: {name}") for name, value in given.items()}
        self._loc_ndim = min(len(read["loc"].shape), 1)
        self._graph: Any = graph_of(adjacency) if is_sparse(adjacency) else None
        if self._graph is None:
            dense = adjacency.toarray() if is_sparse(adjacency) else adjacency
            matrix = _arrays.read(dense, f"{owner}: adjacency")
            if isinstance(matrix, Variable) and matrix.requires_grad and matrix.dtype.kind == "f":
                given["adjacency"] = matrix
            elif type(matrix.array) is not np.ndarray:  # as a constant, it decides no dtype
                dtype = _arrays.common_dtype(owner, read) or _arrays.default_dtype(read)
                given["adjacency"] = as_dtype(matrix.array, dtype)
            elif (graph := graph_of(matrix.array)) is None:
                given["adjacency"] = matrix.array.tolist()
            else:
                self._graph = graph
        super().__init__(given, validate_args)

    def _event_ndims(self) -> dict[str, int]:
        return {**self._declared_ndims, "loc": self._loc_ndim}

    def _constraint(self, name: str) -> constraints.Constraint:
        if name == "loc" and not self._loc_ndim:
            return constraints.real
        return adjacency_matrices if name == "adjacency" else super()._constraint(name)

    def _harmless_value(self, name: str) -> int:
        return int(name != "correlation")

    def _check_event_shapes(self) -> None:
        owner, given = type(self).__name__, self._parameters.given
        shape = (self._graph.size,) * 2 if self._graph else given["adjacency"].shape
        matrix_checks.check_square(f"{owner}: adjacency", shape)
        self._event_shape = shape[-1:]
        if given["loc"].shape[-1:] not in ((), (1,), self._event_shape):
            raise ValueError(
                f"{owner}: loc of shape {given['loc'].shape} and adjacency of shape {shape} "
                "disagree on the size of the event"
            )

    def _fixed(self, name: str, dtype: np.dtype = FLOAT64) -> Any:
        return self._graph.on(name, self._parameters.device, dtype)

    def _loc(self, checked: CheckedParameters) -> Variable:
        loc = checked["loc"] if self._loc_ndim else la.with_axis(checked["loc"], 0)
        return as_dtype(loc, loc.dtype, loc.shape[:-1] + self.event_shape)

    def _dense(self) -> MultivariateNormal:
        """The same distribution in float64."""
        checked = CheckedParameters(self)
        if self._graph:
            weights = Variable(self._fixed("matrix"), requires_grad=False)
        else:
            weights = la.symmetric_part(as_dtype(checked["adjacency"], FLOAT64))
        degree = row_totals(ops.finite, [weights], FLOAT64)
        factors = (la.with_axis(_column(checked, k), 0) for k in ("correlation", "precision"))
        matrix = la.each(_precision_entry, weights, degree, la.identity_like(weights), *factors)
        checked.dtype = FLOAT64
        loc = checked.result(self._loc(checked), 1)
        return MultivariateNormal(loc, precision_matrix=matrix, validate_args=False)

    def _by_mode(self, rule: Formula, checked: CheckedParameters, *rest: Any) -> Variable:
        factors = _column(checked, "correlation"), _column(checked, "precision")
        return la.each(rule, *factors, self._fixed("spectrum"), *rest)

    def _normaliser(self, checked: CheckedParameters) -> tuple[Any, ...]:
        """The log-density at the mean for a precision of 1, the precision, and the size."""
        operands = (
            _column(checked, "correlation"),
            self._fixed("spectrum"),
            self._fixed("log_degree"),
        )
        size = checked.constant(lambda xp: xp.full((), self.event_shape[0]))
        return la.each(_car_log_peak, *operands, summed=1), checked["precision"], size

    def _exponent(self, checked: CheckedParameters, x: Variable, loc: Variable) -> Variable:
        dtype = loc.dtype
        factors = _column(checked, "correlation", dtype), _column(checked, "precision", dtype)
        with checked.context:
            sign = self.xp.where(factors[0].array < 0, -1.0, 1.0)
        pull = self._graph.pull(node_for(subtract).over((x, loc), sign.shape, dtype=dtype), sign)
        node = node_for(_car_exponent)
        node.only_for_slopes = ("pull",)
        operands = x, loc, pull, self._fixed("degree", dtype), *factors
        return node.over(operands, summed_axes=1, dtype=dtype)

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        checked = CheckedParameters(d)
        if not d._graph:
            value = d._dense().log_prob(x)
            with checked.context:
                return checked.log_prob(value, value.array == value.array, None)
        exponent = d._exponent(checked, x, d._loc(checked))
        value = la.each(_car_log_prob, *d._normaliser(checked), exponent)
        return checked.log_prob(value, without_nan(x, exponent), None)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        checked = CheckedParameters(self)
        if not self._graph:
            return checked.result(self._dense()._draw(shape, noise), 1)
        white = noise.normal(shape + self.event_shape, checked.dtype)
        offset = la.matvec(self._fixed("modes"), self._by_mode(_mode_draw, checked, white))
        return checked.shifted(offset)

    @property
    def mean(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(self._loc(checked), 1)

    @property
    def mode(self) -> Variable:
        return self.mean

    def _variance(self, checked: CheckedParameters) -> Variable:
        if not self._graph:
            return self._dense().variance
        shares = la.each(la.square, self._fixed("modes"))
        return la.matvec(shares, self._by_mode(_mode_variance, checked))

    @property
    def variance(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(self._variance(checked), 1)

    @property
    def stddev(self) -> Variable:
        checked = CheckedParameters(self)
        return checked.result(la.each(la.square_root, self._variance(checked)), 1)

    @property
    def covariance(self) -> Variable:
        checked = CheckedParameters(self)
        if not self._graph:
            return checked.result(self._dense().covariance, 2)
        modes, spread = self._fixed("modes"), self._by_mode(_mode_variance, checked)
        product = la.matvec(modes, times(la.with_axis(spread, 1), modes))
        return checked.result(la.symmetric_part(product), 2)

    @property
    def entropy(self) -> Variable:
        checked = CheckedParameters(self)
        if not self._graph:
            return checked.result(self._dense().entropy)
        return checked.result(la.each(_car_entropy, *self._normaliser(checked)))

    def __repr__(self) -> str:
        shown = f", adjacency={self._graph!r}" if self._graph else ""
        return f"{super().__repr__()[:-1]}{shown})"


def kl_on_one_graph(p: CAR, q: CAR) -> Variable:
    """Both have the same modes, so nothing is factorised."""
    shape, first, second = check_comparable(p, q), CheckedParameters(p), CheckedParameters(q)
    factors = [_column(c, name) for c in (first, second) for name in ("correlation", "precision")]
    spread = la.each(_mode_divergence, *factors, p._fixed("spectrum"), summed=1)
    value = la.each(
        subtract, spread, q._exponent(second, p._loc(first), as_dtype(q._loc(second), FLOAT64))
    )
    return divergence(value, first.gate(), second.gate(), shape, first.dtype)
