"""Divides optimizer state between host RAM and disk."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ts_integrations.config import OffloadConfig, format_bytes
from ts_integrations.errors import BudgetError
from ts_integrations.offload.gradients import GradientOffloader
from ts_integrations.runtime.disk import SpillFile
from ts_integrations.runtime.traffic import Purpose


class Need(NamedTuple):
    """What one parameter's state takes in either tier."""

    host_bytes: int
    disk_bytes: int


class Tiers:
    """State gets what is left of ``host_memory`` after all that has to be in RAM."""

    def __init__(self, config: OffloadConfig, gradients: GradientOffloader) -> None:
        self._config, self._gradients = config, gradients
        self.neighbours: dict[int, Callable[[], int]] = {}
        """For each model that the optimizer trains, by its id, the host bytes of its other offloaders."""
        self.file: SpillFile | None = None

    @property
    def disk_bytes(self) -> int:
        return 0 if self.file is None else self.file.used(Purpose.STATE)

    def room(self, held_bytes: int) -> float:
        """The RAM left for state, when it holds `held_bytes`. It is negative if that is too much."""
        budget = self._config.host_memory
        if budget is None:
            return math.inf if self._config.offload_dir is None else 0
        gradients = (
            self._gradients.expected_host_bytes if self._config.state is True else self._gradients.host_bytes
        )
        return budget - held_bytes - gradients - sum(count() for count in self.neighbours.values())

    def divide(self, needs: Sequence[Need], held_bytes: int) -> list[bool]:
        """Whether each goes to disk. The room there is reserved, or else this raises."""
        room, folder = self.room(held_bytes), self._config.offload_dir
        if folder is None:
            self._check_fits(sum(need.host_bytes for need in needs) - room)
            return [False] * len(needs)
        on_disk = []
        for need in needs:
            on_disk.append(need.host_bytes > room)
            room -= 0 if on_disk[-1] else need.host_bytes
        total = self.disk_bytes + self._gradients.spilling_bytes
        total += sum(need.disk_bytes for need, spills in zip(needs, on_disk, strict=True) if spills)
        if self.file is None:
            self.file = SpillFile(folder, total)
            self._gradients.spill_to(self.file)
        self.file.reserve(total)
        return on_disk

    def _check_fits(self, excess: float) -> None:
        if excess > 0:
            budget = self._config.host_memory
            assert budget is not None
            mebibytes = math.ceil((budget + excess) / 2**20)
            raise BudgetError(
                f"Offloading needs {mebibytes} MiB of host RAM, and host_memory is {format_bytes(budget)}. "
                f"Set host_memory={mebibytes}MiB or more, or set offload_dir to keep the rest of the "
                "optimizer state on disk, or choose a smaller state_dtype.",
                mebibytes << 20,
            )
