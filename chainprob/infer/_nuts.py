"""Draws from a log density by the No-U-Turn sampler."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import chainer
import numpy as np
from chainer import Variable

from chainprob._extras import needed
from chainprob.infer import _diagnostics, _draws
from chainprob.infer._chains import Chains
from chainprob.infer._model import Model, in_float64
from chainprob.infer._space import Params


def _check_counts(**given: Any) -> None:
    for name, count in given.items():
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"nuts: {name} must be an int, not {count!r}")
        if count < 1:
            raise ValueError(f"nuts: {name} must be at least 1, not {count}")


def nuts(
    log_density: Callable[[Params], Variable],
    start: Mapping[str, Any],
    constraints: Mapping[str, Any] | None = None,
    *,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: int | np.random.Generator | None = None,
    progress: bool = True,
    target_accept: float = 0.9,
    max_depth: int = 10,
    derived: Callable[[Params], Mapping[str, Any]] | None = None,
    log_likelihood: Callable[[Params], Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
) -> Any:
    """Draw from a density with nutpie's No-U-Turn sampler. It needs the ``mcmc`` extra.

    Args:
        log_density: Takes a dict of float64 Variables on the constrained scale, and returns one
            number, with no Jacobian term. It runs with ``chainer.config.dtype`` at float64.
        start: A value for each name. Each chain starts near it.
        constraints: For some of the names, a constraint, or a transform from free numbers.
        draws: How many to keep of each chain.
        warmup: How many steps tune each chain first.
        chains: They run side by side, where that is quicker.
        seed: Repeats the draws. Without one, ``numpy.random.seed`` does.
        progress: Whether to show progress bars.
        target_accept: Nearer to 1 it takes shorter steps, which diverge less.
        max_depth: A draw takes up to ``2 ** max_depth`` gradients.
        derived: Takes the same dict, and returns more quantities by name, for ``posterior``.
        log_likelihood: Takes the same dict, and returns each observation's, for ``arviz.loo``.
            They are named ``"y"``, unless it returns a dict.
        coords: The labels along each named axis.
        dims: For some of the variables, the names of their axes.

    Returns:
        ArviZ's data, whose ``posterior[name]`` has the axes ``(chain, draw, ...)``. After Ctrl-C it
        holds the draws so far.

    Warns:
        InferenceWarning: Of divergences, an R-hat above 1.01 or a low effective sample size.
    """
    _check_counts(draws=draws, warmup=warmup, chains=chains, max_depth=max_depth)
    if not 0 < target_accept < 1:
        raise ValueError(f"nuts: target_accept must lie between 0 and 1, not {target_accept}")
    rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)
    needed("nutpie", "nuts", "mcmc")
    arviz = needed("arviz", "nuts", "mcmc")
    coords, dims = _draws.read_labels(coords, dims)
    with in_float64():
        model = Model("nuts", log_density, start, constraints)
        space, sampler = model.space, Chains(model)
        extras = _extras(derived, log_likelihood)
        with chainer.no_backprop_mode():  # so that a mistake shows before the wait
            first = {name: Variable(x) for name, x in space.arrays(space.start).items()}
            named = {**first, **{name: x for (_, name), x in extras(first).items()}}
        _draws.check_labels("nuts", {name: np.shape(x) for name, x in named.items()}, coords, dims)
        free, stats = sampler.run(
            int(chains),
            int(draws),
            tune=int(warmup),
            seed=int(rng.integers(2**63)),
            progress_bar=bool(progress),
            target_accept=float(target_accept),
            maxdepth=int(max_depth),
        )
        groups = {"posterior": space.arrays(free), "log_likelihood": {}}
        if derived or log_likelihood:
            found = _draws.for_each(extras, groups["posterior"], "nuts: derived or log_likelihood")
            for (group, name), stack in found.items():
                # ArviZ 1 cannot summarise booleans.
                groups[group][name] = stack.astype(int) if stack.dtype == bool else stack
        _diagnostics.check_trajectories(stats, target_accept, max_depth)
        _diagnostics.check_mixing(arviz, space, groups["posterior"])
        _diagnostics.check_rounding(space, free, groups["posterior"])
    return _draws.to_arviz(arviz, {**groups, "sample_stats": stats}, coords, dims)


def _extras(derived: Any, log_likelihood: Any) -> Callable[[Params], dict[Any, Any]]:
    """What else is kept of each draw, by ArviZ's group and name."""

    def extras(params: Params) -> dict[Any, Any]:
        more = derived(dict(params)) if derived else {}
        if not isinstance(more, Mapping):
            raise TypeError("nuts: derived must return a dict by name")
        if twice := [name for name in more if name in params]:
            raise ValueError(f"nuts: derived returns {twice[0]!r}, which start names too")
        pointwise = _draws.by_name(log_likelihood(dict(params))) if log_likelihood else {}
        if summed := [name for name, value in pointwise.items() if not np.ndim(value)]:
            raise ValueError(f"nuts: log_likelihood must not sum {summed[0]} over the observations")
        return {
            **{("posterior", name): value for name, value in more.items()},
            **{("log_likelihood", name): value for name, value in pointwise.items()},
        }

    return extras
