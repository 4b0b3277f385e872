"""Device scalars read on the host later, so that the training thread need not wait for them."""

import collections
import threading

import torch

from ts_integrations.runtime import host_memory
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.traffic import Purpose


class Readback:
    """The value that a one-element device tensor had when this was made."""

    def __init__(self, scalar: torch.Tensor, cell: torch.Tensor, link: Link) -> None:
        # On the compute stream itself, so later kernels may overwrite or free the scalar.
        cell.copy_(scalar.detach().reshape(1).to(cell.dtype), non_blocking=True)
        self.cell = cell
        self._fence = link.after_compute()
        self._value: float | None = None
        self._lock = threading.Lock()

    def __float__(self) -> float:
        with self._lock:
            if self._value is None:
                self._fence.wait()
                self._value = float(self.cell)
            return self._value


class Readbacks:
    """A page of pinned cells, reused oldest first."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._free = list(host_memory.allocate(1024, torch.float32, Purpose.STAGING, link).split(1))
        self._taken: collections.deque[Readback] = collections.deque()

    def read(self, scalar: torch.Tensor) -> Readback:
        if not self._free:
            oldest = self._taken.popleft()
            float(oldest)  # It may not have been read yet, and its cell is about to be overwritten.
            self._free.append(oldest.cell)
        self._taken.append(Readback(scalar, self._free.pop(), self._link))
        return self._taken[-1]
