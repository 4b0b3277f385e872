"""What the gradients of one device share on their way to the host."""

import functools
import weakref
from concurrent.futures import Future

import torch

from ts_integrations.runtime import host_memory
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.native import as_array
from ts_integrations.runtime.queues import Departures, StagingRing
from ts_integrations.runtime.readback import Readbacks
from ts_integrations.runtime.stalls import Cause, result_of
from ts_integrations.runtime.traffic import Purpose
from ts_integrations.runtime.worker import Worker


class Buffer:
    """Pinned memory for one gradient, with the last copy and the last host job that use it.

    Each user waits for both, so the latest of each kind stands for all before it.
    """

    def __init__(self, numel: int, dtype: torch.dtype, link: Link) -> None:
        self.tensor = host_memory.allocate(numel, dtype, Purpose.GRADIENTS, link)
        self.array, self.is_pinned = as_array(self.tensor), self.tensor.is_pinned()
        self.transfer: Fence | None = None
        self.job: Future[object] | None = None

    def finish_job(self) -> None:
        if self.job is not None:
            result_of(self.job, Cause.UPDATE)


class Channel:
    def __init__(self, device: torch.device, worker: Worker, piece_bytes: int) -> None:
        self.link, self.worker = Link.to(device), worker
        self.piece_bytes = piece_bytes
        self.window_bytes = 2 * piece_bytes  # How much may be downloading before compute has to wait.
        self.departures = Departures()
        self.held_bytes = 0
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    @functools.cached_property
    def staging(self) -> StagingRing:
        return StagingRing(self.link, self.piece_bytes)

    @functools.cached_property
    def readbacks(self) -> Readbacks:
        return Readbacks(self.link)

    def new_buffer(self, numel: int, dtype: torch.dtype) -> Buffer:
        buffer = Buffer(numel, dtype, self.link)
        self.buffers.add(buffer)
        return buffer
