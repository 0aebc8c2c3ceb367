"""Statistical tests of samples against a density, on the host.

Each threshold lets a right distribution fail about once in a million runs or less.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import bdtr, bdtrc, chdtrc, pdtrc

Evaluate = Callable[[str, np.ndarray], Any]
# Draws of a density, and a function of points that gives standard scores and the log density.
_Proposal = tuple[np.ndarray, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]]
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


def at_atoms(draws: np.ndarray) -> np.ndarray:
    """Which scalar draws recur more often than rounding to float32 could explain."""
    values, inverse, counts = np.unique(draws, return_inverse=True, return_counts=True)
    spread = np.ptp(np.quantile(values, [0.25, 0.75])) or np.inf
    by_rounding = len(draws) * np.finfo(np.float32).eps * (1 + np.abs(values) / spread)
    return ((counts > 1) & (pdtrc(counts - 2, by_rounding) < 1e-6 / len(draws)))[inverse]


def check_density(
    draws: np.ndarray, log_prob: np.ndarray, at: Evaluate, *, discrete: bool, seed: int
) -> None:
    """Test one member of a batch. ``at(method, points)`` evaluates it, or returns None."""
    if discrete:
        _check_counts(draws, log_prob, at)
    elif np.ptp(draws, axis=0).max() == 0:
        return  # a point mass has no density to integrate
    elif draws.ndim == 1:
        _check_by_quadrature(draws, log_prob, at)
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


def _check_by_quadrature(draws: np.ndarray, log_prob: np.ndarray, at: Evaluate) -> None:
    """The sorted draws make a grid that is fine wherever the density has mass.

    At a value that keeps recurring, ``log_prob`` is read as a mass.
    """
    values, first, counts = np.unique(draws, return_index=True, return_counts=True)
    count, gaps = len(draws), np.diff(values)
    # Draws also pile up where they round onto a pole of the density, which no mass can be.
    is_atom = (at_atoms(draws) & (log_prob <= 0))[first]
    atoms = np.where(is_atom, np.exp(log_prob[first]), 0)
    _check_atoms(values[is_atom], counts[is_atom], atoms[is_atom], count)
    nodes, weights = np.polynomial.legendre.leggauss(4)
    points = values[:-1, None] + gaps[:, None] * (nodes + 1) / 2
    cells = (
        np.exp(at("log_prob", points.ravel())).reshape(points.shape) * gaps[:, None] * weights / 2
    )
    mass = np.cumsum(atoms + np.append(0, cells.sum(axis=1)))
    distance = np.abs(mass / mass[-1] - np.cumsum(counts) / count).max()
    if not distance * np.sqrt(count) <= _KOLMOGOROV:
        points, cells = np.append(points, values), np.append(cells, atoms)
        mean = np.sum(cells * points) / mass[-1]
        variance = np.sum(cells * (points - mean) ** 2) / mass[-1]
        raise AssertionError(
            f"samples do not follow log_prob: they have mean {draws.mean():.4g} and variance "
            f"{draws.var():.4g}, while over their range the density has mean {mean:.4g} and "
            f"variance {variance:.4g} (Kolmogorov distance {distance:.2g})"
        )
    _check_total(mass[-1], 25 / count, "integrates")
    chosen = is_atom | (np.arange(len(values)) % (count // 50) == 0)
    _check_cdf(values[chosen], mass[chosen], at, 25 / count)


def _check_atoms(values: np.ndarray, counts: np.ndarray, mass: np.ndarray, count: int) -> None:
    chance = np.minimum(bdtr(counts, count, mass), bdtrc(counts - 1, count, mass))
    if len(values) and chance.min() < 1e-7 / len(values):
        worst = np.argmin(chance)
        raise AssertionError(
            f"samples do not follow log_prob: {values[worst]:.5g} was drawn {counts[worst]} times, "
            f"where about {count * mass[worst]:.0f} are expected"
        )


def _free_coordinates(centred: np.ndarray) -> list[int]:
    """The coordinates that no earlier ones determine linearly, as the last of a simplex is."""
    free: list[int] = []
    for column in range(centred.shape[1]):
        target = centred[:, column]
        fit = np.linalg.lstsq(centred[:, free], target, rcond=None)[0]
        if np.std(target - centred[:, free] @ fit) > 1e-6 * np.std(target):
            free.append(column)
    return free


def _fit_gaussian(pilot: np.ndarray, free: list[int], rng: Any, count: int) -> _Proposal:
    """A Gaussian on the free coordinates, which the others follow."""
    centre = pilot.mean(axis=0)
    root = np.linalg.cholesky(np.atleast_2d(np.cov(pilot[:, free].T)))
    lift = np.linalg.lstsq((pilot - centre)[:, free], pilot - centre, rcond=None)[0]

    def score(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = np.linalg.solve(root, (x - centre)[:, free].T).T
        return z, -0.5 * np.sum(z**2 + np.log(2 * np.pi), axis=1) - np.log(np.diag(root)).sum()

    return centre + rng.standard_normal((count, len(free))) @ root.T @ lift, score


def _fit_with_atoms(pilot: np.ndarray, atoms: np.ndarray, rng: Any, count: int) -> _Proposal:
    """Independent coordinates, each a mixture of its atoms and a Gaussian."""
    centre, spread = pilot.mean(axis=0), pilot.std(axis=0)
    rows, columns = rng.integers(len(pilot), size=(count, len(centre))), np.arange(len(centre))
    smooth = centre + spread * rng.standard_normal(rows.shape)

    def score(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = (x - centre) / spread
        q = (1 - atoms.mean(axis=0)) * np.exp(-0.5 * z**2) / (spread * np.sqrt(2 * np.pi))
        for i in columns:
            for value, times in zip(
                *np.unique(pilot[atoms[:, i], i], return_counts=True), strict=True
            ):
                q[x[:, i] == value, i] = times / len(pilot)
        return z, np.log(q).sum(axis=1)

    return np.where(atoms[rows, columns], pilot[rows, columns], smooth), score


def _check_by_bridge(draws: np.ndarray, log_prob: np.ndarray, at: Evaluate, seed: int) -> None:
    """For any density q and function f, E_p[f q / (p + q)] = E_q[f p / (p + q)].

    The weights are bounded, unlike those of importance sampling. q is fitted to a quarter of the
    draws, and f runs over 1 and each coordinate's first two powers.
    """
    pilot, count = draws[: len(draws) // 4], len(draws) - len(draws) // 4
    free, rng = _free_coordinates(pilot - pilot.mean(axis=0)), np.random.default_rng([seed, 1])
    atoms = np.apply_along_axis(at_atoms, 0, draws)[: len(pilot)]
    if atoms.any() and len(free) == draws.shape[1]:
        theirs, score = _fit_with_atoms(pilot, atoms, rng, count)
    else:
        theirs, score = _fit_gaussian(pilot, free, rng, count)
    their_log_prob = at("log_prob", theirs)
    their_log_prob = np.where(np.isnan(their_log_prob), -np.inf, their_log_prob)
    if np.isneginf(their_log_prob).all():
        return  # the support is a curved surface, which a Gaussian never hits

    def terms(x: np.ndarray, log_p: np.ndarray, sign: int) -> np.ndarray:
        z, log_q = score(x)
        weight = np.exp(-np.logaddexp(0, sign * (log_p - log_q)))
        return weight[:, None] * np.column_stack([np.ones(len(z)), z, z**2 - 1])

    left, right = terms(draws[-count:], log_prob[-count:], 1), terms(theirs, their_log_prob, -1)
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
