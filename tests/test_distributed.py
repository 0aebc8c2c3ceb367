"""Two MPI ranks on this machine. Launching them is slow, so all the checks share one test."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from support import two_ranks, vae_runs

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="needs the mpiexec of PyPI's mpich")

# The launcher talks over loopback, and the ranks through shared memory.
LOCAL = {"HYDRA_IFACE": "lo0" if sys.platform == "darwin" else "lo", "UCX_TLS": "self,sm"}
EXAMPLE = [sys.executable, vae_runs.SCRIPT, "--distributed"]


@contextmanager
def mpiexec(*command):
    environment = os.environ | LOCAL | {"PYTHONPATH": str(Path(__file__).parent)}
    environment["MPIEXEC_TIMEOUT"] = "300"  # A deadlock must not hang the suite.
    with subprocess.Popen([MPIEXEC, "-n", "2", *map(str, command)], env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_until_a_rank_is_killed(folder):
    """Returns the number of epochs in the snapshot."""
    note_pid = ["sh", "-c", 'echo $$ > "$0/pid$PMI_RANK"; exec "$@"', folder]
    with mpiexec(*note_pid, *EXAMPLE, "--out", folder, "--epochs", 9999) as process:
        vae_runs.wait_for_snapshot(process, folder)
        os.kill(int((folder / "pid1").read_text()), signal.SIGKILL)
        assert process.wait() != 0
    return int(vae_runs.read_snapshot(folder)["optimizer/epoch"])


def check_gradients_equal_those_of_one_process(ranks):
    for case in two_ranks.CASES:
        for name, expected in two_ranks.one_step(*case).items():
            first, second = (rank["steps"][case][name] for rank in ranks)
            np.testing.assert_array_equal(first, second)
            scale = np.abs(expected).max()
            assert scale > 0
            np.testing.assert_allclose(first, expected, rtol=0, atol=1e-5 * scale, err_msg=name)


def check_ranks_split_the_images_and_have_their_own_noise(ranks):
    for (first, _), (second, _) in zip(*(rank["seen"] for rank in ranks), strict=True):
        np.testing.assert_array_equal(first.sum(axis=0) + second.sum(axis=0), np.ones(64))
    noises = [noise for rank in ranks for _, noise in rank["seen"]]
    np.testing.assert_allclose(np.corrcoef(noises), np.eye(4), atol=0.04)


def check_strided_and_read_only_arrays_are_exchanged(ranks):
    of_rank_0 = np.arange(6).reshape(2, 3).T
    for rank in ranks:
        np.testing.assert_equal(rank["awkward"], (of_rank_0, 2 * of_rank_0 + 10, [1.5, 1.5]))


def check_a_bad_snapshot_stops_every_rank(ranks, folder):
    missing, mismatched = ranks[0]["refusals"]
    assert "No such file" in missing
    assert "with seed 0, not 1" in mismatched
    assert ranks[1]["refusals"] == (1, 1)
    with pytest.raises(SystemExit, match="with ranks 2, not 1"):
        vae_runs.run(folder, "--resume")


@pytest.mark.exhaustive
def test_two_ranks(tmp_path):
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    killed.mkdir()
    epochs = run_until_a_rank_is_killed(killed) + 2
    with mpiexec(*EXAMPLE, "--out", killed, "--epochs", epochs, "--resume") as process:
        assert process.wait() == 0
    with mpiexec(sys.executable, "-m", "mpi4py", two_ranks.__file__, alone, epochs) as process:
        assert process.wait() == 0
    vae_runs.assert_same_snapshot(killed, alone)

    ranks = [pickle.loads((alone / f"rank{rank}.pickle").read_bytes()) for rank in (0, 1)]
    check_gradients_equal_those_of_one_process(ranks)
    check_ranks_split_the_images_and_have_their_own_noise(ranks)
    check_strided_and_read_only_arrays_are_exchanged(ranks)
    check_a_bad_snapshot_stops_every_rank(ranks, alone)
