"""Rules for NumPy's elementwise functions and reductions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from chainprob import kernels
from chainprob._jit.builder import BOOL, INT64, Builder, NotNative
from chainprob._jit.graph import View
from chainprob._jit.rules.table import RULES, Rule, rule
from chainprob._jit.traced import plain, varies
from chainprob.kernels import FLOAT64, INF, NAN, Expr, Program, ops, row_max, row_sum


def _log_add(a: Expr, b: Expr) -> Expr:
    return ops.where(a == b, a + math.log(2), ops.maximum(a, b) + ops.log1p(ops.exp(-abs(a - b))))


def _hyperbolic_sine(x: Expr) -> Expr:
    half = ops.exp(0.5 * abs(x))
    size = -ops.expm1(-2 * abs(x)) * (0.5 * half) * half
    return ops.where(x < 0, -size, size)


_ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "square": lambda x: x * x,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "fmax": lambda a, b: ops.where((a < b) | (a != a), b, a),
    "fmin": lambda a, b: ops.where((a > b) | (a != a), b, a),
    "sign": lambda x: ops.where(x > 0, 1, ops.where(x < 0, -1, abs(x))),
    "floor": ops.floor,
    "ceil": lambda x: -ops.floor(-x),
}
_ON_FLOATS: dict[str, Callable[..., Expr]] = {
    **{name: getattr(ops, name) for name in "exp expm1 log log1p sqrt sin cos".split()},
    **{name: getattr(ops, name) for name in "ndtr log_ndtr ndtri".split()},
    "divide": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "fabs": abs,
    "trunc": lambda x: ops.where(x < 0, -ops.floor(-x), ops.floor(x)),
    "log2": lambda x: ops.log(x) * (1 / math.log(2)),
    "log10": lambda x: ops.log(x) * (1 / math.log(10)),
    "logaddexp": _log_add,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "arctan": ops.atan,
    "arcsin": lambda x: ops.atan(x / ops.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * ops.atan(ops.sqrt((1 - x) / (1 + x))),
    "sinh": _hyperbolic_sine,
    "cosh": lambda x: (half := ops.exp(0.5 * abs(x))) * (0.5 * half) + 0.5 / (half * half),
    "tanh": kernels.tanh,
    "arctanh": kernels.atanh,
    "expit": ops.sigmoid,
    "erf": kernels.erf,
    "erfc": lambda x: 2 * ops.ndtr(-math.sqrt(2) * x),
}
_ON_POSITIVE_FLOATS = {"gammaln": ops.lgamma, "psi": ops.digamma}
_TESTS: dict[str, Callable[..., Expr]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isnan": ops.isnan,
    "isinf": ops.isinf,
    "isfinite": lambda x: abs(x) < INF,
}
_ON_TRUTHS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(["logical_and", "bitwise_and", "multiply", "minimum"], operator.and_),
    **dict.fromkeys(["logical_or", "bitwise_or", "add", "maximum"], operator.or_),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], lambda a, b: (a | b) & ~(a & b)),
    **dict.fromkeys(["logical_not", "invert"], operator.invert),
}


def _elementwise(name: str, tape: Any, result: Any, *args: Any, dtype: Any = None) -> View:
    graph, views, kind = tape.graph, list(map(tape.view, args)), result.dtype
    if name in _TESTS:
        common = np.result_type(*(plain(x) for x in args))
        if common.itemsize == 2:
            raise NotNative
        return graph.apply(_TESTS[name], views, kind, graph.working_for(common, views))
    if kind == BOOL and name in _ON_TRUTHS:
        truths = [graph.cast(x, BOOL) for x in views]
        return graph.apply(lambda *xs: _ON_TRUTHS[name](*(x != 0 for x in xs)), truths, kind)
    if name in _ON_NUMBERS and kind.kind in "fi":
        return graph.apply(_ON_NUMBERS[name], views, kind)
    if name in _ON_FLOATS and kind.kind == "f":
        return graph.apply(_ON_FLOATS[name], views, kind)
    if name in _ON_POSITIVE_FLOATS and np.all((plain(args[0]) > 0) & (plain(args[0]) < INF)):
        graph.require(lambda x: (x > 0) & (x < INF), views, graph.working_for(kind, views))
        return graph.apply(_ON_POSITIVE_FLOATS[name], views, kind)
    raise NotNative


for _name in (*_ON_NUMBERS, *_ON_FLOATS, *_ON_POSITIVE_FLOATS, *_TESTS, *_ON_TRUTHS):
    RULES[_name] = functools.partial(_elementwise, _name)


def _any_power(x: Expr, y: Expr) -> Expr:
    size = ops.power(abs(x), y)
    is_whole, is_even = ops.floor(y) == y, 2 * ops.floor(0.5 * y) == y
    negative = ops.where(is_whole, ops.where(is_even, size, -size), ops.where(x > -INF, NAN, size))
    return ops.rarely(x < 0, negative, size)


@rule("power")
def _power(tape: Any, result: Any, x: Any, y: Any) -> View:
    if not varies(y) and not np.ndim(plain(y)) and plain(y) in (-1, 0, 1, 2, 3, 4):
        return tape.graph.apply(lambda x: x ** int(plain(y)), [tape.view(x)], result.dtype)
    if result.dtype.kind != "f":
        raise NotNative
    return tape.graph.apply(_any_power, [tape.view(x), tape.view(y)], result.dtype, FLOAT64)


@rule("where")
def _where(tape: Any, result: Any, test: Any, if_true: Any, if_false: Any) -> View:
    views = [tape.graph.cast(tape.view(test), BOOL), tape.view(if_true), tape.view(if_false)]
    return tape.graph.apply(lambda c, a, b: ops.where(c != 0, a, b), views, result.dtype)


@rule("clip")
def _clip(tape: Any, result: Any, x: Any, low: Any = None, high: Any = None) -> View:
    bounds = -INF if low is None else low, INF if high is None else high
    return tape.graph.apply(ops.clip, list(map(tape.view, (x, *bounds))), result.dtype)


def axes_of(axis: Any, ndim: int) -> list[int]:
    return list(range(ndim)) if axis is None else [int(a) % max(ndim, 1) for a in np.ravel(axis)]


def _sum(graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    if dtype == BOOL or (dtype.kind != "f" and x.dtype.kind == "f"):
        raise NotNative
    if dtype.kind != "f" and x.dtype != BOOL:
        return graph.cast(graph.total(lambda x: x, [x], axes, FLOAT64), dtype)
    return graph.total(lambda x: x, [x], axes, dtype)


def _mean(graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    count = graph.constant(float(math.prod(x.shape[axis] for axis in axes if x.shape)))
    return graph.apply(operator.truediv, [_sum(graph, x, axes, FLOAT64), count], dtype)


def _all(graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    return _test_count(graph, operator.eq, x, axes)


def _any(graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    return _test_count(graph, operator.ne, x, axes)


def _test_count(graph: Builder, compare: Any, x: View, axes: list[int]) -> View:
    count = graph.total(lambda x: compare(x, 0), [x], axes, FLOAT64)
    return graph.apply(lambda n: compare(n, 0), [count], BOOL, graph.working_for(BOOL, [x]))


def _count(graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    return graph.total(lambda x: x != 0, [x], axes, dtype)


def _peak(x: Expr) -> Expr:
    return ops.where(row_sum(x != x) > 0, NAN, row_max(x))


def _first_peak(x: Expr, index: Expr) -> Expr:
    first_nan, first = (-row_max(ops.where(c, -index, -INF)) for c in (x != x, x == row_max(x)))
    return ops.where(first_nan < INF, first_nan, first)


_ALONG_ROWS = {
    "max": Program.trace(_peak, 1),
    "min": Program.trace(lambda x: -_peak(-x), 1),
    "argmax": Program.trace(_first_peak, 2),
    "argmin": Program.trace(lambda x, index: _first_peak(-x, index), 2),
}


def _along_rows(name: str, graph: Builder, x: View, axes: list[int], dtype: np.dtype) -> View:
    program, kept = _ALONG_ROWS[name], [a for a in range(len(x.shape)) if a not in axes]
    length = math.prod(x.shape[axis] for axis in axes if x.shape)
    if not x.shape or length > 2**24:
        raise NotNative
    rows = graph.reshape(x.permuted(kept + axes), (*(x.shape[axis] for axis in kept), length))
    graph.bound([rows])
    reads = [rows, graph.constant(np.arange(length, dtype=np.float32))][: program.arity]
    return graph.run(program, reads, graph.working_for(x.dtype, [x]), dtype, rows.shape)[0]


_largest = functools.partial(_along_rows, "max")


def _reduction(reduce: Rule, default_axis: int | None = None) -> Rule:
    def reduced(
        tape: Any,
        result: Any,
        x: Any,
        axis: Any = default_axis,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
    ) -> View:
        if initial is not None and reduce is not _largest:
            raise NotNative
        view = tape.view(x) if dtype is None else tape.graph.cast(tape.view(x), result.dtype)
        found = reduce(tape.graph, view, axes_of(axis, len(view.shape)), result.dtype)
        if initial is None:
            return found
        return tape.graph.apply(ops.maximum, [found, tape.view(initial)], result.dtype)

    return reduced


_REDUCTIONS: dict[str, Rule] = {
    "sum add.reduce": _sum,
    "mean": _mean,
    "all logical_and.reduce": _all,
    "any logical_or.reduce": _any,
    "count_nonzero": _count,
    "max amax maximum.reduce": _largest,
    "min amin minimum.reduce": functools.partial(_along_rows, "min"),
    "argmax": functools.partial(_along_rows, "argmax"),
    "argmin": functools.partial(_along_rows, "argmin"),
}
for _names, _reduce in _REDUCTIONS.items():
    for _name in _names.split():
        RULES[_name] = _reduction(_reduce, 0 if "." in _name else None)


def _variance(
    tape: Any, result: Any, x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> View:
    graph, view = tape.graph, tape.view(x)
    axes = axes_of(axis, len(view.shape))
    centre = _mean(graph, view, axes, result.dtype)
    squares = graph.total(lambda x, mean: (x - mean) ** 2, [view, centre], axes, FLOAT64)
    freedom = graph.constant(float(max(view.size // centre.size - ddof, 0)))
    return graph.apply(operator.truediv, [squares, freedom], result.dtype)


RULES["var"] = _variance


@rule("std")
def _deviation(
    tape: Any, result: Any, x: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> View:
    return tape.graph.apply(ops.sqrt, [_variance(tape, result, x, axis, ddof=ddof)], result.dtype)


def _running_sums(s: Any, out: Any, x: Any) -> None:
    for j in range(x.shape[2]):
        out[s, 0, j] = x[s, 0, j]
    for i in range(1, x.shape[1]):
        for j in range(x.shape[2]):
            out[s, i, j] = out[s, i - 1, j] + x[s, i, j]


@rule("cumsum")
def _cumsum(tape: Any, result: Any, x: Any, axis: int | None = None, dtype: Any = None) -> View:
    if result.dtype not in (np.float32, FLOAT64, INT64):
        raise NotNative
    graph, at, shape = tape.graph, (axis or 0) % result.ndim, result.shape
    blocks = math.prod(shape[:at]), shape[at], math.prod(shape[at + 1 :])
    source = View.of(graph.whole(graph.cast(tape.view(x), result.dtype)).value, blocks)
    out = View.new(blocks, result.dtype)
    graph.loop(_running_sums, blocks[0], 1, [out, source], {})
    return out
