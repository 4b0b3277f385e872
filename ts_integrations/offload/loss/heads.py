"""ChunkedLoss: makes a language model's head defer its logits whenever the model is given labels."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ts_integrations.errors import TrainStreamWarning, UnsupportedError
from ts_integrations.offload import compiler
from ts_integrations.offload.blocks import ancestors
from ts_integrations.offload.calls import around_calls
from ts_integrations.offload.loss.deferred import DeferredLogits
from ts_integrations.offload.loss.projection import Projection


def causal_lms(model: nn.Module) -> list[Any]:
    """Those of transformers, anywhere in `model`."""
    return [m for m in model.modules() if _is_causal_lm(m) and m.get_output_embeddings() is not None]  # type: ignore[operator]


def find_heads(model: nn.Module) -> list[nn.Linear]:
    """Raises unless there is one, and all can be deferred."""
    heads = _heads_of(causal_lms(model))
    if not heads:
        raise UnsupportedError(
            f"chunked_loss works on the causal language models of transformers, and this "
            f"{type(model).__name__} holds none. Set chunked_loss=False."
        )
    return heads


def _heads_of(models: list[Any]) -> list[nn.Linear]:
    heads = {model.get_output_embeddings(): type(model).__name__ for model in models}
    for head, owner in heads.items():
        if type(head) is not nn.Linear or "forward" in vars(head):
            raise UnsupportedError(
                f"chunked_loss needs an unpatched nn.Linear head, and {owner}'s is a {type(head).__module__}."
                f"{type(head).__name__}. Keep adapters and quantisation off it, or set chunked_loss=False."
            )
    return list(heads)


class ChunkedLoss:
    """Watches every module above a head, since PEFT calls the language model's ``forward`` directly."""

    def __init__(self, model: nn.Module) -> None:
        self._models, heads = causal_lms(model), find_heads(model)
        self._projections: list[Projection] | None = None
        self._has_warned = False
        self._calls = [
            around_calls(module, self._around_model, in_compiled_code=True)
            for module in ancestors(model, list(heads))
        ]
        self._calls += [around_calls(head, self._around_head) for head in heads]

    def remove(self) -> None:
        while self._calls:
            self._calls.pop().remove()

    @contextlib.contextmanager
    def _around_model(self, inputs: Any) -> Iterator[None]:
        has_labels = any(inputs[1].get(name) is not None for name in ("labels", "shift_labels"))
        if not has_labels or self._projections is not None:
            yield
            return
        heads = _heads_of(self._models)  # Resizing the vocabulary replaces them.
        projections: list[Projection] = []
        self._projections = projections
        try:
            for head in heads:
                vars(head)["forward"] = functools.partial(self._defer, head)
            yield
        finally:
            self._projections = None
            for head in heads:
                vars(head).pop("forward", None)
            for projection in projections:
                projection.is_in_forward = False

    def _around_head(self, inputs: object) -> contextlib.nullcontext[None]:
        if self._projections is None and torch.is_grad_enabled() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "chunked_loss does nothing in this forward pass, since the model was not given labels=. "
                "Let the model compute the loss, or set chunked_loss=False.",
                TrainStreamWarning,
                stacklevel=2,
            )
        return contextlib.nullcontext()

    @compiler.eager
    def _defer(self, head: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
        assert self._projections is not None
        self._projections.append(projection := Projection.of(head, hidden.device))
        return DeferredLogits.of(projection, hidden, projection.dtype)


def _is_causal_lm(module: nn.Module) -> bool:
    """By name, since the core imports no framework."""
    classes = type(module).__mro__
    is_pretrained = any(cls.__name__ == "PreTrainedModel" for cls in classes)
    is_encoder_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
    return is_pretrained and not is_encoder_decoder and any(c.__name__ == "GenerationMixin" for c in classes)
