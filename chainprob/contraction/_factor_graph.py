"""Exact queries on a product of tables over named discrete variables."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._arrays import ArrayLike, as_int
from chainprob._chainer_internals import new_variable
from chainprob._random import Noise
from chainprob.contraction import _backtrack
from chainprob.contraction._assignments import Layout, as_names, evidence_table, fix, read_values
from chainprob.contraction._elimination import Names, Problem, axis_sizes, cached_problem
from chainprob.contraction._node import execute, filled, run_on_arrays
from chainprob.contraction._semirings import LOG, MAX, Semiring
from chainprob.contraction._tape import TableOperation
from chainprob.functions import as_dtype, log_softmax, node_for, safe_exp
from chainprob.kernels import FLOAT64, Expr, formula, ops

_OWNER = "FactorGraph"


@formula
def _normalised(log_weight: Expr, log_total: Expr) -> Expr:
    return ops.where(log_weight == -math.inf, -math.inf, log_weight - log_total)


def _check_total(owner: str, log_total: Any, allow_nan: bool) -> None:
    value = float(cuda.to_cpu(log_total))
    if value == -math.inf:
        raise ValueError(
            f"{owner}: every assignment is impossible: the factors and the evidence contradict "
            "each other, so log_partition is -inf"
        )
    if not (allow_nan or math.isfinite(value)):
        raise ValueError(f"{owner}: the factors hold NaN or +inf, so the total weight is {value}")


class FactorGraph:
    """A distribution over discrete variables, in proportion to the product of some factors.

    Nothing is cached but plans, so a graph built on Parameters follows their updates. Wherever a
    variable's values are given or returned, their last axes are its plates, in the order of
    ``plates``.

    Args:
        factors: ``(names, log_table)`` pairs, with a name for each axis of the table. A lone string
            is one name.
        plates: The names of axes that are multiplied over. A variable is local to the plates that
            all of its factors have.

    >>> from chainprob.contraction import FactorGraph
    >>> graph = FactorGraph([
    ...     ("rain", np.log([0.8, 0.2])),
    ...     (("rain", "wet"), np.log([[0.9, 0.1], [0.1, 0.9]])),
    ... ])
    >>> graph.marginals()["wet"]
    variable([0.74, 0.26])
    >>> graph.condition({"wet": 1}).map()
    {'rain': variable(1), 'wet': variable(1)}
    """

    def __init__(
        self, factors: Iterable[tuple[Sequence[str], ArrayLike]], plates: Sequence[str] = ()
    ) -> None:
        if not isinstance(factors, Iterable):
            raise TypeError(
                f"{_OWNER}: factors must be a list of pairs (names, log_table), "
                f"not {type(factors).__name__}"
            )
        pairs = list(factors.items() if isinstance(factors, Mapping) else factors)
        for index, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{_OWNER}: factor {index} must be a pair (names, log_table)")
        if not pairs:
            raise ValueError(f"{_OWNER}: there must be at least one factor")
        self._names = tuple(
            as_names(names, f"{_OWNER}: the names of factor {index}")
            for index, (names, _) in enumerate(pairs)
        )
        self._given = [table for _, table in pairs]
        self._evidence: tuple[tuple[Names, np.ndarray], ...] = ()
        labels = [f"factor {index}" for index in range(len(pairs))]
        shapes = [table.shape for table in self._factors()[1]]
        sizes = axis_sizes(_OWNER, labels, self._names, shapes)
        self._layout = Layout(_OWNER, self._names, as_names(plates, f"{_OWNER}: plates"), sizes)
        self._problem(*self._factors(), LOG)  # refuses intractable plates now

    def __repr__(self) -> str:
        return (
            f"FactorGraph({len(self._names)} factors, {len(self._layout.homes)} variables, "
            f"plates={self._layout.plates})"
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """For each variable, the sizes of its plates and then its number of states."""
        return {name: self._layout.table_shape(name) for name in self._layout.homes}

    def _factors(self) -> tuple[list[Names], list[Variable]]:
        tables = _arrays.as_floats(_OWNER, {f"factor {i}": x for i, x in enumerate(self._given)})
        dtype, device = tables[0].dtype, _arrays.device_of(tables[0].array)
        tables += [_arrays.constant(table.astype(dtype), device) for _, table in self._evidence]
        return [*self._names, *(names for names, _ in self._evidence)], tables

    def _problem(
        self,
        names: Sequence[Names],
        tables: Sequence[Variable],
        semiring: Semiring,
        output: Names = (),
    ) -> Problem:
        shapes = tuple(table.shape for table in tables)
        return cached_problem(_OWNER, tuple(names), output, self._layout.plates, shapes, semiring)

    @property
    def log_partition(self) -> Variable:
        """The log of the total weight of all assignments that agree with the evidence."""
        names, tables = self._factors()
        plan = self._problem(names, tables, LOG).plan
        return TableOperation(_OWNER, plan, self._given, tables).record()

    def condition(
        self, evidence: Mapping[str, ArrayLike], mask: Mapping[str, ArrayLike] | None = None
    ) -> FactorGraph:
        """Return the graph in which only assignments that agree with ``evidence`` have weight.

        Its ``log_partition`` less this graph's is the log-probability of the evidence.

        Args:
            evidence: A state for each observed variable, which broadcasts to its plates.
            mask: For any of those variables, True in the slices that were observed.
        """
        owner = f"{_OWNER}.condition"
        mask = {} if mask is None else mask
        self._layout.check_variables(owner, "evidence", evidence)
        self._layout.check_variables(owner, "mask", mask)
        for name in mask.keys() - evidence.keys():
            raise ValueError(f"{owner}: {name!r} has a mask but no evidence")
        graph = copy.copy(self)
        for name, value in evidence.items():
            shape = self._layout.table_shape(name)
            table = evidence_table(owner, name, value, mask.get(name, True), shape)
            graph._evidence += ((self._layout.table_names(name), table),)
        return graph

    def _beliefs(
        self, method: str, semiring: Semiring, finish: Callable[[Variable], Variable]
    ) -> dict[str, Variable]:
        """Each variable's weights: the adjoint of a factor of ones over it."""
        owner, variables = f"{_OWNER}.{method}", list(self._layout.homes)
        names, tables = self._factors()
        probes = tuple(range(len(tables), len(tables) + len(variables)))
        names += map(self._layout.table_names, variables)
        tables += [filled(tables[0], 0, self._layout.table_shape(name)) for name in variables]
        plan = self._problem(names, tables, semiring).plan.adjoint(probes, with_value=True)
        # The weights are about as large as the total, so float32 would blur their differences.
        *weights, total = execute(owner, plan, [*tables, filled(tables[0], 0, ())], FLOAT64)
        _check_total(owner, total.array, allow_nan=True)
        results = (as_dtype(finish(weight), tables[0].dtype) for weight in weights)
        return dict(zip(variables, results, strict=True))

    def marginals(self) -> dict[str, Variable]:
        """Each variable's probabilities, with its states on the last axis. Differentiable."""
        return self._beliefs("marginals", LOG, lambda weight: safe_exp(log_softmax(weight)))

    def max_marginals(self) -> dict[str, Variable]:
        """For each state of each variable, the greatest log weight of an assignment that has it."""
        return self._beliefs("max_marginals", MAX, lambda weight: weight)

    def _assignments(
        self, method: str, semiring: Semiring, count: int, rng: Any = None
    ) -> dict[str, Any]:
        owner = f"{_OWNER}.{method}"
        names, tables = self._factors()
        device = _arrays.device_of(tables[0].array)
        choose: Callable[[Any], Any] = _backtrack.best
        if semiring is LOG:
            choose = functools.partial(_backtrack.draw, Noise(device, rng))
        problem = self._problem(names, tables, semiring)
        _backtrack.check_fits(owner, problem, count)
        with chainer.using_device(device):
            _, (*sides, total) = run_on_arrays(problem.trace, [table.array for table in tables])
            _check_total(owner, total, allow_nan=False)
            chosen = _backtrack.backtrack(device.xp, problem, sides, count, choose)
            axes = {name: axis for axis, name in enumerate(problem.names)}
            found = {}
            for name, plates in self._layout.homes.items():
                current = sorted(plates, key=axes.__getitem__)
                order = [0, *(1 + current.index(plate) for plate in plates)]
                found[name] = chosen[axes[name]].transpose(order).astype(np.int64, order="C")
        return found

    def map(self) -> dict[str, Variable]:
        """One assignment of the greatest weight, as int64."""
        found = self._assignments("map", MAX, 1)
        return {name: new_variable(x[0, ...], False) for name, x in found.items()}

    def sample(self, n: int, rng: Any = None) -> dict[str, Variable]:
        """``n`` exact, independent joint draws, as int64 with a first axis of length ``n``.

        Args:
            rng: A NumPy or CuPy Generator. Without one, the global seed fixes the draws.
        """
        found = self._assignments("sample", LOG, as_int(n, f"{_OWNER}.sample: n", least=0), rng)
        return {name: new_variable(x, False) for name, x in found.items()}

    def log_prob(self, assignment: Mapping[str, ArrayLike]) -> Variable:
        """The log-probability of an assignment, given the evidence. Differentiable.

        Variables that it leaves out are summed out. Axes before a variable's plates are batch axes,
        which broadcast. A value that is not one of the variable's states scores ``-inf``.
        """
        owner = f"{_OWNER}.log_prob"
        self._layout.check_variables(owner, "assignment", assignment)
        names, tables = self._factors()
        dtype = tables[0].dtype
        plan = self._problem(names, tables, LOG).plan
        (log_total,) = execute(owner, plan, tables, FLOAT64)
        log_weight = log_total
        if assignment:
            batch_shape, values = read_values(owner, self._layout, assignment, tables[0])
            names, tables, batch = fix(owner, self._layout, names, tables, values)
            plan = self._problem(names, tables, LOG, (batch,)).plan
            log_weight = F.reshape(execute(owner, plan, tables, FLOAT64)[0], batch_shape)
        return as_dtype(node_for(_normalised).over((log_weight, log_total)), dtype)
