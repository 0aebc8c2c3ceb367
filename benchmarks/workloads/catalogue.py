"""Gamma, and the log_prob of every family that PyTorch also has."""

from typing import Any

import numpy as np

from workloads.base import Workload
from workloads.shared_families import FAMILIES, Family

SIZE = 10**6


def log_prob_of(family: Family) -> Workload:
    def inputs(rng: np.random.Generator, scale: int) -> dict[str, np.ndarray]:
        parameters = family.parameters(rng, SIZE * scale)
        return {**parameters, "x": family.data(rng, parameters)}

    def on_torch(lib: Any, x: Any, **parameters: Any) -> Any:
        return family.on_torch(lib.D, *(parameters[key] for key in family.sources)).log_prob(x)

    models = {"chainprob": lambda lib, x, **p: family.ours(**p).log_prob(x), "torch": on_torch}
    return Workload(family.name, f"{family.name} log_prob, 10^6", inputs, family.wrt, models)


def jax_gamma_draw(lib: Any, k: Any) -> Any:
    import jax

    return lib.D.Gamma(k, 1.0).rsample(jax.random.key(0))


GAMMA = log_prob_of(next(family for family in FAMILIES if family.name == "Gamma"))
GAMMA.models["jax"] = GAMMA.models["torch"]
GAMMA.models["chainer"] = lambda lib, x, k, theta: lib.D.Gamma(k, theta).log_prob(x)

WORKLOADS = [
    GAMMA,
    Workload(
        "gamma_sample",
        "Gamma sample and its gradient, 10^5",
        lambda rng, n: {"k": rng.uniform(0.5, 5, 10**5 * n).astype(np.float32)},
        ("k",),
        {
            "chainprob": lambda lib, k: lib.D.Gamma(k, 1.0).rsample(),
            "torch": lambda lib, k: lib.D.Gamma(k, 1.0).rsample(),
            "jax": jax_gamma_draw,
        },
        compiles=False,
        random=True,
    ),
]

# The others have workloads of their own, or events too large for a million to be usual.
_ELSEWHERE = """Bernoulli Categorical Gamma LKJCholesky LogisticNormal LowRankMultivariateNormal
MultivariateNormal Normal RelaxedBernoulli RelaxedOneHotCategorical Wishart""".split()
EVERY_FAMILY = [log_prob_of(family) for family in FAMILIES if family.name not in _ELSEWHERE]
