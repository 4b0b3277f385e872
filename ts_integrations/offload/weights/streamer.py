"""WeightStreamer: has each block's weights on the device when forward or backward reaches it."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ts_integrations.offload import pending, saved_tensors
from ts_integrations.offload.layout import Geometry, is_aliased, is_dense, storage_key
from ts_integrations.offload.weights import parameter
from ts_integrations.offload.weights.home import WeightHome
from ts_integrations.offload.weights.loan import LiveWeight, Loan
from ts_integrations.offload.weights.parameter import ParkedParameter, StreamedParameter, home_of
from ts_integrations.runtime import system

_OWN_TYPES = (nn.Parameter, pending.PendingParameter, StreamedParameter, ParkedParameter)


class WeightStreamer:
    """At most two blocks' streamed weights are on the device: the one running and the one after it."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
        self._blocks, self.device = blocks, device
        self._movable = movable_weights(model, blocks)
        self.streamed = {i for i, params in enumerate(self._movable) if any(map(home_of, params))}
        self.block_bytes = [sum(param.nbytes for param in params) for params in self._movable]
        """What each block would take off the device."""
        self._loaded: dict[int, list[WeightHome]] = {}
        self._loans: dict[int, Loan] = {}
        self._backward_at: int | None = None

    # Placement

    @property
    def device_bytes(self) -> int:
        resident = sum(nbytes for index, nbytes in enumerate(self.block_bytes) if index not in self.streamed)
        return resident + sum(home.device_bytes for homes in self._loaded.values() for home in homes)

    def place(self, streamed: set[int]) -> None:
        """Stream exactly these blocks. Weights move one at a time, and leave before others come."""
        if streamed == self.streamed:
            return
        self.evict()
        for index in sorted(streamed - self.streamed):
            for param in self._movable[index]:
                # An alias on the device would keep the memory, and no longer follow the weight.
                if home_of(param) is None and not (param.is_cuda and is_aliased(param)):
                    parameter.stream(param, param.detach(), self.device)
            self.streamed.add(index)
            system.trim_heap()  # Or the process would hold the block's weights twice.
        for index in sorted(self.streamed - streamed):
            for param in self._movable[index]:
                parameter.unstream(param)
            self.streamed.remove(index)

    def release(self, device: torch.device | None) -> None:
        """Stream nothing any more, and leave the weights on `device`, or else on the compute device."""
        self.evict()
        for params in self._movable:
            for param in params:
                parameter.unstream(param, device)
        self.streamed.clear()

    def evict(self, keep: Sequence[int | None] = ()) -> None:
        self._backward_at = None
        for index in [index for index in self._loaded if index not in keep]:
            for home in self._loaded.pop(index):
                home.evict()

    # Running

    def prepare(self) -> None:
        """A forward pass is starting."""
        if self.streamed:
            self._approach(min(self.streamed), None)

    @contextlib.contextmanager
    def running(self, index: int) -> Iterator[None]:
        """Around a block's forward, including one that checkpointing repeats during backward."""
        if self.streamed:
            parameter.refuse_transforms()
        following = self._neighbour(index, -1 if saved_tensors.in_backward() else 1)
        if following is None and torch.is_grad_enabled():
            following = self._neighbour(index, -1)  # Backward is about to return this way.
        self._approach(index, following)
        with contextlib.ExitStack() as stack:
            if index in self.streamed:
                self._lend(index, stack)
            # Resident blocks too: saved under hooks, a weight shows as aliased and is not moved.
            stack.enter_context(saved_tensors.intercept(functools.partial(self._save, index)))
            yield

    def _neighbour(self, index: int, direction: int) -> int | None:
        ahead = [other for other in self.streamed if (other - index) * direction > 0]
        return min(ahead, key=lambda other: abs(other - index), default=None)

    def _approach(self, index: int, following: int | None) -> None:
        self.evict(keep=(index, following))
        for block in (index, following):
            if block is not None and block in self.streamed:
                self._loaded[block] = [home for home in map(home_of, self._movable[block]) if home]
                for home in self._loaded[block]:
                    home.prefetch()

    def _lend(self, index: int, stack: contextlib.ExitStack) -> None:
        """Put real tensors in the block's modules, in place of the parameters, until `stack` closes."""
        loans: dict[int, Loan] = {}
        for module in self._blocks[index].modules():
            for name, param in module._parameters.items():
                if param is None or (home := home_of(param)) is None:
                    continue
                if id(param) not in loans:
                    loans[id(param)] = loan = Loan(index, param, home)
                    self._loans[loan.key] = loan
                    stack.callback(self._settle, loan)
                module._parameters[name] = loans[id(param)].live
                stack.callback(module._parameters.__setitem__, name, param)

    def _settle(self, loan: Loan) -> None:
        del self._loans[loan.key]
        loan.settle()

    def _reach_in_backward(self, block: int) -> None:
        if self._backward_at != block:
            self._approach(block, self._neighbour(block, -1))
            self._backward_at = block

    def _on_the_way_back(self, block: int, saved: saved_tensors.Saved) -> torch.Tensor:
        self._reach_in_backward(block)
        return saved()

    def _save(self, running: int, tensor: torch.Tensor, fallback: saved_tensors.Pack) -> saved_tensors.Saved:
        could_be_lent = self._loans and saved_tensors.is_plain(tensor, LiveWeight)
        loan = self._loans.get(storage_key(tensor)) if could_be_lent else None
        if loan is None:
            # A checkpoint inside the block saves only its inputs, and later runs the block's code unseen.
            saved = fallback(tensor)
            return functools.partial(self._on_the_way_back, running, saved) if self._loans else saved
        block, param, home = loan.block, loan.param, loan.home
        geometry, version = Geometry.of(tensor), param._version

        def unpack() -> torch.Tensor:
            saved_tensors.check_version(geometry, param._version, version)
            self._reach_in_backward(block)
            return geometry.view(
                home.load() if home in self._loaded.get(block, ()) else home.fetch(writable=False)
            )

        return unpack


def movable_weights(model: nn.Module, blocks: Sequence[nn.Module]) -> list[list[nn.Parameter]]:
    """Each block's own matrices. Biases and norms are too small to be worth a copy each."""

    def uses(module: nn.Module) -> collections.Counter[int]:
        return collections.Counter(id(p) for m in module.modules() for p in m._parameters.values())

    everywhere = uses(model)
    # cuDNN wants a recurrent layer's weights in one buffer.
    fixed = {
        id(p) for module in model.modules() if isinstance(module, nn.RNNBase) for p in module.parameters()
    }
    movable = []
    for block in blocks:
        here = uses(block)
        movable.append([
            param
            for param in block.parameters()
            if here[id(param)] == everywhere[id(param)] and id(param) not in fixed and _can_stream(param)
        ])  # fmt: skip
    return movable


def _can_stream(param: nn.Parameter) -> bool:
    """Other subclasses, such as quantised weights, have their own ideas of where their data is."""
    if type(param) not in _OWN_TYPES or param.layout != torch.strided or not param.is_floating_point():
        return False
    return param.dim() > 1 and param.numel() > 0 and (home_of(param) is not None or is_dense(param))
