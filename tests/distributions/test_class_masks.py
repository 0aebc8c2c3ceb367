"""A mask leaves the distribution over the classes that it allows."""

import pickle

import chainer
import chainer.functions as F
import numpy as np
import pandas as pd
import pytest
from scipy import special

import chainprob
import chainprob.distributions as D
from chainprob.links import DistributionHead
from chainprob.testing import check_distribution, check_equivalent

from support import host, leaf, slopes
from support.recorded import check_like_eager, in_python

numpy_only = pytest.mark.parametrize("cpu", ["numpy"], indirect=True)
MASK = np.array([False, True, False, True, True])
KEPT = np.flatnonzero(MASK)
LOGITS = np.array([[3.0, 0, 1, -1, 0.5], [0, 2, 4, 1, -2]])
WEIGHTS = {"logit": LOGITS, "p": special.softmax(LOGITS, -1)}


def without(name, weights):
    """The same over the allowed classes alone."""
    left = weights[:, KEPT]
    return {name: left if name == "logit" else F.softmax(F.log(left))}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("device", ["numpy", "compiled", "double"], indirect=True)
@pytest.mark.quick(when=lambda device: device == "numpy")
def test_it_is_the_distribution_over_the_rest(name, device):
    def readings(a, b, labels, **mask):
        p, q = D.Categorical(**a, **mask), D.Categorical(**b, **mask)
        x = labels[[2, 0]].tolist()
        return p.log_prob(x), p.entropy, p.cdf(int(labels[1])), chainprob.kl_divergence(p, q)

    a, b = leaf(WEIGHTS[name], "d", device), leaf(WEIGHTS[name][::-1], "d", device)
    c, d = leaf(host(a), "d"), leaf(host(b), "d")
    found = readings({name: a}, {name: b}, KEPT, mask=device.send(MASK))
    expected = readings(without(name, c), without(name, d), np.arange(3))
    for ours, theirs in zip(found, expected, strict=True):
        check_equivalent((ours, slopes(ours, a, b)), (theirs, slopes(theirs, c, d)), atol=1e-13)


@numpy_only
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_forbidden_class_never_comes_up(name, cpu):
    weights = leaf(WEIGHTS[name])
    dist = D.Categorical(**{name: weights}, mask=MASK)
    assert set(dist.sample(300, np.random.default_rng(0)).array.ravel()) == set(KEPT)
    assert dist.mode.array.tolist() == [4, 1]
    assert dist.icdf([0, 1]).array.tolist() == [1, 4]
    assert (dist.log_prob(2).array == -np.inf).all()
    assert not slopes(dist.log_prob(2), weights)[0].any()
    p = special.softmax(np.where(MASK, LOGITS, -np.inf), -1).astype("f")
    check_equivalent([dist.p, F.softmax(dist.logit), dist.params["p"]], [p] * 3, rtol=1e-6)
    plain = D.Categorical(**{name: weights})
    assert (chainprob.kl_divergence(plain, dist).array == np.inf).all()
    lost = -np.log(WEIGHTS["p"] @ MASK).astype("f")
    check_equivalent(chainprob.kl_divergence(dist, plain), lost, rtol=1e-5)


@numpy_only
def test_a_forbidden_logit_may_dwarf_the_others(cpu):
    logit = leaf([1e30, -1e4, -1e4])
    value = D.Categorical(logit=logit, mask=[0, 1, 1]).log_prob(1)
    check_equivalent(
        [value, *slopes(value, logit)], [np.float32(-np.log(2)), np.float32([0, 0.5, -0.5])]
    )


@numpy_only
@pytest.mark.parametrize(
    "family",
    [
        D.OneHotCategorical,
        D.OneHotCategoricalStraightThrough,
        lambda **rest: D.RelaxedOneHotCategorical(0.7, **rest),
    ],
)
@pytest.mark.parametrize("name", WEIGHTS)
def test_one_hot_relatives(family, name, cpu):
    a, b = leaf(WEIGHTS[name], "d"), leaf(WEIGHTS[name], "d")
    dist = family(**{name: a}, mask=MASK)
    x = dist.sample(20, np.random.default_rng(0))
    assert not x.array[..., ~MASK].any()
    if dist.has_rsample:
        assert not slopes(x * x, a)[0][:, ~MASK].any()
    ours, theirs = dist.log_prob(x.array), family(**without(name, b)).log_prob(x.array[..., KEPT])
    check_equivalent((ours, slopes(ours, a)), (theirs, slopes(theirs, b)), atol=1e-12)
    assert (dist.log_prob(np.eye(5)[0]).array == -np.inf).all()


@numpy_only
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", WEIGHTS)
def test_it_conforms(name, cpu):
    check_distribution(D.Categorical(**{name: WEIGHTS[name][0]}, mask=MASK), samples=4000)


