"""Checks, before each step, that the ranks would all compute the same update.

That is what lets each compute only a part of it. DDP does not ensure it: a script may step under
``no_sync``, add noise to gradients, or give each rank its own learning rate.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ts_integrations.offload.gradients import spilled_gradient, whole_gradient
from ts_integrations.offload.gradients.host import SAMPLE_ELEMENTS, HostGradient
from ts_integrations.offload.optimizer.sharding.ledger import Ledger, Share
from ts_integrations.offload.stored import flattened
from ts_integrations.offload.weights import layout_of
from ts_integrations.runtime.collectives import all_gather


class Proposal(NamedTuple):
    """A parameter that this rank is about to update."""

    param: torch.Tensor
    share: Share
    settings: object


def find_difference(ledger: Ledger, proposals: Sequence[Proposal]) -> str | None:
    """Two small collectives, and the same answer on every rank."""
    shapes = [(share.number, share.name, layout_of(param)) for param, share, _ in proposals]
    settings = [proposal.settings for proposal in proposals]
    shape_sums, setting_sums = ledger.meet([zlib.crc32(repr(each).encode()) for each in (shapes, settings)])
    if len(set(shape_sums)) > 1 or not proposals:
        ledger.meet()  # Nobody drops a shelf before all have claimed it.
        return "have gradients for different parameters" if len(set(shape_sums)) > 1 else None
    are_alike = _are_gradients_alike([proposal.param for proposal in proposals], ledger)
    if len(set(setting_sums)) > 1:
        return "have different hyperparameters or step counts"
    return None if are_alike else "have different gradients, as after a step under no_sync"


def _are_gradients_alike(params: Sequence[torch.Tensor], ledger: Ledger) -> bool:
    """By their norms and a few elements of each, since noise of each rank's own leaves the norms alike."""
    grads = [param.grad for param in params if param.grad is not None]
    norms = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32))
    samples = _samples(params)
    mine = torch.cat([norms, _joined(samples, norms.device)])
    rows = all_gather(mine, ledger.group).cpu()

    def for_each_figure(per_gradient: torch.Tensor) -> torch.Tensor:
        lengths = torch.tensor(list(map(len, samples)), device="cpu")
        return torch.cat([per_gradient, per_gradient.repeat_interleave(lengths)])

    # Equal gradients differ in the last bits of a norm or a factor where ranks have different processors.
    tolerance = torch.tensor([1e-3 if p.dtype == torch.float32 else 2e-2 for p in params], device="cpu")
    typical = rows[0, : len(params)] / torch.tensor([p.numel() for p in params], device="cpu").sqrt()
    allowed = for_each_figure(tolerance) * rows[0].abs().maximum(for_each_figure(typical))
    return not ((rows - rows[0]).abs() > allowed).any()


def _samples(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    away = {
        id(param): gradient
        for param in params
        if (gradient := whole_gradient(param.grad)) is not None and gradient.layout == layout_of(param)
    }
    taken = dict(zip(away, HostGradient.samples(list(away.values())), strict=True))
    return [taken[id(param)] if id(param) in taken else _sample(param) for param in params]


def _sample(param: torch.Tensor) -> torch.Tensor:
    assert param.grad is not None
    gradient = spilled_gradient(param.grad)
    if gradient is not None and gradient.layout == layout_of(param):
        return gradient.sample()
    return flattened(param.grad, layout_of(param))[:SAMPLE_ELEMENTS].to(torch.float32, copy=True)


def _joined(samples: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """With one upload for all that are on the host."""
    if elsewhere := [sample for sample in samples if sample.device != device]:
        moved = iter(torch.cat(elsewhere).to(device).split(list(map(len, elsewhere))))
        samples = [sample if sample.device == device else next(moved) for sample in samples]
    return torch.cat(samples)
