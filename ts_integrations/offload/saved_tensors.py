"""A chain of handlers for the tensors that autograd saves for backward.

Only the innermost of torch's saved-tensor hooks runs. Here each handler takes the tensors that it knows
and passes the rest outwards, to other packages' hooks too.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ts_integrations.offload import compiler
from ts_integrations.offload.layout import Geometry

Saved = Callable[[], torch.Tensor]
"""Gives the tensor back. The autograd graph owns it, since some are never called."""
Pack = Callable[[torch.Tensor], Saved]
Handler = Callable[[torch.Tensor, Pack], Saved]


@dataclasses.dataclass(frozen=True)
class _Chain:
    pack: Pack
    handlers: tuple[Handler, ...]
    ends_in_foreign_hooks: bool

    @compiler.eager
    def __call__(self, tensor: torch.Tensor) -> Saved:
        return self.pack(tensor)


@compiler.eager
def _unpack(saved: Saved) -> torch.Tensor:
    return saved()


@contextlib.contextmanager
def intercept(handler: Handler, *, beside_foreign_hooks: bool = True) -> Iterator[None]:
    """Give `handler` the first look at what is saved, unless checkpointing is discarding it anyway."""
    outer = _current_chain()
    if (
        outer is None
        or handler in outer.handlers
        or (outer.ends_in_foreign_hooks and not beside_foreign_hooks)
    ):
        yield
        return
    chain = _Chain(lambda t: handler(t, outer.pack), (*outer.handlers, handler), outer.ends_in_foreign_hooks)
    with torch.autograd.graph.saved_tensors_hooks(chain, _unpack):
        yield


def _current_chain() -> _Chain | None:
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return None  # torch.func forbids hooks.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return _Chain(_keep, (), False)
    pack, unpack = hooks
    if isinstance(pack, _Chain):
        return pack
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
        return None
    return _Chain(lambda tensor: functools.partial(unpack, pack(tensor)), (), True)


def _keep(tensor: torch.Tensor) -> Saved:
    kept = tensor.detach()  # An op's own output would form a cycle with its node.
    version = kept._version

    def unpack() -> torch.Tensor:
        check_version(kept, kept._version, version)
        return kept

    return unpack


def check_version(tensor: torch.Tensor | Geometry, version: int, expected: int) -> None:
    """Hooks turn off autograd's own check, whose wording people search for."""
    if version != expected:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: "
            f"a {tensor.dtype} tensor of shape {list(tensor.shape)} is at version {version}; "
            f"expected version {expected} instead. Clone it before changing it."
        )


def is_plain(tensor: torch.Tensor, *other_types: type) -> bool:
    """Whether a storage and a geometry say all there is to say about it."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter, *other_types)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and not tensor._is_zerotensor()
    )


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
