"""One model's offloaders, as the things that a placement is applied to."""

import dataclasses
import weakref

from ts_integrations.offload.activations import Tape
from ts_integrations.offload.gradients import GradientOffloader
from ts_integrations.offload.optimizer import OffloadedOptimizer
from ts_integrations.offload.optimizer.core import Core
from ts_integrations.offload.weights import WeightStreamer
from ts_integrations.planning.placement import Demand, Placement, streamed_blocks, weight_bytes


@dataclasses.dataclass
class Offloaders:
    weights: WeightStreamer | None = None
    activations: Tape | None = None
    # Weak, so that an optimizer that the user has replaced frees its state.
    optimizers: weakref.WeakSet[OffloadedOptimizer] = dataclasses.field(default_factory=weakref.WeakSet)

    @property
    def cores(self) -> list[Core]:
        """Unwrapping another model that shares an optimizer makes that optimizer a stock one."""
        return [optimizer.core for optimizer in self.optimizers if isinstance(optimizer, OffloadedOptimizer)]

    @property
    def gradients(self) -> list[GradientOffloader]:
        return [core.gradients for core in self.cores]

    @property
    def block_weights(self) -> list[int]:
        return [] if self.weights is None else self.weights.block_bytes

    @property
    def resident_blocks(self) -> int:
        return 0 if self.weights is None else len(self.weights.block_bytes) - len(self.weights.streamed)

    @property
    def weight_allowance(self) -> int:
        return weight_bytes(self.block_weights, self.resident_blocks)

    @property
    def spare_bytes_in_use(self) -> int:
        """State, gradients and activations that are on the device only because there was room."""
        kept = 0 if self.activations is None else self.activations.kept_bytes
        state = sum(
            c.device_bytes + c.gradients.staying_bytes for c in self.cores if c.config.state == "auto"
        )
        return kept + state + sum(gradients.held_bytes for gradients in self.gradients)

    @property
    def state_to_come(self) -> int:
        """Device bytes that a fixed share of resident state will take at the first update."""
        fixed = [core for core in self.cores if core.config.state != "auto"]
        return sum(max(c.resident_demand[0] - c.gradients.staying_bytes - c.device_bytes, 0) for c in fixed)

    def host_bytes_beside(self, optimizer_id: int) -> int:
        """Host memory held for anything but this optimizer's own state and gradients."""
        others = [
            o.core for o in self.optimizers if isinstance(o, OffloadedOptimizer) and id(o) != optimizer_id
        ]
        total = sum(core.host_bytes + core.gradients.host_bytes for core in others)
        if self.activations is not None and self.activations.depot.device.type == "cuda":
            total += self.activations.depot.nbytes
        if self.weights is not None:
            total += sum(self.weights.block_bytes[index] for index in self.weights.streamed)
        return total

    def planned_bytes(self) -> int:
        """Everything on the device now that another placement could take off it."""
        return self.spare_bytes_in_use + (0 if self.weights is None else self.weights.device_bytes)

    def demand(self, fixed: int) -> Demand:
        sizes = {gradients: gradients.trainable_bytes for gradients in self.gradients}
        states = [core.resident_demand for core in self.cores if core.config.state == "auto"]
        return Demand(
            resident_state=sum(chosen for chosen, _ in states),
            state=sum(wanted for _, wanted in states),
            fixed=fixed,
            block_weights=self.block_weights,
            block_activations=0 if self.activations is None else self.activations.block_bytes,
            accumulated_gradients=sum(sum(sizes[gradients]) for gradients in sizes if gradients.accumulates),
            largest_gradient=max((max(each, default=0) for each in sizes.values()), default=0),
        )

    def keep_state(self, nbytes: int) -> None:
        for core in self.cores:
            if core.config.state == "auto":
                core.keep_resident(min(nbytes, core.resident_demand[1]))
                nbytes -= core.resident_demand[0]

    def apply(self, placement: Placement) -> None:
        self.keep_state(placement.resident_state)
        if self.activations is not None:
            self.activations.window_bytes = placement.activation_window
            self.activations.keep_bytes = placement.kept_activations
        unclaimed = placement.held_gradients
        for gradients in self.gradients:
            gradients.window_bytes = placement.gradient_window
            gradients.hold_bytes = (
                min(unclaimed, sum(gradients.trainable_bytes)) if gradients.accumulates else 0
            )
            unclaimed -= gradients.hold_bytes
            gradients.send_excess()
        if self.weights is not None and placement.resident_blocks != self.resident_blocks:
            for core in self.cores:
                core.synchronize()  # The update holds aliases of the weights that it uploads.
            self.weights.place(streamed_blocks(len(self.block_weights), placement.resident_blocks))
