"""The conformance checks for any distribution."""

from __future__ import annotations

import math
import numbers
from typing import Any

import chainer
import chainer.functions as F
import numpy as np
from chainer import Variable
from chainer.backends import cuda

from chainprob import _arrays
from chainprob._distribution import draw, on_own_device, require_distribution
from chainprob.testing import _fit
from chainprob.testing._derived import check_derived
from chainprob.testing._gradients import check_grads
from chainprob.testing._options import check_order
from chainprob.testing._parametrise import DATA, parametrise
from chainprob.testing._surfaces import with_volume

_MOMENTS = ("mean", "variance", "stddev", "mode")
_TAILS = ("cdf", "log_cdf", "survival_function", "log_survival_function")
_MEMBERS = 6
_ATOMS = 3
_BATCHES = 20


def check_distribution(
    dist: chainer.Distribution, *, samples: int = 20000, order: int = 1, seed: int = 0
) -> None:
    """Check that a distribution's methods agree with one another.

    It covers shapes, gradients, normalisation, and samples against the stated mean, variance,
    median, density and cdf. A ``crps`` of the class's own is compared with the cdf's. Methods that
    raise ``NotImplementedError`` are left out. Use a small batch, with parameters inside their
    domains rather than on an edge. The checks run on a float64 copy, so ``dist`` and the global
    random state do not change. Where a value keeps recurring among the samples, ``log_prob`` is
    read as a mass. A parameter that moves such a value, as a bound of ``Censored`` does, is held
    fixed for each method that then has no derivative.

    Args:
        dist: Any chainprob or Chainer distribution.
        samples: The number of draws for the statistical checks.
        order: The highest derivative to check.
        seed: Fixes the draws.

    Raises:
        AssertionError: Naming the class, the check and the numbers that disagree.
    """
    caller = "check_distribution"
    require_distribution(caller, "dist", dist)
    if not isinstance(samples, numbers.Integral):
        raise TypeError(f"{caller}: samples must be an int, not {samples!r}")
    if samples < 1000:
        raise ValueError(
            f"{caller}: the statistical checks need at least 1000 samples, not {samples}"
        )
    check_order(caller, order)
    try:
        with np.errstate(all="ignore"), on_own_device(dist):
            rng = dist.xp.random.default_rng(seed)
            leaves, rebuild = parametrise(dist)
            _check_shapes(dist, rng)
            wide = rebuild(leaves)
            with chainer.no_backprop_mode():
                x = draw(wide, (samples,), rng).array
                _check_samples(wide, x, seed)
            _check_gradients(leaves, rebuild, x, order)
            _check_pathwise(leaves, rebuild, samples, rng)
            with chainer.force_backprop_mode():
                check_derived(
                    rebuild(leaves),
                    leaves,
                    x,
                    lambda read, name: _is_smooth(lambda v: read(rebuild(v)), leaves, name),
                )
    except AssertionError as error:
        raise AssertionError(f"{type(dist).__name__}: {error}") from None


def _offered(dist: Any, name: str, *args: Any) -> Any:
    try:
        member = getattr(dist, name)
        return member(*args) if args else member
    except NotImplementedError:
        return None


def _host(value: Any) -> np.ndarray:
    return np.asarray(cuda.to_cpu(value.array if isinstance(value, Variable) else value))


def _is_discrete(dist: Any, x: Any) -> bool:
    if getattr(getattr(dist, "domain", None), "discrete", False):
        return True
    draws = _host(x)
    return x.dtype.kind != "f" or bool((draws == np.floor(draws)).all())


