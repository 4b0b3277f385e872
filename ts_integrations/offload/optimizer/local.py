"""Adam for DTensor parameters: an ordinary parameter aliases each one's local piece, and is what trains."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ts_integrations.config import OffloadConfig
from ts_integrations.offload import support
from ts_integrations.offload.dtensors import is_dtensor, local_of, piece_of, spread_like
from ts_integrations.offload.optimizer.core import Entry, Group
from ts_integrations.offload.optimizer.native import NativeCore


class LocalCore(NativeCore):
    """``optimizer.state`` shows DTensors whose pieces are on the host, as with FSDP2's own CPU offload.

    FSDP2 reads weights through aliases of its own, so each update finishes inside ``step()``.
    """

    _are_uses_visible = False

    def __init__(self, config: OffloadConfig, groups: Sequence[Group]) -> None:
        self._pieces: dict[torch.Tensor, _Piece] = {}
        self._shown: collections.defaultdict[Any, Entry] = collections.defaultdict(dict)
        super().__init__(config, [])
        for group in groups:
            self.add_group(group)

    @property
    def ranks(self) -> int:
        return max((piece.ranks for piece in self._pieces.values()), default=1)

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        self.synchronize()
        return self._shown

    def add_group(self, group: Group) -> None:
        super().add_group(self._localized(group))

    def follow(self, groups: Sequence[Group]) -> None:
        params = {param for group in groups for param in group["params"]}
        for param in self._pieces.keys() - params:
            self._pieces.pop(param).unhook()
        super().follow(list(map(self._localized, groups)))

    def unhook(self) -> None:
        super().unhook()
        for piece in self._pieces.values():
            piece.unhook()

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        super().replace(collections.defaultdict(dict))
        self._shown = entries

    def check_entry(self, param: torch.Tensor, entry: Any) -> None:
        super().check_entry(param, entry)
        if is_dtensor(param):
            _localized_entry(param, entry)

    def adopt(self) -> None:
        self._take_entries()
        super().adopt()
        self._show_entries()

    def keep_resident(self, nbytes: int) -> None:
        if nbytes != self.resident_demand[0]:
            self._take_entries()
            super().keep_resident(nbytes)
            self._show_entries()

    def update(self, optimizer: Optimizer) -> None:
        groups = list(map(self._localized, optimizer.param_groups))
        self._take_entries()
        try:
            for piece in self._pieces.values():
                piece.borrow()
            self._step(groups)
        finally:
            for piece in self._pieces.values():
                piece.proxy.grad = None
            self._show_entries()

    def _localized(self, group: Group) -> Group:
        for param in group["params"]:
            if is_dtensor(param) and param not in self._pieces and param.is_floating_point():
                self._pieces[param] = _Piece(param, self)
        return {**group, "params": [self._proxy_of(param) for param in group["params"]]}

    def _proxy_of(self, param: Any) -> Any:
        return self._pieces[param].proxy if param in self._pieces else param

    def _take_entries(self) -> None:
        """What users have put in ``optimizer.state``, or taken out, is the truth."""
        inner = self._state.entries
        for proxy in inner.keys() - set(map(self._proxy_of, self._shown)):
            del inner[proxy]
        for param, entry in self._shown.items():
            if param not in self._pieces:
                inner[param] = entry
                continue
            own, wanted = inner[self._pieces[param].proxy], _localized_entry(param, entry)
            if own.keys() != wanted.keys() or any(own[key] is not wanted[key] for key in own):
                inner[self._pieces[param].proxy] = wanted

    def _show_entries(self) -> None:
        params = {piece.proxy: param for param, piece in self._pieces.items()}
        for proxy, own in self._state.entries.items():
            if proxy not in params:
                self._shown[proxy] = own
                continue
            entry = self._shown[params[proxy]]
            for key, value in own.items():
                if local_of(entry.get(key)) is not value:
                    entry[key] = spread_like(params[proxy], value) if _is_spread(key, value) else value


class _Piece:
    def __init__(self, param: Any, core: LocalCore) -> None:
        self._param, self._gradients = param, core.gradients
        self.proxy = nn.Parameter(local_of(param).detach(), param.requires_grad)
        placements = zip(param.device_mesh.shape, param.placements, strict=True)
        self.ranks = math.prod(size for size, placement in placements if not placement.is_replicate())
        self._handle: RemovableHandle | None = None
        # On the CPU, a hook would only make FSDP2 wait for each gradient's download.
        if core.config.gradients and self.proxy.is_cuda and not core.is_detached:
            with support.hookable(param):
                self._handle = param.register_post_accumulate_grad_hook(self._stream)

    def unhook(self) -> None:
        if self._handle is not None:
            self._handle.remove()

    def borrow(self) -> None:
        """Point the proxy at the piece and its gradient. FSDP2 pads a piece anew after a load."""
        param, local, grad = self._param, local_of(self._param), self._param.grad
        if (local.data_ptr(), local.dtype) != (self.proxy.data_ptr(), self.proxy.dtype):
            self.proxy.data = local.detach()
        self.proxy.requires_grad_(param.requires_grad)
        if grad is not None and grad.placements != param.placements:
            # Tensor parallelism leaves partial sums.
            grad = grad.redistribute(placements=param.placements)
        self.proxy.grad = local_of(grad)

    def _stream(self, param: Any) -> None:
        """FSDP2 calls this on its reduction stream, once the piece's gradient is summed over the ranks."""
        grad = param.grad
        if grad is None or grad.placements != param.placements or grad.dtype != self.proxy.dtype:
            return
        self.proxy.grad = local_of(grad)
        self._gradients.arrive(self.proxy)
        sent, self.proxy.grad = self.proxy.grad, None
        if sent is not local_of(grad):
            param.grad = spread_like(param, sent)


def _is_spread(key: str, value: object) -> bool:
    return key != "step" and isinstance(value, torch.Tensor)


def _localized_entry(param: torch.Tensor, entry: Entry) -> Entry:
    return {key: piece_of(param, value) if _is_spread(key, value) else value for key, value in entry.items()}
