"""What the launcher and ``torch.distributed`` say about the processes of this run."""

import os
import re

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

# The launchers nearest to this process come first: torchrun under srun starts more ranks than SLURM knows.
_RANK_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
_declared: int | None = None


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def declare_local_ranks(count: int) -> None:
    """For a launcher that sets no variable for it. It counts while ``torch.distributed`` is initialised."""
    global _declared
    _declared = count


def local_ranks() -> int:
    """The number of training processes on this host. Where nothing says, one for each GPU in sight."""
    return _known_local_ranks() or min(world_size(), torch.cuda.device_count() or 1)


def is_on_one_host() -> bool:
    """False where that is not certain."""
    return (_known_local_ranks() or 1) >= world_size()


def store() -> Store:
    return dist.distributed_c10d._get_default_store()


def master_host() -> str | None:
    """The name by which this process has reached the others, unless they met in a file."""
    inner = store()
    while isinstance(inner, PrefixStore):
        inner = inner.underlying_store
    return inner.host if isinstance(inner, TCPStore) else None


def _known_local_ranks() -> int | None:
    for name in _RANK_COUNT_VARIABLES:
        if count := natural(os.environ.get(name)):
            return count
    if world_size() > 1 and _declared is not None:
        return _declared
    return _slurm_tasks_on_this_node() or (world_size() if _is_master_local() else None)


def _is_master_local() -> bool:
    return world_size() > 1 and master_host() in ("localhost", "127.0.0.1", "::1")


def _slurm_tasks_on_this_node() -> int | None:
    # Only srun sets this, so a batch script that runs a single process is not counted as several.
    # "4(x2),3" means four tasks on each of two nodes and three on the next.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    node = natural(os.environ.get("SLURM_NODEID")) or 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def natural(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() else None
