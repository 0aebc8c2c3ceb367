"""Install chainprob as a user would, by each named route, and check that it works.

Each route gets a new virtual environment and a copy of the working tree, both in a temporary
folder. It imports chainer and chainprob in both orders with warnings as errors, runs a copy of the
VAE example, and uninstalls. Only the standard library and git are needed to run this.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BIN = "Scripts" if os.name == "nt" else "bin"

# Runs after the two imports, and prints where Chainer was found.
PROBE = """
import importlib.metadata, pathlib
import chainer.testing, chainermn, chainerx, numpy

assert chainer.__version__ == "7.8.1", chainer.__version__
chainer.functions.resize_images(numpy.ones((1, 1, 2, 2), "f"), (3, 3))  # Fails unless repaired.
assert pathlib.Path(chainprob.__file__).with_name("py.typed").is_file(), "no py.typed"
licences = [path for path in importlib.metadata.files("chainer") if path.name == "LICENSE"]
assert any("Preferred Networks" in path.read_text() for path in licences), "no Chainer licence"
print(chainer.__file__)
"""

EXAMPLE_REQUIREMENTS = """
import importlib.metadata
for requirement in importlib.metadata.requires("chainprob"):
    if 'extra == "examples"' in requirement:
        print(requirement.partition(";")[0])
