"""Runs one of SciPy's methods, and then makes sure that it ended at a minimum."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import chainer
import numpy as np
import scipy.optimize

from chainprob import _nesting
from chainprob.optimize._hessian import curvature_for
from chainprob.optimize._newton import Quadratic, gradients_cancel
from chainprob.optimize._objective import Objective
from chainprob.optimize._trials import Point, Trials

_TOLERANCE = 1e-9
_CONSTRAINED_TOLERANCE = 1e-4  # SciPy's constrained methods stop early, and nothing finishes them
_NEWTON_STEPS = 200
_NEWTON_CALLS = 3000
_STOPPED = 99  # SciPy's status for a callback's StopIteration


def minimize(
    func: Callable[..., chainer.Variable],
    start: Any,
    args: Any = (),
    method: str = "L-BFGS-B",
    *,
    jit: bool = False,
    **keywords: Any,
) -> Any:
    """Minimises `func` with ``scipy.optimize.minimize`` and its exact gradient.

    The search backs off from any trial point where the loss or its gradient is not finite, or
    where `func` raises a ``ValueError`` or an ``ArithmeticError``. At the start these are errors.
    Unless there are ``constraints``, Newton's steps finish what SciPy's method leaves.

    Args:
        func: As for `value_and_grad`.
        start: The starting point: anything that `chainprob.flatten` takes. It is left unchanged.
        args: More arguments for `func`.
        method: One of SciPy's methods that use a gradient. Those that need a Hessian get the exact
            one.
        jit: Whether to record `func`, under the rules of :doc:`/jit`, with `args` frozen.
        keywords: Passed on to SciPy, such as ``bounds``, ``tol``, ``callback`` and ``options``.

    Returns:
        SciPy's ``OptimizeResult``, with one more entry: ``params``, the minimiser as `func` takes
        it: the nesting of `start` with Variables for leaves, and a copy of each Link. ``success``
        means that the loss is finite and its gradient small: Newton's step would gain less than
        ``tol``, by default 1e-9, or than rounding hides. Otherwise ``message`` says why not.

    >>> from chainprob.optimize import minimize
    >>> x = np.array([1.0, 2.0, 6.0])
    >>> fit = minimize(lambda p: -F.sum(D.Normal(**p).log_prob(x)), {"loc": 0, "log_scale": 0})
    >>> print(f"{fit.params['loc'].item():.3f}")
    3.000
    """
    if "jac" in keywords:
        raise TypeError("minimize takes no jac: the gradient comes from func's graph")
    objective = Objective(func, start)
    args = args if isinstance(args, tuple) else (args,)
    trials = Trials(objective, args, *_box(keywords.get("bounds"), objective.start.size))
    if jit:
        objective.record(trials.first.x, args)
    if keywords.get("hess") is None and keywords.get("hessp") is None:
        keywords |= curvature_for(method, objective)
    constraints, tol = keywords.get("constraints"), keywords.get("tol")
    result = scipy.optimize.minimize(
        lambda x, *_: trials.for_scipy(x, descends=not constraints),
        trials.first.x.copy(),
        args,
        method,
        jac=True,
        **keywords,
    )
    result.setdefault("nit", trials.count)
    with np.errstate(all="ignore"):
        if constraints:
            point = _judge_constrained(trials, result, constraints, tol or 0)
        else:
            point = _finish(trials, result, keywords, _TOLERANCE if tol is None else tol)
    # trust-constr keeps "jac" for the constraints.
    result["grad" if "grad" in result else "jac"] = point.grad
    result.update(x=point.x, fun=point.loss, nfev=trials.count, njev=trials.count)
    # Not arrays: arithmetic on one of shape () gives a scalar, which Chainer's functions refuse.
    leaves, structure = _nesting.split(objective.unflatten(result.x), "start")
    result.params = structure.rebuild([chainer.as_variable(leaf) for leaf in leaves])
    return result


def _box(bounds: Any, size: int) -> tuple[np.ndarray, np.ndarray]:
    if bounds is None:
        bounds = [(None, None)]
    if isinstance(bounds, scipy.optimize.Bounds):
        low, high = bounds.lb, bounds.ub
    else:
        low = np.hstack([-np.inf if end is None else end for end, _ in bounds])
        high = np.hstack([np.inf if end is None else end for _, end in bounds])
    if np.size(low) not in (1, size):
        raise ValueError(f"minimize: start holds {size} numbers, but bounds has {np.size(low)}")
    if not np.all(low <= high):
        raise ValueError("minimize: each lower bound must be at most its upper bound")
    return np.full(size, low, float), np.full(size, high, float)


def _finish(trials: Trials, result: Any, keywords: dict[str, Any], tol: float) -> Point:
    """Takes Newton's steps from the best point until the gradient is small, and judges it."""
    options, point = keywords.get("options") or {}, trials.best
    last_step = options.get("maxiter") or result.nit + _NEWTON_STEPS
    last_call = options.get("maxfun") or options.get("maxfev") or 3 * trials.count + _NEWTON_CALLS

    def has_budget() -> bool:
        return result.nit < last_step and trials.count < last_call

    if not result.success and (not has_budget() or "callback" in str(result.get("message"))):
        return point
    while True:
        quadratic = Quadratic(trials, point)
        tolerance = tol * trials.unit(point)
        is_small = quadratic.promises_at_most(tolerance)
        better = quadratic.descend() if has_budget() else None
        is_stuck = better is None and has_budget()
        if better is not None:
            point, result.nit = better, result.nit + 1
            if _asks_to_stop(keywords.get("callback"), point, result):
                result.update(success=False, status=_STOPPED, message="`callback` stopped it.")
                return point
        if is_small or better is None:
            break
    again = trials.at(point.x)
    if again is None or abs(again.loss - point.loss) > 100 * quadratic.noise:
        return _conclude(result, point, "func gives different losses at one point: fix its draws.")
    if is_stuck:  # The loss may be noisier than its size suggests, where its terms cancel.
        is_small = quadratic.promises_at_most(
            max(1000 * _TOLERANCE * trials.unit(point), tolerance)
        )
    slope = np.max(abs(point.grad * quadratic.free) * quadratic.size)
    if is_small and (slope <= 1e-4 * trials.unit(point) or quadratic.is_smooth()):
        return _conclude(result, point)
    reach = max(1e-6 * trials.unit(point), 100 * quadratic.noise)
    if (is_small or is_stuck) and slope > 0 and gradients_cancel(trials, point, reach):
        return _conclude(result, point)
    steepest = np.argmax(abs(point.grad * quadratic.free) * quadratic.size)
    fault = (
        f"The gradient is not small: {point.grad[steepest]:.3g} for "
        f"{trials.objective.path_at(int(steepest))}. "
    )
    if not is_stuck and not is_small:
        return _conclude(result, point, fault + "The limit on iterations or calls was reached.")
    fault += "No step lowers the loss, which may have no minimum, or one at an edge or a kink."
    if trials.refusal:
        fault += f" At the last point refused, {trials.refusal}."
    return _conclude(result, point, fault)


