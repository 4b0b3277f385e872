"""A point in a CUDA stream that other streams and host threads can wait for."""

import threading
import time

import torch

from ts_integrations.runtime.stalls import Cause, stalled

_POLL_SECONDS = 1e-4


class Fence:
    """Fires when the work that was queued on `stream` before it has finished."""

    __slots__ = ("_event", "stream")

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        # A blocking event sleeps. The default spins, on a core that the update needs.
        self._event = torch.cuda.Event(blocking=True)
        self._event.record(stream)

    def order(self, stream: torch.cuda.Stream) -> None:
        """Make what `stream` is given from now on run after this fence. The host does not wait."""
        stream.wait_event(self._event)

    def wait(self) -> None:
        """Block this thread until the fence has fired."""
        with stalled(Cause.COPIES):
            # CUDA's own wait ignores signals, and the main thread is the one that Ctrl-C has to reach.
            while threading.current_thread() is threading.main_thread() and not self._event.query():
                time.sleep(_POLL_SECONDS)
            self._event.synchronize()
