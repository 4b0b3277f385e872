"""Adam and AdamW on the host kernel: everything that step() does on the training thread."""

import collections
import functools
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError
from ts_integrations.offload import replicas, support
from ts_integrations.offload.gradients import Delivery, spilled_gradient
from ts_integrations.offload.optimizer.buckets import Hyperparameters, Task, fill_buckets, update_bucket_bytes
from ts_integrations.offload.optimizer.core import Core, Entry, Group
from ts_integrations.offload.optimizer.edits import EditCheck, new_fingerprint
from ts_integrations.offload.optimizer.overlap import Overlap
from ts_integrations.offload.optimizer.sharding import (
    Ledger,
    SharedValue,
    Team,
    Updated,
    find_difference,
    gather_weights,
)
from ts_integrations.offload.optimizer.slot import Slot
from ts_integrations.offload.optimizer.state import HostState, check_entry
from ts_integrations.offload.optimizer.update import DeviceSide, Update
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.stored import flattened
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime.disk_queues import DiskArray, DiskRing
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.native import as_array
from ts_integrations.runtime.queues import StagingRing
from ts_integrations.runtime.stalls import Cause, result_of


class NativeCore(Core):
    def __init__(self, config: OffloadConfig, groups: Sequence[Group]) -> None:
        super().__init__(config, groups)
        self._team = Team(config)
        self.gradients.sharers = self._team.most_ranks
        self._state = HostState(config, self.tiers, self._team)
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
        return self._state.host_bytes

    @property
    def ranks(self) -> int:
        ddps = filter(None, map(replicas.ddp_of, self.gradients.params))
        return min(next((ddp.process_group.size() for ddp in ddps), 1), self._team.most_ranks())

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        self.finish()
        self._state.replace(entries)

    def check_entry(self, param: torch.Tensor, entry: object) -> None:
        check_entry(param, entry)

    def check_group(self, group: Group) -> None:
        _hyperparameters(group)

    def adopt(self) -> None:
        self.synchronize()
        if loaded := self._with_state():
            self._team.review(self.gradients.params)
            self._state.bind(loaded)
            self.gradients.worker.settle_here()
            if self._team.ledger is not None:
                self._team.ledger.open(self._state.shared)
        self._state.reserve(self.gradients.trainable)

    def synchronize(self) -> None:
        self.gradients.worker.check()
        if self._job is not None:
            result_of(self._job, Cause.UPDATE)
            self._job = None
        self._overlap.wait()

    def finish(self) -> None:
        self.synchronize()
        self._overlap.finish()

    def detach(self) -> None:
        super().detach()
        self._overlap.close()
        self._state.forget_weights()

    def update(self, optimizer: Optimizer) -> None:
        self._step(optimizer.param_groups)

    def _step(self, groups: Sequence[Group]) -> None:
        self.finish()
        params, hyperparameters = _gather(groups)
        self._team.review(self.gradients.params)
        slots = self._bind(params)
        if (ledger := self._team.ledger) is not None:
            shares = [(slot.param, slot.share) for slot in slots if slot.share]
            settings = [(s.steps, each) for s, each in zip(slots, hyperparameters, strict=True) if s.share]
            difference = find_difference(ledger, shares, settings)
            if difference is None:
                self._update_together(slots, hyperparameters, ledger)
                return
            ledger.publish(self._state.shared)
            self._team.disband(difference)
            slots = self._bind(params)
        self._update(slots, hyperparameters)

    def _with_state(self) -> list[torch.Tensor]:
        return [p for p, entry in self._state.entries.items() if isinstance(p, torch.Tensor) and entry]

    def _bind(self, params: Sequence[torch.Tensor]) -> list[Slot]:
        support.cuda_device(params)
        if (
            self._team.has_changed
        ):  # Also for parameters that get no gradient, or an old ledger would live on.
            self._state.bind(self._with_state())
            self._team.has_changed = False
        return self._state.bind(params)  # As a read, this waits for any other optimizer's update.

    def _update_together(
        self, slots: Sequence[Slot], settings: Sequence[Hyperparameters], ledger: Ledger
    ) -> None:
        """The ranks have met, so none is reading another's state. See Note [Reading across ranks]."""
        values: list[SharedValue] = []
        try:
            tasks = self._update(slots, settings)
            done = {id(task.slot): task.done for task in tasks}
            updates = [Updated(slot.param, d) for slot in slots if slot.share and (d := done[id(slot)])]
            gather_weights(updates, ledger)
            values = self._state.shared
        except BaseException as error:
            self.gradients.worker.poison(error)  # The other ranks have gone on, or are gone.
            raise
        finally:
            ledger.publish(values)

    def _update(self, slots: Sequence[Slot], hyperparameters: Sequence[Hyperparameters]) -> list[Task]:
        params = [slot.param for slot in slots]
        device = support.cuda_device(params)
        link = None if device is None else Link.to(device)
        self.gradients.note_step()
        if not slots:
            return []
        self._bucket_bytes = self._bucket_bytes or update_bucket_bytes(
            self.config, sum(self.gradients.trainable_bytes)
        )
        for slot in slots:
            _locate(slot, link)
        deferrable = self._overlap.deferrable(slot for slot in slots if slot.share is None)
        tasks = self._overlap.in_forward_order(list(map(_task, slots, hyperparameters)))
        device_side = None if link is None else self._device_side(tasks, link)
        on_device = [task for task in tasks if task.gradient is _ON_DEVICE and task.slot.numel]
        # Held until the update is queued: a gradient that is collected gives its buffer back.
        gradients = [self.gradients.collect(task.slot.param, task.slot.part) for task in on_device]
        for task, gradient in zip(on_device, gradients, strict=True):
            task.gradient = _own_part(gradient.deliver(), task.slot)
        self.gradients.drain()  # Gradients that stayed on the device may be zeroed or freed next.

        # Nothing above has changed the state, so an error there loses nothing.
        for task in tasks:
            task.step = task.slot.advance()
        is_whole = (
            link is None and not deferrable and self._team.ledger is None
        )  # Buckets serve only to start uploads and readers early.
        buckets = fill_buckets(tasks, sys.maxsize if is_whole else self._bucket_bytes)
        ring = self._ring if any(bucket.spans for bucket in buckets) else None
        job = self._submit(Update(buckets, device_side, ring), device)
        if ring is not None or self.config.state_dtype == "int8" or self._team.ledger is not None:
            _lend(tasks, job)
        for task, gradient in zip(on_device, gradients, strict=True):
            gradient.buffer.job = task.done  # type: ignore[assignment]
        torch.autograd.graph.increment_version(params)
        alone = [task for task in tasks if task.slot.share is None]  # Gathering waits for the others.
        self._overlap.begin(alone, deferrable, None if link is None else link.compute_stream)
        if ring is not None and not deferrable and self._team.ledger is None:
            self.synchronize()  # The weights are ready before the last of the state is written.
        return tasks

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

    def _submit(self, update: Update, device: torch.device | None) -> Future[None]:
        worker = self.gradients.worker
        self._job = worker.submit(lambda: update.run(worker.pool), device)
        self._job.add_done_callback(update.on_exit)
        return self._job


