"""Warn of draws that should not be trusted."""

from __future__ import annotations

from typing import Any

import numpy as np

from chainprob.infer._draws import Arrays
from chainprob.infer._space import Space, listed, once
from chainprob.infer._warnings import warn

_MOST_R_HAT = 1.01
_LEAST_ESS_PER_CHAIN = 100
_FEWEST_DRAWS = 4  # that ArviZ judges


def check_trajectories(stats: Arrays, target_accept: float, max_depth: int) -> None:
    total = stats["diverging"].size
    if count := stats["diverging"].sum():
        warn(
            f"nuts: {count} of {total} draws ended in a divergence, so they may be biased. Raise "
            f"target_accept from {target_accept}, write group effects as loc + scale * z, or add a "
            "missing constraint"
        )
    if (count := stats["reached_max_treedepth"].sum()) > 0.05 * total:
        warn(
            f"nuts: {count} of {total} draws were cut short by max_depth={max_depth}. Raise it, "
            "centre the predictors, or give weakly identified parameters a prior"
        )


def check_mixing(arviz: Any, space: Space, posterior: Arrays) -> None:
    chains, draws = next(iter(posterior.values())).shape[:2]
    columns = np.concatenate([posterior[name].reshape(chains, draws, -1) for name in space.maps], 2)
    if draws < _FEWEST_DRAWS:
        warn(f"nuts: {draws} draws are too few to judge convergence")
        return
    # Entries such as a correlation's diagonal never vary.
    varies = np.ptp(columns, axis=(0, 1)) > 0
    if not varies.any():
        warn("nuts: no draw differs from the start. Check that log_density is smooth there")
        return
    names, columns = np.array(space.entries())[varies], np.moveaxis(columns[..., varies], 2, 0)
    if chains > 1:
        r_hat = np.nan_to_num([float(arviz.rhat(x)) for x in columns], nan=np.inf)
        if r_hat.max() > _MOST_R_HAT:
            worst = np.argsort(-r_hat)[: np.sum(r_hat > _MOST_R_HAT)]
            warn(
                f"nuts: the chains disagree on {listed(names[worst])}: R-hat is up to "
                f"{r_hat.max():.3f}, above {_MOST_R_HAT}. Take more warmup and draws, or look for "
                "several modes, such as a mixture's components changing places"
            )
    sizes = np.nan_to_num([float(arviz.ess(x)) for x in columns])
    if sizes.min() < (least := _LEAST_ESS_PER_CHAIN * chains):
        worst = np.argsort(sizes)[: np.sum(sizes < least)]
        warn(
            f"nuts: the effective sample size of {listed(names[worst])} is down to "
            f"{sizes.min():.0f}, below {least}. Take more draws, or reparametrise"
        )


def check_rounding(space: Space, free: np.ndarray, posterior: Arrays) -> None:
    """Where a value has rounded onto a bound, the density was that of another point."""
    for name, onto in space.maps.items():
        slot = space.slots[name]
        if onto.bijective and not onto._ranks[0] and type(onto).__module__.startswith("chainprob."):
            with once():
                back = onto.inverse(posterior[name]).array.reshape(*free.shape[:2], -1)
            if count := np.any(abs(back - free[..., slot.start : slot.stop]) > 0.1, axis=2).sum():
                warn(
                    f"nuts: in {count} draws {name} is nearer to its bound than float64 can hold, "
                    "so that tail is cut off. Write the model for its logarithm or logit, with "
                    "TransformedDistribution for the prior"
                )
