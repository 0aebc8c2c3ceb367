"""The log_prob of the families of vectors and matrices that NumPyro also has, on 10^6 entries.

Where the support is a surface, the data get no gradient: its part across the surface is arbitrary,
so the libraries' would not agree.
"""

from typing import Any

import numpy as np

from workloads.base import Workload, normal, positive

ROWS, SIZE = 10_000, 100


def lattice(side: int) -> np.ndarray:
    path = np.eye(side, k=1) + np.eye(side, k=-1)
    return (np.kron(path, np.eye(side)) + np.kron(np.eye(side), path)).astype(np.float32)


LATTICE = lattice(25)


def correlations(rng: np.random.Generator, *shape: int) -> np.ndarray:
    rows = normal(rng, *shape, 3 * shape[-1])
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows @ rows.swapaxes(-1, -2)


def centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(-1, keepdims=True)


def on_plane(lib: Any, scale: Any, x: Any) -> Any:
    return lib.D.ZeroSumNormal(scale, (SIZE,)).log_prob(x)


def by_copula(lib: Any, loc: Any, scale: Any, factor: Any, x: Any) -> Any:
    return lib.D.GaussianCopula(lib.D.Normal(loc, scale), correlation_cholesky=factor).log_prob(x)


def on_both(model: Any) -> dict[str, Any]:
    return dict.fromkeys(("chainprob", "jax"), model)


WORKLOADS = [
    Workload(
        "lkj",
        "LKJ log_prob, 10,000 of 10 x 10",
        lambda rng, n: {
            "concentration": positive(rng, ROWS * n),
            "x": correlations(rng, ROWS * n, 10),
        },
        ("concentration",),
        on_both(lambda lib, concentration, x: lib.D.LKJ(10, concentration).log_prob(x)),
    ),
    Workload(
        "zero_sum",
        "ZeroSumNormal log_prob, 10,000 x 100",
        lambda rng, n: {
            "scale": np.array(1.5, np.float32),  # NumPyro takes no batch of them
            "x": centred(normal(rng, ROWS * n, SIZE)),
        },
        ("scale",),
        {
            "chainprob": lambda lib, scale, x: lib.D.ZeroSumNormal(scale, SIZE).log_prob(x),
            "jax": on_plane,
        },
    ),
    Workload(
        "random_walk",
        "GaussianRandomWalk log_prob, 10,000 x 100",
        lambda rng, n: {
            "scale": positive(rng, ROWS * n),
            "x": normal(rng, ROWS * n, SIZE).cumsum(-1),
        },
        ("scale", "x"),
        on_both(lambda lib, scale, x: lib.D.GaussianRandomWalk(scale, SIZE).log_prob(x)),
    ),
    Workload(
        "car",
        "CAR log_prob, 25 x 25 sites, 1600 fields",
        lambda rng, n: {
            "loc": normal(rng, len(LATTICE)),
            "alpha": np.array(0.9, np.float32),
            "tau": np.array(2, np.float32),
            "x": normal(rng, 1600 * n, len(LATTICE)),
        },
        ("loc", "alpha", "tau", "x"),
        on_both(lambda lib, loc, alpha, tau, x: lib.D.CAR(loc, alpha, tau, LATTICE).log_prob(x)),
    ),
    Workload(
        "copula",
        "GaussianCopula log_prob, 100,000 x 10",
        lambda rng, n: {
            "loc": 0.1 * normal(rng, 10),
            "scale": 1 + positive(rng, 10),  # which keeps the data clear of where NumPyro clips
            "factor": np.linalg.cholesky(correlations(rng, 10)),
            "x": normal(rng, 10 * ROWS * n, 10),
        },
        ("loc", "scale", "factor"),
        on_both(by_copula),
    ),
]
