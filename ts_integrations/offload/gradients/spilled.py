"""Gradients of parameters on the CPU, kept on disk from backward until the update reads them.

Without ``offload_dir`` those gradients are left alone, so everything here has torch's own bits: norms are
taken by torch on arrival, and a second factor is not folded into the first.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch._ops import OpOverload

from ts_integrations.offload.gradients.host import SAMPLE_ELEMENTS, Delivery
from ts_integrations.offload.gradients.standin import GradientStandIn, is_scalar
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.stored import StoredValue
from ts_integrations.runtime.disk import Extent, SpillFile
from ts_integrations.runtime.disk_queues import Outbox
from ts_integrations.runtime.traffic import Purpose

aten = torch.ops.aten


class DiskGradient:
    """The backing of a spilled gradient's stand-in."""

    device = torch.device("cpu")

    def __init__(self, layout: Layout, file: SpillFile, outbox: Outbox, spare: list[StoredValue]) -> None:
        """`spare` holds the parameter's place on disk while no gradient has it."""
        self.layout, self._outbox, self._spare = layout, outbox, spare
        value = spare.pop() if spare else None
        if value is None or value.layout != layout:
            value = StoredValue(layout, file.allocate(layout.nbytes, Purpose.GRADIENTS))
        self.value = value
        self._factor: float | None = None
        self._norm: torch.Tensor | None = None

    def __del__(self) -> None:
        if hasattr(self, "value"):
            self._spare[:] = [self.value]

    def store(self, flat: torch.Tensor) -> None:
        self.value.settle()  # The last update may still be reading it, or the last write be under way.
        assert isinstance(self.value.place, Extent)
        self.value.last_use = self._outbox.write(self.value.place, flat)
        self._factor, self._norm = None, torch.linalg.vector_norm(self.layout.unflatten(flat))
        self._sample = flat[:SAMPLE_ELEMENTS].to(torch.float32, copy=True)

    def fetch(self, *, writable: bool) -> torch.Tensor:
        flat = self.value.fetch()
        return flat if self._factor is None else flat.mul_(self._factor)

    def multiply(self, factor: float) -> None:
        if self._factor is not None:
            self.store(self.fetch(writable=True))
        self._factor = factor

    def norm(self) -> torch.Tensor | None:
        """If it is known."""
        return self._norm.clone() if self._norm is not None and self._factor is None else None

    def sample(self) -> torch.Tensor:
        return self._sample if self._factor is None else self._sample * self._factor

    def deliver(self) -> Delivery:
        """Raises if it never reached the disk. The update must then record itself as `value.last_use`."""
        self.value.check()
        return Delivery(self.value.operand, () if self._factor is None else (self._factor,))


def spilled_gradient(tensor: object) -> DiskGradient | None:
    return tensor.backing if isinstance(tensor, SpilledStandIn) and tensor.geometry is None else None


def _mul(self: torch.Tensor, other: Any) -> Any:
    if (gradient := spilled_gradient(self)) is None or not is_scalar(other):
        return NotImplemented
    gradient.multiply(float(other))
    return self


def _foreach_mul(tensors: list[torch.Tensor], other: Any) -> None:
    for tensor in tensors:
        tensor.mul_(other)


def _vector_norm(self: torch.Tensor, ord: float = 2, *others: object, **options: object) -> Any:
    gradient = spilled_gradient(self)
    is_plain = ord == 2 and all(not option for option in (*others, *options.values()))
    norm = gradient.norm() if gradient is not None and is_plain else None
    return NotImplemented if norm is None else norm


def _foreach_norm(tensors: list[torch.Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def _unscale(tensors: list[torch.Tensor], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> Any:
    if len(tensors) == 1:
        return NotImplemented
    for tensor in tensors:  # So that they are not all in RAM at once.
        torch._amp_foreach_non_finite_check_and_unscale_([tensor], found_inf, inv_scale)
    return None


class SpilledStandIn(GradientStandIn):
    backing: DiskGradient  # type: ignore[assignment]
    fast_paths: ClassVar[dict[OpOverload, Callable[..., Any]]] = {
        aten.mul_.Scalar: _mul,
        aten.mul_.Tensor: _mul,
        aten.linalg_vector_norm.default: _vector_norm,
        aten._foreach_mul_.Scalar: _foreach_mul,
        aten._foreach_mul_.Tensor: _foreach_mul,
        aten._foreach_norm.Scalar: _foreach_norm,
        aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    }

    def numpy(self, *, force: bool = False) -> Any:
        return self.materialize().numpy(force=force)
