import chainer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent, check_grads

from support import host, leaf, slopes

INF = np.inf


def test_masked_logits(device):
    logit = leaf([0, 1, -INF], device=device)
    dist = D.Categorical(logit=logit)
    check_equivalent(dist.entropy, 0.5822031)
    check_equivalent(slopes(dist.entropy, logit), [np.array([0.196612, -0.196612, 0])], rtol=1e-5)
    kl = chainprob.kl_divergence(dist, D.Categorical(logit=[1, 0, -INF]))
    check_equivalent(kl, 0.4621172)
    assert np.isfinite(slopes(kl, logit)).all()
    assert host(chainprob.kl_divergence(D.Categorical(logit=[0, 0, -200]), dist)) == INF
    check_equivalent(slopes(dist.log_prob([2, 2]), logit), [np.zeros(3)])
    check_equivalent(slopes(dist.log_prob(2), logit), [np.zeros(3)])
    assert set(host(dist.sample(2000))) == {0, 1}


def test_zero_probability(device):
    p = leaf([0.25, 0, 0.75], device=device)
    dist = D.Categorical(p)
    check_equivalent([dist.entropy, dist.log_prob(1)], [0.5623351, -INF])
    for y in dist.entropy, dist.log_prob([0, 1]), chainprob.kl_divergence(dist, dist):
        assert np.isfinite(slopes(y, p)).all()
    assert set(host(dist.sample(2000))) == {0, 2}
    check_equivalent(dist.icdf([0, 0.25, 0.26, 1]), np.array([0, 0, 2, 2]))


@pytest.mark.parametrize("given", [{"p": [0.25, 0.75]}, {"logit": [0, 1]}])
def test_labels_neither_wrap_nor_truncate(given):
    for x in [-1, 2, 0.9], np.array([-1, 2, 2**40]):
        assert (host(D.Categorical(**given).log_prob(x)) == -INF).all()


def test_float16_probabilities_that_round():
    dist = D.Categorical(np.full(61, 1 / 61, np.float16))
    assert host(dist.sample(40000, np.random.default_rng(0))).mean() == pytest.approx(30, abs=0.35)


def test_it_follows_its_parameter():
    link = chainer.Link()
    with link.init_scope():
        link.logit = chainer.Parameter(np.zeros(2, np.float32))
    dist = D.Categorical(logit=link.logit)
    check_equivalent([dist.log_prob(1), dist.p[1]], [np.log(0.5), 0.5])
    link.logit.grad = np.array([0, -2], np.float32)
    chainer.optimizers.SGD(lr=1).setup(link).update()
    check_equivalent([dist.log_prob(1), dist.log_p[1]], [-0.126928] * 2)


def test_a_near_certain_class_keeps_its_digits(device):
    logit = leaf([1e6 + 40, 1e6], device=device)
    for x in 0, [0]:
        y = D.Categorical(logit=logit).log_prob(x)
        check_equivalent(y.reshape(()), -np.exp(-40))
        check_equivalent(slopes(y, logit), [np.exp(-40) * np.array([1, -1])])
    check_equivalent(D.Categorical(logit=[0, -500]).log_survival_function(0), -500)


@pytest.mark.parametrize("x", [[2, 0], [[2, 0], [2, 1], [1, 1]], 1])
def test_third_derivatives_with_and_without_sample_axes(x):
    logit = np.array([[0.3, -1, 2], [1, 1, 0]])
    check_grads(lambda logit: D.Categorical(logit=logit).log_prob(x), logit, order=3)


@given(st.lists(st.floats(-60, 60) | st.just(-INF), min_size=0, max_size=70), st.floats(-60, 60))
def test_any_row(cpu, others, first):
    logit = np.array([first, *others])
    dist, log_p = D.Categorical(logit=logit), special.log_softmax(logit)
    check_equivalent(dist.log_prob(np.arange(len(logit))), log_p, rtol=1e-12, atol=1e-14)
    assert np.isfinite(host(dist.sample_and_log_prob(20, np.random.default_rng(0))[1])).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"p": [[0.5, 0.5], [0.5, 0.4]]}, r"p must .* sum to 1.*\[0.5, 0.4\] at index \(1,\)"),
        ({"p": [1.5, -0.5]}, "non-negative"),
        ({"logit": [-INF, -INF]}, "a finite entry"),
        ({"logit": [0, INF]}, r"\+inf"),
        ({"logit": 0.0}, r"at least 1 axes, but has shape \(\)"),
        ({"logit": np.zeros((2, 0)), "validate_args": False}, "no classes"),
    ],
)
def test_bad_parameters(arguments, message):
    with pytest.raises(ValueError, match=message):
        D.Categorical(**arguments)


def test_kl_needs_the_same_classes():
    with pytest.raises(ValueError, match="2 classes but q has 1"):
        chainprob.kl_divergence(D.Categorical([0.5, 0.5]), D.Categorical([1]))


def test_it_matches_chainer():
    logit, x = np.array([[-2, 0.5, 3], [0, 1, 0]], "f"), np.array([[2, 0]], "i")
    ours, theirs = (m.Categorical(logit=logit) for m in (D, chainer.distributions))
    check_equivalent(*([d.params, d.log_p, d.log_prob(x)] for d in (ours, theirs)), rtol=1e-5)


@pytest.mark.parametrize("shape", [(70,), (2, 2100, 130)])
@pytest.mark.parametrize("impossible", [False, True])
def test_long_rows_give_the_same_gradient_every_time(shape, impossible, cpu):
    rng = np.random.default_rng(0)
    values = 5 * rng.normal(size=shape)
    values[..., 1], values[..., 2] = -np.inf, 60  # a mask, and a class that is all but certain
    x = rng.choice([0, 2, 3, *[1] * impossible], shape[:-1])
    weights = rng.normal(size=x.shape) * (x != 3)
    log_p = special.log_softmax(values, axis=-1)
    others = np.exp(np.delete(log_p, 2, axis=-1)).sum(axis=-1, keepdims=True)
    chosen, labels = np.where(x[..., None] == 2, others, -np.expm1(log_p)), np.arange(shape[-1])
    expected = np.where(labels == x[..., None], chosen, -np.exp(log_p))
    expected *= (weights * (x != 1))[..., None]

    logit = leaf(values, float)
    y = D.Categorical(logit=logit).log_prob(x)
    first, second = (slopes(y, logit, upstream=weights)[0] for _ in range(2))
    for found in first, second:
        np.testing.assert_allclose(found, expected, rtol=1e-12)
