"""A state-space model as one Gaussian in mpmath, with a huge variance for a diffuse one."""

import mpmath as mp
import numpy as np

DIGITS, HUGE = 150, mp.mpf(10) ** 50

exactly = np.vectorize(mp.mpf, otypes=[object])


def rounded(values):
    """In float64, with infinity for whatever grows with ``HUGE``."""
    values = np.array(values, dtype=float)
    return np.where(abs(values) > 1e35, np.copysign(np.inf, values), values)


def settled(A, drift, factor):
    """The stationary mean and covariance, by linear solves."""
    n = len(A)
    mean = mp.lu_solve(mp.eye(n) - mp.matrix(A), mp.matrix(drift))
    flat = mp.lu_solve(mp.eye(n * n) - mp.matrix(np.kron(A, A)), (factor @ factor.T).ravel())
    return np.array(mean.tolist())[:, 0], np.array(flat.tolist()).reshape(n, n)


class Exact:
    """Conditions the joint law of all states and outputs on one observed entry at a time.

    The first state has ``diffuse`` flat entries, then ``stationary`` ones, then the rest with
    ``loc`` and ``root``. C has a time axis.
    """

    @mp.workdps(DIGITS)
    def __init__(self, arrays, x, observed, diffuse=0, stationary=0):
        loc, root, A, drift, G, C, offset, H = (exactly(a) for a in arrays)
        (steps, m, n), own = C.shape, slice(diffuse, diffuse + stationary)
        mean, first = exactly(np.zeros(n)), exactly(np.zeros((n, n)))
        first[:diffuse, :diffuse] = HUGE * np.eye(diffuse)
        if stationary:
            mean[own], first[own, own] = settled(A[own, own], drift[own], G[own])
        if own.stop < n:
            mean[own.stop :], first[own.stop :, own.stop :] = loc, root @ root.T
        self.n, self.size = n, n + m
        self.mean = exactly(np.zeros(steps * self.size))
        self.cov = exactly(np.zeros((steps * self.size,) * 2))
        self.mean[:n], self.cov[:n, :n] = mean, first
        for t in range(steps):
            self._derive(self.outputs(t), self.states(t), C[t], offset, H)
            if t + 1 < steps:
                self._derive(self.states(t + 1), self.states(t), A, drift, G)
        self.log_prob, self.innovations = mp.mpf(0), np.full((steps, m), np.nan)
        self.predicted, self.filtered = [], []
        for t in range(steps):
            self.predicted.append(self.moments(self.outputs(t)))
            is_diffuse = False
            for i in np.flatnonzero(observed[t]):
                variance, error = self._observe(self.outputs(t).start + i, mp.mpf(x[t, i]))
                is_diffuse |= variance > 1e35
                self.innovations[t, i] = error / mp.sqrt(variance)
                self.log_prob -= (mp.log(2 * mp.pi * variance) + error**2 / variance) / 2
                self.log_prob += mp.log(HUGE) / 2 * (variance > 1e35)
            self.innovations[t] += np.nan if is_diffuse else 0
            self.filtered.append(self.moments(self.states(t)))
        self.smoothed = [self.moments(self.states(t)) for t in range(steps)]

    def states(self, t):
        return slice(t * self.size, t * self.size + self.n)

    def outputs(self, t):
        return slice(t * self.size + self.n, (t + 1) * self.size)

    def moments(self, span):
        return self.mean[span].copy(), self.cov[span, span].copy()

    def _derive(self, new, old, matrix, shift, factor):
        self.mean[new] = matrix @ self.mean[old] + shift
        self.cov[new] = matrix @ self.cov[old]
        self.cov[:, new] = self.cov[new].T
        self.cov[new, new] = matrix @ self.cov[old, new] + factor @ factor.T

    def _observe(self, index, value):
        column, error = self.cov[index].copy(), value - self.mean[index]
        self.mean = self.mean + column * (error / column[index])
        self.cov = self.cov - np.outer(column, column / column[index])
        return column[index], error
