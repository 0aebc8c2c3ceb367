"""The categorical distribution, with one-hot outcomes."""

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.constraints import CountVectors
from chainprob.distributions._bases.class_weights import class_mask, kl_between_classes
from chainprob.distributions._bases.count_vectors import ClassCounts
from chainprob.distributions._bases.vectors import penalised, penalty_unless, total_if
from chainprob.functions import CategoricalLogProb, node_for, without_slope_at_zero
from chainprob.kernels import INF, NAN, Expr, Program, Shape, formula, frozen, ops, row_max, run


@formula
def _one_hot_categorical_log_prob(log_p: Expr, x: Expr, penalty: Expr) -> Expr:
    whole = frozen(x > 0.5) + (x - frozen(x))  # exactly 0 or 1, with the gradient of x
    return penalised(ops.where((whole == 0) & (log_p == -INF), 0, whole * log_p), penalty, log_p)


@formula
def _one_hot(label: Expr, column: Expr) -> Expr:
    return ops.where(label < 0, NAN, label == column)


def _label(x: Expr, column: Expr, slack: Expr) -> Expr:
    """Where the 1 is; -1 for any other vector, and NaN for NaN."""
    is_one = abs(x - 1) <= slack
    total = total_if(is_one | (abs(x) <= slack), ops.where(x == x, is_one, x))
    label = row_max(ops.where(is_one, column, 0))
    return ops.where(total == 1, label, ops.where(total == total, -1, total))


_LABEL = Program.trace(_label, 3)
_PENALTY = Program.trace(lambda label: penalty_unless(label >= 0, label), 1)


def _labels(x: Any) -> Any:
    """As a column. ``hard + soft - soft.array`` is one-hot only to within rounding."""
    size, device = x.shape[-1], _arrays.device_of(x)
    dtype = np.dtype(np.float32 if x.dtype.itemsize <= 4 and size <= 2**24 else np.float64)
    slack = np.array(2e-3 if x.dtype == np.float16 else 5e-7, dtype)
    rest = (_arrays.constant(v, device).array for v in (np.arange(size, dtype=np.int32), slack))
    return run(_LABEL, [x, *rest], dtype, x.shape)[0]


class _OneHotVectors(CountVectors):
    def holds(self, x: Any) -> Any:
        return _labels(x)[..., 0] >= 0


class OneHotCategorical(ClassCounts):
    r"""One class out of several, written as a vector with a single 1.

    .. math:: P(x) = \prod_i p_i^{x_i}

    Give exactly one of ``p`` and ``logit``; ``mask`` forbids classes, as in :class:`Categorical`.
    Any other vector scores ``-inf``. As straight-through estimators need, a float ``x`` may be off
    by rounding, and gets the gradient of the formula.

    >>> D.OneHotCategorical([0.25, 0.75]).mode.array.tolist()
    [0.0, 1.0]
    """

    mask = class_mask()

    domain = _OneHotVectors(1)
    support = "one-hot vectors"

    def __init__(
        self,
        p: ArrayLike = None,
        logit: ArrayLike = None,
        *,
        mask: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(self._weights_from(p, logit, mask, validate_args), validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"p": self.p}

    def _trials(self) -> Any:
        return _arrays.constant(np.array(1.0), self._parameters.device).array

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        label = _labels(x.array)
        if d._given_name == "logit" and not x.requires_grad:  # reading one entry is enough
            return d._to_batch(CategoricalLogProb().apply((d._fresh_logit(), label[..., 0]))[0])
        operands = d._fresh_log_p(), x, *run(_PENALTY, [label], label.dtype, label.shape)
        return without_slope_at_zero(d._each(_one_hot_categorical_log_prob, *operands, summed=1))

    @property
    def entropy(self) -> Variable:
        return self._entropy_of_one_draw()

    def _encode(self, labels: Any) -> Variable:
        device = self._parameters.device
        columns = _arrays.constant(np.arange(self._classes, dtype=np.int32), device)
        shape = self._batch_shape + self.event_shape
        wide = node_for(_one_hot).over(
            (labels[..., None], columns), shape, dtype=self._parameters.dtype
        )
        return Variable(wide.array, requires_grad=False)

    @property
    def mode(self) -> Variable:
        return self._encode(self._likeliest())

    def enumerate_support(self, expand: bool = True) -> Variable:
        """Every outcome along a new first axis; without ``expand``, batch axes have length 1."""
        return self._enumerated(np.eye(self._classes, dtype=self._parameters.dtype), expand)

    def _draw(self, shape: Shape, noise: Noise) -> Variable:
        with noise.context:
            return self._encode(self._quantile(noise.uniform(shape)))


register_kl(OneHotCategorical, OneHotCategorical)(kl_between_classes)
