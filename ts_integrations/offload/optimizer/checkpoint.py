"""Loads optimizer state. Saving is torch's own ``state_dict``, whose layout this keeps.

torch's loader would move the state to the device and round it to the parameters' dtype.
"""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import AdamW, Optimizer

from ts_integrations.errors import CheckpointError
from ts_integrations.offload.optimizer.core import Core

FORMAT = 1
"""The newest format that this reads. A state dict that names none is in format 1."""
_FORMAT_KEY = "trainstream_format"
# These choose among torch's implementations. They belong to this run, not to the one that was saved.
_OWN_KEYS = ("params", "fused", "foreach", "capturable")


def load(optimizer: Optimizer, core: Core, state_dict: dict[str, Any]) -> None:
    """Checks everything before it changes anything."""
    if isinstance(state_dict, Mapping):
        state_dict = dict(state_dict)
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = pre_hook(optimizer, state_dict) or state_dict
    saved_groups = _saved_groups(optimizer, state_dict)

    params: dict[object, torch.Tensor] = {}
    groups = []
    for own, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        params.update(zip(saved["params"], own["params"], strict=True))
        groups.append({**own, **saved, **{key: own[key] for key in _OWN_KEYS if key in own}})
        if isinstance(optimizer, AdamW):  # AdamW stays AdamW, as in stock.
            groups[-1]["decoupled_weight_decay"] = True
        core.check_group(groups[-1])
    entries: collections.defaultdict[Any, Any] = collections.defaultdict(dict)
    for key, entry in state_dict["state"].items():
        if key in params:
            core.check_entry(params[key], entry)
            entries[params[key]] = dict(entry)
        else:
            entries[key] = entry

    core.replace(entries)
    core.adopt()
    for own, group in zip(optimizer.param_groups, groups, strict=True):
        own.update(group)
    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)


def _saved_groups(optimizer: Optimizer, state_dict: object) -> list[dict[str, Any]]:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise CheckpointError(
            "An optimizer's state dict has the keys 'state' and 'param_groups', and this one has not. "
            "Pass what optimizer.state_dict() returned."
        )
    if (version := state_dict.get(_FORMAT_KEY, 1)) != FORMAT:
        raise CheckpointError(
            f"This state dict is in format {version!r}, and this release reads format {FORMAT}. "
            "Upgrade ts-integrations."
        )
    saved = [len(group["params"]) for group in state_dict["param_groups"]]
    own = [len(group["params"]) for group in optimizer.param_groups]
    if saved != own:
        raise CheckpointError(
            f"The state dict has parameter groups of sizes {saved}, and this optimizer has {own}. "
            "Build the optimizer's groups as they were when it was saved."
        )
    return copy.deepcopy(list(state_dict["param_groups"]))
