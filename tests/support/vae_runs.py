"""Runs the VAE example, here or in other processes."""

import importlib.util
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

SCRIPT = Path(__file__).parents[2] / "examples" / "vae.py"
SNAPSHOT = "vae-snapshot.npz"


def _import_example():
    spec = importlib.util.spec_from_file_location("vae", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "path", [str(SCRIPT.parent), *sys.path]):
        spec.loader.exec_module(module)
    return module


vae = _import_example()
helper = vae._vae_run


def run(folder, *flags):
    with mock.patch.object(sys, "argv", ["vae.py", "--out", str(folder), *map(str, flags)]):
        vae.main()


def read_snapshot(folder):
    with np.load(folder / SNAPSHOT) as file:
        return dict(file)


def wait_for_snapshot(process, folder):
    while not (folder / SNAPSHOT).exists():
        assert process.poll() is None, "the run ended before its first snapshot"
        time.sleep(0.01)


def assert_same_snapshot(folder, other):
    """Weights, optimizer state and settings, bit for bit."""
    first, second = read_snapshot(folder), read_snapshot(other)
    assert {"model/decoder_output/W", "optimizer/decoder_output/W/m"} <= first.keys()
    np.testing.assert_equal(first, second)
