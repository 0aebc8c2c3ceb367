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
def cupy(monkeypatch):
    import cupy

    if hasattr(cupy, "IS_DOUBLE"):
        (pytest.fail if "CHAINPROB_REQUIRE_NVRTC" in os.environ else pytest.skip)("needs CuPy")
    # CuPy's choice of target is the one step of a compile that needs a driver.
    target = "-arch=sm_90", "cubin"
    monkeypatch.setattr(cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: target)
    return cupy


def compile_for_gpu(source):
    """By the very call that a GPU would make."""
    from cupy.cuda.compiler import CompileException

    from chainprob.kernels._cuda.machine_code import compile_for

    try:
        return compile_for("90", source)
    except CompileException as error:
        pytest.fail(f"{error}\n{source}")


def stop_at_ptx(cupy, monkeypatch):
    target = "-arch=compute_90", "ptx"
    monkeypatch.setattr(cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: target)


def test_a_broken_kernel_is_noticed(cupy):
    with pytest.raises(pytest.fail.Exception, match="undefined"):
        compile_for_gpu('extern "C" __global__ void k(float* y) { *y = nonesuch; }')


def test_kernels_keep_subnormals(cupy, monkeypatch):
    source = 'extern "C" __global__ void k(float* y) { *y = *y > 0 ? log(*y) : 0; }'
    stop_at_ptx(cupy, monkeypatch)
    flushing, _ = cupy.cuda.compiler.compile_using_nvrtc(source, ("-ftz=true",), "90")
    assert b".ftz" in flushing
    assert b".ftz" not in compile_for_gpu(source)


def generate_sources(folder):
    environment = {"CHAINPROB_TEST_DOUBLE": "1", "CHAINPROB_TEST_CUDA_SOURCES": str(folder)}
    command = [sys.executable, "-m", "pytest", *"-q -n auto -k double -m".split(), "not nvrtc"]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stdout[-3000:]
    return folder


def test_every_generated_kernel_compiles(cupy, tmp_path, monkeypatch):
    """CI names the folder in which its earlier runs of the same tests left their sources."""
    folder = Path(os.environ.get("CHAINPROB_TEST_CUDA_SOURCES") or generate_sources(tmp_path))
    sources = sorted((path.read_text() for path in folder.glob("*.cu")), key=len, reverse=True)
    assert len(sources) > 100
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        # Assembling takes twice as long as all that comes before it, and reads no source.
        assert all(pool.map(compile_for_gpu, sources[::10]))
        stop_at_ptx(cupy, monkeypatch)
        assert all(pool.map(compile_for_gpu, (s for i, s in enumerate(sources) if i % 10)))
    print(f"{len(sources)} kernels compiled")


def test_the_stand_in_offers_nothing_that_cupy_lacks(cupy):
    code = """
import cupy
from cupy import _array
print(*cupy.MIRRORED, *(f"ndarray.{name}" for name in _array.ATTRIBUTES + _array.METHODS))
print(*(f"random.{owner}{name}" for name in cupy.random.SAMPLERS for owner in ("", "Generator.")))
print("cuda.Module.load cuda.Module.get_function cuda.Device.compute_capability linalg.solve")
for part in "compiler", "nvrtc", "runtime":
    print(*(f"cuda.{part}.{name}" for name in vars(getattr(cupy.cuda, part))))
"""
    folder = ROOT / "tests" / "support" / "device_double"
    for name in subprocess.check_output(
        [sys.executable, "-c", code], cwd=folder, text=True
    ).split():
        owner = cupy
        for part in name.split("."):
            assert hasattr(owner, part), name
            owner = getattr(owner, part)
