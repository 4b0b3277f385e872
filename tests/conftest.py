"""Device fixtures: a real GPU where there is one, otherwise the simulator. See docs/simulator.md."""

import gc
import os

import pytest

from tests import simulator

os.environ["USE_HUB_KERNELS"] = "0"  # On seeing a GPU, transformers would download kernels for it.

try:
    simulator.install()
    NO_SIMULATOR = None
except simulator.Unavailable as error:
    NO_SIMULATOR = str(error)

import torch  # Only now: the simulator has to be loaded first.

from tests.harness import native_jobs

native_jobs.track()
if simulator.active():
    native_jobs.declare_to_simulator()
elif torch.cuda.is_available():  # Many tests compare two runs to the bit.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.allow_tf32 = False


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: uses the `cuda` fixture (applied automatically)")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in getattr(item, "fixturenames", ()):
            item.add_marker("cuda")


def pytest_collection_finish():
    gc.freeze()  # Or each collection of garbage walks all that the frameworks have imported.


@pytest.fixture
def cuda():
    """The device to test on. On the simulator, any report fails the test."""
    if not torch.cuda.is_available():
        reason = f"There is no GPU, and no simulator: {NO_SIMULATOR}"
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(f"CI must not skip device tests. {reason}", pytrace=False)
        pytest.skip(reason)
    native_jobs.finish()
    if simulator.active():
        simulator.reset()
    torch.cuda.reset_peak_memory_stats()
    yield torch.device("cuda", 0)
    native_jobs.finish()
    torch.cuda.synchronize()  # Copies are checked as they land.
    if simulator.active():
        found = simulator.reports()
        simulator.reset()  # The next test may use the device through a framework, without this fixture.
        if found:
            pytest.fail("\n  ".join(["The CUDA simulator reported:", *found]), pytrace=False)


@pytest.fixture
def sim(cuda):
    """The simulator module, for tests that mean nothing on real hardware."""
    if not simulator.active():
        pytest.skip("This test needs the simulator, and a real GPU is in use")
    return simulator


@pytest.fixture
def device_limit(cuda):
    """`device_limit(nbytes)` lets the test allocate that much more device memory than is in use now."""

    def limit(nbytes):
        if nbytes < 1 << 30 and not simulator.active():
            pytest.skip("A real allocator's segments and workspaces do not fit so small a budget")
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + nbytes
        if simulator.active():
            simulator.configure(capacity=allowed)  # `cuda` restores it.
        else:
            torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / torch.cuda.mem_get_info()[1]))

    fraction = torch.cuda.get_per_process_memory_fraction()
    yield limit
    torch.cuda.set_per_process_memory_fraction(fraction)
