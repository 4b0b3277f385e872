"""``update=gpu``: a CUDA kernel updates state where it lies in pinned memory, beside the next forward pass.

Nothing here makes the host wait. The order is kept by streams alone: the kernel comes after all compute so
far and after its gradients' downloads, and whatever touches its operands next comes after its fence.
"""

from collections.abc import Sequence
from concurrent.futures import Future

import torch

from ts_integrations.offload.gradients import GradientOffloader, MappedGradient, Products, whole_gradient
from ts_integrations.offload.optimizer.buckets import Task
from ts_integrations.offload.optimizer.slot import Site, Slot
from ts_integrations.offload.stored import flattened
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime import traffic
from ts_integrations.runtime.cuda_kernels import AdamOptions, CudaKernels, Update
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.labels import label
from ts_integrations.runtime.link import Link, on_stream
from ts_integrations.runtime.queues import bucket_bytes, in_batches
from ts_integrations.runtime.traffic import Purpose


def can_reach(slot: Slot) -> bool:
    """What is on disk, or could not be pinned, is left to the host kernel. That gives the same bits."""
    if slot.site is not Site.PINNED or not slot.is_pinned:
        return False
    home = home_of(slot.param)
    return home is None or home.host.is_pinned()


def has_left(slot: Slot) -> bool:
    """Whether the kernel will read its gradient on the host. One on the device is the user's to overwrite."""
    gradient = whole_gradient(slot.param.grad)
    return isinstance(gradient, MappedGradient) and gradient.layout == slot.layout and gradient.is_reachable


def launch(tasks: Sequence[Task], gradients: GradientOffloader, link: Link) -> Fence:
    """Sets each task's `done`, and returns the last fence."""
    kernels, stream = CudaKernels.on(link.device), link.update_stream
    factors: Products = {}
    fence, limit = Fence(stream), bucket_bytes(sum(gradients.trainable_bytes))
    for bucket in in_batches(tasks, lambda task: task.slot.layout.nbytes, limit):
        away = [g for task in bucket if has_left(task.slot) and (g := whole_gradient(task.slot.param.grad))]
        updates = [_update_for(task, factors) for task in bucket]
        earlier = [task.last_read for task in bucket] + [gradient.buffer.transfer for gradient in away]
        for each in (link.after_compute(), *filter(None, earlier)):
            each.order(stream)
        for tensor in (t for update in updates for t in (update.weight, update.grad, update.factor)):
            if tensor is not None and tensor.is_cuda:
                tensor.record_stream(stream)  # It may be freed before the kernel has run.
        with label("update"), on_stream(stream):
            kernels.adamw(updates)
        _count(updates)
        done: Future[Fence | None] = Future()
        done.set_result(fence := Fence(stream))
        for gradient in away:
            gradient.buffer.transfer = fence
        for task in bucket:
            task.done = done
            if (home := home_of(task.slot.param)) is not None:
                home.written_by(fence)
    gradients.drain()
    return fence


def _update_for(task: Task, factors: Products) -> Update:
    slot, grad, factor = task.slot, task.slot.param.grad, None
    assert grad is not None
    slot.forget_weight()
    if (home := home_of(slot.param)) is not None:
        task.last_read = home.before_update()
    weight = slot.layout.flatten(slot.param) if home is None else home.host
    if has_left(slot) and isinstance(gradient := whole_gradient(grad), MappedGradient):
        flat, factor = gradient.in_place(), gradient.factor_on_device(factors)
    else:
        flat = flattened(grad, slot.layout).to(slot.layout.dtype)
    exp_avg, exp_avg_sq, master = slot.tensors
    options = AdamOptions(**task.hyperparameters._asdict(), step=task.step)
    weight, flat = (slot.cut(tensor.as_subclass(torch.Tensor)) for tensor in (weight, flat))
    return Update(weight, master, exp_avg, exp_avg_sq, flat, factor, options)


def _count(updates: Sequence[Update]) -> None:
    state = sum(tensor.nbytes for update in updates for tensor in update[1:4] if tensor is not None)
    weights = sum(update.weight.nbytes for update in updates if update.weight.is_cpu)
    directions: tuple[traffic.Direction, ...] = ("upload_bytes", "download_bytes")
    for direction in directions:
        traffic.count(direction, Purpose.STATE, state)
        traffic.count(direction, Purpose.WEIGHTS, weights)
    traffic.count("upload_bytes", Purpose.GRADIENTS, sum(u.grad.nbytes for u in updates if u.grad.is_cpu))
