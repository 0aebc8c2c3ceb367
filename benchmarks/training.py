"""Time whole training steps at batch 64: one script, on chainprob and on chainer.distributions."""

from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

import chainprob

from measuring import milliseconds

BATCH, PIXELS, LATENT, STATE, ACTIONS = 64, 784, 20, 8, 4
Loss = Callable[[Any], chainer.Variable]


def network(inputs: int, hidden: int, outputs: int) -> chainer.Sequential:
    return chainer.Sequential(L.Linear(inputs, hidden), F.tanh, L.Linear(hidden, outputs))


def vae() -> tuple[chainer.Link, Loss]:
    encoder, decoder = network(PIXELS, 200, 2 * LATENT), network(LATENT, 200, PIXELS)
    x = (np.random.rand(BATCH, PIXELS) < 0.2).astype(np.float32)
    zeros = np.zeros((BATCH, LATENT), np.float32)

    def loss(D: Any) -> chainer.Variable:
        loc, log_scale = F.split_axis(encoder(x), 2, axis=1)
        q, prior = D.Normal(loc, log_scale=log_scale), D.Normal(zeros, log_scale=zeros)
        fit = D.Bernoulli(logit=decoder(q.sample())).log_prob(x)
        return (F.sum(chainer.kl_divergence(q, prior)) - F.sum(fit)) / BATCH

    return chainer.ChainList(encoder, decoder), loss


def policy_gradient() -> tuple[chainer.Link, Loss]:
    policy = network(STATE, 64, ACTIONS)
    states = np.random.randn(BATCH, STATE).astype(np.float32)
    advantages = np.random.randn(BATCH).astype(np.float32)

    def loss(D: Any) -> chainer.Variable:
        choice = D.Categorical(logit=policy(states))
        actions = choice.sample().array
        return -F.mean(choice.log_prob(actions) * advantages + 0.01 * choice.entropy)

    return policy, loss


def training_step(task: Callable[[], tuple[chainer.Link, Loss]], D: Any) -> Callable[[], None]:
    np.random.seed(0)
    model, loss = task()
    optimizer = chainer.optimizers.Adam(1e-5).setup(model)
    return lambda: optimizer.update(loss, D)


def main() -> None:
    print(f"{'Training step, in ms':<22}{'chainprob':>10}{'Chainer':>10}{'ratio':>8}")
    libraries = {"chainprob": chainprob.distributions, "Chainer": chainer.distributions}
    for title, task in ("VAE", vae), ("Policy gradient", policy_gradient):
        ours, theirs = milliseconds(
            {k: training_step(task, D) for k, D in libraries.items()}
        ).values()
        print(f"{title:<22}{ours:>10.2f}{theirs:>10.2f}{theirs / ours:>8.2f}")


if __name__ == "__main__":
    main()
