"""Pinned memory for activations, whose sizes change with every batch."""

import weakref
from typing import NamedTuple

import torch

from ts_integrations.runtime import host_memory
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.traffic import Purpose


def next_slab_bytes(pool_bytes: int) -> int:
    """Growing by a 32nd keeps both the waste and the number of slabs small."""
    return host_memory.round_up(max(pool_bytes // 32, 1), 2 << 20)


class Slab:
    def __init__(self, nbytes: int, link: Link) -> None:
        self.memory = host_memory.allocate(nbytes, torch.uint8, Purpose.ACTIVATIONS, link)
        self.used = 0
        self.tenants: weakref.WeakSet[object] = weakref.WeakSet()
        self.last_upload: Fence | None = None


class Extent(NamedTuple):
    slab: Slab
    memory: torch.Tensor


class SlabPool:
    """Fills one slab after another, and starts a slab again when its last tenant has been collected.

    A tensor may span slabs, so nothing fragments and the pool stops growing at the longest batch.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._slabs: list[Slab] = []
        self._filling: Slab | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(slab.memory) for slab in self._slabs)

    def take(self, nbytes: int, tenant: object) -> list[Extent]:
        extents = []
        while nbytes:
            slab = self._slab_with_room()
            memory = slab.memory[slab.used : slab.used + nbytes]
            slab.used += host_memory.round_up(len(memory), host_memory.ALIGNMENT)
            slab.tenants.add(tenant)
            extents.append(Extent(slab, memory))
            nbytes -= len(memory)
        return extents

    def trim(self) -> None:
        """Give empty slabs back to the system."""
        self._slabs, self._filling = [slab for slab in self._slabs if slab.tenants], None

    def _slab_with_room(self) -> Slab:
        slab = self._filling
        if slab is None or not slab.tenants or slab.used >= len(slab.memory):
            slab = next((slab for slab in self._slabs if not slab.tenants), None)
            if slab is None:
                slab = Slab(next_slab_bytes(self.nbytes), self._link)
                self._slabs.append(slab)
            self._filling, slab.used = slab, 0
        return slab
