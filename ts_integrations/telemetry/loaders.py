"""Times the wait for each batch, in the one place that every framework's loaders pass through.

The frameworks' own hooks lie around more than the wait: a copy to the device, which waits for compute too.
"""

import functools
from typing import Any

from torch.utils.data import dataloader

from ts_integrations.runtime.stalls import Cause, stalled


@functools.cache
def time_loaders() -> None:
    """The wrapper stays for the life of the process, and does nothing while no stalls are recorded."""
    stock = dataloader._BaseDataLoaderIter.__next__

    @functools.wraps(stock)
    def timed(self: Any) -> Any:
        with stalled(Cause.DATA):
            return stock(self)

    dataloader._BaseDataLoaderIter.__next__ = timed  # type: ignore[method-assign]
