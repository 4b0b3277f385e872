"""Decides, for each parameter, whether step() may return before its update is done.

It may only if the parameter's next use will be seen and made to wait. Uses through an older alias, a
foreign subclass or compiled code are not. Nor are those of TorchScript and C++ extensions, which
cannot be known in advance: so a parameter's first updates finish inside step() but are guarded all the
same, and it is trusted once a read has been seen before its next gradient.
"""

import concurrent.futures
import contextlib
import math
import os
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ts_integrations.errors import TrainStreamError
from ts_integrations.offload import compiler, pending, support
from ts_integrations.offload.gradients import spilled_gradient
from ts_integrations.offload.layout import is_aliased
from ts_integrations.offload.optimizer.buckets import Task
from ts_integrations.offload.optimizer.slot import Slot
from ts_integrations.offload.pending import PendingUpdate
from ts_integrations.offload.weights import home_of


class _Watch:
    """Checks, when a gradient arrives, that the forward pass behind it waited for the weight."""

    def __init__(self) -> None:
        self.update: PendingUpdate | None = None
        self.is_guarded = self.is_trusted = self.is_blind = False
        self.rank = math.inf
        self.handle: RemovableHandle | None = None

    def __call__(self, grad: torch.Tensor) -> None:
        if self.is_guarded and self.update is not None and self.update.read_at is None:
            self.is_blind, self.is_guarded, was_safe = True, False, self.update.was_awaited
            self.update.wait()
            if not was_safe:
                raise TrainStreamError(
                    f"A weight of shape {tuple(grad.shape)} got a gradient without a visible read since the "
                    "last step, so forward may have used it in the middle of its update. TorchScript, CUDA "
                    "graphs and C++ extensions can read it unseen, and a graph that was built before "
                    "the step looks the same. Set overlap=False."
                )


class Overlap:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._watches: dict[int, _Watch] = {}
        self._guarded: list[tuple[weakref.ref[torch.Tensor], PendingUpdate]] = []
        self._updates: list[PendingUpdate] = []

    def in_forward_order(self, tasks: list[Task]) -> list[Task]:
        """First the weights that the last forward pass needed first."""
        ranks = {key: watch.rank for key, watch in list(self._watches.items())}
        return sorted(tasks, key=lambda task: ranks.get(id(task.slot.param), math.inf)) if ranks else tasks

    def deferrable(self, slots: Iterable[Slot]) -> set[int]:
        """The ids of the parameters whose every use can be guarded. Ask before making aliases of them."""
        if not self._enabled:
            return set()
        has_compiled = compiler.has_compiled_code()  # It never looks at a parameter's class again.
        return {id(slot.param) for slot in slots if self._can_guard(slot, has_compiled)}

    def begin(
        self, tasks: Iterable[Task], deferrable: set[int], stream: torch.cuda.Stream | None
    ) -> list[PendingUpdate]:
        """Guard each parameter until its update is done. Returns the updates that step() has to wait for."""
        blocking: dict[object, PendingUpdate] = {}
        for task in tasks:
            assert task.done is not None
            if deferrable and id(task.slot.param) in deferrable:
                self._updates.append(update := PendingUpdate(task.done, stream))
                if not self._defer(task.slot.param, update):
                    blocking[update] = update
            elif task.done not in blocking:
                blocking[task.done] = PendingUpdate(task.done, stream)
                self._updates.append(blocking[task.done])
        return list(blocking.values())

    def abandon(self, tasks: Iterable[Task], deferrable: set[int], stream: torch.cuda.Stream | None) -> bool:
        """Guard the other parameters too, since step() cannot wait for them. Returns whether all could be."""
        params = [(task.slot.param, task.done) for task in tasks if id(task.slot.param) not in deferrable]
        if not all(type(param) is nn.Parameter or home_of(param) is not None for param, _ in params):
            return False
        for param, done in params:
            assert done is not None
            self._updates.append(update := PendingUpdate(done, stream))
            self._defer(param, update)
        return True

    def wait(self) -> None:
        for update in self._updates:
            if not update.was_awaited:
                update.wait()

    def finish(self) -> None:
        """Wait for the whole update, take the guards off, and learn from the reads that were seen."""
        self.wait()
        for reference, update in self._guarded:
            pending.unguard(reference(), update)
        for watch in list(self._watches.values()):
            if watch.update is not None and watch.update.read_at is not None:
                watch.rank, watch.is_trusted = watch.update.read_at, True
            watch.update, watch.is_guarded = None, False
        self._guarded, self._updates = [], []
        _guarding.discard(self)

    def close(self) -> None:
        for watch in list(self._watches.values()):
            if watch.handle is not None:
                watch.handle.remove()
        self._watches.clear()

    def _can_guard(self, slot: Slot, has_compiled: bool) -> bool:
        param, own_aliases = slot.param, int(slot.host_weight is not None)
        if (home := home_of(param)) is not None:
            return not is_aliased(home.host, own_aliases)
        watch = self._watches.get(id(param))
        if has_compiled or type(param) is not nn.Parameter or (watch and watch.is_blind):
            return False
        grad = param.grad
        is_gradient_away = not param.is_cpu or spilled_gradient(grad) is not None
        is_gradient_safe = is_gradient_away or (type(grad) is torch.Tensor and not is_aliased(grad))
        return is_gradient_safe and not is_aliased(param, own_aliases)

    def _defer(self, param: torch.Tensor, update: PendingUpdate) -> bool:
        """Returns whether step() may leave the waiting to the guard."""
        watch, home = self._watch(param), home_of(param)
        watch.update, watch.is_guarded = update, home is None
        if home is not None:
            home.during_update(update)
            return True
        self._guard(param, update)
        if param.is_cpu and type(param.grad) is torch.Tensor:
            self._guard(param.grad, update)
        return watch.is_trusted

    def _watch(self, param: torch.Tensor) -> _Watch:
        if id(param) not in self._watches:
            self._watches[id(param)] = watch = _Watch()
            with support.hookable(param):
                watch.handle = param.register_hook(watch)
            weakref.finalize(param, self._watches.pop, id(param), None).atexit = False
        return self._watches[id(param)]

    def _guard(self, tensor: torch.Tensor, update: PendingUpdate) -> None:
        if not self._guarded:
            _guarding.add(self)
            compiler.before_compiling(_finish_all)
        pending.guard(tensor, update)
        self._guarded.append((weakref.ref(tensor), update))


_guarding: weakref.WeakSet[Overlap] = weakref.WeakSet()


def _finish_all(compilation: object) -> None:
    for overlap in list(_guarding):
        with contextlib.suppress(TrainStreamError):  # That optimizer's own next use raises it.
            overlap.finish()


def _wait_for_all() -> None:
    """A forked child has no worker, and would wait for ever for a weight that is pending."""
    for overlap in list(_guarding):
        concurrent.futures.wait([update.future for update in overlap._updates])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_all)
