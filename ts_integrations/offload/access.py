"""Tells the tensor functions that touch values from those that only touch metadata."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA_METHODS = {
    "__len__",
    "_has_compatible_shallow_copy_type",
    "_is_view",
    "_use_count",
    "dim",
    "element_size",
    "get_device",
    "has_names",
    "is_complex",
    "is_floating_point",
    "is_inference",
    "ndimension",
    "nelement",
    "numel",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "requires_grad_",
    "retain_grad",
    "size",
}


@functools.lru_cache(maxsize=4096)
def is_metadata(func: Callable[..., Any]) -> bool:
    """For a function as ``__torch_function__`` receives it."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "fget", descriptor).__name__ not in _VALUE_ATTRIBUTES
    return name in _METADATA_METHODS


def is_called_to_make_parameter() -> bool:
    """Whether the caller's caller is ``nn.Parameter(p)``, which wants ``p.detach()`` in p's class."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def run_plainly(func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **(kwargs or {}))
