"""The background thread that waits for fences and drives the native pool."""

import copy
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from ts_integrations.errors import DiskError, TrainStreamError
from ts_integrations.runtime import numa
from ts_integrations.runtime.cpus import default_threads
from ts_integrations.runtime.native import HostPool, choose_instruction_set
from ts_integrations.runtime.threads import Threads

T = TypeVar("T")


class Worker:
    """Runs jobs in order. Its threads start with the first job, and end when it is collected.

    After a failure the host's data is in an unknown state, so every later job fails too.
    """

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._instruction_set = choose_instruction_set(None)  # A bad one is refused now, not in mid-step.
        self._executor = Threads(1, "trainstream-update")
        self._failure: TrainStreamError | None = None
        self._process: int | None = None

    @property
    def threads(self) -> int:
        seat = numa.seat()
        near = sys.maxsize if seat is None else max(len(seat.cpus) // seat.ranks, 1)
        return self._threads or min(default_threads(), near)

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    @functools.cached_property
    def pool(self) -> HostPool:
        """For jobs. The pool's threads inherit the CPUs of the thread that starts them."""
        if (seat := numa.seat()) is not None and self.threads <= len(seat.cpus):
            os.sched_setaffinity(0, seat.cpus)  # Of this thread alone.
        return HostPool(self.threads, self._instruction_set)

    def submit(self, job: Callable[[], T], device: torch.device | None) -> Future[T]:
        self.settle_here()
        return self._executor.submit(self._run, job, device)

    def settle_here(self) -> None:
        """From now on its threads or its owner's memory exist in this process only."""
        self.check()
        self._process = os.getpid()

    def check(self) -> None:
        """Raise if any job has failed, or if this is a fork of the process that it works in."""
        if self._process not in (None, os.getpid()):
            raise TrainStreamError(
                "This process was forked from one that is training, and offloaded state and its threads stay "
                "with the parent. Make the optimizer after the fork, or start processes with spawn."
            )
        if self._failure is not None:
            raise copy.copy(self._failure) from self._failure.__cause__

    def fail(self, error: BaseException) -> None:
        """Treat an error on another thread as a job's, and raise it."""
        self.poison(error)
        raise _explain(error) from error

    def poison(self, error: BaseException) -> None:
        """Refuse all later work, since this error has cut a change of the state short."""
        # The error's own traceback would keep the optimizer alive.
        self._failure = self._failure or _explain(error)

    def _run(self, job: Callable[[], T], device: torch.device | None) -> T:
        self.check()
        try:
            if device is not None:  # A new thread starts on GPU 0, and would open a context there.
                torch.cuda.set_device(device)
            return job()
        except BaseException as error:
            self._failure = _explain(error)
            self._failure.__cause__ = error
            raise _explain(error) from error


def _explain(failure: BaseException) -> TrainStreamError:
    outcome = (
        "Weights and optimizer state may be partly updated. Restart from the last checkpoint, with a new "
        "model and optimizer."
    )
    if isinstance(failure, DiskError):
        return DiskError(f"{failure} {outcome}", failure.needed_bytes)
    if not isinstance(failure, Exception):
        return TrainStreamError(f"An update was interrupted by {type(failure).__name__}. {outcome}")
    return TrainStreamError(f"An update or a background job failed ({failure!r}). {outcome}")
