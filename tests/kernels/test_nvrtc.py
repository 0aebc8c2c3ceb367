"""Compile with NVRTC every CUDA kernel that the tests generate. It needs CuPy, but no GPU."""

import concurrent.futures
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.nvrtc
ROOT = Path(__file__).parents[2]


@pytest.fixture
def cupy():
    import cupy

    if hasattr(cupy, "IS_DOUBLE"):
        (pytest.fail if "CHAINPROB_REQUIRE_NVRTC" in os.environ else pytest.skip)("needs CuPy")
    return cupy


def compile_for_gpu(source):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90"])
    except nvrtc.NVRTCError:
        pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
    size = len(nvrtc.getCUBIN(program))
    nvrtc.destroyProgram(program)
    return size


def test_a_broken_kernel_is_noticed(cupy):
    with pytest.raises(pytest.fail.Exception, match="undefined"):
        compile_for_gpu('extern "C" __global__ void k(float* y) { *y = nonesuch; }')


def test_every_generated_kernel_compiles(cupy, tmp_path):
    environment = {"CHAINPROB_TEST_DOUBLE": "1", "CHAINPROB_TEST_CUDA_SOURCES": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "auto",
        "-k",
        "double",
        "-m",
        "not nvrtc",
    ]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout[-3000:]
    sources = [path.read_text() for path in tmp_path.glob("*.cu")]
    assert len(sources) > 100
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        assert all(pool.map(compile_for_gpu, sources))
    print(f"{len(sources)} kernels compiled")


def test_the_stand_in_offers_nothing_that_cupy_lacks(cupy):
    code = """
import cupy
from cupy import _array
print(*cupy.MIRRORED, *(f"ndarray.{name}" for name in _array.ATTRIBUTES + _array.METHODS))
print(*(f"random.{owner}{name}" for name in cupy.random.SAMPLERS for owner in ("", "Generator.")))
"""
    folder = ROOT / "tests" / "support" / "device_double"
    for name in subprocess.check_output(
        [sys.executable, "-c", code], cwd=folder, text=True
    ).split():
        owner = cupy
        for part in name.split("."):
            assert hasattr(owner, part), name
            owner = getattr(owner, part)
