"""GradientOffloader: the hooks that take each gradient off the device as backward produces it."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Self

import torch
from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.offload.gradients.channel import Channel
from ts_integrations.offload.gradients.host import HostGradient
from ts_integrations.offload.gradients.standin import whole_gradient
from ts_integrations.offload.gradients.tap import Tap
from ts_integrations.offload.weights import layout_of
from ts_integrations.runtime.disk import SpillFile, disk_bytes
from ts_integrations.runtime.disk_queues import Outbox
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
        self.staying: Set[int] = frozenset()
        """The ids of parameters that are updated on the device, where their gradients stay."""
        self._swept_backward = -1
        self.disk: tuple[SpillFile, Outbox] | None = None
        self._taps: dict[int, Tap] = {}
        self._channels: dict[torch.device, Channel] = {}
        self.add(params.parameters() if isinstance(params, nn.Module) else params)

    def add(self, params: Iterable[torch.Tensor], *, stream: bool = True) -> None:
        """Take on more parameters. Without `stream`, their gradients leave only through `collect`."""
        for param in params:
            if id(param) not in self._taps and param.is_floating_point():
                self._taps[id(param)] = tap = Tap(param, self)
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
            self.disk = file, Outbox()

    def remove(self) -> None:
        """Stop streaming. Gradients that have left stay readable."""
        for tap in self._taps.values():
            tap.release()
        self._taps.clear()
        self._channels.clear()
        self.disk = None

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
            tap.after_accumulation(param)

    def note_step(self) -> None:
        """Expect the next step to take as many backward passes as this one took."""
        for tap in self._taps.values() if self._channels else ():
            if (gradient := whole_gradient(tap.param.grad)) is not None:
                tap.expected_arrivals = max(gradient.arrivals, 1)

    def forward_order(self) -> dict[int, int]:
        """A key to sort by, for the id of each parameter whose gradient a hook has seen."""
        return {key: -tap.arrived_at for key, tap in self._taps.items() if tap.arrived_at is not None}

    def keep_on_device(self, ids: Set[int]) -> None:
        """Of the others, a gradient that is there would pass for the user's own, and never leave."""
        evicted, self.staying = self.staying - ids, ids
        for key in evicted & self._taps.keys():
            self._taps[key].take_leftover()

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
        return 0 if self.disk is None else self.disk[0].used(Purpose.GRADIENTS)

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

    def sweep_after_ddp(self) -> None:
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

    def channel(self, device: torch.device) -> Channel:
        if device not in self._channels:
            self._channels[device] = Channel(device, self.worker, bucket_bytes(sum(self.trainable_bytes)))
        channel = self._channels[device]
        channel.window_bytes = 2 * channel.piece_bytes + self.window_bytes
        return channel
