"""The record of what forward saved, block by block, which backward plays in reverse."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from ts_integrations.offload import saved_tensors
from ts_integrations.offload.activations.depots import Depot
from ts_integrations.offload.activations.stash import Stash, span_of
from ts_integrations.offload.dtensors import local_of
from ts_integrations.offload.layout import Geometry

MIN_BYTES = 1024  # Smaller tensors cost more in launches than they free.
_IDLE_PASSES = 200  # Pinning is slow, so unused host memory is given back only after this many passes.


class _Visit:
    """What was saved from the end of one block's call to the end of the next.

    Checkpointing saves a block's inputs just before the block runs, so they count as that block's. What
    is saved after the last block belongs to none and stays, since backward needs it first.
    """

    def __init__(self, previous: "_Visit | None") -> None:
        self.number: int = 0 if previous is None else previous.number + 1
        self.previous = None if previous is None else weakref.ref(previous)
        self.leaves: bool | None = None  # Unknown until its block is entered.
        self.stashes: list[weakref.ref[Stash]] = []
        self.nbytes = 0


class Tape:
    """Offloads the first `leaving` blocks' saved tensors. Its owner calls `forward` and `block`."""

    def __init__(self, depot: Depot, leaving: int) -> None:
        self.depot, self.leaving = depot, leaving
        self.keep_bytes = 0
        """The newest saved tensors stay on the device up to this size."""
        self.window_bytes: int | None = None
        """How far downloads may lag and uploads may lead. By default, a block's worth."""
        self.block_bytes = 0
        """The most that one block has saved."""
        self._visit = _Visit(None)
        self._known: weakref.WeakValueDictionary[object, Stash] = weakref.WeakValueDictionary()
        self._kept: dict[weakref.ref[Stash], int] = {}  # Oldest first.
        self.kept_bytes = self.peak_bytes = 0
        self._recalled: weakref.WeakSet[Stash] = weakref.WeakSet()
        # Weak, since weights may be placed anew during a pass, and activations then get their addresses.
        self._weights: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._last_sending_visit = self._backward_visit = -1
        self._idle_passes = 0
        with torch.inference_mode(False):
            self._nothing = torch.empty(0, device=depot.device)

    @contextlib.contextmanager
    def forward(self, module: nn.Module) -> Iterator[None]:
        """Around the outermost call. Where another package already offloads, that one is left to it."""
        self.drain()
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            yield
            return
        if not any(reference() for reference in self._visit.stashes):
            self._visit.stashes, self._visit.nbytes = [], 0
        self.peak_bytes = self.kept_bytes
        self._idle_passes += 1
        if self._idle_passes == _IDLE_PASSES:
            self.depot.trim()
        with torch._C.DisableTorchFunctionSubclass():  # Looking at a storage is no read of the weight.
            tensors = map(local_of, itertools.chain(module.parameters(), module.buffers()))
            self._weights = weakref.WeakSet(t.untyped_storage() for t in tensors if t.layout == torch.strided)
        with saved_tensors.intercept(self._save, beside_foreign_hooks=False):
            yield

    @contextlib.contextmanager
    def block(self, index: int) -> Iterator[None]:
        if saved_tensors.in_backward():  # What checkpointing recomputes is used at once.
            yield
            return
        visit = self._visit
        visit.leaves = index < self.leaving
        if visit.leaves:
            for reference in visit.stashes:
                if (stash := reference()) is not None and stash.visit == visit.number:
                    self._queue(stash)
        self._send_excess()
        try:
            yield
        finally:
            self.block_bytes = max(self.block_bytes, visit.nbytes)
            if any(reference() for reference in visit.stashes):
                self._visit = _Visit(visit)
            else:
                visit.leaves, visit.stashes, visit.nbytes = None, [], 0

    def drain(self) -> None:
        """Free what a finished or abandoned pass has left on the device."""
        self.depot.drain()
        self._forget(after=-1)

    # Forward

    def _save(self, tensor: torch.Tensor, fallback: saved_tensors.Pack) -> saved_tensors.Saved:
        visit = self._visit
        if visit.leaves is False or not self._is_activation(tensor):
            return fallback(tensor)
        stash = self._stash_for(tensor)
        position, geometry, version = len(visit.stashes), Geometry.of(tensor), tensor._version
        visit.stashes.append(weakref.ref(stash))
        # This shares the tensor's version counter but not its memory.
        witness = tensor.detach()
        witness.data = self._nothing

        def unpack() -> torch.Tensor:
            saved_tensors.check_version(geometry, witness._version, version)
            self._reach(visit)
            self._recall(stash)
            self._prefetch(visit, position)
            return stash.view(geometry)

        return unpack

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        return (
            type(tensor) is torch.Tensor
            and tensor.device == self.depot.device
            and saved_tensors.is_plain(tensor)
            and tensor.numel() > 0
            and not isinstance(tensor._base, nn.Parameter)
            and tensor.untyped_storage() not in self._weights
            and tensor.untyped_storage().nbytes() >= MIN_BYTES
        )

    def _stash_for(self, tensor: torch.Tensor) -> Stash:
        storage, span = tensor.untyped_storage(), span_of(tensor)
        # Views of one base share a version counter. Other aliases may have been written unseen.
        base = tensor if tensor._base is None else tensor._base
        key = storage._cdata, base._cdata, tensor._version, span
        stash = self._known.get(key)
        if stash is None or stash.origin() is not storage:
            stash = self._known[key] = Stash(storage, span, self._visit.number)
            self._visit.nbytes += len(span)
            if self._visit.leaves:
                self._queue(stash)
                self._send_excess()
        return stash

    def _queue(self, stash: Stash) -> None:
        reference = weakref.ref(stash, self._unqueue)
        if not stash.was_sent and reference not in self._kept:
            self._kept[reference] = len(stash.span)
            self.kept_bytes += len(stash.span)

    def _unqueue(self, reference: weakref.ref[Stash]) -> None:
        self.kept_bytes -= self._kept.pop(reference, 0)

    def _send_excess(self) -> None:
        while self.kept_bytes > self.keep_bytes:
            oldest = next(iter(self._kept))
            if (stash := oldest()) is not None:
                stash.send(self.depot, self._window)
                self._last_sending_visit, self._idle_passes = self._visit.number, 0
            self._unqueue(oldest)
        self.peak_bytes = max(self.peak_bytes, self.kept_bytes)

    @property
    def _window(self) -> int:
        return max(self.block_bytes, self._visit.nbytes) if self.window_bytes is None else self.window_bytes

    # Backward

    def _reach(self, visit: _Visit) -> None:
        if visit.number != self._backward_visit:
            self._forget(after=visit.number)  # With retain_graph, nothing else would free these.
            self._backward_visit = visit.number
            if visit.number < self._last_sending_visit:
                self.depot.drain()

    def _forget(self, after: int) -> None:
        self._backward_visit = -1
        for stash in [stash for stash in self._recalled if stash.visit > after]:
            stash.forget()
            self._recalled.remove(stash)

    def _recall(self, stash: Stash) -> None:
        if stash.was_sent:
            stash.recall()
            self._recalled.add(stash)

    def _prefetch(self, visit: _Visit, position: int) -> None:
        """Recall the rest of this block and the block before it, as far as the window reaches."""
        previous = visit.previous and visit.previous()
        ahead = (previous.stashes if previous else []) + visit.stashes[:position]
        room = self._window
        for stash in dict.fromkeys(reference() for reference in reversed(ahead)):
            if stash is not None and stash.was_sent:
                room -= len(stash.span)
                if room < 0:
                    return
                self._recall(stash)