def _expect_shape(what: str, value: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(value, Variable):
        raise AssertionError(f"{what} is a {type(value).__name__}, not a Variable")
    if value.shape != shape:
        raise AssertionError(f"{what} has shape {value.shape}, not {shape}")


def _check_shapes(dist: Any, rng: Any) -> None:
    batch, event = dist.batch_shape, dist.event_shape
    for lead in ((), (3,), (2, 5)):
        x = draw(dist, lead, rng)
        _expect_shape(f"sample({lead})", x, lead + batch + event)
        _expect_shape(f"log_prob of shape {x.shape}", dist.log_prob(x), lead + batch)
    for name in (*_MOMENTS, "entropy"):
        if (value := _offered(dist, name)) is not None:
            _expect_shape(name, value, batch if name == "entropy" else batch + event)


def _check_samples(dist: Any, x: Any, seed: int) -> None:
    draws, log_prob = _host(x).astype(np.float64), _host(dist.log_prob(x))
    if not np.isfinite(log_prob).all():
        index = tuple(np.argwhere(~np.isfinite(log_prob))[0])
        raise AssertionError(f"its own sample {draws[index]} has log_prob {log_prob[index]}")
    stated = {name: _offered(dist, name) for name in ("mean", "variance", "entropy")}
    mean, variance, entropy = (None if v is None else _host(v) for v in stated.values())
    squares = None
    if getattr(dist, "is_circular", False) and mean is not None:
        draws = mean + np.angle(np.exp(1j * (draws - mean)))
        squares = 1 - np.cos(draws - mean)
    finite_spread = variance is None or np.isfinite(variance)
    if mean is not None:
        _fit.check_average("mean", draws, np.where(finite_spread, mean, np.nan))
    if variance is not None:
        centre = draws.mean(axis=0) if mean is None else mean
        squares = (draws - centre) ** 2 if squares is None else squares
        _fit.check_average("variance", squares, variance)

    device = _arrays.device_of(x)
    discrete = _is_discrete(dist, x)
    for member in list(np.ndindex(*dist.batch_shape))[:_MEMBERS]:
        index = (slice(None), *member)

        def at(method: str, points: np.ndarray, index: Any = index) -> np.ndarray | None:
            shape = (len(points), *[1] * len(dist.batch_shape), *dist.event_shape)
            full = np.broadcast_to(points.reshape(shape), (len(points), *x.shape[1:]))
            value = _offered(dist, method, device.send(full.astype(x.dtype)))
            return None if value is None else _host(value)[index]

        try:
            member_draws = with_volume(dist, draws[index], log_prob[index], at, seed)
            _fit.check_density(*member_draws, discrete=discrete, seed=seed)
        except AssertionError as error:
            raise AssertionError(f"at batch index {member}, {error}" if member else error) from None
    if entropy is not None:
        _fit.check_average("entropy", -log_prob, entropy)


def _split_at_atoms(dist: Any, x: Any) -> tuple[Any, Any]:
    """A few draws for each member where it has a density, and a few at its atoms, or None."""
    if _is_discrete(dist, x):
        return None, x[:2]
    draws = _host(x).reshape(len(x), math.prod(dist.batch_shape), math.prod(dist.event_shape))
    is_atom = np.apply_along_axis(_fit.at_atoms, 0, draws)
    # Within an event, a constant is part of the support's shape, like a triangle's zeros.
    varies = np.ptp(draws, axis=0) > 0
    is_atom = (is_atom & varies).any(axis=-1) | ~varies.any(axis=-1)
    if not is_atom.any():
        return x[:2], None
    smooth, atoms = [], []
    for member, chosen in zip(draws.swapaxes(0, 1), is_atom.T, strict=True):
        values = np.unique(member[chosen] if chosen.any() else member, axis=0)
        atoms.append(values[np.linspace(0, len(values) - 1, _ATOMS, dtype=int)])
        smooth.append(member[np.argsort(chosen, kind="stable")[:2]])

    def joined(members: list[np.ndarray]) -> Any:
        return _arrays.device_of(x).send(np.stack(members, 1).reshape(-1, *x.shape[1:]))

    return joined(smooth) if (~is_atom).sum(axis=0).min() >= 2 else None, joined(atoms)


def _is_smooth(evaluate: Any, values: dict[str, Variable], name: str) -> bool:
    """A second difference shrinks with the square of the step, but not at a kink or a jump."""
    array, xp = values[name].array, values[name].xp
    size = xp.where(xp.isfinite(array), 1 + abs(array), 0)
    size = size * (1 + xp.arange(array.size).reshape(array.shape) * 0.618 % 1)  # parts any ties

    def at(step: float) -> np.ndarray:
        with chainer.no_backprop_mode():
            return _host(evaluate({**values, name: Variable(xp.asarray(array + step * size))}))

    def bend(step: float) -> np.ndarray:
        up, down = at(step), at(-step)
        return np.where((up == middle) & (down == middle), 0, abs(up + down - 2 * middle))

    middle = at(0)
    near, far, rounding = bend(1e-6), bend(1e-4), 1e-11 * (1 + abs(middle))
    return bool((np.isfinite(near) & ~(near > far / 1000 + rounding)).all())


def _check_gradients(leaves: dict[str, Variable], rebuild: Any, x: Any, order: int) -> None:
    dist = rebuild(leaves)
    domain = getattr(dist, "domain", None)
    retract = domain.retract if domain is not None else lambda value: value
    smooth, atoms = _split_at_atoms(dist, x)
    if getattr(dist, "is_circular", False) and smooth is not None:
        smooth = dist.mean.array + 0.3 * smooth  # keep clear of where the cdf ends

    def check(name: str, *data: Any, moves_data: bool = False) -> None:
        value = _offered(dist, name, *data)
        if value is None or value.dtype.kind != "f" or np.isnan(_host(value)).any():
            return

        def evaluate(values: dict[str, Variable]) -> Any:
            member = getattr(rebuild(leaves | values), name)
            if not data:
                return member
            return member(retract(values[DATA]) if moves_data else data[0])

        given = {DATA: Variable(data[0])} if moves_data else {}
        arguments = {
            key: leaf
            for key, leaf in leaves.items()
            if atoms is None or _is_smooth(evaluate, leaves | given, key)
        } | given
        try:
            if arguments:
                check_grads(evaluate, arguments, order=order)
        except AssertionError as error:
            raise AssertionError(f"the gradient of {name} is wrong: {error}") from None

    for name in ("log_prob", *_TAILS):
        if smooth is not None:
            check(name, smooth, moves_data=True)
        if atoms is not None:
            check(name, atoms)
    for name in ("entropy", *_MOMENTS):
        check(name)


def _check_pathwise(leaves: dict[str, Variable], rebuild: Any, samples: int, rng: Any) -> None:
    """The gradient of the samples' mean and variance must average to that of the stated ones."""
    dist = rebuild(leaves)
    mean, variance = _offered(dist, "mean"), _offered(dist, "variance")
    if not getattr(dist, "has_rsample", None) or mean is None or variance is None:
        return
    if not np.isfinite(_host(variance)).all():
        return

    def slopes(y: Variable) -> list[np.ndarray]:
        found = chainer.grad([F.sum(y)], list(leaves.values()))
        return [
            np.zeros(leaf.shape) if slope is None else _host(slope)
            for slope, leaf in zip(found, leaves.values(), strict=True)
        ]

    with chainer.force_backprop_mode():
        dist = rebuild(leaves)
        estimates: dict[str, list[Any]] = {"mean": [], "variance": []}
        for _ in range(_BATCHES):
            x = draw(dist, (samples // _BATCHES,), rng)
            circular = getattr(dist, "is_circular", False)
            squares = 1 - F.cos(x - mean.array) if circular else (x - mean.array) ** 2
            estimates["mean"].append(slopes(F.mean(x, axis=0)))
            estimates["variance"].append(slopes(F.mean(squares, axis=0)))
        if _is_discrete(dist, x.array):  # a straight-through gradient is right for the mean alone
            del estimates["variance"]
        for moment, batches in estimates.items():
            stated = slopes(getattr(dist, moment))
            for i, name in enumerate(leaves):
                what = f"pathwise gradient of the {moment} by {name}"
                _fit.check_average(what, np.array([batch[i] for batch in batches]), stated[i], 9)
