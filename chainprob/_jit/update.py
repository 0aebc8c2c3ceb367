"""``jit_update``, and the Trainer's updater that uses it."""

from __future__ import annotations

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
    set_gradients,
    shares_among_ranks,
)
from chainprob._jit.function import Function, gradients_of_loss, scalar_loss
from chainprob._jit.optimizers import FusedUpdate
from chainprob._jit.recorder import Recorder, Replay
from chainprob._jit.recording import Run


def _reached(replay: Replay) -> list[Variable]:
    """The inputs that have a gradient among the results."""
    recording = replay.recording
    inputs = [*replay.arguments.variables.values(), *recording.outside.variables]
    return [inputs[place] for place in recording.rebuild(replay.results)[-1]]


class Update(Recorder):
    def __init__(self, optimizer: Any, function: Callable[..., Any]) -> None:
        super().__init__(function, "jit_update")
        if not hasattr(optimizer, "update") or isinstance(optimizer, dict):
            raise TypeError(f"jit_update takes an optimizer, not {type_name(type(optimizer))}")
        if getattr(optimizer, "target", None) is None:
            raise ValueError("jit_update: call the optimizer's setup(link) first")
        self._optimizer, self._is_shared = optimizer, shares_among_ranks(optimizer)
        self._own = optimizer.actual_optimizer if self._is_shared else optimizer
        self._as_node = Function(function)
        self._fused: FusedUpdate | None = None
        self._route: tuple[Any, Any, list[int] | None] = None, None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Update, (self._optimizer, self._function)

    def _traced(self, *args: Any, **named: Any) -> Any:
        return scalar_loss(self._caller, self._function(*args, **named))

    def _finish(self, run: Run) -> Any:
        """The loss, then the gradients that there are, and last the places of their inputs."""
        gradients = gradients_of_loss(run.result, run.differentiable_inputs())
        places = [place for place, gradient in enumerate(gradients) if gradient is not None]
        return [run.result.array, *(gradients[place] for place in places), places]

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
        if fused is None or (numbers := fused.numbers()) is None:
            fused = self._fused = FusedUpdate(self._own)
            numbers = fused.numbers()
        assert numbers is not None
        return fused, numbers

    def _returned(self, replay: Replay) -> Variable:
        recording, arrays = replay.recording, replay.results
        recording.plan.give_back(replay.frame)
        if recording.has_reports:
            recording.finished(arrays)
        fused, numbers = self._current()
        route = self._route
        if route[0] is not recording or route[1] is not fused:
            route = self._route = recording, fused, self._order(replay, fused)
        if route[2] is not None:
            gradients = [arrays[index] for index in route[2]]
            set_gradients(fused.params, gradients)
            fused(numbers, gradients)
            return new_variable(arrays[0], False)
        self._spread(replay, fused.params)
        self._own.reallocate_cleared_grads()
        if not self._is_shared or self._averaged():
            if not fused.fuses_hooks:
                self._own.call_hooks("pre")
            fused, numbers = self._current()
            fused(numbers, fused.packed_gradients())
        return new_variable(arrays[0], False)

    def _order(self, replay: Replay, fused: FusedUpdate) -> list[int] | None:
        """Where each Parameter's gradient is, if no Python has to come before the update."""
        if replay.arguments.variables or self._is_shared or not fused.fuses_hooks:
            return None
        places = {id(x): index for index, x in enumerate(_reached(replay), 1)}
        if places.keys() != set(map(id, fused.params)):
            return None
        return [places[id(param)] for param in fused.params]

    @staticmethod
    def _spread(replay: Replay, params: list[Any]) -> None:
        """What ``backward`` does, which adds to leaves beyond the target and goes on upstream."""
        own, found, others = set(map(id, params)), {}, []
        for x, array in zip(_reached(replay), replay.results[1:], strict=False):
            if id(x) in own and id(x) not in found:
                found[id(x)] = array
            else:
                others.append((x, new_variable(array, False)))
        set_gradients(params, map(found.get, map(id, params)))
        with chainer.force_backprop_mode():
            chainer.backward([F.identity(x) for x, _ in others], [g for _, g in others])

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
