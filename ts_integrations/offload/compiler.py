"""What this package asks of ``torch.compile``. Dynamo takes a second to import, so only on demand."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch._compile import _disable_dynamo

_Function = TypeVar("_Function", bound=Callable[..., Any])


def eager(function: _Function) -> _Function:
    """Keep the compiler out of a function and all that it calls."""
    return _disable_dynamo(function)  # type: ignore[return-value]


def has_compiled_code() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and frames.FRAME_COUNTER > 0


def before_compiling(callback: Callable[[Any], None]) -> None:
    """``torch.compiler.reset`` forgets callbacks, so call this whenever one is needed."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def never_trace(tensor_class: type) -> None:
    """Break the graph wherever compiled code uses such a tensor."""
    import torch._dynamo

    torch._dynamo.config.nontraceable_tensor_subclasses.add(tensor_class)
