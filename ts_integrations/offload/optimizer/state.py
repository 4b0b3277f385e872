"""Adam's state in host memory, shown to users as the usual ``optimizer.state``."""

import array
import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ts_integrations.errors import CheckpointError
from ts_integrations.offload import support
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.optimizer.core import MASTER, Entry
from ts_integrations.offload.weights import home_of, layout_of
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.link import Link, Purpose
from ts_integrations.runtime.native import Array, as_array

MOMENTS = ("exp_avg", "exp_avg_sq")
_REGION_ELEMENTS = 8 << 20  # Small tensors share huge pages, in regions small enough to be freed one by one.


class Slot:
    """One parameter's state, flat and in the parameter's own memory order."""

    def __init__(self, param: torch.Tensor, entry: Entry, buffers: Iterator[torch.Tensor]) -> None:
        """Takes over what `entry` holds, and points it at the new memory."""
        self.param, self.layout, self.numel = param, layout_of(param), param.numel()
        self._count = array.array("f", [float(entry.get("step", 0))])
        self._shown = {"step": torch.frombuffer(self._count, dtype=torch.float32).view(())}
        flats = {key: next(buffers) for key in _keys(self.layout)}
        for key, flat in flats.items():
            self._shown[key] = self.layout.unflatten(flat)
            if entry.get(key) is not None:
                self._shown[key].copy_(entry[key].detach())
        self.exp_avg, self.exp_avg_sq = (as_array(flats[key]) for key in MOMENTS)
        self.master = as_array(flats[MASTER]) if MASTER in flats else None
        """Of a 16-bit weight. A float32 one is its own master."""
        self.mirror: torch.Tensor | None = None
        """The pinned copy of a float32 weight that lives on the device."""
        self.host_weight: Array | None = None
        """The weight itself, if it lives in host memory."""
        self.fingerprint: torch.Tensor | None = None
        """Of the device weight as last uploaded. Without one, the weight is taken to have been edited."""
        # A master that was not given is zero, and is not shown until a step has filled it from the weight.
        self._hidden = {} if entry.get(MASTER) is not None else _take(self._shown, MASTER)
        entry.pop(MASTER, None)
        entry.update(self._shown)
        self._entry = entry
        self._addresses = {key: tensor.data_ptr() for key, tensor in self._shown.items()}

    def is_current(self, entry: Entry) -> bool:
        """False once the user has replaced or reset the state, or converted the parameter."""
        if entry is not self._entry:
            return False
        for key, address in self._addresses.items():
            tensor = entry.get(key)
            if tensor is not self._shown[key] or tensor.data_ptr() != address:
                return False
        param, home = self.param, home_of(self.param)
        return ((param.shape, param.stride(), param.dtype) if home is None else home.layout) == self.layout

    def advance(self) -> float:
        """Count a step, and return the new count."""
        if self._hidden:
            self._shown[MASTER] = self._entry[MASTER] = master = self._hidden.pop(MASTER)
            self._addresses[MASTER] = master.data_ptr()
        self._count[0] += 1
        return self._count[0]

    def keep_on_device(self, link: Link) -> None:
        self.host_weight = None
        if self.master is None and self.mirror is None:
            self.mirror = host_memory.allocate(self.numel, torch.float32, Purpose.STATE, link)

    def keep_on_host(self, weight: torch.Tensor) -> None:
        self.fingerprint = self.mirror = None
        if self.host_weight is None or self.host_weight.address != weight.data_ptr():
            self.host_weight = as_array(weight.detach().as_strided((self.numel,), (1,)))

    def forget_weight(self) -> None:
        self.fingerprint = self.mirror = self.host_weight = None

    @property
    def nbytes(self) -> int:
        return 4 * self.numel * (len(MOMENTS) + (self.master is not None or self.mirror is not None))


class HostState:
    """`entries` is the truth. What users put there is moved into slots before it is used."""

    def __init__(self, entries: collections.defaultdict[Any, Entry]) -> None:
        self.entries = entries
        self._slots: dict[int, Slot] = {}

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots.values())

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        """Old tensors are left as they are, since an earlier ``state_dict`` may still hold them."""
        self.entries = entries
        self._slots.clear()

    def forget_weights(self) -> None:
        """Drop every copy and alias of the weights. The next step makes them again."""
        for slot in self._slots.values():
            slot.forget_weight()

    def bind(self, params: Sequence[torch.Tensor]) -> list[Slot]:
        """These parameters' slots. Nothing changes if one of them is refused."""
        slots, entries = self._slots, self.entries
        stale = [p for p in params if id(p) not in slots or not slots[id(p)].is_current(entries.get(p, {}))]
        for param in stale:
            support.check_parameter(param)
            check_entry(param, entries.get(param, {}))
        if stale:
            support.check_disjoint(params)
            for param in stale:
                slots.pop(id(param), None)
            self._allocate(stale)
            self._slots = slots = {key: slot for key, slot in slots.items() if slot.param in entries}
        return [slots[id(param)] for param in params]

    def _allocate(self, params: Sequence[torch.Tensor]) -> None:
        for region in _regions(params):
            numels = [param.numel() for param in region for _ in _keys(layout_of(param))]
            buffers = iter(host_memory.allocate_many(numels, torch.float32, Purpose.STATE, None))
            with torch.inference_mode(False):
                for param in region:
                    self._slots[id(param)] = Slot(param, self.entries[param], buffers)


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


def _keys(layout: Layout) -> tuple[str, ...]:
    return MOMENTS if layout.dtype == torch.float32 else (*MOMENTS, MASTER)


def _take(tensors: dict[str, torch.Tensor], key: str) -> dict[str, torch.Tensor]:
    return {key: tensors.pop(key)} if key in tensors else {}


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
