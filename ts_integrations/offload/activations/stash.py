"""One run of device memory that autograd has saved, shared by every saved view of it."""

import weakref

import torch

from ts_integrations.offload.activations.slabs import Extent, SlabPool
from ts_integrations.offload.layout import Geometry
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Arrival, Copy, Link, Purpose

_DEVICE_ALIGNMENT = 512


def span_of(tensor: torch.Tensor) -> range:
    """The bytes of its storage that are saved with a tensor.

    That is all of them where the view covers most, so that the queries, keys and values of one
    projection travel once. A small window on a large buffer takes only its own, from an aligned start.
    """
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, total = int(tensor.storage_offset()) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if 2 * extent * tensor.itemsize >= total:
        return range(total)
    return range(start - start % _DEVICE_ALIGNMENT, start + extent * tensor.itemsize)


class Stash:
    """On the device until `send`. After that, `recall` and `forget` make and drop a device copy."""

    def __init__(self, storage: torch.UntypedStorage, span: range, visit: int, link: Link) -> None:
        self.span, self.visit, self._link = span, visit, link
        self.origin = weakref.ref(storage)
        self._storage: torch.UntypedStorage | None = storage
        self._arrival: Arrival | None = None
        self._extents: list[Extent] = []
        self._download: Fence | None = None

    @property
    def was_sent(self) -> bool:
        return self._download is not None

    def send(self, pool: SlabPool) -> tuple[torch.Tensor, Fence]:
        """Start the download. The caller keeps the returned source alive until the fence."""
        assert self._storage is not None
        source = self._on(
            self._storage, Geometry(torch.Size([len(self.span)]), (1,), self.span.start, torch.uint8)
        )
        self._extents = pool.take(len(self.span), self)
        hosts = [extent.memory for extent in self._extents]
        self._download = self._link.download(
            map(Copy, hosts, source.split([len(host) for host in hosts])),
            Purpose.ACTIVATIONS,
            self._link.after_compute(),
            *(extent.slab.last_upload for extent in self._extents),  # The last tenant's may be under way.
        )
        self._storage = None
        return source, self._download

    def recall(self) -> None:
        if self._storage is None and self._arrival is None:
            self._storage = (
                self.origin()
            )  # It is still there if someone else holds it, or it has not left yet.
            if self._storage is None:
                hosts = [extent.memory for extent in self._extents]
                self._arrival = self._link.fetch(hosts, Purpose.ACTIVATIONS, self._download)
                for extent in self._extents:
                    extent.slab.last_upload = self._arrival.fence

    def forget(self) -> None:
        self._storage = self._arrival = None

    def view(self, geometry: Geometry) -> torch.Tensor:
        self.recall()
        if self._storage is not None:
            return self._on(self._storage, geometry)
        assert self._arrival is not None
        offset = geometry.offset - self.span.start // geometry.dtype.itemsize
        return self._on(self._arrival.claim().untyped_storage(), geometry._replace(offset=offset))

    def _on(self, storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
        tensor = torch.empty(0, dtype=geometry.dtype, device=self._link.device)
        return tensor.set_(storage, geometry.offset, geometry.shape, geometry.strides)
