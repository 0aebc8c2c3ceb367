"""Filtering and smoothing on float64 Variables, differentiable to any order.

Only the predicted covariances and the regression need non-linear recursions. Everything else is a
linear recursion or a formula applied to all steps at once. Vectors are columns: (..., T, n, 1).
No state's covariance is ever inverted, so any may be singular.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import chainer.functions as F
from chainer import Variable

from chainprob._arrays import quietly_on
from chainprob.functions._arithmetic import as_dtype, kept_where, minus, plus, times
from chainprob.functions._elementwise import node_for
from chainprob.functions._kalman.covariances import Riccati, Update
from chainprob.functions._kalman.moments import Moments, without_residue
from chainprob.functions._kalman.recursions import LOG_SQRT_2PI
from chainprob.functions._kalman.regression import (
    Coefficients,
    Rotations,
    inverse_root,
    solution,
    with_data,
)
from chainprob.functions._kalman.semidefinite import semidefinite_root
from chainprob.functions._kalman.start import Split, split_start
from chainprob.functions._kalman.system import Form, System, square
from chainprob.functions._linalg._algebra import diagonal, identity_like
from chainprob.functions._sequences._linear import scan
from chainprob.functions._sequences._steps import (
    but_first,
    but_last,
    flipped,
    joined,
    product,
    sandwich,
    side_by_side,
    zeros_beside,
)
from chainprob.kernels import FLOAT64, Expr, formula, ops

_BEFORE, _AFTER, _LAST = slice(-1), slice(1, None), slice(-1, None)


@formula
def _log_normaliser(root: Expr, counts: Expr) -> Expr:
    return ops.where(counts != 0, ops.log(root) + LOG_SQRT_2PI, 0)


@formula
def _half_square(x: Expr) -> Expr:
    return 0.5 * x * x


class Filter:
    """The forward pass over ``x`` (..., T, m), of which ``seen`` (..., T, m or 1) counts.

    Data that are not finite count as 0, so that no gradient of another sequence meets them.
    ``nan_from_fault`` is NaN from such a step on, and 0 before it.
    """

    def __init__(self, system: System, form: Form, x: Variable, seen: Any) -> None:
        self.system = system = system.prepared(form)
        self.seen, self.steps = None if seen is None else seen[..., None], x.shape[-2]
        x = x if x.dtype.kind == "f" else as_dtype(x, FLOAT64)
        x = as_dtype(kept_where(x, seen), FLOAT64)[..., None]
        with quietly_on(x.array) as xp:
            timed = tuple(v.array for v in (system.A, system.root_Q, system.C, system.root_R))
            self.split = split_start(xp, system.root.array[..., 0, :, :], timed, form.diffuse)
        self.kept = system.root if self.split is None else self._columns(self.split.kept)
        self.R, first = square(system.root_R), plus(system.spread, square(self.kept))
        node = Riccati(self.steps, self.seen, form.triangular[2])
        (self.ahead,) = node.apply((first, system.A, square(system.root_Q), system.C, self.R))
        self.step, self.singular = Update.of(self.ahead, system.C, self.R, self.seen), node.singular
        with quietly_on(x.array) as xp:
            finite = xp.isfinite(x.array)
            self.impossible = xp.asarray(xp.isinf(x.array).any(axis=(-3, -2, -1)))
            is_sound = finite.all(axis=-2, keepdims=True)
            if self.singular is not None:
                is_sound = is_sound & ~self.singular[..., None, None]
            faults = xp.cumsum(xp.where(is_sound, 0.0, math.nan), axis=-3)
            self.nan_from_fault = faults + system.nan_if_invalid()
        self.maps = product(system.A, but_last(self.step.carry))
        x = minus(kept_where(x, finite), system.offset)
        pushes = plus(product(system.A, but_last(product(self.step.gain, x))), system.drift)
        self.mean = self._forwards(system.loc, pushes)
        self.error = minus(x, product(system.C, self.mean))
        self.white = product(self.step.whitener, self.error)
        if self.split is not None:
            columns = self._columns(self.split.fitted)
            self.columns = self._forwards(columns, zeros_beside(x, *columns.shape[-2:]))
            self.design = product(self.step.whitener, system.C, self.columns)
            self._rotated = self._rotate(self.split)

    def _columns(self, multipliers: Any) -> Variable:
        return times(self.system.root, multipliers[..., None, None, :])

    def _forwards(self, first: Variable, pushes: Variable) -> Variable:
        return scan(self.maps, joined((first, 1), (pushes, self.steps - 1)))

    def _from_later(self, by_state: Variable) -> Variable:
        """A value for each move as one for each step. The last step has nothing after it."""
        return joined((by_state, self.steps - 1), (zeros_beside(by_state, *by_state.shape[-2:]), 1))

    def _hindsight(self, white: Variable) -> Variable:
        """What whitened errors, at each step and after it, add to its predicted state."""
        now = product(flipped(product(self.step.whitener, self.system.C)), white)
        score = scan(flipped(self.maps), now, reverse=True)
        later = self._from_later(product(flipped(self.system.A), but_first(score)))
        own = product(self.step.gain, self.step.root_S, white)
        return plus(own, product(self.step.filtered, later))

    def _coefficients(self, split: Split, span: slice) -> tuple[Coefficients, Any]:
        """Their posteriors after 0 to T steps, cut to ``span``, and which are free."""
        (joint, _), (V, free) = self._rotated
        mean, q = solution(joint[..., span, :, :]), split.prior.shape[-1]
        with quietly_on(split.kept):
            unit, free = 1 / split.kept, free[..., :q]
        return Coefficients.of(mean, V[..., span, :q, :q], free[..., span, :], unit), free

    def _rotate(self, split: Split) -> list[tuple[Variable, Any]]:
        """V and the free columns with the data as one more column, and then with or without it."""
        with quietly_on(split.kept) as xp:
            plain = split.prior, 1 / split.kept
            fits = [(side_by_side(self.design, self.white), *with_data(xp, *plain))]
        if fits[0][0].shape[:-3] != self.design.shape[:-3]:  # many sequences share one covariance
            fits.append((self.design, *plain))
        found = []
        for design, prior, unit in fits:
            node, nothing = Rotations(prior, unit), zeros_beside(design, *design.shape[-2:])
            found.append((node.apply((joined((nothing, 1), (design, self.steps)),))[0], node.free))
        return [found[0], found[-1]]

    def _moments(
        self, mean: Variable, spread: Variable, span: slice, move: Callable[[Variable], Variable]
    ) -> Moments:
        """Add the regression. ``move`` takes the predicted columns to those that go with it."""
        if self.split is None:
            return Moments(mean, spread)
        found, columns = self._coefficients(self.split, span)[0], move(self.columns)
        mean, factor = plus(mean, product(columns, found.mean)), product(columns, found.root)
        if found.null is None:
            return Moments(mean, spread, factor)
        with quietly_on(mean.array) as xp:
            variances = abs(self.ahead.array.diagonal(0, -2, -1))
            early = variances[..., : variances.shape[-1], :].max(axis=-2, keepdims=True)
            in_units = found.null.array / self.split.kept[..., None, :, None]
            lengths = (in_units * in_units).sum(axis=-2, keepdims=True)
            scale = xp.sqrt((variances + early)[..., None] * lengths)
        return Moments(mean, spread, factor, without_residue(product(columns, found.null), scale))

    def predicted(self) -> Moments:
        """Each state, given the steps before it."""
        faults = Variable(self.nan_from_fault, requires_grad=False)
        first = Variable(self.system.nan_if_invalid(), requires_grad=False)
        faults = joined((first, 1), (but_last(faults), self.steps - 1))
        return self._moments(self.mean, self.ahead, _BEFORE, lambda x: x).shifted(faults)

    def outputs(self) -> Moments:
        """Each observation, given the steps before it."""
        return self.predicted().mapped(self.system.C).shifted(self.system.offset, self.R)

    def filtered(self) -> Moments:
        step = self.step
        mean = plus(self.mean, product(step.gain, self.error))
        found = self._moments(mean, step.filtered, _AFTER, lambda x: product(step.carry, x))
        return found.shifted(self.nan_from_fault)

    def _smoothed(self, spread: Variable) -> Moments:
        mean = plus(self.mean, self._hindsight(self.white))
        found = self._moments(mean, spread, _LAST, lambda x: minus(x, self._hindsight(self.design)))
        return found.shifted(self.nan_from_fault[..., -1:, :, :])

    def smoothed(self) -> Moments:
        """The covariance is a sum of positive terms, where the usual ``P - P N P`` would cancel.

        The later steps' score is ``info`` times the filter's error, plus independent noise.
        """
        system, step, back = self.system, self.step, flipped(self.maps)
        seen_through = product(step.whitener, system.C)
        info = scan(back, square(flipped(seen_through)), reverse=True, two_sided=True)
        by_noise = product(flipped(system.A), but_first(info), system.root_Q)
        by_noise = self._from_later(square(by_noise))
        info = self._from_later(sandwich(flipped(system.A), but_first(info)))
        now = product(flipped(seen_through), step.whitener)
        by_error = product(minus(now, product(flipped(step.carry), info, step.gain)), system.root_R)
        terms = plus(square(by_error), sandwich(flipped(step.carry), by_noise))
        noise = but_first(scan(back, terms, reverse=True, two_sided=True))
        noise = plus(self._from_later(sandwich(flipped(system.A), noise)), by_noise)
        left = minus(identity_like(info), product(step.filtered, info))
        return self._smoothed(plus(sandwich(left, step.filtered), sandwich(step.filtered, noise)))

    def draw(self, normal: Callable[[int, int], Variable]) -> Moments:
        """A posterior path as the mean. ``normal(steps, size)`` draws standard normal columns.

        The smoother's error on simulated data is distributed as it is on the real data. Errors are
        simulated rather than states, which may grow without bound.
        """

        def scatter(root: Variable, steps: int) -> Variable:
            return product(root, normal(steps, root.shape[-1]))

        system, step, start = self.system, self.step, normal(1, self.kept.shape[-1])
        first = plus(product(self.kept, start), scatter(semidefinite_root(system.spread), 1))
        noise = scatter(system.root_R, self.steps)
        learnt = product(system.A, but_last(product(step.gain, noise)))
        error = self._forwards(first, minus(scatter(system.root_Q, self.steps - 1), learnt))
        white = product(step.whitener, plus(product(system.C, error), noise))
        found = self._smoothed(self.ahead).shifted(minus(error, self._hindsight(white)))
        if self.split is None or found.factor is None:
            return found
        # The coefficients complete the same first state, so that the split changes no draw.
        with quietly_on(white.array) as xp:
            share = self.split.prior * xp.sqrt((1 - self.split.kept) / (1 + self.split.kept))
        root = self._coefficients(self.split, _LAST)[0].root
        evidence = F.sum(product(flipped(product(self.design, root)), white), -3, keepdims=True)
        missed = minus(product(flipped(root), times(start, share[..., None, :, None])), evidence)
        return found.shifted(product(found.factor, missed))

    def innovations(self) -> Variable:
        """The prediction errors, whitened; NaN if missing, or where the prediction is diffuse."""
        white, is_defined = self.white, self.seen
        if self.split is not None:
            found, free = self._coefficients(self.split, _BEFORE)
            with quietly_on(white.array) as xp:
                is_proper = (free[..., 1:, :] == free[..., :-1, :]).all(axis=-1)[..., None, None]
                is_defined = is_proper if is_defined is None else is_defined & is_proper
                V = inverse_root(
                    flipped(product(self.design, found.root)), xp.ones(white.shape[-2])
                )
            white = product(flipped(V), minus(white, product(self.design, found.mean)))
        with quietly_on(white.array) as xp:
            undefined = xp.full((), math.nan)
        return plus(kept_where(white, is_defined, undefined), self.nan_from_fault)[..., 0]

    def log_prob(self) -> Variable:
        with quietly_on(self.white.array) as xp:
            counts = xp.ones(()) if self.seen is None else self.seen[..., 0]
        cost = node_for(_log_normaliser).over([diagonal(self.step.root_S), counts], summed_axes=2)
        white = self.white
        if self.split is not None:
            found = self._coefficients(self.split, _LAST)[0]
            white = minus(white, product(self.design, found.mean))
            penalised = times(found.mean, self.split.prior[:, None])
            cost = plus(cost, node_for(_half_square).over([penalised], summed_axes=3))
            cost = minus(cost, found.log_volume[..., 0])
        return -plus(cost, node_for(_half_square).over([white], summed_axes=3))
