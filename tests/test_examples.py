import re
import runpy
import sys
from pathlib import Path

import pytest

from chainprob.kernels import _numba_backend

VAE = str(Path(__file__).parents[1] / "examples" / "vae.py")


def train(monkeypatch, capsys, folder, *arguments):
    monkeypatch.setattr(sys, "argv", [VAE, "--epochs", "8", "--out", str(folder), *arguments])
    runpy.run_path(VAE, run_name="__main__")
    elbo, baseline = map(float, re.findall(r"(-[\d.]+) nats", capsys.readouterr().out))
    assert elbo > baseline + 2
    assert (folder / "vae.png").read_bytes().startswith(b"\x89PNG")


def test_the_vae_beats_its_baseline_on_the_compiled_kernel(monkeypatch, capsys, tmp_path):
    shapes, run = [], _numba_backend.run
    monkeypatch.setattr(_numba_backend, "run", lambda *args: shapes.append(args[3]) or run(*args))
    train(monkeypatch, capsys, tmp_path)
    assert shapes.count((8, 64, 64)) > 400


@pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_the_vae_on_a_gpu(gpu, monkeypatch, capsys, tmp_path):
    train(monkeypatch, capsys, tmp_path, "--device", "0")
