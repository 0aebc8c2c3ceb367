"""Values, gradients, samples and shapes, for every family on every backend."""

import os

import chainer
import numpy as np
import pytest

import chainprob
from chainprob.kernels import _run
from chainprob.testing import check_distribution, check_equivalent, check_grads, to_scalar

from support import host, slopes
from support.cases import Case, call, every_backend, every_family, example, families
from support.declared import has_kl_rule
from support.families import FAMILIES
from support.grid import KINDS, always_quick, quick_once_a_class
from support.rows import MOMENTS

TOLERANCE = {"float32": 1e-5, "float64": 1e-10}


def methods_to_run(family, device, *hardest):
    """Where each layout takes a while to compile, only what the other methods are built on.

    A real GPU gets every method, and so does the device double under ``make test-cuda``.
    """
    is_quick_double = hasattr(device.xp, "IS_DOUBLE") and "CHAINPROB_TEST_DOUBLE" not in os.environ
    if _run.LARGE and not is_quick_double:
        return family.methods
    return [method for method in hardest if method in family.methods]


def is_quick_value(family, dtype, device):
    pairs = ("numpy", "float32"), ("compiled", "float64")
    return family.name in KINDS or (device, dtype) in pairs


@every_family
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.quick(when=is_quick_value)
def test_values_match_scipy(family, dtype, device):
    case = Case(family)
    dist = family.make(**case.leaves(dtype, device))
    assert dist.xp is device.xp
    hardest = ("log_prob", "log_cdf", "icdf", "entropy") if dtype == "float32" else ("log_prob",)
    for method in methods_to_run(family, device, *hardest):
        data = case.data(method, dtype)
        value = call(dist, method, device.send(data))
        assert isinstance(value.array, device.xp.ndarray)
        assert value.dtype == dtype or (method == "mode" and value.dtype == np.int64)
        tolerance = TOLERANCE[dtype]
        check_equivalent(value, case.expected(method, data), tolerance, tolerance, name=method)


@every_family
@always_quick
def test_missing_methods_say_so(family):
    case = Case(family)
    for method in family.lacks:
        with pytest.raises(NotImplementedError, match=method):
            call(family.make(**case.parameters), method, case.data(method))


@every_family
@quick_once_a_class
def test_samples_and_gradients_of_one_member(family):
    check_distribution(example(family), samples=4000)


@every_family
def test_samples_and_two_orders_of_gradients(family):
    check_distribution(family.make(**Case(family, (2,)).parameters), order=2)


@every_family
def test_icdf_gradients(family):
    case = Case(family, (2,))
    if "icdf" in family.methods and not case.discrete:
        check_grads(lambda p, q: family.make(**p).icdf(q), case.parameters, case.q, order=2)


def _gradients(case, methods, device):
    """First derivatives of every method, and second ones of log_prob."""
    found = {}
    for method in methods:
        leaves, data = case.leaves(device=device), case.data(method)
        if data is not None:
            data = chainer.Variable(device.send(data))
        value = call(case.family.make(**leaves), method, data)
        if value.dtype.kind == "f":
            inputs = [*leaves.values(), *[data][: method not in MOMENTS]]
            weights = np.random.default_rng(0).normal(size=value.shape)
            found[method] = slopes(value, *inputs, upstream=weights)
        if method == "log_prob" and any(g is not None for g in found[method]):
            first = chainer.grad([to_scalar(value)], inputs, enable_double_backprop=True)
            found["second"] = slopes(to_scalar([g for g in first if g is not None]), *inputs)
    return found


@every_family
def test_every_backend_gives_the_gradients_checked_on_numpy(family, device):
    case, methods = Case(family), methods_to_run(family, device, "log_prob")
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = _gradients(case, methods, chainer.get_device("@numpy"))
    check_equivalent(_gradients(case, methods, device), expected, rtol=1e-9, atol=1e-11)


@every_family
def test_samples_on_every_backend_have_the_stated_entropy(family, device):
    case = Case(family, (2,))
    dist = family.make(**case.leaves(np.float32, device))
    x, log_prob = dist.sample_and_log_prob(4000, device.xp.random.default_rng(0))
    assert isinstance(x.array, device.xp.ndarray)
    assert x.dtype == (np.int64 if case.x.dtype.kind == "i" else np.float32)
    assert host(dist.domain.check(x)).all()
    reference = family.make(**case.parameters)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        theirs = host(reference.sample_and_log_prob(4000, np.random.default_rng(1))[1])
    error = np.hypot(host(log_prob).std(0), theirs.std(0)) / np.sqrt(4000)
    assert (abs(host(log_prob).mean(0, float) - theirs.mean(0)) <= 5 * error + 1e-5).all()


