"""The one collective that this package issues. Only the training thread calls it."""

import torch
import torch.distributed as dist


def all_gather(mine: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """A row for each rank. `mine` is flat, and on the device that DDP uses with this group."""
    rows = mine.new_empty(group.size() * len(mine))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Renamed in 2.13.
    gather(rows, mine, group)
    return rows.view(group.size(), len(mine))
