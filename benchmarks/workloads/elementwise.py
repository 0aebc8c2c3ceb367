"""Scalar families and Categorical."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workloads.base import Workload, everywhere, normal, positive


def from_logits(family: str) -> dict[str, Callable[..., Any]]:
    def ours(lib: Any, logit: Any, x: Any) -> Any:
        return getattr(lib.D, family)(logit=logit).log_prob(x)

    def theirs(lib: Any, logit: Any, x: Any) -> Any:
        return getattr(lib.D, family)(logits=logit).log_prob(x)

    return {"chainprob": ours, "chainer": ours, "torch": theirs, "jax": theirs}


def normal_log_prob(key: str, title: str, size: int) -> Workload:
    return Workload(
        key,
        title,
        lambda rng, n: {
            "loc": normal(rng, size * n),
            "scale": positive(rng, size * n),
            "x": normal(rng, size * n),
        },
        ("loc", "scale"),
        everywhere(lambda lib, loc, scale, x: lib.D.Normal(loc, scale).log_prob(x)),
    )


WORKLOADS = [
    Workload(
        "bernoulli",
        "Bernoulli log_prob, 10^6",
        lambda rng, n: {
            "logit": normal(rng, 10**6 * n),
            "x": rng.integers(0, 2, 10**6 * n).astype(np.float32),
        },
        ("logit",),
        from_logits("Bernoulli"),
    ),
    normal_log_prob("normal", "Normal log_prob, 10^6", 10**6),
    Workload(
        "normal_kl",
        "Normal KL, 10^6",
        lambda rng, n: {
            "m1": normal(rng, 10**6 * n),
            "s1": positive(rng, 10**6 * n),
            "m2": normal(rng, 10**6 * n),
            "s2": positive(rng, 10**6 * n),
        },
        ("m1", "s1", "m2", "s2"),
        everywhere(lambda lib, m1, s1, m2, s2: lib.kl(lib.D.Normal(m1, s1), lib.D.Normal(m2, s2))),
    ),
    Workload(
        "categorical",
        "Categorical log_prob, 4096 x 1000",
        lambda rng, n: {"logit": normal(rng, 4096 * n, 1000), "x": rng.integers(0, 1000, 4096 * n)},
        ("logit",),
        from_logits("Categorical"),
    ),
]

SMALL = normal_log_prob("small", "Normal log_prob, 256", 256)
SMALL.gpu_scale = 1
