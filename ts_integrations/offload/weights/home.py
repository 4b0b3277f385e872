"""A streamed weight's pinned host memory, which is the truth, and its passing copy on the device."""

from collections.abc import Sequence

import torch

from ts_integrations.offload.layout import Layout, is_dense
from ts_integrations.offload.pending import PendingUpdate
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Arrival, Copy, Link
from ts_integrations.runtime.traffic import Purpose


class WeightHome:
    def __init__(self, value: torch.Tensor, device: torch.device) -> None:
        value = value.detach() if is_dense(value) else value.detach().contiguous()
        self.layout, self.device = Layout.of(value), device
        self._link = Link.to(device)
        self.host = host_memory.allocate(self.layout.numel, value.dtype, Purpose.WEIGHTS, self._link)
        self._update: PendingUpdate | None = None
        self._upload: Fence | None = None
        self._copy: Arrival | None = None
        self._resident: torch.Tensor | None = None
        if value.is_cpu:
            self.host.copy_(self.layout.flatten(value))
        else:
            self.store(self.layout.flatten(value))

    @property
    def device_bytes(self) -> int:
        return 0 if self._copy is None else self.layout.nbytes

    def prefetch(self) -> None:
        """Start the upload, unless that means waiting for the update."""
        if self._update is None or self._update.future.done():
            self._load()

    def load(self) -> torch.Tensor:
        """The flat weight on the device, where it stays until `evict`."""
        return self._load().claim() if self._resident is None else self._resident

    def evict(self) -> None:
        self._copy = None

    def fetch(self, *, writable: bool) -> torch.Tensor:
        was_loaded = self._copy is not None
        flat = self.load()
        if not was_loaded:
            self.evict()
        return flat

    def store(self, flat: torch.Tensor) -> None:
        if self._resident is not None:
            self._resident.copy_(flat)
            return
        copies = [Copy(self.settled(), flat)]
        self._link.download(copies, Purpose.WEIGHTS, self._link.after_compute()).wait()
        self.evict()

    @staticmethod
    def store_fetched(pairs: Sequence[tuple["WeightHome", torch.Tensor]]) -> None:
        """Each tensor came from its home's `fetch`, so compute follows any upload. One wait serves all."""
        link = pairs[0][0]._link
        copies = [Copy(home.host, flat) for home, flat in pairs]
        link.download(copies, Purpose.WEIGHTS, link.after_compute()).wait()
        for home, _ in pairs:
            home.evict()

    def settled(self) -> torch.Tensor:
        """The flat weight in host memory that nothing is using, to read or to write."""
        if self._resident is not None:
            return self._resident
        self._finish_update()
        if self._upload is not None:
            self._upload.wait()
        return self.host

    def before_update(self) -> Fence | None:
        """The update may write `host` once the returned fence has fired."""
        self._finish_update()  # Another optimizer's.
        self.evict()
        return self._upload

    def written_by(self, kernel: Fence) -> None:
        """A kernel on another stream is updating `host`."""
        self._upload = kernel

    def during_update(self, update: PendingUpdate) -> None:
        self._update = update

    def move_in(self) -> torch.Tensor:
        """Move the weight to the device for good. Stand-ins made earlier follow it there."""
        self._resident = self.fetch(writable=True)
        self.evict()
        del self.host
        return self._resident

    def _finish_update(self) -> None:
        if self._update is not None:
            self._update.read()
            self._update = None

    def _load(self) -> Arrival:
        if self._copy is None:
            self._finish_update()
            self._copy = self._link.fetch([self.host], Purpose.WEIGHTS, self._upload)
            self._upload = self._copy.fence
        return self._copy
