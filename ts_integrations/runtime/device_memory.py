"""Reads a device's memory figures. Nothing here resets them: the peak statistics are the user's."""

from typing import NamedTuple

import torch


class Usage(NamedTuple):
    allocated: int
    peak: int
    failures: int
    """Allocations that have run out of memory."""


def usage(device: torch.device) -> Usage:
    stats = torch.cuda.memory_stats(device)
    keys = ("allocated_bytes.all.current", "allocated_bytes.all.peak", "num_ooms")
    return Usage(*(stats.get(key, 0) for key in keys))


def capacity(device: torch.device) -> int:
    """What this process can have. Memory that torch has cached counts as free."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed)
