"""Work that the simulator cannot see for itself: native jobs and custom kernels."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests import simulator

from .planted import Rig, Scenarios, run_unordered

scenarios = Scenarios()


def ranges(*tensors):
    return [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]


@scenarios.reported_as("is not ordered after a write by a download")
def a_job_reads_a_download(rig, bug):
    downloaded = rig.download()
    if not bug:
        downloaded.synchronize()
    simulator.host_job(reads=ranges(rig.host)).join()


@scenarios.reported_as("a read by an upload on stream 0 is not ordered after a write by a host job")
def a_jobs_result_is_uploaded(rig, bug):
    job = simulator.host_job(writes=ranges(rig.host))
    if not bug:
        job.join()
    rig.upload()
    job.join()


@scenarios.reported_as("a write by a download on stream 0 is not ordered after a read by a host job")
def a_download_refills_a_jobs_input(rig, bug):
    job = simulator.host_job(reads=ranges(rig.host))
    if not bug:
        job.join()
    rig.download()
    job.join()


@scenarios.reported_as("a read by aten::sum")
def only_a_worker_joined_the_job(rig, bug):
    job = simulator.host_job(writes=ranges(rig.host))
    with ThreadPoolExecutor(1) as pool:
        run_unordered(pool, job.join)
        if not bug:
            job.join()
        rig.host.sum()


@scenarios.reported_as("a read by aten::sum")
def only_the_later_of_two_jobs_was_joined(rig, bug):
    first, second = (simulator.host_job(writes=ranges(half)) for half in rig.host.chunk(2))
    second.join()
    if not bug:
        first.join()
    rig.host.sum()
    first.join()


@scenarios.reported_as("pinned memory was released during a write by a host job")
def a_jobs_buffer_is_freed(rig, bug):
    job = simulator.host_job(writes=ranges(rig.host))
    if not bug:
        job.join()
    del rig.host


@scenarios.reported_as("the host cannot reach device memory")
def a_job_is_given_a_pointer(rig, bug):
    simulator.host_job(reads=ranges(rig.device if bug else rig.host)).join()


@scenarios.reported_as("not ordered after a write by a kernel")
def the_host_reads_what_a_kernel_wrote_to_mapped_memory(rig, bug):
    simulator.kernel(reads=ranges(rig.device), writes=ranges(rig.host))
    if not bug:
        rig.compute.synchronize()
    rig.host.sum()


@scenarios.reported_as("the device cannot reach pageable memory")
def a_kernel_is_given_a_host_pointer(rig, bug):
    simulator.kernel(reads=ranges(torch.ones(4) if bug else rig.host))


@scenarios.each
def test_the_bug_is_reported(scenario, sim, cuda):
    scenarios.assert_reported(scenario, sim, cuda)


@scenarios.each
def test_the_fix_is_clean(scenario, sim, cuda):
    scenario(Rig(cuda), bug=False)


def test_a_jobs_duration_is_paid_at_the_join(sim):
    job = sim.host_job(seconds=2)
    assert sim.stats()["time"] == 0
    job.join()
    assert sim.stats()["time"] == 2
