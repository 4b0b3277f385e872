"""The real tensor that takes a streamed parameter's place in its module during the block's forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ts_integrations.offload.layout import Layout, storage_key
from ts_integrations.offload.weights import parameter
from ts_integrations.offload.weights.home import WeightHome

_LENDER = "_trainstream_lender"
_EDITED = "_trainstream_edited"


def _on_parameter(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(vars(self)[_LENDER], name)(*args)


class LiveWeight(torch.Tensor):
    """Memory that any kernel can read. Its gradient and hooks are the parameter's."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_param = True  # For isinstance(weight, nn.Parameter).

    register_hook = _on_parameter("register_hook")
    register_post_accumulate_grad_hook = _on_parameter("register_post_accumulate_grad_hook")

    @property
    def grad(self) -> torch.Tensor | None:
        return vars(self)[_LENDER].grad  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        vars(self)[_LENDER].grad = value

    @property
    def data(self) -> torch.Tensor:
        vars(self)[_EDITED] = True  # No version counter sees a write through .data.
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]


class _ReturnedWeight(torch.Tensor):
    """A reference that outlived its block. Its own memory is stale, so every use goes to the parameter."""

    _is_param = True

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = pytree.tree_map_only(cls, lambda weight: vars(weight)[_LENDER], (args, kwargs or {}))
        return func(*args, **kwargs)


class Loan:
    def __init__(self, block: int, param: nn.Parameter, home: WeightHome) -> None:
        self.block, self.param, self.home = block, param, home
        self.live: Any = parameter.attach(param, home.layout.unflatten(home.load()).detach())
        self.live.__class__ = LiveWeight
        vars(self.live).update(vars(param), **{_LENDER: param})
        self.key, self._version = storage_key(self.live), self.live._version
        self._storage = self.live.untyped_storage()  # Keeps `key` taken if forward assigns to .data.

    def settle(self) -> None:
        """Give the parameter whatever forward has done to the weight."""
        live, layout = self.live, self.home.layout
        if storage_key(live) != self.key or Layout.of(live) != layout:
            self.param.data = live.detach()
        elif vars(live).get(_EDITED) or live._version != self._version:
            self.home.store(layout.flatten(live))
        vars(self.param).update({k: v for k, v in vars(live).items() if not k.startswith("_trainstream")})
        live.__class__ = _ReturnedWeight
