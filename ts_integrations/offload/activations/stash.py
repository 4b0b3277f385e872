"""One run of device memory that autograd has saved, shared by every saved view of it."""

import weakref

import torch

from ts_integrations.offload.activations.depots import Claim, Depot, Recall
from ts_integrations.offload.layout import Geometry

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

    def __init__(self, storage: torch.UntypedStorage, span: range, visit: int) -> None:
        self.span, self.visit = span, visit
        self.origin = weakref.ref(storage)
        self._storage: torch.UntypedStorage | None = storage
        self._recall: Recall | None = None
        self._claim: Claim | None = None

    @property
    def was_sent(self) -> bool:
        return self._recall is not None

    def send(self, depot: Depot, window_bytes: int) -> None:
        assert self._storage is not None
        flat = Geometry(torch.Size([len(self.span)]), (1,), self.span.start, torch.uint8)
        self._recall = depot.send(_on(self._storage, flat), window_bytes)
        self._storage = None

    def recall(self) -> None:
        if self._recall is not None and self._storage is None and self._claim is None:
            # It is still there if someone else holds it, or it has not left yet.
            self._storage = self.origin()
            if self._storage is None:
                self._claim = self._recall()

    def forget(self) -> None:
        self._storage = self._claim = None

    def view(self, geometry: Geometry) -> torch.Tensor:
        self.recall()
        if self._storage is not None:
            return _on(self._storage, geometry)
        assert self._claim is not None
        offset = geometry.offset - self.span.start // geometry.dtype.itemsize
        return _on(self._claim().untyped_storage(), geometry._replace(offset=offset))


def _on(storage: torch.UntypedStorage, geometry: Geometry) -> torch.Tensor:
    tensor = torch.empty(0, dtype=geometry.dtype, device=storage.device)
    return tensor.set_(storage, geometry.offset, geometry.shape, geometry.strides)
