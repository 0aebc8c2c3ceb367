"""Time the import, the README's example, and each kernel's first compile and later load."""

import doctest
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

IMPORT = """
import time
import chainer
start = time.perf_counter()
import chainprob.distributions
print(time.perf_counter() - start)
"""

# A call of these three makes one kernel ready, by compiling or loading it, unless it is already.
KERNELS = """
import json, time
import chainer, numpy as np
from chainprob.kernels._indexed import _llvm
from chainprob.kernels._llvm import general, launch
from contenders import CONTENDERS
from workloads import WORKLOADS

ready = set()

def timed(module, name, seconds):
    function = getattr(module, name)
    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        if result not in ready:
            seconds.append(time.perf_counter() - start)
            ready.add(result)
        return result
    setattr(module, name, wrapper)

found = {"formula kernels": [], "indexed loops": []}
timed(general, "_kernel", found["formula kernels"])
timed(launch, "_compile", found["formula kernels"])
timed(_llvm, "_compiled", found["indexed loops"])
for workload in WORKLOADS:
    inputs = workload.inputs(np.random.default_rng(0), 1)
    CONTENDERS["chainprob"].step_for(workload, inputs, chainer.get_device(-1))()
print(json.dumps(found))
"""


def in_new_process(code: str, cache: str) -> Any:
    # With bytecode, as pip installs it.
    environment = os.environ | {"CHAINPROB_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": f"{cache}/pyc"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent, env=environment))


def readme_seconds(cache: str) -> float:
    """The whole process, from Python's start to its exit."""
    readme = (Path(__file__).parents[1] / "README.rst").read_text()
    lines = [example.source for example in doctest.DocTestParser().get_examples(readme)]
    start = time.perf_counter()
    in_new_process("".join(lines) + "print(0)", cache)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        added = statistics.median(in_new_process(IMPORT, cache) for _ in range(7))
        print(f"import chainprob.distributions adds {1e3 * added:.0f} ms to import chainer")
        cold, *warm = (readme_seconds(cache) for _ in range(8))
        print(f"The README's example: {cold:.2f} s, and then {statistics.median(warm):.2f} s")
        shutil.rmtree(Path(cache, "kernels"))
        for title in "First compile", "Load from the cache":
            for kind, seconds in in_new_process(KERNELS, cache).items():
                usual, most = 1e3 * statistics.median(seconds), 1e3 * max(seconds)
                print(f"{title}, {len(seconds)} {kind}: median {usual:.0f} ms, most {most:.0f} ms")


if __name__ == "__main__":
    main()
