"""GradientOffloader: the hooks that take each gradient off the device as backward produces it."""

import itertools
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Self

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ts_integrations.config import OffloadConfig
from ts_integrations.offload import replicas, support
from ts_integrations.offload.gradients.channel import Buffer, Channel
from ts_integrations.offload.gradients.host import HostGradient
from ts_integrations.offload.gradients.mapped import MappedGradient
from ts_integrations.offload.gradients.spilled import DiskGradient, SpilledStandIn
from ts_integrations.offload.gradients.standin import GradientStandIn, whole_gradient
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.stored import StoredValue
from ts_integrations.offload.weights import layout_of
from ts_integrations.runtime.disk import SpillFile, disk_bytes
from ts_integrations.runtime.disk_queues import Outbox
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.queues import bucket_bytes
from ts_integrations.runtime.traffic import Purpose
from ts_integrations.runtime.worker import Worker


class GradientOffloader:
    """Moves gradients to pinned host memory during backward.

    ``p.grad`` still behaves as a device tensor, so accumulation, clipping, GradScaler and any optimizer
    work as they are. Parameters on the CPU are left alone. `remove`, or leaving a ``with`` block, undoes it.

    Args:
        params: A module, or its parameters.
        threads: Host threads that sum micro-batches and take norms. By default, this rank's share.
    """

    def __init__(self, params: nn.Module | Iterable[torch.Tensor], *, threads: int | None = None) -> None:
        self.worker = Worker(OffloadConfig(threads=threads).threads)
        self.hold_bytes = 0
        """Device memory in which gradients may accumulate until the last backward before a step."""
        self.window_bytes = 0
        """Device memory, beyond the minimum, for gradients that are still downloading."""
        self.is_last_backward: bool | None = None
        """Set by whoever knows. Otherwise a step is taken to have as many backwards as the one before."""
        self.accumulates = False
        """Whether a step with several backwards has been seen."""
        self.spills = False
        """Whether gradients on the CPU are to go to the file that `spill_to` gives."""
        self.sharers: Callable[[], int] = lambda: 1
        """The most ranks that the update may be divided among."""
        self.uses_kernels = False
        """Whether norms and sums are left to the device, for ``update=gpu``."""
        self.staying: Container[int] = ()
        """The ids of parameters that are updated on the device, where their gradients stay."""
        self._swept_backward = -1
        self._disk: tuple[SpillFile, Outbox] | None = None
        self._taps: dict[int, _Tap] = {}
        self._channels: dict[torch.device, Channel] = {}
        self.add(params.parameters() if isinstance(params, nn.Module) else params)

    def add(self, params: Iterable[torch.Tensor], *, stream: bool = True) -> None:
        """Take on more parameters. Without `stream`, their gradients leave only through `collect`."""
        for param in params:
            if id(param) not in self._taps and param.is_floating_point():
                self._taps[id(param)] = tap = _Tap(param, self)
                if stream:
                    tap.hook()

    def follow(self, params: Sequence[torch.Tensor], *, stream: bool) -> None:
        """Take on exactly these. Users replace parameters in an optimizer's groups directly."""
        ids = set(map(id, params))
        if ids != self._taps.keys():
            for key in self._taps.keys() - ids:
                self._taps.pop(key).release()
            self.add(params, stream=stream)

    def spill_to(self, file: SpillFile) -> None:
        if self.spills:
            self._disk = file, Outbox()

    def remove(self) -> None:
        """Stop streaming. Gradients that have left stay readable."""
        for tap in self._taps.values():
            tap.release()
        self._taps.clear()
        self._channels.clear()
        self._disk = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def collect(self, param: torch.Tensor, part: range) -> HostGradient:
        """The parameter's gradient on its way to the host, wherever it is now. Call `drain` afterwards.

        It is the whole gradient if that has left already, and otherwise only these elements.
        """
        assert param.grad is not None
        self.add([param], stream=False)
        tap = self._taps[id(param)]
        gradient = whole_gradient(param.grad)
        if gradient is None or gradient.layout != layout_of(param):
            return tap.wrap(param.grad, part)
        return gradient

    def arrive(self, param: torch.Tensor) -> None:
        """Do what the hooks do, for a parameter that has got its gradient without autograd."""
        if (tap := self._taps.get(id(param))) is not None:
            tap._after_accumulation(param)

    def note_step(self) -> None:
        """Expect the next step to take as many backward passes as this one took."""
        for tap in self._taps.values() if self._channels else ():
            if (gradient := whole_gradient(tap.param.grad)) is not None:
                tap.expected_arrivals = max(gradient.arrivals, 1)

    def forward_order(self) -> dict[int, int]:
        """A key to sort by, for the id of each parameter whose gradient a hook has seen."""
        return {key: -tap.arrived_at for key, tap in self._taps.items() if tap.arrived_at is not None}

    def drain(self) -> None:
        """Order compute after the downloads under way, and free their sources."""
        for channel in self._channels.values():
            channel.departures.drain()

    def send_excess(self) -> None:
        """Send held gradients home until the rest fit `hold_bytes`."""
        for tap in self._taps.values():
            if self.held_bytes <= self.hold_bytes:
                return
            if (gradient := whole_gradient(tap.param.grad)) is not None:
                gradient.send(measure=False)

    @property
    def held_bytes(self) -> int:
        return sum(channel.held_bytes for channel in self._channels.values())

    @property
    def staying_bytes(self) -> int:
        grads = (
            (tap.param.grad for key, tap in self._taps.items() if key in self.staying) if self.staying else ()
        )
        return sum(grad.nbytes for grad in grads if type(grad) is torch.Tensor and not grad._is_view())

    @property
    def host_bytes(self) -> int:
        return sum(buffer.tensor.nbytes for channel in self._channels.values() for buffer in channel.buffers)

    @property
    def expected_host_bytes(self) -> int:
        """The least that a step's gradients will take. Sharded ranks may send only their own parts."""
        whole = sum(param.nbytes for param in self.trainable if param.is_cuda)
        return max(self.host_bytes, whole // self.sharers())

    @property
    def disk_bytes(self) -> int:
        return 0 if self._disk is None else self._disk[0].used(Purpose.GRADIENTS)

    @property
    def spilling_bytes(self) -> int:
        """The room on disk that a step's gradients will take."""
        return sum(disk_bytes(p.nbytes) for p in self.trainable if p.is_cpu) if self.spills else 0

    @property
    def params(self) -> list[torch.Tensor]:
        return [tap.param for tap in self._taps.values()]

    @property
    def trainable(self) -> list[torch.Tensor]:
        return [tap.param for tap in self._taps.values() if tap.param.requires_grad]

    @property
    def trainable_bytes(self) -> list[int]:
        return [param.nbytes for param in self.trainable]

    def _sweep_after_ddp(self) -> None:
        """DDP gives a parameter that only other ranks have used its gradient without calling any hook.

        Left on the device, its norm would be summed in another order than theirs, and so would clipping's.
        """
        if (backward := torch._C._current_graph_task_id()) == self._swept_backward:
            return
        self._swept_backward, at_end = backward, torch.autograd.Variable._execution_engine.queue_callback

        def sweep() -> None:
            for tap in self._taps.values():
                tap.take_leftover()

        at_end(lambda: at_end(sweep))  # Queued from there, it comes after DDP's own callback.

    def _channel(self, device: torch.device) -> Channel:
        if device not in self._channels:
            self._channels[device] = Channel(device, self.worker, bucket_bytes(sum(self.trainable_bytes)))
        channel = self._channels[device]
        channel.window_bytes = 2 * channel.piece_bytes + self.window_bytes
        return channel


# A parameter has one tap. A new optimizer takes over from one that is not yet collected.
_hooked: weakref.WeakValueDictionary[int, "_Tap"] = weakref.WeakValueDictionary()

_arrivals = itertools.count()


class _Tap:
    """One parameter's hooks. They may fire several times in a backward, and change no training state."""

    def __init__(self, param: torch.Tensor, offloader: GradientOffloader) -> None:
        self.param, self._offloader = param, offloader
        self.expected_arrivals = 1
        self.arrived_at: int | None = None
        self._spare: list[Buffer] = []
        self._spare_for_part: list[Buffer] = []
        self._last_whole_transfer: Fence | None = None
        self._spare_on_disk: list[StoredValue] = []
        self._handles: list[RemovableHandle] = []
        self._user_owns_grad = self._is_released = False
        self._displaced: list[weakref.ref[_Tap]] = []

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
                self.param.register_post_accumulate_grad_hook(self._after_accumulation),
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
        gradient = kind(layout, self._offloader._channel(grad.device), spare)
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
        if (disk := self._offloader._disk) is not None and grad.is_cpu and _can_leave(grad):
            gradient = DiskGradient(layout_of(self.param), *disk, self._spare_on_disk)
            gradient.store(gradient.layout.flatten(grad))
            SpilledStandIn.install(self.param, gradient)

    def _before_accumulation(self, incoming: torch.Tensor | None) -> None:
        # A tensor that someone put in `.grad`, such as a view of DDP's bucket, is theirs to read and write.
        self._user_owns_grad = self.param.grad is not None and whole_gradient(self.param.grad) is None
        if incoming is not None and incoming.is_cuda:
            support.check_gradient(self.param, incoming)

    def _after_accumulation(self, param: torch.Tensor) -> None:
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
            offloader._sweep_after_ddp()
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
        if offloader._channel(grad.device).held_bytes > offloader.hold_bytes or is_last:
            gradient.send()


def _can_leave(grad: torch.Tensor) -> bool:
    """`create_graph=True` gives gradients that are part of a graph, and those stay."""
    is_plain = type(grad) is torch.Tensor and grad.layout == torch.strided and not grad.requires_grad
    return is_plain and grad.dtype in support.DTYPES and grad.numel() > 0
