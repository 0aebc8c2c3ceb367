"""Results must not depend on how an array is laid out or who owns it, for every family."""

import gc

import chainer
import numpy as np
import pandas as pd
import pytest

from chainprob.testing import check_equivalent

from support import host, slopes
from support.cases import Case, call, every_backend, every_family, on_backends


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


VIEWS = {
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "read-only": read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "frombuffer": unaligned,
    "dlpack": lambda array: np.from_dlpack(array.copy()),
}


def outcome(case, view, methods):
    """Values and gradients, with every input and upstream gradient seen through ``view``."""
    found = {}
    for method in methods:
        leaves = {name: chainer.Variable(view(array)) for name, array in case.parameters.items()}
        data = case.data(method)
        value = call(case.family.make(**leaves), method, None if data is None else view(data))
        found[method] = [host(value).copy()]
        if value.dtype.kind == "f":
            weights = view(np.random.default_rng(0).normal(size=value.shape))
            gc.collect(0)  # by now only the graph holds the borrowed buffers
            upstream = chainer.Variable(weights if weights.dtype.isnative else weights.astype("d"))
            found[method] += chainer.grad([value], list(leaves.values()), [upstream])
    return found


@every_family
def test_any_layout_gives_the_contiguous_answer(family, tmp_path):
    case = Case(family)
    expected = outcome(case, np.copy, family.methods)
    for name, view in {**VIEWS, "memory-mapped": lambda array: mapped(array, tmp_path)}.items():
        check_equivalent(outcome(case, view, family.methods), expected, 1e-11, 1e-13, name=name)


@every_backend
def test_compiled_kernels_read_any_layout(family, device):
    case = Case(family)
    with chainer.using_config("chainprob_cpu_backend", "numpy"):
        expected = outcome(case, np.copy, ["log_prob"])

    def backwards(array):
        return device.send(np.flip(array).copy())[(slice(None, None, -1),) * array.ndim]

    for view in [backwards, *[unaligned, VIEWS["byte-swapped"]] * (device.xp is np)]:
        check_equivalent(outcome(case, view, ["log_prob"]), expected, 1e-10, 1e-12)


@on_backends("compiled", "specialised")
def test_stride_zero_views(family, device):
    case = Case(family, (3,), ())

    def score(repeat):
        leaves = {
            name: chainer.Variable(repeat(array, family.parameters[name].event_shape))
            for name, array in case.parameters.items()
        }
        value = family.make(**leaves).log_prob(repeat(case.x, case.x.shape[1:]))
        return value, slopes(value, *leaves.values())

    def repeated(array, event_shape):
        return np.broadcast_to(array, (5, 3, *event_shape))

    check_equivalent(score(repeated), score(lambda *args: repeated(*args).copy()), 1e-10, 1e-12)


@every_family
def test_results_share_no_memory_with_inputs_or_each_other(family):
    case = Case(family, sample_shape=())
    dist = family.make(**case.parameters)
    inputs = [*case.parameters.values(), case.x, case.q]
    for method in family.methods:
        first, second = (host(call(dist, method, case.data(method))) for _ in range(2))
        assert not any(np.shares_memory(first, other) for other in [*inputs, second]), method


@every_family
def test_lists_pandas_and_numpy_scalars_are_data(family):
    case = Case(family, (), (3,))
    dist = family.make(**case.parameters)
    expected = dist.log_prob(case.x)
    check_equivalent(dist.log_prob(case.x.tolist()), expected, rtol=0)
    check_equivalent(dist.log_prob(case.x[0]), expected[0], rtol=1e-12)
    if case.x.ndim <= 2:
        table = pd.Series(case.x) if case.x.ndim == 1 else pd.DataFrame(case.x)
        check_equivalent(dist.log_prob(table), expected, rtol=1e-12)
        check_equivalent(dist.log_prob(table.convert_dtypes()), expected, rtol=1e-12)


@every_family
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (np.ma.array, "masked"),
        (lambda array: [np.ma.array(row) for row in array], "masked"),
        (lambda array: chainer.Variable(np.ma.array(array)), "masked"),
        (lambda array: array + 0j, "complex"),
        (lambda array: array.astype(str).tolist(), "strings"),
        (lambda array: [[1.0, 0.0], [1.0]], "ragged"),
        (lambda array: [None, 1.0], "NoneType"),
    ],
)
def test_what_would_be_misread_is_refused(family, spoil, message):
    case = Case(family)
    with pytest.raises((TypeError, ValueError), match=f"x .*{message}"):
        family.make(**case.parameters).log_prob(spoil(case.x))
    name, array = next(iter(case.parameters.items()))
    with pytest.raises((TypeError, ValueError), match=f"{name} .*{message}"):
        family.make(**{**case.parameters, name: spoil(array)})


@every_family
def test_debug_mode_never_lets_a_write_corrupt_a_gradient(family):
    case, other = Case(family), Case(family, seed=1)

    def gradients(overwritten):
        leaves, x = case.leaves(), case.x.copy()
        with chainer.using_config("debug", True):
            value = family.make(**leaves).log_prob(x)
            if overwritten == "x":
                x[...] = other.x
            elif overwritten:
                leaves[overwritten].array[...] = other.parameters[overwritten]
            return slopes(value, *leaves.values())

    for name in ["x", *case.parameters]:
        try:
            found = gradients(name)
        except RuntimeError as error:
            found = str(error)
        if isinstance(found, str):
            # Censored's bounds are the points at which its base's tails are read.
            is_point = family.name == "Censored" and name in ("low", "high")
            assert f"({'x' if is_point else name}) was overwritten in place" in found
        else:  # the node kept a copy, or did not need this input
            check_equivalent(found, gradients(None), rtol=0)
