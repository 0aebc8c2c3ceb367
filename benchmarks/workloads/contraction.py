"""A hidden Markov model written as one plated equation."""

import itertools
from typing import Any

import numpy as np

from workloads.base import Workload, normal

STEPS, STATES, SEQUENCES, CHANNELS = 50, 16, 32, 8

# Each sequence i has a chain of its own, and each step an observation for every channel j.
_STATES = [chr(ord("一") + t) for t in range(STEPS + 1)]
_TERMS = {"start": f"i{_STATES[0]}"}
for _t, (_before, _after) in enumerate(itertools.pairwise(_STATES)):
    _TERMS |= {f"move{_t}": f"i{_before}{_after}", f"seen{_t}": f"ij{_after}"}
_EQUATION = ",".join(_TERMS.values()) + "->"


def _inputs(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    sizes = {"i": SEQUENCES * n, "j": CHANNELS}
    return {
        name: normal(rng, *(sizes.get(letter, STATES) for letter in term))
        for name, term in _TERMS.items()
    }


def _ours(lib: Any, **tables: Any) -> Any:
    from chainprob.contraction import einsum

    return einsum(_EQUATION, *(tables[name] for name in _TERMS), plates="ij")


def _pyro(lib: Any, **tables: Any) -> Any:
    from pyro.ops.contract import einsum

    operands = (tables[name] for name in _TERMS)
    return einsum(_EQUATION, *operands, plates="ij", backend="pyro.ops.einsum.torch_log")[0]


WORKLOADS = [
    Workload(
        "plated_hmm",
        "Plated HMM einsum, 50 steps (Pyro)",
        _inputs,
        tuple(_TERMS),
        {"chainprob": _ours, "torch": _pyro},
        compiles=False,
    )
]
