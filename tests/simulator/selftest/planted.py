"""Turns a scenario with a `bug` switch into two tests: the bug is reported, and the fix is not."""

import threading

import pytest
import torch

LENGTH = 1 << 14


class Rig:
    """Two idle streams, a pinned buffer of ones and a device buffer of twos."""

    def __init__(self, device):
        self.compute = torch.cuda.current_stream()
        self.side = torch.cuda.Stream()
        self.host = torch.ones(LENGTH, pin_memory=True)
        self.device = torch.full((LENGTH,), 2.0, device=device)
        torch.cuda.synchronize()

    def upload(self):
        self.device.copy_(self.host, non_blocking=True)
        return torch.cuda.current_stream().record_event()

    def download(self):
        self.host.copy_(self.device, non_blocking=True)
        return torch.cuda.current_stream().record_event()


class Gate:
    """A bare lock: it decides which thread goes first, but is no hand-off."""

    def __init__(self):
        self._lock = threading.Lock()
        self._lock.acquire()
        self.open = self._lock.release

    def pass_through(self):
        assert self._lock.acquire(timeout=60)


def run_unordered(pool, task):
    """Return the future of a task that has run, without the caller learning that it has."""
    gate = Gate()
    future = pool.submit(task)
    pool.submit(gate.open)
    gate.pass_through()
    return future


class Scenarios:
    def __init__(self):
        self._reports = {}

    def reported_as(self, words):
        def register(scenario):
            self._reports[scenario] = words
            return scenario

        return register

    def each(self, test):
        return pytest.mark.parametrize("scenario", self._reports, ids=lambda each: each.__name__)(test)

    def assert_reported(self, scenario, sim, device):
        scenario(Rig(device), bug=True)
        torch.cuda.synchronize()
        found = sim.reports()
        assert any(self._reports[scenario] in line for line in found), found
