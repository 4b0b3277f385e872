"""A thread pool that outlasts the main thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from ts_integrations.runtime.stalls import exempt_thread

P = ParamSpec("P")
T = TypeVar("T")


class Threads(ThreadPoolExecutor):
    """Python closes every executor when the main thread ends. From then on, jobs run on the caller's thread.

    An update may still be under way then, another thread may be training, and ``atexit`` may save.
    """

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count, name, exempt_thread)

    def submit(self, job: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        try:
            return super().submit(job, *args, **kwargs)
        except RuntimeError as error:
            if "cannot schedule new futures" not in str(error):
                raise
        self.shutdown()  # Earlier jobs finish first.
        future: Future[T] = Future()
        try:
            future.set_result(job(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
