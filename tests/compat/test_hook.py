"""When the hook acts and what it leaves alone, each in a new interpreter."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import chainprob_compat

PACKAGE = Path(chainprob_compat.__file__).parent
# Finds Chainer, NumPy and chainprob_compat.
EVERYTHING = [
    folder
    for folder in [PACKAGE.parent, *filter(None, sys.path)]
    if "device_double" not in str(folder)
]

NEEDS_REPAIR = "chainer.functions.resize_images(numpy.ones((1, 1, 2, 2), 'f'), (3, 3))"


def run(code, path, *options):
    """Run code on just this path, with no .pth file read, and return what it printed."""
    prelude = f"import sys; sys.path += {[str(folder) for folder in path]}\n"
    result = subprocess.run(
        [sys.executable, "-ISB", "-Werror", *options, "-c", prelude + textwrap.dedent(code)],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.fixture
def site(tmp_path):
    """A folder that holds only chainprob_compat."""
    shutil.copytree(PACKAGE, tmp_path / "site" / "chainprob_compat")
    return tmp_path / "site"


def add_chainer(folder, label):
    (folder / "chainer").mkdir(parents=True)
    (folder / "chainer" / "__init__.py").write_text(f"label = {label!r}")


def test_start_up_imports_nothing_else():
    code = """
        import os  # As the site module does.
        before = set(sys.modules)
        import chainprob_compat
        print(*set(sys.modules) - before)
    """
    assert run(code, EVERYTHING) == "chainprob_compat"


def test_install_twice_changes_nothing(site):
    add_chainer(site / "_chainprob_chainer", "bundled")
    code = """
        import chainprob_compat
        before = sys.meta_path[:], sys.path[:]
        chainprob_compat.install()
        assert (sys.meta_path, sys.path) == before
    """
    run(code, [site])


@pytest.mark.exhaustive
def test_chainer_compiles_and_imports_with_no_warning(tmp_path):
    code = "import chainprob_compat, chainermn, chainerx, chainer.testing.doctest_helper"
    # An empty bytecode cache, since syntax warnings come only when a file is compiled.
    run(code, EVERYTHING, "-X", f"pycache_prefix={tmp_path}")


@pytest.mark.parametrize("pkg_resources", ["", "sys.modules['pkg_resources'] = object()"])
def test_what_is_lent_is_taken_back(pkg_resources):
    code = f"""
        import numpy
        {pkg_resources}
        def state():
            return vars(numpy).get("sctypes"), numpy.meshgrid, sys.modules.get("pkg_resources")
        before = state()
        import chainprob_compat, chainer.testing.doctest_helper
        assert all(old is new for old, new in zip(before, state()))
        assert "float" not in vars(numpy)
    """
    run(code, EVERYTHING)


def test_repairs_a_chainer_imported_before_the_hook():
    code = f"""
        import types, numpy
        # Let it import unrepaired, as it does with old NumPy and setuptools.
        sys.modules["chainer._environment_check"] = types.SimpleNamespace(check=lambda: None)
        numpy.sctypes = {{"int": []}}
        import chainer
        try:
            {NEEDS_REPAIR}
        except (AttributeError, FutureWarning):
            print("broken")
        import chainprob_compat
        print({NEEDS_REPAIR}.shape)
    """
    assert run(code, EVERYTHING) == "broken\n(1, 1, 3, 3)"


def test_recovers_from_a_failed_import_of_chainer():
    code = f"""
        import numpy
        sys.modules["chainer._environment_check"] = None  # Fail with any NumPy.
        try:
            import chainer
        except (AttributeError, ImportError):
            print("broken")
        import chainprob_compat, chainer
        print({NEEDS_REPAIR}.shape)
    """
    assert run(code, EVERYTHING) == "broken\n(1, 1, 3, 3)"


@pytest.mark.parametrize(("version", "warned"), [("13.6.0", "1"), ("14.2.0", "0")])
def test_cudnn_advice_is_given_only_where_cupy_can_have_cudnn(version, warned):
    code = f"""
        import warnings
        from unittest import mock
        for name in (
            "cupy", "cupy.cuda", "cupy._util", "cupyx", "cupyx.scipy", "cupyx.scipy.linalg",
            "cupyx.scipy.special",
        ):
            sys.modules[name] = mock.MagicMock(__version__={version!r})
        sys.modules["cupy"].ndarray = type("ndarray", (), {{}})
        sys.modules["cupy.cuda"].Device = type("Device", (), {{}})
        sys.modules["cupy.cudnn"] = sys.modules["cupy.cuda.cudnn"] = None
        import chainprob_compat
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import chainer
            chainer.backends.cuda.check_cuda_available()
        print(sum("cuDNN" in str(warning.message) for warning in caught))
    """
    assert run(code, EVERYTHING) == warned


WHICH_CHAINER = """
    import chainprob_compat
    chainprob_compat.require_chainer()
    import chainer
    print(chainer.label)
"""


def test_finds_the_bundled_chainer_with_no_pth_file(site):
    add_chainer(site / "_chainprob_chainer", "bundled")
    assert run(WHICH_CHAINER, [site]) == "bundled"


def test_prefers_the_users_own_chainer(site, tmp_path):
    add_chainer(site / "_chainprob_chainer", "bundled")
    add_chainer(tmp_path / "own", "own")
    assert run(WHICH_CHAINER, [site, tmp_path / "own"]) == "own"


@pytest.mark.parametrize("stray_folder", ["unrelated", "chainer"])
def test_says_what_to_install_when_there_is_no_chainer(site, stray_folder):
    (site / stray_folder).mkdir()
    code = """
        import chainprob_compat
        try:
            chainprob_compat.require_chainer()
        except ImportError as error:
            print(error)
    """
    assert "pip install --no-build-isolation chainer==7.8.1" in run(code, [site])
