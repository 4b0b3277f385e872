"""Learns a model's footprint by running a step on fake tensors, which have shapes and no memory."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import UnsupportedError
from ts_integrations.offload import saved_tensors
from ts_integrations.offload.activations.stash import span_of
from ts_integrations.offload.activations.tape import MIN_BYTES
from ts_integrations.offload.blocks import resolve_blocks
from ts_integrations.offload.calls import BlockCalls
from ts_integrations.offload.layout import Geometry, storage_key
from ts_integrations.offload.loss import ChunkedLoss
from ts_integrations.planning.footprint import Footprint, Life, Passage, Saved
from ts_integrations.runtime.host_memory import round_up

aten = torch.ops.aten
_GRANULE = 512  # Of CUDA's caching allocator.
_MOST_OPS_IN_BLOCK = 20_000
_FORMULAS = {
    **flop_registry,
    # Attention is two products of the queries' size by the keys' length, and five in backward.
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * q.numel() * k.shape[-2],
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda grad, q, k, *_, **__: 10 * q.numel() * k.shape[-2]
    ),
    aten._grouped_mm: lambda left, right, *_, **__: 2 * left.numel() * right.shape[-1],
}


def trace_step(
    model: nn.Module,
    loss: Callable[[nn.Module], torch.Tensor],
    config: OffloadConfig,
    autocast: torch.dtype | None = None,
) -> Footprint:
    """`model` is left as it is, and is best built on the meta device.

    `loss` is given a fake copy of it. It makes a batch on the CPU, and returns what backward starts from.
    """
    blocks = resolve_blocks(model, config.blocks)
    footprint = Footprint.of(model, blocks)
    with FakeTensorMode(allow_non_fake_inputs=True):
        stand_ins = {
            id(tensor): _fake(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())
        }
        model, blocks = copy.deepcopy((model, blocks), stand_ins)
        recorder = _Recorder(model)
        BlockCalls(model, blocks, recorder.forward, recorder.block, in_compiled_code=False)
        if config.chunked_loss:
            ChunkedLoss(model)
        with recorder, _AsOnCuda():
            with torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False):
                result = loss(model)
            # Given a tensor, backward would set the function mode aside. Checkpointing needs it there too.
            torch.autograd.backward(
                [torch.autograd.graph.get_gradient_edge(result)], [torch.ones_like(result)]
            )
    return dataclasses.replace(footprint, passage=recorder.passage)


def _fake(tensor: torch.Tensor) -> torch.Tensor:
    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


class _AsOnCuda(TorchFunctionMode):
    """The fakes are on the CPU, since backward on fake CUDA tensors needs a driver. Dropout differs there."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and len(args) < 5:
            kwargs = {**kwargs, "dropout_p": 0.0}  # CUDA's fused kernels keep no mask.
        elif func is functional.dropout and kwargs["training"] and kwargs["p"] and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # Its mask takes a byte an element.
        return func(*args, **kwargs)


class _Handle:
    """Lives for as long as autograd keeps any view of one allocation."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved


class _Recorder(TorchDispatchMode):
    """Autograd is given no tensor to keep, so each allocation's end shows when all else has let go of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.passage = Passage()
        self._time = itertools.count()
        self._weights = {
            storage_key(tensor) for tensor in itertools.chain(model.parameters(), model.buffers())
        }
        self._casts: set[int] = set()
        self._lives: dict[int, Life] = {}
        self._handles: weakref.WeakValueDictionary[tuple[int, range], _Handle] = weakref.WeakValueDictionary()
        self._block: int | None = None
        self._ops_in_block = self._ended_blocks = 0
        self._unclaimed: list[Saved] = []
        for param in model.parameters():
            if param.requires_grad:
                param.register_post_accumulate_grad_hook(self._take_gradient)

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self._ops_in_block += 1
        if self._block is not None and self._ops_in_block > _MOST_OPS_IN_BLOCK:
            raise UnsupportedError(
                f"One block of this model runs over {_MOST_OPS_IN_BLOCK:,} operations, probably some for "
                "each token, which is too many to trace. Plan a shorter sequence."
            )
        result = (_grouped_mm if func is aten._grouped_mm.default else func)(*args, **(kwargs or {}))
        for tensor in pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "cpu":
                self._see(tensor)
        if (
            func is aten._to_copy.default
            and self._block is not None
            and storage_key(args[0]) in self._weights
        ):
            self._casts.add(storage_key(result))
        if formula := _FORMULAS.get(func.overloadpacket):
            operations = formula(*args, **(kwargs or {}), out_val=result)
            self.passage.computes_in_16_bits |= args[0].itemsize == 2
            if saved_tensors.in_backward():
                self.passage.backward_operations += operations
            else:
                self.passage.forward_operations += operations
        return result

    def forward(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        return saved_tensors.intercept(self._save)

    @contextlib.contextmanager
    def block(self, index: int, inputs: object) -> Iterator[None]:
        if saved_tensors.in_backward():
            yield
            return
        while self._unclaimed:  # What was saved since the last block leaves with this one.
            saved = self._unclaimed.pop()
            saved.block, saved.queued = index, next(self._time)
        self._block, self._ops_in_block = index, 0
        yield
        self._block, self._ended_blocks = None, self._ended_blocks + 1

    def _see(self, tensor: torch.Tensor) -> None:
        key, storage = storage_key(tensor), tensor.untyped_storage()
        if key not in self._lives and key not in self._weights:
            self._lives[key] = life = Life(round_up(storage.nbytes(), _GRANULE), next(self._time))
            self.passage.lives.append(life)
            weakref.finalize(storage, self._release, key).atexit = False

    def _release(self, key: int) -> None:
        self._lives.pop(key).released = next(self._time)
        self._casts.discard(key)

    def _save(self, tensor: torch.Tensor, fallback: saved_tensors.Pack) -> saved_tensors.Saved:
        key, geometry = storage_key(tensor), Geometry.of(tensor)
        if key in self._casts:  # Backward makes it again.
            return functools.partial(_blank, geometry)
        if key not in self._lives or tensor.untyped_storage().nbytes() < MIN_BYTES or not tensor.numel():
            return fallback(tensor)
        life, span = self._lives[key], span_of(tensor)
        handle = self._handles.get((life.born, span))
        if handle is None:
            saved = Saved(life, len(span), self._block, next(self._time))
            self._handles[life.born, span] = handle = _Handle(saved)
            weakref.finalize(handle, lambda: setattr(saved, "dropped", next(self._time))).atexit = False
            if self._block is None:
                self._unclaimed.append(saved)
        self.passage.saves.append(handle.saved)
        self.passage.save_blocks.append(self._ended_blocks)
        return functools.partial(self._use, handle, len(self.passage.saves) - 1, geometry)

    def _use(self, handle: _Handle, position: int, geometry: Geometry) -> torch.Tensor:
        self.passage.uses.append((next(self._time), position))
        tensor = _blank(geometry)
        self._lives[storage_key(tensor)].nbytes = 0  # The replay decides when this memory is there.
        return tensor

    def _take_gradient(self, param: torch.Tensor) -> None:
        assert param.grad is not None
        self.passage.gradients.append((next(self._time), self._lives[storage_key(param.grad)]))
        param.grad = None


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The experts' product. Its fake kernel takes only bfloat16, though the real one takes any dtype."""
    result: torch.Tensor = aten._grouped_mm(left.bfloat16(), right.bfloat16(), *args, **kwargs)
    return result.to(left.dtype)


def _blank(geometry: Geometry) -> torch.Tensor:
    return torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device="cpu")
