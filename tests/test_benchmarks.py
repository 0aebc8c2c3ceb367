"""The benchmark's steps, which are run here but never timed."""

import gc
import importlib
import tracemalloc
from pathlib import Path

import chainer
import numpy as np
import pytest

from chainprob.testing import check_equivalent


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize("key", ["bernoulli", "normal", "normal_kl", "Gamma", "mixture", "small"])
def test_a_step_waits_for_the_device_once_and_agrees_with_the_cpu(benchmark_module, key, double):
    (workload,) = (w for w in benchmark_module("workloads").WORKLOADS if w.key == key)
    inputs = {k: x[:300] for k, x in workload.inputs(np.random.default_rng(0), 1).items()}
    ours = benchmark_module("contenders").CONTENDERS["chainprob"]
    step = ours.step_for(workload, inputs, double)
    double.xp.counts.clear()
    found = step()
    assert double.xp.counts["syncs"] == 1
    check_equivalent(found, ours.step_for(workload, inputs, chainer.get_device(-1))(), 1e-4, 1e-4)


@pytest.mark.parametrize("key", ["normal", "categorical", "gamma_sample", "mixture", "mvn_batched"])
@pytest.mark.exhaustive
def test_a_step_frees_its_arrays_without_the_collector(benchmark_module, key):
    (workload,) = (w for w in benchmark_module("workloads").WORKLOADS if w.key == key)
    inputs = workload.inputs(np.random.default_rng(0), 1)
    ours = benchmark_module("contenders").CONTENDERS["chainprob"]
    step = ours.step_for(workload, inputs, chainer.get_device(-1))
    step()  # compiles
    gc.disable()
    tracemalloc.start()
    try:
        step()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert left < 0.02 * peak
