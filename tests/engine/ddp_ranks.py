"""Run by torchrun: each rank trains under stock DDP and under offloaded DDP, and compares."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ts_integrations as ts
from tests.harness import loops, models
from tests.harness.parity import assert_parity, assert_same_bits


def train(offload, device, options, bucket_views, wrap_first):
    model = models.net(seed=dist.get_rank()).to(device)  # DDP must broadcast rank 0's weights.
    model.unused = torch.nn.Linear(2, 2, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    if offload and wrap_first:
        ts.wrap(model, optimizer, **options)
    ddp = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=bucket_views)
    if offload and not wrap_first:
        ts.wrap(ddp, optimizer, **options)
    norms = []
    for step, window in enumerate([2, 2, 2, 1]):
        for index in range(window):
            with contextlib.nullcontext() if index == window - 1 else ddp.no_sync():
                ddp(models.tokens(100 * step + 10 * index + dist.get_rank(), device=device)).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step != 1)
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    dist.broadcast(first := mine.clone(), 0)
    assert_same_bits(mine, first)
    return model, norms


def main():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl")
    for case in itertools.product(loops.PLACEMENTS.values(), [False, True], [False, True]):
        assert_parity(lambda offload, case=case: train(offload, device, *case))
    dist.destroy_process_group()
    print("the ranks agree")


if __name__ == "__main__":
    main()
