"""``trainstream plan``: its arguments, and the machine that it plans for."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable
from typing import Any, get_type_hints

import click
import torch

from ts_integrations.cli import plan_output
from ts_integrations.cli.models import Recipe, footprint_of
from ts_integrations.config import OffloadConfig, values
from ts_integrations.errors import ConfigError, UnsupportedError
from ts_integrations.planning import planner
from ts_integrations.planning.footprint import Workload
from ts_integrations.planning.hardware import Hardware
from ts_integrations.planning.profile import profile_hardware, survey

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
_OPTIONS = [field.name for field in dataclasses.fields(OffloadConfig)]
_HELP = {
    "device_memory": "Of one GPU, such as 24GiB. By default this machine's, which may be no GPU at all.",
    "host_memory": "The host's RAM, such as 128GiB. By default, what is free here.",
}
_RAM_SHARE = 0.9  # What state may fill it up to, where the rest spills. The process needs some too.


def _normal(word: str) -> str:
    return word.replace("_", "-").lower()


_SWITCHES = [f"--{_normal(name)}" for name, kind in get_type_hints(OffloadConfig).items() if kind is bool]


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A switch takes ``true`` or ``false`` as every option does, or stands alone, even before MODEL."""
        args = [
            f"{word}=true" if _normal(word) in _SWITCHES and not values.is_switch(following) else word
            for word, following in itertools.pairwise([*args, ""])
        ]
        return super().parse_args(ctx, args)


def _offload_options(command: Callable[..., int]) -> Callable[..., int]:
    for name in reversed(_OPTIONS):
        text = _HELP.get(name, f"The option {name}.")
        command = click.option(f"--{_normal(name)}", metavar="VALUE", help=text)(command)
    return command


@click.command(cls=_Command, context_settings={"token_normalize_func": _normal})
@click.argument("model")
@click.option("--batch-size", type=click.IntRange(1), default=1, show_default=True, help="On one GPU.")
@click.option(
    "--seq-len", type=click.IntRange(1), help="By default 2048, or the model's limit if that is less."
)
@click.option("--accumulation", type=click.IntRange(1, 1 << 20), default=1, help="Batches in a step.")
@click.option("--gpus", type=click.IntRange(1, 64), default=1, help="DDP ranks on one host.")
@click.option("--nodes", type=click.IntRange(1, 1 << 16), default=1, help="Hosts, each with --gpus ranks.")
@click.option("--dtype", type=click.Choice(list(_DTYPES)), help="Of the weights. By default, the config's.")
@click.option("--mixed-precision", type=click.Choice(["no", *list(_DTYPES)[2:]]), help="Autocast.")
@click.option("--lora-rank", type=click.IntRange(1, 1 << 16), help="Train PEFT's LoRA adapters only.")
@click.option("--lora-targets", default="all-linear", show_default=True, help="Names, such as q_proj,v_proj.")
@click.option("--gradient-checkpointing", is_flag=True, help="Recompute each block in backward.")
@_offload_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(as_json: bool, accumulation: int, gpus: int, nodes: int, **given: Any) -> int:
    """Say whether MODEL will train with AdamW, and where its bytes go.

    MODEL is a Hub id or a folder. Only its config is read, and no GPU is needed. The exit code is 0 if it
    fits, 1 if it does not, and 2 for bad input.
    """
    options = {name: value for name in _OPTIONS if (value := given.pop(name)) is not None}
    workload = Workload(accumulation, gpus, nodes)
    asked = OffloadConfig(**options)
    hardware, is_measured = _machine(asked, gpus)
    config = asked.replace(device=None, host_memory=None)
    given |= {name: _DTYPES.get(given[name]) for name in ("dtype", "mixed_precision")}
    footprint, recipe = footprint_of(Recipe(**given), config)
    result = planner.plan(footprint, workload, hardware, config)
    if result.fits and config.offload_dir is not None and asked.host_memory is not None:
        config = config.replace(host_memory=_host_budget(result, asked.host_memory, gpus))
        result = planner.plan(footprint, workload, hardware, config)
    if "device" in [shortfall.tier for shortfall in result.shortfalls] and not config.chunked_loss:
        chunked = config.replace(chunked_loss=True)  # The one option that needs a trace of its own.
        with contextlib.suppress(UnsupportedError):
            if planner.plan(footprint_of(recipe, chunked)[0], workload, hardware, chunked).fits:
                result.remedies.insert(0, {"chunked_loss": True})
    answer = plan_output.Answer(recipe, footprint, workload, hardware, config, result, is_measured)
    if as_json:
        click.echo(json.dumps(plan_output.as_json(answer), indent=2))
    else:
        plan_output.show(answer)
    return 0 if result.fits else 1


def _machine(config: OffloadConfig, gpus: int) -> tuple[Hardware, bool]:
    """The hardware, and whether its rates are measured."""
    wants_cpu = config.device is not None and config.device.type == "cpu"
    if config.device_memory is None or wants_cpu:
        hardware = profile_hardware(config.offload_dir, device=config.device)
        if gpus > 1 and not hardware.has_gpu:
            raise ConfigError("--gpus needs --device-memory, since this machine's GPU is absent or unused.")
    else:  # This may be another machine, whose folder is not here.
        folder = (
            config.offload_dir if config.offload_dir is not None and config.offload_dir.is_dir() else None
        )
        hardware = dataclasses.replace(survey(torch.device("cpu"), folder), device="a GPU")
        hardware = dataclasses.replace(hardware, device_memory=config.device_memory)
    hardware = dataclasses.replace(hardware, host_memory=config.host_memory or hardware.host_memory)
    return hardware, hardware.device != "a GPU"


def _host_budget(all_spilled: planner.Plan, ram: int, gpus: int) -> int | None:
    """A ``host_memory`` that gives state the RAM which is still free when all of it is on disk."""
    host = all_spilled.host
    room = int(_RAM_SHARE * ram) - sum(host.values())
    # What the option covers beside state.
    covered = sum(host.values()) - host["buffers"] if all_spilled.device else 0
    return (room + covered) // gpus >> 20 << 20 if room >= gpus << 20 else None
