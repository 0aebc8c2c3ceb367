"""Chooses the backends that tests run on. Where CuPy is absent, a strict double stands in."""

import gc
import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

TESTS = Path(__file__).parent
BUILD = TESTS.parent / "build" / "test-cache"

# Chainer looks for CuPy once, when it is imported.
USES_DOUBLE = "CHAINPROB_TEST_DOUBLE" in os.environ or importlib.util.find_spec("cupy") is None
if USES_DOUBLE:
    sys.path.insert(0, str(TESTS / "support" / "device_double"))
    os.makedirs(os.environ.setdefault("CHAINPROB_TEST_CUDA_DIR", f"{BUILD}/cuda"), exist_ok=True)
os.environ.setdefault("CHAINPROB_CACHE_DIR", str(BUILD))

# Test processes fill the cores already, and idle BLAS threads would spin against them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import chainprob  # noqa: E402, F401, I001
import chainer  # noqa: E402

from chainprob.kernels import _run  # noqa: E402

from support.grid import is_quick  # noqa: E402

settings.register_profile(
    "chainprob",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("chainprob")

# "specialised" gives small arrays the code that large ones get.
CPU = ["numpy", "compiled", "specialised"]
GPU = ["double", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not is_quick(item):
            item.add_marker(pytest.mark.exhaustive)
        # Keep a family's tests in one process, which then traces each of its formulas once.
        family = getattr(item, "callspec", None) and item.callspec.params.get("family")
        if name := getattr(family, "name", None):
            item.add_marker(pytest.mark.xdist_group(name.split("-")[0]))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the tests have imported


def _has_gpu():
    if USES_DOUBLE or not chainer.backends.cuda.available:
        return False
    try:
        return chainer.backends.cuda.cupy.cuda.runtime.getDeviceCount() > 0
    except RuntimeError:
        return False


def _use(name):
    if name == "gpu" and not _has_gpu():
        pytest.skip("needs CuPy and a CUDA device")
    if name == "double" and not (USES_DOUBLE and shutil.which("g++")):
        pytest.skip("the device double needs g++, and CuPy not to be installed")
    backend = {"numpy": "numpy", "compiled": "compiled", "specialised": "compiled"}.get(
        name, "auto"
    )
    with (
        chainer.using_config("chainprob_cpu_backend", backend),
        pytest.MonkeyPatch.context() as patch,
    ):
        if name == "specialised":
            patch.setattr(_run, "LARGE", 0)
        yield chainer.get_device({"double": "@cupy:1", "gpu": "@cupy:0"}.get(name, "@numpy"))
    if name == "double":
        chainer.backends.cuda.cupy._device.reset()


@pytest.fixture(params=CPU + GPU)
def device(request):
    """A Chainer device, with each backend in turn. ``device.send`` moves arrays to it."""
    yield from _use(request.param)


@pytest.fixture(params=CPU)
def cpu(request):
    yield from _use(request.param)


@pytest.fixture(params=GPU)
def gpu(request):
    yield from _use(request.param)


@pytest.fixture(params=["double"])
def double(request):
    """The device double alone: ``double.xp.counts`` records launches and syncs."""
    yield from _use(request.param)


@pytest.fixture
def ctrl_c_raises():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
