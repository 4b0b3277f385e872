"""Measures the device memory that a step needs beyond what the plan controls."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ts_integrations.runtime import device_memory

_MARK = "trainstream_meter"

Sizes = dict[tuple[int, int], int]
"""The elements of each input of each block, by the block's index and the input's."""


@dataclasses.dataclass
class Profile:
    """`working_bytes` suffices for blocks whose inputs are up to `sizes`."""

    working_bytes: int
    sizes: Sizes
    trains: bool


class Meter:
    """Samples after every block and after every node of backward.

    torch's own peak is exact, but resetting it would spoil the user's statistics. So it is used where
    it rose during the measurement, and otherwise the samples are, with allowances for what lies between.
    """

    def __init__(self, device: torch.device, planned_bytes: Callable[[], int], trains: bool) -> None:
        self._device, self._planned_bytes, self.trains = device, planned_bytes, trains
        self._start = device_memory.usage(device)
        self._floor = self._start.allocated - planned_bytes()
        self._sampled = self._guessed = self._floor
        self._highest = self._start.allocated
        self._is_running = True
        self.sizes: Sizes = {}
        self.awaits_backward = self.saw_backward = False

    def after_block(self, output: object) -> None:
        # Without a graph nothing samples inside a block, where an MLP holds a dozen times its input.
        self._observe(output, lambda tensor: 0 if tensor.requires_grad else 16 * tensor.nbytes)

    def after_forward(self, output: object) -> None:
        # A loss computed outside the model holds up to three float32 copies of the logits.
        self._observe(output, lambda tensor: 3 * 4 * tensor.numel())

    def finish(self, weight_bytes: int | None) -> tuple[Profile, int]:
        """The profile, and the most that was certainly allocated.

        `weight_bytes` is what the plan held all along, if it held nothing but weights.
        """
        self._is_running = False
        peak = device_memory.usage(self._device).peak
        # While it tries its algorithms, cuDNN takes whatever memory is free.
        if peak > self._start.peak and weight_bytes is not None and not torch.backends.cudnn.benchmark:
            needed, self._highest = max(self._sampled, peak - weight_bytes), peak
        else:
            needed = max(self._sampled, min(self._guessed, peak))
        return Profile(needed - self._floor, self.sizes, self.trains), self._highest

    def _observe(self, output: object, allowance: Callable[[torch.Tensor], int]) -> None:
        tensors = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        self._guessed = max(self._guessed, self._sample() + max(map(allowance, tensors), default=0))
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            # A leaf's node outlives the graph, and would keep the hook.
            if node is not None and node.next_functions and not node.metadata.get(_MARK):
                node.metadata[_MARK] = self.awaits_backward = True
                node.register_hook(self._after_node)
                nodes.extend(following for following, _ in node.next_functions)

    def _after_node(self, *gradients: object) -> None:
        if self._is_running:
            self.saw_backward = True
            self._sample()

    def _sample(self) -> int:
        allocated = device_memory.usage(self._device).allocated
        self._highest = max(self._highest, allocated)
        unplanned = allocated - self._planned_bytes()
        self._sampled = max(self._sampled, unplanned)
        return unplanned
