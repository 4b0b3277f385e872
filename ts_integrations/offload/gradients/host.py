"""One gradient's value, from its first micro-batch until nothing refers to it."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Self, SupportsFloat

import torch

from ts_integrations.offload.gradients.channel import Buffer, Channel
from ts_integrations.offload.layout import Layout
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.disk_queues import DiskArray
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.labels import label
from ts_integrations.runtime.link import Copy
from ts_integrations.runtime.native import Array, HostPool, Ticket, as_array
from ts_integrations.runtime.stalls import Cause, result_of
from ts_integrations.runtime.traffic import Purpose

SAMPLE_ELEMENTS = 8


class Delivery(NamedTuple):
    """A gradient as a host job sees it: `array` times `factors`, once `wait` has returned."""

    array: Array | DiskArray
    factors: Sequence[SupportsFloat] = ()
    transfer: Fence | None = None
    job: Future[object] | None = None

    def wait(self) -> None:
        if self.transfer is not None:
            self.transfer.wait()
        if self.job is not None:
            self.job.result()

    @property
    def scale(self) -> float:
        return math.prod(map(float, self.factors), start=1.0)


class HostGradient:
    """The backing of a gradient stand-in.

    The value is zero, or held on the device between micro-batches, or in a host buffer. Multiplying it
    only records a factor, which the update kernel applies in its one pass. Where it is summed changes
    no bit, since norms are always taken on the host.
    """

    def __init__(self, layout: Layout, channel: Channel, spare: list[Buffer]) -> None:
        self.layout, self.channel, self.device = layout, channel, channel.link.device
        self.arrivals = 0  # Backward passes summed into it.
        self._spare = spare  # The parameter's buffer while no gradient has it.
        self._buffer: Buffer | None = None
        self._is_zero = True
        self._held: torch.Tensor | None = None
        self._departing: Callable[[], torch.Tensor | None] = _nothing
        self._factors: tuple[SupportsFloat, ...] = ()
        self._squares: list[Future[float]] = []

    def __del__(self) -> None:
        self._hold(None)
        if self._buffer is not None:
            self._spare[:] = [self._buffer]

    @property
    def buffer(self) -> Buffer:
        if self._buffer is None:
            spare = self._spare.pop() if self._spare else None
            numel, dtype = self.layout.numel, self.layout.dtype
            fits = spare is not None and (len(spare.tensor), spare.tensor.dtype) == (numel, dtype)
            self._buffer = spare if spare is not None and fits else self.channel.new_buffer(numel, dtype)
        return self._buffer

    # Writing

    def zero(self) -> None:
        self._hold(None)
        self._is_zero, self._departing, self._factors, self._squares = True, _nothing, (), []
        self.arrivals = 0

    def take(self, flat: torch.Tensor) -> None:
        """Make `flat`, which nobody else may write, the value. It stays on the device until `send`."""
        self._hold(flat)
        self._is_zero, self._departing, self._factors, self._squares = False, _nothing, (), []

    def store(self, flat: torch.Tensor) -> None:
        self.take(flat)
        self.send()

    def factor(self, value: torch.Tensor | float) -> SupportsFloat:
        """A multiplier as it is now, without waiting for the device. Several gradients may share it."""
        return (
            self.channel.readbacks.read(value)
            if isinstance(value, torch.Tensor) and value.is_cuda
            else float(value)
        )

    def multiply(self, factor: SupportsFloat) -> None:
        self.send(measure=False)  # A held gradient never has a factor, so it can be added to in place.
        self._factors += (factor,)

    def add(self, addend: torch.Tensor) -> None:
        flat = self.layout.flatten(addend)
        if self._is_zero:
            self.take(flat.clone())
        elif self._held is not None:
            self._held.add_(flat)
        elif flat.nbytes <= self.channel.window_bytes:
            self._accumulate(flat.clone())  # Its owner may overwrite it while it downloads.
        else:
            self._accumulate(flat)
            self.channel.departures.drain()  # Too large to clone: compute waits for the download instead.

    def send(self, *, measure: bool = True) -> None:
        """Start a held value's download, and with `measure` its norm, without waiting for either."""
        if self._held is not None:
            flat, buffer, link = self._held, self.buffer, self.channel.link
            buffer.finish_job()  # The last update or norm may still be reading the buffer.
            copies = [Copy(buffer.tensor, flat)]
            buffer.transfer = link.download(copies, Purpose.GRADIENTS, link.after_compute(), buffer.transfer)
            self.channel.departures.hold(flat, buffer.transfer, self.channel.window_bytes)
            self._departing = functools.partial(_if_on_stream, weakref.ref(flat), link.compute_stream)
            self._hold(None)
        if measure and not self._squares and not self._is_zero:
            self._squares = [self._submit(lambda pool, total, scale: pool.squared_norm(total))]

    # Reading

    def fetch(self, *, writable: bool) -> torch.Tensor:
        if self._is_zero:
            return self.channel.link.empty(self.layout.numel, self.layout.dtype).zero_()
        flat = self._departing() if self._held is None else self._held
        if flat is None:
            buffer = self.buffer
            buffer.finish_job()  # A micro-batch may still be being added.
            arrival = self.channel.link.fetch([buffer.tensor], Purpose.GRADIENTS, buffer.transfer)
            buffer.transfer, flat = arrival.fence, arrival.claim()
        elif writable or self._factors:
            flat = flat.clone()
        return flat.mul_(self._scale()) if self._factors else flat

    @classmethod
    def norms(cls, gradients: Sequence[Self]) -> torch.Tensor:
        """In float64, on the device. Each is finite exactly if every element is. Blocks until all arrive."""
        for gradient in gradients:  # All set off before the first is waited for.
            gradient.send()
        norms = [
            math.sqrt(sum(result_of(s, Cause.COPIES) for s in g._squares)) * abs(g._scale())
            for g in gradients
        ]
        gradients[0].channel.departures.drain()
        staged = host_memory.staged(torch.tensor(norms, dtype=torch.float64, device="cpu"))
        return staged.to(gradients[0].device, non_blocking=True)

    @staticmethod
    def samples(gradients: Sequence["HostGradient"]) -> list[torch.Tensor]:
        """The first few elements of each, in float32 on the host, for one wait on the device."""
        for gradient in gradients:
            gradient.send(measure=False)
        for link in {gradient.channel.link for gradient in gradients}:
            Fence(link.download_stream).wait()
        return [gradient._sample() for gradient in gradients]

    def _sample(self) -> torch.Tensor:
        if self._is_zero:
            return torch.zeros(min(self.layout.numel, SAMPLE_ELEMENTS), dtype=torch.float32, device="cpu")
        self.buffer.finish_job()
        return self.buffer.tensor[:SAMPLE_ELEMENTS].float() * self._scale()

    def deliver(self) -> Delivery:
        """For an update, which must then record itself as `buffer.job`."""
        self.send(measure=False)
        if self._is_zero:
            self._snapshot().wait()
            self.buffer.tensor.zero_()
        return self._snapshot()

    def _scale(self) -> float:
        return math.prod(map(float, self._factors), start=1.0)

    def _snapshot(self) -> Delivery:
        return Delivery(self.buffer.array, self._factors, self.buffer.transfer, self.buffer.job)

    def _hold(self, flat: torch.Tensor | None) -> None:
        self.channel.held_bytes += self.layout.nbytes * ((flat is not None) - (self._held is not None))
        self._held = flat

    def _accumulate(self, flat: torch.Tensor) -> None:
        channel, link = self.channel, self.channel.link
        ready, length = link.after_compute(), channel.piece_bytes // flat.itemsize
        squares = []
        for start in range(0, len(flat), length):
            piece = flat[start : start + length]
            lease = channel.staging.lease(piece.nbytes)
            staged = lease.buffer.view(flat.dtype)
            landed = link.download([Copy(staged, piece)], Purpose.GRADIENTS, ready)
            channel.departures.hold(piece, landed, channel.window_bytes)
            squares.append(self._submit(_AddPiece(as_array(staged), landed, start)))
            lease.waits.append(squares[-1].result)
        self._departing, self._factors, self._squares = _nothing, (), squares

    def _submit(self, start: Callable[[HostPool, Array, float], Ticket]) -> Future[float]:
        worker, array, total = self.channel.worker, self.buffer.array, self._snapshot()

        def job() -> float:
            total.wait()
            with label("sum gradients"):
                return start(worker.pool, array, total.scale).wait()

        future = worker.submit(job, self.device)
        self.buffer.job = future  # type: ignore[assignment]
        return future


@dataclasses.dataclass
class _AddPiece:
    addend: Array
    landed: Fence
    start: int

    def __call__(self, pool: HostPool, total: Array, scale: float) -> Ticket:
        self.landed.wait()
        piece = total.slice(self.start, self.start + len(self.addend))
        return pool.accumulate(piece, self.addend, scale)


def _if_on_stream(reference: weakref.ref[torch.Tensor], stream: torch.cuda.Stream) -> torch.Tensor | None:
    """A departing tensor is freed without regard to readers on other streams."""
    return reference() if torch.cuda.current_stream(stream.device) == stream else None


def _nothing() -> None:
    return None
