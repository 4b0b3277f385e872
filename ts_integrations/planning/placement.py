"""Spends a device's spare memory where it saves the most time. Pure functions of sizes."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from ts_integrations.config import OffloadConfig

USABLE = 0.9
"""The share of a device that is planned for. The rest is for fragmentation and for workspaces."""
_WORTH_MOVING = 0.02  # Of the budget. Or state would follow every wobble of the measurements.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demand:
    """What a training step asks of the device, in bytes."""

    fixed: int
    """The peak with everything offloaded that may be, apart from the blocks' weights."""
    block_weights: Sequence[int]
    block_activations: int = 0
    accumulated_gradients: int = 0
    """Zero where every step has one backward, and gradients have no reason to stay."""
    largest_gradient: int = 0
    state: int = 0
    """All optimizer state with its gradients, of which `resident_state` is on the device now."""
    resident_state: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    """How many blocks keep their weights on the device, and the bytes granted to each other use."""

    resident_blocks: int
    activation_window: int = 0
    gradient_window: int = 0
    held_gradients: int = 0
    resident_state: int = 0
    kept_activations: int = 0


def place(demand: Demand, config: OffloadConfig, budget: int, resident_now: int, may_grow: bool) -> Placement:
    """Room to hide copies behind compute comes first, then weights, summed gradients, state and activations.

    Moving weights or state is costly. Resident ones stay for as long as they fit at all, and more become
    resident only with `may_grow`, and only where that leaves room for the windows.
    """
    spare = budget - demand.fixed
    # Downloads may still lag by one window when uploads already lead by another.
    activation_windows = 2 * demand.block_activations if config.activations else 0
    gradient_window = demand.largest_gradient if config.gradients else 0

    resident = fewest_resident(config, len(demand.block_weights))
    if config.weights == "auto":
        comfortable = _most_resident(demand.block_weights, spare - activation_windows - gradient_window)
        wanted = max(resident_now, comfortable) if may_grow else resident_now
        resident = min(wanted, _most_resident(demand.block_weights, spare))
    spare -= weight_bytes(demand.block_weights, resident)

    def grant(nbytes: int) -> int:
        nonlocal spare
        granted = max(min(nbytes, spare), 0)
        spare -= granted
        return granted

    windows = grant(activation_windows) // 2, grant(gradient_window)
    # Resident state's gradients stay, so with all of it resident there are none to hold.
    state = demand.state if config.state == "auto" else 0
    is_all_resident = 0 < state <= spare and (may_grow or demand.resident_state >= state)
    held = grant(demand.accumulated_gradients if config.gradients == "auto" and not is_all_resident else 0)
    if not is_all_resident and not (may_grow and spare - demand.resident_state > _WORTH_MOVING * budget):
        state = min(state, demand.resident_state)
    return Placement(
        resident_blocks=resident,
        activation_window=windows[0],
        gradient_window=windows[1],
        held_gradients=held,
        resident_state=grant(state),
        kept_activations=grant(spare if config.activations == "auto" else 0),
    )


def safe_placement(config: OffloadConfig, block_weights: Sequence[int], budget: int) -> Placement:
    """For a step whose needs are unknown: all that may leave does."""
    # Weights that are small beside the device are not worth a round trip for the sake of one step.
    if config.weights == "auto" and config.device_memory is None and 4 * sum(block_weights) <= budget:
        return Placement(resident_blocks=len(block_weights))
    return Placement(resident_blocks=fewest_resident(config, len(block_weights)))


def fewest_resident(config: OffloadConfig, blocks: int) -> int:
    """How many blocks stay when as many stream as the options allow."""
    return 0 if config.weights == "auto" else blocks - share_of(config.weights, blocks)


def share_of(share: bool | float, blocks: int) -> int:
    return math.ceil(round(share * blocks, 6))


def weight_bytes(block_weights: Sequence[int], resident: int) -> int:
    """Device bytes for the blocks' weights: those that stay, and two of those that stream."""
    streamed = sorted(block_weights[index] for index in streamed_blocks(len(block_weights), resident))
    return sum(block_weights) - sum(streamed[:-2])


def streamed_blocks(blocks: int, resident: int) -> set[int]:
    return set(_staying_order(blocks)[resident:])


@functools.cache
def _staying_order(blocks: int) -> list[int]:
    """Bit-reversed, so that any number of resident blocks is spread evenly and hides the others' uploads."""
    bits = max(blocks - 1, 1).bit_length()
    return sorted(range(blocks), key=lambda index: f"{index:0{bits}b}"[::-1])


def _most_resident(block_weights: Sequence[int], room: int) -> int:
    counts = range(len(block_weights), 0, -1)
    return next((count for count in counts if weight_bytes(block_weights, count) <= room), 0)
