"""The vector operations that recursions use when a row has 4 to 64 entries."""

import chainer
import numpy as np
import pytest

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import leaf, slopes


@pytest.mark.parametrize(("states", "steps"), [(5, 140), (11, 40), (16, 40)])
def test_a_long_hmm_agrees_with_numpy(states, steps):
    rng = np.random.default_rng(0)
    start, moves = rng.normal(size=states), rng.normal(size=(states, states))
    moves[np.tril_indices(states, -2)] = -np.inf
    x = 30 * rng.normal(size=(10, steps))  # far from every mean, so that some steps underflow

    def score(backend):
        leaves = [leaf(values, float) for values in (start, moves, np.arange(states))]
        with chainer.using_config("chainprob_cpu_backend", backend):
            y = D.HiddenMarkovModel(*leaves[:2], D.Normal(leaves[2], 0.5)).log_prob(x)
            return y, slopes(y, *leaves)

    check_equivalent(score("compiled"), score("numpy"), rtol=1e-10, atol=1e-10)


def test_a_wide_kalman_filter_agrees_with_numpy():
    rng = np.random.default_rng(0)
    matrices = 0.2 * rng.normal(size=(9, 9)), rng.normal(size=(2, 9))
    state, noise = (D.MultivariateNormal(np.zeros(n), np.eye(n)) for n in (9, 2))
    x = rng.normal(size=(10, 8, 2))

    def score(backend):
        a, c = (leaf(matrix, float) for matrix in matrices)
        with chainer.using_config("chainprob_cpu_backend", backend):
            y = D.LinearGaussianSSM(state, a, state, c, noise).log_prob(x)
            return y, slopes(y, a, c)

    check_equivalent(score("compiled"), score("numpy"), rtol=1e-9, atol=1e-10)