@every_family
def test_seeds_fix_the_draws(family, device):
    dist = family.make(**Case(family, (2,)).leaves(np.float32, device))

    def seeded(seed):
        device.xp.random.seed(seed)
        return host(dist.sample(50)), host(dist.sample(50, device.xp.random.default_rng(seed)))

    check_equivalent(seeded(1), seeded(1), rtol=0)
    if np.ptp(seeded(1)[0], axis=0).any():
        assert all((a != b).any() for a, b in zip(seeded(1), seeded(2), strict=True))


@every_family
@pytest.mark.parametrize(
    ("batch_shape", "sample_shape"), [((), ()), ((0,), (2,)), ((3,), (0,)), ((2, 1, 3), (2, 1))]
)
def test_shapes(family, batch_shape, sample_shape):
    case = Case(family, batch_shape, sample_shape)
    leaves = case.leaves()
    dist = family.make(**leaves)
    assert dist.batch_shape == batch_shape
    assert case.x.shape == sample_shape + batch_shape + dist.event_shape
    for method in family.methods:
        value = call(dist, method, case.data(method))
        lead = () if method in MOMENTS else sample_shape
        event = dist.event_shape if method in (*MOMENTS, "icdf") and method != "entropy" else ()
        assert isinstance(value.array, np.ndarray)
        assert value.shape == lead + batch_shape + event, method
        if value.dtype.kind == "f":
            for gradient, leaf in zip(
                slopes(value, *leaves.values()), leaves.values(), strict=True
            ):
                assert gradient is None or gradient.shape == leaf.shape


@every_backend
@pytest.mark.parametrize("batch_shape", [(), (0,)])
def test_scalar_and_empty_batches_on_every_backend(family, batch_shape, device):
    case = Case(family, batch_shape, ())

    def score(device):
        leaves = case.leaves(device=device)
        value = family.make(**leaves).log_prob(device.send(case.x))
        return value, slopes(value, *leaves.values())

    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = score(chainer.get_device("@numpy"))
    check_equivalent(score(device), expected, rtol=1e-10, atol=1e-12)


@every_backend
def test_float16_is_computed_in_float32(family, device):
    case = Case(family)
    x = case.x.astype(np.float32) if case.x.dtype.kind == "f" else case.x
    leaves = case.leaves(np.float16, device)
    dist = family.make(**leaves)
    value = dist.log_prob(device.send(x))
    wide = {name: chainer.Variable(host(v).astype(np.float64)) for name, v in leaves.items()}
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        exact = family.make(**wide).log_prob(x)
        expected = exact, slopes(exact, *wide.values())
    assert value.dtype == np.float16
    check_equivalent((value, slopes(value, *leaves.values())), expected, rtol=2e-3, atol=2e-3)
    assert np.isfinite(
        host(dist.sample_and_log_prob(200, device.xp.random.default_rng(0))[1])
    ).all()


@every_family
def test_nothing_waits_for_the_device(family, double):
    case = Case(family)
    leaves = case.leaves(device=double)
    methods = methods_to_run(family, double, "log_prob", "entropy")
    data = {"sample": 2} | {method: double.send(case.data(method)) for method in methods}
    double.xp.counts.clear()
    dist = family.make(**leaves)
    for value in [
        call(dist, method, x) for method, x in data.items() if method not in family.waits
    ]:
        if value.dtype.kind == "f":
            value.grad = double.xp.ones_like(value.array)
            value.backward()
    assert double.xp.counts["syncs"] == 0
    assert double.xp.counts["launches"] > 0


@families(f for f in FAMILIES if has_kl_rule(*[type(example(f))] * 2))
def test_kl_within_the_family_on_every_backend(family, device):
    def kl(device):
        p, q = Case(family).leaves(device=device), Case(family, (3,), seed=1).leaves(device=device)
        value = chainprob.kl_divergence(family.make(**p), family.make(**q))
        return value, slopes(value, *p.values(), *q.values())

    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = kl(chainer.get_device("@numpy"))
    assert expected[0].shape == (2, 3)
    check_equivalent(kl(device), expected, rtol=1e-9, atol=1e-11)
