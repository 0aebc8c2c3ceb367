"""Effective samples a second from infer.nuts and from NumPyro's NUTS, each in a new process."""

import argparse
import csv
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from posterior_models import POSTERIORS, Posterior
from run import FIGURES, show
from startup import in_new_process

CHAINS, DRAWS, REPEATS = 4, 1000, 3
RUN = "import json, posteriors; print(json.dumps(posteriors.measure({!r}, {!r}, {})))"

Sampler = Callable[[int], tuple[dict[str, np.ndarray], float]]
"""From a seed to the draws, and the seconds that the library reports for compiling."""


def _chainprob(posterior: Posterior) -> Sampler:
    import chainer.functions as F
    import nutpie  # noqa: F401 - neither side's imports are timed

    import chainprob.distributions as D
    from chainprob import infer

    lib = SimpleNamespace(D=D, sum=F.sum, exp=F.exp, log=F.log)
    lib.hmm = lambda moves, emission, y: D.HiddenMarkovModel([0] * 3, moves, emission).log_prob(y)
    priors = {k: (getattr(D, family), args) for k, (family, args, _) in posterior.priors.items()}

    def log_density(p: dict[str, Any]) -> Any:
        terms = (F.sum(family(*args).log_prob(p[k])) for k, (family, args) in priors.items())
        return sum(terms, posterior.log_likelihood(lib, p))

    def sample(seed: int) -> tuple[dict[str, np.ndarray], float]:
        start = {name: prior[2] for name, prior in posterior.priors.items()}
        domains = {name: family(*args).domain for name, (family, args) in priors.items()}
        fit = infer.nuts(log_density, start, domains, seed=seed, progress=False)
        return {name: fit.posterior[name].values for name in start}, 0

    return sample


def _numpyro(posterior: Posterior) -> Sampler:
    """With parallel chains on one BLAS thread each, which is its quickest way on every row."""
    import numpyro
    import scipy.linalg  # noqa: F401 - JAX calls its LAPACK
    import threadpoolctl

    numpyro.set_host_device_count(CHAINS)
    threadpoolctl.threadpool_limits(1, "blas")
    numpyro.enable_x64()
    numpyro.enable_validation(False)
    import jax
    import jax.numpy as jnp
    import numpyro.distributions as N
    from numpyro.infer import MCMC, NUTS, init_to_value

    def hmm(log_moves: Any, emission: Any, y: np.ndarray) -> Any:
        def advance(belief: Any, likelihood: Any) -> Any:
            joint = belief * likelihood
            return joint / joint.sum() @ moves, joint.sum()

        scores, moves = emission.log_prob(y[:, None]), jnp.exp(log_moves)
        peaks = jax.lax.stop_gradient(scores.max(axis=1, keepdims=True))
        totals = jax.lax.scan(advance, jnp.full(3, 1 / 3), jnp.exp(scores - peaks))[1]
        return jnp.log(totals).sum() + peaks.sum()

    lib = SimpleNamespace(D=N, sum=jnp.sum, exp=jnp.exp, log=jnp.log, hmm=hmm)

    def model() -> None:
        p = {}
        for name, (family, args, start) in posterior.priors.items():
            prior = getattr(N, family)(*args)
            p[name] = numpyro.sample(
                name, prior.expand(np.shape(start)[: np.ndim(start) - prior.event_dim])
            )
        numpyro.factor("likelihood", posterior.log_likelihood(lib, p))

    start = init_to_value(values={name: prior[2] for name, prior in posterior.priors.items()})
    options = {"num_chains": CHAINS, "chain_method": "parallel", "progress_bar": False}
    mcmc = MCMC(NUTS(model, init_strategy=start), num_warmup=DRAWS, num_samples=DRAWS, **options)
    compiles: list[float] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiles.append(
            seconds * ("compile_dur" in event or "mlir" in event)
        )
    )

    def sample(seed: int) -> tuple[dict[str, np.ndarray], float]:
        compiles.clear()
        mcmc.run(jax.random.PRNGKey(seed))
        return {k: np.asarray(x) for k, x in mcmc.get_samples(True).items()}, sum(compiles)

    return sample


LIBRARIES = {"chainprob": _chainprob, "NumPyro": _numpyro}


def measure(library: str, key: str, seed: int) -> dict[str, Any]:
    """The first call, and a second one less any compile. The least effective size counts."""
    warnings.simplefilter("ignore")
    sample, rates = LIBRARIES[library](POSTERIORS[key]()), []
    import arviz

    for is_again in False, True:
        start = time.perf_counter()
        draws, compiling = sample(2 * seed + is_again)
        seconds = time.perf_counter() - start - is_again * compiling
        columns = np.dstack([draws[name].reshape(CHAINS, DRAWS, -1) for name in sorted(draws)])
        sizes = np.array([float(arviz.ess(x)) for x in np.moveaxis(columns, 2, 0)])
        rates.append(sizes.min() / seconds)
    errors = columns.std(axis=(0, 1)) / np.sqrt(sizes)
    return {"rates": rates, "means": columns.mean(axis=(0, 1)).tolist(), "errors": errors.tolist()}


def rates_for(key: str, cache: str) -> np.ndarray:
    """The median rates of each library."""
    rates = []
    for seed in range(REPEATS):
        shutil.rmtree(f"{cache}/kernels", ignore_errors=True)
        ours, theirs = (in_new_process(RUN.format(name, key, seed), cache) for name in LIBRARIES)
        gaps = np.subtract(ours["means"], theirs["means"])
        if np.any(abs(gaps) > 5 * np.hypot(ours["errors"], theirs["errors"])):
            raise SystemExit(f"{key}: the two libraries' posterior means differ")
        rates.append([ours["rates"], theirs["rates"]])
    return np.median(rates, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(POSTERIORS))
    args = parser.parse_args()
    rows = [["Posterior", "chainprob", "NumPyro", "Ratio", "Again: chainprob", "NumPyro", "Ratio"]]
    show(rows[0], rows[0])
    with tempfile.TemporaryDirectory() as cache:
        for name in LIBRARIES:
            in_new_process(RUN.format(name, "schools", 0), cache)  # for bytecode
        for key in args.only or POSTERIORS:
            first, again = (
                [f"{a:.0f}", f"{b:.0f}", f"{a / b:.1f}"] for a, b in rates_for(key, cache).T
            )
            rows.append([POSTERIORS[key]().title, *first, *again])
            show(rows[-1], rows[0])
    if args.only is None:
        with (FIGURES / "posteriors.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
