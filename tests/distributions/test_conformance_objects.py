"""Expanding, indexing, copying and following Parameters, for every family."""

import copy
import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest

import chainprob
import chainprob.distributions as D
from chainprob.testing import check_equivalent

from support import host, slopes
from support.cases import Case, call, every_family
from support.grid import always_quick
from support.rows import MOMENTS


def everything(dist, case):
    return {method: call(dist, method, case.data(method)) for method in case.family.methods}


@every_family
@always_quick
def test_expand(family):
    case = Case(family, (3,), (1, 1))
    dist = family.make(**case.parameters)
    wide = dist.expand((4, 3))
    assert type(wide) is type(dist)
    assert (wide.batch_shape, dist.batch_shape) == ((4, 3), (3,))
    narrow = everything(dist, case)
    for method, value in everything(wide, case).items():
        assert value.shape[0 if method in MOMENTS else 1] == 4
        check_equivalent(value, np.broadcast_to(host(narrow[method]), value.shape), name=method)
    x = host(wide.sample(60, np.random.default_rng(0)))
    assert (x[:, 0] != x[:, 1]).any() == np.ptp(x, axis=0).any()
    with pytest.raises(ValueError, match=r"\(3,\).*\(4,\)"):
        dist.expand(4)


@every_family
@pytest.mark.parametrize(
    "index",
    [1, (0, 2), (..., 1), (slice(None), [2, 2, 0]), (None, slice(1)), [True, False]],
    ids=str,
)
def test_indexing(family, index):
    case = Case(family, sample_shape=())
    leaves = case.leaves()
    dist = family.make(**leaves)
    part = dist[index]
    assert type(part) is type(dist)
    event = (slice(None),) * len(dist.event_shape)
    x = case.x[(*(index if isinstance(index, tuple) else (index,)), *event)]
    value, expected = part.log_prob(x), dist.log_prob(case.x)[index]
    assert part.batch_shape == expected.shape
    assert part.sample().shape == np.shape(x)
    check_equivalent(
        (value, slopes(value, *leaves.values())),
        (expected, slopes(expected, *leaves.values())),
        atol=1e-14,
    )


@every_family
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_a_used_distribution_copies(family, clone):
    case = Case(family)
    dist = family.make(**case.leaves())[::-1][::-1]
    expected = everything(dist, case), dist.params
    twin = clone(dist)
    check_equivalent((everything(twin, case), twin.params), expected, rtol=0)
    assert repr(twin) == repr(dist)
    assert repr(dist).startswith(f"{type(dist).__name__}(")


def trainable(case):
    link = chainer.Link()
    with link.init_scope():
        for name, array in case.parameters.items():
            setattr(link, name, chainer.Parameter(array.copy()))
    return link, case.family.make(**{name: getattr(link, name) for name in case.parameters})


def cached(dist):
    names = [n for n in dir(type(dist)) if not n.startswith("_")]
    kept = [n for n in names if isinstance(getattr(type(dist), n), chainprob.cached_property)]
    return {name: getattr(dist, name) for name in kept}


@every_family
def test_follows_optimizer_updates(family):
    case, target = Case(family), Case(family, seed=1)
    link, dist = trainable(case)
    views = dist, dist[:], dist.expand((2, 3))
    for view in views:
        everything(view, case), cached(view)
    for name, parameter in link.namedparams():
        parameter.grad = parameter.array - target.parameters[name[1:]]
    chainer.optimizers.SGD(lr=1).setup(link).update()
    fresh = family.make(**target.parameters)
    for view in views:
        check_equivalent(everything(view, target), everything(fresh, target), 1e-9, 1e-12)
    check_equivalent(cached(dist), cached(fresh), 1e-9, 1e-12)


@every_family
def test_follows_to_device(family, gpu):
    case = Case(family)
    link, dist = trainable(case)
    expected = dist.log_prob(case.x), cached(dist)
    link.to_device(gpu)
    found = dist.log_prob(gpu.send(case.x)), cached(dist)
    assert all(value.xp is gpu.xp for value in [found[0], dist.sample(), *found[1].values()])
    check_equivalent(found, expected, rtol=1e-10, atol=1e-12)


@every_family
def test_reading_without_backprop_loses_no_later_gradient(family):
    case = Case(family)

    def gradients(read_first):
        leaves = case.leaves()
        dist = family.make(**leaves)
        if read_first:
            with chainer.no_backprop_mode():
                everything(dist, case), cached(dist)
        values = [*everything(dist, case).values(), *cached(dist).values()]
        floats = [F.identity(v) for v in values if v.dtype.kind == "f"]
        return [slopes(value, *leaves.values()) for value in floats]

    check_equivalent(gradients(True), gradients(False), rtol=0)


@every_family
@always_quick
def test_rsample(family):
    case = Case(family)
    leaves = case.leaves()
    dist = family.make(**leaves)
    declared = not case.discrete if family.has_rsample is None else family.has_rsample
    assert dist.has_rsample == declared
    if isinstance(dist, D.Mixture | D.MixtureSameFamily):  # only rsample is pathwise
        assert not dist.sample().requires_grad
        assert all(np.any(g != 0) for g in slopes(dist.rsample(2), *leaves.values()))
    elif not dist.has_rsample:
        with pytest.raises(NotImplementedError, match="pathwise"):
            dist.rsample()
    else:
        x = dist.rsample(2, np.random.default_rng(0))
        check_equivalent(x, dist.sample(2, np.random.default_rng(0)), rtol=0)
        assert all(np.any(g != 0) for g in slopes(x * x, *leaves.values()))
