"""Background jobs: declares their raw pointers to the simulator, and waits for them between tests."""

import concurrent.futures
import weakref

from tests import simulator
from tests.harness import emulated_kernels
from ts_integrations.runtime.native import HostPool
from ts_integrations.runtime.worker import Worker

_submitted = weakref.WeakSet()


class _DeclaredTicket:
    def __init__(self, job, ticket):
        self._job, self._ticket = job, ticket

    def wait(self):
        value = self._ticket.wait()
        self._job.join()
        return value

    def done(self):
        done = self._ticket.done()
        if done:
            self._job.join()
        return done


def _adamw(items, *, adopt):
    return [item[3] for item in items], [array for item in items for array in (*item[:3], item[4])]


_ACCESSES = {
    "adamw": _adamw,
    "accumulate": lambda total, addend, scale=1.0: ([addend], [total]),
    "squared_norm": lambda array: ([array], []),
}


def _declaring(method, accesses):
    def declared(pool, *args, **kwargs):
        try:
            reads, writes = (
                [(array.address, array.nbytes) for array in arrays if array is not None]
                for arrays in accesses(*args, **kwargs)
            )
        except (AttributeError, IndexError, TypeError):  # Bad arguments are the pool's to refuse.
            return method(pool, *args, **kwargs)
        return _DeclaredTicket(simulator.host_job(reads, writes), method(pool, *args, **kwargs))

    return declared


def declare_to_simulator():
    emulated_kernels.install()
    for name, accesses in _ACCESSES.items():
        setattr(HostPool, name, _declaring(getattr(HostPool, name), accesses))


def track():
    submit = Worker.submit

    def tracked(worker, job, device):
        _submitted.add(future := submit(worker, job, device))
        return future

    Worker.submit = tracked


def finish():
    """An update that one run has left under way must not count towards the next."""
    for future in concurrent.futures.wait(list(_submitted)).done:
        future.exception()
