"""Keep a function's recordings, and find or make the one that fits each call."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from chainprob._chainer_internals import is_observed, settings
from chainprob._jit import outside
from chainprob._jit.arguments import Arguments, NotOnHost
from chainprob._jit.patches import RunsEagerly
from chainprob._jit.recording import Pattern, Recording, Run, record
from chainprob.kernels import use_compiled

_MOST_SIGNATURES, _MANY_RECORDINGS = 32, 16
MOST_PATHS = 4


@dataclasses.dataclass
class Paths:
    """The recordings for one signature and config: one for each way that edge data have gone."""

    config: dict[str, Any]
    recordings: list[Recording] = dataclasses.field(default_factory=list)
    attempts: int = 0
    patterns: list[Pattern | None] = dataclasses.field(default_factory=list)
    why_eager: str = ""


class Replay(NamedTuple):
    """A first phase that has run. Its frame has to be given back."""

    recording: Recording
    results: list[Any]
    frame: Any
    slots: list[Any]
    state: Any
    arguments: Arguments
    paths: Paths


class Recorder:
    """A subclass says what to record, and what a replay or an eager call returns."""

    def __init__(self, function: Callable[..., Any], caller: str) -> None:
        if not callable(function):
            raise TypeError(f"{caller} takes a function, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._caller = function, caller
        self._signatures: dict[tuple[Any, ...], list[Paths]] = {}
        self._count = 0
        self._latest: Recording | str = "It has not been called yet."

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)

    def _traced(self, *args: Any, **named: Any) -> Any:
        return self._function(*args, **named)

    def _finish(self, run: Run) -> Any:
        return run.result

    def _first_patterns(self) -> list[Pattern | None]:
        return []

    def _warn(self, message: str) -> None:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        warnings.warn(f"{self._caller}: {name} {message}", RuntimeWarning, stacklevel=5)

    def _paths(self, key: tuple[Any, ...]) -> Paths:
        config, signatures = settings(), self._signatures
        for paths in signatures.get(key, ()):
            if paths.config == config:
                return paths
        for oldest in list(signatures)[: 1 - _MOST_SIGNATURES]:
            signatures.pop(oldest, None)
        paths = Paths(config, patterns=self._first_patterns())
        signatures[key] = [paths, *signatures.pop(key, ())][:_MOST_SIGNATURES]
        return paths

    def _replay(self, args: tuple[Any, ...], named: dict[str, Any]) -> Replay | None:
        """None if this call has to run eagerly."""
        if is_observed():
            return None
        try:
            arguments = Arguments(args, named)
        except NotOnHost:
            self._latest = "It runs eagerly, because its arrays are not NumPy's."
            return None
        paths = self._paths(tuple(arguments.key))
        for recording in paths.recordings:
            if replay := self._try(recording, arguments, paths):
                return replay
        if (new := self._record(paths, args, named)) and (
            replay := self._try(new, arguments, paths)
        ):
            return replay
        self._latest = f"It runs eagerly, because {paths.why_eager or 'no recording fits'}."
        return None

    def _try(self, recording: Recording, arguments: Arguments, paths: Paths) -> Replay | None:
        reached, plan = recording.outside.inputs(), recording.plan
        if reached is None:
            paths.recordings, paths.attempts = [], 0
            return None
        slots = plan.slots_for(arguments.inputs, reached)
        state = recording.outside.state(arguments.generators) if recording.has_effects else ()
        frame = plan.borrow_frame()
        results = plan.run(frame, 0, slots)
        if results is None:
            # Otherwise a draw that leaves the path would be replaced by another, which is a bias.
            outside.restore(state)
            plan.give_back(frame)
            return None
        self._latest = recording
        return Replay(recording, results, frame, slots, state, arguments, paths)

    def _record(self, paths: Paths, args: Any, named: Any) -> Recording | None:
        if not use_compiled():
            paths.why_eager = "the compiled backend is off"
        if paths.why_eager:
            return None
        if paths.attempts >= MOST_PATHS:
            paths.why_eager = "the data keep taking it along new paths"
            self._warn(f"runs eagerly on some calls, because {paths.why_eager}")
            return None
        try:
            new = record(self._traced, (args, named), self._finish, paths.patterns)
        except RunsEagerly as reason:
            raise _Unrecorded(self, paths, reason) from None
        paths.attempts += 1
        paths.recordings = [*paths.recordings, new]
        self._count += 1
        if self._count == _MANY_RECORDINGS:
            self._warn(
                f"has been recorded {self._count} times, because shapes, ints, Links or settings "
                "keep changing. Pad to a few shapes, and pass a changing int as an array."
            )
        return new

    def _eagerly(self, *args: Any, **named: Any) -> Any:
        return self._traced(*args, **named)

    def _returned(self, replay: Replay) -> Any:
        recording = replay.recording
        recording.plan.give_back(replay.frame)
        return recording.rebuild(recording.finished(replay.results))

    def __call__(self, *args: Any, **named: Any) -> Any:
        try:
            replay = self._replay(args, named)
        except _Unrecorded as error:
            failure = error
        else:
            return self._eagerly(*args, **named) if replay is None else self._returned(replay)
        result = self._eagerly(*args, **named)  # if this raises, the data were at fault
        failure.settle()
        return result

    def explain(self) -> None:
        """Print the kernels of the latest call, and what stayed in Python."""
        if isinstance(self._latest, str):
            print(self._latest)
        else:
            print(f"  {'step':<8}{'elements':>9}  from", *self._latest.plan.describe(), sep="\n")


class _Unrecorded(Exception):
    def __init__(self, recorder: Recorder, paths: Paths, reason: RunsEagerly) -> None:
        self.recorder, self.paths, self.reason = recorder, paths, reason

    def settle(self) -> None:
        """The eager call has succeeded, so the fault is the recording's."""
        paths, reason = self.paths, self.reason
        paths.attempts += 1
        self.recorder._latest = f"It runs eagerly, because {reason}."
        if not reason.for_now or paths.attempts >= MOST_PATHS:
            paths.why_eager = str(reason)
            if not reason.is_expected or reason.for_now:
                self.recorder._warn(f"runs eagerly, because {reason}")
