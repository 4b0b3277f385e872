"""Adam and AdamW: everything that step() does on the training thread, whichever kernel then runs."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim import Optimizer

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, UnsupportedError
from ts_integrations.offload import replicas, support
from ts_integrations.offload.optimizer import host_route, mapped_route, resident_route
from ts_integrations.offload.optimizer.buckets import Hyperparameters, Task
from ts_integrations.offload.optimizer.core import Core, Entry, Group
from ts_integrations.offload.optimizer.overlap import Overlap
from ts_integrations.offload.optimizer.residence import Residence
from ts_integrations.offload.optimizer.sharding import (
    Ledger,
    Proposal,
    Team,
    Updated,
    find_difference,
    gather_weights,
)
from ts_integrations.offload.optimizer.slot import Site, Slot
from ts_integrations.offload.optimizer.state import HostState, check_entry
from ts_integrations.runtime.cuda_kernels import CudaKernels
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.queues import bucket_bytes
from ts_integrations.runtime.stalls import Cause, result_of

_STILL_UPDATING = (
    "The optimizer's update goes on. Reading a weight or the state waits for it, so both can be saved. Call "
    "optimizer.synchronize() before using compiled code, or an alias of a weight that was made earlier."
)


class NativeCore(Core):
    _are_uses_visible = True
    """Whether the parameters that it updates are the objects that the model reads."""

    def __init__(self, config: OffloadConfig, groups: Sequence[Group]) -> None:
        if config.state_dtype != "float32" and (config.update == "gpu" or config.state is not True):
            raise ConfigError(
                f"The kernels on the device keep float32 moments. Leave out the options state and update, or "
                f"else state_dtype={config.state_dtype}."
            )
        if config.update == "gpu":
            _check_kernels(support.cuda_device(p for group in groups for p in group["params"]))
        super().__init__(config, groups)
        self._team = Team(config)
        self.gradients.sharers = self._team.most_ranks
        self.gradients.uses_kernels = config.update == "gpu"
        self._state = HostState(config, self.tiers, self._team)
        self._residence = Residence(config, self.gradients, self._team)
        self._host = host_route.HostRoute(config, self.gradients)
        self._overlap = Overlap(config.overlap)
        self._job: Future[None] | None = None

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        self.synchronize()
        return self._state.entries

    @property
    def host_bytes(self) -> int:
        return self._state.host_bytes

    @property
    def device_bytes(self) -> int:
        return self._state.device_bytes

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
        if loaded := self._state.params:
            # Ranks whose optimizers hold only some of DDP's parameters may each hold different ones.
            if replicas.are_all_of_their_ddp(self.gradients.params):
                self._team.review(self.gradients.params)
            self._bind(loaded)
            self.gradients.worker.settle_here()
            if self._team.ledger is not None:
                self._team.ledger.open(self._state.shared)
        else:
            self._place()
        self._state.reserve(self.gradients.trainable)

    @property
    def resident_demand(self) -> tuple[int, int]:
        return self._residence.chosen_bytes, self._residence.wanted_bytes

    def keep_resident(self, nbytes: int) -> None:
        if not self._residence.allow(nbytes):
            return
        if self._state.resident - (chosen := self._residence.choose()):
            self.finish()
        self._state.keep_on_device(chosen)
        if self._team.ledger is not None:
            self._team.ledger.restock(self._state.shared)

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
        params, settings = _gather(groups)
        device = support.cuda_device(params)
        if self.config.update == "gpu" and params:
            _check_kernels(device or torch.device("cpu"))
        link = None if device is None else Link.to(device)
        self._team.review(self.gradients.params)
        self._residence.note_step()
        if (ledger := self._agree(params, settings)) is None:
            self._update(list(map(Task, self._bind(params), settings)), link)
            return
        try:  # The ranks have met, so none is reading another's state. See Note [Reading across ranks].
            self._update_together(list(map(Task, self._bind(params), settings)), link, ledger)
        finally:
            ledger.publish([] if self.gradients.worker.has_failed else self._state.shared)

    def _agree(self, params: Sequence[torch.Tensor], settings: Sequence[Hyperparameters]) -> Ledger | None:
        """The ledger, if the ranks can share this step. No state is cut into parts before that is known."""
        if (ledger := self._team.ledger) is None:
            return None
        self._place()
        self._state.bind(self._state.spread)  # This may read from other ranks, so it precedes the meeting.
        proposals = [
            Proposal(param, share, (self._state.steps(param), setting))
            for param, setting in zip(params, settings, strict=True)
            if (share := self._team.share_of(param))
        ]
        if (difference := find_difference(ledger, proposals)) is None:
            return ledger
        ledger.publish(self._state.shared)
        self._team.disband(difference)
        return None

    def _place(self) -> None:
        self._state.keep_on_device(self._residence.choose())

    def _bind(self, params: Sequence[torch.Tensor]) -> list[Slot]:
        self._place()
        if self._team.has_changed:
            self._state.bind(self._state.params)  # Also without a gradient, or an old ledger would live on.
            self._team.has_changed = False
        return self._state.bind(params)  # As a read, this waits for any other optimizer's update.

    def _update_together(self, tasks: list[Task], link: Link | None, ledger: Ledger) -> None:
        with self._indivisible():
            self._update(tasks, link)
            gather_weights([Updated(t.slot.param, t.done) for t in tasks if t.slot.share and t.done], ledger)

    def _update(self, tasks: list[Task], link: Link | None) -> None:
        self.gradients.note_step()
        if not tasks:
            return
        hosted, mapped, resident = self._routes(self._overlap.in_forward_order(tasks))
        host_route.locate([task.slot for task in hosted], link)
        candidates = hosted + [task for task in mapped if mapped_route.has_left(task.slot)]
        deferrable = self._overlap.deferrable(task.slot for task in candidates if task.slot.share is None)
        prepared = self._host.prepare(hosted, link) if hosted else None
        is_sharded = self._team.ledger is not None
        alone = [task for task in hosted + mapped if task.slot.share is None]  # Gathering waits for the rest.
        stream = None if link is None else link.compute_stream
        with self._indivisible():
            for task in tasks:
                task.step = task.slot.advance()
            if prepared is not None:
                is_whole = link is None and not deferrable and not is_sharded
                self._job = self._host.launch(prepared, is_awaited_whole=is_whole)
            if link is not None and (mapped or resident):
                self._update_on_device(mapped, resident, link)
            if self._job and (is_sharded or self._host.uses_disk or self.config.state_dtype == "int8"):
                for task in tasks:
                    task.slot.lend_to(self._job)
            torch.autograd.graph.increment_version([task.slot.param for task in tasks])
            blocking = self._overlap.begin(alone, deferrable, stream)
        try:
            for update in blocking:
                update.wait()
        except (KeyboardInterrupt, SystemExit) as interruption:
            with self._indivisible():
                if not (self._are_uses_visible and self._overlap.abandon(alone, deferrable, stream)):
                    raise
            interruption.add_note(_STILL_UPDATING)
            raise
        if self._host.uses_disk and not deferrable and not is_sharded:
            self.synchronize()  # The weights are ready before the last of the state is written.

    def _routes(self, tasks: list[Task]) -> tuple[list[Task], list[Task], list[Task]]:
        """For the host kernel, for the CUDA kernel, and for torch's."""
        if self.config.update == "cpu" and self.config.state is True:
            return tasks, [], []
        routes: tuple[list[Task], list[Task], list[Task]] = [], [], []
        for task in tasks:
            routes[2 if task.slot.site is Site.DEVICE else mapped_route.can_reach(task.slot)].append(task)
        return routes

    def _update_on_device(self, mapped: list[Task], resident: list[Task], link: Link) -> None:
        """The job that this leaves ends when the host may read the state. The next step waits for it."""
        fences = [mapped_route.launch(mapped, self.gradients, link)] if mapped else []
        resident_route.update(resident, bucket_bytes(sum(self.gradients.trainable_bytes)) // 2)
        if resident and self._team.ledger is not None:  # Other ranks read it from another thread.
            fences.append(link.after_compute())
        for fence in fences:
            self._job = self.gradients.worker.submit(fence.wait, link.device)

    @contextlib.contextmanager
    def _indivisible(self) -> Iterator[None]:
        """Around a change of the state that cannot be taken back or taken up again."""
        try:
            yield
        except BaseException as error:
            self.gradients.worker.poison(error)
            raise


def _check_kernels(device: torch.device | None) -> None:
    """With None, the parameters may yet move to the current GPU."""
    if not torch.cuda.is_available() or (device is not None and device.type != "cuda"):
        raise ConfigError(
            "update=gpu was given, and the parameters are not on a GPU. Move them, or set update=cpu."
        )
    CudaKernels.on(device or torch.device("cuda", torch.cuda.current_device()))


def _gather(groups: Sequence[Group]) -> tuple[list[torch.Tensor], list[Hyperparameters]]:
    """The parameters that have gradients, each with its group's settings, which a scheduler changes next."""
    params: list[torch.Tensor] = []
    hyperparameters: list[Hyperparameters] = []
    for group in groups:
        for param in group["params"]:
            if (grad := param.grad) is not None:
                if grad.layout is not torch.strided:
                    support.check_gradient(param, grad)
                params.append(param)
        hyperparameters += [_hyperparameters(group)] * (len(params) - len(hyperparameters))
    return params, hyperparameters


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
