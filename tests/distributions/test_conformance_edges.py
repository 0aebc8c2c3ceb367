"""Bad parameters, data outside the support, and masks, for every family."""

import chainer
import numpy as np
import pytest

from chainprob.testing import check_equivalent

from support import host, slopes
from support.cases import Case, call, every_family
from support.grid import always_quick, quick_once_a_class
from support.rows import MOMENTS


def spoiled(family, name, value):
    case = Case(family, (3,))
    parameters = {
        key: np.broadcast_to(array, (3, *family.parameters[key].event_shape)).copy()
        for key, array in case.parameters.items()
    }
    parameters[name][1] = value
    return case, parameters


@every_family
@always_quick
def test_bad_parameters_are_named(family):
    for name, values in family.parameters.items():
        for bad in (values.bad, np.nan):
            with pytest.raises(ValueError, match=rf"^\w+: .*{name}.* must .* at index \(1,"):
                family.make(**spoiled(family, name, bad)[1])


@every_family
@always_quick
def test_unchecked_bad_parameters_give_nan_there_only(family):
    for name, values in family.parameters.items():
        case, parameters = spoiled(family, name, values.bad)
        dist, good = family.make(**parameters, validate_args=False), family.make(**case.parameters)
        for method in family.methods:
            value, expected = (host(call(d, method, case.data(method))) for d in (dist, good))
            if method not in MOMENTS:
                value, expected = value.swapaxes(0, 1), expected.swapaxes(0, 1)
            assert (value[1] == -1 if value.dtype.kind == "i" else np.isnan(value[1])).all(), method
            check_equivalent(value[::2], expected[::2], rtol=1e-12, name=method)
        x = host(dist.sample())[1]
        assert (x == -1 if x.dtype.kind == "i" else np.isnan(x)).all()


@every_family
def test_gpu_validates_only_on_request_or_in_debug_mode(family, gpu):
    name, values = next(iter(family.parameters.items()))
    case, parameters = spoiled(family, name, values.bad)
    parameters = {key: gpu.send(array) for key, array in parameters.items()}
    assert np.isnan(host(family.make(**parameters).log_prob(gpu.send(case.x)))[:, 1]).all()
    with pytest.raises(ValueError, match=name):
        family.make(**parameters, validate_args=True)
    with chainer.using_config("debug", True), pytest.raises(ValueError, match=name):
        family.make(**parameters)


@every_family
@always_quick
def test_outside_the_support(family):
    leaves = Case(family, (3,)).leaves()
    dist = family.make(**leaves)
    for point in family.outside:
        x = chainer.Variable(np.array(point, np.float64))
        log_prob = dist.log_prob(x)
        assert (host(log_prob) == -np.inf).all()
        assert (host(dist.prob(x)) == 0).all()
        assert not dist.domain.check(x).any()
        for gradient in slopes(log_prob, x, *leaves.values()):
            assert gradient is None or (gradient == 0).all()


@every_family
@quick_once_a_class
def test_tails_at_infinity(family):
    if "cdf" in family.lacks:
        return
    leaves = Case(family, (3,)).leaves()
    dist = family.make(**leaves)
    limits = {"cdf": (0, 1), "survival_function": (1, 0)}
    limits |= {"log_cdf": (-np.inf, 0), "log_survival_function": (0, -np.inf)}
    for method, ends in limits.items():
        for x, expected in zip((-np.inf, np.inf), ends, strict=True):
            value = getattr(dist, method)(x)
            assert (host(value) == expected).all(), method
            assert all(g is None or (g == 0).all() for g in slopes(value, *leaves.values())), method
    if "icdf" in family.methods:
        assert np.isnan(host(dist.icdf([[[-0.1]], [[1.1]]]))).all()


@every_family
def test_nan_data_gives_nan_and_a_zero_upstream_gradient_hides_it(family):
    case = Case(family, (3,))
    for method in [m for m in family.methods if m not in MOMENTS]:
        clean = case.data(method).astype(np.float64)
        dirty = clean.copy()
        dirty[0] = np.nan
        found = []
        for x in (dirty, clean):
            leaves = case.leaves()
            value = getattr(family.make(**leaves), method)(x)
            assert np.isnan(host(value)[0]).all() == (x is dirty), method
            upstream = np.arange(2).reshape(2, *[1] * (value.ndim - 1))
            found.append(slopes(value, *leaves.values(), upstream=upstream))
        check_equivalent(*found, rtol=1e-12, atol=1e-15, name=method)


@every_family
def test_counts_and_labels_get_no_gradient(family):
    case = Case(family, (3,))
    if case.discrete and not family.name.startswith(("Bernoulli", "OneHot")):  # these relax
        x = chainer.Variable(case.x.astype(np.float64))
        assert slopes(family.make(**case.leaves()).log_prob(x), x) == [None]
