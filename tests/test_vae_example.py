import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import special

import chainprob

from support import vae_runs
from support.recorded import in_python
from support.vae_runs import SNAPSHOT, helper, run, vae


def check_results(capsys, folder, margin):
    elbo, weighted, baseline = map(float, re.findall(r"(-[\d.]+) nats", capsys.readouterr().out))
    assert baseline + margin < elbo < weighted
    assert (folder / "vae.png").read_bytes().startswith(b"\x89PNG")


def test_beats_its_baseline_with_no_step_left_to_python(monkeypatch, capsys, tmp_path):
    steps, real = [], chainprob.jit_update
    monkeypatch.setattr(
        chainprob, "jit_update", lambda *args: steps.append(real(*args)) or steps[0]
    )
    run(tmp_path, "--epochs", 8)
    check_results(capsys, tmp_path, 2)
    log = json.loads((tmp_path / "log").read_text())
    assert [entry["epoch"] for entry in log] == list(range(1, 9))
    assert log[0]["validation/main/elbo"] < log[-1]["validation/main/elbo"]
    assert in_python(*steps) == []


@pytest.mark.parametrize(("latent", "bound"), [("discrete", "iwae"), ("relaxed", "elbo")])
@pytest.mark.exhaustive
def test_bits_beat_the_baseline(capsys, tmp_path, latent, bound):
    run(tmp_path, "--epochs", 10, "--latent", latent, "--bound", bound)
    check_results(capsys, tmp_path, 0.5)


@pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_on_a_gpu(gpu, capsys, tmp_path):
    run(tmp_path, "--epochs", 8, "--device", 0)
    check_results(capsys, tmp_path, 2)


@pytest.mark.parametrize("latent", ["discrete", "relaxed"])
def test_the_held_out_bound_of_bits_reaches_the_enumerated_likelihood(monkeypatch, latent):
    monkeypatch.setattr(vae, "BITS", 3)
    np.random.seed(0)
    model, images = vae.VAE(latent), helper.binary_digits()[1][:2]
    codes = np.float32(list(np.ndindex(2, 2, 2)))
    logit = model.decoder_output(np.maximum(model.decoder_hidden(codes).array, 0)).array
    given_code = images @ logit.T - np.logaddexp(0, logit).sum(axis=1)
    exact = np.mean(special.logsumexp(given_code, axis=1) - np.log(8))
    assert helper.held_out(model, images, "iwae", 5000) == pytest.approx(exact, abs=0.1)
    assert helper.held_out(model, images, "elbo", 5000) < exact - 0.2


@pytest.mark.exhaustive
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    killed, alone = tmp_path / "killed", tmp_path / "alone"
    command = [sys.executable, vae_runs.SCRIPT, "--out", killed, "--epochs", "9999", "--seed", "3"]
    with subprocess.Popen(command) as process:
        try:
            vae_runs.wait_for_snapshot(process, killed)
        finally:
            process.kill()
    epochs = vae_runs.read_snapshot(killed)["optimizer/epoch"] + 1
    run(killed, "--epochs", epochs, "--seed", 3, "--resume")
    run(alone, "--epochs", epochs, "--seed", 3)
    vae_runs.assert_same_snapshot(killed, alone)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(folder, "--epochs", 1)
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    shutil.copy(finished / SNAPSHOT, tmp_path)
    return tmp_path


def test_a_save_cut_short_leaves_the_last_snapshot(monkeypatch, finished, folder):
    def cut_short(file, **arrays):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", cut_short)
    with pytest.raises(KeyboardInterrupt):
        run(folder, "--epochs", 2, "--resume")
    vae_runs.assert_same_snapshot(folder, finished)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "with seed 0, not 1"),
        (["--bound", "iwae"], "with bound elbo, not iwae"),
        (["--latent", "discrete"], "with latent normal, not discrete"),
    ],
)
def test_refuses_the_snapshot_of_another_run(finished, folder, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(folder, "--resume", *flags)
    vae_runs.assert_same_snapshot(folder, finished)


def test_refuses_the_snapshot_of_another_model(monkeypatch, folder):
    monkeypatch.setattr(vae, "HIDDEN", 5)
    with pytest.raises(SystemExit, match=r"decoder_hidden/W is \(128, 8\), not \(5, 8\)"):
        run(folder, "--resume")


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:],
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content.replace(b"settings.npy", b"whatever.npy"),
    ],
    ids=["empty", "truncated", "one bit", "sent as text", "another archive"],
)
def test_refuses_a_damaged_snapshot(folder, damage):
    path = folder / SNAPSHOT
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SystemExit, match=f"{SNAPSHOT} is damaged"):
        run(folder, "--resume")


def test_refuses_a_snapshot_that_lacks_some_optimizer_state(folder):
    state = vae_runs.read_snapshot(folder)
    del state["optimizer/decoder_output/W/m"]
    np.savez(folder / SNAPSHOT, **state)
    with pytest.raises(SystemExit, match="lacks 'optimizer/decoder_output/W/m'"):
        run(folder, "--resume")


def test_says_when_there_is_no_snapshot(tmp_path):
    with pytest.raises(SystemExit, match=f"cannot read .*{SNAPSHOT}: No such file"):
        run(tmp_path, "--resume")


def test_says_what_distributed_training_needs(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(SystemExit):
        run(tmp_path, "--distributed")
    assert "needs the mpi extra" in capsys.readouterr().err
