import chainer
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chainprob
import chainprob.distributions as D
from chainprob.functions import BernoulliLogProb
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes

INF, NAN, HALF = np.inf, np.nan, np.log(0.5)


@pytest.mark.parametrize("extreme_grad", ["nan", "limit"])
@pytest.mark.parametrize(
    ("binary_check", "logit", "x", "value", "by_default", "limit"),
    [
        (False, 1e30, 0, -1e30, -1, -1),
        (False, -1e30, 0.25, -2.5e29, 0.25, 0.25),
        (False, INF, 1, 0, NAN, 0),
        (False, INF, 0, -INF, NAN, -1),
        (False, INF, 0.5, HALF, NAN, -0.5),
        (False, -INF, 0, 0, NAN, 0),
        (False, -INF, 1, -INF, NAN, 1),
        (False, -INF, 0.5, HALF, NAN, 0.5),
        (True, 0, 0.5, -INF, NAN, 0),
        (True, INF, 2, -INF, NAN, 0),
        (True, 0, NAN, NAN, NAN, NAN),
    ],
)
def test_extreme_logit_table(
    binary_check, logit, x, value, by_default, limit, extreme_grad, device
):
    logits = leaf([logit, 0, logit], device=device)
    y = D.Bernoulli(None, logits, binary_check, extreme_grad).log_prob([x, 1, x])
    assert isinstance(y.creator, BernoulliLogProb)
    check_equivalent(y, np.array([value, HALF, value]))
    expected = by_default if extreme_grad == "nan" else limit
    check_equivalent(slopes(y, logits, upstream=[1, 1, 0]), [np.array([expected, 0.5, 0])])


def test_certain_probabilities(device):
    p = leaf([0, 0, 1, 1], device=device)
    y = D.Bernoulli(p).log_prob([0, 1, 0, 1])
    check_equivalent([y, *slopes(y, p)], [np.array([0, -INF, -INF, 0]), np.array([-1, 0, 0, 1])])
    check_equivalent(D.Bernoulli(p).log_prob(0.5), np.full(4, HALF))
    assert (host(D.Bernoulli(p).sample(50)) == [0, 0, 1, 1]).all()
    check_equivalent(D.Bernoulli(p).icdf([0, 1, 0, 1]), np.array([0, 0, 1, 1]))


@pytest.mark.parametrize("certain", [{"p": [0, 1]}, {"logit": [-INF, INF]}])
def test_entropy_and_kl_of_certain_coins(certain):
    ((name, values),) = certain.items()
    parameter = leaf(values)
    coin = D.Bernoulli(**{name: parameter})
    for y, expected in [
        (coin.entropy, [0, 0]),
        (chainprob.kl_divergence(coin, coin), [0, 0]),
        (chainprob.kl_divergence(coin, coin[::-1]), [INF, INF]),
        (chainprob.kl_divergence(coin, D.Bernoulli(0.25)), -np.log([0.75, 0.25])),
        (chainprob.kl_divergence(D.Bernoulli(logit=[-200, 200]), coin), [INF, INF]),
    ]:
        check_equivalent(y, np.array(expected))
        assert np.isfinite(slopes(y, parameter)).all()


def test_tiny_probabilities_are_not_clamped():
    check_equivalent(D.Bernoulli(p=1e-10).log_prob(1), -23.02585)
    assert -4e-44 < D.Bernoulli(logit=-100).log_prob(0).item() <= 0
    check_equivalent(chainprob.kl_divergence(D.Bernoulli(logit=-100), D.Bernoulli(logit=0)), -HALF)


def test_integer_data():
    p = leaf(0.25)
    check_equivalent(slopes(D.Bernoulli(p).log_prob(np.array([1, 0, 1])), p), [6.666667])


@given(st.floats(-80, 80, width=32), st.floats(-80, 80, width=32), st.booleans())
def test_float32_keeps_its_relative_accuracy(cpu, a, b, x):
    with mp.workdps(120):
        p, q = (1 / (1 + mp.exp(-mp.mpf(logit))) for logit in (a, b))
        exact = [mp.log(p if x else 1 - p), x - p, -p * mp.log(p) - (1 - p) * mp.log(1 - p)]
        kl = p * mp.log(p / q) + (1 - p) * mp.log((1 - p) / (1 - q))
    logit = leaf(a)
    coin = D.Bernoulli(logit=logit)
    found = [coin.log_prob(x), *slopes(coin.log_prob(x), logit), coin.entropy]
    check_equivalent(found, list(map(float, exact)), rtol=1e-6)
    if abs(a - b) > 0.1:
        check_equivalent(chainprob.kl_divergence(coin, D.Bernoulli(logit=b)), float(kl), rtol=1e-4)


@pytest.mark.parametrize("given", ["logit", "p"])
def test_fractional_data_is_differentiable(given):
    def score(parameter, x):
        return BernoulliLogProb(given=given).apply((parameter, x))[0]

    values = np.array([0.1, 0.5, 0.8]) - (given == "logit") / 2
    check_grads(score, values, np.array([[0.3], [0.9]]), order=2)


def test_it_matches_chainer():
    logit, x = np.array([-2, 0.5, 3], "f"), np.array([0, 0.3, 1], "f")
    for binary_check in (False, True):
        ours, theirs = (
            module.Bernoulli(logit=logit, binary_check=binary_check)
            for module in (D, chainer.distributions)
        )
        assert (ours.support, ours.binary_check) == (theirs.support, theirs.binary_check)
        found, expected = ([d.params, d.p, d.prob(x), d.log_prob(x)] for d in (ours, theirs))
        check_equivalent(found, expected, rtol=1e-5)


@pytest.mark.parametrize("arguments", [{}, {"p": 0.5, "logit": 0}, {"p": 0.5, "extreme_grad": "0"}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=r"exactly one of p and logit|extreme_grad"):
        D.Bernoulli(**arguments)
