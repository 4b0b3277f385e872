"""The background job that updates buckets on the host and uploads their weights."""

import collections
import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ts_integrations.offload.gradients import Delivery
from ts_integrations.offload.optimizer.edits import EditCheck, write_fingerprint
from ts_integrations.offload.optimizer.state import Slot
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.link import Copy, Link, Purpose
from ts_integrations.runtime.native import AdamItem, AdamRule, Array, HostPool, Ticket, as_array
from ts_integrations.runtime.queues import Lease, StagingRing

_QUEUED_BUCKETS = StagingRing.SLOTS - 1  # Keeps the pool busy while this thread waits for the GIL.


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
    weight: torch.Tensor
    """Flat. In host memory it is updated in place, and on the device it is uploaded."""
    last_read: Fence | None = None
    """Of a streamed weight: the upload that may still be reading it."""
    step: float = 0
    is_edited: bool = False
    done: "Future[Fence | None] | None" = None


class _Piece(NamedTuple):
    task: Task
    start: int
    stop: int

    def of(self, array: Array) -> Array:
        return array if self.stop - self.start == len(array) else array.slice(self.start, self.stop)


@dataclasses.dataclass
class _Bucket:
    pieces: list[_Piece] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    done: Future[Fence | None] = dataclasses.field(default_factory=Future)
    tickets: list[Ticket] = dataclasses.field(default_factory=list)
    uploads: list[Copy] = dataclasses.field(default_factory=list)
    lease: Lease | None = None


class DeviceSide(NamedTuple):
    """What an update needs for weights that live on the device."""

    link: Link
    stepped: Fence
    """After all compute that was queued before step(), which may still read or write the old weights."""
    checked: Sequence[Task]
    check: EditCheck | None
    staging: StagingRing | None


class Update:
    """Splits tasks into buckets, in the order given, and sets each task's `done`."""

    def __init__(self, tasks: Sequence[Task], bucket_bytes: int, device: DeviceSide | None) -> None:
        self._device = device
        self._buckets = collections.deque(_fill_buckets(tasks, bucket_bytes))
        self._futures = [bucket.done for bucket in self._buckets]
        self._rules: dict[tuple[Hyperparameters, float, float], AdamRule] = {}

    def run(self, pool: HostPool) -> None:
        self._find_edits()
        queued: collections.deque[_Bucket] = collections.deque()
        while self._buckets or queued:
            if self._buckets and len(queued) < _QUEUED_BUCKETS:
                queued.append(self._buckets.popleft())
                self._start(queued[-1], pool)
            else:
                self._finish(queued.popleft())

    def on_exit(self, job: Future[None]) -> None:
        """Wake every waiter if the job failed."""
        if (error := job.exception()) is not None:
            for future in self._futures:
                if not future.done():
                    future.set_exception(error)

    def _find_edits(self) -> None:
        if self._device is None:
            return
        self._device.stepped.wait()  # It follows the last step's uploads, which read the masters.
        if self._device.check is not None:
            for task, is_edited in zip(self._device.checked, self._device.check.result(), strict=True):
                task.is_edited = is_edited
        self._device = self._device._replace(checked=(), check=None)

    def _start(self, bucket: _Bucket, pool: HostPool) -> None:
        items: dict[bool, list[AdamItem]] = {False: [], True: []}
        edited: list[Copy] = []
        staged = self._stage(bucket)
        for piece in bucket.pieces:
            task, slot = piece.task, piece.task.slot
            if piece.start == 0:
                task.gradient.wait()
                if task.last_read is not None:
                    task.last_read.wait()
            master = None if slot.master is None else slot.master[piece.start : piece.stop]
            weight = (
                task.weight
                if piece.stop - piece.start == slot.numel
                else task.weight[piece.start : piece.stop]
            )
            is_rounded = weight.dtype != torch.float32
            # The kernel compares a 16-bit weight in host memory with its master as it goes.
            adopt = is_rounded and (weight.is_cpu or task.is_edited)
            if not weight.is_cpu:
                assert master is not None
                copy = Copy(staged.popleft().view(weight.dtype) if is_rounded else master, weight)
                bucket.uploads.append(copy)
                edited += [copy] * task.is_edited
                weight = copy.host
            items[adopt].append((
                as_array(weight if master is None else master),
                piece.of(slot.exp_avg),
                piece.of(slot.exp_avg_sq),
                piece.of(task.gradient.array),
                as_array(weight) if is_rounded else None,
                self._rule(task),
            ))  # fmt: skip
        if edited:
            assert self._device is not None
            self._device.link.download(edited, Purpose.WEIGHTS, self._device.stepped).wait()
        bucket.tickets = [pool.adamw(batch, adopt=adopt) for adopt, batch in items.items() if batch]

    def _stage(self, bucket: _Bucket) -> collections.deque[torch.Tensor]:
        """Room for each 16-bit device weight's new value, which has no host copy of its own."""
        if self._device is None or self._device.staging is None:
            return collections.deque()
        rounded = (p for p in bucket.pieces if not p.task.weight.is_cpu and p.task.weight.itemsize == 2)
        sizes = [2 * (piece.stop - piece.start) for piece in rounded]
        bucket.lease = self._device.staging.lease(sum(sizes))
        return collections.deque(bucket.lease.buffer.split(sizes) if sizes else ())

    def _finish(self, bucket: _Bucket) -> None:
        for ticket in bucket.tickets:
            ticket.wait()
        fence = self._upload(bucket) if bucket.uploads else None
        bucket.done.set_result(fence)

    def _upload(self, bucket: _Bucket) -> Fence:
        assert self._device is not None
        link = self._device.link
        uploaded = link.upload(bucket.uploads, Purpose.WEIGHTS, self._device.stepped)
        if bucket.lease is not None:
            bucket.lease.waits.append(uploaded.wait)
        with torch.cuda.stream(link.upload_stream):
            for task, _, stop in bucket.pieces:
                if stop == task.slot.numel and task.slot.fingerprint is not None:
                    write_fingerprint(task.weight, task.slot.fingerprint)
        return Fence(link.upload_stream)

    def _rule(self, task: Task) -> AdamRule:
        key = task.hyperparameters, task.step, task.gradient.scale
        if key not in self._rules:
            self._rules[key] = AdamRule(**key[0]._asdict(), step=int(key[1]), grad_scale=key[2])
        return self._rules[key]


def _fill_buckets(tasks: Sequence[Task], bucket_bytes: int) -> list[_Bucket]:
    buckets = [_Bucket()]
    for task in tasks:
        numel, itemsize = task.slot.numel, task.weight.itemsize
        length = bucket_bytes // itemsize
        for start in range(0, numel, length):
            stop = min(start + length, numel)
            if buckets[-1].nbytes + (stop - start) * itemsize > bucket_bytes:
                buckets.append(_Bucket())
            buckets[-1].pieces.append(_Piece(task, start, stop))
            buckets[-1].nbytes += (stop - start) * itemsize
        task.done = buckets[-1].done
    return buckets
