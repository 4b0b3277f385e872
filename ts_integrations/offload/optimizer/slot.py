"""One parameter's Adam state, in whichever tier and precision."""

import array
import enum
import functools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ts_integrations.offload.layout import Layout
from ts_integrations.offload.optimizer.core import MASTER, Entry
from ts_integrations.offload.optimizer.sharding import Share, SharedValue
from ts_integrations.offload.stored import StoredTensor, StoredValue, flattened
from ts_integrations.offload.weights import StreamedParameter, layout_of
from ts_integrations.runtime import host_memory
from ts_integrations.runtime.disk import Extent
from ts_integrations.runtime.link import Link
from ts_integrations.runtime.native import Array, Encoding, as_array, bytes_of
from ts_integrations.runtime.traffic import Purpose

MOMENTS = ("exp_avg", "exp_avg_sq")


class Site(enum.Enum):
    """Where state is meant to be, unless it has spilled to disk."""

    HOST = enum.auto()
    PINNED = enum.auto()
    DEVICE = enum.auto()


class Column(NamedTuple):
    """How one tensor of the state is kept."""

    dtype: torch.dtype
    """As users see it."""
    blocks: Encoding | None = None

    def nbytes(self, numel: int) -> int:
        return numel * self.dtype.itemsize if self.blocks is None else bytes_of(self.blocks, numel)


_FLOAT32 = Column(torch.float32)
_MOMENT_COLUMNS = {
    "float32": (_FLOAT32, _FLOAT32),
    "bfloat16": (Column(torch.bfloat16), Column(torch.bfloat16)),
    "int8": (Column(torch.float32, Encoding.INT8_BLOCKS), Column(torch.float32, Encoding.UINT8_BLOCKS)),
}


def staged_bytes(numel: int, dtype: torch.dtype) -> int:
    """Padded, so that a float32 piece can follow it in a staging slot."""
    return host_memory.round_up(numel * dtype.itemsize, 4)


def columns_of(dtype: torch.dtype, state_dtype: str) -> dict[str, Column]:
    columns = dict(zip(MOMENTS, _MOMENT_COLUMNS[state_dtype], strict=True))
    return columns if dtype == torch.float32 else {**columns, MASTER: _FLOAT32}


