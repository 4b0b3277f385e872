"""Shows at once that nobody has touched the optimizer's state or its parameters since the last step.

It asks what `Slot.is_current` asks, one question at a time of every tensor, so that the loops run in C. With
thousands of small tensors, asking each slot in turn would take a quarter as long as the update.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ts_integrations.offload.optimizer.core import Entry
from ts_integrations.offload.optimizer.slot import Slot

_QUESTIONS: tuple[Callable[[Any], object], ...] = (
    type,
    operator.attrgetter("dtype"),
    torch.Tensor.stride,
    torch.Tensor.numel,
)


class Roster:
    def __init__(self, slots: list[Slot], entries: Mapping[Any, Entry]) -> None:
        """The slots are current."""
        self.slots, self._params = slots, [slot.param for slot in slots]
        self._objects = list(_objects_in(entries))
        self._tensors = [each for each in self._objects if type(each) is torch.Tensor]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._answers = [list(map(question, self._params)) for question in _QUESTIONS]

    @staticmethod
    def suits(params: Sequence[torch.Tensor], entries: Mapping[Any, Entry]) -> bool:
        """Subclasses, such as streamed weights, are slow to ask."""
        is_plain = set(map(type, params)) <= {nn.Parameter, torch.Tensor}
        return is_plain and all(type(entry) is dict for entry in entries.values())

    def holds(self, params: Sequence[torch.Tensor], entries: Mapping[Any, Entry]) -> bool:
        return (
            _are_same(iter(params), self._params)
            and _are_same(_objects_in(entries), self._objects)
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            and all(list(map(q, params)) == known for q, known in zip(_QUESTIONS, self._answers, strict=True))
        )


def _objects_in(entries: Mapping[Any, Entry]) -> Iterator[object]:
    """An entry comes before its values, so a comparison stops before it opens one that is no dict."""
    values = itertools.chain.from_iterable(map(dict.values, entries.values()))
    return itertools.chain(entries, entries.values(), values)


def _are_same(found: Iterator[object], known: Sequence[object]) -> bool:
    end = object()
    return all(map(operator.is_, itertools.chain(found, [end]), itertools.chain(known, [end])))
