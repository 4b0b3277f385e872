"""Keeps torch's attention modules on their fused inference path after a step.

They leave that path if a weight overrides ``__torch_function__``, as a pending one does, or if they have
hooks. The other path rounds differently, and does not zero the padded positions.
"""

import contextlib
from collections.abc import Iterator

from torch import nn

from ts_integrations.offload import pending
from ts_integrations.offload.calls import BlockCalls

_KINDS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def settle_before_inference(model: nn.Module) -> list[BlockCalls]:
    """Remove each of these to undo it."""
    return [
        BlockCalls(module, [module], _settled, lambda *_: contextlib.nullcontext(), in_compiled_code=False)
        for module in model.modules()
        if isinstance(module, _KINDS)
    ]


@contextlib.contextmanager
def _settled(module: nn.Module) -> Iterator[None]:
    if not module.training:
        for param in module.parameters():
            pending.settle(param)
    yield
