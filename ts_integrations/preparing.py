"""What both doors that go through an ``Accelerator`` do to the things that it prepares."""

from typing import Any


def rebind(wrapper: Any) -> None:
    """An AcceleratedOptimizer keeps the step that its optimizer had before that was converted."""
    wrapper.__init__(wrapper.optimizer, device_placement=False, scaler=wrapper.scaler)
