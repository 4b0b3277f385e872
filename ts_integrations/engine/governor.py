"""``auto``: starts from the safe side, measures a step, and then offloads as little as fits."""

import dataclasses
import itertools
import math
import weakref
from collections.abc import Sequence

import torch

from ts_integrations.config import OffloadConfig, format_bytes
from ts_integrations.engine.meter import Meter, Profile, Sizes
from ts_integrations.engine.offloaders import Offloaders
from ts_integrations.errors import BudgetError
from ts_integrations.planning.placement import (
    USABLE,
    Placement,
    fewest_resident,
    place,
    safe_placement,
    weight_bytes,
)
from ts_integrations.runtime import device_memory

_governors: weakref.WeakSet["Governor"] = weakref.WeakSet()
_clock = itertools.count()


class Governor:
    """Keeps one model within its budget.

    While a `meter` runs, all that may leave does: measuring from the other side would run out of memory
    just when offloading is needed. A new measurement starts with any batch larger than those measured.
    """

    def __init__(
        self,
        config: OffloadConfig,
        device: torch.device,
        offloaders: Offloaders,
        params: Sequence[torch.Tensor],
    ) -> None:
        self._frozen = [param for param in params if not param.requires_grad]
        self._config, self._device, self._offloaders = config, device, offloaders
        self._budget = self._read_budget()
        self._usage = device_memory.usage(device)
        self._profile: Profile | None = None
        self.meter: Meter | None = None
        self._measured_weights: int | None = None
        self._floor = 0  # Allocated between steps, apart from what the plan controls.
        self._growth = 1.0  # How much larger this batch is than any that was measured.
        self._last_block = math.inf
        self._passes = (-1, -1)  # When the last two began, among those of all governors.
        self._is_new_step = True
        self._may_grow = self._has_run_out = False
        _governors.add(self)

    def start(self) -> None:
        self._offloaders.apply(self._safe_placement())

    def stop(self) -> None:
        _governors.discard(self)

    def before_block(self, index: int, sizes: Sizes, trains: bool) -> None:
        """`sizes` are of the block's inputs. `trains` is whether a backward may follow."""
        is_new_pass, self._last_block = index <= self._last_block, index
        if is_new_pass:
            self._review(trains)
        if self._profile is not None and trains and not self._profile.trains:
            self._profile = self.meter = None
        profile = self._profile
        known = {} if profile is None else profile.sizes
        growth = max((size / known.get(key, size) for key, size in sizes.items()), default=1.0)
        if is_new_pass or growth > self._growth:
            self._growth = max(growth, self._growth if self.meter or not is_new_pass else 1.0)
            # Evaluation is covered by a training profile, scaled up.
            is_uncovered = profile is None or (self._growth > 1 and trains == profile.trains)
            self._replan(trains, measure=is_uncovered)
        if self.meter is not None and self.meter.trains == trains:
            self.meter.sizes.update(_largest(self.meter.sizes, sizes))

    def abandon_pass(self) -> None:
        """Forward has raised, so a measurement under way has seen too little."""
        self.meter, self._last_block = None, math.inf

    def before_update(self) -> None:
        self._is_new_step = self._may_grow = True
        self._last_block = math.inf
        if self.meter is not None and self.meter.saw_backward:
            self._conclude()
            if self._config.state == "auto":  # So that state which will stay is never made on the host.
                self._offloaders.keep_state(self._placement(may_grow=True).resident_state)

    def _review(self, trains: bool) -> None:
        """Between forward passes: take in what has happened since the last one."""
        before, self._usage = self._usage, device_memory.usage(self._device)
        self._passes = self._passes[-1], next(_clock)
        has_optimizer = bool(self._offloaders.optimizers)
        if self._usage.failures > before.failures:
            self._profile = self.meter = None  # What was known has proved wrong.
            self._has_run_out = True
        elif trains and any(param.requires_grad for param in self._frozen):
            self._frozen = [param for param in self._frozen if not param.requires_grad]
            self._profile = self.meter = None  # Backward now reaches further than it did.
        elif self.meter is not None:
            if not self.meter.awaits_backward or (self.meter.saw_backward and not has_optimizer):
                self._conclude()
        elif self._profile is not None and self._usage.peak > max(before.peak, self._budget):
            excess = self._usage.peak - int(USABLE * self._budget)
            self._profile.working_bytes += min(excess, self._profile.working_bytes)
        # Later in a step, earlier passes' tensors are allocated too, and the profile already counts those.
        if self._is_new_step or not trains or not has_optimizer:
            self._floor = self._usage.allocated - self._offloaders.planned_bytes()
        self._is_new_step &= not trains

    def _replan(self, trains: bool, measure: bool) -> None:
        offloaders = self._offloaders
        if self._profile is None:
            placement = self._safe_placement()
        else:
            is_measuring = measure or self.meter is not None
            # Another model that is in use gets to learn its needs before this one takes the room.
            awaits_other = any(other.meter and other._passes[-1] > self._passes[0] for other in self._others)
            # Evaluation is when people swap weights through `.data`, and the way back needs them to stay put.
            is_evaluating = bool(offloaders.optimizers) and not trains
            may_grow = self._may_grow and not (is_measuring or awaits_other or is_evaluating)
            self._may_grow &= not may_grow
            placement = self._placement(may_grow)
            if is_measuring:
                placement = Placement(
                    resident_blocks=placement.resident_blocks, resident_state=placement.resident_state
                )
        offloaders.apply(placement)
        if measure and self.meter is None:
            self.meter = Meter(self._device, offloaders.planned_bytes, trains)
            self._measured_weights = None if offloaders.spare_bytes_in_use else offloaders.weight_allowance

    @property
    def _others(self) -> list["Governor"]:
        return [other for other in _governors if other is not self and other._device == self._device]

    def _placement(self, may_grow: bool) -> Placement:
        assert self._profile is not None
        working = self._growth * self._profile.working_bytes
        working += sum(other._profile.working_bytes for other in self._others if other._profile is not None)
        demand = self._offloaders.demand(self._floor + int(working))
        return place(
            demand, self._config, int(USABLE * self._budget), self._offloaders.resident_blocks, may_grow
        )

    def _conclude(self) -> None:
        assert self.meter is not None
        (profile, highest), self.meter = self.meter.finish(self._measured_weights), None
        if self._config.device_memory is not None and self._measured_weights is not None:
            least = highest - self._measured_weights + self._least_weight_bytes()
            least += self._offloaders.state_to_come if profile.trains else 0
            if least > self._budget:
                self._refuse(least)
        if self._profile is not None:
            known = self._profile
            sizes = {**known.sizes, **_largest(known.sizes, profile.sizes)}
            profile = dataclasses.replace(
                profile, sizes=sizes, working_bytes=max(profile.working_bytes, known.working_bytes)
            )
        self._profile, self._growth, self._may_grow = profile, 1.0, True
        self._budget, self._usage = self._read_budget(), device_memory.usage(self._device)

    def _safe_placement(self) -> Placement:
        budget = 0 if self._has_run_out else self._budget
        return safe_placement(self._config, self._offloaders.block_weights, budget)

    def _least_weight_bytes(self) -> int:
        sizes = self._offloaders.block_weights
        return weight_bytes(sizes, fewest_resident(self._config, len(sizes)))

    def _read_budget(self) -> int:
        capacity = device_memory.capacity(self._device)
        return min(capacity, self._config.device_memory or capacity)

    def _refuse(self, needed: int) -> None:
        config, mebibytes = self._config, math.ceil(needed / 2**20)
        remedies = [
            f"Set device_memory={mebibytes}MiB or more"
            if config.device_memory == self._budget
            else "Free memory on the GPU"
        ]
        remedies += [
            f"set {name}=auto"
            for name in ("state", "gradients", "activations", "weights")
            if getattr(config, name) not in ("auto", True)
        ]
        raise BudgetError(
            f"{self._device} needs at least {mebibytes} MiB for this batch, with everything offloaded that "
            f"the options allow, and has {format_bytes(self._budget)}. "
            f"{', or '.join(remedies)}, or use a smaller model or batch.",
            mebibytes << 20,
        )


def _largest(known: Sizes, new: Sizes) -> Sizes:
    return {key: max(size, known.get(key, 0)) for key, size in new.items()}
