"""Counts the bytes that cross the device's link and that go to and from disk."""

import enum
import threading
from typing import Literal, get_args


class Purpose(enum.StrEnum):
    STATE = "state"
    GRADIENTS = "gradients"
    ACTIVATIONS = "activations"
    WEIGHTS = "weights"
    STAGING = "staging"


Direction = Literal["upload_bytes", "download_bytes", "disk_read_bytes", "disk_write_bytes"]

_lock = threading.Lock()
_moved = {direction: dict.fromkeys(Purpose, 0) for direction in get_args(Direction)}
_totals = dict.fromkeys(get_args(Direction), 0)


def count(direction: Direction, purpose: Purpose, nbytes: int) -> None:
    with _lock:
        _moved[direction][purpose] += nbytes
        _totals[direction] += nbytes


def totals() -> dict[str, int]:
    """By direction, whoever has reset `transfer_stats`."""
    return dict(_totals)


def transfer_stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """Bytes that this process has moved, as ``[direction][purpose | "total"]``.

    The directions are ``upload_bytes``, ``download_bytes``, ``disk_read_bytes`` and ``disk_write_bytes``.
    With ``reset=True``, counting then starts again from zero.
    """
    with _lock:
        stats = {
            direction: {**{purpose.value: n for purpose, n in moved.items()}, "total": sum(moved.values())}
            for direction, moved in _moved.items()
        }
        if reset:
            for moved in _moved.values():
                moved.update(dict.fromkeys(Purpose, 0))
    return stats
