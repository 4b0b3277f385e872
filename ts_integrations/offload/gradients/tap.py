"""Tap: the hooks on one parameter, which decide what becomes of each gradient that it gets."""

import itertools
import weakref
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle

from ts_integrations.offload import replicas, support
from ts_integrations.offload.gradients.channel import Buffer
from ts_integrations.offload.gradients.host import HostGradient
from ts_integrations.offload.gradients.mapped import MappedGradient
from ts_integrations.offload.gradients.spilled import DiskGradient, SpilledStandIn
from ts_integrations.offload.gradients.standin import GradientStandIn, whole_gradient
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.stored import StoredValue
from ts_integrations.offload.weights import layout_of
from ts_integrations.runtime.fence import Fence

if TYPE_CHECKING:
    from ts_integrations.offload.gradients.offloader import GradientOffloader

# A parameter has one tap. A new optimizer takes over from one that is not yet collected.
_hooked: weakref.WeakValueDictionary[int, "Tap"] = weakref.WeakValueDictionary()

_arrivals = itertools.count()


class Tap:
    """One parameter's hooks. They may fire several times in a backward, and change no training state."""

    def __init__(self, param: torch.Tensor, offloader: "GradientOffloader") -> None:
        self.param, self._offloader = param, offloader
        self.expected_arrivals = 1
        self.arrived_at: int | None = None
        self._spare: list[Buffer] = []
        self._spare_for_part: list[Buffer] = []
        self._last_whole_transfer: Fence | None = None
        self._spare_on_disk: list[StoredValue] = []
        self._handles: list[RemovableHandle] = []
        self._user_owns_grad = self._is_released = False
        self._displaced: list[weakref.ref[Tap]] = []

    def hook(self) -> None:
        if (previous := _hooked.get(id(self.param))) is not None and previous is not self:
            previous.unhook()
            self._displaced = [
                tap for tap in (*previous._displaced, weakref.ref(previous)) if tap() is not None
            ]
        _hooked[id(self.param)] = self
        with support.hookable(self.param):
            self._handles = [
                self.param.register_hook(self._before_accumulation),
                self.param.register_post_accumulate_grad_hook(self.after_accumulation),
            ]
        self.take_leftover()

    def take_leftover(self) -> None:
        """Send a gradient that no hook has seen, unless it is a view of something else."""
        grad = self.param.grad
        if (
            grad is not None
            and self._handles
            and id(self.param) not in self._offloader.staying
            and grad.is_cuda
            and _can_leave(grad)
            and grad.untyped_storage().nbytes() == grad.nbytes
        ):
            self._replace(grad.clone()).send(measure=False)  # `zero_grad(set_to_none=False)` would keep it.

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def release(self) -> None:
        """Unhook for good, and hand the parameter back to the tap that this one took over from."""
        was_hooked, self._is_released = bool(self._handles), True
        self.unhook()
        waiting = [tap for reference in self._displaced if (tap := reference()) and not tap._is_released]
        if was_hooked and waiting:
            waiting[-1].hook()

    def wrap(self, grad: torch.Tensor, part: range | None = None) -> HostGradient:
        layout, spare = layout_of(self.param), self._spare
        flat = layout.flatten(grad.materialize() if isinstance(grad, GradientStandIn) else grad)
        if part is not None and len(part) != len(flat):
            layout, spare = Layout.flat(len(part), layout.dtype), self._spare_for_part
            flat = flat[part.start : part.stop]
            self._drop_idle_buffer()
        kind = MappedGradient if self._offloader.uses_kernels else HostGradient
        gradient = kind(layout, self._offloader.channel(grad.device), spare)
        gradient.take(flat)
        return gradient

    def _drop_idle_buffer(self) -> None:
        """The one for the whole gradient, once a step has summed its micro-batches without it."""
        transfer = self._spare[0].transfer if self._spare else None
        if transfer is self._last_whole_transfer:
            self._spare.clear()
        self._last_whole_transfer = transfer

    def _replace(self, grad: torch.Tensor) -> HostGradient:
        gradient = self.wrap(grad)
        GradientStandIn.install(self.param, gradient)
        return gradient

    def _spill(self, grad: torch.Tensor) -> None:
        if (disk := self._offloader.disk) is not None and grad.is_cpu and _can_leave(grad):
            gradient = DiskGradient(layout_of(self.param), *disk, self._spare_on_disk)
            gradient.store(gradient.layout.flatten(grad))
            SpilledStandIn.install(self.param, gradient)

    def _before_accumulation(self, incoming: torch.Tensor | None) -> None:
        # A tensor that someone put in `.grad`, such as a view of DDP's bucket, is theirs to read and write.
        self._user_owns_grad = self.param.grad is not None and whole_gradient(self.param.grad) is None
        if incoming is not None and incoming.is_cuda:
            support.check_gradient(self.param, incoming)

    def after_accumulation(self, param: torch.Tensor) -> None:
        grad, offloader = param.grad, self._offloader
        self.arrived_at = next(_arrivals)
        if grad is None or self._user_owns_grad:
            return
        if id(param) in offloader.staying:
            if whole_gradient(grad) is not None:  # It left before its state came.
                param.grad = grad.clone()
            self._spare.clear()
            return
        ddp = replicas.ddp_of(param)
        if ddp is not None and ddp.gradient_as_bucket_view and ddp.require_backward_grad_sync:
            return  # DDP is about to put a view of its bucket in this one's place.
        if not grad.is_cuda:
            self._spill(grad)
            return
        if ddp is not None:
            offloader.sweep_after_ddp()
        gradient = whole_gradient(grad)
        if gradient is None:
            if not _can_leave(grad):
                return
            gradient = self._replace(grad)
        gradient.arrivals += 1
        is_last = offloader.is_last_backward
        if ddp is not None and not ddp.require_backward_grad_sync:
            is_last = False
        elif is_last is None:
            is_last = gradient.arrivals >= self.expected_arrivals
        offloader.accumulates |= gradient.arrivals > 1 or not is_last
        if offloader.channel(grad.device).held_bytes > offloader.hold_bytes or is_last:
            gradient.send()


def _can_leave(grad: torch.Tensor) -> bool:
    """`create_graph=True` gives gradients that are part of a graph, and those stay."""
    is_plain = type(grad) is torch.Tensor and grad.layout == torch.strided and not grad.requires_grad
    return is_plain and grad.dtype in support.DTYPES and grad.numel() > 0
