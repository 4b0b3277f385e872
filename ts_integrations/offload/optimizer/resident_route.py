"""State that stays on the device, updated there by torch's fused kernel on the compute stream."""

import collections
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ts_integrations.offload.optimizer.buckets import Hyperparameters, Task
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.weights import WeightHome, home_of
from ts_integrations.runtime.fence import Fence
from ts_integrations.runtime.labels import label
from ts_integrations.runtime.queues import in_batches

TEMPORARY_BYTES = 16
"""For each element of a 16-bit weight while it is being updated, at most."""


class _Run(NamedTuple):
    """Flat tensors of one length."""

    weight: torch.Tensor
    grad: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    master: torch.Tensor | None


def update(tasks: Sequence[Task], batch_elements: int) -> None:
    """What needs temporaries is updated `batch_elements` at a time, and the rest all at once."""
    alike: dict[tuple[Hyperparameters, float], list[Task]] = collections.defaultdict(list)
    done: Future[Fence | None] = Future()
    done.set_result(None)
    for task in tasks:
        task.done = done
        if task.slot.numel:
            alike[task.hyperparameters, task.step].append(task)
    with label("update"):
        for (settings, count), group in alike.items():
            step = torch.full((), count, dtype=torch.float32, device=group[0].slot.param.device)
            if direct := [_run_of(task) for task in group if _is_direct(task)]:
                _fused(direct, step, settings)
            others = [task for task in group if not _is_direct(task)]
            for batch in in_batches(others, lambda task: task.slot.numel, batch_elements):
                _update_through_temporaries(batch, step, settings, batch_elements)


def _is_direct(task: Task) -> bool:
    param = task.slot.param
    return param.dtype is torch.float32 and not isinstance(param.grad, StandIn) and home_of(param) is None


def _run_of(task: Task, weight: torch.Tensor | None = None) -> _Run:
    slot, grad = task.slot, task.slot.param.grad
    assert grad is not None
    grad = grad.materialize() if isinstance(grad, StandIn) else grad
    weight = slot.layout.flatten(slot.param) if weight is None else weight
    return _Run(slot.cut(weight), slot.cut(slot.layout.flatten(grad)), *slot.tensors)


def _update_through_temporaries(
    tasks: Sequence[Task], step: torch.Tensor, settings: Hyperparameters, most: int
) -> None:
    homes = [home_of(task.slot.param) for task in tasks]
    fetched = {home: home.fetch(writable=True) for home in homes if home is not None}
    runs = [
        piece
        for task, home in zip(tasks, homes, strict=True)
        for piece in _cut(_run_of(task, None if home is None else fetched[home]), most)
    ]
    for batch in in_batches(runs, lambda run: len(run.weight), most):
        for weight, *_, master in batch:
            if master is not None:  # Elements that the user has changed replace their masters.
                torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
        _fused(batch, step, settings)
        if rounded := [(run.weight, run.master) for run in batch if run.master is not None]:
            torch._foreach_copy_([weight for weight, _ in rounded], [master for _, master in rounded])
    if fetched:
        WeightHome.store_fetched(list(fetched.items()))


def _cut(run: _Run, most: int) -> Iterator[_Run]:
    for start in range(0, len(run.weight), most):
        weight, grad, exp_avg, exp_avg_sq = (tensor[start : start + most] for tensor in run[:4])
        yield _Run(
            weight,
            grad,
            exp_avg,
            exp_avg_sq,
            None if run.master is None else run.master[start : start + most],
        )


def _fused(runs: Sequence[_Run], step: torch.Tensor, settings: Hyperparameters) -> None:
    (torch._fused_adamw_ if settings.decoupled else torch._fused_adam_)(
        [run.weight if run.master is None else run.master for run in runs],
        [run.grad.float() for run in runs],
        [run.exp_avg for run in runs],
        [run.exp_avg_sq for run in runs],
        [],
        [step] * len(runs),
        lr=settings.lr,
        beta1=settings.beta1,
        beta2=settings.beta2,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=settings.maximize,
    )
