import numpy as np
from scipy import special, stats

import chainprob.distributions as D

from support.rows import POSITIVE, PROBABILITY, REAL, Family, between, simplex


def labelled(p):
    return stats.rv_discrete(values=(np.arange(len(p)), p))


class Product:
    """SciPy's stand-in for Independent, over one axis of scalar parts."""

    def __init__(self, parts):
        self.mean, self.var, self.std = parts.mean, parts.var, parts.std
        self.ppf = parts.ppf
        self.entropy = lambda: parts.entropy().sum()
        self.logpdf = lambda x: parts.logpdf(x).sum()
        self.logcdf, self.cdf = lambda x: parts.logcdf(x).sum(), lambda x: parts.cdf(x).prod()
        self.logsf, self.sf = lambda x: parts.logsf(x).sum(), lambda x: parts.sf(x).prod()


def checked_bernoulli(**arguments):
    return D.Bernoulli(binary_check=True, extreme_grad="limit", **arguments)


ROWS = [
    Family("Bernoulli-p", checked_bernoulli, {"p": PROBABILITY}, stats.bernoulli, outside=(-1, 2)),
    Family(
        "Bernoulli-logit",
        checked_bernoulli,
        {"logit": REAL},
        lambda logit: stats.bernoulli(special.expit(logit)),
        outside=(0.5, np.inf),
    ),
    Family("Normal-scale", D.Normal, {"loc": REAL, "scale": POSITIVE}, stats.norm),
    Family(
        "Normal-log_scale",
        D.Normal,
        {"loc": REAL, "log_scale": between(-1, 1)},
        lambda loc, log_scale: stats.norm(loc, np.exp(log_scale)),
    ),
    Family("Categorical-p", D.Categorical, {"p": simplex(5)}, labelled, outside=(-1, 5, 0.5)),
    Family(
        "Categorical-logit",
        D.Categorical,
        {"logit": between(-2, 2, event_shape=(5,))},
        lambda logit: labelled(special.softmax(logit)),
        outside=(-1, 5, 0.5, np.inf),
    ),
    Family(
        "Independent-Normal",
        lambda **arguments: D.Independent(D.Normal(**arguments), 1),
        {"loc": between(-2, 2, event_shape=(3,)), "scale": between(0.5, 2, -1, (3,))},
        lambda loc, scale: Product(stats.norm(loc, scale)),
        expected={"mode": lambda loc, scale: loc},
        outside=([0, np.inf, 0],),
    ),
]