@numpy_only
def test_any_kind_of_mask_broadcasts_and_leaves_the_dtype_alone(cpu):
    masks, logit = np.array([MASK, ~MASK]), leaf(LOGITS[0])
    expected = D.Categorical(logit=np.where(masks, logit.array, -np.inf)).entropy
    kinds = masks.astype(np.int8), masks.astype("d"), masks.tolist(), pd.DataFrame(1.0 * masks)
    for mask in (*kinds, np.asfortranarray(masks), chainer.Variable(masks)):
        dist = D.Categorical(logit=logit, mask=mask)
        assert dist.entropy.dtype == np.float32
        check_equivalent(dist.entropy, expected, rtol=0)
        check_equivalent(pickle.loads(pickle.dumps(dist[1])).entropy, expected[1], rtol=0)
    assert D.Categorical([0.5, 0.25, 0.25], mask=[0, 1, 1]).p.array.tolist() == [0, 0.5, 0.5]
    assert D.Categorical([0.5, 0.5]).mask.array.tolist() == [1, 1]


@numpy_only
@pytest.mark.parametrize("name", WEIGHTS)
def test_it_follows_its_parameter(name, cpu):
    weights = chainer.Parameter(WEIGHTS[name][0].copy())
    dist = D.Categorical(**{name: weights}, mask=MASK)
    before = dist.log_prob(1).item()
    weights.array[...] = WEIGHTS[name][1]
    assert (
        before != dist.log_prob(1).item() == pytest.approx(special.log_softmax(LOGITS[1, KEPT])[0])
    )


@numpy_only
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"logit": [0, 0], "mask": [[1, 0], [0, 0]]}, r"mask must .* is all false at index \(1,\)"),
        ({"logit": [[0, 0], [-np.inf, 0]], "mask": [1, 0]}, r"have logit -inf at index \(1,\)"),
        ({"p": [[0.5, 0.5], [0, 1]], "mask": [1, 0]}, r"have p 0 at index \(1,\)"),
        ({"p": [0.5, 0.5], "mask": [[1, 0], [1, 2]]}, r"mask must hold .* at index \(1,\)"),
        ({"logit": [0, 0], "mask": [[1, 0], [0.5, 1]]}, r"mask must hold .* at index \(1,\)"),
        ({"logit": [[0, 0], [0, np.nan]], "mask": [1, 0]}, r"logit must hold .* at index \(1,\)"),
        ({"p": [[0.5, 0.5], [0.5, 0.7]], "mask": [1, 0]}, r"p must hold .* at index \(1,\)"),
    ],
)
def test_a_bad_row_raises_or_gives_nan(given, message, cpu):
    with pytest.raises(ValueError, match=message):
        D.Categorical(**given)
    dist = D.Categorical(**given, validate_args=False)
    for value in dist.log_prob(0), dist.log_prob(7), dist.entropy:
        assert np.isnan(value.array).tolist() == [False, True]
    assert dist.sample().array.tolist() == dist.mode.array.tolist() == [0, -1]


def test_a_mask_has_an_entry_for_each_class():
    with pytest.raises(ValueError, match=r"5 classes.*\(2, 1\)"):
        D.Categorical(logit=LOGITS, mask=[[True], [True]])


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.quick(when=lambda name: name == "logit")
def test_a_recorded_head_takes_a_new_mask_on_each_call(name):
    np.random.seed(0)
    head = DistributionHead(
        D.Categorical, **{name: [0.2] * 5}, in_size=2, initialW=chainer.initializers.Normal(1)
    )
    traced, h = [], np.float32([[1, 2], [0, -1]])

    def act(h, mask):
        traced.append(None)
        policy = head(h, mask=mask)
        action = policy.sample()
        return action, policy.log_prob(action), policy.entropy, policy.mode

    calls = [(h, np.array(rows, bool)) for rows in ([MASK, MASK], [~MASK, MASK], np.eye(2, 5))]
    recorded = check_like_eager(act, *calls, reached=head.params())
    assert in_python(recorded) == []
    count = len(traced)
    assert recorded(h, np.eye(2, 5, 3, bool))[0].array.tolist() == [3, 4]
    assert len(traced) == count
    with pytest.raises(ValueError, match="all false"):
        recorded(h, np.eye(2, 5, 4, bool))
    for dtype in (np.int8, np.float64) * (name == "p"):  # Gymnasium's are int8
        for shift in 0, 3:
            assert recorded(h, np.eye(2, 5, shift, dtype))[0].array.tolist() == [shift, shift + 1]


@numpy_only
def test_a_head_keeps_a_fixed_mask(cpu):
    head = DistributionHead(D.Categorical, logit=[0] * 5, mask=1.0 * MASK)
    policy = head(np.zeros((2, 3), np.float32))
    check_equivalent(policy.p, np.float32([MASK / 3] * 2))
    assert [name for name, _ in head.namedparams()] == ["/W_logit", "/raw_logit"]
