"""Gamma, and the log_prob of every family that PyTorch also has."""

from collections.abc import Callable
from typing import Any

import numpy as np

import chainprob.distributions as D

from workloads.base import Workload, normal, positive

SIZE = 10**6
CLASSES = 20
Source = Callable[[np.random.Generator, int], np.ndarray]


def probability(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.uniform(0.1, 0.9, size).astype(np.float32)


def trials(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.integers(1, 50, size).astype(np.float32)


def rows(source: Callable[..., np.ndarray]) -> Source:
    return lambda rng, size: source(rng, size // CLASSES, CLASSES)


def log_prob_of(name: str, theirs: Callable[..., Any] | None = None, **sources: Source) -> Workload:
    """``theirs(D, *parameters)`` builds PyTorch's counterpart, if it differs in name or order."""
    ours = getattr(D, name)

    def inputs(rng: np.random.Generator, scale: int) -> dict[str, np.ndarray]:
        parameters = {key: source(rng, SIZE * scale) for key, source in sources.items()}
        x = ours(**parameters).sample(rng=rng).array
        if ours is D.Uniform:  # PyTorch leaves out the upper bound
            x = np.minimum(x, np.nextafter(parameters["high"], -np.inf))
        return {**parameters, "x": np.clip(x, 1e-5, 1 - 1e-5) if "Kuma" in name else x}

    def on_torch(lib: Any, x: Any, **parameters: Any) -> Any:
        values = [parameters[key] for key in sources]
        return (theirs(lib.D, *values) if theirs else getattr(lib.D, name)(*values)).log_prob(x)

    models = {"chainprob": lambda lib, x, **p: ours(**p).log_prob(x), "torch": on_torch}
    wrt = tuple(key for key in sources if not ours.arg_constraints[key].discrete)
    return Workload(name, f"{name} log_prob, 10^6", inputs, wrt, models)


class FromOne:
    """PyTorch's Geometric counts from 0."""

    def __init__(self, geometric: Any) -> None:
        self.log_prob = lambda x: geometric.log_prob(x - 1)


def jax_gamma_draw(lib: Any, k: Any) -> Any:
    import jax

    return lib.D.Gamma(k, 1.0).rsample(jax.random.key(0))


GAMMA = log_prob_of("Gamma", lambda D, k, theta: D.Gamma(k, 1 / theta), k=positive, theta=positive)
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

EVERY_FAMILY = [
    log_prob_of("Beta", a=positive, b=positive),
    log_prob_of("Binomial", n=trials, p=probability),
    log_prob_of("Cauchy", loc=normal, scale=positive),
    log_prob_of("Chisquare", lambda D, k: D.Chi2(k), k=positive),
    log_prob_of("ContinuousBernoulli", p=lambda rng, size: 0.45 * probability(rng, size)),
    log_prob_of("Dirichlet", alpha=rows(positive)),
    log_prob_of("Exponential", lam=positive),
    log_prob_of("FisherSnedecor", df1=positive, df2=lambda rng, size: 4 + positive(rng, size)),
    log_prob_of("GeneralizedPareto", loc=normal, scale=positive, concentration=probability),
    log_prob_of("Geometric", lambda D, p: FromOne(D.Geometric(p)), p=probability),
    log_prob_of("Gumbel", loc=normal, scale=positive),
    log_prob_of("HalfCauchy", scale=positive),
    log_prob_of("HalfNormal", scale=positive),
    log_prob_of("InverseGamma", k=positive, scale=positive),
    log_prob_of(
        "Kumaraswamy",
        a=lambda rng, size: 1 + positive(rng, size),
        b=lambda rng, size: 2 + positive(rng, size),
    ),
    log_prob_of("Laplace", loc=normal, scale=positive),
    log_prob_of("LogNormal", mu=normal, sigma=positive),
    log_prob_of(
        "Multinomial",
        lambda D, n, logit: D.Multinomial(30, logits=logit),
        n=lambda *_: np.array(30),
        logit=rows(normal),
    ),
    log_prob_of(
        "NegativeBinomial",
        lambda D, n, logit: D.NegativeBinomial(n, logits=-logit),
        n=positive,
        logit=normal,
    ),
    log_prob_of(
        "OneHotCategorical", lambda D, logit: D.OneHotCategorical(logits=logit), logit=rows(normal)
    ),
    log_prob_of("Pareto", scale=positive, alpha=positive),
    log_prob_of("Poisson", lam=positive),
    log_prob_of("StudentT", df=positive, loc=normal, scale=positive),
    log_prob_of("Uniform", low=lambda rng, size: -positive(rng, size), high=positive),
    log_prob_of("VonMises", loc=normal, concentration=positive),
    log_prob_of("Weibull", lambda D, k, scale: D.Weibull(scale, k), k=positive, scale=positive),
]
