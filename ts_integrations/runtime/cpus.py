"""How many threads this rank may keep busy.

`OMP_NUM_THREADS` is no guide: launchers set it to 1, which would leave the update on one core.
"""

import os
import re
import sys

from ts_integrations.runtime import cgroups

# The launchers nearest to this process come first: torchrun under srun starts more ranks than SLURM knows.
_RANK_COUNT_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


def default_threads() -> int:
    """This rank's share of the CPUs that its affinity mask and its cgroup's quota allow."""
    ranks = local_ranks()
    allowed = _affinity(0) or os.cpu_count() or 1
    share = min(allowed, _cpus_of_all_ranks(allowed, ranks) // ranks)
    quota = _cgroup_quota()
    if quota is not None:
        share = min(share, int(quota / ranks))
    return max(1, share)


def local_ranks() -> int:
    """The number of training processes on this host, according to the launcher."""
    for name in _RANK_COUNT_VARIABLES:
        if count := _natural(os.environ.get(name)):
            return count
    return _slurm_tasks_on_this_node() or 1


def _slurm_tasks_on_this_node() -> int | None:
    # Only srun sets this, so a batch script that runs a single process is not counted as several.
    # "4(x2),3" means four tasks on each of two nodes and three on the next.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    node = _natural(os.environ.get("SLURM_NODEID")) or 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def _cpus_of_all_ranks(allowed: int, ranks: int) -> int:
    """The CPUs that the ranks divide among themselves.

    A launcher that binds ranks gives each a mask narrower than its own, and dividing that mask again would
    leave most cores idle. So go by the launcher's mask, as far as it lies in the job's cpuset. A mask that
    the launcher merely passed on equals this one.
    """
    if ranks == 1:
        return allowed
    return max(allowed, min(_affinity(os.getppid()) or 0, _cpuset_size() or sys.maxsize))


def _affinity(pid: int) -> int | None:
    try:
        return len(os.sched_getaffinity(pid))
    except (AttributeError, OSError):
        return None


def _cpuset_size() -> int | None:
    sizes = []
    for folder in cgroups.folders("cpuset"):
        listing = cgroups.read(folder / "cpuset.cpus.effective") or cgroups.read(
            folder / "cpuset.effective_cpus"
        )
        if spans := re.findall(r"(\d+)(?:-(\d+))?", listing):
            sizes.append(sum(int(last or first) - int(first) + 1 for first, last in spans))
    return min(sizes, default=None)


def _cgroup_quota() -> float | None:
    """The tightest limit, in CPUs, on this process's cgroup and those above it."""
    limits = []
    for folder in cgroups.folders("cpu"):
        fields = cgroups.read(folder / "cpu.max").split() or [
            cgroups.read(folder / "cpu.cfs_quota_us"),
            cgroups.read(folder / "cpu.cfs_period_us"),
        ]
        quota, period = _natural(fields[0]), _natural(fields[-1])
        if quota and period:
            limits.append(quota / period)
    return min(limits, default=None)


def _natural(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() else None
