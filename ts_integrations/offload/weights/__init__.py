"""Keeps the weights of repeated blocks on the host, and brings each block's up for its turn."""

from ts_integrations.offload.weights.home import WeightHome
from ts_integrations.offload.weights.parameter import StreamedParameter, home_of, layout_of
from ts_integrations.offload.weights.streamer import WeightStreamer, movable_weights

__all__ = ["StreamedParameter", "WeightHome", "WeightStreamer", "home_of", "layout_of", "movable_weights"]