def _judge_constrained(trials: Trials, result: Any, constraints: Any, tol: float) -> Point:
    point = trials.at(trials.clip(result.x))
    if point is None:
        return _conclude(result, trials.first, f"Where the search ended, {trials.refusal}.")
    if result.success:
        quadratic = Quadratic(trials, point, all_free=True)
        gain = quadratic.gain_within(constraints)
        allowed = max(tol, _CONSTRAINED_TOLERANCE) * max(abs(point.loss), trials.unit(point))
        if not gain <= allowed:
            fault = f"The gradient is not small: a step within the constraints gains {gain:.3g}."
            _conclude(result, point, fault + " Rescale the parameters, or lower tol.")
    return point


def _conclude(result: Any, point: Point, fault: str = "") -> Point:
    if bool(result.success) == bool(fault):
        result.status = 2 if fault else 0
    result.update(success=not fault, message=fault or "The gradient is small.")
    return point


def _asks_to_stop(callback: Callable[..., Any] | None, point: Point, result: Any) -> bool:
    """Calls back in whichever of SciPy's conventions `callback` follows."""
    if callback is None:
        return False
    state = scipy.optimize.OptimizeResult(result, x=point.x.copy(), fun=point.loss)
    try:
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=state)
        elif "tr_radius" in result:
            return bool(callback(state.x, state))
        else:
            callback(state.x)
    except StopIteration:
        return True
    return False
