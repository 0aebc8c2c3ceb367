"""A detached distribution gives the same answers, with no gradient, and never changes again."""

import functools
import pickle
import threading
import types

import chainer
import chainer.functions as F
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import chainprob
import chainprob.distributions as D
import chainprob.links as L
import chainprob.transforms as T

from support import host, leaf, slopes
from support.cases import Case, every_family
from support.grid import always_quick
from support.recorded import check_like_eager, in_python


@every_family
@always_quick
def test_every_family(family):
    case = Case(family)
    leaves = case.leaves()
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        d = family.make(**leaves)[::-1]
        x, old = case.x[:, ::-1], d.detach()
        expected = host(d.log_prob(x))
        for value in leaves.values():
            value.array[...] = np.nan
        score = old.log_prob(x)
    assert (type(old), old.batch_shape, score.requires_grad) == (type(d), d.batch_shape, False)
    assert_array_equal(host(score), expected)


class Shifted(chainprob.Distribution):
    """Keeps its network in each of the places that users do."""

    batch_shape = event_shape = ()

    def __init__(self, network):
        self.module, self.lock, self.itself = np, threading.Lock(), [self]
        self.network, self.tables = network, (stats.norm([0, 1]), sparse.eye(2).tocsr())

    def log_prob(self, x):
        return -((x - F.sum(self.network(np.ones((1, 2), "f")))) ** 2)


class Box:
    def __init__(self, link):
        self.layers = {"only": (types.SimpleNamespace(link=link),)}

    def __call__(self, x):
        return self.layers["only"][0].link(x)


def linear_model(hold):
    link = chainer.links.Linear(2, 1)
    network = hold(link)
    return link, lambda: Shifted(network), np.float32([0.5, 2])


def flow_model():
    flow = L.Flow(2, [L.SplineCoupling(2, 4, context_size=1), L.MaskedAutoregressive(2, 4)])
    return flow, lambda: flow(np.ones((3, 1), "f"))[1:], np.float32([0.5, 2])


def on_parameter(make):
    link = chainer.Link()
    with link.init_scope():
        link.w = chainer.Parameter(np.float32([0.5, 1]))
    return link, lambda: make(link.w), np.float32([0.5, 2])


MODELS = {
    "link": lambda: linear_model(lambda link: link),
    "method": lambda: linear_model(lambda link: link.forward),
    "closure": lambda: linear_model(lambda link: lambda x: -link(x)),
    "partial": lambda: linear_model(lambda link: functools.partial(link, n_batch_axes=1)),
    "object": lambda: linear_model(Box),
    "sequential": lambda: linear_model(lambda link: chainer.Sequential(link, lambda x: 2 * x)),
    "recorded": lambda: linear_model(chainprob.jit),
    "flow": flow_model,
    "view of a parameter": lambda: on_parameter(lambda w: D.Normal(F.reshape(w, (2, 1)), 1)),
    "transform": lambda: on_parameter(
        lambda w: D.TransformedDistribution(D.Normal(0, 1), T.Affine(w, w))
    ),
    "wrappers": lambda: on_parameter(
        lambda w: D.Independent(D.Masked(D.Censored(D.Normal(w, 1), -w), [1, 1]), 1)
    ),
    "Chainer's": lambda: on_parameter(
        lambda w: D.Independent(chainer.distributions.Normal(w, log_scale=w), 0)[::-1]
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_old_policy_does_not_follow_the_optimizer(name):
    link, policy, x = MODELS[name]()
    optimizer = chainer.optimizers.SGD(0.05).setup(link)
    old, before = policy().detach(), host(policy().log_prob(x))
    for _ in range(2):
        optimizer.update(lambda: -F.sum(policy().log_prob(x)))
    assert not np.allclose(host(policy().log_prob(x)), before)
    old.clear_cache()
    assert_array_equal(host(old.log_prob(x)), before)
    assert not old.log_prob(x).requires_grad
    assert slopes(old.log_prob(data := leaf(x)), data)[0][1] != 0


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("link", "transform") else pytest.param(name, marks=pytest.mark.exhaustive)
        for name in MODELS
    ],
)
def test_a_recording_detaches_the_parameters_of_each_call(name):
    link, policy, x = MODELS[name]()

    def ratio(x):
        d = policy()
        return F.exp(d.log_prob(x) - d.detach().log_prob(x)), d.detach().log_prob(x)

    def calls():
        for _ in range(3):
            for parameter in link.params():
                parameter.array += 0.0625
            yield (x,)

    recorded = check_like_eager(ratio, calls=calls(), reached=link.params())
    assert not in_python(recorded)


def test_an_old_policy_can_be_an_argument_of_a_recorded_step():
    link, policy, _ = on_parameter(lambda w: D.Normal(w, 1))
    optimizer = chainer.optimizers.SGD(1).setup(link)
    step = chainprob.jit_update(
        optimizer, lambda old: F.sum(chainprob.kl_divergence(old, policy()) - policy().mean)
    )
    for _ in range(2):
        old = policy().detach()
        start = host(old.mean).copy()
        for _ in range(3):
            step(old)
        assert_allclose(link.w.array, start + 1)


def test_the_divergence_from_an_old_policy_under_a_constant_map():
    loc, size = leaf([0, 1]), np.float32([2, 3])
    d = D.TransformedDistribution(D.Normal(loc, 1), [T.Tanh(), T.Affine(0, size)])
    old = d.detach()
    loc.array += 1
    assert_allclose(slopes(chainprob.kl_divergence(old, d), loc)[0], [1, 1])


def test_a_detached_flow_pickles():
    _, policy, x = flow_model()
    old = pickle.loads(pickle.dumps(policy().detach()))
    assert_array_equal(host(old.log_prob(x)), host(policy().log_prob(x)))


def test_on_a_gpu(gpu):
    loc = leaf([0, 1], "f", gpu)
    old = D.ZeroInflated(D.Normal(loc, 1), 0.5).detach()
    with chainer.using_device(gpu):
        loc.array += 1
    assert (old.xp, host(old.mean).tolist()) == (gpu.xp, [0, 0.5])
