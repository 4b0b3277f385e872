"""The route for any optimizer that treats parameters independently: its own step, a bucket at a time."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import CheckpointError, UnsupportedError
from ts_integrations.offload import support
from ts_integrations.offload.optimizer.core import MASTER, Core, Entry, Group
from ts_integrations.offload.optimizer.pager import Pager
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.weights import home_of
from ts_integrations.runtime.queues import bucket_bytes


class _Member(NamedTuple):
    group: int
    param: torch.Tensor


class PagedCore(Core):
    """State is paged in for each bucket, and out again. 16-bit weights get float32 masters here too."""

    def __init__(self, config: OffloadConfig, groups: Sequence[Group], stock: type[Optimizer]) -> None:
        super().__init__(config, groups)
        self._stock, self._pager = stock, Pager()
        self._entries: collections.defaultdict[Any, Entry] = collections.defaultdict(dict)

    @property
    def entries(self) -> collections.defaultdict[Any, Entry]:
        self.synchronize()
        return self._entries

    @property
    def host_bytes(self) -> int:
        leaves = pytree.tree_leaves(list(self._entries.values()))
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cpu)

    def replace(self, entries: collections.defaultdict[Any, Entry]) -> None:
        self.finish()
        self._entries = entries

    def adopt(self) -> None:
        for param, entry in self.entries.items():
            if isinstance(param, torch.Tensor):
                entry.update(pytree.tree_map_only(torch.Tensor, _own_copy, entry))

    def check_group(self, group: Group) -> None:
        if group.get("differentiable"):
            raise UnsupportedError("An offloaded update cannot be differentiated. Set differentiable=False.")

    def check_entry(self, param: torch.Tensor, entry: object) -> None:
        if not isinstance(entry, Mapping):
            raise CheckpointError(f"A parameter's state is a {type(entry).__name__}. It must be a dict.")

    def synchronize(self) -> None:
        self._pager.finish()

    def finish(self) -> None:
        self.synchronize()

    def update(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        members = [
            _Member(i, p) for i, group in enumerate(groups) for p in group["params"] if p.grad is not None
        ]
        for _, param in members:
            support.check_parameter(param)
            support.check_gradient(param, param.grad)
        support.cuda_device(param for _, param in members)
        self.gradients.note_step()
        buckets = list(_fill_buckets(members, bucket_bytes(sum(self.gradients.trainable_bytes))))
        if not buckets:
            return
        # Every bucket starts from the same groups and attributes, so that a counter in them moves once.
        attributes: dict[str, Any] = {}
        changed_groups: dict[int, Group] = {}
        try:
            for bucket, following in zip(buckets, [*buckets[1:], []], strict=True):
                for _, param in (*bucket, *following):
                    self._pager.prefetch(param, self._entries[param])
                shadow = self._step_bucket(optimizer, bucket)
                attributes = vars(shadow)
                changed_groups.update(
                    zip(dict.fromkeys(i for i, _ in bucket), shadow.param_groups, strict=True)
                )
        finally:
            self._pager.end_step()
        for index, group in changed_groups.items():
            groups[index].update(group, params=groups[index]["params"])
        vars(optimizer).update(_plain_attributes(attributes))

    def _step_bucket(self, optimizer: Optimizer, bucket: Sequence[_Member]) -> Optimizer:
        shadow = object.__new__(self._stock)
        vars(shadow).update(vars(optimizer), state=collections.defaultdict(dict))
        groups = {i: {**optimizer.param_groups[i], "params": []} for i, _ in bucket}
        shadow.param_groups = list(groups.values())
        proxies = []
        for index, param in bucket:
            entry = _place_scalars(self._pager.page_in(param), param, groups[index])
            proxy = _proxy(param, entry.pop(MASTER, None))
            shadow.state[proxy] = entry
            groups[index]["params"].append(proxy)
            proxies.append(proxy)

        step = self._stock.step
        while getattr(step, "hooked", False):  # The user's step hooks run once, around all buckets.
            step = step.__wrapped__  # type: ignore[attr-defined]
        step(shadow)

        for (_, param), proxy in zip(bucket, proxies, strict=True):
            entry = shadow.state[proxy]
            if param.dtype != torch.float32:
                entry[MASTER] = proxy.detach()
            if home_of(param) is not None or proxy.data_ptr() != param.data_ptr():
                param.copy_(proxy)
            self._pager.page_out(param, entry, self._entries[param])
        shadow.state.clear()
        for group in shadow.param_groups:
            group["params"] = []
        return shadow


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


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    dtype = torch.float32 if tensor.is_floating_point() and tensor.itemsize < 4 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True)


def _place_scalars(entry: Entry, param: torch.Tensor, group: Group) -> Entry:
    """Fused implementations want their counters on the device, where a loaded checkpoint has none."""
    if group.get("fused") or group.get("capturable"):
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(param.device), entry)  # type: ignore[no-any-return]
    return entry


def _plain_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name not in ("state", "param_groups")}


def _fill_buckets(members: Sequence[_Member], limit: int) -> Iterator[list[_Member]]:
    bucket: list[_Member] = []
    nbytes = 0
    for member in members:
        if bucket and nbytes + member.param.nbytes > limit:
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(member)
        nbytes += member.param.nbytes
    if bucket:
        yield bucket
