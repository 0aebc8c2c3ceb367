"""Rankings, against the enumeration of every order."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, leaf, slopes
from support.links import plain_numpy  # noqa: F401

LOGITS = st.one_of(st.floats(-60, 60), st.sampled_from([-1e30, -1e4, 0, 900, 1e18]))


@settings(max_examples=25)
@given(st.lists(LOGITS, min_size=1, max_size=4), st.sampled_from(["float32", "float64"]))
def test_every_order_at_any_logits(logits, dtype):
    logit, orders = leaf(logits, dtype), list(itertools.permutations(range(len(logits))))
    exact = host(logit).tolist()
    with mp.workdps(60):
        expected = [
            -sum(
                mp.log1p(sum(mp.exp(mp.mpf(exact[j]) - exact[i]) for j in order[place + 1 :]))
                for place, i in enumerate(order)
            )
            for order in orders
        ]
    found = D.PlackettLuce(logit).log_prob(np.array(orders))
    check_equivalent(found, np.array(expected, float), 100 * np.finfo(dtype).eps, 1e-37)
    (gradient,) = slopes(found, logit, upstream=np.exp(host(found)))
    assert abs(gradient).max() < 1e-5  # the masses add up to 1 at any logits


@pytest.mark.parametrize(
    "logit", [[0.3, -1, 1.2, 0], [-1e30, 0, -1e30, -1e30], [1e17] * 4], ids=str
)
def test_draws_follow_the_masses(logit):
    d, orders = D.PlackettLuce(np.array(logit)), np.array(list(itertools.permutations(range(4))))
    draws, p = host(d.sample(6000, np.random.default_rng(0))), host(d.prob(orders))
    counts = (draws[:, None] == orders).all(-1).sum(0)
    assert stats.chisquare(counts[p > 0], 6000 * p[p > 0]).pvalue > 1e-3


def test_thousands_of_items():
    d = D.PlackettLuce(np.zeros(3000, "f"))
    assert d.sample_and_log_prob()[1].item() == pytest.approx(-math.lgamma(3001), 1e-7)
    with pytest.raises(ValueError, match="float16 cannot number 3000 items"):
        D.PlackettLuce(np.zeros(3000, "e")).sample()
    with pytest.raises(ValueError, match="no items"):
        D.PlackettLuce([])
