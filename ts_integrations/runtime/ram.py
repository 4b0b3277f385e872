"""How much more RAM this process can take before the system ends it."""

import re
from pathlib import Path

from ts_integrations.runtime import cgroups

# The limit, the usage, and the parts of the usage that are a cache of files and give way.
_VERSIONS = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def available_ram() -> int | None:
    """Within the container's limit, and without swap. None where the system does not say."""
    machine = _figures(cgroups.PROC / "meminfo").get("MemAvailable")
    rooms = [] if machine is None else [machine << 10]
    for folder in cgroups.folders("memory"):
        for limit_file, usage_file, caches in _VERSIONS:
            limit, usage = (cgroups.read(folder / name).strip() for name in (limit_file, usage_file))
            if limit.isdecimal():
                stats = _figures(folder / "memory.stat")
                held = int(usage) - sum(stats.get(name, 0) for name in caches) if usage.isdecimal() else 0
                rooms.append(max(int(limit) - max(held, 0), 0))
    return min(rooms, default=None)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", cgroups.read(path), re.M)}
