"""What the benchmark times: the same model, written once for each library.

Each function takes the library's namespace, then the inputs, and returns an array. The harness
negates its mean, and differentiates by every input in ``wrt``.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Workload:
    key: str
    title: str
    inputs: Callable[[np.random.Generator, int], dict[str, np.ndarray]]
    """Takes a generator and a size multiplier."""
    wrt: tuple[str, ...]
    models: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """By library: chainprob, chainer, torch, jax. A library left out cannot run the workload."""
    compiles: bool = True
    """Whether to try torch.compile, which would unroll a loop over time."""
    random: bool = False
    """Whether results are draws, so that only their averages can agree."""
    gpu_scale: int = 64
    """The size multiplier that fills a GPU."""
    gpu_inputs: Callable[[np.random.Generator, int], dict[str, np.ndarray]] | None = None
    """For a recursion, which fills a GPU with more sequences rather than longer ones."""

    def inputs_on(self, device: Any, scale: int | None) -> dict[str, np.ndarray]:
        """Host arrays, of the size that suits ``device`` unless there is a ``scale``."""
        make, usual = self.inputs, 1
        if device.xp is not np:
            make, usual = self.gpu_inputs or make, self.gpu_scale
        return make(np.random.default_rng(0), scale or usual)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32)


def positive(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.uniform(0.5, 2, shape).astype(np.float32)


def everywhere(model: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(("chainprob", "chainer", "torch", "jax"), model)
