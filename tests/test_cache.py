import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import leaf, slopes


class Counting(chainprob.Distribution):
    def __init__(self, raw):
        self.nested, self.calls = {"raw": [raw]}, 0

    @chainprob.cached_property
    def rate(self):
        self.calls += 1
        return F.exp(self.nested["raw"][0])


def test_it_computes_once_and_is_read_only():
    dist = Counting(chainer.Parameter(np.zeros(2)))
    assert dist.rate is dist.rate
    assert dist.calls == 1
    with pytest.raises(AttributeError, match=r"Counting\.rate is read-only"):
        dist.rate = 1


def test_it_follows_a_loaded_snapshot(tmp_path):
    link = chainer.links.Bias(shape=(2,))
    chainer.serializers.save_npz(tmp_path / "zeros.npz", link)
    link.b.array += 1
    dist = Counting(link.b)
    check_equivalent(dist.rate, np.full(2, np.e))
    chainer.serializers.load_npz(tmp_path / "zeros.npz", link)
    check_equivalent(dist.rate, np.ones(2))


def test_it_survives_unchaining():
    raw = leaf([0, 0])
    dist = Counting(raw)
    F.sum(dist.rate).unchain_backward()
    check_equivalent(slopes(dist.rate, raw), [np.ones(2)])


def test_a_pickled_copy_keeps_its_gradients():
    dist = Counting(leaf([0, 0]))
    assert dist.rate.creator is not None
    twin = pickle.loads(pickle.dumps(dist))
    check_equivalent(slopes(twin.rate, twin.nested["raw"][0]), [np.ones(2)])


def test_clear_cache_reaches_wrapped_distributions():
    logit = np.zeros(2)
    inner = D.Bernoulli(logit=logit)
    assert inner.p is inner.p
    logit[:] = np.inf
    D.Independent(inner, 1).clear_cache()
    check_equivalent(inner.p, np.ones(2))


def test_debug_mode_notices_an_overwritten_source(device):
    logit = device.send(np.zeros(2))
    with chainer.using_config("debug", True):
        dist = D.Bernoulli(logit=logit)
        check_equivalent(dist.p, np.full(2, 0.5))
        logit[0] = 1
        with pytest.raises(RuntimeError, match=r"Bernoulli\.p .* logit .* clear_cache"):
            dist.p  # noqa: B018
        dist.clear_cache()
        check_equivalent(dist.p[0], 0.7310586)


def test_debug_mode_names_the_node_and_the_overwritten_input(device):
    logit, x = leaf([0, 1], device=device), device.send(np.ones(2))
    with chainer.using_config("debug", True):
        y = D.Bernoulli(logit=logit).log_prob(x)
        x[0] = 0
        with pytest.raises(RuntimeError, match=r"BernoulliLogProb: input 1 \(x\) was overwritten"):
            slopes(y, logit)


def test_outside_debug_mode_no_checksum_is_taken(monkeypatch):
    monkeypatch.setattr("zlib.crc32", lambda data: pytest.fail("a checksum was taken"))
    logit = leaf([0, 1])
    dist = D.Bernoulli(logit=logit)
    assert slopes(dist.log_prob(1) + dist.p, logit)[0].shape == (2,)
