"""Prepares a step for the host kernel, on the training thread, and hands it to the worker."""

import functools
import sys
from collections.abc import Sequence
from concurrent.futures import Future

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.gradients import Delivery, GradientOffloader, HostGradient, spilled_gradient
from ts_integrations.offload.optimizer.buckets import Task, fill_buckets, update_bucket_bytes
from ts_integrations.offload.optimizer.edits import EditCheck, new_fingerprint
from ts_integrations.offload.optimizer.slot import Slot
from ts_integrations.offload.optimizer.update import DeviceSide, Update
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.stored import flattened
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime.disk_queues import DiskArray, DiskRing
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.native import as_array
from ts_integrations.runtime.queues import StagingRing


def locate(slots: Sequence[Slot], link: Link | None) -> None:
    """Give each slot the host memory in which its new weight will be written."""
    for slot in slots:
        if link is None or slot.param.is_cpu:
            slot.keep_on_host(slot.param)
        elif (home := home_of(slot.param)) is not None:
            slot.keep_on_host(home.host)
        else:
            slot.keep_on_device(link)


class HostRoute:
    def __init__(self, config: OffloadConfig, gradients: GradientOffloader) -> None:
        self._config, self._gradients = config, gradients
        self._staging: StagingRing | None = None
        self.uses_disk = False
        """Whether the last update did."""

    def prepare(self, tasks: Sequence[Task], link: Link | None) -> "Prepared":
        """Set the gradients on their way. No state changes, so an error here loses nothing."""
        away = [task for task in tasks if not _find_operands(task)]
        device_side = None if link is None else self._device_side(tasks, link)
        gradients = [self._gradients.collect(task.slot.param, task.slot.part) for task in away]
        for task, gradient in zip(away, gradients, strict=True):
            task.gradient = _own_part(gradient.deliver(), task.slot)
        self._gradients.drain()  # Gradients that stayed on the device may be zeroed or freed next.
        return tasks, device_side, list(zip(away, gradients, strict=True))

    def launch(self, prepared: "Prepared", *, is_awaited_whole: bool) -> Future[None]:
        """Buckets serve only to start uploads and readers early, so with neither there is just one."""
        tasks, device_side, collected = prepared
        buckets = fill_buckets(tasks, sys.maxsize if is_awaited_whole else self._bucket_bytes)
        self.uses_disk = any(bucket.spans for bucket in buckets)
        update, worker = (
            Update(buckets, device_side, self._ring if self.uses_disk else None),
            self._gradients.worker,
        )
        job = worker.submit(lambda: update.run(worker.pool), device_side and device_side.link.device)
        job.add_done_callback(update.on_exit)
        for task in tasks if self.uses_disk else ():
            if (spilled := spilled_gradient(task.slot.param.grad)) is not None:
                spilled.value.last_use = task.done
        for task, gradient in collected:
            gradient.buffer.job = task.done  # type: ignore[assignment]
        return job

    @functools.cached_property
    def _bucket_bytes(self) -> int:
        return update_bucket_bytes(self._config, sum(self._gradients.trainable_bytes))

    @functools.cached_property
    def _ring(self) -> DiskRing:
        return DiskRing()

    def _device_side(self, tasks: Sequence[Task], link: Link) -> DeviceSide:
        checked, weights, expected = [], [], []
        for task in tasks:
            slot, weight = task.slot, task.device_weight
            if weight is None:
                continue
            weight.record_stream(link.upload_stream)  # The model may be dropped during its upload.
            if slot.fingerprint is None:
                task.is_edited = True
            else:
                checked.append(task)
                weights.append(weight)
                expected.append(slot.fingerprint)
            if self._staging is None and slot.mirror is None:
                self._staging = StagingRing(link, self._bucket_bytes)
        check = EditCheck(weights, expected, link) if checked else None
        for task in tasks:
            if task.is_edited and task.device_weight is not None and not task.slot.borrows_weight:
                task.slot.fingerprint = new_fingerprint(task.device_weight, link)
        return DeviceSide(link, link.after_compute(), checked, check, self._staging)


Prepared = tuple[Sequence[Task], DeviceSide | None, list[tuple[Task, HostGradient]]]
"""The gradients are held until the update is queued: one that is collected gives its buffer back."""


def _find_operands(task: Task) -> bool:
    """Returns False if the gradient has yet to be collected from the device."""
    slot = task.slot
    param, layout = slot.param, slot.layout
    if slot.host_weight is None:
        task.device_weight = slot.cut(layout.flatten(param)) if slot.numel else None
        return not slot.numel
    if (home := home_of(param)) is not None:
        task.last_read = home.before_update()
        return not slot.numel
    grad = param.grad
    assert grad is not None
    if not isinstance(grad, StandIn):
        is_flat = slot.is_contiguous and grad.is_contiguous() and grad.dtype is layout.dtype
        task.gradient = Delivery(
            as_array(grad if is_flat and not grad.requires_grad else layout.flatten(grad))
        )
        if slot.share is not None:
            task.gradient = _own_part(task.gradient, slot)
    elif (spilled := spilled_gradient(grad)) is not None and spilled.layout == layout and not slot.share:
        task.gradient = spilled.deliver()
    else:
        task.gradient = Delivery(as_array(slot.cut(flattened(grad, layout)).to(layout.dtype, copy=True)))
    return True


def _own_part(gradient: Delivery, slot: Slot) -> Delivery:
    if slot.share is None or isinstance(gradient.array, DiskArray) or len(gradient.array) == slot.numel:
        return gradient
    return gradient._replace(array=gradient.array.slice(slot.part.start, slot.part.stop))
