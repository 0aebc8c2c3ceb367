"""The compiled matrix product, against NumPy's in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainprob import kernels

steps = kernels.steps()
SIZES = st.sampled_from([1, 2, 5, 8, 13, 17, 33, 70])


def check_product(dtype, sizes, orders, register_bytes):
    count, rows, depth, columns = sizes
    rng = np.random.default_rng(0)

    def operand(shape, order):
        x = rng.normal(size=shape).astype(dtype)
        if order == "strided":
            return np.repeat(x, 2, -1)[:, ::-1, ::2]
        if order == "repeated":
            return np.broadcast_to(x[:1, :1], shape)
        return x if order == "rows" else x.swapaxes(1, 2).copy().swapaxes(1, 2)

    left, right = map(operand, [(count, rows, depth), (count, depth, columns)], orders)
    memory = np.full(count * rows * columns + 40, np.nan, dtype)
    arrays = left, right, memory[:-40].reshape(count, rows, columns)
    places = [steps.Place(i, 0, x.dtype, x.shape, x.strides) for i, x in enumerate(arrays, 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps.product, "register_bytes", lambda: register_bytes)
        batch = steps.Batch([steps.multiply(places)])
    batch.on(np.zeros(8))((batch.NEVER, *arrays))
    error = abs(arrays[2] - left.astype(float) @ right)
    assert (error <= depth * np.finfo(dtype).eps * (abs(left) @ abs(right))).all()
    assert np.isnan(memory[-40:]).all()


CASES = {
    "dtype": st.sampled_from(["float32", "float64"]),
    "sizes": st.tuples(st.integers(1, 2), SIZES, SIZES | st.sampled_from([257, 600]), SIZES),
    "orders": st.tuples(*[st.sampled_from(["columns", "rows", "strided", "repeated"])] * 2),
    "register_bytes": st.sampled_from([32, 64]),
}


@settings(max_examples=10)
@given(**CASES)
def test_a_few_sizes_and_layouts(dtype, sizes, orders, register_bytes):
    check_product(dtype, sizes, orders, register_bytes)


@pytest.mark.exhaustive
@settings(max_examples=200)
@given(**CASES)
def test_many_sizes_and_layouts(dtype, sizes, orders, register_bytes):
    check_product(dtype, sizes, orders, register_bytes)


def test_panels_are_shared_among_threads():
    check_product("float32", (1, 100, 300, 150), ("rows", "columns"), 32)
