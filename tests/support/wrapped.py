"""Distributions written outside the library, for the wrappers to hold."""

import chainer
import chainer.functions as F
import numpy as np

import chainprob


class Rayleigh(chainprob.Distribution):
    """A user's class: it neither broadcasts nor converts, and gives NaN below 0."""

    support = "positive"

    def __init__(self, scale):
        self.scale = chainer.as_variable(scale)

    def _square(self, x):
        return (x / F.broadcast_to(self.scale, x.shape)) ** 2

    def log_prob(self, x):
        return F.log(self._square(x)) - F.log(x) - self._square(x) / 2

    def cdf(self, x):
        return -F.expm1(-self._square(x) / 2)

    def sample_n(self, n):
        uniform = self.xp.random.random((n, *self.scale.shape))
        return self.scale * self.xp.sqrt(-2 * self.xp.log(uniform)).astype(self.scale.dtype)


class Coin(chainprob.Distribution):
    """The least that a user's class can define."""

    def __init__(self, p):
        self.p = chainer.as_variable(p)

    def log_prob(self, x):
        x = chainer.as_variable(x).array
        p = F.broadcast_to(self.p, x.shape)
        return F.where(np.asarray(x == 1), F.log(p), F.log(1 - p)) + np.asarray(
            np.where((x == 0) | (x == 1), 0, -np.inf), p.dtype
        )

    def sample_n(self, n):
        return (np.random.random((n, *self.p.shape)) < self.p.array).astype(np.int64)


def check_slopes(function, *values, order=2):
    """A quick ``check_grads``: central differences along one direction, for slow functions."""
    rng, step = np.random.default_rng(0), 1e-5
    directions = [rng.uniform(0.5, 1, np.shape(value)) * value for value in values]

    def derivatives(t):
        t = chainer.Variable(np.array(t))
        y = function(
            *(
                F.broadcast_to(t, np.shape(d)) * d + v
                for v, d in zip(values, directions, strict=True)
            )
        )
        weights = np.random.default_rng(1).uniform(0.5, 1, y.shape)
        finite = np.isfinite(y.array)
        assert finite.any()
        assert not np.isnan(y.array).any()
        found = [np.sum(weights * y.array, where=finite)]
        for upstream in [weights, np.array(1.0)][:order]:
            (y,) = chainer.grad([y], [t], [chainer.Variable(upstream)], enable_double_backprop=True)
            found.append(y.item())
        return np.array(found)

    differences = (derivatives(step) - derivatives(-step)) / (2 * step)
    np.testing.assert_allclose(derivatives(0.0)[1:], differences[:-1], rtol=1e-6, atol=1e-8)
