"""The thread pool and the pool of buffers."""

import threading
import time

import numpy as np
import pytest

from chainprob.kernels import _buffers
from chainprob.kernels._llvm import threads

FLOAT32 = np.dtype("float32")


@pytest.mark.parametrize(("count", "parts"), [(1, 1), (100, 7), (5, 5)])
def test_each_item_is_done_once(count, parts):
    done = []
    threads.in_parts(lambda start, stop: done.extend(range(start, stop)), count, parts)
    assert sorted(done) == list(range(count))


@pytest.mark.skipif(threads.thread_count() < 2, reason="needs two threads")
def test_a_worker_wakes_for_each_job():
    meeting = threading.Barrier(2, timeout=60)
    for pause in 0, 0.1, 0:
        time.sleep(pause)
        threads.in_parts(lambda start, stop: meeting.wait(), 2, 2)
    assert not meeting.broken


def test_an_error_reaches_the_caller_and_leaves_the_pool_usable():
    with pytest.raises(ZeroDivisionError):
        threads.in_parts(lambda start, stop: 1 / (start - 3), 8, 8)
    done = []
    threads.in_parts(lambda *_: threads.in_parts(lambda *span: done.append(span), 2, 2), 3, 3)
    assert sorted(done) == [(0, 1)] * 3 + [(1, 2)] * 3


@pytest.mark.parametrize("keep", [lambda a: a, lambda a: a[5:9].T, memoryview, lambda a: a.flat])
def test_memory_is_reused_only_when_nothing_refers_to_it(keep):
    first = _buffers.empty((123_457,), FLOAT32)
    address, kept = first.ctypes.data, keep(first)
    del first
    second = _buffers.empty((123_457,), FLOAT32)
    assert second.ctypes.data != address
    del kept
    assert _buffers.empty((123_457,), FLOAT32).ctypes.data == address


def test_the_pool_is_bounded():
    for size in range(1, 60):
        _buffers.empty((size, 2**17), FLOAT32)
    assert sum(memory.nbytes for *_, memory in _buffers._blocks) < 1.01 * _buffers._MAX_BYTES


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"CHAINPROB": "3", "NUMBA": "5", "OMP": "7"}, 3),
        ({"NUMBA": "5", "OMP": "7"}, 5),
        ({"OMP": "7,2"}, 7),
        ({"NUMBA": "many", "OMP": "7"}, 7),
    ],
)
def test_the_environment_sets_the_count(monkeypatch, chosen, expected):
    for prefix in "CHAINPROB", "NUMBA", "OMP":
        monkeypatch.setenv(f"{prefix}_NUM_THREADS", chosen.get(prefix, ""))
    assert threads.thread_count.__wrapped__() == expected
    monkeypatch.setenv("CHAINPROB_NUM_THREADS", "0")
    with pytest.raises(ValueError, match="CHAINPROB_NUM_THREADS must be a positive whole number"):
        threads.thread_count.__wrapped__()
