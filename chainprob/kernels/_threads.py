"""A small pool of threads for loops that release the GIL.

Numba's own threading layers abort in a forked child or under concurrent use; this one does neither.
"""

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numba

_jobs: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
_workers: list[threading.Thread] = []


def _forget_workers() -> None:
    global _jobs  # noqa: PLW0603
    _jobs = queue.SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def _serve(jobs: queue.SimpleQueue[list[Any]]) -> None:
    while True:
        job = jobs.get()
        job[0](job[1])
        del job


def _offer(job: list[Any], parts: int) -> None:
    helpers = min(parts, numba.config.NUMBA_NUM_THREADS) - 1
    while len(_workers) < helpers:
        worker = threading.Thread(target=_serve, args=(_jobs,), name="chainprob", daemon=True)
        try:
            worker.start()
        except RuntimeError:  # no more threads, or the interpreter is exiting: work alone
            break
        _workers.append(worker)
    for _ in range(min(helpers, len(_workers))):
        _jobs.put(job)


def share(loop: Callable[[int], bool], plan: Any, parts: int, buffers: Any) -> None:
    """Run ``loop`` on ``plan`` here and on idle workers, until all its parts have finished."""
    address = plan.buffer_info()[0]
    # The job keeps the memory alive for a worker even if this thread is interrupted.
    job = [loop, address, plan, buffers]
    _offer(job, parts)
    while not loop(address):
        time.sleep(1e-5)
    job[3] = None


def in_parts(work: Callable[[int, int], Any], count: int, parts: int) -> None:
    """Call ``work(start, stop)`` on ``parts`` slices of ``range(count)``, on any idle threads."""
    unclaimed = list(reversed(range(parts)))
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def claim_parts(_: Any = None) -> None:
        while True:
            try:
                part = unclaimed.pop()
            except IndexError:
                return
            try:
                work(count * part // parts, count * (part + 1) // parts)
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

    _offer([claim_parts, None], parts)
    claim_parts()
    for error in [outcomes.get() for _ in range(parts)]:
        if error is not None:
            raise error