"""

VERSIONS = """
import numpy, platform
print(f"Python {platform.python_version()}, NumPy {numpy.__version__}")
"""


class CheckFailed(Exception):
    """A route does not work."""


class Sandbox:
    """One route's folder: a copy of the project, a virtual environment, and a place to work in."""

    def __init__(self, root: Path, python: str, numpy: str | None) -> None:
        self.root = root
        self.source = root / "source"
        self.work = root / "work"
        self.python = root / "venv" / BIN / "python"
        self.pins = [f"numpy=={numpy}.*"] if numpy else []
        # Nothing may leak in from the checkout, and bytecode is written as it is for a user.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "CHAINPROB_", "GIT_")) and name != "VIRTUAL_ENV"
        }
        self.work.mkdir()
        self._copy_source()
        self.run(python, "-m", "venv", root / "venv")

    def _copy_source(self) -> None:
        command = ["git", "-C", CHECKOUT, "ls-files", "-z", "-co", "--exclude-standard"]
        for name in self.run(*command).stdout.split("\0"):
            if (CHECKOUT / name).is_file():
                (self.source / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / name, self.source / name)

    def run(self, *command: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        words = [str(word) for word in command]
        result = subprocess.run(
            words, cwd=self.work, env=self.environment, capture_output=True, text=True, check=False
        )
        if check and result.returncode != 0:
            raise CheckFailed(f"$ {shlex.join(words)}\n{result.stdout}{result.stderr}")
        return result

    def install(self, *arguments: str | Path) -> None:
        self.run(self.python, "-m", "pip", "install", *arguments, *self.pins)

    def tool(self, name: str) -> list[str | Path]:
        """Install a tool apart from the environment under test, and return its command."""
        python = self.root / "tools" / BIN / "python"
        self.run(self.python, "-m", "venv", self.root / "tools")
        self.run(python, "-m", "pip", "install", name)
        return [python, "-m", name]


def install_chainer_by_hand(box: Sandbox) -> None:
    box.install("setuptools>=77,<81")
    box.install("--no-build-isolation", "chainer==7.8.1")


def from_folder(box: Sandbox) -> None:
    box.install(box.source)


def editable(box: Sandbox) -> None:
    box.install("--editable", box.source)


def from_wheel(box: Sandbox) -> None:
    # With neither --sdist nor --wheel, build makes the wheel from the sdist.
    box.run(*box.tool("build"), "--outdir", box.root / "dist", box.source)
    (wheel,) = (box.root / "dist").glob("*.whl")
    if not wheel.name.endswith("-py3-none-any.whl"):
        raise CheckFailed(f"{wheel.name} is not pure Python")
    box.install(wheel)


def from_git(box: Sandbox) -> None:
    git = ["git", "-C", box.source, "-c", "user.name=check", "-c", "user.email=check@example.org"]
    box.run(*git, "init")
    box.run(*git, "add", ".")
    box.run(*git, "commit", "--no-gpg-sign", "--message", "Copy the working tree")
    box.install(f"git+{box.source.as_uri()}")


def with_uv(box: Sandbox) -> None:
    box.run(*box.tool("uv"), "pip", "install", "--python", box.python, box.source, *box.pins)


def beside_own_chainer(box: Sandbox) -> None:
    install_chainer_by_hand(box)
    box.install(box.source)


def unbundled(box: Sandbox) -> None:
    box.environment["CHAINPROB_BUNDLE_CHAINER"] = "0"
    box.install(box.source)
    result = box.run(box.python, "-c", "import chainprob", check=False)
    if "pip install --no-build-isolation chainer==7.8.1" not in result.stderr:
        raise CheckFailed(f"import chainprob did not say what to install:\n{result.stderr}")
    install_chainer_by_hand(box)


ROUTES: dict[str, Callable[[Sandbox], None]] = {
    "folder": from_folder,
    "editable": editable,
    "wheel": from_wheel,
    "git": from_git,
    "uv": with_uv,
    "own-chainer": beside_own_chainer,
    "unbundled": unbundled,
}
ROUTES_WITH_OWN_CHAINER = {"own-chainer", "unbundled"}


def check_imports(box: Sandbox, bundled: bool) -> None:
    for imports in ("import chainer, chainprob", "import chainprob, chainer"):
        result = box.run(box.python, "-W", "error", "-c", imports + PROBE)
        if result.stderr:
            raise CheckFailed(f"{imports} printed:\n{result.stderr}")
        if ("_chainprob_chainer" in result.stdout) != bundled:
            raise CheckFailed(f"{imports} found the wrong Chainer: {result.stdout}")
    box.run(box.python, "-m", "pip", "check")


def check_example(box: Sandbox, arguments: list[str]) -> None:
    # Installed only now, so that the extra cannot hide a requirement missing from a plain install.
    box.install(*box.run(box.python, "-c", EXAMPLE_REQUIREMENTS).stdout.splitlines())
    for script in (box.source / "examples").glob("*.py"):
        shutil.copy(script, box.work)
    box.run(box.python, "vae.py", *arguments)


def check_uninstall(box: Sandbox) -> None:
    box.run(box.python, "-m", "pip", "uninstall", "--yes", "chainprob")
    left = [str(path) for path in (box.root / "venv").rglob("*chainprob*")]
    if left:
        raise CheckFailed("uninstalling left:\n" + "\n".join(left))


def check_route(route: str, options: argparse.Namespace) -> str:
    """Raise :class:`CheckFailed`, or return the versions that the route was checked with."""
    with tempfile.TemporaryDirectory(prefix="check-install-") as folder:
        box = Sandbox(Path(folder), options.python, options.numpy)
        ROUTES[route](box)
        check_imports(box, bundled=route not in ROUTES_WITH_OWN_CHAINER)
        if not options.skip_example:
            check_example(box, shlex.split(options.example_args))
        check_uninstall(box)
        return box.run(box.python, "-c", VERSIONS).stdout.strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", help=f"any of {', '.join(ROUTES)} (default: all)")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--numpy", help="a NumPy version such as 1.26 (default: the newest)")
    parser.add_argument("--skip-example", action="store_true", help="do not run the VAE")
    parser.add_argument("--example-args", default="", help='as in --example-args="--epochs 2"')
    options = parser.parse_args()
    if unknown := [route for route in options.routes if route not in ROUTES]:
        parser.error(f"unknown route {unknown[0]!r}: choose from {', '.join(ROUTES)}")
    if (python := shutil.which(options.python)) is None:
        parser.error(f"no interpreter {options.python!r}")
    options.python = os.path.abspath(python)

    failures = 0
    for route in options.routes or ROUTES:
        start = time.monotonic()
        try:
            versions = check_route(route, options)
        except CheckFailed as error:
            failures += 1
            print(f"{route}: FAILED\n{error}", flush=True)
        else:
            print(f"{route}: ok ({versions}, {time.monotonic() - start:.0f} s)", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
