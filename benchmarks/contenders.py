"""Turn a workload into a function that returns a loss and its gradients, for each contender.

The loss is a negated mean, because an upstream gradient of exactly 1 would spare some of the work.
On a GPU each such step waits for the device before it returns, so the clock can be read.
"""

import functools
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np

import chainprob

from workloads import Workload

Inputs = dict[str, np.ndarray]
Model = Callable[..., Any]
Step = Callable[[], tuple[Any, list[Any]]]


def wait_for(device: Any) -> None:
    if device.xp is not np:
        device.device.synchronize()


def to_host(array: Any) -> np.ndarray:
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def _on_chainer(lib: Any, model: Model, inputs: Inputs, wrt: tuple[str, ...], device: Any) -> Step:
    inputs = {name: device.send(x) for name, x in inputs.items()}

    def step() -> tuple[Any, list[Any]]:
        leaves = {name: chainer.Variable(inputs[name]) for name in wrt}
        loss = -F.mean(model(lib, **{**inputs, **leaves}))
        loss.backward()
        wait_for(device)
        return loss.array, [leaf.grad for leaf in leaves.values()]

    return step


def _recorded(model: Model, inputs: Inputs, wrt: tuple[str, ...], device: Any) -> Step:
    def loss(leaves: list[Any], data: Inputs) -> chainer.Variable:
        return -F.mean(model(_OURS, **dict(zip(wrt, leaves, strict=True)), **data))

    data = {name: x for name, x in inputs.items() if name not in wrt}
    return functools.partial(chainprob.jit_value_and_grad(loss), [inputs[k] for k in wrt], data)


def _on_torch(
    model: Model, inputs: Inputs, wrt: tuple[str, ...], device: Any, *, compiled: bool
) -> Step:
    import torch

    torch.distributions.Distribution.set_default_validate_args(False)
    lib = SimpleNamespace(D=torch.distributions, kl=torch.distributions.kl_divergence, xp=torch)
    place = "cpu" if device.xp is np else f"cuda:{device.device.id}"
    tensors = {
        name: torch.from_numpy(x).to(place).requires_grad_(name in wrt)
        for name, x in inputs.items()
    }

    def forward(**named: Any) -> Any:
        return -model(lib, **named).mean()

    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward)

    def step() -> tuple[Any, list[Any]]:
        loss = forward(**tensors)
        gradients = torch.autograd.grad(loss, [tensors[name] for name in wrt])
        if place != "cpu":
            torch.cuda.synchronize(place)
        return loss.detach(), list(gradients)

    return step


def _on_jax(model: Model, inputs: Inputs, wrt: tuple[str, ...], device: Any) -> Step:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the card is shared
    import jax
    import numpyro.distributions

    numpyro.enable_validation(False)
    D = numpyro.distributions
    lib = SimpleNamespace(D=D, kl=D.kl_divergence, xp=jax.numpy)
    jax.config.update("jax_default_matmul_precision", "float32")  # as the others compute
    place = jax.devices("cpu")[0] if device.xp is np else jax.devices("gpu")[device.device.id]
    leaves = [jax.device_put(inputs[name], place) for name in wrt]
    data = {name: jax.device_put(x, place) for name, x in inputs.items() if name not in wrt}

    def forward(leaves: list[Any], data: dict[str, Any]) -> Any:
        return -model(lib, **dict(zip(wrt, leaves, strict=True)), **data).mean()

    value_and_grad = jax.jit(jax.value_and_grad(forward))
    return lambda: jax.block_until_ready(value_and_grad(leaves, data))


class Contender(NamedTuple):
    library: str
    prepare: Callable[..., Step]
    unrolls: bool = False

    def step_for(self, workload: Workload, inputs: Inputs, device: Any) -> Step | None:
        model = workload.models.get(self.library)
        if model is None or (self.unrolls and not workload.compiles):
            return None
        # On a GPU the first takes minutes at these sizes, and the second runs eagerly.
        if (self.library == "chainer" or self.prepare is _recorded) and device.xp is not np:
            return None
        return self.prepare(model, inputs, workload.wrt, device)


_OURS = SimpleNamespace(D=chainprob.distributions, kl=chainprob.kl_divergence)
_CHAINERS = SimpleNamespace(D=chainer.distributions, kl=chainer.kl_divergence)

CONTENDERS = {
    "chainprob": Contender("chainprob", functools.partial(_on_chainer, _OURS)),
    "jit": Contender("chainprob", _recorded),
    "Chainer": Contender("chainer", functools.partial(_on_chainer, _CHAINERS)),
    "PyTorch": Contender("torch", functools.partial(_on_torch, compiled=False)),
    "torch.compile": Contender("torch", functools.partial(_on_torch, compiled=True), unrolls=True),
    "JAX": Contender("jax", _on_jax),
}
