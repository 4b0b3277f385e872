"""``chunked_loss``: a causal language model's loss, without its whole logits tensor."""

from ts_integrations.offload.loss.heads import ChunkedLoss, find_heads

__all__ = ["ChunkedLoss", "find_heads"]
