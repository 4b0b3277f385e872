"""Adam's state in whichever tier, shown to users as the usual ``optimizer.state``."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import CheckpointError
from ts_integrations.offload import support
from ts_integrations.offload.optimizer.core import MASTER, Entry
from ts_integrations.offload.optimizer.sharding import SharedValue, Team
from ts_integrations.offload.optimizer.slot import MOMENTS, Site, Slot, columns_of
from ts_integrations.offload.optimizer.tiers import Need, Tiers
from ts_integrations.offload.stored import StoredTensor
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.disk import Extent, disk_bytes
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.queues import in_batches
from ts_integrations.runtime.traffic import Purpose

_REGION_ELEMENTS = 8 << 20  # Small tensors share huge pages, in regions small enough to be freed one by one.


class HostState:
    """`entries` is the truth. What users put there is moved into slots before it is used."""

    def __init__(self, config: OffloadConfig, tiers: Tiers, team: Team) -> None:
        self.entries: collections.defaultdict[Any, Entry] = collections.defaultdict(dict)
        self._config, self._tiers, self._team = config, tiers, team
        self._slots: dict[int, Slot] = {}
        self.resident: Set[int] = frozenset()

    @property
    def host_bytes(self) -> int:
        return sum(slot.host_bytes for slot in self._slots.values())

    @property
    def device_bytes(self) -> int:
        return sum(slot.device_bytes for slot in self._slots.values()) if self.resident else 0

    @property
    def params(self) -> list[torch.Tensor]:
        """Those that have state."""
        return [p for p, entry in self.entries.items() if isinstance(p, torch.Tensor) and entry]

    @property
    def shared(self) -> list[SharedValue]:
        ledger = self._team.ledger
        return [
            value for slot in self._slots.values() for value in slot.shared if value.share.ledger is ledger
        ]

    @property
    def spread(self) -> list[torch.Tensor]:
        """The parameters whose state is partly on other ranks."""
        return [param for param in self.params if any(map(_is_spread, self.entries[param].values()))]

    def steps(self, param: torch.Tensor) -> float:
        return float(self.entries.get(param, {}).get("step", 0))

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        """Old tensors are left as they are, since an earlier ``state_dict`` may still hold them."""
        self.entries = entries
        self._slots.clear()
        self._team.reset()

    def forget_weights(self) -> None:
        """Drop every copy and alias of the weights. The next step makes them again.

        Resident state is left to `entries` alone, so that a framework frees it by moving that to the CPU.
        """
        self._slots = {key: slot for key, slot in self._slots.items() if slot.site is not Site.DEVICE}
        for slot in self._slots.values():
            slot.forget_weight()

    def keep_on_device(self, resident: Set[int]) -> None:
        """The state of other parameters leaves now. That of these comes when they are next bound."""
        leaving, self.resident = self.resident - resident, resident
        params = [self._slots[key].param for key in self._slots.keys() & leaving]
        if params := [param for param in params if self.entries.get(param)]:
            self.bind(params)

    def bind(self, params: Sequence[torch.Tensor]) -> list[Slot]:
        """These parameters' slots. Nothing changes if one of them is refused."""
        slots, entries = self._slots, self.entries
        # With no choice of site or share, as is usual, those need no second look.
        is_plain = self._config.update == "cpu" and self._config.state is True and not self._team.has_formed
        found = list(map(slots.get, map(id, params)))
        stale = [
            param
            for param, slot in zip(params, found, strict=True)
            if slot is None
            or not slot.is_current(entries.get(param))
            or not (is_plain or self._is_in_place(slot))
        ]
        for param in stale:
            support.check_parameter(param)
            check_entry(param, entries.get(param, {}))
        if stale:
            support.check_disjoint(params)
            self._slots = slots = {key: slot for key, slot in slots.items() if slot.param in entries}
            self._allocate(stale)
        if self._config.host_memory is not None and self._config.offload_dir is not None:
            self._spill_excess()
        return list(map(slots.__getitem__, map(id, params)))

    def reserve(self, params: Sequence[torch.Tensor]) -> None:
        """Make sure that there will be room for these parameters' state, unless the device may take it."""
        absent = [p for p in params if id(p) not in self._slots] if self._config.state is True else []
        self._tiers.divide(
            [self._need(p, self._team.fewest_elements(p)) for p in absent], self._claimed_bytes()
        )

    def _site(self, param: torch.Tensor) -> Site:
        if id(param) in self.resident:
            return Site.DEVICE
        return Site.PINNED if self._config.update == "gpu" and param.is_cuda else Site.HOST

    def _is_in_place(self, slot: Slot) -> bool:
        return slot.site is self._site(slot.param) and slot.share == self._team.share_of(slot.param)

    def _need(self, param: torch.Tensor, numel: int) -> Need:
        sizes = self._sizes(param, numel)
        has_mirror = param.dtype == torch.float32 and param.is_cuda and home_of(param) is None
        has_mirror &= self._config.update == "cpu"
        return Need(sum(sizes) + has_mirror * 4 * numel, sum(disk_bytes(max(size, 1)) for size in sizes))

    def _sizes(self, param: torch.Tensor, numel: int) -> list[int]:
        return [column.nbytes(numel) for column in columns_of(param.dtype, self._config.state_dtype).values()]

    def _allocate(self, params: Sequence[torch.Tensor]) -> None:
        """What leaves the device goes first, to make room for what comes."""
        elements, hosted = self._team.elements, [p for p in params if id(p) not in self.resident]
        held = self._claimed_bytes(without=set(map(id, params)))
        on_disk = self._tiers.divide([self._need(p, elements(p)) for p in hosted], held)
        # FSDP2 gathers `entries` in their order, which must not depend on a rank's tiers.
        for param in params:
            self.entries.setdefault(param, {})
        in_ram = [param for param, spills in zip(hosted, on_disk, strict=True) if not spills]
        for region in in_batches(in_ram, elements, _REGION_ELEMENTS):
            sizes = [size for param in region for size in self._sizes(param, elements(param))]
            link = next((Link.to(p.device) for p in region if self._site(p) is Site.PINNED), None)
            places = iter(host_memory.allocate_many(sizes, torch.uint8, Purpose.STATE, link))
            for param in region:
                self._fill(param, places)
        for param in itertools.compress(hosted, on_disk):
            self._put_on_disk(param)
        for param in params:
            if id(param) in self.resident:
                sizes, link = self._sizes(param, elements(param)), Link.to(param.device)
                self._fill(param, iter([link.empty(size, torch.uint8).zero_() for size in sizes]))

    def _claimed_bytes(self, without: Set[int] = frozenset()) -> int:
        """Like `host_bytes`, with the mirrors that the next step will make."""
        slots = [slot for key, slot in self._slots.items() if key not in without and _is_in_ram(slot)]
        return sum(self._need(slot.param, slot.numel).host_bytes for slot in slots)

    def _spill_excess(self) -> None:
        """Activations or streamed weights may have come to need the RAM that state was given."""
        room = self._tiers.room(self._claimed_bytes())
        for slot in reversed(list(self._slots.values())):
            if (
                room < 0
                and _is_in_ram(slot)
                and self._is_in_place(slot)
                and slot.is_current(self.entries.get(slot.param))
            ):
                room += self._need(slot.param, slot.numel).host_bytes
                self._put_on_disk(slot.param)

    def _put_on_disk(self, param: torch.Tensor) -> None:
        file = self._tiers.file
        assert file is not None
        sizes = self._sizes(param, self._team.elements(param))
        self._fill(param, (file.allocate(size, Purpose.STATE) for size in sizes))

    def _fill(self, param: torch.Tensor, places: Iterator[Extent | torch.Tensor]) -> None:
        share, site = self._team.share_of(param), self._site(param)
        with torch.inference_mode(False):
            self._slots[id(param)] = Slot(
                param, self.entries[param], self._config.state_dtype, places, share, site
            )


