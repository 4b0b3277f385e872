"""Tensors whose values are on disk or in blocks of int8, and that look like ordinary CPU tensors."""

import concurrent.futures
import functools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

import torch

from ts_integrations.errors import UnsupportedError
from ts_integrations.offload import lazy_save
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.standin import StandIn
from ts_integrations.runtime import host_memory, system
from ts_integrations.runtime.disk import Extent
from ts_integrations.runtime.disk_queues import PIECE_ELEMENTS, DiskArray
from ts_integrations.runtime.native import (
    ENCODINGS,
    Array,
    Encoding,
    as_array,
    bytes_as_array,
    bytes_of,
    convert,
)
from ts_integrations.runtime.stalls import Cause, result_of, stalled

_CPU = torch.device("cpu")
_WORTH_PAGING_OUT = 1 << 16


class StoredValue:
    """One tensor's value, flat, in an extent or in bytes of RAM. It is written a piece at a time."""

    device = _CPU

    def __init__(
        self, layout: Layout, place: Extent | torch.Tensor, blocks: Encoding | None = None, position: int = 0
    ) -> None:
        """With `blocks`, `place` holds the value in that encoding, and `layout` is of float32.

        `position` is that of its first element, if it is a part of a larger tensor.
        """
        self.layout, self.place, self._blocks, self._position = layout, place, blocks, position
        self.last_use: Future[Any] | None = None
        """A background job that reads or writes it."""

    @property
    def operand(self) -> Array | DiskArray:
        """As the host kernel takes it."""
        encoding = self._blocks or ENCODINGS[self.layout.dtype]
        if isinstance(self.place, Extent):
            return DiskArray(self.place, encoding, self._position)
        return bytes_as_array(self.place, encoding, self.layout.numel, self._position)

    def show(self) -> torch.Tensor:
        """A tensor with this value, through which it can also be changed."""
        if self._blocks is None and isinstance(self.place, torch.Tensor):
            return self.layout.unflatten(self.place.view(self.layout.dtype))
        return StoredTensor(self)

    def check(self) -> None:
        """Wait for the last job, and raise if that has left the value undefined."""
        if self.last_use is not None:
            result_of(self.last_use, Cause.DISK)

    def fetch(self, *, writable: bool = True) -> torch.Tensor:
        self.check()
        flat = host_memory.scratch(self.layout.numel, self.layout.dtype)
        if self._blocks is None:
            self._read(flat.view(torch.uint8), 0)
            return flat
        for start, piece in _pieces(flat):
            memory, blocks = _new_blocks(self._blocks, len(piece))
            self._read(memory, bytes_of(self._blocks, start))
            convert(as_array(piece), blocks)
        return flat

    def store(self, flat: torch.Tensor) -> None:
        """From any dtype and device. If `flat` is mapped from a checkpoint, its pages do not pile up."""
        self.settle()
        is_mapped = flat.is_cpu and flat.nbytes >= _WORTH_PAGING_OUT and flat.stride() == (1,)
        is_mapped = is_mapped and system.is_mapped_from_file(flat.data_ptr())
        for start, source in _pieces(flat):
            piece = source
            if not (source.is_cpu and source.dtype == self.layout.dtype and source.stride() == (1,)):
                piece = host_memory.scratch(len(source), self.layout.dtype).copy_(source)
            if self._blocks is None:
                self._write(piece.view(torch.uint8), start * piece.itemsize)
            else:
                memory, blocks = _new_blocks(self._blocks, len(piece))
                convert(blocks, as_array(piece))
                self._write(memory, bytes_of(self._blocks, start))
            if is_mapped:
                # From the piece before, since the system maps and drops pages in larger groups.
                lag = min(start, 2 * PIECE_ELEMENTS) * source.itemsize
                system.page_out(source.data_ptr() - lag, lag + source.nbytes)

    def assign(self, tensor: torch.Tensor) -> None:
        """Store a tensor of this shape, with whatever strides."""
        self.store(flattened(tensor, self.layout))

    def settle(self) -> None:
        """Wait until it may be overwritten."""
        if self.last_use is not None:
            with stalled(Cause.DISK):
                concurrent.futures.wait([self.last_use])
            self.last_use = None

    def _read(self, target: torch.Tensor, offset: int) -> None:
        if isinstance(self.place, Extent):
            self.place.read(target, offset)
        else:
            target.copy_(self.place[offset : offset + len(target)])

    def _write(self, source: torch.Tensor, offset: int) -> None:
        if isinstance(self.place, Extent):
            self.place.write(source, offset)
        else:
            self.place[offset : offset + len(source)].copy_(source)


class StoredTensor(StandIn):
    """What ``optimizer.state`` shows. ``torch.save`` brings these into RAM one at a time."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            _refuse("Assigning another shape to .data")
        self.copy_(value.detach())

    def data_ptr(self) -> NoReturn:
        _refuse("data_ptr()")

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)

    def __copy__(self) -> torch.Tensor:
        return self.detach()

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.geometry is not None:
            return super().__reduce_ex__(protocol)
        return lazy_save.reduce(self.backing.layout, functools.partial(self.backing.fetch, writable=False))


def flattened(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """The elements in the order of `layout`, in the tensor's own dtype."""
    tensor = tensor.detach()
    if isinstance(tensor, StandIn):
        tensor = tensor.view_of(tensor.backing.fetch(writable=False))
    return layout._replace(dtype=tensor.dtype).flatten(tensor)


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(
        f"{what} needs a tensor's memory, but this optimizer state is on disk, compressed or sharded. "
        "Use a .clone() of it."
    )


def _pieces(flat: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    for start in range(0, len(flat), PIECE_ELEMENTS):
        yield start, flat[start : start + PIECE_ELEMENTS]


def _new_blocks(encoding: Encoding, size: int) -> tuple[torch.Tensor, Array]:
    memory = host_memory.scratch(bytes_of(encoding, size), torch.uint8)
    return memory, bytes_as_array(memory, encoding, size)
