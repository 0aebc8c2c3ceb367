"""The likelihoods of a hidden Markov model and of a state-space model. "torch" is Pyro."""

from typing import Any

import numpy as np

from workloads.base import Workload, normal, positive


def hmm_inputs(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    return {
        "start": normal(rng, 16),
        "moves": normal(rng, 16, 16),
        "loc": normal(rng, 16),
        "scale": positive(rng, 16),
        "x": normal(rng, 32, 500 * n),
    }


def our_hmm(lib: Any, start: Any, moves: Any, loc: Any, scale: Any, x: Any) -> Any:
    return lib.D.HiddenMarkovModel(start, moves, lib.D.Normal(loc, scale)).log_prob(x)


def scanned_hmm(lib: Any, start: Any, moves: Any, loc: Any, scale: Any, x: Any) -> Any:
    """The forward algorithm with a matrix product a step, which is inexact only on underflow."""
    import jax

    jnp, transitions = lib.xp, jax.nn.softmax(moves)
    evidence = lib.D.Normal(loc, scale).log_prob(x.T[..., None])
    peaks = jax.lax.stop_gradient(evidence.max(-1, keepdims=True))

    def step(ahead: Any, chance: Any) -> tuple[Any, Any]:
        joint = ahead * chance
        mass = joint.sum(-1, keepdims=True)
        return (joint / mass) @ transitions, mass

    first = jnp.broadcast_to(jax.nn.softmax(start), evidence.shape[1:])
    masses = jax.lax.scan(step, first, jnp.exp(evidence - peaks))[1]
    return (jnp.log(masses) + peaks).sum((0, 2))


def pyro_hmm(lib: Any, start: Any, moves: Any, loc: Any, scale: Any, x: Any) -> Any:
    """Pyro makes a transition before its first observation, so that one is scored apart."""
    import pyro.distributions as dist

    emission = dist.Normal(loc, scale)
    first = start.log_softmax(-1) + emission.log_prob(x[:, :1])
    rest = dist.DiscreteHMM(first, moves, emission, validate_args=False)
    return first.logsumexp(-1) + rest.log_prob(x[:, 1:])


def kalman_inputs(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    return {
        "A": 0.9 * np.linalg.qr(normal(rng, 4, 4))[0],
        "C": normal(rng, 2, 4),
        "loc": normal(rng, 4),
        "root": np.diag(positive(rng, 4)),
        "drift": normal(rng, 4) / 10,
        "root_Q": np.diag(positive(rng, 4)),
        "offset": normal(rng, 2),
        "root_R": np.diag(positive(rng, 2)),
        "x": 3 * normal(rng, 1000 * n, 2),
    }


NORMALS = ("loc", "root"), ("drift", "root_Q"), ("offset", "root_R")


def our_kalman(lib: Any, A: Any, C: Any, x: Any, **rest: Any) -> Any:
    initial, w, v = (lib.D.MultivariateNormal(rest[a], scale_tril=rest[b]) for a, b in NORMALS)
    return lib.D.LinearGaussianSSM(initial, A, w, C, v).log_prob(x)


def pyro_kalman(lib: Any, A: Any, C: Any, x: Any, **rest: Any) -> Any:
    """The first observation is scored apart here too. Pyro's states are row vectors."""
    import pyro.distributions as dist

    Normal = dist.MultivariateNormal
    initial, w, v = (Normal(rest[a], scale_tril=rest[b].tril()) for a, b in NORMALS)
    cross = C @ initial.covariance_matrix
    first = Normal(C @ initial.loc + v.loc, cross @ C.T + v.covariance_matrix)
    gain = cross.T @ first.precision_matrix
    state = Normal(
        initial.loc + (x[..., 0, :] - first.loc) @ gain.T, initial.covariance_matrix - gain @ cross
    )
    later = dist.GaussianHMM(state, A.T, w, C.T, v, validate_args=False)
    return first.log_prob(x[..., 0, :]) + later.log_prob(x[..., 1:, :])


WORKLOADS = [
    Workload(
        "hmm",
        "HMM log_prob, 32 x 500 steps, 16 states",
        hmm_inputs,
        ("start", "moves", "loc", "scale"),
        {"chainprob": our_hmm, "jax": scanned_hmm, "torch": pyro_hmm},
        compiles=False,
        gpu_inputs=lambda rng, n: hmm_inputs(rng, 1) | {"x": normal(rng, 32 * n, 500)},
    ),
    Workload(
        "kalman",
        "Kalman log_prob, 1000 steps, 4 x 2",
        kalman_inputs,
        ("A", "C", *(name for pair in NORMALS for name in pair)),
        {"chainprob": our_kalman, "torch": pyro_kalman},
        compiles=False,
        gpu_inputs=lambda rng, n: kalman_inputs(rng, 1) | {"x": 3 * normal(rng, 32 * n, 1000, 2)},
    ),
]
