"""Families that PyTorch or NumPyro also has, with parameters of any size for both libraries."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import chainprob.distributions as D

from workloads.base import normal, positive

CLASSES, SIDE = 20, 4
Source = Callable[[np.random.Generator, int], np.ndarray]
"""Takes the number of elements in the data."""


class Family:
    """``theirs(torch.distributions, *parameters)`` is given where the name or order differs."""

    def __init__(self, name: str, theirs: Callable[..., Any] | None = None, **sources: Source):
        self.name, self.ours, self.sources = name, getattr(D, name), sources
        self.on_torch = theirs or (lambda D, *values: getattr(D, name)(*values))
        allowed = self.ours.arg_constraints
        if name == "LKJCholesky":
            self.ours = functools.partial(self.ours, SIDE)
        self.wrt = tuple(key for key in sources if not allowed[key].discrete)

    def theirs(self, *values: Any) -> Any:
        import torch

        return self.on_torch(torch.distributions, *values)

    def parameters(self, rng: np.random.Generator, size: int) -> dict[str, np.ndarray]:
        return {key: source(rng, size) for key, source in self.sources.items()}

    def data(self, rng: np.random.Generator, parameters: dict[str, np.ndarray]) -> np.ndarray:
        x = self.ours(**parameters).sample(rng=rng).array
        if self.name == "Uniform":  # PyTorch leaves out the upper bound
            return np.minimum(x, np.nextafter(parameters["high"], -np.inf))
        if self.name in ("Kumaraswamy", "RelaxedBernoulli"):  # and clamps near the ends
            return np.clip(x, 1e-5, 1 - 1e-5)
        return x.astype(np.float32) if self.name == "Bernoulli" else x


def probability(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.uniform(0.1, 0.9, size).astype(np.float32)


def trials(rng: np.random.Generator, size: int) -> np.ndarray:
    return (
        np.random.default_rng(1).integers(1, 50, size).astype(np.float32)
    )  # alike on both sides of a KL


def above(least: float) -> Source:
    return lambda rng, size: least + positive(rng, size)


def rows(source: Callable[..., np.ndarray], length: int = CLASSES, *rest: int) -> Source:
    return lambda rng, size: source(rng, max(size // length, 1), min(length, size), *rest)


def triangles(entries: int) -> Source:
    """Cholesky factors, one for each event of so many ``entries``."""

    def source(rng: np.random.Generator, size: int) -> np.ndarray:
        noise = normal(rng, max(size // entries, 1), SIDE, SIDE)
        return np.tril(0.2 * noise, -1) + np.eye(SIDE, dtype=np.float32)

    return source


def for_each_matrix(source: Source) -> Source:
    return lambda rng, size: source(rng, max(size // SIDE**2, 1))


def temperature(rng: np.random.Generator, size: int) -> np.ndarray:
    return np.array(1.5, np.float32)


@functools.cache
def from_one(geometric: Any) -> Any:
    """PyTorch's Geometric counts from 0."""

    class FromOne(geometric):
        def log_prob(self, x: Any) -> Any:
            return super().log_prob(x - 1)

        def sample(self) -> Any:
            return super().sample() + 1

    return FromOne


FAMILIES = [
    Family("Bernoulli", lambda D, logit: D.Bernoulli(logits=logit), logit=normal),
    Family("Beta", a=positive, b=positive),
    Family("Binomial", n=trials, p=probability),
    Family("Categorical", lambda D, logit: D.Categorical(logits=logit), logit=rows(normal)),
    Family("Cauchy", loc=normal, scale=positive),
    Family("Chisquare", lambda D, k: D.Chi2(k), k=positive),
    Family("ContinuousBernoulli", p=lambda rng, size: 0.45 * probability(rng, size)),
    Family("Dirichlet", alpha=rows(positive)),
    Family("Exponential", lam=positive),
    Family("FisherSnedecor", df1=positive, df2=above(4)),
    Family("Gamma", lambda D, k, theta: D.Gamma(k, 1 / theta), k=positive, theta=positive),
    Family("GeneralizedPareto", loc=normal, scale=positive, concentration=probability),
    Family("Geometric", lambda D, p: from_one(D.Geometric)(p), p=probability),
    Family("Gumbel", loc=normal, scale=positive),
    Family("HalfCauchy", scale=positive),
    Family("HalfNormal", scale=positive),
    Family("InverseGamma", k=positive, scale=positive),
    Family("Kumaraswamy", a=above(1), b=above(2)),
    Family("Laplace", loc=normal, scale=positive),
    Family(
        "LKJCholesky",
        lambda D, concentration: D.LKJCholesky(SIDE, concentration),
        concentration=for_each_matrix(above(1)),
    ),
    Family("LogisticNormal", loc=rows(normal, SIDE), scale=rows(positive, SIDE)),
    Family("LogNormal", mu=normal, sigma=positive),
    Family(
        "LowRankMultivariateNormal",
        loc=rows(normal),
        cov_factor=rows(normal, CLASSES, 2),
        cov_diag=rows(positive),
    ),
    Family(
        "Multinomial",
        lambda D, n, logit: D.Multinomial(30, logits=logit),
        n=lambda *_: np.array(30),
        logit=rows(normal),
    ),
    Family(
        "MultivariateNormal",
        lambda D, loc, root: D.MultivariateNormal(loc, scale_tril=root),
        loc=rows(normal, SIDE),
        scale_tril=triangles(SIDE),
    ),
    Family(
        "NegativeBinomial",
        lambda D, n, logit: D.NegativeBinomial(n, logits=-logit),
        n=positive,
        logit=normal,
    ),
    Family("Normal", loc=normal, scale=positive),
    Family(
        "OneHotCategorical", lambda D, logit: D.OneHotCategorical(logits=logit), logit=rows(normal)
    ),
    Family("Pareto", scale=positive, alpha=positive),
    Family("Poisson", lam=positive),
    Family(
        "RelaxedBernoulli",
        lambda D, t, logit: D.RelaxedBernoulli(t, logits=logit),
        temperature=temperature,
        logit=normal,
    ),
    Family(
        "RelaxedOneHotCategorical",
        lambda D, t, logit: D.RelaxedOneHotCategorical(t, logits=logit),
        temperature=temperature,
        logit=rows(normal),
    ),
    Family("StudentT", df=positive, loc=normal, scale=positive),
    Family("Uniform", low=lambda rng, size: -positive(rng, size), high=positive),
    Family("VonMises", loc=normal, concentration=positive),
    Family("Weibull", lambda D, k, scale: D.Weibull(scale, k), k=positive, scale=positive),
    Family(
        "Wishart",
        lambda D, df, root: D.Wishart(df, scale_tril=root),
        df=for_each_matrix(above(SIDE + 2)),
        scale_tril=triangles(SIDE**2),
    ),
]


# For these, ``theirs`` takes ``numpyro.distributions``.
NUMPYRO_FAMILIES = [
    Family("AsymmetricLaplace", loc=normal, scale=positive, asymmetry=positive),
    Family("DiscreteUniform", low=lambda rng, size: -trials(rng, size), high=trials),
    Family(
        "Gompertz",
        lambda D, concentration, scale: D.Gompertz(concentration, 1 / scale),
        concentration=positive,
        scale=positive,
    ),
    Family("LogLogistic", lambda D, k, scale: D.Dagum(1.0, k, scale), k=above(1), scale=positive),
]