_ON_DEVICE = Delivery(as_array(torch.empty(0, device="cpu")))
"""Stands for a gradient until it has been collected."""


def _gather(groups: Sequence[Group]) -> tuple[list[torch.Tensor], list[Hyperparameters]]:
    """The parameters that have gradients, each with its group's settings, which a scheduler changes next."""
    params, hyperparameters = [], []
    for group in groups:
        snapshot = _hyperparameters(group)
        for param in group["params"]:
            if (grad := param.grad) is not None:
                support.check_gradient(param, grad)
                params.append(param)
                hyperparameters.append(snapshot)
    return params, hyperparameters


def _locate(slot: Slot, link: Link | None) -> None:
    home = home_of(slot.param)
    if home is not None:
        slot.keep_on_host(home.host)
    elif link is None or slot.param.is_cpu:
        slot.keep_on_host(slot.param)
    else:
        slot.keep_on_device(link)


def _task(slot: Slot, hyperparameters: Hyperparameters) -> Task:
    param, layout = slot.param, slot.layout
    if slot.host_weight is None:
        return Task(
            slot, hyperparameters, _ON_DEVICE, slot.cut(layout.flatten(param)) if slot.numel else None
        )
    if (home := home_of(param)) is not None:
        return Task(slot, hyperparameters, _ON_DEVICE, last_read=home.before_update())
    grad = param.grad
    assert grad is not None
    if isinstance(grad, StandIn):
        if (spilled := spilled_gradient(grad)) is not None and spilled.layout == layout and not slot.share:
            return Task(slot, hyperparameters, spilled.deliver())
        return Task(
            slot,
            hyperparameters,
            Delivery(as_array(slot.cut(flattened(grad, layout)).to(layout.dtype, copy=True))),
        )
    is_flat = grad.is_contiguous() and param.is_contiguous() and grad.dtype == layout.dtype
    array = as_array(grad if is_flat and not grad.requires_grad else layout.flatten(grad))
    return Task(slot, hyperparameters, _own_part(Delivery(array), slot))


def _own_part(gradient: Delivery, slot: Slot) -> Delivery:
    if slot.share is None or isinstance(gradient.array, DiskArray) or len(gradient.array) == slot.numel:
        return gradient
    return gradient._replace(array=gradient.array.slice(slot.part.start, slot.part.stop))


def _lend(tasks: Sequence[Task], job: Future[None]) -> None:
    for task in tasks:
        task.slot.lend_to(job)
        if (spilled := spilled_gradient(task.slot.param.grad)) is not None:
            spilled.value.last_use = task.done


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
