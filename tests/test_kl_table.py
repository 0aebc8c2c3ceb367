import chainer
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import leaf


class Base(chainprob.Distribution):
    pass


class Child(Base):
    pass


def test_the_most_specific_rule_wins_even_if_registered_later():
    def general(p, q):
        return "general"

    assert chainprob.register_kl(Base, Base)(general) is general
    assert chainprob.kl_divergence(Child(), Child()) == "general"
    chainprob.register_kl(Base, Child)(lambda p, q: "specific")
    assert chainprob.kl_divergence(Child(), Child()) == "specific"
    assert chainprob.kl_divergence(Child(), Base()) == "general"


def test_chainer_and_chainprob_share_their_rules():
    check_equivalent(chainer.kl_divergence(D.Normal(1, 1), D.Normal(0, 1)), 0.5)
    theirs = chainer.distributions.Normal(np.array(1.0), np.array(1.0))
    check_equivalent(chainprob.kl_divergence(theirs, theirs), 0)
    chainer.register_kl(Base, D.Normal)(lambda p, q: "from Chainer")
    assert chainprob.kl_divergence(Child(), D.Normal(0, 1)) == "from Chainer"


@pytest.mark.parametrize("error", [KeyError, NotImplementedError])
@pytest.mark.parametrize("kl", [chainprob.kl_divergence, chainer.kl_divergence])
def test_a_missing_pair_is_named(error, kl):
    with pytest.raises(error, match=r"^no KL .* from Normal to Child"):
        kl(D.Normal(0, 1), Child())


def test_cross_entropy():
    found = chainprob.cross_entropy(D.Bernoulli(0.25), D.Bernoulli([0.5, 0.1]))
    check_equivalent(found, -0.25 * np.log([0.5, 0.1]) - 0.75 * np.log([0.5, 0.9]))


def test_plain_numbers_adopt_the_other_sides_dtype_and_device(device):
    p, q = D.Normal(leaf([0.1], float, device), 0.3), D.Normal(0.1, 0.3)
    for value in chainprob.kl_divergence(p, q), chainprob.kl_divergence(q, p):
        assert (value.dtype, value.xp) == (np.float64, device.xp)
        check_equivalent(value, np.zeros(1))
    assert chainprob.cross_entropy(q, p).dtype == np.float64
    assert (q.loc.dtype, q.xp) == (np.float32, np)


def test_mismatches_are_named():
    with pytest.raises(TypeError, match=r"p\.loc is float64 but q\.loc is float32"):
        chainprob.kl_divergence(D.Normal(np.zeros(2), 1), D.Normal(np.zeros(2, "f"), 1))
    with pytest.raises(ValueError, match=r"p \(2,\), q \(3,\)"):
        chainprob.kl_divergence(D.Normal(np.zeros(2), 1), D.Normal(np.zeros(3), 1))
    with pytest.raises(TypeError, match="not float"):
        chainprob.kl_divergence(D.Normal(0, 1), 1.0)
