"""The GPU report, rehearsed on the stand-in for CuPy."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[1] / "tools" / "gpu_report.py"
TESTS = """
import time
import pytest

@pytest.mark.exhaustive
@pytest.mark.parametrize("n", range(2))
def test_double_hangs(n):
    time.sleep(10**4 * {hangs})

def test_double_passes():
    pass

def test_double_fails():
    assert 1 + 1 == {answer}, "the card is wrong"
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tool is for Linux")


def report(tmp_path, *flags):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    run = subprocess.run(
        [sys.executable, TOOL, "--out", tmp_path / "out", *flags],
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    return run, (tmp_path / "out" / "report.md").read_text()


def rehearse(tmp_path, *flags, **blanks):
    (tmp_path / "test_card.py").write_text(TESTS.format(**blanks))
    flags = "--stand-in", "--workers", "1", "--only", "small", *flags
    return report(tmp_path, *flags, "--tests", tmp_path / "test_card.py")


def test_without_a_gpu_it_says_so(tmp_path):
    run, text = report(tmp_path)
    assert run.returncode == 2
    assert "no usable GPU, so nothing was run" in run.stdout
    assert "no usable GPU, so nothing was run" in text


@pytest.mark.exhaustive
def test_a_whole_run_names_the_card(tmp_path, double):
    run, text = rehearse(tmp_path, hangs=False, answer=2)
    assert run.returncode == 0, text
    assert text.startswith("# chainprob on the stand-in for CuPy (no GPU)")
    assert "Of 4 tests, 4 passed, 0 failed" in text
    assert float(text.split("| Normal log_prob, 256 |")[1].split("|")[0]) > 0


@pytest.mark.exhaustive
def test_a_hang_costs_only_the_tests_behind_it(tmp_path, double):
    run, text = rehearse(tmp_path, "--minutes", "1.5", hangs=True, answer=3)
    assert run.returncode == 1
    assert "Of 4 tests, 1 passed, 1 failed, 0 were skipped and 2 were not reached" in text
    assert "the card is wrong" in text
    assert "1 of 1 workloads were timed" in text
