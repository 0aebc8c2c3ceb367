"""The likelihood of a linear Gaussian state-space model, as one node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob import _arrays
from chainprob._arrays import quietly_on, surely
from chainprob._chainer_internals import new_variable
from chainprob.functions._arithmetic import as_dtype, kept_where, plus
from chainprob.functions._kalman.filter import Filter
from chainprob.functions._kalman.passes import Covariances, Means, first_axis_last
from chainprob.functions._kalman.regression import Coefficients, rotated, solution, with_data
from chainprob.functions._kalman.start import Split, split_start
from chainprob.functions._kalman.system import Form, System, nan_unless_factor, with_time
from chainprob.functions._linalg._algebra import tril
from chainprob.functions._node import Node
from chainprob.functions._sequences._steps import product_to, reduced
from chainprob.kernels import FLOAT64, cast
from chainprob.kernels.recursions import INF

_NAMES = (*System._fields, "x")
_ROOTS = "root", "root_Q", "root_R"
# The matrix of the covariance recursion through which each input enters it.
_ENTERS = {"root": "first", "spread": "first", "A": "A", "root_Q": "Q", "C": "C", "root_R": "R"}


class _Likelihood:
    """Takes the fields of a ``System``, then the data, as arrays."""

    def __init__(self, xp: Any, inputs: Sequence[Any], form: Form, seen: Any) -> None:
        given = dict(zip(_NAMES, inputs, strict=True))
        given |= {name: with_time(given[name], 2) for name in ("A", "root_Q", "C", "root_R")}
        given |= {name: with_time(given[name], 1) for name in ("drift", "offset")}
        self.given, self.form, faults = given, form, dict.fromkeys(_ROOTS, 0.0)
        for name, is_factor in zip(_ROOTS, form.triangular, strict=True):
            given[name] = cast(given[name], FLOAT64)
            if is_factor:
                given[name] = tril(given[name])
                faults[name] = nan_unless_factor(xp, given[name])
        loc, root, spread, A, drift, root_Q, C, offset, root_R, x = given.values()
        self.split = split = split_start(xp, root, (A, root_Q, C, root_R), form.diffuse)
        roots = root if split is None else root * split.kept[..., None, :], root_Q, root_R
        first, Q, R = (
            xp.matmul(L, L.swapaxes(-1, -2)) + fault
            for L, fault in zip(roots, faults.values(), strict=True)
        )
        matrices = first + spread, A, Q, C, R
        self.shared = shared = Covariances(xp, matrices, seen, x.shape[-2], form.triangular[2])
        self.means = Means(xp, shared, loc, drift, offset, x)
        self.total = shared.normaliser.reshape(shared.batch)
        if split is not None:
            self.columns = root * split.fitted[..., None, :]
            self.total = self.total + self._fit(xp, split)
            # The errors from the fitted start are small, so their squares do not cancel.
            loc = loc + xp.matmul(self.columns, self.mean)[..., 0]
            self.means = Means(xp, shared, loc, drift, offset, x)
        self.total = xp.asarray(self.total + self.means.total)

    def _fit(self, xp: Any, split: Split) -> Any:
        """Find the coefficients' ``mean`` and ``root``, and return their part of the likelihood."""
        self.responses = Means.of_columns(xp, self.shared, self.columns)
        design = -first_axis_last(self.responses.errors)
        errors, unit = self.means.errors[..., None], 1 / split.kept
        whole = xp.broadcast_to(design, errors.shape[:-1] + design.shape[-1:])
        whole = xp.concatenate([whole, errors], axis=-1)
        V, free, _ = rotated(xp, whole, *with_data(xp, split.prior, unit), every_step=False)
        mean, V, free = solution(V), V[..., :-1, :-1], free[..., :-1]
        if self.means.batch != self.shared.batch:
            V, free, _ = rotated(xp, design, split.prior, unit, every_step=False)
        if surely(~free):
            volume = xp.log(V.diagonal(0, -2, -1)).sum(axis=-1)
        else:
            with chainer.no_backprop_mode():
                found = Coefficients.of(Variable(mean), Variable(V), free, unit)
            mean, V, volume = found.mean.array, found.root.array, found.log_volume.array
        self.mean, self.root = mean[..., 0, :, :], V[..., 0, :, :]
        return volume[..., 0] - 0.5 * (split.prior * self.mean[..., 0] ** 2).sum(axis=-1)

    def gradients(self, xp: Any, weight: Any, wanted: Sequence[str]) -> list[Any]:
        """The gradient of ``sum(weight * total)`` by each input, with the time axes added.

        By Fisher's identity each is a posterior expectation: a product of means, less a covariance.
        The coefficients' own covariance enters as one more product for each column of its root.
        """
        shared, split, shapes = self.shared, self.split, {k: v.shape for k, v in self.given.items()}
        weight = xp.where(self.total == -INF, 0, weight)
        common, smooth = reduced(weight, shared.batch), "A" in wanted or "C" in wanted
        runs = [(weight, *self.means.scores(xp, weight, smooth))]
        if split is not None:
            others = self.responses.mixed(xp, self.root, smooth)
            runs.append((common, *others.scores(xp, common, smooth)))
        runs = [(w[..., None, None] * r, w[..., None, None] * e, r, e, z) for w, r, e, z in runs]

        targets = {_ENTERS[name]: shapes[name] for name in wanted if name in _ENTERS}
        n, matrices = shared.sizes["n"], {}
        for name, curvature in shared.curvatures(xp, common, targets).items():
            shape = targets[name][:-1] + curvature.shape[-1:]
            if name == "first":
                shape = (*shared.batch, 1, n, n)
            matrices[name] = -reduced(curvature, shape)
            for run in runs:
                left, right = _factors(name, *run)
                outer = product_to(xp, left[..., :, None], right[..., None, :], shape)
                matrices[name] = matrices[name] + outer

        by_state, by_output = runs[0][:2]
        found = {"loc": by_state[..., 0, :], "drift": by_state[..., 1:, :], "offset": by_output}
        found |= {"x": -by_output} if "x" in wanted else {}
        found |= {name: matrices[name] for name in "AC" if name in wanted}
        if "first" in matrices:
            matrices["first"] = matrices["first"][..., 0, :, :]
            found["spread"] = matrices["first"] / 2
        for name, is_factor in zip(_ROOTS, self.form.triangular, strict=True):
            if name in wanted:
                root = self.given[name]
                value = xp.matmul(matrices[_ENTERS[name]], xp.where(xp.isfinite(root), root, 0))
                if name == "root" and split is not None:
                    value = self._by_split_root(xp, split, value, [run[0] for run in runs])
                found[name] = tril(value) if is_factor else value
        return [reduced(found[name], shapes[name]) for name in wanted]

    def _by_split_root(self, xp: Any, split: Split, by_kept: Any, by_states: list[Any]) -> Any:
        mean, root = (
            xp.where(xp.isfinite(x), x, 0).swapaxes(-1, -2) for x in (self.mean, self.root)
        )
        by_fitted = reduced(by_states[0][..., 0, :, None] * mean, by_kept.shape)
        by_fitted = by_fitted + xp.matmul(first_axis_last(by_states[1][..., 0, :]), root)
        return by_kept * split.kept[..., None, :] ** 2 + by_fitted * split.fitted[..., None, :]


