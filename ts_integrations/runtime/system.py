"""Memory system calls, each with a fallback for platforms that lack it."""

import contextlib
import mmap
from typing import TypeVar

_Map = TypeVar("_Map", bound=mmap.mmap)


def map_memory(kind: type[_Map], nbytes: int) -> _Map:
    """Zero-filled, page-aligned memory, on huge pages where the system offers them."""
    # mmap's default is a shared mapping, which gets no transparent huge pages.
    private = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS} if hasattr(mmap, "MAP_PRIVATE") else {}
    memory = kind(-1, nbytes, **private)
    _advise(memory, "MADV_HUGEPAGE")
    # A forked DataLoader worker would otherwise keep its own copy of every page that an update rewrites.
    _advise(memory, "MADV_DONTFORK")
    return memory


def _advise(memory: mmap.mmap, advice: str) -> None:
    if hasattr(mmap, advice) and hasattr(memory, "madvise"):
        with contextlib.suppress(OSError):  # Advice changes speed and sharing, never contents.
            memory.madvise(getattr(mmap, advice))
