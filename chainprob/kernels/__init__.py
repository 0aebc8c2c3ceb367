"""One formula, run on NumPy, as a compiled loop and as a CUDA kernel. Arrays only, no Variables."""

from chainprob.kernels import _buffers as buffers
from chainprob.kernels import ops
from chainprob.kernels._fork import cached_attribute, imported, new_lock
from chainprob.kernels._indexed._source import written_by
from chainprob.kernels._layout import (
    FLOAT64,
    LOADABLE,
    Shape,
    contiguous_strides,
    sum_to,
    without_repeats,
)
from chainprob.kernels._math import samplers
from chainprob.kernels._math.circular import (
    bessel_gap,
    bessel_ratio,
    log_i0,
    log_i0e,
    log_von_mises_cdf,
    log_von_mises_density,
    von_mises_draw,
    von_mises_quantile,
    wrap,
)
from chainprob.kernels._math.elementary import (
    INF,
    NAN,
    horner,
    log1p_of_fraction,
    row_max,
    row_sum,
    strains_exp,
)
from chainprob.kernels._math.gamma import (
    EULER,
    deviance,
    digamma_excess,
    gamma_divergence,
    gamma_entropy,
    lgamma_difference_excess,
    log_binomial_kernel,
    log_factorial_excess,
    log_gamma_density,
    log_gamma_kernel,
    log_hypergeometric_mass,
    log_poisson_mass,
    log_polya_part,
    log_polya_whole,
)
from chainprob.kernels._math.gaussian import (
    LOG_SQRT_2PI,
    erf,
    hazard_excess,
    ndtri_of_logit,
    normal_density,
    normal_hazard,
    tail_moment,
    tail_quantile,
)
from chainprob.kernels._math.hyperbolic import atanh, log_sech_squared, tanh
from chainprob.kernels._math.incomplete_beta import (
    log_beta_cdf,
    log_beta_kernel,
    logit_beta_draw,
    logit_beta_quantile,
    logit_beta_quantile_at_logit,
)
from chainprob.kernels._math.incomplete_gamma import (
    log_gamma_cdf,
    log_gamma_draw,
    log_gamma_quantile,
    log_gamma_quantile_at_logit,
    log_gamma_sf,
    scaled_exp_integral,
)
from chainprob.kernels._math.iteration import (
    Inverse,
    exponential_average,
    first_integer,
    implicit,
    integrate,
    iterate,
    log_peaked_sum,
    newton,
    repeat,
)
from chainprob.kernels._math.logistic import log1p_square, precise_log_ratio, relative_entropy
from chainprob.kernels._math.near_zero import (
    exp_excess,
    log1p_over_x,
    log_cdf_from_hazard,
    log_exprel,
    log_exprel_slope,
    log_softplus,
    log_softplus_inverse,
    log_softplus_log_slope,
)
from chainprob.kernels._math.samplers import Stream, log_gamma_variate
from chainprob.kernels._math.spherical import (
    cosine_variance,
    log_sphere_average,
    mean_cosine,
    mean_versine,
    polar_angle_draw,
    polar_angle_variate,
    scaled_log_sphere_average,
)
from chainprob.kernels._run import (
    call_on_each,
    cast,
    in_parts,
    run,
    run_indexed,
    steps,
    use_compiled,
    use_specialised,
)
from chainprob.kernels._trace import expr
from chainprob.kernels._trace.expr import ADD, INPUT, Expr, Operand, number, placeholders, schedule
from chainprob.kernels._trace.formula import (
    Formula,
    derivative,
    formula,
    frozen,
    in_float64,
    weighted,
)
from chainprob.kernels._trace.program import Program

__all__ = ["Expr", "Formula", "formula", "ops"]
