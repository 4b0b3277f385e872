"""Cuts a step's work into buckets: the units that are read, updated, written and uploaded together."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.gradients import Delivery
from ts_integrations.offload.optimizer.slot import Slot
from ts_integrations.runtime.disk_queues import PIECE_ELEMENTS, PIECE_STEP, DiskArray, DiskRing, Span
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.host_memory import round_up
from ts_integrations.runtime.link import Copy
from ts_integrations.runtime.native import Array, Ticket
from ts_integrations.runtime.queues import Lease, bucket_bytes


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
    gradient: Delivery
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


class Piece(NamedTuple):
    task: Task
    start: int
    stop: int

    def of(self, array: Array) -> Array:
        return array if self.stop - self.start == len(array) else array.slice(self.start, self.stop)

    @property
    def weight_bytes(self) -> int:
        """Padded, so that a float32 piece can follow it in a staging slot."""
        return round_up((self.stop - self.start) * self.task.slot.layout.dtype.itemsize, 4)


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
    buckets = [Bucket()]
    for task in tasks:
        numel, length = task.slot.numel, limit // task.slot.layout.dtype.itemsize
        on_disk = [operand for operand in task.operands if isinstance(operand, DiskArray)]
        if on_disk:
            length = min(length - length % PIECE_STEP, PIECE_ELEMENTS)
        for start in range(0, numel, length):
            piece, bucket = Piece(task, start, min(start + length, numel)), buckets[-1]
            spans = [Span(array, start, piece.stop, array is not task.gradient.array) for array in on_disk]
            weight_bytes, span_bytes = piece.weight_bytes, sum(span.nbytes for span in spans) if spans else 0
            if (
                bucket.weight_bytes + weight_bytes > limit
                or bucket.span_bytes + span_bytes > DiskRing.SLOT_BYTES
            ):
                buckets.append(bucket := Bucket())
            bucket.pieces.append(piece)
            bucket.spans += spans
            bucket.weight_bytes += weight_bytes
            bucket.span_bytes += span_bytes
        task.done = buckets[-1].done
    return buckets
