"""Plays a traced passage under a placement, with the offloaders' queues, and finds its peak."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from ts_integrations.planning.footprint import Life, Passage, Saved

T = TypeVar("T")


class Rules(NamedTuple):
    leaving_blocks: int
    kept_activations: int
    activation_window: int
    gradient_window: float
    """Infinite where gradients stay."""


class Outcome(NamedTuple):
    """Bytes. The first three add up to the peak."""

    activations: int
    gradients: int
    working: int
    sent_activations: int


@functools.lru_cache(maxsize=64)  # A search for remedies comes back to the same few rules.
def replay(passage: Passage, rules: Rules) -> Outcome:
    everything = list(dict.fromkeys(passage.saves))
    leaving = [s for s in everything if s.block is not None and s.block < rules.leaving_blocks]
    queued = [(saved.queued, saved, saved.nbytes) for saved in sorted(leaving, key=lambda s: s.queued)]
    sent = list(_overflow(queued, rules.kept_activations, at_least=0))
    gone: dict[Saved, float] = {
        saved: time for time, saved, _ in _overflow(sent, rules.activation_window, at_least=1)
    }
    # The last downloads' sources are let go when backward has passed the block that sent them.
    last = max((saved.block or 0 for saved in leaving), default=0)
    drained = next(
        (time for time, position in passage.uses if passage.save_blocks[position] < last), math.inf
    )
    gone = {saved: gone.get(saved, drained) for _, saved, _ in sent}
    back = _recalls(passage, set(gone), rules.activation_window)

    kinds = {id(life): "working" for life in passage.lives}
    ends = {id(life): life.released for life in passage.lives}
    spans: list[tuple[float, float, int, str]] = []
    for saved in everything:
        kinds[id(saved.life)] = "activations"
        ends[id(saved.life)] = max(ends[id(saved.life)], gone.get(saved, 0))
        if saved in gone and back.get(saved, math.inf) > ends[id(saved.life)]:
            spans.append((back.get(saved, math.inf), saved.dropped, saved.nbytes, "activations"))
        else:
            ends[id(saved.life)] = max(ends[id(saved.life)], saved.dropped)
    arrivals: list[tuple[int, Life, int]] = [(time, life, life.nbytes) for time, life in passage.gradients]
    for _, life, _ in arrivals:
        kinds[id(life)], ends[id(life)] = "gradients", math.inf
    for time, life, _ in _overflow(arrivals, rules.gradient_window, at_least=1):
        ends[id(life)] = max(time, life.released)
    spans += [(life.born, ends[id(life)], life.nbytes, kinds[id(life)]) for life in passage.lives]
    return Outcome(**_at_peak(spans), sent_activations=sum(nbytes for _, _, nbytes in sent))


def largest_block(passage: Passage) -> int:
    """The most bytes that one block saves."""
    sizes: collections.Counter[int] = collections.Counter()
    for saved in set(passage.saves):
        if saved.block is not None:
            sizes[saved.block] += saved.nbytes
    return max(sizes.values(), default=0)


def _overflow(
    items: Iterable[tuple[int, T, int]], limit: float, at_least: int
) -> Iterator[tuple[int, T, int]]:
    """Times, items and sizes go into a queue of `limit` bytes. Yields those that are pushed out, and when."""
    queue: collections.deque[tuple[T, int]] = collections.deque()
    total = 0
    for time, item, nbytes in items:
        queue.append((item, nbytes))
        total += nbytes
        while total > limit and len(queue) > at_least:
            oldest, size = queue.popleft()
            total -= size
            yield time, oldest, size


def _recalls(passage: Passage, sent: set[Saved], window: int) -> dict[Saved, int]:
    """When each is asked back: at its use, or when the use of a later one brings it within the window."""
    back: dict[Saved, int] = {}
    for time, position in passage.uses:
        back.setdefault(passage.saves[position], time)
        room, counted = window, set()
        for index in range(position - 1, -1, -1):
            saved = passage.saves[index]
            if passage.save_blocks[index] < passage.save_blocks[position] - 1:
                break
            if saved in sent and saved not in counted:
                counted.add(saved)
                if (room := room - saved.nbytes) < 0:
                    break
                back.setdefault(saved, time)
    return back


def _at_peak(spans: list[tuple[float, float, int, str]]) -> dict[str, int]:
    changes = [(start, 0, nbytes, kind) for start, end, nbytes, kind in spans if start < end]
    changes += [(end, 1, -nbytes, kind) for start, end, nbytes, kind in spans if start < end]
    now = dict.fromkeys(("activations", "gradients", "working"), 0)
    peak, total, highest = dict(now), 0, 0
    for _, _, change, kind in sorted(changes):
        now[kind] += change
        total += change
        if total > highest:
            peak, highest = dict(now), total
    return peak
