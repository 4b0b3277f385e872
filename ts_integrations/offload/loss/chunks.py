"""The cross-entropy of a linear layer's output, a few rows at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Step = Callable[[torch.Tensor], torch.Tensor]
"""Something that a model does to each of its logits, such as scaling it."""

_CHUNKS = 16
_MOST_LOGITS = 1 << 26  # In one chunk: 256 MiB in float32, and rows enough to keep a GPU busy.


def row_losses(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    steps: Sequence[Step],
    target: torch.Tensor,
    ignore_index: int,
) -> torch.Tensor:
    """One loss for each row of `hidden`. Backward computes each chunk's logits again."""
    rows = max(min(-(-len(hidden) // _CHUNKS), _MOST_LOGITS // len(weight)), 1)
    # torch's op has no place for steps, and would take the softmax of 16-bit logits in 16 bits, where
    # transformers widens them first.
    is_plain = not steps and hidden.dtype == torch.float32 and type(hidden) is torch.Tensor
    if is_plain and hasattr(nn, "LinearCrossEntropyOptions"):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
        return functional.linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=bias,
            reduction="none",
            ignore_index=ignore_index,
            options=options,
        )

    def chunk(hidden: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(
            logits_of(hidden, weight, bias, steps), target, ignore_index=ignore_index, reduction="none"
        )

    chunks = zip(hidden.split(rows), target.split(rows), strict=True)
    return torch.cat(
        [checkpoint(chunk, *pair, use_reentrant=False, preserve_rng_state=False) for pair in chunks]
    )


def logits_of(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, steps: Sequence[Step]
) -> torch.Tensor:
    logits = functional.linear(hidden, weight, bias)
    for step in steps:
        logits = step(logits)
    return logits
