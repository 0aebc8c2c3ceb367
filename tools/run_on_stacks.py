"""Run the core tests on the oldest supported stack and on the newest, where Python has them.

Each stack has a virtual environment in this folder. Other arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

# The Python versions to try in turn, and the lowest versions that pyproject.toml allows.
FLOORS = ["numpy==1.26.*", "scipy==1.11.*", "llvmlite==0.45.*", "opt_einsum==3.3.*"]
FLOORS += ["nutpie==0.15.2", "arviz==0.20.*"]
STACKS = {"oldest": (["3.10"], FLOORS), "newest": (["3.15", "3.14", "3.13"], [])}

# Each layer and each compiler, without the catalogue's breadth.
CORE = """
compat kernels links released test_cache.py test_flatten.py test_kl_table.py test_parameters.py
test_user_classes.py contraction/test_factor_graph.py distributions/test_bernoulli.py
distributions/test_categorical.py distributions/test_conformance_objects.py
distributions/test_hard_cases.py distributions/test_multivariate_normal.py
jit/test_calls.py jit/test_chainer_functions.py jit/test_escapes.py jit/test_update.py
infer/test_nuts.py infer/test_nuts_faults.py
""".split()

VERSIONS = "import numpy, sys; print('Python', sys.version.split()[0], 'NumPy', numpy.__version__)"


def find_python(version: str) -> str | None:
    """An interpreter on the path or under pyenv. A pyenv shim may exist and still not run."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for python in filter(None, found):
        probe = subprocess.run([python, "-c", "import ensurepip"], capture_output=True, check=False)
        if probe.returncode == 0:
            return str(python)
    return None


def main() -> None:
    for name, (versions, pins) in STACKS.items():
        base = next(filter(None, map(find_python, versions)), None)
        if base is None:
            print(f"Skipping the {name} stack: no Python {' or '.join(versions)} is installed")
            continue
        folder = CHECKOUT / f".venv-{name}"
        python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        tests = [f"tests/{path}" for path in CORE]
        for command in (
            [base, "-m", "venv", folder],
            [python, "-m", "pip", "install", "--quiet", "--editable", ".[test]", *pins],
            [python, "-c", VERSIONS],
            [python, "-m", "pytest", "-q", "-n", "auto", *tests, *sys.argv[1:]],
        ):
            if status := subprocess.run(command, cwd=CHECKOUT, check=False).returncode:
                raise SystemExit(f"The {name} stack failed with status {status}")


if __name__ == "__main__":
    main()
