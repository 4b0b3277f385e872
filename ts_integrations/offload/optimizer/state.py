"""Adam's state in host memory and on disk, shown to users as the usual ``optimizer.state``."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import CheckpointError
from ts_integrations.offload import support
from ts_integrations.offload.optimizer.core import MASTER, Entry
from ts_integrations.offload.optimizer.sharding import SharedValue, Team
from ts_integrations.offload.optimizer.slot import MOMENTS, Slot, columns_of
from ts_integrations.offload.optimizer.tiers import Need, Tiers
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.disk import Extent, disk_bytes
from ts_integrations.runtime.traffic import Purpose

_REGION_ELEMENTS = 8 << 20  # Small tensors share huge pages, in regions small enough to be freed one by one.


class HostState:
    """`entries` is the truth. What users put there is moved into slots before it is used."""

    def __init__(self, config: OffloadConfig, tiers: Tiers, team: Team) -> None:
        self.entries: collections.defaultdict[Any, Entry] = collections.defaultdict(dict)
        self._config, self._tiers, self._team = config, tiers, team
        self._slots: dict[int, Slot] = {}

    @property
    def host_bytes(self) -> int:
        return sum(slot.host_bytes for slot in self._slots.values())

    @property
    def shared(self) -> list[SharedValue]:
        ledger = self._team.ledger
        return [
            value for slot in self._slots.values() for value in slot.shared if value.share.ledger is ledger
        ]

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        """Old tensors are left as they are, since an earlier ``state_dict`` may still hold them."""
        self.entries = entries
        self._slots.clear()
        self._team.reset()

    def forget_weights(self) -> None:
        """Drop every copy and alias of the weights. The next step makes them again."""
        for slot in self._slots.values():
            slot.forget_weight()

    def bind(self, params: Sequence[torch.Tensor]) -> list[Slot]:
        """These parameters' slots. Nothing changes if one of them is refused."""
        slots, entries = self._slots, self.entries
        stale = [p for p in params if id(p) not in slots or not self._is_current(slots[id(p)])]
        for param in stale:
            support.check_parameter(param)
            check_entry(param, entries.get(param, {}))
        if stale:
            support.check_disjoint(params)
            for param in stale:
                slots.pop(id(param), None)
            self._slots = slots = {key: slot for key, slot in slots.items() if slot.param in entries}
            self._allocate(stale)
        if self._config.host_memory is not None and self._config.offload_dir is not None:
            self._spill_excess()
        return [slots[id(param)] for param in params]

    def reserve(self, params: Sequence[torch.Tensor]) -> None:
        """Make sure that there will be room for these parameters' state."""
        needs = [self._need(p, self._team.fewest_elements(p)) for p in params if id(p) not in self._slots]
        self._tiers.divide(needs, self._claimed_bytes())

    def _is_current(self, slot: Slot) -> bool:
        return slot.is_current(self.entries.get(slot.param, {}), self._team.share_of(slot.param))

    def _need(self, param: torch.Tensor, numel: int) -> Need:
        sizes = self._sizes(param, numel)
        has_mirror = param.dtype == torch.float32 and param.is_cuda and home_of(param) is None
        return Need(sum(sizes) + has_mirror * 4 * numel, sum(disk_bytes(max(size, 1)) for size in sizes))

    def _sizes(self, param: torch.Tensor, numel: int) -> list[int]:
        return [c.nbytes(numel) for c in columns_of(param.dtype, self._config.state_dtype).values()]

    def _allocate(self, params: Sequence[torch.Tensor]) -> None:
        elements = self._team.elements
        on_disk = self._tiers.divide([self._need(p, elements(p)) for p in params], self._claimed_bytes())
        for region in _regions([param for param, spills in zip(params, on_disk, strict=True) if not spills]):
            sizes = [size for param in region for size in self._sizes(param, elements(param))]
            places = iter(host_memory.allocate_many(sizes, torch.uint8, Purpose.STATE, None))
            for param in region:
                self._fill(param, places)
        for param, spills in zip(params, on_disk, strict=True):
            if spills:
                self._put_on_disk(param)

    def _claimed_bytes(self) -> int:
        """Like `host_bytes`, with the mirrors that the next step will make."""
        return sum(self._need(s.param, s.numel).host_bytes for s in self._slots.values() if not s.is_on_disk)

    def _spill_excess(self) -> None:
        """Activations or streamed weights may have come to need the RAM that state was given."""
        room = self._tiers.room(self._claimed_bytes())
        for slot in reversed(list(self._slots.values())):
            if room < 0 and not slot.is_on_disk and self._is_current(slot):
                room += self._need(slot.param, slot.numel).host_bytes
                self._put_on_disk(slot.param)

    def _put_on_disk(self, param: torch.Tensor) -> None:
        file = self._tiers.file
        assert file is not None
        sizes = self._sizes(param, self._team.elements(param))
        self._fill(param, (file.allocate(size, Purpose.STATE) for size in sizes))

    def _fill(self, param: torch.Tensor, places: Iterator[Extent | torch.Tensor]) -> None:
        with torch.inference_mode(False):
            share = self._team.share_of(param)
            self._slots[id(param)] = Slot(param, self.entries[param], self._config.state_dtype, places, share)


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


def _regions(params: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    region: list[torch.Tensor] = []
    elements = 0
    for param in params:
        if region and elements + param.numel() > _REGION_ELEMENTS:
            yield region
            region, elements = [], 0
        region.append(param)
        elements += param.numel()
    if region:
        yield region
