"""A subclass with only sample_n and log_prob works everywhere."""

import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_distribution, check_equivalent

from support import host, leaf, slopes


class Shifted(chainprob.Distribution):
    def __init__(self, loc):
        self.loc = loc

    def sample_n(self, n):
        return self.loc + np.random.standard_normal((n, *self.loc.shape))

    def log_prob(self, x):
        return -0.5 * (x - self.loc) ** 2 - 0.5 * np.log(2 * np.pi)


@pytest.fixture
def dist():
    return Shifted(leaf([[0, 10, 20], [30, 40, 50]], float))


def test_shapes_are_inferred_without_touching_the_global_state(dist):
    np.random.seed(0)
    assert (dist.batch_shape, dist.event_shape) == ((2, 3), ())
    assert np.random.random() == np.random.RandomState(0).random()
    assert dist.sample((4, 1)).shape == (4, 1, 2, 3)
    assert repr(dist).startswith("Shifted(loc=")


def test_a_generator_fixes_the_draws(dist):
    first, second = (dist.rsample(2, np.random.default_rng(1)) for _ in range(2))
    check_equivalent(first, second, rtol=0)


def test_a_generator_fixes_the_draws_on_a_gpu(gpu):
    class OnDevice(Shifted):
        def sample_n(self, n):
            return self.loc + self.xp.random.standard_normal((n, *self.loc.shape))

    dist = OnDevice(leaf([0, 1], float, gpu))
    first, second = (dist.sample(2, gpu.xp.random.default_rng(1)) for _ in range(2))
    check_equivalent(first, second, rtol=0)
    assert dist.batch_shape == (2,)


def test_rsample_notices_a_detached_draw():
    class Detached(Shifted):
        def sample_n(self, n):
            return super().sample_n(n).array

    with pytest.raises(NotImplementedError, match="pathwise"):
        Detached(leaf([0], float)).rsample()


@pytest.mark.parametrize(
    "view",
    [
        lambda d: d,
        lambda d: d[1],
        lambda d: d[0, [2, 2]].expand((2, 2)),
        lambda d: D.Independent(d, 1)[::-1],
        lambda d: pickle.loads(pickle.dumps(d[:, 1])),
    ],
)
def test_views_score_as_the_librarys_own_do(dist, view):
    ours, expected = view(dist), view(D.Normal(dist.loc, 1))
    x = host(expected.sample(2, np.random.default_rng(0)))
    assert (ours.batch_shape, ours.event_shape) == (expected.batch_shape, expected.event_shape)
    check_equivalent(ours.log_prob(x), expected.log_prob(x))
    check_equivalent(*(slopes(d.log_prob(x), dist.loc) for d in (ours, expected)))
    check_distribution(ours)


def test_repeated_members_draw_independently(dist):
    x = host(dist[0, [2, 2]].sample(3000, np.random.default_rng(0)))
    assert abs(np.corrcoef(x.T)[0, 1]) < 0.08


def test_what_is_missing_is_named(dist):
    with pytest.raises(NotImplementedError, match="Shifted does not define cdf"):
        dist.log_cdf(0)


def test_a_subclass_of_a_family_keeps_its_own_sampler_and_arrays():
    class Offset(D.Normal):
        def __init__(self, offset):
            super().__init__(np.zeros(2), 1)
            self.offset = offset

        def sample_n(self, n):
            return F.broadcast_to(chainer.Variable(self.offset), (n, 2))

    dist = Offset(np.array([5.0, 6.0]))
    check_equivalent([dist.sample(), dist[1].sample()], [dist.offset, 6])


def test_perplexity():
    dist = D.Categorical([0.25] * 4)
    check_equivalent([dist.perplexity(), dist.perplexity(2)], [4, 4])
