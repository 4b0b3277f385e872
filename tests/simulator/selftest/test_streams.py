import mmap

import torch

from .planted import LENGTH, Rig, Scenarios

scenarios = Scenarios()


@scenarios.reported_as("race on device memory: a read by aten::sum")
def compute_reads_an_upload(rig, bug):
    with torch.cuda.stream(rig.side):
        uploaded = rig.upload()
    if not bug:
        rig.compute.wait_event(uploaded)
    assert rig.device.sum() == LENGTH


@scenarios.reported_as("race on device memory")
def an_event_is_waited_for_before_it_is_recorded(rig, bug):
    event = torch.cuda.Event(blocking=True)
    if bug:
        event.wait()
    with torch.cuda.stream(rig.side):
        rig.upload()
        event.record()
    if not bug:
        event.wait()
    rig.device.sum()


@scenarios.reported_as("not ordered after a read by a download")
def compute_overwrites_the_source_of_a_download(rig, bug):
    with torch.cuda.stream(rig.side):
        rig.download()
    if not bug:
        rig.compute.wait_stream(rig.side)
    rig.device.zero_()


def write_on_both_streams(rig, first, second):
    with torch.cuda.stream(rig.side):
        first.add_(1)
    second.add_(1)
    rig.compute.wait_stream(rig.side)


@scenarios.reported_as("race on device memory")
def two_streams_write_neighbouring_slices(rig, bug):
    write_on_both_streams(rig, rig.device[:100], rig.device[99 if bug else 100 :])


@scenarios.reported_as("race on device memory")
def two_streams_write_interleaved_columns(rig, bug):
    cube = rig.device.view(8, -1, 16)
    write_on_both_streams(rig, cube[..., :8], cube[..., 7 if bug else 8 :])


@scenarios.reported_as("race on device memory")
def a_slice_falls_between_strided_elements(rig, bug):
    write_on_both_streams(rig, rig.device[::16], rig.device[17 : 33 if bug else 32])


@scenarios.reported_as("call record_stream")
def a_tensor_is_freed_during_its_download(rig, bug):
    with torch.cuda.stream(rig.side):
        rig.download()
    if not bug:
        rig.device.record_stream(rig.side)
    del rig.device


@scenarios.reported_as("the block's previous owner")
def a_side_stream_fills_a_new_block(rig, bug):
    rig.device.add_(1)
    rig.device = torch.empty_like(rig.device)
    if not bug:
        rig.side.wait_stream(rig.compute)
    with torch.cuda.stream(rig.side):
        rig.upload()
    rig.compute.wait_stream(rig.side)


@scenarios.reported_as("race on pinned memory: a read by aten::sum")
def the_host_reads_a_download(rig, bug):
    downloaded = rig.download()
    while not bug and not downloaded.query():
        pass
    assert rig.host.sum().isnan() if bug else rig.host.sum() == 2 * LENGTH


@scenarios.reported_as("race on pinned memory: a write by aten::fill_")
def the_host_overwrites_the_source_of_an_upload(rig, bug):
    uploaded = rig.upload()
    if not bug:
        uploaded.synchronize()
    rig.host.fill_(3)


@scenarios.reported_as("race on pinned memory: a read by an upload")
def a_download_is_uploaded_again_on_another_stream(rig, bug):
    downloaded = rig.download()
    with torch.cuda.stream(rig.side):
        if not bug:
            downloaded.wait()
        assert rig.host.to(rig.device.device, non_blocking=True).sum() == 2 * LENGTH


@scenarios.reported_as("changed while an upload was reading it")
def numpy_overwrites_the_source_of_an_upload(rig, bug):
    uploaded = rig.upload()
    if not bug:
        uploaded.synchronize()
    rig.host.numpy()[5] = 3


@scenarios.reported_as("changed while a download was writing it")
def numpy_writes_to_the_target_of_a_download(rig, bug):
    downloaded = rig.download()
    if not bug:
        downloaded.synchronize()
    rig.host.numpy()[5] = 3


@scenarios.reported_as("pinned memory was released during a write by a download")
def memory_is_unregistered_after_a_download(rig, bug):
    rig.host = torch.frombuffer(mmap.mmap(-1, rig.host.nbytes), dtype=torch.float32)
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(rig.host.data_ptr(), rig.host.nbytes, 0))
    assert rig.host.is_pinned()
    downloaded = rig.download()
    if not bug:
        downloaded.synchronize()
    torch.cuda.check_error(runtime.cudaHostUnregister(rig.host.data_ptr()))


@scenarios.each
def test_the_bug_is_reported(scenario, sim, cuda):
    scenarios.assert_reported(scenario, sim, cuda)


@scenarios.each
def test_the_fix_is_clean(scenario, cuda):
    scenario(Rig(cuda), bug=False)
