"""Keeps autocast from pinning a 16-bit copy of every weight to the device.

Autocast caches each weight's cast until its region ends, and autograd saves that cast, not the weight.
Inside blocks the cache is off, and a saved cast is made again in backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ts_integrations.offload import saved_tensors
from ts_integrations.offload.layout import Geometry, storage_key

# Functions that autocast runs in 16 bits. A cast made for any other is offloaded like an activation.
_LOW_PRECISION = {
    nn.functional.linear,
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.matmul, torch.mm),
    *(torch.Tensor.matmul, torch.Tensor.__matmul__),
    *(torch.conv1d, torch.conv2d, torch.conv3d),
    *(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
}


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def recast_in_backward() -> contextlib.AbstractContextManager[object]:
    is_needed = torch.is_autocast_enabled("cuda") and torch.is_grad_enabled()
    return _CastWeights() if is_needed else contextlib.nullcontext()


class _CastWeights(TorchFunctionMode):
    """Makes the cast that autocast would, so that it can be recognised when it is saved."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A compiled block decides for itself what it saves.
        if (
            torch.compiler.is_compiling()
            or func not in _LOW_PRECISION
            or not torch.is_autocast_enabled("cuda")
        ):
            return func(*args, **(kwargs or {}))
        dtype = torch.get_autocast_dtype("cuda")
        weights: dict[int, torch.Tensor] = {}

        def cast(arg: Any) -> Any:
            if not _is_weight(arg) or arg.dtype == dtype:
                return arg
            low = arg.to(dtype)
            weights[storage_key(low)] = arg
            return low

        def save(tensor: torch.Tensor, fallback: saved_tensors.Pack) -> saved_tensors.Saved:
            weight = weights.get(storage_key(tensor)) if saved_tensors.is_plain(tensor) else None
            if weight is None:
                return fallback(tensor)
            saved, geometry = fallback(weight), Geometry.of(tensor)
            return lambda: geometry.view(saved().detach().to(dtype))

        args = [cast(arg) for arg in args]
        try:
            with saved_tensors.intercept(save) if weights else contextlib.nullcontext():
                return func(*args, **(kwargs or {}))
        finally:
            weights.clear()


def _is_weight(value: object) -> bool:
    """A parameter, or a slice of one such as an expert's matrix."""
    if not isinstance(value, torch.Tensor) or not value.is_cuda or value.dim() < 2:
        return False
    is_parameter = isinstance(value, nn.Parameter) or isinstance(value._base, nn.Parameter)
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return is_parameter and not is_wrapper and value.dtype in (torch.float32, torch.bfloat16, torch.float16)
