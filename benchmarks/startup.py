"""Time the import, and each kernel's first compile and its load in a new process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

IMPORT = """
import time
import chainer
start = time.perf_counter()
import chainprob.distributions
print(time.perf_counter() - start)
"""

# Each call of these three makes one kernel ready, by compiling or loading it.
KERNELS = """
import json, time
import chainer, numpy as np
from chainprob.kernels import _numba_cache
from chainprob.kernels._indexed import _llvm
from chainprob.kernels._llvm import launch
from contenders import CONTENDERS
from workloads import WORKLOADS

def timed(module, name, seconds):
    function = getattr(module, name)
    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        seconds.append(time.perf_counter() - start)
        return result
    setattr(module, name, wrapper)

found = {"formula kernels": [], "indexed loops": [], "Numba loops": []}
timed(launch, "_compile", found["formula kernels"])
timed(_llvm, "_compiled", found["indexed loops"])
timed(_numba_cache, "compiled", found["Numba loops"])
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


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        added = statistics.median(in_new_process(IMPORT, cache) for _ in range(7))
        print(f"import chainprob.distributions adds {1e3 * added:.0f} ms to import chainer")
        for title in "First compile", "Load from the cache":
            for kind, seconds in in_new_process(KERNELS, cache).items():
                usual, most = 1e3 * statistics.median(seconds), 1e3 * max(seconds)
                print(f"{title}, {len(seconds)} {kind}: median {usual:.0f} ms, most {most:.0f} ms")


if __name__ == "__main__":
    main()
