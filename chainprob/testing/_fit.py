"""Statistical tests of samples against a density, on the host.

Each threshold lets a right distribution fail about once in a million runs or less.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Evaluate = Callable[[str, np.ndarray], Any]
_SIGMAS = 6
_KOLMOGOROV = 2.8


def check_average(what: str, values: np.ndarray, stated: np.ndarray, sigmas: int = _SIGMAS) -> None:
    """Compare the mean over the first axis with ``stated``, wherever that is finite."""
    count, average = len(values), values.mean(axis=0)
    error = values.std(axis=0, ddof=1) / np.sqrt(count)
    # An event too rare to have been drawn adds nothing to the observed error.
    unseen = np.where(error == 0, 20, 0) / count if count >= 1000 else 0
    allowed = sigmas * error + 1e-9 * (1 + np.abs(average)) + unseen
    wrong = np.isfinite(stated) & ~(np.abs(average - stated) <= allowed)
    if wrong.any():
        index = tuple(map(int, np.argwhere(wrong)[0])) if wrong.ndim else ()
        raise AssertionError(
            f"the samples' {what}{f' at {index}' if index else ''} is {average[index]:.5g} "
            f"± {error[index]:.2g}, but the distribution states {stated[index]:.5g}"
        )


def check_density(
    draws: np.ndarray, log_prob: np.ndarray, at: Evaluate, *, discrete: bool, seed: int
) -> None:
    """Test one member of a batch. ``at(method, points)`` evaluates it, or returns None."""
    if discrete:
        _check_counts(draws, log_prob, at)
    elif np.ptp(draws, axis=0).max() == 0:
        return  # a point mass has no density to integrate
    elif draws.ndim == 1:
        _check_by_quadrature(np.sort(draws), at)
    else:
        _check_by_bridge(draws.reshape(len(draws), -1), log_prob, at, seed)


def _check_total(total: float, allowed: float, verb: str) -> None:
    if not abs(total - 1) <= allowed:
        raise AssertionError(f"log_prob is not normalised: it {verb} to {total:.5g}, not 1")


def _check_cdf(points: np.ndarray, mass: np.ndarray, at: Evaluate, allowed: float) -> None:
    cdf = at("cdf", points)
    if cdf is not None and not np.abs(cdf - mass).max() <= allowed:
        worst = np.argmax(np.abs(cdf - mass))
        raise AssertionError(
            f"cdf({points[worst]:.5g}) is {cdf[worst]:.5g}, but log_prob gives {mass[worst]:.5g}"
        )


def _check_counts(draws: np.ndarray, log_prob: np.ndarray, at: Evaluate) -> None:
    from scipy.special import chdtrc

    values, first, counts = np.unique(draws, axis=0, return_index=True, return_counts=True)
    mass, count = np.exp(log_prob[first]), len(draws)
    common = count * mass / mass.sum() >= 20
    if common.sum() > 1:
        expected = counts[common].sum() * mass[common] / mass[common].sum()
        terms = (counts[common] - expected) ** 2 / expected
        if chdtrc(len(terms) - 1, terms.sum()) < 1e-7:
            worst = np.argmax(terms)
            raise AssertionError(
                f"samples do not follow log_prob: {values[common][worst]} was drawn "
                f"{counts[common][worst]} times, where about {expected[worst]:.0f} are expected"
            )
    # Values drawn once estimate the mass of those never drawn (Good and Turing).
    once, twice = np.sum(counts == 1), np.sum(counts == 2)
    allowed = (_SIGMAS * np.sqrt(once + 2 * twice) + 15) / count
    _check_total(mass.sum() + once / count, allowed, "sums")
    if draws.ndim == 1:
        _check_cdf(values, np.cumsum(mass), at, once / count + allowed)


def _check_by_quadrature(draws: np.ndarray, at: Evaluate) -> None:
    """The sorted draws make a grid that is fine wherever the density has mass."""
    count, gaps = len(draws), np.diff(draws)
    nodes, weights = np.polynomial.legendre.leggauss(4)
    points = draws[:-1, None] + gaps[:, None] * (nodes + 1) / 2
    cells = (
        np.exp(at("log_prob", points.ravel())).reshape(points.shape) * gaps[:, None] * weights / 2
    )
    mass = np.concatenate([[0], np.cumsum(cells.sum(axis=1))])
    distance = np.abs(mass / mass[-1] - np.arange(count) / (count - 1)).max()
    if not distance * np.sqrt(count) <= _KOLMOGOROV:
        mean = np.sum(cells * points) / mass[-1]
        variance = np.sum(cells * (points - mean) ** 2) / mass[-1]
        raise AssertionError(
            f"samples do not follow log_prob: they have mean {draws.mean():.4g} and variance "
            f"{draws.var():.4g}, while over their range the density has mean {mean:.4g} and "
            f"variance {variance:.4g} (Kolmogorov distance {distance:.2g})"
        )
    _check_total(mass[-1], 25 / count, "integrates")
    _check_cdf(draws[:: count // 50], mass[:: count // 50], at, 25 / count)


def _free_coordinates(centred: np.ndarray) -> list[int]:
    """The coordinates that no earlier ones determine linearly, as the last of a simplex is."""
    free: list[int] = []
    for column in range(centred.shape[1]):
        target = centred[:, column]
        fit = np.linalg.lstsq(centred[:, free], target, rcond=None)[0]
        if np.std(target - centred[:, free] @ fit) > 1e-6 * np.std(target):
            free.append(column)
    return free


def _check_by_bridge(draws: np.ndarray, log_prob: np.ndarray, at: Evaluate, seed: int) -> None:
    """For any density q and function f, E_p[f q / (p + q)] = E_q[f p / (p + q)].

    The weights are bounded, unlike those of importance sampling. q is a Gaussian fitted to a
    quarter of the draws, and f runs over 1 and each coordinate's first two powers.
    """
    pilot, count = draws[: len(draws) // 4], len(draws) - len(draws) // 4
    centre = pilot.mean(axis=0)
    free = _free_coordinates(pilot - centre)
    root = np.linalg.cholesky(np.atleast_2d(np.cov(pilot[:, free].T)))
    lift = np.linalg.lstsq((pilot - centre)[:, free], pilot - centre, rcond=None)[0]
    ours: Any = np.linalg.solve(root, (draws[-count:] - centre)[:, free].T).T
    theirs: Any = np.random.default_rng([seed, 1]).standard_normal(ours.shape)
    their_log_prob = at("log_prob", centre + theirs @ root.T @ lift)
    their_log_prob = np.where(np.isnan(their_log_prob), -np.inf, their_log_prob)
    if np.isneginf(their_log_prob).all():
        return  # the support is a curved surface, which a Gaussian never hits

    def terms(z: np.ndarray, log_p: np.ndarray, sign: int) -> np.ndarray:
        log_q = -0.5 * np.sum(z**2 + np.log(2 * np.pi), axis=1) - np.log(np.diag(root)).sum()
        weight = np.exp(-np.logaddexp(0, sign * (log_p - log_q)))
        return weight[:, None] * np.column_stack([np.ones(len(z)), z, z**2 - 1])

    left, right = terms(ours, log_prob[-count:], 1), terms(theirs, their_log_prob, -1)
    error = np.sqrt((left.var(axis=0) + right.var(axis=0)) / count)
    wrong = ~(np.abs(left.mean(axis=0) - right.mean(axis=0)) <= _SIGMAS * error)
    if wrong[1:].any():
        moment, position = divmod(int(np.argmax(wrong[1:])), len(free))
        raise AssertionError(
            f"samples do not follow log_prob: they differ in the {('mean', 'variance')[moment]} "
            f"along coordinate {free[position]}"
        )
    if wrong[0]:
        _check_total(right[:, 0].mean() / left[:, 0].mean(), 0, "integrates")
