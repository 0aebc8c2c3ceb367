"""The categorical distribution, with one-hot outcomes."""

from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import ArrayLike
from chainprob._kl import register_kl
from chainprob._random import Noise
from chainprob.distributions._bases.class_weights import kl_between_classes
from chainprob.distributions._bases.count_vectors import ClassCounts, count_penalty
from chainprob.distributions._bases.vectors import penalised, total_if
from chainprob.distributions._core.parametric import one_of
from chainprob.functions import CategoricalLogProb, node_for, without_slope_at_zero
from chainprob.kernels import INF, NAN, Expr, Program, Shape, formula, ops, row_max, run


@formula
def _one_hot_categorical_log_prob(log_p: Expr, x: Expr, penalty: Expr) -> Expr:
    return penalised(ops.where((x == 0) & (log_p == -INF), 0, x * log_p), penalty, log_p)


@formula
def _one_hot(label: Expr, column: Expr) -> Expr:
    return ops.where(label < 0, NAN, label == column)


def _label(x: Expr, column: Expr) -> Expr:
    """Where the 1 is; -1 for any other vector, and NaN for NaN."""
    total = total_if((x == 0) | (x == 1), x)
    return ops.where(total == 1, row_max(x * column), ops.where(total == total, -1, total))


_LABEL = Program.trace(_label, 2)


class OneHotCategorical(ClassCounts):
    r"""One class out of several, written as a vector with a single 1.

    .. math:: P(x) = \prod_i p_i^{x_i}

    Give exactly one of ``p`` and ``logit``. Any other vector scores ``-inf``. A float ``x`` gets
    the gradient of the formula, as straight-through estimators need.

    >>> D.OneHotCategorical([0.25, 0.75]).mode.array.tolist()
    [0.0, 1.0]
    """

    support = "one-hot vectors"

    def __init__(
        self, p: ArrayLike = None, logit: ArrayLike = None, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(one_of(self, p=p, logit=logit), validate_args)

    @property
    def params(self) -> dict[str, Variable]:
        return {"p": self.p}

    def _trials(self) -> Any:
        return _arrays.constant(np.array(1.0), self._parameters.device).array

    def log_prob(self, x: ArrayLike) -> Variable:
        d, x = self._read_points(x)
        if d._given_name == "logit" and not x.requires_grad:  # reading one entry is enough
            fits_float32 = x.dtype.itemsize <= 4 and self._classes <= 2**24
            dtype = np.dtype(np.float32 if fits_float32 else np.float64)
            (label,) = run(_LABEL, [x.array, d._columns().array], dtype, x.shape)
            return d._to_batch(CategoricalLogProb().apply((d.logit, label[..., 0]))[0])
        operands = d._fresh_log_p(), x, count_penalty(x, d._trials())
        return without_slope_at_zero(d._each(_one_hot_categorical_log_prob, *operands, summed=1))

    @property
    def entropy(self) -> Variable:
        return self._entropy_of_one_draw()

    def _columns(self) -> Variable:
        return _arrays.constant(np.arange(self._classes, dtype=np.int32), self._parameters.device)

    def _encode(self, labels: Any) -> Variable:
        columns = self._columns()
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
