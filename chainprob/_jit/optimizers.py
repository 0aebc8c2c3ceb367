"""Chainer's update rules and hooks as kernels, which work in place on the rules' own state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chainer
import numpy as np
from chainer import optimizer_hooks
from chainer.optimizers import adam, momentum_sgd, rmsprop, sgd

from chainprob._chainer_internals import array_of, hooks_of, start_state
from chainprob._jit.builder import FLOAT32, steps
from chainprob._jit.watch import Watch
from chainprob.kernels import FLOAT64, Expr, Program, buffers, ops

_NORM = 8  # its offset in the scratch memory


def _flushed(x: Expr) -> Expr:
    """A dead unit's averages decay into the subnormals, where arithmetic is very slow."""
    return ops.where(abs(x) < ops.limit("tiny"), 0, x)


def _sgd(p: Expr, g: Expr, lr: Expr) -> list[Expr]:
    return [p - lr * g]


def _momentum(p: Expr, v: Expr, g: Expr, lr: Expr, momentum: Expr) -> list[Expr]:
    v = _flushed(v * momentum - lr * g)
    return [p + v, v]


def _rmsprop(is_inside: bool, p: Expr, ms: Expr, g: Expr, *numbers: Expr) -> list[Expr]:
    lr, alpha, rest, eps = numbers
    ms = _flushed(ms * alpha + rest * g * g)
    return [p - lr * g / (ops.sqrt(ms + eps) if is_inside else ops.sqrt(ms) + eps), ms]


def _adam(amsgrad: bool, adabound: bool, p: Expr, m: Expr, v: Expr, *rest: Expr) -> list[Expr]:
    g, rate1, rate2, alpha, eps, kept, eta, *bounds = rest[amsgrad:]
    m, v = _flushed(m + rate1 * (g - m)), _flushed(v + rate2 * (g * g - v))
    largest = ops.maximum(rest[0], v) if amsgrad else v
    step = alpha / (ops.sqrt(largest) + eps)
    step = ops.clip(step, *bounds) if adabound else step
    return [kept * p - eta * (step * m), m, v, *[largest] * amsgrad]


class _Method(NamedTuple):
    formula: Callable[..., list[Expr]]
    """Of the switches, the Parameter, its state, its gradient and the numbers."""
    switches: tuple[Any, ...]
    state: Sequence[str]
    numbers: Sequence[float]


def _method_of(rule: Any, hyper: dict[str, Any], t: int) -> _Method:
    """For step ``t``."""
    kind = type(rule)
    if kind is sgd.SGDRule:
        return _Method(_sgd, (), (), [hyper["lr"]])
    if kind is momentum_sgd.MomentumSGDRule:
        return _Method(_momentum, (), ("v",), [hyper["lr"], hyper["momentum"]])
    if kind is rmsprop.RMSpropRule:
        numbers = [hyper["lr"], hyper["alpha"], 1 - hyper["alpha"], hyper["eps"]]
        return _Method(_rmsprop, (bool(hyper["eps_inside_sqrt"]),), ("ms",), numbers)
    beta1, beta2, eta = hyper["beta1"], hyper["beta2"], hyper["eta"]
    alpha = hyper["alpha"] * (1 - float(beta2) ** t) ** 0.5 / (1 - float(beta1) ** t)
    numbers = [1 - beta1, 1 - beta2, alpha, hyper["eps"], 1 - eta * hyper["weight_decay_rate"], eta]
    amsgrad, adabound = bool(hyper["amsgrad"]), bool(hyper["adabound"])
    if adabound:
        final, pace = hyper["final_lr"] * hyper["alpha"] / rule.initial_alpha, hyper["gamma"] * t
        numbers += final * (1 - 1 / (pace + 1)), final * (1 + 1 / pace)
    return _Method(_adam, (amsgrad, adabound), ("m", "v", "vhat")[: 2 + amsgrad], numbers)


def _decayed(g: Expr, p: Expr, rate: Expr) -> list[Expr]:
    return [g + rate * p]


def _square(g: Expr) -> list[Expr]:
    return [g * g]


