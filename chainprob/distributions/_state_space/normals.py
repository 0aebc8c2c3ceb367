"""Reads the noises and the first state of a state-space model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import quietly_on
from chainprob._batch_view import BatchView
from chainprob._chainer_internals import new_variable
from chainprob.distributions._state_space.estimate import StateEstimate
from chainprob.distributions.gaussian_noise import GaussianNoise
from chainprob.distributions.independent import Independent
from chainprob.distributions.low_rank_multivariate_normal import LowRankMultivariateNormal
from chainprob.distributions.multivariate_normal import MultivariateNormal
from chainprob.distributions.normal import Normal
from chainprob.functions import algebra as la
from chainprob.functions import as_dtype, kalman, kept_where, plus, zeros_beside
from chainprob.kernels import FLOAT64

DIFFUSE, STATIONARY = "diffuse", "stationary"
_FACTORED = MultivariateNormal | chainer.distributions.MultivariateNormal


def is_regular(part: Any) -> bool:
    """Whether it is a normal of vectors whose covariance has to be positive definite."""
    if isinstance(part, BatchView):
        return is_regular(part.base)
    if isinstance(part, Independent):
        return isinstance(part.distribution, Normal) and len(part.event_shape) == 1
    return isinstance(part, _FACTORED | LowRankMultivariateNormal)


def require_normal(owner: str, name: str, part: Any, otherwise: str) -> None:
    if not (is_regular(part) or isinstance(part, GaussianNoise)):
        found = repr(part) if isinstance(part, str) else _arrays.type_name(type(part))
        raise TypeError(
            f"{owner}: {name} must be a MultivariateNormal, a LowRankMultivariateNormal, "
            f"Independent(Normal, 1), a GaussianNoise, {otherwise}, not {found}"
        )


def read_blocks(owner: str, initial: Any, n: int) -> list[tuple[Any, int]]:
    """The kind or the distribution of each block of the first state, with its size."""
    if isinstance(initial, list | tuple):
        is_pair = len(initial) == 2 and isinstance(initial[1], int | np.integer)
        items = {f"initial[{i}]": item for i, item in enumerate([initial] if is_pair else initial)}
    else:
        items = {"initial": (initial, n) if isinstance(initial, str) else initial}
    blocks: list[tuple[Any, int]] = []
    for name, item in items.items():
        kind, size = item if isinstance(item, tuple | list) and len(item) == 2 else (item, 1)
        if isinstance(kind, str) and kind in (DIFFUSE, STATIONARY):
            blocks.append((kind, _arrays.as_int(size, f"{owner}: the size of {name}", least=1)))
        else:
            part: Any = kind if isinstance(kind, str) else item
            require_normal(owner, name, part, '"diffuse", "stationary" or a list of blocks')
            blocks.append((part, part.event_shape[0]))
    return blocks


class Rooted(NamedTuple):
    loc: Variable
    root: Variable
    is_triangular: bool
    """Whether the root is a Cholesky factor, whose upper triangle is not to be read."""

    @classmethod
    def of(cls, part: Any, size: int, like: Variable) -> Rooted:
        if part is None:
            return cls(zeros_beside(like, size), zeros_beside(like, size, 1), False)
        if isinstance(part, _FACTORED | LowRankMultivariateNormal):
            return cls(part.loc, part.scale_tril, True)
        if not isinstance(part, GaussianNoise):
            return cls(part.mean, kalman.root_of(as_dtype(part.covariance, FLOAT64)), True)
        loc = part.loc if part.loc.ndim else F.broadcast_to(part.loc, (size,))
        root = part._root() if isinstance(part, StateEstimate) else part.factor
        return cls(loc, root if root.shape[-1] else zeros_beside(like, size, 1), False)

    def exact(self) -> tuple[Variable, Variable]:
        """In float64, with a root that can be used as it is."""
        loc, root = (as_dtype(x, FLOAT64) for x in self[:2])
        return loc, kalman.triangle(root) if self.is_triangular else root


class Start(NamedTuple):
    """The first state, as a ``System`` and its ``Form`` take it."""

    first: Rooted
    spread: Variable
    diffuse: int = 0
    unstable: Any = None
    """Where a stationary block has no stationary law."""

    @classmethod
    def of(cls, blocks: Sequence[tuple[Any, int]], A: Variable, noise: Rooted) -> Start:
        n, (first, _) = A.shape[-1], blocks[0]
        if len(blocks) == 1 and not isinstance(first, str | StateEstimate):
            return cls(Rooted.of(first, n, A), zeros_beside(A, n, n))
        with quietly_on(A.array) as xp:
            is_stationary = xp.zeros(n, bool)
            identity = new_variable(xp.eye(n), False)
        locs = [((0,), zeros_beside(identity, n))]
        spreads = [((0, 0), zeros_beside(identity, n, n))]
        flat, proper, row = [], [], 0
        for part, size in blocks:
            if isinstance(part, StateEstimate):
                given = {k: as_dtype(v, FLOAT64) for k, v in part.params.items()}
                locs.append(((row,), given["loc"]))
                spreads.append(((row, row), given["spread"]))
                proper.append((row, given["factor"]))
                flat += [(row, given["diffuse"])] if "diffuse" in given else []
            elif not isinstance(part, str):
                loc, root = Rooted.of(part, size, A).exact()
                locs.append(((row,), loc))
                proper.append((row, root))
            elif part == DIFFUSE:
                flat.append((row, new_variable(identity.array[:size, :size], False)))
            else:
                with quietly_on(is_stationary):
                    is_stationary[row : row + size] = True
            row += size
        columns, width = [((0, 0), zeros_beside(identity, n, 1))], 0
        for row, root in flat + proper:
            columns.append(((row, width), root))
            width += root.shape[-1]
        loc, spread = kalman.placed((n,), locs), kalman.placed((n, n), spreads)
        unstable = None
        if any(isinstance(part, str) and part == STATIONARY for part, _ in blocks):
            mean, covariance, unstable = _stationary(is_stationary, A, noise)
            loc, spread = plus(loc, mean), plus(spread, covariance)
        first = Rooted(loc, kalman.placed((n, max(1, width)), columns), False)
        return cls(first, spread, sum(root.shape[-1] for _, root in flat), unstable)


def _stationary(chosen: Any, A: Variable, noise: Rooted) -> tuple[Variable, Variable, Any]:
    """The moments that the chosen states settle to by themselves, under the first transition."""
    (drift, root), A = noise.exact(), as_dtype(A, FLOAT64)
    A, drift, root = (x[..., 0, :, :] if x.ndim > 2 else x for x in (A, drift[..., None], root))
    with quietly_on(chosen) as xp:
        A = kept_where(A, chosen[:, None] & chosen)
        drift, root = (kept_where(x, chosen[:, None]) for x in (drift, root))
        mean = kalman.settled(A, drift)[..., 0]
        covariance = la.symmetric_part(kalman.settled(A, kalman.square(root), two_sided=True))
        is_valid = xp.isfinite(drift.array).all(axis=(-2, -1))
        return mean, covariance, xp.asarray(is_valid & xp.isnan(mean.array).any(axis=-1))
