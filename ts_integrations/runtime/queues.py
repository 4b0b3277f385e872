"""The two queues that bound, in bytes, how far transfers may lag behind compute."""

import collections
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch

from ts_integrations.runtime import host_memory
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.stalls import Cause, stalled
from ts_integrations.runtime.traffic import Purpose

T = TypeVar("T")


class _Departure(NamedTuple):
    source: torch.Tensor
    fence: Fence
    owner: torch.cuda.Stream


class Departures:
    """Keeps device tensors alive while they download.

    ``record_stream`` would do that too, but the allocator then frees nothing while the host runs
    ahead, and reserved memory grows as if nothing were offloaded. Here a tensor is dropped once its
    own stream has been ordered after the download, so its block is reusable at once and the host
    never waits.
    """

    _is_exiting = staticmethod(sys.is_finalizing)  # Module globals are gone by then.

    def __init__(self) -> None:
        self.nbytes = 0
        self._queue: collections.deque[_Departure] = collections.deque()

    def hold(self, source: torch.Tensor, fence: Fence, limit: int) -> None:
        """Hold `source`, and release older tensors beyond `limit` bytes."""
        self._queue.append(_Departure(source, fence, torch.cuda.current_stream(source.device)))
        self.nbytes += source.nbytes
        while self.nbytes > limit and len(self._queue) > 1:
            self._release_oldest()

    def drain(self) -> None:
        if self._queue:
            with stalled(Cause.COPIES):
                while self._queue:
                    self._release_oldest()

    def _release_oldest(self) -> None:
        source, fence, owner = self._queue.popleft()
        with stalled(Cause.COPIES):
            fence.order(owner)  # The next tensor in this block must not overwrite what is being copied.
        self.nbytes -= source.nbytes

    def __del__(self) -> None:
        while self._queue and not self._is_exiting():
            departure = self._queue.popleft()
            departure.fence.order(departure.owner)


class Lease(NamedTuple):
    """Staging bytes. They are not lent again before every function added to `waits` has returned."""

    buffer: torch.Tensor
    waits: list[Callable[[], object]]


class StagingRing:
    """A few pinned slots that data passes through, lent out in turn by one thread at a time."""

    SLOTS = 4

    def __init__(self, link: Link, slot_bytes: int) -> None:
        slots = host_memory.allocate_many([slot_bytes] * self.SLOTS, torch.uint8, Purpose.STAGING, link)
        self._slots = collections.deque(Lease(slot, []) for slot in slots)
        self._used = 0

    def lease(self, nbytes: int) -> Lease:
        """At most a slot's worth. Blocks while the next slot is still in use."""
        if self._used + nbytes > len(self._slots[0].buffer):
            following = self._slots[1]
            with stalled(Cause.COPIES):
                for wait in following.waits:
                    wait()
            following.waits.clear()
            self._slots.rotate(-1)
            self._used = 0
        slot, start = self._slots[0], self._used
        self._used += host_memory.round_up(nbytes, host_memory.ALIGNMENT)
        return Lease(slot.buffer[start : start + nbytes], slot.waits)


def in_batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """In order, and each of up to `limit` unless it has one item."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def bucket_bytes(total_bytes: int) -> int:
    """The unit of transfers and updates: large enough to saturate the link, small beside the model."""
    return host_memory.round_up(min(max(total_bytes // 64, 256 << 10), 32 << 20), 64 << 10)
