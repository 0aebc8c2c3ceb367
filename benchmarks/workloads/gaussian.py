"""Multivariate normals: many points to one factor, many small factors, and low rank."""

from typing import Any

import numpy as np

from workloads.base import Workload, everywhere, normal, positive


def factors(rng: np.random.Generator, *shape: int) -> np.ndarray:
    size = shape[-1]
    below = np.tril(normal(rng, *shape, size), -1) * size**-0.5
    return below + np.eye(size, dtype=np.float32) * positive(rng, *shape, 1) ** 0.5


def by_factor(lib: Any, loc: Any, scale_tril: Any, x: Any) -> Any:
    return lib.D.MultivariateNormal(loc, scale_tril=scale_tril).log_prob(x)


def by_low_rank(lib: Any, loc: Any, cov_factor: Any, cov_diag: Any, x: Any) -> Any:
    return lib.D.LowRankMultivariateNormal(loc, cov_factor, cov_diag).log_prob(x)


WORKLOADS = [
    Workload(
        "mvn_shared",
        "MVN log_prob, 64 x 64, 10,000 points",
        lambda rng, n: {
            "loc": normal(rng, 64),
            "scale_tril": factors(rng, 64),
            "x": normal(rng, 10_000 * n, 64),
        },
        ("loc", "scale_tril"),
        everywhere(by_factor),
    ),
    Workload(
        "mvn_batched",
        "MVN log_prob, 4096 factors of 8 x 8",
        lambda rng, n: {
            "loc": normal(rng, 4096 * n, 8),
            "scale_tril": factors(rng, 4096 * n, 8),
            "x": normal(rng, 4096 * n, 8),
        },
        ("loc", "scale_tril"),
        everywhere(by_factor),
    ),
    Workload(
        "mvn_low_rank",
        "Low-rank MVN log_prob, 2000 x 10, 256 points",
        lambda rng, n: {
            "loc": normal(rng, 2000),
            "cov_factor": normal(rng, 2000, 10),
            "cov_diag": positive(rng, 2000),
            "x": normal(rng, 256 * n, 2000),
        },
        ("loc", "cov_factor", "cov_diag"),
        dict.fromkeys(("chainprob", "torch", "jax"), by_low_rank),
    ),
]
