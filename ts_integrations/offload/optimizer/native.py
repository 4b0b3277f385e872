"""Adam and AdamW on the host kernel: everything that step() does on the training thread."""

import collections
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError
from ts_integrations.offload import support
from ts_integrations.offload.gradients import Delivery
from ts_integrations.offload.optimizer.core import Core, Entry, Group
from ts_integrations.offload.optimizer.edits import EditCheck, new_fingerprint
from ts_integrations.offload.optimizer.overlap import Overlap
from ts_integrations.offload.optimizer.state import HostState, Slot, check_entry
from ts_integrations.offload.optimizer.update import DeviceSide, Hyperparameters, Task, Update
from ts_integrations.offload.pending import PendingUpdate, settle
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.native import as_array
from ts_integrations.runtime.queues import StagingRing, bucket_bytes


class NativeCore(Core):
    def __init__(self, config: OffloadConfig, groups: Sequence[Group]) -> None:
        super().__init__(config, groups)
        self._state = HostState(collections.defaultdict(dict))
        self._overlap = Overlap(config.overlap)
        self._job: Future[None] | None = None
        self._bucket_bytes = 0
        self._staging: StagingRing | None = None

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        self.synchronize()
        return self._state.entries

    @property
    def host_bytes(self) -> int:
        return self._state.nbytes

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        self.finish()
        self._state.replace(entries)

    def check_entry(self, param: torch.Tensor, entry: object) -> None:
        check_entry(param, entry)

    def check_group(self, group: Group) -> None:
        _hyperparameters(group)

    def adopt(self) -> None:
        self._state.bind([p for p, entry in self.entries.items() if isinstance(p, torch.Tensor) and entry])

    def synchronize(self) -> None:
        if self._job is not None:
            self._job.result()
            self._job = None
        self.gradients.worker.check()
        self._overlap.wait()

    def finish(self) -> None:
        self.synchronize()
        self._overlap.finish()

    def detach(self) -> None:
        super().detach()
        self._overlap.close()
        self._state.leave_device()

    def update(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        self.finish()
        hyperparameters = {}
        for group in groups:
            snapshot = _hyperparameters(group)  # A scheduler changes the group as soon as step() returns.
            hyperparameters.update({id(param): snapshot for param in group["params"]})
        params = [param for group in groups for param in group["params"] if param.grad is not None]
        for param in params:
            settle(param)  # Another optimizer may be updating it.
            support.check_gradient(param, param.grad)
        device = support.cuda_device(params)
        slots = sorted(self._state.bind(params), key=lambda slot: self._overlap.rank(slot.param))
        self.gradients.note_step()
        if not slots:
            return
        link = None if device is None else Link.to(device)
        deferrable = self._overlap.deferrable(params)
        self._bucket_bytes = self._bucket_bytes or bucket_bytes(sum(self.gradients.trainable_bytes))

        tasks = [self._task(slot, hyperparameters[id(slot.param)], link) for slot in slots if slot.numel]
        device_side = None if link is None else self._device_side(tasks, link)
        on_device = [task for task in tasks if task.slot.param.is_cuda]
        # Held until the update is queued: a gradient that is collected gives its buffer back.
        gradients = [self.gradients.collect(task.slot.param) for task in on_device]
        for task, gradient in zip(on_device, gradients, strict=True):
            task.gradient = gradient.deliver()
        self.gradients.drain()  # Gradients that stayed on the device may be zeroed or freed next.

        # Nothing above has changed the state, so an error there loses nothing.
        steps = {id(slot): slot.advance() for slot in slots}
        for task in tasks:
            task.step = steps[id(task.slot)]
        is_whole = link is None and not deferrable  # Buckets serve only to start uploads and readers early.
        self._submit(Update(tasks, sys.maxsize if is_whole else self._bucket_bytes, device_side), device)
        for task, gradient in zip(on_device, gradients, strict=True):
            gradient.buffer.job = task.done  # type: ignore[assignment]
        torch.autograd.graph.increment_version(params)
        self._guard(tasks, deferrable, link)

    def _task(self, slot: Slot, hyperparameters: Hyperparameters, link: Link | None) -> Task:
        param, home = slot.param, home_of(slot.param)
        slot.locate(link if home is None and param.is_cuda else None)
        task = Task(
            slot, hyperparameters, _NO_GRADIENT, slot.layout.flatten(param) if home is None else home.host
        )
        if home is not None:
            task.last_read = home.before_update()
        elif param.is_cpu:
            assert param.grad is not None
            task.gradient = Delivery(as_array(slot.layout.flatten(param.grad)))
        return task

    def _device_side(self, tasks: Sequence[Task], link: Link) -> DeviceSide:
        resident = [task for task in tasks if not task.weight.is_cpu]
        checked = [task for task in resident if task.slot.fingerprint is not None]
        expected = [task.slot.fingerprint for task in checked if task.slot.fingerprint is not None]
        check = EditCheck([task.weight for task in checked], expected, link) if checked else None
        for task in resident:
            if task.slot.fingerprint is None:
                task.slot.fingerprint, task.is_edited = new_fingerprint(task.weight, link), True
                task.slot.fingerprint.record_stream(link.upload_stream)
            task.weight.record_stream(link.upload_stream)  # The model may be dropped during its upload.
        if self._staging is None and any(task.weight.itemsize == 2 for task in resident):
            self._staging = StagingRing(link, self._bucket_bytes)
        return DeviceSide(link, link.after_compute(), checked, check, self._staging)

    def _submit(self, update: Update, device: torch.device | None) -> None:
        worker = self.gradients.worker
        self._job = worker.submit(lambda: update.run(worker.pool), device)
        self._job.add_done_callback(update.on_exit)

    def _guard(self, tasks: Sequence[Task], deferrable: set[int], link: Link | None) -> None:
        stream = None if link is None else link.compute_stream
        blocking = []
        for task in tasks:
            assert task.done is not None
            param, update = task.slot.param, PendingUpdate(task.done, stream)
            if not self._overlap.begin(param, update, id(param) in deferrable):
                blocking.append(update)
        for update in blocking:
            update.wait()


_NO_GRADIENT = Delivery(as_array(torch.empty(0, device="cpu")))


def _hyperparameters(group: Group) -> Hyperparameters:
    for flag in ("amsgrad", "differentiable"):
        if group.get(flag):
            raise UnsupportedError(
                f"A parameter group has {flag}=True, which the host kernel does not compute. "
                + ("Give amsgrad=True to the optimizer itself." if flag == "amsgrad" else "Set it to False.")
            )
    beta1, beta2 = map(float, group["betas"])
    lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ConfigError(f"A parameter group has betas={(beta1, beta2)}. Each must be from 0 to below 1.")
    return Hyperparameters(
        lr, beta1, beta2, eps, decay, bool(group["maximize"]), group["decoupled_weight_decay"]
    )
