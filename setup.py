"""Add Chainer and the start-up hook to the build. The metadata is in pyproject.toml.

Chainer cannot be an ordinary dependency: it is published only as an sdist, whose build fails with
the setuptools that pip would give it. docs/install.rst has the details.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Distribution, setup
from setuptools.errors import ExecError, OptionError

PIN_FILE = Path(__file__).resolve().parent / "bundled-chainer.txt"
BUNDLE_NAME = "_chainprob_chainer"  # chainprob_compat looks for the same name.
SWITCH = "CHAINPROB_BUNDLE_CHAINER"


def bundle_wanted() -> bool:
    value = os.environ.get(SWITCH) or "1"
    if value not in ("0", "1"):
        raise OptionError(f"{SWITCH} must be 0 or 1, not {value!r}")
    return value == "1"


def install_chainer(target: Path) -> None:
    """Build Chainer, unmodified, with this build's own setuptools."""
    command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check"]
    command += ["--no-deps", "--no-build-isolation", "--no-compile"]
    # Overrule "user" and "only-binary" in the user's pip configuration.
    command += ["--no-user", "--no-binary", "chainer"]
    command += ["--target", str(target), "--requirement", str(PIN_FILE)]
    # ChainerX is C++, and the wheel must stay pure Python.
    environment = os.environ | {"CHAINER_BUILD_CHAINERX": "0", "PIP_REQUIRE_VIRTUALENV": "0"}
    if subprocess.run(command, env=environment, check=False).returncode != 0:
        raise ExecError(
            "pip could not fetch or build Chainer 7.8.1; its output is above. With no network, "
            "set PIP_NO_INDEX=1 and point PIP_FIND_LINKS at a folder that holds "
            f"chainer-7.8.1.tar.gz. To leave Chainer out, set {SWITCH}=0."
        )
    # Without a file directly in this folder, "pip uninstall" would leave the folder behind.
    (target / "README.txt").write_text(
        "Chainer 7.8.1, unmodified, installed by chainprob.\n"
        "Its licence is in chainer-7.8.1.dist-info/licenses.\n",
        encoding="ascii",
    )


class InstallChainerAndHook(Command):
    """Runs as ``install_data``, which both ordinary and editable builds run in the wheel's tree."""

    description = "add Chainer and chainprob.pth"
    user_options: ClassVar = []

    def initialize_options(self) -> None:
        self.outputs: list[Path] = []

    def finalize_options(self) -> None:
        self.site = Path(self.get_finalized_command("install").install_lib)

    def run(self) -> None:
        bundle = self.site / BUNDLE_NAME
        shutil.rmtree(bundle, ignore_errors=True)  # An interrupted build may have left one.
        self.site.mkdir(parents=True, exist_ok=True)
        lines = ["import chainprob_compat"]
        if bundle_wanted():
            install_chainer(bundle)
            lines.insert(0, BUNDLE_NAME)
        hook = self.site / "chainprob.pth"
        hook.write_text("\n".join(lines) + "\n", encoding="ascii")
        self.outputs = [hook, *(path for path in bundle.rglob("*") if path.is_file())]

    def get_outputs(self) -> list[str]:
        return [str(path) for path in self.outputs]


class DistributionWithData(Distribution):
    """setuptools skips ``install_data`` unless the distribution says that it has data."""

    def has_data(self) -> bool:  # Asked by editable builds.
        return True

    def has_data_files(self) -> bool:  # Asked by the others.
        return True


setup(distclass=DistributionWithData, cmdclass={"install_data": InstallChainerAndHook})
