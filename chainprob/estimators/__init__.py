"""Monte Carlo estimates whose gradients are unbiased, for continuous and discrete samples alike."""

from chainprob.estimators._objectives import (
    elbo,
    expectation,
    importance_weighted_bound,
    monte_carlo_entropy,
    monte_carlo_kl,
    score_function_surrogate,
)

__all__ = [
    "elbo",
    "expectation",
    "importance_weighted_bound",
    "monte_carlo_entropy",
    "monte_carlo_kl",
    "score_function_surrogate",
]
