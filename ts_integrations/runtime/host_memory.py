"""Host buffers of exact size, pinned on request and counted by purpose.

torch's pinned allocator rounds each request up to a power of two and never gives memory back, so
these buffers are mapped here and registered with CUDA one by one.
"""

import mmap
import os
import sys
import threading
import warnings
from collections.abc import Sequence

import torch

from ts_integrations.config import format_bytes
from ts_integrations.errors import TrainStreamWarning
from ts_integrations.runtime import numa, system
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.traffic import Purpose

ALIGNMENT = 64
_SPARE_BYTES = 16 << 20

_lock = threading.RLock()  # Reentrant, since the collector can free a region while the lock is held.
_pinned = dict.fromkeys(Purpose, 0)
_refused = 0
_inherited: list["_Region"] = []


def pinned_stats() -> dict[str, int]:
    """Bytes that are pinned now, by purpose and in ``total``.

    ``refused`` counts the buffers in use that the driver would not pin.
    """
    with _lock:
        by_purpose = {purpose.value: nbytes for purpose, nbytes in _pinned.items()}
        return {**by_purpose, "total": sum(by_purpose.values()), "refused": _refused}


def allocate(numel: int, dtype: torch.dtype, purpose: Purpose, link: Link | None) -> torch.Tensor:
    """A flat, zero-filled host tensor, pinned for `link` if one is given."""
    return allocate_many([numel], dtype, purpose, link)[0]


def allocate_many(
    numels: Sequence[int], dtype: torch.dtype, purpose: Purpose, link: Link | None
) -> list[torch.Tensor]:
    """Like `allocate`, for tensors that share huge pages and are freed with the last of them.

    Each has a storage of its own, so saving one does not save its neighbours.
    """
    sizes = [round_up(numel * dtype.itemsize, ALIGNMENT) for numel in numels]
    region = system.map_memory(_Region, max(sum(sizes), 1))
    region.pid = os.getpid()
    if (seat := numa.seat(None if link is None else link.device)) is not None:
        system.prefer_node(region, seat.node)
    tensors, offset = [], 0
    with torch.inference_mode(False):
        if link is not None:
            region.pin(purpose, link)
        for numel, size in zip(numels, sizes, strict=True):
            tensors.append(
                torch.frombuffer(region, dtype=dtype, count=numel, offset=offset)
                if numel
                else torch.empty(0, dtype=dtype, device="cpu")
            )
            offset += size
    return tensors


def scratch(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor for passing use. A large one stays off the heap, where a run of them would pile up."""
    if numel * dtype.itemsize < 1 << 18:
        return torch.empty(numel, dtype=dtype, device="cpu")
    return allocate(numel, dtype, Purpose.STAGING, None)


def staged(tensor: torch.Tensor) -> torch.Tensor:
    """A copy to upload from without waiting. torch's pinned allocator keeps it until that is done."""
    try:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
    if not _refused:  # Otherwise the user has been told.
        message = (
            "CUDA refused to pin a small buffer. The result is the same, but its upload waits for compute."
        )
        warnings.warn(message, TrainStreamWarning, stacklevel=1)
    return tensor.clone()


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def _register_leaving_room(link: Link, address: int, nbytes: int) -> str | None:
    """Near the driver's limit, small buffers would fill the room that torch and its loaders need."""
    spare = torch.frombuffer(system.map_memory(mmap.mmap, _SPARE_BYTES), dtype=torch.uint8)
    if (error := link.register(spare.data_ptr(), _SPARE_BYTES)) is not None:
        return error
    try:
        return link.register(address, nbytes)
    finally:
        link.unregister(spare.data_ptr())


class _Region(mmap.mmap):
    """A mapping that lives as long as the tensors on it, and is unpinned before it is unmapped."""

    _is_exiting = staticmethod(sys.is_finalizing)  # Module globals are gone by then.
    pid = 0
    _registration: tuple[Link, Purpose, int] | None = None
    _was_refused = False

    def pin(self, purpose: Purpose, link: Link) -> None:
        global _refused
        address = torch.frombuffer(self, dtype=torch.uint8).data_ptr()
        error = (_register_leaving_room if _refused else Link.register)(link, address, len(self))
        with _lock:
            if error is None:
                self._registration = link, purpose, address
                _pinned[purpose] += len(self)
                return
            first, self._was_refused = not _refused, True
            _refused += len(self)
        if first:
            warnings.warn(
                f"CUDA refused to pin more than {format_bytes(pinned_stats()['total'])} of host memory "
                f"({error}). Training continues with the same result, but copies from unpinned memory do "
                "not overlap compute. Under WSL2, give the virtual machine more memory to lift the limit.",
                TrainStreamWarning,
                stacklevel=2,
            )

    def __del__(self) -> None:
        global _refused
        if self._is_exiting():
            return
        if self.pid != os.getpid():
            # A forked child never had these pages, and may have mapped something else at their address.
            _inherited.append(self)
        elif self._registration is not None:
            link, purpose, address = self._registration
            link.unregister(address)
            with _lock:
                _pinned[purpose] -= len(self)
        elif self._was_refused:
            with _lock:
                _refused -= len(self)
