"""The route for any optimizer that treats parameters independently: its own step, a bucket at a time."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import CheckpointError, ConfigError, DiskError, UnsupportedError
from ts_integrations.offload import support
from ts_integrations.offload.optimizer.core import MASTER, Core, Entry, Group
from ts_integrations.offload.optimizer.pager import Pager, can_spill, own_copy
from ts_integrations.offload.optimizer.shadow import Member, Outcome, Shadow, adopt_outcomes, shared_state
from ts_integrations.offload.optimizer.tiers import Need
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime.disk import SpillFile, disk_bytes
from ts_integrations.runtime.queues import bucket_bytes, in_batches


class PagedCore(Core):
    """State is paged in for each bucket, and out again. 16-bit weights get float32 masters here too."""

    def __init__(self, config: OffloadConfig, groups: Sequence[Group], stock: type[Optimizer]) -> None:
        if config.state_dtype != "float32":
            raise ConfigError(
                f"state_dtype={config.state_dtype} is for the moments of Adam and AdamW without amsgrad, and "
                f"this {stock.__name__} runs its own step on float32. Leave it out, or use AdamW."
            )
        if config.update != "cpu" or config.state is not True:
            raise ConfigError(
                f"The options state and update are for Adam and AdamW without amsgrad, and this "
                f"{stock.__name__} runs its own step. Leave them out, or use AdamW."
            )
        super().__init__(config, groups)
        self._stock, self._pager = stock, Pager()
        self._entries: collections.defaultdict[Any, Entry] = collections.defaultdict(dict)
        self._files: dict[int, SpillFile | None] = {}
        """Where each parameter's state goes, once that is decided: None is RAM."""
        self._claimed_bytes = 0

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        self.synchronize()
        return self._entries

    @property
    def host_bytes(self) -> int:
        leaves = pytree.tree_leaves(list(self._entries.values()))
        return sum(leaf.nbytes for leaf in leaves if type(leaf) is torch.Tensor and leaf.is_cpu)

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        self.finish()
        self._entries, self._files, self._claimed_bytes = entries, {}, 0

    def adopt(self) -> None:
        loaded = {p: entry for p, entry in self.entries.items() if isinstance(p, torch.Tensor) and entry}
        self._place({param: _count_whole(param, entry) for param, entry in loaded.items()})
        for param, entry in loaded.items():
            copy = functools.partial(own_copy, param, self._files[id(param)])
            entry.update(pytree.tree_map_only(torch.Tensor, copy, entry))

    def check_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise UnsupportedError("An offloaded update cannot be differentiated. Set differentiable=False.")

    def check_entry(self, param: torch.Tensor, entry: object) -> None:
        if not isinstance(entry, Mapping):
            raise CheckpointError(f"A parameter's state is a {type(entry).__name__}. It must be a dict.")
        # torch's own optimizers keep scalars, and tensors of the parameter's shape with some sizes cut to 1.
        for key, value in entry.items() if self._stock.__module__.startswith("torch.optim") else ():
            shape = value.shape if isinstance(value, torch.Tensor) and value.dim() else param.shape
            if len(shape) != param.dim() or any(
                n not in (1, size) for n, size in zip(shape, param.shape, strict=True)
            ):
                raise CheckpointError(
                    f"The state's {key} has shape {tuple(shape)}, and its parameter has shape "
                    f"{tuple(param.shape)}. Build the model and its groups as they were for that state."
                )

    def synchronize(self) -> None:
        self.gradients.worker.check()
        self._pager.finish()

    def finish(self) -> None:
        self.synchronize()

    def update(self, optimizer: Optimizer) -> None:
        self.gradients.worker.check()
        everyone = [
            Member(index, position, param)
            for index, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
        ]
        members = [member for member in everyone if member.param.grad is not None]
        for *_, param in members:
            support.check_parameter(param)
            support.check_gradient(param, param.grad)
        support.cuda_device(member.param for member in members)
        if self.config.offload_dir is not None or self.config.host_memory is not None:
            self._foresee(
                optimizer, [m for m in everyone if m.param.requires_grad or m.param.grad is not None]
            )
        self.gradients.note_step()
        limit = bucket_bytes(sum(self.gradients.trainable_bytes))
        buckets = list(in_batches(members, lambda member: member.param.nbytes, limit))
        shared, outcomes = shared_state(self._entries), []
        try:
            for index, bucket in enumerate(buckets):
                for *_, param in (member for each in buckets[index : index + 2] for member in each):
                    self._pager.prefetch(param, self._entries[param])
                outcomes.append(self._step_bucket(Shadow(optimizer, self._stock, shared), bucket, optimizer))
        except DiskError as error:
            self.gradients.worker.fail(error)
        except BaseException as error:
            if outcomes or not isinstance(error, Exception):  # Some buckets have had their step.
                self.gradients.worker.poison(error)
            raise
        finally:
            self._pager.end_step()
        adopt_outcomes(optimizer, self._entries, outcomes)

    def _step_bucket(self, shadow: Shadow, bucket: Sequence[Member], optimizer: Optimizer) -> Outcome:
        proxies = []
        for member in bucket:
            param, group = member.param, optimizer.param_groups[member.group]
            entry = _place_scalars(self._pager.page_in(param), param, group)
            proxies.append(_proxy(param, entry.pop(MASTER, None)))
            shadow.add(member, proxies[-1], entry)
        shadow.step()
        for (*_, param), proxy in zip(bucket, proxies, strict=True):
            entry = shadow.state[proxy]
            if param.dtype != torch.float32:
                entry[MASTER] = proxy.detach()
            if home_of(param) is not None or proxy.data_ptr() != param.data_ptr():
                param.copy_(proxy)
            self._pager.page_out(param, entry, self._entries[param], self._files.get(id(param)))
        return shadow.outcome()

    def _foresee(self, optimizer: Optimizer, members: Sequence[Member]) -> None:
        """Find room for state that does not exist yet, by seeing what a step makes for a tiny parameter."""
        counts: dict[tuple[int, int], int] = {}
        wanted = {}
        for member in members:
            param, kind = member.param, (member.group, member.param.dim())
            if id(param) in self._files:
                continue
            if kind not in counts:
                sample = nn.Parameter(
                    torch.ones((2,) * param.dim(), dtype=torch.float32, device=param.device)
                )
                sample.grad = torch.ones_like(sample)
                shadow = Shadow(optimizer, self._stock, shared_state(self._entries))
                shadow.add(member, sample, {})
                with torch.random.fork_rng([param.device] if param.is_cuda else []):
                    shadow.step()
                counts[kind] = _count_whole(sample, shadow.state[sample])
            wanted[param] = counts[kind] + (param.dtype != torch.float32)
        if wanted:
            self._place(wanted)

    def _place(self, counts: Mapping[torch.Tensor, int]) -> None:
        """`counts` gives the number of float32 tensors of its own shape that each parameter has."""
        needs = [Need(n * 4 * p.numel(), n * disk_bytes(4 * p.numel())) for p, n in counts.items()]
        for param, need, spills in zip(
            counts, needs, self.tiers.divide(needs, self._claimed_bytes), strict=True
        ):
            self._files[id(param)] = self.tiers.file if spills else None
            self._claimed_bytes += 0 if spills else need.host_bytes


def _count_whole(param: torch.Tensor, entry: Entry) -> int:
    return sum(can_spill(param, leaf) for leaf in pytree.tree_leaves(entry))


def _proxy(param: torch.Tensor, master: torch.Tensor | None) -> nn.Parameter:
    """What the optimizer sees in the parameter's place: float32 values, with a real gradient."""
    assert param.grad is not None
    weight, grad = _real(param.detach()), _real(param.grad.detach())
    if weight.dtype != torch.float32:
        # Elements that the user has changed since the last step replace their masters.
        weight = weight.float() if master is None else master.where(master.to(weight.dtype) == weight, weight)
    proxy = nn.Parameter(weight)
    proxy.grad = grad.float()
    return proxy


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view_of(tensor.backing.fetch(writable=True)) if isinstance(tensor, StandIn) else tensor


def _place_scalars(entry: Entry, param: torch.Tensor, group: Group) -> Entry:
    """A scalar parameter's state and fused counters belong on the device, where loading puts none."""
    if group.get("fused") or group.get("capturable"):
        keys = set(entry)
    else:
        keys = set() if param.dim() else set(entry) - {"step"}
    for key in keys:
        entry[key] = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(param.device), entry[key])
    return entry
