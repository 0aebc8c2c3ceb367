"""Up to three wrappers and transforms on any kind of base, against enumeration and quadrature.

CHAINPROB_STACKS sets the number of examples in the exhaustive run.
"""

import os
import pickle

import chainer.functions as F
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import chainprob.distributions as D

from support import host, leaf, slopes
from support.stacks import BASES, LAYERS, stack, tidy

SHARES = st.integers(0, 99).map(lambda n: n / 100 + 0.005)
STACKS = given(
    st.sampled_from(list(BASES)),
    st.lists(st.tuples(st.sampled_from(list(LAYERS)), SHARES, SHARES), min_size=1, max_size=3),
    st.sampled_from([0.375, 0.5625, 0.6875]),
    st.sampled_from([np.float32, np.float64]),
)
DRAWS, STEP = 400, 1e-5


def check_stack(base, layers, value, dtype):
    make, model_at = stack(base, layers, value)
    t, model = leaf(value, dtype), model_at(value)
    dist, tolerance = make(t), 1e-7 if dtype is np.float64 else 1e-4
    atoms, masses = (v[model.masses > 1e-13] for v in (model.atoms, model.masses))

    nodes, widths = model.nodes()
    is_clear = ~np.isclose(nodes[:, None], model.atoms, 10 * np.finfo(dtype).eps, 1e-30).any(axis=1)
    found = host(dist.prob(atoms.astype(dtype)))
    assert found.dtype == dtype
    assert_allclose(found, masses, tolerance, 1e-12)
    mass = found.sum(dtype=float) + widths[is_clear] @ host(dist.prob(nodes[is_clear]))
    assert mass == pytest.approx(1, abs=10 * tolerance)

    # These levels are irrational enough to miss the steps of any cdf here.
    levels = np.array([0.0123457, 0.3141593, 0.5772157, 0.8660254, 0.9912345])
    quantiles = np.array([model.icdf(q) for q in levels])
    assert_allclose(host(dist.icdf(levels)), quantiles, 10 * tolerance, tolerance)
    seen = np.unique(np.concatenate([quantiles, atoms[masses > 0.01]]))
    cuts = np.concatenate([seen, seen + 0.0123457, [-1e3, 1e3]])
    assert_allclose(host(dist.cdf(cuts.astype(dtype))), model.cdf(cuts), 0, 10 * tolerance)
    assert_allclose(host(dist.survival_function(cuts)), 1 - model.cdf(cuts), 0, 10 * tolerance)
    between = np.exp(host(dist.log_interval_prob(seen[0], cuts)))
    expected = np.maximum(model.cdf(cuts) - model.cdf(seen[0]), 0)
    assert_allclose(between, expected, 0, 10 * tolerance)

    draws, log_prob = map(host, dist.sample_and_log_prob(DRAWS, np.random.default_rng(0)))
    assert np.isfinite(log_prob).all()
    assert_allclose(host(pickle.loads(pickle.dumps(dist)).log_prob(draws)), log_prob, 1e-3, 1e-3)
    assert dist.domain.check(draws).all()
    counts = (draws[:, None] <= cuts + 1e-5).sum(axis=0)
    low, high = stats.binom(DRAWS, model.cdf(cuts + 1e-5).clip(0, 1)).interval(1 - 1e-9)
    assert ((low <= counts) & (counts <= high)).all()

    # A wrapper that leaves out nothing has a mean whatever is inside it.
    whole, on_atom = D.Truncated(dist), np.isin(seen, atoms)

    def readings(m):
        scores = [m.masses[tidy(m.atoms) == tidy(x)].sum() for x in seen[on_atom]]
        scores = np.log([*scores, *m.density(seen[~on_atom])])
        return np.array([scores.sum(), m.cdf(cuts).sum(), m.mean()])[: len(results)]

    results = [F.sum(dist.log_prob(seen)), F.sum(dist.cdf(cuts)), whole.mean]
    exponentials = sum(name == "bend" and u < 0.5 for name, u, _ in layers)
    if exponentials > 1 and not np.isfinite(host(results[2])):
        # The mean diverges further out than the model looks. A sum that overflows there is NaN.
        assert np.isinf(host(dist.icdf([0.0, 1.0]))).any()
        results.pop()
    assert_allclose([host(y) for y in results], readings(model), 10 * tolerance, 10 * tolerance)
    differences = (readings(model_at(value + STEP)) - readings(model_at(value - STEP))) / (2 * STEP)
    assert_allclose([slopes(y, t)[0] for y in results], differences, *[1e-5 + 10 * tolerance] * 2)


@settings(max_examples=25, deadline=None)
@STACKS
def test_a_few_stacks(base, layers, value, dtype):
    check_stack(base, layers, value, dtype)


@pytest.mark.exhaustive
@settings(max_examples=int(os.environ.get("CHAINPROB_STACKS", "250")), deadline=None)
@STACKS
def test_many_stacks(base, layers, value, dtype):
    check_stack(base, layers, value, dtype)