def _clipped(g: Expr, squares: Expr, threshold: Expr) -> list[Expr]:
    rate = threshold / ops.sqrt(squares)
    return [ops.where(rate >= 1, g, g * rate)]


_RULES = sgd.SGDRule, momentum_sgd.MomentumSGDRule, rmsprop.RMSpropRule, adam.AdamRule
_HOOKS = {optimizer_hooks.WeightDecay: "rate", optimizer_hooks.GradientClipping: "threshold"}


@functools.cache
def _program(formula: Any, switches: tuple[Any, ...], arity: int, dtype: np.dtype) -> Program:
    return steps.coarse(Program.trace(functools.partial(formula, *switches), arity), dtype)


def _is_packed(array: Any, like: np.ndarray) -> bool:
    is_array = type(array) is np.ndarray and array.flags.carray
    return is_array and array.shape == like.shape and array.dtype == like.dtype


def _suits_kernels(param: chainer.Parameter) -> bool:
    array = array_of(param)
    return _is_packed(array, array) and array.size > 0 and array.dtype in (FLOAT32, FLOAT64)


def _can_fuse(param: chainer.Parameter) -> bool:
    rule = param.update_rule
    if type(rule) not in _RULES or not rule.enabled or not _suits_kernels(param):
        return False
    if hooks_of(rule, "pre") or hooks_of(rule, "post"):
        return False
    start_state(rule, param)
    names = _method_of(rule, rule.hyperparam.get_dict(), 1).state
    return all(_is_packed(rule.state.get(name), array_of(param)) for name in names)


def _layers(hyper: Any) -> list[dict[str, Any]]:
    """What ``get_dict`` merges, with the later ones winning."""
    return [] if hyper is None else [*_layers(hyper.parent), vars(hyper)]


_COUNT = operator.attrgetter("t")


