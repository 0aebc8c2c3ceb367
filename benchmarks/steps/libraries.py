"""Turn a model into a step for each contender.

A step returns the loss before its update, or the log density and its gradients. Only chainprob
checks its parameters.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import chainer
import chainer.functions as F
import numpy as np

import chainprob
import chainprob.distributions as D

from steps.models import Model

Step = Callable[[], Any]
_SAME_NAMES = "exp", "tanh", "sum", "mean", "minimum", "clip"


def _on_chainprob(model: Model, *, recorded: bool) -> Step:
    lib = SimpleNamespace(
        **{name: getattr(F, name) for name in (*_SAME_NAMES, "relu", "linear")},
        D=D,
        kl=chainprob.kl_divergence,
        split=lambda x, parts: F.split_axis(x, parts, 1),
        normal=lambda loc, log_scale: D.Normal(loc, log_scale=log_scale),
        bernoulli=lambda logit: D.Bernoulli(logit=logit),
        categorical=lambda logit: D.Categorical(logit=logit),
        gamma=D.Gamma,
        entropy=lambda dist: dist.entropy,
        draw=lambda dist, rng: dist.sample(rng=rng),
    )
    rng = np.random.default_rng(0)
    start, data = model.start(rng)
    arrays = tuple(data.values())

    def loss(p: Any, *arrays: Any) -> chainer.Variable:
        return model.loss(lib, p, rng, **dict(zip(data, arrays, strict=True)))

    def value_and_grad(start: Any, *arrays: Any) -> Any:
        leaves = {name: chainer.Variable(x) for name, x in start.items()}
        value = loss(leaves, *arrays)
        value.backward()
        return value.array, {name: x.grad for name, x in leaves.items()}

    if not model.trains:
        step = chainprob.jit_value_and_grad(loss) if recorded else value_and_grad
        return functools.partial(step, start, *arrays)
    link, params = chainer.Link(), {name: chainer.Parameter(x) for name, x in start.items()}
    with link.init_scope():
        for name, param in params.items():
            setattr(link, name, param)
    optimizer = chainer.optimizers.Adam(model.rate).setup(link)

    def update(*arrays: Any) -> chainer.Variable:
        value = loss(params, *arrays)
        optimizer.update(lambda: value)
        return value

    step = chainprob.jit_update(optimizer, functools.partial(loss, params)) if recorded else update
    return lambda: step(*arrays).array


def _on_torch(model: Model, *, compiled: bool) -> Step:
    import torch

    T = torch.distributions
    T.Distribution.set_default_validate_args(False)
    lib = SimpleNamespace(
        **{name: getattr(torch, name) for name in (*_SAME_NAMES, "relu")},
        linear=torch.nn.functional.linear,
        D=T,
        kl=T.kl_divergence,
        split=lambda x, parts: x.chunk(parts, 1),
        normal=lambda loc, log_scale: T.Normal(loc, log_scale.exp()),
        bernoulli=lambda logit: T.Bernoulli(logits=logit),
        categorical=lambda logit: T.Categorical(logits=logit),
        gamma=lambda shape, scale: T.Gamma(shape, 1 / scale),
        entropy=lambda dist: dist.entropy(),
        draw=lambda dist, _: dist.rsample(),
    )
    torch.manual_seed(0)
    start, data = model.start(np.random.default_rng(0))
    params = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
    tensors = {name: torch.tensor(x) for name, x in data.items()}

    def loss() -> Any:
        return model.loss(lib, params, None, **tensors)

    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss)
    optimizer = torch.optim.Adam(params.values(), model.rate, fused=True)

    def update() -> Any:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value.detach()

    def value_and_grad() -> Any:
        value = loss()
        gradients = torch.autograd.grad(value, list(params.values()))
        return value.detach(), dict(zip(params, gradients, strict=True))

    return update if model.trains else value_and_grad


def _on_jax(model: Model) -> Step:
    import jax
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as N

    numpyro.enable_validation(False)
    lib = SimpleNamespace(
        **{name: getattr(jnp, name) for name in _SAME_NAMES},
        relu=jax.nn.relu,
        linear=lambda x, w, b: x @ w + b,
        D=N,
        kl=N.kl_divergence,
        split=lambda x, parts: jnp.split(x, parts, 1),
        normal=lambda loc, log_scale: N.Normal(loc, jnp.exp(log_scale)),
        bernoulli=lambda logit: N.Bernoulli(logits=logit),
        categorical=lambda logit: N.Categorical(logits=logit),
        gamma=lambda shape, scale: N.Gamma(shape, 1 / scale),
        entropy=lambda dist: dist.entropy(),
        draw=lambda dist, key: dist.rsample(key),
    )
    start, data = model.start(np.random.default_rng(0))
    # JAX's libraries keep a weight matrix as (inputs, outputs).
    params, data = jax.device_put(({name: x.T.copy() for name, x in start.items()}, data))
    value_and_grad = jax.value_and_grad(lambda p, key, data: model.loss(lib, p, key, **data))
    if not model.trains:
        jitted = jax.jit(value_and_grad)

        def step() -> Any:
            found = jitted(params, None, data)
            found[0].block_until_ready()
            return found

        return step
    adam = numpyro.optim.Adam(model.rate)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(state: Any, data: Any) -> Any:
        key, own = jax.random.split(state[1]) if model.draws else (state[1], None)
        value, gradients = value_and_grad(adam.get_params(state[0]), own, data)
        return (adam.update(gradients, state[0]), key), value

    state = adam.init(params), jax.random.PRNGKey(0)

    def update() -> Any:
        nonlocal state
        state, value = advance(state, data)
        return value.block_until_ready()

    return update


LIBRARIES: dict[str, Callable[[Model], Step]] = {
    "jit": functools.partial(_on_chainprob, recorded=True),
    "eager": functools.partial(_on_chainprob, recorded=False),
    "PyTorch": functools.partial(_on_torch, compiled=False),
    "torch.compile": functools.partial(_on_torch, compiled=True),
    "JAX": _on_jax,
}
