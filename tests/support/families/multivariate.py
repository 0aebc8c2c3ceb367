import functools

import numpy as np
from scipy import stats

from chainprob.distributions.inverse_wishart import InverseWishart
from chainprob.distributions.lkj_cholesky import LKJCholesky
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.matrix_normal import MatrixNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.multivariate_student_t import MultivariateStudentT
from chainprob.distributions.wishart import Wishart

from support.rows import TAILS, Family, Values, between

NO_TAILS = (*TAILS, "icdf")
VECTOR = between(-2, 2, event_shape=(3,))
OUTSIDE = ([0, np.inf, 0], [-np.inf, np.inf, 1])


def _triangles(rng, shape):
    diagonal = np.eye(shape[-1]) * rng.uniform(0.8, 1.6, shape)
    return np.tril(rng.uniform(-0.6, 0.6, shape), -1) + diagonal


def _definite(rng, shape):
    lower = _triangles(rng, shape)
    product = lower @ lower.swapaxes(-1, -2)
    return (product + product.swapaxes(-1, -2)) / 2


def triangle(size):
    return Values(_triangles, -np.eye(size), (size, size))


def definite(size):
    return Values(_definite, 2 - np.eye(size), (size, size))


def gaussian(name, make, parameters, covariance):
    def variance(loc, **spread):
        return np.diag(covariance(*spread.values()))

    def reference(loc, *spread):
        return stats.multivariate_normal(loc, covariance(*spread))

    expected = {
        "variance": variance,
        "stddev": lambda **given: np.sqrt(variance(**given)),
        "mode": lambda loc, **spread: loc,
    }
    return Family(name, make, {"loc": VECTOR, **parameters}, reference, expected, NO_TAILS, OUTSIDE)


def matrix_normal(name, parameters, whole):
    def variance(loc, **spread):
        return np.outer(*(np.diag(whole(matrix)) for matrix in spread.values()))

    expected = {
        "variance": variance,
        "stddev": lambda **given: np.sqrt(variance(**given)),
        "mode": lambda loc, **spread: loc,
        "entropy": lambda loc, **spread: stats.multivariate_normal(
            cov=np.kron(*map(whole, spread.values()))
        ).entropy(),
    }
    return Family(
        name,
        MatrixNormal,
        {"loc": between(-2, 2, event_shape=(2, 3)), **parameters},
        lambda loc, *spread: stats.matrix_normal(loc, *map(whole, spread)),
        expected,
        NO_TAILS,
        (OUTSIDE,),
    )


def squared(lower):
    return lower @ lower.T


def student(name, parameters, whole):
    def variance(df, loc, **spread):
        return np.diag(whole(*spread.values())) * df / (df - 2)

    return Family(
        name,
        MultivariateStudentT,
        {"loc": VECTOR, **parameters, "df": between(9, 14, -1)},
        lambda loc, spread, df: stats.multivariate_t(loc, whole(spread), float(df)),
        {
            "mean": lambda df, loc, **spread: loc,
            "mode": lambda df, loc, **spread: loc,
            "variance": variance,
            "stddev": lambda **given: np.sqrt(variance(**given)),
        },
        NO_TAILS,
        OUTSIDE,
    )


def scatter(name, make, parameters, whole):
    frozen = stats.wishart if make is Wishart else stats.invwishart

    def reference(df, spread):
        return frozen(float(df), whole(spread))

    def inverse_entropy(df, **spread):
        """That of the Wishart, plus the mean log-Jacobian of inversion."""
        scale = np.linalg.inv(whole(*spread.values()))
        chi_squared = stats.loggamma((df - np.arange(len(scale))) / 2).mean() + np.log(2)
        mean_logdet = np.linalg.slogdet(scale)[1] + chi_squared.sum()
        return stats.wishart(float(df), scale).entropy() - (len(scale) + 1) * mean_logdet

    expected = {
        "mode": lambda **given: reference(*given.values()).mode(),
        "stddev": lambda **given: np.sqrt(reference(*given.values()).var()),
        **({} if make is Wishart else {"entropy": inverse_entropy}),
    }
    size = next(iter(parameters.values())).event_shape[0]
    outside = 2 - np.eye(size), np.tri(size), np.full((size, size), np.inf), np.zeros((size, size))
    parameters = {"df": between(16, 20, size - 1), **parameters}
    return Family(name, make, parameters, reference, expected, NO_TAILS, outside)


