"""Where saved tensors wait for backward: pinned RAM for a GPU, and disk for the CPU."""

import concurrent.futures
import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

import torch

from ts_integrations.offload.activations.slabs import SlabPool
from ts_integrations.runtime.disk import SpillFile
from ts_integrations.runtime.disk_queues import Outbox
from ts_integrations.runtime.link import Copy, Link
from ts_integrations.runtime.queues import Departures
from ts_integrations.runtime.stalls import Cause, result_of, stalled
from ts_integrations.runtime.traffic import Purpose

Claim = Callable[[], torch.Tensor]
"""Gives the bytes that are on their way back, ready for use."""
Recall = Callable[[], Claim]
"""Starts bringing bytes back, as often as it is called. Their room is free once it is collected."""


class Depot(Protocol):
    device: torch.device

    @property
    def nbytes(self) -> int: ...

    def send(self, source: torch.Tensor, window_bytes: int) -> Recall:
        """Start moving flat bytes off the device, which they may have left `window_bytes` later."""

    def drain(self) -> None:
        """Free the device's copies of what has been sent."""

    def trim(self) -> None:
        """Give unused room back to the system."""


class HostDepot:
    def __init__(self, device: torch.device) -> None:
        self.device, self._link = device, Link.to(device)
        self._pool, self._departures = SlabPool(self._link), Departures()

    @property
    def nbytes(self) -> int:
        return self._pool.nbytes

    def send(self, source: torch.Tensor, window_bytes: int) -> Recall:
        parcel = _Parcel(source, self._pool, self._link)
        self._departures.hold(source, parcel.download, window_bytes)
        return parcel.recall

    def drain(self) -> None:
        self._departures.drain()

    def trim(self) -> None:
        self._pool.trim()


class _Parcel:
    def __init__(self, source: torch.Tensor, pool: SlabPool, link: Link) -> None:
        self._link, self._extents = link, pool.take(len(source), self)
        hosts = [extent.memory for extent in self._extents]
        self.download = link.download(
            map(Copy, hosts, source.split([len(host) for host in hosts])),
            Purpose.ACTIVATIONS,
            link.after_compute(),
            *(extent.slab.last_upload for extent in self._extents),  # The last tenant's may be under way.
        )

    def recall(self) -> Claim:
        arrival = self._link.fetch(
            [extent.memory for extent in self._extents], Purpose.ACTIVATIONS, self.download
        )
        for extent in self._extents:
            extent.slab.last_upload = arrival.fence
        return arrival.claim


class DiskDepot:
    """Its file grows to the longest batch during forward, so a full disk shows before the step."""

    device = torch.device("cpu")

    def __init__(self, folder: Path) -> None:
        self._file, self._outbox = SpillFile(folder, 0), Outbox()
        self._writes: list[Future[None]] = []

    @property
    def nbytes(self) -> int:
        return self._file.nbytes

    def send(self, source: torch.Tensor, window_bytes: int) -> Recall:
        outbox, nbytes = self._outbox, len(source)
        extent = self._file.allocate(nbytes, Purpose.ACTIVATIONS)
        self._writes.append(written := outbox.write(extent, source))
        return lambda: functools.partial(result_of, outbox.read_back(extent, nbytes, written), Cause.DISK)

    def drain(self) -> None:
        writes, self._writes = self._writes, []
        with stalled(Cause.DISK):
            concurrent.futures.wait(writes)
        for write in writes:
            write.result()

    def trim(self) -> None:
        """The space stays reserved."""
