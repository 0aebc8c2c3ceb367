"""Turn a workload into a function that returns its value and gradients, for each contender."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np

import chainprob

from workloads import Workload

Inputs = dict[str, np.ndarray]
Step = Callable[[], tuple[Any, list[Any]]]


def _on_chainer(lib: Any, model: Callable[..., Any], inputs: Inputs, wrt: tuple[str, ...]) -> Step:
    def step() -> tuple[Any, list[Any]]:
        leaves = {name: chainer.Variable(inputs[name]) for name in wrt}
        value = model(lib, **{**inputs, **leaves})
        F.sum(value).backward()
        return value.array, [leaf.grad for leaf in leaves.values()]

    return step


def _on_torch(
    model: Callable[..., Any], inputs: Inputs, wrt: tuple[str, ...], *, compiled: bool
) -> Step:
    import torch

    torch.distributions.Distribution.set_default_validate_args(False)
    lib = SimpleNamespace(D=torch.distributions, kl=torch.distributions.kl_divergence, xp=torch)
    tensors = {name: torch.from_numpy(x).requires_grad_(name in wrt) for name, x in inputs.items()}

    def forward(**named: Any) -> Any:
        value = model(lib, **named)
        return value, value.sum()

    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward)

    def step() -> tuple[Any, list[Any]]:
        value, total = forward(**tensors)
        return value.detach(), list(torch.autograd.grad(total, [tensors[name] for name in wrt]))

    return step


def _on_jax(model: Callable[..., Any], inputs: Inputs, wrt: tuple[str, ...]) -> Step:
    import jax
    import numpyro.distributions

    numpyro.enable_validation(False)
    D = numpyro.distributions
    lib = SimpleNamespace(D=D, kl=D.kl_divergence, xp=jax.numpy)
    leaves = [jax.numpy.asarray(inputs[name]) for name in wrt]
    data = {name: jax.numpy.asarray(x) for name, x in inputs.items() if name not in wrt}

    def forward(leaves: list[Any], data: dict[str, Any]) -> Any:
        value = model(lib, **dict(zip(wrt, leaves, strict=True)), **data)
        return value.sum(), value

    gradient = jax.jit(jax.grad(forward, has_aux=True))

    def step() -> tuple[Any, list[Any]]:
        gradients, value = jax.block_until_ready(gradient(leaves, data))
        return value, gradients

    return step


class Contender(NamedTuple):
    library: str
    prepare: Callable[..., Step]
    unrolls: bool = False

    def step_for(self, workload: Workload, inputs: Inputs) -> Step | None:
        model = workload.models.get(self.library)
        if model is None or (self.unrolls and not workload.compiles):
            return None
        return self.prepare(model, inputs, workload.wrt)


_OURS = SimpleNamespace(D=chainprob.distributions, kl=chainprob.kl_divergence)
_CHAINERS = SimpleNamespace(D=chainer.distributions, kl=chainer.kl_divergence)

CONTENDERS = {
    "chainprob": Contender("chainprob", functools.partial(_on_chainer, _OURS)),
    "Chainer": Contender("chainer", functools.partial(_on_chainer, _CHAINERS)),
    "PyTorch": Contender("torch", functools.partial(_on_torch, compiled=False)),
    "torch.compile": Contender("torch", functools.partial(_on_torch, compiled=True), unrolls=True),
    "JAX": Contender("jax", _on_jax),
}