def _is_spread(value: object) -> bool:
    return isinstance(value, StoredTensor) and isinstance(value.backing, SharedValue)


def _is_in_ram(slot: Slot) -> bool:
    return not slot.is_on_disk and slot.site is not Site.DEVICE


def check_entry(param: torch.Tensor, entry: object) -> None:
    if not isinstance(entry, Mapping) or (entry and not {"step", *MOMENTS} <= entry.keys()):
        found = sorted(entry) if isinstance(entry, Mapping) else type(entry).__name__
        raise CheckpointError(
            f"The state of a parameter holds {found}, where Adam has step, exp_avg and exp_avg_sq. "
            "Load a checkpoint that Adam or AdamW saved, or start with fresh optimizer state."
        )
    for key in (*MOMENTS, MASTER):
        value = entry.get(key)
        if key in entry and not (isinstance(value, torch.Tensor) and value.shape == param.shape):
            found = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            raise CheckpointError(
                f"The state's {key} has {found}, and its parameter has shape {tuple(param.shape)}. "
                "Build the model and its parameter groups as they were when the state was made."
            )
        if value is not None and (value.is_meta or not value.is_floating_point()):
            raise CheckpointError(
                f"The state's {key} is a {value.dtype} tensor on {value.device}, where Adam has floats. "
                "Load a checkpoint that Adam or AdamW saved, with map_location='cpu'."
            )
    if entry and not _is_count(entry["step"]):
        raise CheckpointError(
            f"The state's step is {entry['step']!r}, where Adam has the number of updates so far. "
            "Load a checkpoint that Adam or AdamW saved, or start with fresh optimizer state."
        )


def _is_count(step: Any) -> bool:
    try:
        return 0 <= float(step) < math.inf
    except (TypeError, ValueError, RuntimeError):
        return False
