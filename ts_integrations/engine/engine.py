"""Engine: wires the offloaders to one model."""

import contextlib
import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from ts_integrations.config import OffloadConfig
from ts_integrations.engine import preflight
from ts_integrations.engine.governor import Governor
from ts_integrations.engine.offloaders import Offloaders
from ts_integrations.errors import ConfigError, TrainStreamWarning
from ts_integrations.offload import casts, fused_attention, saved_tensors, support
from ts_integrations.offload.activations import DiskDepot, HostDepot, Tape
from ts_integrations.offload.blocks import require_blocks, resolve_blocks
from ts_integrations.offload.calls import BlockCalls, Observer
from ts_integrations.offload.dtensors import is_dtensor
from ts_integrations.offload.loss import ChunkedLoss, find_heads
from ts_integrations.offload.optimizer import convert
from ts_integrations.offload.weights import WeightStreamer
from ts_integrations.planning.placement import share_of
from ts_integrations.runtime.devices import choose_device
from ts_integrations.telemetry.monitor import Monitor
from ts_integrations.telemetry.report import MemoryReport, Parts, measure, summarize
from ts_integrations.telemetry.tokens import TokenCounter

_ATTRIBUTE = "_trainstream_engine"


def engine_of(model: nn.Module) -> "Engine | None":
    engine: Engine | None = vars(model).get(_ATTRIBUTE)
    return engine


