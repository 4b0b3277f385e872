"""State that is spread over the ranks, and that any one of them can read whole.

Note [Reading across ranks]
All ranks change their parts together: first they meet in a collective, so that nobody is still reading, then
each writes its own, and publishes the next version. A reader names the version that it has itself, and a
rank that is behind answers once it has caught up. So a value is never part old and part new.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from ts_integrations.errors import RankError
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.stored import StoredValue
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.collectives import all_gather
from ts_integrations.runtime.link import Link, on_stream
from ts_integrations.runtime.peers import network, parting
from ts_integrations.runtime.peers.addresses import Directory

_POLL_SECONDS = 0.05
_COLUMNS = 3  # Two moments and a master.
_last_number = 0  # Ranks that run the same script give their ledgers the same numbers.


def part_of(numel: int, rank: int, ranks: int, state_dtype: str) -> range:
    """The elements that a rank keeps. The parts are equal, but for those that the tensor's end cuts short."""
    length = host_memory.round_up(-(-numel // ranks), 32 if state_dtype == "int8" else 1)  # Whole blocks.
    return range(min(rank * length, numel), min((rank + 1) * length, numel))


class Ledger:
    """One optimizer's sharded state, from a load or a first step until the next load."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, state_dtype: str) -> None:
        """`device` is the one that the group takes tensors on."""
        global _last_number
        self.group, self.rank, self.device, self._state_dtype = group, group.rank(), device, state_dtype
        self._ranks = dist.get_process_group_ranks(group)
        _last_number += 1
        self.shelf = network.Shelf(_last_number)
        self._numbers = [self.shelf.number] * len(self._ranks)  # Until the ranks have met, a guess.
        self._readers: dict[int, network.Reader] = {}
        self._parts: dict[int, StoredValue] = {}
        self._next_version = 0
        self._met = threading.Event()
        self._directory, self._server = Directory(), network.server()
        self._server.offer(self.shelf, self._directory)

    def parts(self, numel: int) -> list[range]:
        return [part_of(numel, rank, len(self._ranks), self._state_dtype) for rank in range(len(self._ranks))]

    def meet(self, figures: Sequence[int] = ()) -> list[list[int]]:
        """Begin a change, with a collective. Returns, for each of `figures`, what all the ranks gave.

        It also claims the others' shelves, which they then keep for as long as this ledger lives.
        """
        global _last_number
        mine = torch.tensor([self.shelf.number, self._next_version, *figures], device=self.device)
        numbers, versions, *others = all_gather(mine, self.group).cpu().T.tolist()
        self._met.set()
        for rank, number in enumerate(numbers):
            if number != self._numbers[rank]:
                self._numbers[rank] = number
                self._readers.pop(rank, None)
            if rank != self.rank:
                self._reader(rank)
        _last_number, self._next_version = max(_last_number, *numbers), max(versions)
        parting.linger_at_exit(self._server)
        return others

    def open(self, values: Sequence["SharedValue"]) -> None:
        """Publish loaded state. Ranks may take turns to load, so they claim it in the background."""
        self.publish(values)
        claiming = threading.Thread(target=self._claim_all, name="trainstream-claims", daemon=True)
        parting.linger_at_exit(self._server, (claiming, self._met))
        claiming.start()

    def publish(self, values: Sequence["SharedValue"] | None = None) -> None:
        """End a change, after which these are the values. By default, they are the same ones."""
        if values is not None:
            self._parts = {value.item: value.own for value in values}
        self.shelf.publish(self._fetchers(), self._next_version)
        self._next_version += 1

    def restock(self, values: Sequence["SharedValue"]) -> None:
        """This rank has moved some of its parts to another tier. That is no change to the others."""
        if self.shelf.version >= 0:
            self._parts |= {value.item: value.own for value in values}
            self.shelf.publish(self._fetchers(), self.shelf.version)

    def _fetchers(self) -> dict[int, Callable[[], torch.Tensor]]:
        return {item: functools.partial(_serve, part) for item, part in self._parts.items()}

    def read(self, value: "SharedValue") -> torch.Tensor:
        if self._parts.get(value.item) is not value.own:
            raise RankError(
                "This tensor is sharded optimizer state that has since been replaced, and the other ranks "
                "have dropped their parts of it. Take a new state_dict(), or keep a .clone()."
            )
        flat = host_memory.scratch(value.layout.numel, value.layout.dtype)
        for rank, part in enumerate(self.parts(len(flat))):
            if rank == self.rank:
                flat[part.start : part.stop] = value.own.fetch()
            elif part:
                self._reader(rank).read_into(flat[part.start : part.stop], value.item, self.shelf.version)
        return flat

    def _reader(self, rank: int) -> network.Reader:
        while rank not in self._readers:
            number = self._numbers[rank]
            reader = network.Reader(self._directory.look_up(self._ranks[rank]), number)
            if number == self._numbers[rank]:  # Or this was a guess, made in the background.
                self._readers.setdefault(rank, reader)
        return self._readers[rank]

    def _claim_all(self) -> None:
        others = [rank for rank in range(len(self._ranks)) if rank != self.rank]
        with contextlib.suppress(RuntimeError):  # A read or a step will raise it again.
            for rank in others:
                while not self._directory.has(self._ranks[rank]):
                    if self._met.wait(_POLL_SECONDS):
                        return
                self._reader(rank)
            while self.shelf.claims < len(others) and not self._met.wait(_POLL_SECONDS):
                pass


class Share(NamedTuple):
    """One parameter's place in a ledger."""

    ledger: Ledger
    number: int
    name: str
    part: range


class SharedValue:
    """The backing of a stand-in for a whole tensor, of which this rank has `own`."""

    device = torch.device("cpu")

    def __init__(self, layout: Layout, own: StoredValue, share: Share, column: int) -> None:
        self.layout, self.own, self.share = layout, own, share
        self.item = _COLUMNS * share.number + column

    def fetch(self, *, writable: bool = True) -> torch.Tensor:
        return self.share.ledger.read(self)

    def store(self, flat: torch.Tensor) -> None:
        """Every rank has to do this, as it would to keep stock DDP's ranks alike."""
        ledger, part = self.share.ledger, self.share.part
        ledger.meet()
        try:
            self.own.store(flat[part.start : part.stop])
        finally:
            ledger.publish()


def _serve(part: StoredValue) -> torch.Tensor:
    if isinstance(part.place, torch.Tensor) and part.place.is_cuda:
        with on_stream(Link.to(part.place.device).serving_stream):
            return part.fetch()  # This first waits for the update that wrote it.
    return part.fetch()
