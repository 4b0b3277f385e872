"""Names transfers and updates for ``torch.profiler``."""

import contextlib

from torch.autograd import profiler

_NOTHING = contextlib.nullcontext()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def label(*words: str) -> contextlib.AbstractContextManager[object]:
    # record_function costs microseconds even while nothing is being profiled.
    return profiler.record_function("trainstream::" + " ".join(words)) if is_profiling() else _NOTHING
