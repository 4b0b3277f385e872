"""The background job that updates buckets on the host and uploads their weights."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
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
    device_weight: torch.Tensor | None = None
    """Flat, and replaced by an upload. Otherwise the slot's `host_weight` is updated in place."""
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
        # Compute may still read or edit the old weights, and the last step's uploads read the mirrors.
        self._device.stepped.wait()
        if self._device.check is not None:
            for task, is_edited in zip(self._device.checked, self._device.check.result(), strict=True):
                task.is_edited = is_edited
        self._device = self._device._replace(checked=(), check=None)

    def _start(self, bucket: _Bucket, pool: HostPool) -> None:
        items: dict[bool, list[AdamItem]] = {False: [], True: []}
        targets = iter(self._prepare_uploads(bucket))
        for piece in bucket.pieces:
            task, slot = piece.task, piece.task.slot
            task.gradient.wait()
            if task.last_read is not None:
                task.last_read.wait()
            weight = next(targets) if slot.host_weight is None else piece.of(slot.host_weight)
            state = piece.of(slot.exp_avg), piece.of(slot.exp_avg_sq), piece.of(task.gradient.array)
            if slot.master is None:
                items[False].append((weight, *state, None, self._rule(task)))
            else:
                # The kernel compares a 16-bit weight with its master as it goes, if it is given the weight.
                adopt = task.is_edited or slot.host_weight is not None
                items[adopt].append((piece.of(slot.master), *state, weight, self._rule(task)))
        bucket.tickets = [pool.adamw(batch, adopt=adopt) for adopt, batch in items.items() if batch]

    def _prepare_uploads(self, bucket: _Bucket) -> list[Array]:
        """Pinned memory for each device weight's new value, holding its present one if that was edited."""
        if self._device is None:
            return []
        pieces = [(piece, w) for piece in bucket.pieces if (w := piece.task.device_weight) is not None]
        # A 16-bit weight has no host copy of its own, and passes through the staging ring.
        sizes = [2 * (piece.stop - piece.start) for piece, _ in pieces if piece.task.slot.mirror is None]
        staged: Iterator[torch.Tensor] = iter(())
        if sizes:
            assert self._device.staging is not None
            bucket.lease = self._device.staging.lease(sum(sizes))
            staged = iter(bucket.lease.buffer.split(sizes))
        edited = []
        for (task, start, stop), weight in pieces:
            mirror = task.slot.mirror
            host = next(staged).view(weight.dtype) if mirror is None else mirror[start:stop]
            bucket.uploads.append(Copy(host, weight[start:stop]))
            if task.is_edited:
                edited.append(bucket.uploads[-1])
        if edited:
            self._device.link.download(edited, Purpose.WEIGHTS).wait()
        return [as_array(copy.host) for copy in bucket.uploads]

    def _finish(self, bucket: _Bucket) -> None:
        for ticket in bucket.tickets:
            ticket.wait()
        fence = self._upload(bucket) if bucket.uploads else None
        bucket.done.set_result(fence)

    def _upload(self, bucket: _Bucket) -> Fence:
        assert self._device is not None
        link = self._device.link
        uploaded = link.upload(bucket.uploads, Purpose.WEIGHTS)
        if bucket.lease is not None:
            bucket.lease.waits.append(uploaded.wait)
        with torch.cuda.stream(link.upload_stream):
            for task, _, stop in bucket.pieces:
                weight, fingerprint = task.device_weight, task.slot.fingerprint
                if stop == task.slot.numel and weight is not None and fingerprint is not None:
                    write_fingerprint(weight, fingerprint)
        return Fence(link.upload_stream)

    def _rule(self, task: Task) -> AdamRule:
        key = task.hyperparameters, task.step, task.gradient.scale
        if key not in self._rules:
            self._rules[key] = AdamRule(**key[0]._asdict(), step=int(key[1]), grad_scale=key[2])
        return self._rules[key]


def _fill_buckets(tasks: Sequence[Task], bucket_bytes: int) -> list[_Bucket]:
    buckets = [_Bucket()]
    for task in tasks:
        numel, itemsize = task.slot.numel, task.slot.layout.dtype.itemsize
        length = bucket_bytes // itemsize
        for start in range(0, numel, length):
            stop = min(start + length, numel)
            if buckets[-1].nbytes + (stop - start) * itemsize > bucket_bytes:
                buckets.append(_Bucket())
            buckets[-1].pieces.append(_Piece(task, start, stop))
            buckets[-1].nbytes += (stop - start) * itemsize
        task.done = buckets[-1].done
    return buckets
