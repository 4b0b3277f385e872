"""Cuts a step's work into buckets: the units that are read, updated, written and uploaded together."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.gradients import Delivery
from ts_integrations.offload.optimizer.slot import Slot, staged_bytes
from ts_integrations.runtime.disk_queues import PIECE_ELEMENTS, PIECE_STEP, DiskArray, DiskRing, Span
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Copy
from ts_integrations.runtime.native import Array, Ticket, as_array
from ts_integrations.runtime.queues import Lease, bucket_bytes

_NO_GRADIENT = Delivery(as_array(torch.empty(0, device="cpu")))


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool
    decoupled: bool


@dataclasses.dataclass(slots=True)
class Task:
    """One parameter's update, with all that it needs as it was when step() was called."""

    slot: Slot
    hyperparameters: Hyperparameters
    gradient: Delivery = _NO_GRADIENT
    device_weight: torch.Tensor | None = None
    """Flat, and replaced by an upload. Otherwise the slot's `host_weight` is updated in place."""
    last_read: Fence | None = None
    """Of a streamed weight: the upload that may still be reading it."""
    step: float = 0
    is_edited: bool = False
    done: "Future[Fence | None] | None" = None

    @property
    def operands(self) -> tuple[Array | DiskArray, ...]:
        """Both moments, the gradient, and the master if there is one."""
        slot = self.slot
        common = slot.exp_avg, slot.exp_avg_sq, self.gradient.array
        return common if slot.master is None else (*common, slot.master)


Piece = tuple[Task, int, int]
"""With its start and its stop."""


@dataclasses.dataclass
class Bucket:
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    weight_bytes: int = 0
    spans: list[Span] = dataclasses.field(default_factory=list)
    """The pieces' operands that are on disk, in order."""
    span_bytes: int = 0
    done: Future[Fence | None] = dataclasses.field(default_factory=Future)
    tickets: list[Ticket] = dataclasses.field(default_factory=list)
    uploads: list[Copy] = dataclasses.field(default_factory=list)
    lease: Lease | None = None


def update_bucket_bytes(config: OffloadConfig, trained_bytes: int) -> int:
    if config.offload_dir is not None and config.host_memory is None:
        return 4 * PIECE_ELEMENTS  # The disk's ring takes no more at once, whatever the model's size.
    return bucket_bytes(trained_bytes)


def fill_buckets(tasks: Sequence[Task], limit: int) -> list[Bucket]:
    """In the order given, with up to `limit` bytes of weights each. Sets each task's `done`."""
    buckets = [bucket := Bucket()]
    for task in tasks:
        slot = task.slot
        is_in_ram = not slot.is_on_disk and type(task.gradient.array) is not DiskArray
        if is_in_ram and slot.numel and bucket.weight_bytes + slot.weight_bytes <= limit:
            bucket.pieces.append((task, 0, slot.numel))
            bucket.weight_bytes += slot.weight_bytes
        else:
            _add_in_pieces(task, buckets, limit)
            bucket = buckets[-1]
        task.done = bucket.done
    return buckets


def _add_in_pieces(task: Task, buckets: list[Bucket], limit: int) -> None:
    numel, dtype = task.slot.numel, task.slot.layout.dtype
    length = limit // dtype.itemsize
    on_disk = [operand for operand in task.operands if isinstance(operand, DiskArray)]
    if on_disk:
        length = min(length - length % PIECE_STEP, PIECE_ELEMENTS)
    for start in range(0, numel, length):
        stop, bucket = min(start + length, numel), buckets[-1]
        spans = [Span(array, start, stop, array is not task.gradient.array) for array in on_disk]
        weight_bytes, span_bytes = staged_bytes(stop - start, dtype), sum(span.nbytes for span in spans)
        if bucket.weight_bytes + weight_bytes > limit or bucket.span_bytes + span_bytes > DiskRing.SLOT_BYTES:
            buckets.append(bucket := Bucket())
        bucket.pieces.append((task, start, stop))
        bucket.spans += spans
        bucket.weight_bytes += weight_bytes
        bucket.span_bytes += span_bytes
