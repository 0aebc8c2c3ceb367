"""A fixed, weighted graph, with what a Gaussian field on it needs."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np
from chainer import Variable

from chainprob import _arrays
from chainprob._tracing import paused
from chainprob.constraints import Constraint
from chainprob.functions import linear
from chainprob.kernels import (
    buffers,
    cast,
    imported,
    run_indexed,
    use_compiled,
)

_ASYMMETRY = 1e-5
_WORTH_A_THREAD = 1 << 17  # edges


def _are_alike(a: Any, b: Any) -> Any:
    return abs(a - b) <= _ASYMMETRY * a


class _Adjacency(Constraint):
    event_ndim = 2

    def holds(self, x: Any) -> Any:
        with np.errstate(all="ignore"):
            return _are_alike(x, x.swapaxes(-1, -2)).all(axis=(-2, -1)) & (x > 0).any(-1).all(-1)

    def _fault(self, value: Any) -> str:
        if bad := _arrays.first_index(~((value >= 0) & (value < np.inf))):
            return f"entry {list(bad)} is {value[bad]!s}"
        if bad := _arrays.first_index(~_are_alike(value, value.T)):
            return f"entry {list(bad)} is {value[bad]!s}, but its mirror is {value.T[bad]!s}"
        return f"site {np.argmin(value.any(-1))} has no neighbour"

    def __repr__(self) -> str:
        return "symmetric non-negative matrices with no empty row"


adjacency_matrices: Constraint = _Adjacency()


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def _pull(s: Any, x: Any, sign: Any, starts: Any, others: Any, weights: Any, out: Any) -> None:
    for i in range(x.shape[1]):
        own = x[s, i]
        side = sign[s]
        total = 0.0
        for edge in range(starts[i], starts[i + 1]):
            total += weights[edge] * (own - side * x[s, others[edge]])
        out[s, i] = total


class Graph:
    """Each edge is listed from both ends, in order. Make one with :func:`graph_of`."""

    # With no __dict__, whatever copies the arrays of a distribution shares its graph.
    __slots__ = "_copies _key degree is_valid log_degree others sites size starts weights".split()

    def __init__(self, size: int, places: bytes, weights: bytes) -> None:
        self.size, self._key = size, (size, places, weights)
        flat, given = np.frombuffer(places, np.int64), np.frombuffer(weights, np.float64)
        self.sites, self.others = np.divmod(flat, size)
        order = np.argsort(self.others * size + self.sites)
        self.weights = 0.5 * given + 0.5 * given[order]
        self.starts = np.searchsorted(self.sites, np.arange(size + 1))
        self.degree = np.bincount(self.sites, self.weights, size)
        self.log_degree = np.log(self.degree)
        self.is_valid = bool(
            (self.sites[order] == self.others).all()
            and (self.others[order] == self.sites).all()
            and _are_alike(given, given[order]).all()
            and self.degree.all()
        )
        self._copies: dict[Any, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _graph, self._key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self._key == other._key

    def __repr__(self) -> str:
        return f"<graph of {self.size} sites, of weight {self.degree.sum() / 2:g}>"

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def matrix(self) -> np.ndarray:
        dense = np.zeros((self.size, self.size))
        dense[self.sites, self.others] = self.weights
        return dense

    def _normalised(self) -> np.ndarray:
        root = np.sqrt(self.degree)
        return self.matrix / root / root[:, None]

    @property
    def spectrum(self) -> np.ndarray:
        """The eigenvalues of ``D^-1/2 W D^-1/2``, in which those of 1 and -1 are exact."""
        values = imported("scipy.linalg").eigvalsh(self._normalised(), driver="evd")
        return np.where(abs(values) > 1 - 1e-14 * self.size**0.5, np.sign(values), values)

    @property
    def modes(self) -> np.ndarray:
        """Its eigenvectors, as columns, with each row over the root of its degree."""
        vectors = imported("scipy.linalg").eigh(self._normalised(), driver="evd")[1]
        return np.ascontiguousarray(vectors / np.sqrt(self.degree)[:, None])

    def on(self, name: str, device: Any, dtype: Any = None) -> Any:
        """One of its arrays. Each is found only once, and sent to a device only once."""
        key = name, device.name, dtype
        if key not in self._copies:
            with paused():
                if name not in self._copies:
                    self._copies[name] = getattr(self, name)
                array = self._copies[name] if dtype is None else cast(self._copies[name], dtype)
                self._copies[key] = _arrays.constant(array, device).array
        return self._copies[key]

    def pull(self, x: Variable, sign: Any) -> Variable:
        """At each site, the weighted sum of ``x[site] - sign * x[neighbour]``."""
        apply = functools.partial(self._pulled, sign=sign)
        return linear("GraphPull", apply, apply, x)

    def _pulled(self, x: Any, sign: Any) -> Any:
        xp, device = _arrays.module_of(x), _arrays.device_of(x)
        rows = xp.ascontiguousarray(x).reshape(-1, self.size)
        sign = xp.ascontiguousarray(xp.broadcast_to(cast(sign, x.dtype), (*x.shape[:-1], 1)))
        others, weights = self.on("others", device), self.on("weights", device, x.dtype)
        if xp is np and x.size and use_compiled():
            out = buffers.empty(rows.shape, x.dtype)
            parts = min(len(rows), 32, 1 + len(rows) * len(others) // _WORTH_A_THREAD)
            arrays = rows, sign.reshape(-1), self.starts, others, weights, out
            run_indexed(_pull, len(rows), parts, arrays, {})
        else:
            sites, out = self.on("sites", device), xp.zeros(rows.shape, x.dtype)
            terms = weights * (rows[:, sites] - sign.reshape(-1, 1) * rows[:, others])
            xp.add.at(out, (xp.arange(len(rows))[:, None], sites), terms)
        return out.reshape(x.shape)


@functools.lru_cache(maxsize=4)
def _graph(size: int, places: bytes, weights: bytes) -> Graph:
    """A model makes its distribution anew at each step, and must not find the spectrum again."""
    with paused(), np.errstate(all="ignore"):
        return Graph(size, places, weights)


def graph_of(matrix: Any) -> Graph | None:
    """That of a NumPy or sparse matrix, or None unless it is one valid adjacency matrix."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "fbiu":
        return None
    if not 0 < (size := matrix.shape[0]) == matrix.shape[1]:
        return None
    with paused():
        if is_sparse(matrix):
            entries = matrix.tocsr(copy=True)
            entries.sum_duplicates()
            entries.eliminate_zeros()
            entries = entries.tocoo()
            places, weights = entries.row.astype(np.int64) * size + entries.col, entries.data
        else:
            places = np.flatnonzero(matrix != 0)
            weights = matrix.flat[places]
    graph = _graph(size, places.astype(np.int64).tobytes(), weights.astype(np.float64).tobytes())
    return graph if graph.is_valid else None
