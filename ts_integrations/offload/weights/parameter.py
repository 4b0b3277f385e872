"""A streamed weight's parameter, which keeps its identity, hooks and gradient while its value is away."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ts_integrations.errors import UnsupportedError
from ts_integrations.offload import access, compiler, pending
from ts_integrations.offload.layout import Layout
from ts_integrations.offload.standin import StandIn
from ts_integrations.offload.weights.home import WeightHome

aten = torch.ops.aten

_HOME = "_trainstream_home"
_SELF_VIEWS = (torch.Tensor.view_as, torch.Tensor.expand_as)


def home_of(param: torch.Tensor) -> WeightHome | None:
    return vars(param)[_HOME] if type(param) is StreamedParameter else None


def layout_of(param: torch.Tensor) -> Layout:
    home = home_of(param)
    return Layout.of(param) if home is None else home.layout


def stream(param: nn.Parameter, value: torch.Tensor, device: torch.device) -> None:
    """Move `value` to the host as the parameter's weight, and make the parameter appear to be on `device`."""
    pending.settle(param)
    compiler.never_trace(StreamedParameter)  # Compiled code would read the placeholder.
    home = WeightHome(value.materialize() if isinstance(value, StandIn) else value, device)
    with torch.inference_mode(False):
        # Code that bypasses Python, and heeds strides, finds NaN here and not a stale weight.
        placeholder = torch.full((), torch.nan, dtype=value.dtype, device=device).expand(value.shape)
    _become(param, StreamedParameter, placeholder)
    vars(param)[_HOME] = home


def unstream(param: nn.Parameter, device: torch.device | None = None) -> None:
    """Make it an ordinary parameter again, on its own device or on the CPU."""
    if (home := home_of(param)) is not None:
        with torch.inference_mode(False):
            flat = home.settled().clone() if device is not None and device.type == "cpu" else home.move_in()
            _become(param, nn.Parameter, home.layout.unflatten(flat).detach())
    elif type(param) is ParkedParameter:
        _become(param, nn.Parameter, param.data)


def refuse_transforms() -> None:
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError("torch.func cannot transform a model whose weights stream. Set weights=False.")


def attach(param: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`value` as a tensor whose gradient goes to `param`."""
    refuse_transforms()
    if not (param.requires_grad and torch.is_grad_enabled()):
        return value.requires_grad_(param.requires_grad)  # Some ops choose their kernel by this flag.
    attached: torch.Tensor = _Attach.apply(param, lambda: value)  # type: ignore[no-untyped-call]
    # Run as soon as the gradient is ready, like AccumulateGrad, so that it leaves at once.
    attached.grad_fn._set_sequence_nr(2**64 - 2)  # type: ignore[union-attr]
    return attached


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: torch.Tensor, value: Callable[[], torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return value()  # Were it an input, autograd would forbid in-place edits of the result.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def _become(param: nn.Parameter, kind: type[nn.Parameter], data: torch.Tensor) -> None:
    param.__class__ = nn.Parameter
    param.data = data
    param.__class__ = kind
    vars(param).pop(_HOME, None)


class WeightStandIn(StandIn):
    backing: WeightHome

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Saving and loading copy between this and the CPU, which needs no trip to the device."""
        kwargs = kwargs or {}
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return func(args[0].on_host(), **{**kwargs, "non_blocking": False})
        if func is aten.copy_.default and isinstance(args[0], cls) and args[1].is_cpu:
            args[0].on_host().copy_(args[1])
            args[0].backing.evict()
            return args[0]
        return super().__torch_dispatch__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.on_host().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        """A copy of the model's ``state_dict`` need not fit the device either."""
        return WeightStandIn(WeightHome(self.on_host(), self.device))

    def on_host(self) -> torch.Tensor:
        """This view of the host memory itself."""
        return self.view_of(self.backing.settled())

    # This is a host address. A kernel can read through it only where the driver has pinned and mapped it.
    def data_ptr(self) -> int:
        return self.on_host().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.on_host().untyped_storage()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not (isinstance(value, StandIn) and value.backing is self.backing):
            raise UnsupportedError(
                "This tensor is an alias of a streamed weight, and cannot be pointed at other memory. "
                "Make it with .clone(), or write to it with .copy_()."
            )


class StreamedParameter(nn.Parameter):
    """Every op sees a stand-in in its place, so the weight is right wherever it is read or written.

    Inside its block's forward, the streamer puts a real, prefetched tensor in the module instead.
    """

    @classmethod
    @compiler.eager
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if access.is_metadata(func) or func is torch.autograd.backward:
            return access.run_plainly(func, args, kwargs)
        if func is torch.autograd.grad:
            return _autograd_grad(*args, **(kwargs or {}))
        if func in _SELF_VIEWS and len(args) == 2 and args[0] is args[1]:
            return attach(args[0], args[0].data)  # People take the next node for the gradient's accumulator.
        swapped: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

        def swap(param: StreamedParameter) -> torch.Tensor:
            standin = attach(param, param.data)
            swapped[id(standin)] = param, standin, standin._version
            return standin

        args, kwargs = pytree.tree_map_only(StreamedParameter, swap, (args, kwargs or {}))
        if not swapped:
            raise UnsupportedError(f"{func} was given a streamed weight inside a container. Pass a list.")
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], StandIn) and getattr(torch.Tensor, name, None) is func:
            func = getattr(WeightStandIn, name)  # It overrides the methods that would read storage.
        result = func(*args, **kwargs)
        for param, standin, version in swapped.values():
            if standin._version != version:
                torch.autograd.graph.increment_version(param)
        return swapped[id(result)][0] if id(result) in swapped else result

    @property
    def data(self) -> WeightStandIn:
        with torch.inference_mode(False):
            return WeightStandIn(vars(self)[_HOME])

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        home = vars(self)[_HOME]
        if value is self or (isinstance(value, StandIn) and value.backing is home and value.geometry is None):
            return
        if value.is_cuda:
            stream(self, value.detach(), value.device)  # A new home: aliases keep the old value, as in stock.
        else:
            _become(self, ParkedParameter if value.is_cpu else nn.Parameter, value)

    def detach(self) -> torch.Tensor:
        if access.is_called_to_make_parameter():
            raise UnsupportedError(
                "A streamed weight has no device memory for another parameter to share. Pass its .clone()."
            )
        return torch.Tensor.detach(self)

    def __deepcopy__(self, memo: dict[int, object]) -> nn.Parameter:
        """The copy streams too, one weight at a time until it is wrapped."""
        value = self.data.on_host()
        memo[id(self)] = copy = nn.Parameter(value, self.requires_grad)
        stream(copy, value, self.device)
        return copy

    def __reduce_ex__(self, protocol: object) -> Any:
        return nn.Parameter(self.data.on_host(), self.requires_grad).__reduce_ex__(protocol)


class ParkedParameter(nn.Parameter):
    """A streamed weight that was moved to the CPU. It streams again when it is moved back."""

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.is_cuda:
            stream(self, value.detach(), value.device)
        else:
            _become(self, ParkedParameter, value)


def _autograd_grad(outputs: Any, inputs: Sequence[Any], **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
    """Differentiate by each parameter's place in the graph, where a stand-in would be unused."""
    with torch._C.DisableTorchFunctionSubclass():
        edges = [torch.autograd.graph.get_gradient_edge(t) if home_of(t) is not None else t for t in inputs]
    materialize = kwargs.pop("materialize_grads", False)
    grads = torch.autograd.grad(outputs, edges, **kwargs)
    return tuple(
        torch.zeros_like(t) if materialize and g is None else g for t, g in zip(inputs, grads, strict=True)
    )