class FusedUpdate:
    """``optimizer.update()``, while it has ``numbers``. Rules with no kernel run themselves.

    A call's arrays are the stop flag, the numbers, each gradient, and then what is updated.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.params = optimizer, list(optimizer.target.params())
        arrays = [id(array_of(param)) for param in self.params]
        is_tied = len(set(arrays)) < len(arrays)  # Chainer updates such an array twice, in turn
        self._is_fused = [not is_tied and _can_fuse(param) for param in self.params]
        self._fused = [p for p, flag in zip(self.params, self._is_fused, strict=True) if flag]
        self._others = [p for p, flag in zip(self.params, self._is_fused, strict=True) if not flag]
        self._rules = [param.update_rule for param in self._fused]
        self._hooks = list(hooks_of(optimizer, "pre").values())
        self.fuses_hooks = not self._others and all(type(hook) in _HOOKS for hook in self._hooks)
        self._groups: list[tuple[Any, list[dict[str, Any]], tuple[Any, ...]]] = []
        self._arrays: list[np.ndarray] = []
        self._size = 64
        batch = self._hook_steps() if self.fuses_hooks else []
        batch += self._rule_steps(len(self._hooks) * self.fuses_hooks)
        scratch = buffers.aligned((self._size,), np.dtype(np.uint8))
        self._run = steps.Batch(batch).on(scratch) if self._fused else None
        self._watch, self._counts = self._watched(), list(map(_COUNT, self._rules))
        self._post_hooks = hooks_of(optimizer, "post")

    def _borrow(self, size: int) -> Any:
        self._size += size
        return steps.Place(steps.SCRATCH, self._size - size)

    def _slot(self, array: np.ndarray) -> Any:
        self._arrays.append(array)
        return self._whole(1 + len(self._fused) + len(self._arrays), array)

    @staticmethod
    def _whole(slot: int, like: np.ndarray) -> Any:
        return steps.Place(slot, 0, like.dtype, (), (like.itemsize,))

    @staticmethod
    def _number(index: int) -> Any:
        return steps.Place(1, index * FLOAT64.itemsize, FLOAT64, (), (0,))

    def _kernel(self, formula: Any, switches: Any, like: Any, reads: Any, writes: Any) -> Any:
        program = _program(formula, switches, len(reads), like.dtype)
        sums = [len(reads)] * (formula is _square)
        return steps.formulas(program, like.dtype, (like.size,), reads + writes, sums, self._borrow)

    def _hook_steps(self) -> list[Any]:
        batch, norm = [], steps.Place(steps.SCRATCH, _NORM, FLOAT64, (), (0,))
        arrays = list(map(array_of, self._fused))
        pairs = [(self._whole(2 + index, array), array) for index, array in enumerate(arrays)]
        for index, hook in enumerate(self._hooks):
            number = self._number(index)
            if type(hook) is optimizer_hooks.WeightDecay:
                for g, x in pairs:
                    batch += self._kernel(_decayed, (), x, [g, self._slot(x), number], [g])
                continue
            batch.append(steps.zero(norm, FLOAT64.itemsize))
            for g, x in pairs:
                batch += self._kernel(_square, (), x, [g], [norm])
            for g, x in pairs:
                batch += self._kernel(_clipped, (), x, [g, norm, number], [g])
        return batch

    def _rule_steps(self, count: int) -> list[Any]:
        """Rules that must agree share their numbers. ``count`` numbers come before theirs."""
        batch, groups = [], {}
        for index, (param, rule) in enumerate(zip(self._fused, self._rules, strict=True)):
            hyper, array = rule.hyperparam, array_of(param)
            source = hyper.parent if len(vars(hyper)) == 1 else hyper
            key = type(rule), id(source), int(rule.t), getattr(rule, "initial_alpha", None)
            if key not in groups:
                method = _method_of(rule, rule.hyperparam.get_dict(), 1)
                groups[key] = method, range(count, count + len(method.numbers))
                count += len(method.numbers)
                self._groups.append((rule, _layers(hyper), method.switches))
            method, numbers = groups[key]
            updated = [self._slot(x) for x in (array, *(rule.state[k] for k in method.state))]
            reads = [*updated, self._whole(2 + index, array), *map(self._number, numbers)]
            batch += self._kernel(method.formula, method.switches, array, reads, updated)
        return batch

    def _watched(self) -> Watch:
        watch, hooks = Watch(), hooks_of(self.optimizer, "pre")
        watch.add_links(self.optimizer.target.links())
        watch.add(vars(self.optimizer), "target", "_hookable")
        watch.add(hooks, *hooks)
        watch.add_length(hooks)
        for param in self.params:
            watch.add_array(param)
            watch.add(vars(param), "update_rule")
            if param.update_rule is not None:
                watch.add(vars(param.update_rule), "enabled")
        for rule in self._rules:
            watch.add(vars(rule), "hyperparam", "_state")
            watch.add(rule.state, *rule.state)
            for collection in vars(rule.hyperparam), hooks_of(rule, "pre"), hooks_of(rule, "post"):
                watch.add_length(collection)
        return watch

    def numbers(self) -> list[float] | None:
        """For the next step, or None if these kernels are no longer the right ones."""
        if not self._watch.holds() or list(map(_COUNT, self._rules)) != self._counts:
            return None
        numbers = []
        for hook in self._hooks if self.fuses_hooks else ():
            numbers.append(getattr(hook, _HOOKS[type(hook)]))
        for rule, layers, switches in self._groups:
            method = _method_of(rule, functools.reduce(operator.or_, layers), rule.t + 1)
            if method.switches != switches:
                return None
            numbers += method.numbers
        return numbers

    def __call__(self, numbers: list[float], gradients: Sequence[Any]) -> None:
        """``gradients`` are the arrays that the fused Parameters hold, in order."""
        optimizer = self.optimizer
        optimizer.t += 1
        for rule in self._rules:
            rule.t += 1
        self._counts = list(map(_COUNT, self._rules))
        if self._run:
            self._run((steps.Batch.NEVER, np.array(numbers, FLOAT64), *gradients, *self._arrays))
        for param in self._others:
            param.update()
        if self._post_hooks:
            optimizer.reallocate_cleared_grads()
            optimizer.call_hooks("post")

    def packed_gradients(self) -> list[np.ndarray]:
        """After other code has had the gradients, and may have replaced them."""
        for param in self._fused:
            if not _is_packed(param.grad, array_of(param)):
                param.grad = np.array(param.grad, param.dtype, order="C")
        return [param.grad for param in self._fused]
