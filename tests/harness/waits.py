"""Holds updates back, and presses Ctrl-C during a wait."""

import contextlib
import signal
import sys
import threading
import time

import pytest

from ts_integrations.offload.optimizer.update import Update


@contextlib.contextmanager
def held_back(monkeypatch, after_buckets=0, seconds=30):
    """Stops updates after some buckets, until the block ends or the time is up. Yields whether it is up."""
    gate, start, started = threading.Event(), Update._start, []
    timer = threading.Timer(seconds, gate.set)

    def gated(update, bucket, pool):
        started.append(bucket)
        if len(started) > after_buckets:
            gate.wait()
        start(update, bucket, pool)

    with monkeypatch.context() as patch:
        patch.setattr(Update, "_start", gated)
        timer.start()
        try:
            yield gate.is_set
        finally:
            timer.cancel()
            gate.set()


@contextlib.contextmanager
def ctrl_c():
    """Sends SIGINT once this thread has settled in a function called `wait`, and expects the exception."""
    main, is_over = threading.get_ident(), threading.Event()

    def press():
        last = None
        while not is_over.is_set():
            frame = sys._current_frames()[main]
            if frame is last and frame.f_code.co_name == "wait":
                signal.pthread_kill(main, signal.SIGINT)
                return
            last = frame
            time.sleep(0.05)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    (finger := threading.Thread(target=press)).start()
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            yield caught
    finally:
        is_over.set()
        finger.join()
        signal.signal(signal.SIGINT, handler)
