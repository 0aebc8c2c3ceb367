"""Whole steps, each written once against the few names in which the libraries differ.

A loss takes the library, a dict of parameters, the data, and a source of noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass
class Model:
    key: str
    title: str
    start: Callable[[np.random.Generator], tuple[Arrays, Arrays]]
    """The first parameters, and the data."""
    loss: Callable[..., Any]
    trains: bool = True
    """Whether a step is Adam's update, or only the value and the gradient."""
    draws: bool = False
    rate: float = 1e-3


def _floats(**arrays: Any) -> Arrays:
    return {name: np.asarray(x, np.float32) for name, x in arrays.items()}


def _layers(rng: np.random.Generator, name: str, *sizes: int) -> Arrays:
    found = {}
    for depth, (inputs, outputs) in enumerate(pairwise(sizes)):
        found[f"{name}_w{depth}"] = rng.normal(size=(outputs, inputs)) / inputs**0.5
        found[f"{name}_b{depth}"] = np.zeros(outputs)
    return _floats(**found)


def _network(lib: Any, p: Any, name: str, x: Any, activation: Any, layers: int = 2) -> Any:
    for depth in range(layers):
        x = lib.linear(activation(x) if depth else x, p[f"{name}_w{depth}"], p[f"{name}_b{depth}"])
    return x


def _vae(key: str, batch: int, pixels: int, hidden: int, latent: int) -> Model:
    def start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
        encoder = _layers(rng, "encoder", pixels, hidden, 2 * latent)
        decoder = _layers(rng, "decoder", latent, hidden, pixels)
        return encoder | decoder, _floats(x=rng.random((batch, pixels)) < rng.beta(1, 3, pixels))

    def loss(lib: Any, p: Any, noise: Any, x: Any) -> Any:
        loc, log_scale = lib.split(_network(lib, p, "encoder", x, lib.relu), 2)
        q = lib.normal(loc, log_scale)
        logit = _network(lib, p, "decoder", lib.draw(q, noise), lib.relu)
        divergence = lib.sum(lib.kl(q, lib.D.Normal(0.0, 1.0)))
        return (divergence - lib.sum(lib.bernoulli(logit).log_prob(x))) / batch

    return Model(key, f"VAE, batch {batch}, {pixels}-{hidden}-{latent}", start, loss, draws=True)


def _ppo_start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    actions = rng.normal(size=(64, 6))
    before = -0.5 * (actions**2 + np.log(2 * np.pi)).sum(1)
    data = _floats(
        states=rng.normal(size=(64, 17)), actions=actions, before=before, gain=rng.normal(size=64)
    )
    return _layers(rng, "policy", 17, 64, 64, 6) | _floats(log_scale=np.zeros(6)), data


def _ppo(lib: Any, p: Any, noise: Any, states: Any, actions: Any, before: Any, gain: Any) -> Any:
    policy = lib.normal(_network(lib, p, "policy", states, lib.tanh, 3), p["log_scale"])
    ratio = lib.exp(lib.sum(policy.log_prob(actions), 1) - before)
    surrogate = lib.minimum(ratio * gain, lib.clip(ratio, 0.8, 1.2) * gain)
    return -lib.mean(surrogate) - 0.01 * lib.mean(lib.entropy(policy))


def _mdn_start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    y = rng.uniform(-1, 1, 128)
    x = y + 0.6 * np.sin(5 * y) + 0.1 * rng.normal(size=128)
    return _layers(rng, "head", 1, 64, 64, 15), _floats(x=x[:, None], y=y)


def _mdn(lib: Any, p: Any, noise: Any, x: Any, y: Any) -> Any:
    logit, loc, log_scale = lib.split(_network(lib, p, "head", x, lib.tanh, 3), 3)
    mixture = lib.D.MixtureSameFamily(lib.categorical(logit), lib.normal(loc, log_scale))
    return -lib.mean(mixture.log_prob(y))


def _gamma_start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    counts = rng.poisson(rng.gamma(2, 2, 100), (20, 100))
    return _floats(log_shape=np.ones(100), log_scale=np.zeros(100)), _floats(counts=counts)


def _gamma(lib: Any, p: Any, noise: Any, counts: Any) -> Any:
    q = lib.gamma(lib.exp(p["log_shape"]), lib.exp(p["log_scale"]))
    fit = lib.sum(lib.D.Poisson(lib.draw(q, noise)).log_prob(counts))
    return lib.sum(lib.kl(q, lib.gamma(2.0, 2.0))) - fit


def _schools_start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    data = _floats(y=[28, 8, -3, 7, -1, 1, 18, 12], sigma=[15, 10, 16, 11, 9, 11, 10, 18])
    return _floats(mu=1, log_tau=0.5, z=rng.normal(size=8)), data


def _schools(lib: Any, p: Any, noise: Any, y: Any, sigma: Any) -> Any:
    D, tau = lib.D, lib.exp(p["log_tau"])
    prior = D.Normal(0.0, 5.0).log_prob(p["mu"]) + D.HalfCauchy(5.0).log_prob(tau) + p["log_tau"]
    prior = prior + lib.sum(D.Normal(0.0, 1.0).log_prob(p["z"]))
    return prior + lib.sum(D.Normal(p["mu"] + tau * p["z"], sigma).log_prob(y))


def _regression_start(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    group, x = rng.integers(0, 85, 919), rng.random(919) < 0.2
    y = rng.normal(1.5, 0.3, 85)[group] - 0.7 * x + 0.7 * rng.normal(size=919)
    start = _floats(mu=1, log_tau=-1, effects=rng.normal(1, 0.3, 85), slope=0, log_sigma=0)
    return start, _floats(x=x, y=y) | {"group": group}


def _regression(lib: Any, p: Any, noise: Any, x: Any, y: Any, group: Any) -> Any:
    D, tau, sigma = lib.D, lib.exp(p["log_tau"]), lib.exp(p["log_sigma"])
    wide, half = D.Normal(0.0, 10.0), D.HalfCauchy(5.0)
    prior = wide.log_prob(p["mu"]) + wide.log_prob(p["slope"]) + p["log_tau"] + p["log_sigma"]
    prior = prior + half.log_prob(tau) + half.log_prob(sigma)
    prior = prior + lib.sum(D.Normal(p["mu"], tau).log_prob(p["effects"]))
    return prior + lib.sum(D.Normal(p["effects"][group] + p["slope"] * x, sigma).log_prob(y))


MODELS = [
    _vae("vae", 64, 64, 128, 8),
    _vae("large_vae", 100, 784, 500, 20),
    Model("ppo", "PPO, Normal policy, batch 64, 17-64-64-6", _ppo_start, _ppo, rate=1e-4),
    Model("mdn", "Mixture density net, batch 128, 5 components", _mdn_start, _mdn),
    Model(
        "gamma", "Variational Gamma, 100 rates x 20 counts", _gamma_start, _gamma, True, True, 0.05
    ),
    Model("schools", "Eight schools, density and gradient", _schools_start, _schools, False),
    Model("regression", "85 groups, 919 rows, likewise", _regression_start, _regression, False),
]
