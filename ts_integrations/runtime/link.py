"""The link between the host and one CUDA device: an upload stream and a download stream."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ts_integrations.runtime import traffic
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.labels import label
from ts_integrations.runtime.stalls import Cause, stalled
from ts_integrations.runtime.traffic import Direction, Purpose

_MAPPED = 2  # cudaHostRegisterMapped


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """On its way out, ``torch.cuda.stream`` alone would open a context on whichever GPU is current."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class Copy(NamedTuple):
    """Two flat tensors of one dtype and length. Anything else makes torch copy through a temporary."""

    host: torch.Tensor
    device: torch.Tensor


class Arrival:
    """A device tensor on its way up, with the fence that says when it is there."""

    _is_exiting = staticmethod(sys.is_finalizing)  # Module globals are gone by then.

    def __init__(self, tensor: torch.Tensor, fence: Fence, owner: torch.cuda.Stream) -> None:
        self._tensor, self.fence = tensor, fence
        self._owner, self._ordered = owner, False

    def claim(self) -> torch.Tensor:
        """The tensor, ready for use on the current stream."""
        stream = torch.cuda.current_stream(self._tensor.device)
        if stream != self._owner:
            self.fence.order(stream)
            self._tensor.record_stream(stream)
        elif not self._ordered:
            with stalled(Cause.COPIES):
                self.fence.order(stream)
            self._ordered = True
        return self._tensor

    def __del__(self) -> None:
        if not self._ordered and not self._is_exiting():
            self.fence.order(self._owner)  # The upload must not land in the block's next tensor.


class Link:
    """Queues copies beside compute. Callers keep both ends alive until the returned fence fires."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.upload_stream = torch.cuda.Stream(device)
        self.download_stream = torch.cuda.Stream(device)
        if hasattr(os, "register_at_fork"):
            # Collecting a dropped model's events calls CUDA, which aborts a forked DataLoader worker.
            os.register_at_fork(after_in_child=gc.freeze)

    @staticmethod
    @functools.cache
    def to(device: torch.device) -> "Link":
        """The one link of a device. Each direction has one copy engine, so more streams gain nothing."""
        return Link(device)

    @functools.cached_property
    def update_stream(self) -> torch.cuda.Stream:
        """For kernels that work on host memory. On the upload stream they would hold up streamed weights."""
        return torch.cuda.Stream(self.device)

    @functools.cached_property
    def serving_stream(self) -> torch.cuda.Stream:
        """For reads on another rank's behalf. The other streams may be waiting for that rank, in NCCL."""
        return torch.cuda.Stream(self.device)

    @property
    def compute_stream(self) -> torch.cuda.Stream:
        """Never cached: autograd runs each hook on the stream of its forward op."""
        return torch.cuda.current_stream(self.device)

    def after_compute(self) -> Fence:
        return Fence(self.compute_stream)

    def download(self, copies: Iterable[Copy], purpose: Purpose, *after: Fence | None) -> Fence:
        pairs = [(copy.host, copy.device) for copy in copies]
        return self._copy(pairs, self.download_stream, after, "download_bytes", purpose)

    def upload(self, copies: Iterable[Copy], purpose: Purpose, *after: Fence | None) -> Fence:
        pairs = [(copy.device, copy.host) for copy in copies]
        return self._copy(pairs, self.upload_stream, after, "upload_bytes", purpose)

    def fetch(self, pieces: Sequence[torch.Tensor], purpose: Purpose, *after: Fence | None) -> Arrival:
        """Upload flat host tensors, end to end, into a new device tensor."""
        lengths = [len(piece) for piece in pieces]
        # The allocator keeps a pool per stream, so allocate on the one that will use the tensor. The
        # block may just have been freed by kernels that are still queued there: wait for them.
        tensor = self.empty(sum(lengths), pieces[0].dtype)
        allocated = self.after_compute()
        fence = self.upload(map(Copy, pieces, tensor.split(lengths)), purpose, allocated, *after)
        return Arrival(tensor, fence, allocated.stream)

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat device tensor that stays usable after an enclosing ``inference_mode`` ends."""
        with torch.inference_mode(False):
            return torch.empty(numel, dtype=dtype, device=self.device)

    def register(self, address: int, nbytes: int) -> str | None:
        """Pin host memory. Returns the driver's reason if it refuses."""
        with torch.cuda.device(self.device):
            runtime = torch.cuda.cudart()
            error = runtime.cudaHostRegister(address, nbytes, _MAPPED)
            if int(error) == 0:  # The enum itself is true even for success.
                return None
            # CUDA keeps the error for the next kernel launch, which would be the user's.
            with contextlib.suppress(RuntimeError):
                torch.empty(1, device=self.device).fill_(1)
            return str(runtime.cudaGetErrorString(error))

    def unregister(self, address: int) -> None:
        # A copy or a kernel may still be using the memory.
        torch.cuda.synchronize(self.device)
        with torch.cuda.device(self.device):
            torch.cuda.cudart().cudaHostUnregister(address)

    @staticmethod
    def _copy(
        pairs: list[tuple[torch.Tensor, torch.Tensor]],
        stream: torch.cuda.Stream,
        after: Iterable[Fence | None],
        direction: Direction,
        purpose: Purpose,
    ) -> Fence:
        for fence in after:
            if fence is not None:
                fence.order(stream)
        with label(direction.removesuffix("_bytes"), purpose), on_stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        traffic.count(direction, purpose, sum(source.nbytes for _, source in pairs))
        return Fence(stream)
