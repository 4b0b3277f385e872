"""Tells, from another thread, whether the main one is waiting for another rank.

torch says nothing of a collective that is under way, so this looks at where the thread stands.
"""

import sys
import threading

_COLLECTIVES = {
    "torch.distributed.distributed_c10d",
    "torch.nn.parallel.distributed",
    "torch.autograd.graph",  # DDP waits for its reductions at the end of backward.
}
_OWN_COLLECTIVES = "ts_integrations.offload.optimizer.sharding."
_PROCESSES = {"subprocess", "multiprocessing.popen_fork"}


def is_waiting_for_rank(process: int) -> bool:
    """In a collective, or for this process to end. One answer proves little: only a long run of them does."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return False
    module = frame.f_globals.get("__name__", "")
    if module in _PROCESSES:
        return getattr(frame.f_locals.get("self"), "pid", None) == process
    if frame.f_code.co_name in ("destroy_process_group", "read"):  # These come before or during a save.
        return False
    return module in _COLLECTIVES or module.startswith(_OWN_COLLECTIVES)
