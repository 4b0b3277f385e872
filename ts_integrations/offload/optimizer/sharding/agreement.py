"""Checks, before each step, that the ranks would all compute the same update.

That is what lets each compute only a part of it. DDP does not ensure it: a script may step under
``no_sync``, add noise to gradients, or give each rank its own learning rate.
"""

import zlib
from collections.abc import Sequence

import torch

from ts_integrations.offload.optimizer.sharding.ledger import Ledger, Share
from ts_integrations.offload.weights import layout_of
from ts_integrations.runtime.collectives import all_gather


def find_difference(
    ledger: Ledger, shares: Sequence[tuple[torch.Tensor, Share]], settings: object
) -> str | None:
    """Two small collectives, and the same answer on every rank. `shares` are of the gradients there are."""
    params = [param for param, _ in shares]
    shapes = [(share.number, layout_of(param)) for param, share in shares]
    shape_sums, setting_sums = ledger.meet([zlib.crc32(repr(each).encode()) for each in (shapes, settings)])
    if len(set(shape_sums)) > 1 or not params:
        ledger.meet()  # Nobody drops a shelf before all have claimed it.
        return "have gradients for different parameters" if len(set(shape_sums)) > 1 else None
    norms = all_gather(torch.stack(list(_norms(params))), ledger.group).cpu()
    if len(set(setting_sums)) > 1:
        return "have different hyperparameters or step counts"
    # Equal gradients differ in the norm's last bits where ranks have different GPUs or thread counts.
    tolerance = torch.tensor([1e-3 if p.dtype == torch.float32 else 1e-2 for p in params], device="cpu")
    is_apart = (norms - norms[0]).abs() > tolerance * norms[0]
    return "have different gradients, as after a step under no_sync" if is_apart.any() else None


def _norms(params: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    grads = [param.grad for param in params if param.grad is not None]
    return torch._foreach_norm(grads, 2, dtype=torch.float32)