class Vine:
    """SciPy's stand-in for LKJCholesky(3): three independent partial correlations."""

    def __init__(self, concentration):
        self.parts = [stats.beta(a, a, -1, 2) for a in concentration + np.array([0.5, 0.5, 0])]

    def logpdf(self, lower):
        room = np.sqrt(1 - lower[2, 0] ** 2)
        values = lower[1, 0], lower[2, 0], lower[2, 1] / room
        return sum(p.logpdf(x) for p, x in zip(self.parts, values, strict=True)) - np.log(room)

    def _expect(self, part, function):
        return self.parts[part].expect(function, epsabs=1e-13, epsrel=1e-13)

    def entropy(self):
        stretch = self._expect(1, lambda x: 0.5 * np.log1p(-x * x))
        return sum(part.entropy() for part in self.parts) + stretch

    def mean(self):
        first, last = (self._expect(part, lambda x: np.sqrt(1 - x * x)) for part in (0, 2))
        return np.diag([1, first, first * last])

    def var(self):
        a, _, c = (part.var() for part in self.parts)
        squares = [[1, 0, 0], [a, 1 - a, 0], [a, (1 - a) * c, (1 - a) * (1 - c)]]
        return squares - self.mean() ** 2


ROWS = [
    gaussian(
        "MultivariateNormal-covariance",
        MultivariateNormal,
        {"covariance_matrix": definite(3)},
        np.asarray,
    ),
    gaussian(
        "MultivariateNormal-precision",
        MultivariateNormal,
        {"precision_matrix": definite(3)},
        np.linalg.inv,
    ),
    gaussian(
        "MultivariateNormal-scale_tril",
        MultivariateNormal,
        {"scale_tril": triangle(3)},
        squared,
    ),
    gaussian(
        "LowRankMultivariateNormal",
        LowRankMultivariateNormal,
        {"cov_factor": between(-1, 1, np.inf, (3, 2)), "cov_diag": between(0.2, 2, -1, (3,))},
        lambda cov_factor, cov_diag: squared(cov_factor) + np.diag(cov_diag),
    ),
    matrix_normal(
        "MatrixNormal-covariance",
        {"row_covariance": definite(2), "column_covariance": definite(3)},
        np.asarray,
    ),
    matrix_normal(
        "MatrixNormal-scale_tril",
        {"row_scale_tril": triangle(2), "column_scale_tril": triangle(3)},
        squared,
    ),
    student("MultivariateStudentT-scale_matrix", {"scale_matrix": definite(3)}, np.asarray),
    student("MultivariateStudentT-scale_tril", {"scale_tril": triangle(3)}, squared),
    scatter("Wishart-scale_matrix", Wishart, {"scale_matrix": definite(3)}, np.asarray),
    scatter("Wishart-scale_tril", Wishart, {"scale_tril": triangle(2)}, squared),
    scatter(
        "InverseWishart-scale_matrix", InverseWishart, {"scale_matrix": definite(2)}, np.asarray
    ),
    scatter("InverseWishart-scale_tril", InverseWishart, {"scale_tril": triangle(3)}, squared),
    Family(
        "LKJCholesky",
        functools.partial(LKJCholesky, 3),
        {"concentration": between(1.5, 3, -1)},
        Vine,
        {
            "mode": lambda concentration: np.eye(3),
            "stddev": lambda concentration: np.sqrt(Vine(concentration).var()),
        },
        NO_TAILS,
        (np.tri(3), -np.eye(3), np.eye(3)[::-1], np.full((3, 3), np.inf)),
    ),
]
