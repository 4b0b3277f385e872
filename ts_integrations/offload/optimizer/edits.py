"""Notices that a weight on the device is no longer the one that was uploaded.

``load_state_dict``, EMA swaps and clamping must win over the host's master copy, and version counters
miss writes through ``.data``. So each weight gets a fingerprint after its upload, and another at the next
step: its bits, read as integers, summed down the columns of two grids of different prime widths. That
costs two reads of device memory and needs no temporary.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from ts_integrations.runtime.host_memory import round_up
from ts_integrations.runtime.link import Copy, Link
from ts_integrations.runtime.traffic import Purpose

_WORDS = 64  # Fingerprints are padded to whole rows of this many int32, and compared row by row.
_COPIED_UP_TO = 1024


@functools.cache
def _widths(numel: int) -> tuple[int, ...]:
    """Two elements share both columns only if they are the product of the widths apart, which none are.

    An odd number of rows keeps sign flips from cancelling in pairs.
    """
    if numel <= _COPIED_UP_TO:
        return (numel,)
    candidates = itertools.count(math.isqrt(numel) + 1)
    primes = (n for n in candidates if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return tuple(itertools.islice((width for width in primes if numel // width % 2), 2))


def _length(weight: torch.Tensor) -> int:
    return round_up(sum(_widths(len(weight))) * weight.itemsize, 4 * _WORDS) // 4


def new_fingerprint(weight: torch.Tensor, link: Link) -> torch.Tensor:
    fingerprint = link.empty(_length(weight), torch.int32).zero_()
    fingerprint.record_stream(link.upload_stream)  # The optimizer may be dropped while it is being written.
    return fingerprint


def write_fingerprint(weight: torch.Tensor, out: torch.Tensor) -> None:
    bits = weight.view(torch.int32 if weight.itemsize == 4 else torch.int16)
    out, start = out.view(bits.dtype), 0
    for width in _widths(len(bits)):
        rows = len(bits) // width
        # The first grid leaves out the tail and the second the head.
        grid = bits[: rows * width] if start == 0 else bits[-rows * width :]
        torch.sum(grid.view(rows, width), 0, dtype=bits.dtype, out=out[start : start + width])
        start += width


class EditCheck:
    """Compares on the compute stream. The answer is read on another thread, so step() does not wait."""

    def __init__(self, weights: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], link: Link) -> None:
        self._link, self._rows = link, [len(fingerprint) // _WORDS for fingerprint in expected]
        actual = link.empty(sum(self._rows) * _WORDS, torch.int32).zero_()
        for weight, out in zip(weights, actual.split([rows * _WORDS for rows in self._rows]), strict=True):
            write_fingerprint(weight, out)
        self._differs = actual.bitwise_xor_(torch.cat(list(expected))).view(-1, _WORDS).ne(0).any(1)

    def result(self) -> list[bool]:
        """Whether each weight was edited. The caller has waited for the comparison."""
        differs = torch.empty_like(self._differs, device="cpu")
        self._link.download([Copy(differs, self._differs)], Purpose.STATE).wait()
        if not differs.any():
            return [False] * len(self._rows)
        return [bool(rows.any()) for rows in differs.split(self._rows)]
