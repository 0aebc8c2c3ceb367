"""Runs each example as a script, the slow ones shortened, and checks what it prints.

The figures here come from scikit-learn, statsmodels and hmmlearn. The VAE has a file of its own.
"""

import re
import runpy
import sys
from pathlib import Path

import chainer
import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[1] / "examples"
GPU = pytest.param("gpu", marks=pytest.mark.gpu)

everywhere = pytest.mark.parametrize("device", ["numpy", "double", GPU], indirect=True)
# The double cannot run Chainer's own kernels for Adam and Linear.
on_real_devices = pytest.mark.parametrize("device", ["numpy", GPU], indirect=True)


class Results(dict):
    """For each label, the printed result and its reference."""

    def __init__(self, text):
        rows = re.findall(r"^(.+): (\S+)  \(.+: (\S+)\)$", text, re.MULTILINE)
        super().__init__((label, (float(ours), float(theirs))) for label, ours, theirs in rows)
        self.text = text

    def assert_agree(self, label, tolerance, known=None):
        ours, theirs = self[label]
        assert ours == pytest.approx(theirs, abs=tolerance), label
        if known is not None:
            assert ours == pytest.approx(known, abs=tolerance), label


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, device, *flags):
        script, out = str(EXAMPLES / f"{name}.py"), tmp_path / "new" / "folder"
        argv = [script, "--device", device.name, "--out", out, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        with chainer.using_config("chainprob_cpu_backend", "auto"):
            runpy.run_path(script, run_name="__main__")
        assert imread(out / f"{name}.png").std() > 0.05  # not blank
        return Results(capsys.readouterr().out)

    return run


@everywhere
def test_gaussian_process(run, device):
    results = run("gaussian_process", device)
    results.assert_agree("log-likelihood", 1e-5, -174.401356)
    results.assert_agree("held-out RMSE", 2e-4)
    results.assert_agree("share inside the band", 0.02, 0.95)


@everywhere
def test_factor_analysis(run, device):
    results = run("factor_analysis", device)
    results.assert_agree("log-likelihood", 1e-5, -2747.191052)
    results.assert_agree("mean noise variance", 2e-4)


@everywhere
def test_nile_regimes(run, device):
    results = run("nile_regimes", device)
    results.assert_agree("log-likelihood", 1e-5, -629.804456)
    results.assert_agree("first year of low flow", 0, 1871 + 28)
    first, last = map(int, re.search(r"change in (\d+)-(\d+)", results.text).groups())
    assert 1895 < first < 1899 <= last < 1903


@everywhere
def test_nile_level(run, device):
    results = run("nile_level", device)
    results.assert_agree("log-likelihood", 1e-5, -641.585578)
    results.assert_agree("observation variance", 0.2, 15099.7)
    results.assert_agree("level variance", 0.2, 1468.5)
    results.assert_agree("first smoothed level", 1e-3, 1111.2184)
    results.assert_agree("last filtered level", 1e-3, 798.3866)


@on_real_devices
@pytest.mark.exhaustive
def test_co2_forecast(run, device):
    results = run("co2_forecast", device)
    ours, theirs = results["log-likelihood"]
    assert theirs - 1e-6 <= ours <= theirs + 1e-2
    for label in "rise a year at the end", "last forecast", "its standard deviation":
        results.assert_agree(label, 5e-3)
    results.assert_agree("spread of the innovations", 5e-3)


@pytest.mark.exhaustive
@everywhere
def test_return_levels(run, device):
    results = run("return_levels", device)
    results.assert_agree("log-likelihood", 1e-5, -69.804524)
    for name, known in {"loc": 25.9437, "scale": 0.6288, "concentration": 0.0497}.items():
        results.assert_agree(name, 2e-4, known)
    results.assert_agree("100-year level", 2e-3, 29.194)
    results.assert_agree("its standard error", 2e-3, 0.791)
    results.assert_agree("lower end of its profile interval", 2e-3, 28.236)
    results.assert_agree("upper end of its profile interval", 2e-3, 32.236)


@everywhere
def test_bayesian_network(run, device):
    results = run("bayesian_network", device)
    results.assert_agree("P(findings)", 2e-9)
    for disease in "tuberculosis", "cancer", "bronchitis":
        results.assert_agree(f"P({disease} | findings)", 2e-9)
        results.assert_agree(f"share of draws with {disease}", 0.02)  # 4 standard errors
    ours, listed = re.findall(r"(?:likeliest case|by enumeration): (.+)", results.text)
    assert ours == listed


@on_real_devices
@pytest.mark.exhaustive
def test_count_regression(run, device):
    results = run("count_regression", device, "--steps", 150)
    results.assert_agree("log-likelihood at the mean", 1, -43383.662077)
    results.assert_agree("dispersion mean", 0.01, 1.292953)
    names = [label.removesuffix(" stddev") for label in results if label.endswith(" stddev")]
    assert len(names) == 11
    for name in names:
        stddev, standard_error = results[f"{name} stddev"]
        assert 2 / 3 < stddev / standard_error < 3 / 2, name
        results.assert_agree(f"{name} mean", standard_error / 2)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings(r"ignore:nuts. \d of 8000 draws ended")  # a few, on some processors
def test_hierarchical_regression(run):
    results = run("hierarchical_regression", chainer.get_device("@numpy"))
    results.assert_agree("elasticity", 0.03)
    results.assert_agree("its uncertainty", 0.02)
    results.assert_agree("noise", 0.01)
    results.assert_agree("share inside the 90% band", 0.05)


@on_real_devices
@pytest.mark.exhaustive
def test_flow(run, device):
    # Both start near -4.3, a standard normal's score. The flow needs longer to take a clear lead.
    results = run("flow", device, "--steps", 150)
    results.assert_agree("held-out log-likelihood, mixture", 0.15)
    results.assert_agree("held-out log-likelihood, flow", 0.15)


@on_real_devices
@pytest.mark.exhaustive
def test_policy_gradient(run, device):
    mean_return, threshold = run("policy_gradient", device, "--updates", 20)["mean return"]
    assert mean_return >= threshold == 475


@pytest.mark.exhaustive
def test_soft_actor_critic(run):
    results = run("soft_actor_critic", chainer.get_device("@numpy"), "--rounds", 9)
    ours, by_physics = results["mean return"]
    assert by_physics > -170
    assert ours > -450  # a random torque gets about -1200


@pytest.mark.exhaustive
def test_the_seed_fixes_a_run(run):
    cpu = chainer.get_device("@numpy")
    first, again, other = (
        run("policy_gradient", cpu, "--updates", 2, "--seed", seed) for seed in (1, 1, 2)
    )
    assert first.text == again.text != other.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--updates", 0], "--updates must be at least 1"),
        (["--seed", -1], "--seed must be from 0"),
        (["--device", "tpu"], "cannot use device tpu"),
        (["--out", __file__], "as the picture's folder"),
    ],
)
def test_bad_flags_are_named(run, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run("policy_gradient", chainer.get_device("@numpy"), *flags)
    assert message in capsys.readouterr().err


def test_every_example_has_a_test_and_a_place_in_the_gallery():
    gallery = (EXAMPLES.parent / "docs" / "examples.rst").read_text()
    for name in (path.stem for path in EXAMPLES.glob("[!_]*.py")):
        assert name == "vae" or f"test_{name}" in globals()
        assert f"examples/{name}.py" in gallery
