"""A mixture of diagonal normals."""

from typing import Any

import numpy as np

from workloads.base import Workload, normal, positive


def inputs(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    return {
        "logit": normal(rng, 10),
        "loc": normal(rng, 10, 16),
        "scale": positive(rng, 10, 16),
        "x": normal(rng, 20_000 * n, 16),
    }


def mixture(keyword: str) -> Any:
    def model(lib: Any, logit: Any, loc: Any, scale: Any, x: Any) -> Any:
        components = lib.D.Independent(lib.D.Normal(loc, scale), 1)
        mixing = lib.D.Categorical(**{keyword: logit})
        return lib.D.MixtureSameFamily(mixing, components).log_prob(x)

    return model


WORKLOADS = [
    Workload(
        "mixture",
        "Mixture of 10 Normals, d = 16, 20,000 points",
        inputs,
        ("logit", "loc", "scale"),
        {"chainprob": mixture("logit"), "torch": mixture("logits"), "jax": mixture("logits")},
    )
]
