"""The Student t, Wishart, LKJ and matrix normal families at their extremes."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from chainprob.distributions.inverse_wishart import InverseWishart
from chainprob.distributions.lkj_cholesky import LKJCholesky
from chainprob.distributions.matrix_normal import MatrixNormal
from chainprob.distributions.multivariate_student_t import MultivariateStudentT
from chainprob.distributions.wishart import Wishart
from chainprob.testing import check_equivalent

from support import host, leaf, slopes

SCALE = [[2, 1, 0], [1, 3, -1], [0, -1, 1]]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "make",
    [
        lambda small: MultivariateStudentT(small, [0, 0, 0], SCALE),
        lambda small: Wishart(2 + small, SCALE),
        lambda small: InverseWishart(2 + small, SCALE),
        lambda small: Wishart(small, [[1]]),
        lambda small: InverseWishart(small, [[1]]),
        lambda small: LKJCholesky(4, small),
    ],
    ids=["t", "Wishart", "InverseWishart", "Wishart-1", "InverseWishart-1", "LKJ"],
)
def test_own_samples_score_finite_at_the_edge_of_the_parameters(make, dtype):
    d = make(leaf([0.01, 0.5], dtype))
    x, log_prob = d.sample_and_log_prob(1500, np.random.default_rng(0))
    assert d.domain.check(x).all()
    assert np.isfinite(host(log_prob)).all()


@pytest.mark.parametrize("df", [1e4, 1e12, 1e30])
def test_student_t_tends_to_the_normal(df):
    d, normal = MultivariateStudentT(df, [0, 0, 0], SCALE), stats.multivariate_normal(cov=SCALE)
    expected = normal.logpdf([1, 2, -1]), normal.entropy()
    check_equivalent((d.log_prob([1, 2, -1]), d.entropy), expected, rtol=1e-6 + 1 / df)


def test_student_t_far_in_the_tail(device):
    x, reference = leaf([3e30, 4e30], device=device), stats.multivariate_t([0, 0], df=3)
    value = MultivariateStudentT(3, [0, 0], [[1, 0], [0, 1]]).log_prob(x)
    check_equivalent(value, reference.logpdf([3e30, 4e30]), rtol=1e-6)
    check_equivalent(slopes(value, x), [np.r_[-6e-31, -8e-31]], rtol=1e-5)


def test_a_distance_that_overflows_is_impossible_not_nan(device):
    x, scale = leaf(np.full((2, 2), 1e38), device=device), [[1e-6, 0], [0, 1e-6]]
    for d in MatrixNormal([[0, 0]] * 2, scale, scale), MultivariateStudentT(3, [0, 0], scale):
        value = d.log_prob(x)
        assert (host(value) == -np.inf).all()
        assert (slopes(value, x)[0] == 0).all()


def test_moments_that_do_not_exist():
    d = MultivariateStudentT([0.5, 1.5, 4], [1, 2], [[2, 1], [1, 2]])
    np.testing.assert_array_equal(host(d.mean)[:, 0], [np.nan, 1, 1])
    expected = [[np.nan, np.nan], [np.inf, np.nan], [4, 2]]
    np.testing.assert_allclose(host(d.covariance)[:, 0], expected, rtol=1e-6)
    d = InverseWishart([4, 6, 7], SCALE)
    assert np.isnan(host(d.mean)[:, 0, 0]).tolist() == [True, False, False]
    assert np.isnan(host(d.variance)[:, 0, 0]).tolist() == [True, True, False]
    assert np.isnan(host(Wishart([3, 4], SCALE).mode)[:, 0, 0]).tolist() == [True, False]
    assert np.isnan(host(LKJCholesky(2, [1, 2]).mode)[:, 0, 0]).tolist() == [True, False]


@mpmath.workdps(60)
@pytest.mark.parametrize(("dtype", "df", "tolerance"), [("f", 1e6, 2e-5), ("d", 1e13, 1e-9)])
def test_wishart_keeps_its_digits_at_a_large_df(dtype, df, tolerance):
    x = np.array([[df + np.sqrt(df), np.sqrt(df)], [np.sqrt(df), df]], dtype)
    exact, half = mpmath.matrix(x.tolist()), mpmath.mpf(df) / 2
    log_gamma = mpmath.log(mpmath.pi) / 2 + mpmath.loggamma(half) + mpmath.loggamma(half - 0.5)
    expected = (half - 1.5) * mpmath.log(mpmath.det(exact)) - (exact[0, 0] + exact[1, 1]) / 2
    expected -= 2 * half * mpmath.log(2) + log_gamma
    found = Wishart(df, np.eye(2, dtype=dtype)).log_prob(x).item()
    assert found == pytest.approx(float(expected), rel=tolerance)


@pytest.mark.parametrize("concentration", [0.3, 1, 5])
def test_every_lkj_correlation_has_the_beta_marginal(concentration):
    lower = host(
        LKJCholesky(5, np.array(concentration, "d")).sample(3000, np.random.default_rng(0))
    )
    correlation, shape = lower @ lower.swapaxes(1, 2), concentration + 1.5
    for i, j in zip(*np.tril_indices(5, -1), strict=True):
        assert stats.kstest(correlation[:, i, j], stats.beta(shape, shape, -1, 2).cdf).pvalue > 1e-4


def test_matrix_normal_covariance_is_the_kronecker_product():
    rows = np.array([[[1, 0.5], [0.5, 2]], [[3, -1], [-1, 1]]])
    d = MatrixNormal(np.zeros((2, 3)), rows, SCALE)
    check_equivalent(d.covariance, np.stack([np.kron(u, SCALE) for u in rows]), 1e-12, 1e-14)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Wishart([5, 2], SCALE), ValueError, r"df must hold .*\(2, inf\).* index \(1,\)"),
        (lambda: InverseWishart(5, np.ones((2, 2))), ValueError, "scale_matrix .*add_diagonal"),
        (lambda: Wishart(5, SCALE).log_prob(np.eye(2)), ValueError, r"event shape \(3, 3\)"),
        (lambda: LKJCholesky(1), ValueError, "at least 2"),
        (lambda: LKJCholesky(2.0), TypeError, "dim must be an int"),
        (lambda: MatrixNormal(np.zeros((3, 2)), np.eye(2), np.eye(2)), ValueError, "disagree"),
        (lambda: MatrixNormal(np.zeros((2, 2)), np.eye(2)), ValueError, "one of column_cov"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
