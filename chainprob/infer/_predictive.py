"""New data, drawn at each draw of the parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import chainer
import numpy as np

from chainprob._extras import needed
from chainprob.distributions import adopted
from chainprob.infer import _draws
from chainprob.infer._model import in_float64
from chainprob.infer._space import Params


def predictive(
    model: Callable[[Params], Any],
    fit: Any,
    *,
    seed: int | np.random.Generator | None = None,
    observed: Any = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
) -> Any:
    """Draw from the posterior predictive distribution, once for each posterior draw.

    Args:
        model: Takes the dict of one draw, derived quantities included. It returns the distribution
            of the data, which is named ``"y"``, or a dict of distributions.
        fit: What :func:`nuts` returned, which is left unchanged.
        seed: Repeats the draws. Without one, ``numpy.random.seed`` does.
        observed: The real data, or a dict of them, for ArviZ's predictive checks.
        coords: Labels, besides those of ``fit``.
        dims: For some of the new variables, the names of their axes.

    Returns:
        A copy of ``fit`` with a ``posterior_predictive`` group, and ``observed_data`` if given.
    """
    if not hasattr(fit, "posterior"):
        raise TypeError(f"predictive takes what nuts returns, not {type(fit).__name__}")
    arviz, posterior = needed("arviz", "predictive", "mcmc"), fit.posterior
    if not {"chain", "draw"} <= set(posterior.dims):
        raise ValueError("predictive: fit.posterior must keep its chain and draw axes")
    stacks = {k: x.transpose("chain", "draw", ...).values for k, x in posterior.data_vars.items()}
    rng = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)

    def simulate(params: Params, rng: np.random.Generator) -> dict[str, Any]:
        parts = _draws.by_name(model(params))
        for name, part in parts.items():
            if not isinstance(part, chainer.Distribution):
                raise TypeError(f"predictive: model must give a distribution for {name}")
        return {name: adopted(part).sample(rng=rng) for name, part in parts.items()}

    with in_float64():
        drawn = _draws.for_each(simulate, stacks, "predictive: model", rng)
    data = {} if observed is None else _draws.by_name(observed)
    data = {name: np.array(x) for name, x in data.items()}
    shapes = {name: x.shape[2:] for name, x in drawn.items()}
    for name, x in data.items():
        if x.shape != shapes.get(name):
            raise ValueError(f"predictive: observed {name} is {x.shape}, but model gives {shapes}")
    known = {axis: labels.values for axis, labels in posterior.coords.items()}
    coords, dims = _draws.read_labels({**known, **(coords or {})}, dims)
    _draws.check_labels("predictive", shapes, coords, dims)
    groups = {"posterior_predictive": drawn, "observed_data": data}
    new, result = _draws.to_arviz(arviz, groups, coords, dims), fit.copy()
    for name in (name for name, group in groups.items() if group):
        result[name] = new[name]
    return result
