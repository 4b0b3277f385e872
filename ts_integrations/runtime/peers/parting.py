"""Keeps a rank that has finished alive until no other rank can still ask for its shards.

Rank 0 usually saves last, when the others have reached the end of the script. But if they are all waiting for
this rank in a collective, only its exit can tell them and the launcher that it will never come.
"""

import functools
import multiprocessing.util
import os
import sys
import threading
import time
from typing import Any, NoReturn

from ts_integrations.runtime.peers import network

_QUIET_SECONDS = 60.0
_STUCK_SECONDS = 10.0  # Of finding every other rank stuck, whenever it was asked. A tenth after a failure.
_ASKING_SECONDS = 0.25
_has_failed = False
_Claiming = tuple[threading.Thread, threading.Event]
"""A thread that is claiming other ranks' shelves, and the event that tells it to stop."""
_claiming: list[_Claiming] = []


def linger_at_exit(server: network.Server, claiming: _Claiming | None = None) -> None:
    global _has_failed
    _claiming[:] = [each for each in _claiming if each[0].is_alive()] + ([claiming] if claiming else [])
    _has_failed = False  # Training goes on, so any SystemExit so far was caught.
    _register(server, os.getpid())


@functools.cache
def _register(server: network.Server, process: int) -> None:
    _watch_exit()
    # Unlike atexit, this also runs in a process that multiprocessing has forked, and never in its children.
    multiprocessing.util.Finalize(None, _linger, (server,), exitpriority=-100)


@functools.cache
def _watch_exit() -> None:
    """Python shows exit handlers an uncaught exception, but not the status that was given to ``sys.exit``."""
    stock = sys.exit

    @functools.wraps(stock)
    def exit(status: Any = None, /) -> NoReturn:
        global _has_failed
        _has_failed = bool(status)
        stock(status)

    sys.exit = exit


def _linger(server: network.Server) -> None:
    raised = sys.exception() or getattr(sys, "last_value", None)
    has_failed = _has_failed or bool(raised.code if isinstance(raised, SystemExit) else raised)
    for thread, stop in _claiming:
        thread.join(0 if has_failed or stop.is_set() else _QUIET_SECONDS)
        stop.set()
        thread.join(1)  # A thread that is inside the store when Python shuts down aborts the process.
    network.give_up_claims()
    server.is_leaving = True
    is_interrupted = isinstance(raised, KeyboardInterrupt)
    stuck_seconds = _STUCK_SECONDS / 10 if has_failed else _STUCK_SECONDS
    # A wait for NCCL can be anywhere in a script and is not seen, so after a failure patience is short.
    if not is_interrupted and not _outwait(server, _QUIET_SECONDS, stuck_seconds) and not has_failed:
        sys.stderr.write(
            "trainstream: this rank has finished, and waits for the others, which may yet save the "
            "optimizer state that it holds.\n"
        )
        _outwait(server, network.PATIENCE_SECONDS, stuck_seconds)
    server.hang_up()


def _outwait(server: network.Server, patience: float, stuck_seconds: float) -> bool:
    """Whether nobody is going to read any more. False after `patience` seconds without a read."""
    start = last_busy = time.monotonic()
    while not server.wait_for_readers(_ASKING_SECONDS):
        if not network.are_all_stuck():
            last_busy = time.monotonic()
        if time.monotonic() > max(last_busy, server.last_read) + stuck_seconds:
            return True
        if time.monotonic() > max(start, server.last_read) + patience:
            return False
    return True