class Engine:
    """Lives on its model from `wrap` until `close`. A copy or a pickle of the model has none."""

    def __init__(
        self,
        model: nn.Module,
        config: OffloadConfig,
        optimizers: Sequence[Optimizer],
        replacing: "Engine | None",
    ) -> None:
        """Nothing changes if this refuses. `optimizers` are those that are about to be attached."""
        self.model, self.config = model, config
        self.device = _compute_device(model, config)
        self.blocks = resolve_blocks(model, config.blocks)
        self.offloaders = Offloaders()
        self._governor: Governor | None = None
        self._calls: BlockCalls | None = None
        self._trains = self._has_stepped = False
        self.monitor: Monitor | None = None
        self._is_sharded = any(map(is_dtensor, model.parameters()))
        if self._is_sharded and config.weights not in ("auto", False):
            raise ConfigError(
                f"weights={config.weights} was given, and FSDP2 decides where this model's weights live. "
                "Leave it out. To keep them in host RAM, give fully_shard offload_policy=CPUOffloadPolicy()."
            )
        if config.chunked_loss:
            find_heads(model)
        self.check_fits(optimizers, replacing)
        if replacing is not None:
            replacing._remove_extras()
            replacing._stop()  # Streamed weights work without an engine, and stay where they are.
        if self.device.type == "cuda":
            self._start()
        else:
            self._start_on_cpu()
        self._extras: list[BlockCalls | ChunkedLoss] = []
        self._extras += fused_attention.settle_before_inference(model) if config.overlap else []
        self._extras += [ChunkedLoss(model)] if config.chunked_loss else []
        vars(model)[_ATTRIBUTE] = self

    def check_fits(self, optimizers: Sequence[Optimizer], holder: "Engine | None") -> None:
        """What `holder` has in host memory is already this run's."""
        held = measure(self.model, Parts((), None, None, 0)) if holder is None else holder.report()
        preflight.check_fits(
            self.model, self.blocks, optimizers, self.config, self.device, sum(held["host_bytes"].values())
        )

    def attach(self, optimizer: Optimizer) -> None:
        offloaded = convert(optimizer, self.config)
        offloaded.core.before_update[id(self.model)] = weakref.WeakMethod(self._before_update)
        count, key = weakref.WeakMethod(self.offloaders.host_bytes_beside), id(offloaded)
        offloaded.core.tiers.neighbours[id(self.model)] = lambda: method(key) if (method := count()) else 0
        self.offloaders.optimizers.add(offloaded)
        if self.config.telemetry and self.monitor is None:
            self.start_monitor()

    def start_monitor(self) -> None:
        tokens = TokenCounter(self.model, self.blocks, self._works_between_blocks)
        self.monitor = Monitor(self.config, lambda: self.device, tokens, self.report)

    def announce_backward(self, is_last: bool | None) -> None:
        """Say whether the coming backward is the last before a step. This changes speed, never results."""
        for gradients in self.offloaders.gradients:
            gradients.is_last_backward = is_last

    @contextlib.contextmanager
    def scope(self) -> Iterator[Observer]:
        """Around a forward pass that may call blocks without calling any module that contains them.

        Call what this yields with the pass's output.
        """
        if self._calls is None:
            yield lambda output: None
        else:
            with self._calls.scope(self.model, None, ()) as observe:
                yield observe

    def summary(self) -> str:
        """One line that says what lives where."""
        return summarize(self.model, self.config, self.device, self._parts())

    def report(self) -> MemoryReport:
        return measure(self.model, self._parts())

    def close(self, device: torch.device | None = None) -> None:
        """Take every hook off the model and leave its weights on `device`, by default where it computes.

        Optimizers keep their state on the host, where it can still be saved.
        """
        for core in self.offloaders.cores:
            core.detach()
        if self.offloaders.weights is not None:
            self.offloaders.weights.release(device)
        self._remove_extras()
        self._stop()
        vars(self.model).pop(_ATTRIBUTE, None)
        if device is not None:
            self.model.to(device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    @property
    def _works_between_blocks(self) -> bool:
        """If so, ``torch.compile`` has to break its graph there."""
        if self.device.type != "cuda":
            return self.offloaders.activations is not None
        return bool(self.blocks and (self.config.activations or self.config.weights))

    def _parts(self) -> Parts:
        offloaders = self.offloaders
        return Parts(offloaders.cores, offloaders.activations, offloaders.weights, len(self.blocks))

    def _start(self) -> None:
        config, offloaders = self.config, self.offloaders
        for name in ("activations", "weights"):
            if getattr(config, name) not in ("auto", False):
                require_blocks(self.blocks, f"{name}={getattr(config, name)}")
        if config.device is None and not self._is_sharded:
            # Whatever the user has left on the CPU stays there.
            self.blocks = [block for block in self.blocks if all(p.is_cuda for p in block.parameters())]
        if self.blocks and config.activations:
            share = True if config.activations == "auto" else config.activations
            offloaders.activations = Tape(HostDepot(self.device), share_of(share, len(self.blocks)))
        offloaders.weights = WeightStreamer(self.model, self.blocks, self.device)
        self._governor = Governor(config, self.device, offloaders, list(self.model.parameters()))
        try:
            self._governor.start()
        except BaseException:
            self._stop()
            raise
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        is_elsewhere = not self._is_sharded and any(tensor.device != self.device for tensor in tensors)
        if config.device is not None and is_elsewhere:
            self.model.to(self.device)  # Streamed weights already count as being there.
        # Without blocks, the model itself is what the governor measures.
        blocks = self.blocks or [self.model]
        self._calls = BlockCalls(self.model, blocks, self._forward, self._block, self._works_between_blocks)

    def _start_on_cpu(self) -> None:
        config = self.config
        if config.device is not None:
            self.model.to(self.device)
        if config.offload_dir is None or config.activations == "auto" or not config.activations:
            return
        require_blocks(self.blocks, f"activations={config.activations}")
        tape = Tape(DiskDepot(config.offload_dir), share_of(config.activations, len(self.blocks)))
        self.offloaders.activations = tape
        self._calls = BlockCalls(
            self.model, self.blocks, tape.forward, lambda index, inputs: tape.block(index)
        )

    def _stop(self) -> None:
        if self._calls is not None:
            self._calls.remove()
        if self._governor is not None:
            self._governor.stop()
        if self.offloaders.weights is not None:
            self.offloaders.weights.evict()
        self._calls = self._governor = self.offloaders.weights = self.offloaders.activations = None

    def _remove_extras(self) -> None:
        if self.monitor is not None:
            self.monitor.close()
        while self._extras:
            self._extras.pop().remove()

    def _warn_of_idle_options(self) -> None:
        config, calls = self.config, self._calls
        if self.blocks and calls is not None and calls.saw_forward and not calls.saw_block:
            problem = (
                f"No {type(self.blocks[0]).__name__} was called in the first step, so activations stay where "
                "they are and device_memory is not kept to. Call blocks as block(x), not block.forward(x), "
                "or name the layers that do run with blocks=."
            )
        elif (
            calls is None
            and config.device is None
            and torch.cuda.is_available()
            and (config.device_memory or {config.weights, config.activations} - {"auto", False})
        ):
            problem = (
                "The model is training on the CPU, where activations, weights and device_memory do nothing. "
                "Pass device='cuda' to use the GPU, or device='cpu' if this is meant."
            )
        else:
            return
        warnings.warn(problem, TrainStreamWarning, stacklevel=2)

    def _before_update(self) -> None:
        if engine_of(self.model) is not self:
            return
        if self._governor is None and (device := support.cuda_device(self.model.parameters())) is not None:
            self.device = device  # The model was moved after it was wrapped.
            self._stop()
            self._start()
        if self.monitor is not None:
            self.monitor.step()
        if not self._has_stepped:
            self._has_stepped = True
            self._warn_of_idle_options()
        if self.offloaders.activations is not None:
            self.offloaders.activations.drain()
        if self._governor is not None:
            self._governor.before_update()

    @contextlib.contextmanager
    def _forward(self, module: nn.Module) -> Iterator[Observer]:
        weights, activations = self.offloaders.weights, self.offloaders.activations
        # A reentrant checkpoint around the whole call turns gradients off.
        self._trains = torch.is_grad_enabled() or (module is not self.model and module.training)
        if weights is not None and module not in self.blocks:
            weights.prepare()
        try:
            with contextlib.nullcontext() if activations is None else activations.forward(module):
                yield functools.partial(self._observe, "after_forward")
        except BaseException:
            if self._governor is not None:
                self._governor.abandon_pass()
            raise

    @contextlib.contextmanager
    def _block(self, index: int, inputs: object) -> Iterator[Observer]:
        weights, activations = self.offloaders.weights, self.offloaders.activations
        if self._governor is not None and not saved_tensors.in_backward():
            leaves = enumerate(pytree.tree_leaves(inputs))
            sizes = {(index, i): leaf.numel() or 1 for i, leaf in leaves if isinstance(leaf, torch.Tensor)}
            self._governor.before_block(index, sizes, self._trains)
        with contextlib.ExitStack() as stack:
            if self.blocks:
                stack.enter_context(casts.uncached())  # Under every option, so that none changes a bit.
            if activations is not None:
                stack.enter_context(activations.block(index))
            if weights is not None and self.blocks and self.config.weights:
                stack.enter_context(weights.running(index))
            if activations is not None or (self.blocks and self.config.weights):
                stack.enter_context(casts.recast_in_backward())
            yield functools.partial(self._observe, "after_block")

    def _observe(self, event: str, output: object) -> None:
        if self._governor is not None and self._governor.meter is not None:
            getattr(self._governor.meter, event)(output)


def _compute_device(model: nn.Module, config: OffloadConfig) -> torch.device:
    current = support.cuda_device(model.parameters())
    meshes = (param.device_mesh for param in model.parameters() if is_dtensor(param))  # type: ignore[attr-defined]
    if current is None and any(mesh.device_type == "cuda" for mesh in meshes):  # FSDP2's own CPU offload.
        current = torch.device("cuda", torch.cuda.current_device())
    if config.device is None:
        return current or torch.device("cpu")
    return current if current and config.device == torch.device("cuda") else choose_device(config.device)
