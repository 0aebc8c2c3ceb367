"""Families of counts, and of vectors over classes."""

import dataclasses

import numpy as np
from scipy import special, stats

import chainprob.distributions as D

from support.families.basic import labelled
from support.rows import PROBABILITY, REAL, TAILS, Family, Values, between, simplex

TRIALS = Values(lambda rng, shape: rng.integers(3, 9, shape), bad=2.5, count=True)
SUCCESSES = between(1.5, 6, bad=0)
ALPHA = between(1.5, 4, bad=0, event_shape=(3,))
LOGITS = between(-1, 1, event_shape=(3,))
CUTPOINTS = Values(lambda rng, shape: rng.uniform(0.5, 1.5, shape).cumsum(-1) - 2, 0.0, (3,))
NOT_COUNTS = (-1, 1.5, np.inf)
NOT_VECTORS = ([20, 0, 0], [-1, 2, 0], [0.5, 0.25, 0])
NO_ORDER = (*TAILS, "icdf")


def summed_entropy(frozen):
    return special.entr(frozen.pmf(np.arange(300))).sum()


def with_mean(n, mean):
    return stats.nbinom(n, n / (n + mean))


def entropy_over_three_classes(alpha, n):
    outcomes = [(i, j, n - i - j) for i in range(int(n) + 1) for j in range(int(n) + 1 - i)]
    return special.entr(stats.dirichlet_multinomial.pmf(outcomes, alpha, n)).sum()


def vector_row(name, make, parameters, reference, covariance, lacks, **expected):
    def variance(**parameters):
        return np.diag(covariance(reference(*parameters.values())))

    expected |= {"variance": variance, "stddev": lambda **p: np.sqrt(variance(**p))}
    return Family(name, make, parameters, reference, expected, (*NO_ORDER, *lacks), NOT_VECTORS)


def counting_row(name, make, parameters, reference, lacks=("mode",), **expected):
    return vector_row(name, make, parameters, reference, lambda d: d.cov(), lacks, **expected)


def ordered(predictor, cutpoints):
    return labelled(np.diff(special.expit(cutpoints - predictor), prepend=0, append=1))


ROWS = [
    Family(
        "Poisson",
        D.Poisson,
        {"lam": between(0.5, 9, -1)},
        stats.poisson,
        {"entropy": lambda lam: summed_entropy(stats.poisson(lam))},
        outside=NOT_COUNTS,
    ),
    Family(
        "Poisson-log",
        D.Poisson,
        {"log_lam": between(-1, 2, np.inf)},
        lambda log_lam: stats.poisson(np.exp(log_lam)),
        {"entropy": lambda log_lam: summed_entropy(stats.poisson(np.exp(log_lam)))},
        outside=NOT_COUNTS,
    ),
    Family("Geometric", D.Geometric, {"p": PROBABILITY}, stats.geom, outside=(0, *NOT_COUNTS)),
    Family(
        "Binomial-p",
        D.Binomial,
        {"p": PROBABILITY, "n": TRIALS},
        lambda p, n: stats.binom(n, p),
        outside=(9, *NOT_COUNTS),
    ),
    Family(
        "Binomial-logit",
        D.Binomial,
        {"logit": REAL, "n": TRIALS},
        lambda logit, n: stats.binom(n, special.expit(logit)),
        outside=(9, *NOT_COUNTS),
    ),
    Family(
        "NegativeBinomial-p",
        D.NegativeBinomial,
        {"n": SUCCESSES, "p": between(0.3, 0.8, 0)},
        stats.nbinom,
        {"entropy": lambda n, p: summed_entropy(stats.nbinom(n, p))},
        outside=NOT_COUNTS,
    ),
    Family(
        "NegativeBinomial-mean",
        lambda mu, alpha, **rest: D.NegativeBinomial.from_mean_dispersion(mu, alpha, **rest),  # noqa: PLW0108
        {"mu": between(1, 6, -1), "alpha": between(0.2, 0.9, 0)},
        lambda mu, alpha: with_mean(1 / alpha, mu),
        {"entropy": lambda mu, alpha: summed_entropy(with_mean(1 / alpha, mu))},
        outside=NOT_COUNTS,
    ),
    Family(
        "NegativeBinomial-log",
        D.NegativeBinomial,
        {"n": SUCCESSES, "log_mean": between(-1, 1.5, np.inf)},
        lambda n, log_mean: with_mean(n, np.exp(log_mean)),
        {"entropy": lambda n, log_mean: summed_entropy(with_mean(n, np.exp(log_mean)))},
        outside=NOT_COUNTS,
    ),
    Family(
        "BetaBinomial",
        D.BetaBinomial,
        {"a": SUCCESSES, "b": SUCCESSES, "n": TRIALS},
        lambda a, b, n: stats.betabinom(int(n), a, b),
        outside=(9, *NOT_COUNTS),
    ),
    Family(
        "OrderedLogistic",
        D.OrderedLogistic,
        {"predictor": REAL, "cutpoints": CUTPOINTS},
        ordered,
        outside=(4, *NOT_COUNTS),
    ),
    vector_row(
        "Dirichlet",
        D.Dirichlet,
        {"alpha": ALPHA},
        stats.dirichlet,
        lambda d: np.diag(d.var()),
        (),
        mode=lambda alpha: (alpha - 1) / (alpha - 1).sum(),
        # SciPy refuses a point that float32 has rounded off the simplex.
        log_prob=lambda x, alpha: (
            special.gammaln(alpha.sum()) + np.sum((alpha - 1) * np.log(x) - special.gammaln(alpha))
        ),
    ),
    counting_row(
        "OneHotCategorical",
        D.OneHotCategorical,
        {"p": simplex(3)},
        lambda p: stats.multinomial(1, p),
        (),
        mode=lambda p: np.eye(3)[p.argmax()],
    ),
    dataclasses.replace(
        counting_row(
            "OneHotCategoricalStraightThrough",
            D.OneHotCategoricalStraightThrough,
            {"logit": LOGITS},
            lambda logit: stats.multinomial(1, special.softmax(logit)),
            (),
            mode=lambda logit: np.eye(3)[logit.argmax()],
        ),
        has_rsample=True,
    ),
    counting_row(
        "Multinomial-p",
        D.Multinomial,
        {"p": simplex(3), "n": TRIALS},
        lambda p, n: stats.multinomial(int(n), p),
    ),
    counting_row(
        "Multinomial-logit",
        D.Multinomial,
        {"logit": LOGITS, "n": TRIALS},
        lambda logit, n: stats.multinomial(int(n), special.softmax(logit)),
    ),
    counting_row(
        "DirichletMultinomial",
        D.DirichletMultinomial,
        {"alpha": ALPHA, "n": TRIALS},
        stats.dirichlet_multinomial,
        entropy=entropy_over_three_classes,
    ),
]
