"""How parameters and data are read."""

import contextlib

import chainer
import numpy as np
import pytest

import chainprob.distributions as D
import chainprob.transforms as T
from chainprob import functions
from chainprob._chainer_internals import new_variable
from chainprob.testing import check_equivalent

from support import leaf, slopes


@pytest.mark.parametrize(
    ("loc", "scale", "dtype"),
    [
        (0, [1.0], np.float32),
        (np.zeros(1), 0.1, np.float64),
        (np.zeros(1, np.float16), np.sqrt(2), np.float16),
        (np.float64(0), 1, np.float64),
        (np.arange(2), np.ones(2), np.float64),
        (np.arange(2), True, np.float32),
    ],
)
def test_results_take_the_parameters_dtype(loc, scale, dtype):
    dist = D.Normal(loc, scale)
    results = dist.loc, dist.scale, dist.sample(), dist.log_prob(np.zeros(1)), dist.entropy
    assert {result.dtype for result in results} == {np.dtype(dtype)}


def test_numbers_follow_chainers_dtype_with_all_their_digits():
    with chainer.using_config("dtype", np.dtype("float64")):
        assert D.Normal(0.1, 1).mean.item() == 0.1


def test_data_gets_a_gradient_in_its_own_dtype():
    x = leaf([2], np.float64)
    (gradient,) = slopes(D.Normal(0, 1).log_prob(x), x)
    assert (gradient.dtype, gradient) == (np.float64, -2)


def test_the_same_variable_twice():
    v = leaf([2.0], float)
    check_equivalent(slopes(D.Normal(v, v).log_prob(v), v), [np.array([-0.5])])


def test_a_list_is_copied_and_an_array_is_shared():
    loc, scale = np.zeros(1), [1.0]
    dist = D.Normal(loc, scale)
    scale[0] = 5
    assert dist.loc.array is loc
    assert dist.scale.item() == 1


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (
            lambda: D.Normal(np.zeros(1), np.ones(1, "f")),
            TypeError,
            "loc is float64 but scale is f",
        ),
        (lambda: D.Normal([0, 0], [1, 1, 1], validate_args=False), ValueError, r"loc \(2,\), sc"),
        (lambda: D.Normal([0, 0], 1).log_prob([1, 1, 1]), ValueError, r"loc \(2,\).*x \(3,\)"),
        (lambda: D.Normal(0, [[1], [-2]]), ValueError, r"Normal: scale .*positive.* -2.*\(1, 0\)"),
        (lambda: D.Normal([leaf(0)], 1), TypeError, "stack"),
        (lambda: D.Normal(chainer.Parameter(), 1), ValueError, "no array"),
        (lambda: D.Normal(0, 1).sample(-1), ValueError, "sample_shape must not be negative"),
        (lambda: D.Normal(0, 1).sample(2.0), TypeError, "sample_shape must be an int"),
        (lambda: D.Normal(0, 1).sample(rng=0), TypeError, "Generator"),
        (lambda: D.Normal([0, 0], 1)[2], IndexError, r"batch shape \(2,\)"),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_large_array_is_validated_too():
    scale = np.ones(200_000, np.float32)
    scale[-1] = np.nan
    with pytest.raises(ValueError, match=r"nan at index \(199999,\)"):
        D.Normal(0, scale)


BAD = {
    "family": lambda one, **options: D.Normal(0, -one, **options),
    "matrix family": lambda one, **options: D.MultivariateNormal(one, -one[None], **options),
    "wrapper": lambda one, **options: D.ZeroInflated(D.Poisson(one), p=2, **options),
    "transform": lambda one, **options: T.Affine(one, 0, **options),
    "transformed": lambda one, **options: D.TransformedDistribution(
        D.Uniform(-one, one), T.Exp().inv, **options
    ),
    "function": lambda one, **options: functions.cholesky(-one[None], **options),
}


@pytest.mark.parametrize("build", BAD.values(), ids=BAD)
@pytest.mark.parametrize("default", [None, False, True])
@pytest.mark.parametrize("given", [None, False, True])
def test_the_config_sets_the_default_of_validate_args(device, build, default, given):
    checks = next((x for x in (given, default) if x is not None), device.xp is np)
    expected = (
        pytest.raises(ValueError, match=r"must|is a map of") if checks else contextlib.nullcontext()
    )
    with chainer.using_config("chainprob_validate_args", default), expected:
        build(device.send(np.ones(1, "f")), validate_args=given)


def test_a_bad_default_of_validate_args_is_named():
    config = chainer.using_config("chainprob_validate_args", "false")
    with config, pytest.raises(ValueError, match="must be True, False or None, not 'false'"):
        D.Normal(0, 1)


def test_devices(gpu):
    on_gpu = gpu.send(np.ones(2, "f"))
    assert D.Normal(on_gpu, [1, 2]).sample().xp is gpu.xp
    assert D.Normal(0, 1).log_prob(on_gpu).xp is gpu.xp
    with pytest.raises(TypeError, match=r"loc is on @cupy:. but scale is on @numpy"):
        D.Normal(on_gpu, np.ones(2, "f"))
    with pytest.raises(TypeError, match=r"loc is on @cupy:. but x is on @numpy"):
        D.Normal(on_gpu, 1).log_prob(np.ones(2))
    with pytest.raises(TypeError, match=r"NumPy Generator.*@cupy:."):
        D.Normal(on_gpu, 1).sample(rng=np.random.default_rng(0))


def test_the_quick_variable_has_every_field_of_chainers():
    array = np.zeros(3)
    quick, usual = new_variable(array, True), chainer.Variable(array)
    assert vars(quick).keys() == vars(usual).keys()
    assert vars(quick.node) | {"_variable": None} == vars(usual.node) | {"_variable": None}
    assert quick.node.get_variable() is quick
