"""Stands in for NCCL: gloo moves the bytes over loopback, and the simulator logs a kernel.

Staging through `.cpu()` would be simpler, but its wait would hide races that NCCL does not.
"""

import ctypes
import functools
import types

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from . import native


def install() -> None:
    for module in (dist, dist.distributed_c10d):
        vars(module).update(ProcessGroupNCCL=ProcessGroup, is_nccl_available=lambda: True)
    # DDP's statistics need a CUDA timer, which a CPU-only build leaves out.
    dist.Logger.set_runtime_stats_and_log = lambda self: None
    _finish_ddp_construction()


def _finish_ddp_construction() -> None:
    """Lightning's DDPStrategy._setup_model builds DDP on a new stream, and never waits for that stream.

    The first forward therefore races with the broadcast of the weights, which would fail every such run.
    """
    ddp = torch.nn.parallel.DistributedDataParallel
    construct = ddp.__init__

    @functools.wraps(construct)
    def construct_and_wait(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        if torch.cuda.current_stream() != torch.cuda.default_stream():
            torch.cuda.current_stream().synchronize()

    ddp.__init__ = construct_and_wait


def _tensors(nested) -> list[torch.Tensor]:
    return (
        [nested] if isinstance(nested, torch.Tensor) else [each for part in nested for each in _tensors(part)]
    )


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


def _device_ranges(nested) -> list[tuple[int, int]]:
    return [_extent(tensor) for tensor in _tensors(nested) if tensor.is_cuda and tensor.numel() > 0]


def _for_gloo(argument):
    """The argument with each device tensor replaced by a CPU tensor over the same bytes."""
    if isinstance(argument, list):
        return [_for_gloo(item) for item in argument]
    if not isinstance(argument, torch.Tensor) or not argument.is_cuda:
        return argument
    if argument.numel() == 0:
        return torch.empty_like(argument, device="cpu")
    address, size = _extent(argument)
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=argument.dtype)
    return flat.as_strided(argument.shape, argument.stride())


def _finished(result) -> dist.Work:
    future = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _out_of_place(name: str):
    def collective(self, outputs, inputs, *args, **kwargs):
        return self._run(name, [outputs, inputs, *args], kwargs, reads=inputs, writes=outputs)

    return collective


def _in_place(name: str):
    def collective(self, tensors, *args, **kwargs):
        return self._run(name, [tensors, *args], kwargs, reads=[], writes=tensors)

    return collective


class ProcessGroup(dist.ProcessGroup):
    class Options(types.SimpleNamespace):
        """torch sets its attributes."""

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        gloo_options = dist.ProcessGroupGloo._Options()
        gloo_options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo_options._timeout = options._timeout
        self._gloo = dist.ProcessGroupGloo(store, rank, size, gloo_options)
        self._name = options.group_name

    allreduce = _in_place("allreduce")
    allreduce_coalesced = _in_place("allreduce_coalesced")
    broadcast = _in_place("broadcast")
    reduce = _in_place("reduce")
    allgather = _out_of_place("allgather")
    gather = _out_of_place("gather")
    scatter = _out_of_place("scatter")
    reduce_scatter = _out_of_place("reduce_scatter")
    reduce_scatter_single = _reduce_scatter_base = _out_of_place("_reduce_scatter_base")
    all_to_all_single = alltoall_base = _out_of_place("alltoall_base")

    def all_gather_single(self, output, tensor, *args, **kwargs):
        flat = [output.view(-1), tensor.view(-1)]  # NCCL compares only the sizes, and gloo the shapes too.
        return self._run("_allgather_base", [*flat, *args], kwargs, reads=tensor, writes=output)

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, outputs, tensors, *args, **kwargs):
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return _finished(outputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        torch.cuda.current_stream().synchronize()  # NCCL's is an all-reduce that the host waits for.
        return _finished([])

    def _run(self, name, args, kwargs, reads, writes):
        native.lib.kernel(*native.pack(_device_ranges(reads), _device_ranges(writes)), 0)
        getattr(self._gloo, name)(*_for_gloo(args), **kwargs).wait()
        return _finished(_tensors(writes))

    # torch's own versions of the rest ask a C++ backend, which this group does not have.

    def getBackendName(self):
        return "nccl"

    @property
    def group_name(self):
        return self._name

    def _get_backend(self, device):
        return self._gloo

    def _set_sequence_number_for_group(self):
        pass
