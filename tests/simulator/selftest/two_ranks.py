"""One rank of test_processes.py's DDP run. Its arguments are a rank and a file to meet the other rank at."""

import copy
import sys

import torch
import torch.distributed as dist

from tests import simulator


def check_ddp(rank, device):
    torch.manual_seed(rank)  # DDP has to broadcast rank 0's weights.
    layer = torch.nn.Linear(4, 4).to(device)
    with torch.cuda.stream(torch.cuda.Stream()):  # As Lightning does, with no wait afterwards.
        model = torch.nn.parallel.DistributedDataParallel(layer, device_ids=[rank])
    alone = copy.deepcopy(model.module)
    torch.manual_seed(2)
    for batches in torch.randn(3, 2, 5, 4).to(device):
        model(batches[rank]).square().mean().backward()
        alone(batches).square().mean().backward()
        torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)


def check_collectives(rank, device):
    gathered = torch.empty(2, device=device)
    dist.all_gather_into_tensor(gathered, torch.full((1,), float(rank), device=device))
    assert gathered.tolist() == [0, 1]
    names = [None, None]
    dist.all_gather_object(names, str(device))
    assert names == ["cuda:0", "cuda:1"]
    dist.barrier(device_ids=[rank])


def check_that_a_collective_is_an_access_on_the_current_stream(device):
    tensor, side = torch.ones(4, device=device), torch.cuda.Stream()
    with torch.cuda.stream(side):
        dist.all_reduce(tensor)
    side.synchronize()
    (report,) = simulator.reports()
    assert "race on device memory: a write by a kernel" in report


def main(rank, meeting_file):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{meeting_file}", rank=rank, world_size=2, device_id=device)
    check_ddp(rank, device)
    check_collectives(rank, device)
    check_that_a_collective_is_an_access_on_the_current_stream(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
