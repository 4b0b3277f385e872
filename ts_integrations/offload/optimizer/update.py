"""The background job that updates buckets on the host and uploads their weights."""

import collections
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from ts_integrations.offload.optimizer.buckets import Bucket, Hyperparameters, Task
from ts_integrations.offload.optimizer.edits import EditCheck, write_fingerprint
from ts_integrations.offload.optimizer.slot import staged_bytes
from ts_integrations.runtime import stalls
from ts_integrations.runtime.disk_queues import DiskArray, DiskRing
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.labels import label
from ts_integrations.runtime.link import Copy, Link, on_stream
from ts_integrations.runtime.native import AdamItem, AdamRule, Array, HostPool, as_array
from ts_integrations.runtime.queues import StagingRing
from ts_integrations.runtime.traffic import Purpose

_QUEUED_BUCKETS = StagingRing.SLOTS - 1  # Keeps the pool busy while this thread waits for the GIL.


class DeviceSide(NamedTuple):
    """What an update needs for weights that live on the device."""

    link: Link
    stepped: Fence
    """After all compute that was queued before step(), which may still read or write the old weights."""
    checked: Sequence[Task]
    check: EditCheck | None
    staging: StagingRing | None


class Update:
    """A few buckets are in the pool at a time, while the ring reads later ones and writes earlier ones."""

    def __init__(self, buckets: Sequence[Bucket], device: DeviceSide | None, ring: DiskRing | None) -> None:
        self._device, self._ring = device, ring
        self._buckets = collections.deque(buckets)
        self._futures = [bucket.done for bucket in self._buckets]
        self._rules: dict[tuple[Hyperparameters, float, float], AdamRule] = {}

    def run(self, pool: HostPool) -> None:
        if self._ring is not None:
            self._ring.begin([bucket.spans for bucket in self._buckets if bucket.spans])
        self._find_edits()
        start = time.perf_counter()
        self._run_buckets(pool)
        stalls.note_update(time.perf_counter() - start, 0.0 if self._ring is None else self._ring.waited)

    def _run_buckets(self, pool: HostPool) -> None:
        queued: collections.deque[Bucket] = collections.deque()
        while self._buckets or queued:
            has_room = self._buckets and len(queued) < _QUEUED_BUCKETS
            if has_room and not (queued and self._awaits_disk()):
                queued.append(self._buckets.popleft())
                self._start(queued[-1], pool)
            else:
                self._finish(queued.popleft())
        if self._ring is not None:
            self._ring.end()

    def on_exit(self, job: Future[None]) -> None:
        """Wake every waiter if the job failed."""
        if (error := job.exception()) is not None:
            for future in self._futures:
                if not future.done():
                    future.set_exception(error)

    def _awaits_disk(self) -> bool:
        """Buckets that are finished meanwhile give the disk more to do."""
        return self._ring is not None and bool(self._buckets[0].spans) and not self._ring.is_ready

    def _find_edits(self) -> None:
        if self._device is None:
            return
        # Compute may still read or edit the old weights, and the last step's uploads read the mirrors.
        self._device.stepped.wait()
        if self._device.check is not None:
            for task, is_edited in zip(self._device.checked, self._device.check.result(), strict=True):
                task.is_edited = is_edited
        self._device = self._device._replace(checked=(), check=None)

    def _start(self, bucket: Bucket, pool: HostPool) -> None:
        items: dict[bool, list[AdamItem]] = {False: [], True: []}
        targets = iter(self._prepare_uploads(bucket))
        loaded = iter(self._ring.take() if self._ring is not None and bucket.spans else ())
        basis, rule = None, None
        for task, start, stop in bucket.pieces:
            slot, (grad, factors, transfer, job) = task.slot, task.gradient
            if transfer is not None or job is not None:
                task.gradient.wait()
            if task.last_read is not None:
                task.last_read.wait()
            if rule is None or basis != (task.hyperparameters, task.step, factors):
                basis, rule = (task.hyperparameters, task.step, factors), self._rule(task)
            arrays: Any = slot.host_weight, slot.exp_avg, slot.exp_avg_sq, grad, slot.master
            if bucket.spans or stop - start != slot.numel:
                arrays = [_piece_of(array, start, stop, loaded) for array in arrays]
            weight, exp_avg, exp_avg_sq, grad_array, master = arrays
            weight = next(targets) if weight is None else weight
            if master is None:
                items[False].append((weight, exp_avg, exp_avg_sq, grad_array, None, rule))
            else:
                # The kernel compares a 16-bit weight with its master as it goes, if it is given the weight.
                adopt = task.is_edited or slot.host_weight is not None
                items[adopt].append((master, exp_avg, exp_avg_sq, grad_array, weight, rule))
        bucket.tickets = [pool.adamw(batch, adopt=adopt) for adopt, batch in items.items() if batch]

    def _prepare_uploads(self, bucket: Bucket) -> list[Array]:
        """Pinned memory for each device weight's new value, holding its present one if that was edited."""
        if self._device is None:
            return []
        pieces = [(piece, w) for piece in bucket.pieces if (w := piece[0].device_weight) is not None]
        # A weight without a host copy of its own passes through the staging ring.
        sizes = [
            staged_bytes(stop - start, w.dtype)
            for (task, start, stop), w in pieces
            if task.slot.mirror is None
        ]
        staged: Iterator[torch.Tensor] = iter(())
        if sizes:
            assert self._device.staging is not None
            bucket.lease = self._device.staging.lease(sum(sizes))
            staged = iter(bucket.lease.buffer.split(sizes))
        edited = []
        for (task, start, stop), weight in pieces:
            mirror = task.slot.mirror
            host = next(staged).view(weight.dtype)[: stop - start] if mirror is None else mirror[start:stop]
            bucket.uploads.append(Copy(host, weight[start:stop]))
            if task.is_edited:
                edited.append(bucket.uploads[-1])
        if edited:
            self._device.link.download(edited, Purpose.WEIGHTS).wait()
        return [as_array(copy.host) for copy in bucket.uploads]

    def _finish(self, bucket: Bucket) -> None:
        with label("update"):
            for ticket in bucket.tickets:
                ticket.wait()
        if self._ring is not None and bucket.spans:
            self._ring.give_back()
        fence = self._upload(bucket) if bucket.uploads else None
        bucket.done.set_result(fence)

    def _upload(self, bucket: Bucket) -> Fence:
        assert self._device is not None
        link = self._device.link
        uploaded = link.upload(bucket.uploads, Purpose.WEIGHTS)
        if bucket.lease is not None:
            bucket.lease.waits.append(uploaded.wait)
        with on_stream(link.upload_stream):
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


def _piece_of(
    array: Array | DiskArray | None, start: int, stop: int, loaded: Iterator[Array]
) -> Array | None:
    if isinstance(array, DiskArray):
        return next(loaded)
    return None if array is None else array.slice(start, stop)