def _factors(name: str, by_state: Any, by_output: Any, r: Any, e: Any, z: Any) -> tuple[Any, Any]:
    """The two means whose product is part of the gradient by a matrix."""
    if name in "CR":
        return by_output, z if name == "C" else e
    if name == "first":
        return by_state[..., :1, :], r[..., :1, :]
    return by_state[..., 1:, :], z[..., :-1, :] if name == "A" else r[..., 1:, :]


class KalmanLogProb(Node):
    """Takes the fields of a ``System``, then data (..., T, m).

    Args:
        seen: Booleans (..., T, m or 1) that are false at missing entries, or None.
    """

    input_names = (
        *("loc", "scale_tril", "covariance"),
        *("transition_matrix", "loc", "scale_tril"),
        *("observation_matrix", "loc", "scale_tril"),
        "x",
    )

    def __init__(self, form: Form, seen: Any) -> None:
        self.form, self.seen = form, seen

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any]:
        self.keep_inputs(inputs)
        with quietly_on(inputs[0]) as xp:
            seen = xp.ones((1, 1)) if self.seen is None else self.seen
            self.found = found = _Likelihood(xp, inputs, self.form, seen)
            self.singular = found.shared.singular
            found.total = cast(found.total, _arrays.native(inputs[3].dtype))
            return (found.total.copy(),)

    def backward(self, indexes: Sequence[int], upstream: Sequence[Variable]) -> list[Any]:
        inputs = self.kept_inputs()
        wanted = [index for index in indexes if inputs[index].dtype.kind == "f"]
        if chainer.config.enable_backprop:
            found = self._differentiable_gradients(inputs, wanted, upstream[0])
        else:
            with quietly_on(upstream[0].array) as xp:
                weight = cast(upstream[0].array, FLOAT64)
                arrays = self.found.gradients(xp, weight, [_NAMES[index] for index in wanted])
                found = [
                    new_variable(cast(array, inputs[i].dtype).reshape(inputs[i].shape), False)
                    for i, array in zip(wanted, arrays, strict=True)
                ]
        gradients = dict(zip(wanted, found, strict=True))
        return [gradients.get(index) for index in indexes]

    def _differentiable_gradients(
        self, inputs: Sequence[Variable], wanted: Sequence[int], upstream: Variable
    ) -> list[Any]:
        # Fresh Variables keep the partial derivatives apart when inputs share their ancestors.
        *fields, x = fresh = [F.identity(value) for value in inputs]
        log_prob = Filter(System(*fields), self.form, x, self.seen).log_prob()
        with quietly_on(upstream.array) as xp:
            total = self.found.total
            possible = xp.asarray(total != -INF)
            faults = xp.where((total != total) & (upstream.array != 0), total, 0)
        weight = plus(kept_where(as_dtype(upstream, FLOAT64), possible), faults)
        targets = [fresh[index] for index in wanted]
        return chainer.grad([log_prob], targets, [weight], enable_double_backprop=True)
