"""Differentiable maps with inverses and log-determinants, for changes of variable."""

from chainprob.transforms import _intervals as intervals
from chainprob.transforms import _supports as supports
from chainprob.transforms._at_points import (
    draw_point,
    exact_log_prob_at,
    has_exact_tails,
    log_prob_at,
    logit_cdf_at,
    quantile_at,
)
from chainprob.transforms._autoregression import StationaryAR
from chainprob.transforms._base import Transform, carried, is_made_by, negative
from chainprob.transforms._cdf import Cdf
from chainprob.transforms._compose import (
    Compose,
    Independent,
    check_keeps_events,
    flattened,
    with_log_det,
)
from chainprob.transforms._declared import declared_support, innermost, integers
from chainprob.transforms._elementwise import ElementwiseTransform
from chainprob.transforms._intervals import log_sigmoid_slope, positive_exp
from chainprob.transforms._joined import Cat, Stack
from chainprob.transforms._linear import Cumsum, MixesEntries, TriangularAffine, stddev_through
from chainprob.transforms._matrices import (
    CorrCholesky,
    Correlation,
    LowerCholesky,
    PositiveDefinite,
)
from chainprob.transforms._members import screened
from chainprob.transforms._placement import Place, own_variables
from chainprob.transforms._points import Between, Point, Rounded, Shares
from chainprob.transforms._rearranging import Permute, Reshape
from chainprob.transforms._registry import transform_to
from chainprob.transforms._scalars import (
    Abs,
    Affine,
    Exp,
    Power,
    Sigmoid,
    SinhArcsinh,
    Softplus,
    Tanh,
    by_sign,
    open_sigmoid,
)
from chainprob.transforms._supports import strictly_within
from chainprob.transforms._surfaces import Normalize
from chainprob.transforms._vectors import (
    Ordered,
    Softmax,
    StickBreaking,
    differences,
    padded,
    running_sum,
)

__all__ = [
    "Abs",
    "Affine",
    "Cat",
    "Cdf",
    "Compose",
    "CorrCholesky",
    "Cumsum",
    "Exp",
    "Independent",
    "LowerCholesky",
    "Ordered",
    "Permute",
    "PositiveDefinite",
    "Power",
    "Reshape",
    "Sigmoid",
    "SinhArcsinh",
    "Softmax",
    "Softplus",
    "Stack",
    "StationaryAR",
    "StickBreaking",
    "Tanh",
    "Transform",
    "TriangularAffine",
    "transform_to",
]