class Slot:
    """Flat, and in the parameter's own memory order. With a `share`, it is of that part alone."""

    def __init__(
        self,
        param: torch.Tensor,
        entry: Entry,
        state_dtype: str,
        places: Iterator[Extent | torch.Tensor],
        share: Share | None,
        site: Site,
    ) -> None:
        """Takes over what `entry` holds, and points it at the new places. Those in RAM hold zeros."""
        self.param, self.layout, self.share = param, layout_of(param), share
        self.part = range(param.numel()) if share is None else share.part
        self.numel, self.site = len(self.part), site
        self.weight_bytes = staged_bytes(self.numel, self.layout.dtype)
        self.is_contiguous = torch.empty_strided(*self.layout[:2], device="meta").is_contiguous()
        self._count = array.array("f", [float(entry.get("step", 0))])
        values = {
            key: self._filled(column, next(places), entry.get(key))
            for key, column in columns_of(param.dtype, state_dtype).items()
        }
        self.is_on_disk = isinstance(values["exp_avg"].place, Extent)
        self._nbytes = 0 if self.is_on_disk else sum(value.place.nbytes for value in values.values())
        if site is not Site.DEVICE:
            self.exp_avg, self.exp_avg_sq = (values[key].operand for key in MOMENTS)
            self.master = values[MASTER].operand if MASTER in values else None
            """Of a 16-bit weight. A float32 one is its own master."""
        self.mirror: torch.Tensor | None = None
        """The pinned copy of a float32 weight that lives on the device."""
        self.host_weight: Array | None = None
        """The weight itself, if it lives in host memory."""
        self._weight_address = 0
        self.fingerprint: torch.Tensor | None = None
        """Of the device weight as last uploaded. Without one, the weight is taken to have been edited."""

        self._stored = list(values.values())
        self.shared: list[SharedValue] = []
        if share is None:
            shown = {key: value.show() for key, value in values.items()}
        else:
            for column, value in enumerate(self._stored):
                layout = self.layout._replace(dtype=value.layout.dtype)
                self.shared.append(SharedValue(layout, value, share, column))
            shown = dict(zip(values, map(StoredTensor, self.shared), strict=True))
        shown = {"step": torch.frombuffer(self._count, dtype=torch.float32).view(()), **shown}
        # A master that was not given is zero, and is not shown until a step has filled it from the weight.
        self._hidden_master = shown.pop(MASTER, None) if entry.get(MASTER) is None else None
        entry.pop(MASTER, None)
        entry.update(shown)
        self._entry = entry
        self._shown = [(key, tensor, _address(tensor)) for key, tensor in shown.items()]

    @property
    def host_bytes(self) -> int:
        return self._nbytes - self.device_bytes + (0 if self.mirror is None else self.mirror.nbytes)

    @property
    def device_bytes(self) -> int:
        return self._nbytes if self.site is Site.DEVICE else 0

    @functools.cached_property
    def is_pinned(self) -> bool:
        return not self.is_on_disk and self.tensors[0].is_pinned()

    @functools.cached_property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Both moments and the master, for the kernels on the device. They take float32."""
        flats = [v.place.view(torch.float32) for v in self._stored if isinstance(v.place, torch.Tensor)]
        return flats[0], flats[1], flats[2] if len(flats) > 2 else None

    @property
    def borrows_weight(self) -> bool:
        """A float32 weight is downloaded for each update sooner than kept on disk, which is far slower."""
        return self.is_on_disk and self.master is None

    def is_current(self, entry: Entry | None) -> bool:
        """False once the user has replaced or reset the state, or converted the parameter."""
        if entry is not self._entry:
            return False
        for key, tensor, address in self._shown:
            if entry.get(key) is not tensor or (address and tensor.data_ptr() != address):
                return False
        param, (shape, strides, dtype) = self.param, self.layout
        if type(param) is StreamedParameter:
            return layout_of(param) == self.layout
        return param.dtype is dtype and param.stride() == strides and param.shape == shape

    def advance(self) -> float:
        """Count a step, and return the new count."""
        if self._hidden_master is not None:
            self._shown.append((MASTER, self._hidden_master, _address(self._hidden_master)))
            self._entry[MASTER], self._hidden_master = self._hidden_master, None
        self._count[0] += 1
        return self._count[0]

    def lend_to(self, job: Future[None]) -> None:
        """Make stand-ins from an earlier ``state_dict`` wait for this update."""
        for value in self._stored:
            value.last_use = job

    def keep_on_device(self, link: Link) -> None:
        self.host_weight = None
        if self.master is None and self.mirror is None and not self.is_on_disk:
            self.mirror = host_memory.allocate(self.numel, torch.float32, Purpose.STATE, link)

    def keep_on_host(self, weight: torch.Tensor) -> None:
        if self.host_weight is None or self._weight_address != weight.data_ptr():
            self.fingerprint, self.mirror, self._weight_address = None, None, weight.data_ptr()
            self.host_weight = as_array(self.cut(weight.detach().as_strided((weight.numel(),), (1,))))

    def cut(self, flat: torch.Tensor) -> torch.Tensor:
        """This slot's part of a whole tensor."""
        return flat if self.share is None else flat[self.part.start : self.part.stop]

    def forget_weight(self) -> None:
        self.fingerprint = self.mirror = self.host_weight = None

    def _filled(
        self, column: Column, place: Extent | torch.Tensor, source: torch.Tensor | None
    ) -> StoredValue:
        layout = self.layout if self.share is None else Layout.flat(self.numel, column.dtype)
        value = StoredValue(layout._replace(dtype=column.dtype), place, column.blocks, self.part.start)
        if source is not None:
            value.store(self._part_of(source))
        elif isinstance(place, Extent):
            # This also shows, before any weight changes, that the disk really has the room.
            value.store(torch.zeros((), device="cpu").expand(self.numel))
        return value

    def _part_of(self, source: torch.Tensor) -> torch.Tensor:
        if isinstance(source, StoredTensor) and source.geometry is None:
            held = source.backing
            if isinstance(held, SharedValue) and (held.layout.strides, held.share.part) == (
                self.layout.strides,
                self.part,
            ):
                return held.own.fetch()  # No need to ask the other ranks for theirs.
        return self.cut(flattened(source, self.layout))


def _address(tensor: torch.Tensor) -> int | None:
    return None if isinstance(tensor, StoredTensor) else tensor.data_ptr()
