"""``jit_update``, and the Trainer's updater that uses it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable

from chainprob._arrays import type_name
from chainprob._chainer_internals import (
    converted_batch,
    has_plain_gradients,
    new_variable,
    set_gradient,
)
from chainprob._jit.function import Function, gradients_of_loss, scalar_loss
from chainprob._jit.optimizers import FusedUpdate
from chainprob._jit.recorder import Recorder, Replay
from chainprob._jit.recording import Run


def _shares_among_ranks(optimizer: Any) -> bool:
    module = sys.modules.get("chainermn.optimizers")
    return module is not None and type(optimizer) is module._MultiNodeOptimizer


class Update(Recorder):
    def __init__(self, optimizer: Any, function: Callable[..., Any]) -> None:
        super().__init__(function, "jit_update")
        if not hasattr(optimizer, "update") or isinstance(optimizer, dict):
            raise TypeError(f"jit_update takes an optimizer, not {type_name(type(optimizer))}")
        if getattr(optimizer, "target", None) is None:
            raise ValueError("jit_update: call the optimizer's setup(link) first")
        self._optimizer, self._is_shared = optimizer, _shares_among_ranks(optimizer)
        self._own = optimizer.actual_optimizer if self._is_shared else optimizer
        self._as_node = Function(function)
        self._fused: FusedUpdate | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Update, (self._optimizer, self._function)

    def _traced(self, *args: Any, **named: Any) -> Any:
        return scalar_loss(self._caller, self._function(*args, **named))

    def _finish(self, run: Run) -> Any:
        return run.result.array, gradients_of_loss(run.result, run.differentiable_inputs())

    def _by_optimizer(self, function: Any, args: Any, named: Any) -> Variable:
        losses = []

        def loss() -> Variable:
            losses.append(scalar_loss(self._caller, function(*args, **named)))
            return losses[-1]

        self._optimizer.update(loss)
        return new_variable(losses[-1].array, False)

    def _eagerly(self, *args: Any, **named: Any) -> Variable:
        return self._by_optimizer(self._function, args, named)

    def __call__(self, *args: Any, **named: Any) -> Variable:
        if has_plain_gradients(self._own):
            return super().__call__(*args, **named)
        loss = self._by_optimizer(self._as_node, args, named)
        self._latest = self._as_node._latest
        return loss

    def _current(self) -> tuple[FusedUpdate, list[float]]:
        fused = self._fused
        if fused is None or not fused.holds() or (numbers := fused.numbers()) is None:
            fused = self._fused = FusedUpdate(self._own)
            numbers = fused.numbers()
        assert numbers is not None
        return fused, numbers

    def _returned(self, replay: Replay) -> Variable:
        loss, arrays = super()._returned(replay)
        fused, numbers = self._current()
        inputs = [*replay.arguments.variables.values(), *replay.recording.outside.variables]
        found = dict(zip(map(id, inputs), arrays, strict=True))
        gradients = [found.pop(id(param), None) for param in fused.params]
        is_usual = not (found or self._is_shared or fused.needs_python_first)
        for param, gradient in zip(fused.params, gradients, strict=True):
            set_gradient(param, gradient)
            is_usual &= gradient is not None
        if not is_usual or len(inputs) != len(gradients):
            self._spread(fused.params, inputs, arrays)
            self._own.reallocate_cleared_grads()
            if self._is_shared and not self._averaged():
                return new_variable(loss, False)
            if fused.needs_python_first:
                self._own.call_hooks("pre")
                fused, numbers = self._current()
            gradients = fused.packed_gradients()
        fused(numbers, gradients)
        return new_variable(loss, False)

    @staticmethod
    def _spread(params: list[Any], inputs: list[Variable], arrays: list[Any]) -> None:
        """What ``backward`` does beyond the target: add to other leaves, and go on upstream."""
        for param in params:
            set_gradient(param, None)
        pairs = [
            (x, new_variable(g, False))
            for x, g in zip(inputs, arrays, strict=True)
            if g is not None
        ]
        with chainer.force_backprop_mode():
            chainer.backward([F.identity(x) for x, _ in pairs], [g for _, g in pairs])

    def _averaged(self) -> bool:
        """ChainerMN's first update only sends every rank the same Parameters."""
        shared = self._optimizer
        if shared.is_changed(shared.target):
            shared.communicator.bcast_data(shared.target)
            return False
        shared.communicator.multi_node_mean_grad(shared.target, shared.zero_fill)
        return True


def jit_update(optimizer: chainer.Optimizer, f: Callable[..., Any]) -> Any:
    """Record a whole training step: the loss, its gradients and the update.

    SGD, MomentumSGD, RMSprop and Adam with its variants run as kernels, as do ``WeightDecay`` and
    ``GradientClipping``. Their state stays in the optimizer. Other rules and hooks run their own
    code, and ChainerMN's optimizer averages the gradients in between.

    Args:
        optimizer: Any optimizer that has been set up.
        f: Returns the loss, as a Variable that holds one float.

    Returns:
        ``step(*args)``, which does what ``optimizer.update(f, *args)`` does, and returns the loss
        as a Variable with no graph.
    """
    return Update(optimizer, f)


class JitUpdater(chainer.training.StandardUpdater):
    """A ``StandardUpdater``, with the same arguments, whose steps go through :func:`jit_update`."""

    _step: Any = None

    def update_core(self) -> None:
        iterator, optimizer = self.get_iterator("main"), self.get_optimizer("main")
        loss = self.loss_func or optimizer.target
        if self._step is None or self._step._function is not loss:
            self._step = jit_update(optimizer, loss)
        batch = converted_batch(self, iterator.next())
        if isinstance(batch, dict):
            self._step(**batch)
        else:
            self._step(*(batch if isinstance(batch, tuple) else (batch,)))
        if self.auto_new_epoch and iterator.is_new_epoch:
            optimizer.new_epoch(auto=True)
