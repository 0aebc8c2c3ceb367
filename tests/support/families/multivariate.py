import numpy as np
from scipy import stats

from chainprob.distributions.multivariate_normal import MultivariateNormal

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
        return np.diag(covariance(**spread))

    def reference(loc, *spread):
        return stats.multivariate_normal(loc, covariance(*spread))

    expected = {
        "variance": variance,
        "stddev": lambda **given: np.sqrt(variance(**given)),
        "mode": lambda loc, **spread: loc,
    }
    return Family(name, make, {"loc": VECTOR, **parameters}, reference, expected, NO_TAILS, OUTSIDE)


ROWS = [
    gaussian(
        "MultivariateNormal-covariance",
        MultivariateNormal,
        {"covariance_matrix": definite(3)},
        lambda covariance_matrix: covariance_matrix,
    ),
    gaussian(
        "MultivariateNormal-precision",
        MultivariateNormal,
        {"precision_matrix": definite(3)},
        lambda precision_matrix: np.linalg.inv(precision_matrix),
    ),
    gaussian(
        "MultivariateNormal-scale_tril",
        MultivariateNormal,
        {"scale_tril": triangle(3)},
        lambda scale_tril: scale_tril @ scale_tril.T,
    ),
]
