"""Makes the first use of a tensor wait for the update that is still working on it.

Module hooks would miss reads: attention reads ``out_proj.weight`` and fused losses read
``lm_head.weight`` without calling those modules. So the tensor's class is swapped for one that sees
every use, and swapped back by the first.
"""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ts_integrations.offload import access
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.stalls import Cause, stalled

_ATTRIBUTE = "_trainstream_pending"
_reads = itertools.count()


class PendingUpdate:
    """One parameter's share of a queued update. `future` gives the fence of its upload, if it has one."""

    __slots__ = ("_stream", "future", "read_at", "was_awaited")

    def __init__(self, future: Future[Fence | None], stream: torch.cuda.Stream | None) -> None:
        self.future, self._stream = future, stream
        self.read_at: int | None = None
        self.was_awaited = False

    def wait(self) -> None:
        is_ready = self._stream is None and self.future.done()
        with contextlib.nullcontext() if is_ready else stalled(Cause.UPDATE):
            fence = self.future.result()
            if fence is not None and self._stream is not None:
                # Later readers are not seen, and rely on the stream that called step(), as they do in stock.
                fence.order(self._stream)
                current = torch.cuda.current_stream(self._stream.device)
                if current != self._stream:
                    fence.order(current)
        self.was_awaited = True

    def read(self) -> None:
        """Wait on behalf of a reader. The order of first reads is the order of the next update."""
        self.wait()
        if self.read_at is None:
            self.read_at = next(_reads)


class _Guarded:
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if access.is_metadata(func):
            return access.run_plainly(func, args, kwargs)
        guarded = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, _Guarded)]
        for tensor in guarded:
            tensor._settle()
        return func(*args, **(kwargs or {})) if guarded else access.run_plainly(func, args, kwargs)

    def _settle(self) -> Any:
        if (update := vars(self).get(_ATTRIBUTE)) is not None:
            if isinstance(self, nn.Parameter):
                update.read()
            else:
                update.wait()
            unguard(self, update)  # Only now, so that another thread's read waits too.
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return self._settle().__deepcopy__(memo)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._settle().__reduce_ex__(protocol)


class PendingParameter(_Guarded, nn.Parameter):
    """A parameter whose new value is on its way."""

    def detach(self) -> torch.Tensor:
        alias: torch.Tensor = torch.Tensor.detach(self)
        return nn.Parameter(alias, requires_grad=False) if access.is_called_to_make_parameter() else alias


class PendingGradient(_Guarded, torch.Tensor):
    """A CPU gradient that the update is reading in place."""


_GUARDED: dict[type, type] = {nn.Parameter: PendingParameter, torch.Tensor: PendingGradient}
_PLAIN = {guarded: plain for plain, guarded in _GUARDED.items()}


def guard(tensor: torch.Tensor, update: PendingUpdate) -> None:
    """For an exact ``nn.Parameter`` or ``torch.Tensor``."""
    vars(tensor)[_ATTRIBUTE] = update
    tensor.__class__ = _GUARDED[type(tensor)]


def unguard(tensor: object, update: PendingUpdate) -> None:
    """Unless another optimizer has guarded it since."""
    plain = _PLAIN.get(type(tensor))
    if plain is not None and vars(tensor).get(_ATTRIBUTE) is update:
        tensor.__class__ = plain
        vars(tensor).pop(_ATTRIBUTE, None)


def settle(tensor: torch.Tensor) -> None:
    """Wait for the tensor's update, if one is pending, and give it its own class back."""
    if isinstance(tensor, _Guarded):
        tensor._settle()
