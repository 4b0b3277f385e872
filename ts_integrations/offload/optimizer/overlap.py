"""Decides, for each parameter, whether step() may return before its update is done.

It may only if the parameter's next use will be seen and made to wait. Uses through an older alias, a
foreign subclass or compiled code are not. Nor are those of TorchScript and C++ extensions, which
cannot be known in advance: so a parameter's first updates finish inside step() but are guarded all the
same, and it is trusted once a read has been seen before its next gradient.
"""

import math
import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ts_integrations.errors import TrainStreamError
from ts_integrations.offload import compiler, pending, support
from ts_integrations.offload.layout import is_aliased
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
                    "graphs and C++ extensions can read it unseen. Set overlap=False."
                )


class Overlap:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._watches: dict[int, _Watch] = {}
        self._guarded: list[tuple[weakref.ref[torch.Tensor], PendingUpdate]] = []
        self._updates: list[PendingUpdate] = []

    def rank(self, param: torch.Tensor) -> float:
        """Lower for the weights that the last forward pass needed sooner."""
        watch = self._watches.get(id(param))
        return math.inf if watch is None else watch.rank

    def deferrable(self, params: Iterable[torch.Tensor]) -> set[int]:
        """The ids of those whose every use can be guarded. Ask before making any alias of them."""
        if not self._enabled:
            return set()
        has_compiled = compiler.has_compiled_code()  # It never looks at a parameter's class again.
        return {id(param) for param in params if self._can_guard(param, has_compiled)}

    def begin(self, param: torch.Tensor, update: PendingUpdate, is_deferrable: bool) -> bool:
        """Guard a parameter until its update is done. Returns False if step() must wait for it."""
        self._updates.append(update)
        home = home_of(param)
        if home is not None:
            home.during_update(update)
        if not is_deferrable:
            return False
        watch = self._watch(param)
        watch.update, watch.is_guarded = update, home is None
        if home is None:
            self._guard(param, update)
            if param.is_cpu and param.grad is not None:
                self._guard(param.grad, update)
        return home is not None or watch.is_trusted

    def wait(self) -> None:
        for update in self._updates:
            if not update.was_awaited:
                update.wait()

    def finish(self) -> None:
        """Wait for the whole update, take the guards off, and learn from the reads that were seen."""
        self.wait()
        for reference, update in self._guarded:
            pending.unguard(reference(), update)
        for watch in self._watches.values():
            if watch.update is not None and watch.update.read_at is not None:
                watch.rank, watch.is_trusted = watch.update.read_at, True
            watch.update, watch.is_guarded = None, False
        self._guarded, self._updates = [], []
        _guarding.discard(self)

    def close(self) -> None:
        for watch in self._watches.values():
            if watch.handle is not None:
                watch.handle.remove()
        self._watches.clear()

    def _can_guard(self, param: torch.Tensor, has_compiled: bool) -> bool:
        if (home := home_of(param)) is not None:
            return not is_aliased(home.host)
        watch = self._watches.get(id(param))
        if has_compiled or type(param) is not nn.Parameter or is_aliased(param) or (watch and watch.is_blind):
            return False
        grad = param.grad
        return not param.is_cpu or (type(grad) is torch.Tensor and not is_aliased(grad))

    def _watch(self, param: torch.Tensor) -> _Watch:
        if id(param) not in self._watches:
            self._watches[id(param)] = watch = _Watch()
            with support.hookable(param):
                watch.handle = param.register_hook(watch)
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
        overlap.finish()
