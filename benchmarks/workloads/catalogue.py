"""Gamma, and the log_prob of every family that PyTorch or NumPyro also has."""

from typing import Any

import numpy as np

from workloads.base import Workload
from workloads.shared_families import FAMILIES, NUMPYRO_FAMILIES, Family

SIZE = 10**6


def log_prob_of(family: Family, peer: str = "torch") -> Workload:
    def inputs(rng: np.random.Generator, scale: int) -> dict[str, np.ndarray]:
        parameters = family.parameters(rng, SIZE * scale)
        return {**parameters, "x": family.data(rng, parameters)}

    def on_peer(lib: Any, x: Any, **parameters: Any) -> Any:
        return family.on_torch(lib.D, *(parameters[key] for key in family.sources)).log_prob(x)

    models = {"chainprob": lambda lib, x, **p: family.ours(**p).log_prob(x), peer: on_peer}
    return Workload(family.name, f"{family.name} log_prob, 10^6", inputs, family.wrt, models)


def weighted_log_prob_of(family: Family, peer: str) -> Workload:
    """For a family with no gradient of its own, that of one weight on its log_prob."""
    plain = log_prob_of(family, peer)

    def inputs(rng: np.random.Generator, scale: int) -> dict[str, np.ndarray]:
        return {**plain.inputs(rng, scale), "weight": np.ones((), np.float32)}

    def weighted(model: Any) -> Any:
        return lambda lib, weight, **rest: weight * model(lib, **rest)

    models = {library: weighted(model) for library, model in plain.models.items()}
    return Workload(plain.key, plain.title, inputs, ("weight",), models)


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
EVERY_FAMILY += [
    (log_prob_of if family.wrt else weighted_log_prob_of)(family, "jax")
    for family in NUMPYRO_FAMILIES
]
