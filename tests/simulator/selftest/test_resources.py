"""Device memory, pinned memory and virtual time."""

import gc
import mmap

import pytest
import torch

from .planted import Rig

MIB = 1 << 20


def allocate(nbytes, device):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def test_device_limit_leaves_room_for_that_many_more_bytes(cuda, device_limit):
    kept = [allocate(32 * MIB, cuda)]
    device_limit(48 * MIB)
    kept.append(allocate(32 * MIB, cuda))
    with pytest.raises(torch.OutOfMemoryError):
        allocate(32 * MIB, cuda)
    with pytest.raises(torch.OutOfMemoryError):
        kept[0] + 1


def test_the_device_reports_the_configured_capacity(sim, cuda):
    sim.configure(capacity=1 << 30)
    sim.configure(link=1e9)
    assert torch.cuda.mem_get_info() == ((1 << 30) - torch.cuda.memory_reserved(), 1 << 30)
    assert torch.cuda.get_device_properties(cuda).total_memory == 1 << 30
    sim.reset()
    assert torch.cuda.mem_get_info()[1] > 1 << 30


def test_the_memory_fraction_limits_allocations(sim, cuda):
    sim.configure(capacity=1 << 30)
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    with pytest.raises(torch.OutOfMemoryError):
        allocate(257 * MIB, cuda)


def test_a_block_held_by_record_stream_counts_until_the_host_catches_up(sim, cuda, device_limit):
    device_limit(MIB)
    sim.configure(link=MIB)
    before = torch.cuda.memory_allocated()
    side, tensor = torch.cuda.Stream(), allocate(MIB, cuda)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        tensor.to("cpu", non_blocking=True)
    tensor.record_stream(side)
    del tensor

    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (before, before + MIB)
    with pytest.raises(torch.OutOfMemoryError, match=f"{MIB} are held by record_stream"):
        allocate(MIB, cuda)
    side.synchronize()
    allocate(MIB, cuda)


def test_peaks_last_until_they_are_reset(cuda):
    gc.collect()
    torch.cuda.reset_peak_memory_stats(cuda)
    before = torch.cuda.memory_allocated(cuda)
    allocate(MIB, cuda)
    assert torch.cuda.memory_stats(cuda)["allocated_bytes.all.peak"] == before + MIB
    assert torch.cuda.max_memory_reserved(cuda) >= before + MIB
    torch.cuda.reset_peak_memory_stats(cuda)
    assert torch.cuda.max_memory_allocated(cuda) == before


def test_a_refused_pin_leaves_its_error_for_the_next_launch(sim, cuda):
    gc.collect()
    counter = torch.ones(1, device=cuda)
    memory = torch.frombuffer(mmap.mmap(-1, MIB), dtype=torch.uint8)
    sim.limit_pinning(sim.stats()["pinned"] + MIB - 1)
    assert int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), MIB, 0)) == 2
    assert not memory.is_pinned()
    with pytest.raises(torch.AcceleratorError, match="CUDA error: out of memory"):
        counter.add_(1)
    counter.add_(1)


def test_the_runtimes_success_is_true(cuda):
    success = torch.cuda.cudart().cudaError.success
    assert success
    assert int(success) == 0


@pytest.mark.parametrize(("overlap", "seconds"), [(False, 3), (True, 1)])
def test_copies_overlap_compute_only_on_streams_of_their_own(overlap, seconds, sim, cuda):
    up, down = Rig(cuda), Rig(cuda)
    matrix = torch.ones(8, 8, device=cuda)
    sim.reset()
    sim.configure(link=up.host.nbytes, flops=2 * 8**3, launch=0)
    with torch.cuda.stream(up.side if overlap else None):
        up.upload()
    with torch.cuda.stream(down.side if overlap else None):
        down.download()
    matrix.mm(matrix)
    assert sim.stats()["time"] == 0
    torch.cuda.synchronize()
    assert sim.stats().items() >= {"time": seconds, "compute": 1, "h2d": 1, "d2h": 1, "syncs": 1}.items()


def test_timing_events_measure_virtual_time(sim, cuda):
    rig = Rig(cuda)
    sim.configure(link=rig.host.nbytes, launch=0)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    rig.upload()
    end.record()
    while not end.query():
        pass
    assert start.elapsed_time(end) == 1000


STALLS = {
    "item": lambda tensor: tensor[0].item(),
    "cpu": lambda tensor: tensor.cpu(),
    "boolean mask": lambda tensor: tensor[tensor > 0],
    "pageable upload": lambda tensor: tensor.copy_(torch.ones(4), non_blocking=True),
}


@pytest.mark.parametrize("stall", STALLS.values(), ids=STALLS)
def test_a_hidden_wait_is_counted(stall, sim, cuda):
    stall(torch.ones(4, device=cuda))
    assert sim.stats()["syncs"] == 1
