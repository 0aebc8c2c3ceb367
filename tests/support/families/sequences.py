"""Rows for the sequence models, and their references: enumeration and dense Gaussians."""

import itertools

import numpy as np
from scipy import linalg, special, stats

import chainprob.distributions as D
from chainprob.distributions.hidden_markov_model import HiddenMarkovModel
from chainprob.distributions.linear_gaussian_ssm import LinearGaussianSSM
from chainprob.distributions.multivariate_normal import MultivariateNormal

from support.rows import TAILS, Family, Values, between

STEPS = 3


def every_path(initial_logit, transition_logit, evidence):
    """All state sequences, and the joint log-probability of each with (T, K) ``evidence``."""
    steps, k = evidence.shape
    paths = np.array(list(itertools.product(range(k), repeat=steps)))
    moves = np.broadcast_to(special.log_softmax(transition_logit, -1), (steps - 1, k, k))
    score = special.log_softmax(initial_logit)[paths[:, 0]]
    score = score + moves[np.arange(steps - 1), paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, score + evidence[np.arange(steps), paths].sum(1)


class EnumeratedLabels:
    """SciPy's stand-in for a hidden Markov model that emits labels."""

    def __init__(self, initial_logit, transition_logit, logit):
        self.chain = initial_logit, transition_logit
        self.table = np.broadcast_to(special.log_softmax(logit, -1), (STEPS, *logit.shape[1:]))
        self.values = np.array(list(itertools.product(range(logit.shape[-1]), repeat=STEPS)))

    def logpmf(self, x):
        evidence = self.table[np.arange(STEPS), :, x.astype(int)]
        return special.logsumexp(every_path(*self.chain, evidence)[1])

    def _expect(self, values):
        return np.exp([self.logpmf(x) for x in self.values]) @ values

    def mean(self):
        return self._expect(self.values)

    def var(self):
        return self._expect((self.values - self.mean()) ** 2)

    def std(self):
        return np.sqrt(self.var())


def labelled_chain(initial_logit, transition_logit, logit, validate_args=None):
    emission = D.Categorical(logit=logit, validate_args=validate_args)
    return HiddenMarkovModel(
        initial_logit, transition_logit, emission, STEPS, validate_args=validate_args
    )


HMM = Family(
    "HiddenMarkovModel",
    labelled_chain,
    {
        "initial_logit": between(-1, 1, np.inf, (2,)),
        "transition_logit": between(-1, 1, -np.inf, (1, 2, 2)),
        "logit": between(-1, 1, event_shape=(STEPS, 2, 2)),
    },
    EnumeratedLabels,
    lacks=(*TAILS, "icdf", "mode", "entropy"),
    outside=([0, 2, 0], [0.5, 0, 0], [1, 1, -1]),
)


class EnumeratedTags:
    """SciPy's stand-in for a linear-chain CRF."""

    def __init__(self, unary, transition):
        steps, k = unary.shape
        self.paths = paths = np.array(list(itertools.product(range(k), repeat=steps)), int)
        moves = np.broadcast_to(transition, (max(0, steps - 1), k, k))
        score = unary[np.arange(steps), paths].sum(1)
        score += moves[np.arange(len(moves)), paths[:, :-1], paths[:, 1:]].sum(1)
        self.log_partition = special.logsumexp(score)
        self.log_p = score - self.log_partition

    def logpmf(self, x):
        return self.log_p[(self.paths == x).all(1)][0]

    def entropy(self):
        return special.entr(np.exp(self.log_p)).sum()


def best_tags(**scores):
    law = EnumeratedTags(**scores)
    return law.paths[law.log_p.argmax()]


CRF = Family(
    "LinearChainCRF",
    D.LinearChainCRF,
    {
        "unary": between(-1, 1, np.inf, (STEPS, 2)),
        "transition": between(-1, 1, np.inf, (2, 2)),
    },
    EnumeratedTags,
    expected={"mode": best_tags},
    lacks=(*TAILS, "icdf", "mean", "variance", "stddev"),
    outside=([0, 2, 0], [0.5, 0, 0], [1, 1, -1]),
)


class Dense:
    """A state-space model as one Gaussian over all its states and observations.

    It takes the constructor's arguments, with (loc, scale_tril) for each normal.
    """

    def __init__(self, initial, A, w, C, v, steps):
        m, n = np.shape(C)[-2:]
        self.shape, self.n = (steps, m), n

        def each(value, count, *shape):
            return list(np.broadcast_to(value, (count, *shape)))

        reach = np.eye(steps * n)
        for t, matrix in enumerate(each(A, steps - 1, n, n), 1):
            reach[t * n : t * n + n] += matrix @ reach[t * n - n : t * n]
        root = reach @ linalg.block_diag(initial[1], *each(w[1], steps - 1, n, n))
        self.z_mean = reach @ np.concatenate([initial[0], *each(w[0], steps - 1, n)])
        self.z_cov = root @ root.T
        self.C = linalg.block_diag(*each(C, steps, m, n))
        noise = linalg.block_diag(*each(v[1], steps, m, m))
        self.x_mean = self.C @ self.z_mean + np.concatenate(each(v[0], steps, m))
        self.x_cov = self.C @ self.z_cov @ self.C.T + noise @ noise.T

    def logpdf(self, x, seen=True):
        keep = np.broadcast_to(np.c_[seen], self.shape).ravel()
        if not keep.any():
            return 0.0
        normal = stats.multivariate_normal(self.x_mean[keep], self.x_cov[np.ix_(keep, keep)])
        return normal.logpdf(x.ravel()[keep])

    def posterior(self, x, seen=True):
        """The mean (T, n) and covariance (T, n, T, n) of the states."""
        keep = np.broadcast_to(np.c_[seen], self.shape).ravel()
        cross = self.C[keep] @ self.z_cov
        gain = np.linalg.solve(self.x_cov[np.ix_(keep, keep)], cross).T
        mean = self.z_mean + gain @ (x.ravel() - self.x_mean)[keep]
        shape = self.shape[0], self.n
        return mean.reshape(shape), (self.z_cov - gain @ cross).reshape(shape * 2)

    def mean(self):
        return self.x_mean.reshape(self.shape)

    def var(self):
        return np.diag(self.x_cov).reshape(self.shape)

    def std(self):
        return np.sqrt(self.var())

    def entropy(self):
        return stats.multivariate_normal(cov=self.x_cov).entropy()


def random_root(rng, shape):
    diagonal = rng.uniform(0.7, 1.5, shape) * np.eye(shape[-1])
    return np.tril(rng.uniform(-0.5, 0.5, shape), -1) + diagonal


def arrange(transition_matrix, observation_matrix, loc, scale_tril, normal=lambda *pair: pair):
    """``loc`` and ``scale_tril`` are those of the transition noise."""
    initial, v = normal([0.5, -0.25], [[1, 0], [0.5, 0.75]]), normal([0.25], [[0.75]])
    return initial, transition_matrix, normal(loc, scale_tril), observation_matrix, v, STEPS


def state_space(validate_args=None, **parameters):
    def normal(loc, scale_tril):
        return MultivariateNormal(loc, scale_tril=scale_tril, validate_args=validate_args)

    return LinearGaussianSSM(*arrange(**parameters, normal=normal), validate_args=validate_args)


SSM = Family(
    "LinearGaussianSSM",
    state_space,
    {
        "transition_matrix": between(-0.7, 0.7, np.inf, (1, 2, 2)),
        "observation_matrix": between(-1, 1, event_shape=(1, 1, 2)),
        "loc": between(-1, 1, event_shape=(STEPS - 1, 2)),
        "scale_tril": Values(random_root, -np.eye(2), (1, 2, 2)),
    },
    lambda *parameters: Dense(*arrange(*parameters)),
    expected={"mode": lambda **parameters: Dense(*arrange(**parameters)).mean()},
    lacks=(*TAILS, "icdf"),
    outside=([[0], [np.inf], [-np.inf]],),
)

NOISE = Family(
    "GaussianNoise",
    D.GaussianNoise,
    {
        "factor": Values(
            lambda rng, shape: rng.uniform(-0.4, 0.4, shape) + np.eye(2, 3), np.inf, (2, 3)
        ),
        "loc": between(-1, 1, event_shape=(2,)),
    },
    lambda factor, loc: stats.multivariate_normal(loc, factor @ factor.T),
    expected={
        "mode": lambda factor, loc: loc,
        "variance": lambda factor, loc: (factor**2).sum(1),
        "stddev": lambda factor, loc: np.sqrt((factor**2).sum(1)),
    },
    lacks=(*TAILS, "icdf"),
    outside=([0, np.inf],),
)

ROWS = [HMM, CRF, SSM, NOISE]
