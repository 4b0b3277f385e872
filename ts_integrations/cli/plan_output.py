"""A plan, for people and as JSON."""

import dataclasses
import json
import shlex
from typing import Any, NamedTuple

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from ts_integrations.cli.models import Recipe
from ts_integrations.cli.tables import print_table
from ts_integrations.config import OffloadConfig, format_bytes
from ts_integrations.planning import bottlenecks
from ts_integrations.planning.footprint import Footprint, Workload
from ts_integrations.planning.hardware import Hardware
from ts_integrations.planning.planner import Plan, spell, spell_value
from ts_integrations.planning.timing import MATMUL_SHARE, Estimate

_BAR_WIDTH = 30


class Answer(NamedTuple):
    recipe: Recipe
    footprint: Footprint
    workload: Workload
    hardware: Hardware
    config: OffloadConfig
    plan: Plan
    is_measured: bool
    """Whether the hardware's rates are."""

    @property
    def tiers(self) -> dict[str, tuple[dict[str, int], int | None]]:
        """Each one's bytes by kind, and its capacity."""
        plan, hardware = self.plan, self.hardware
        return {
            "device": (plan.device, hardware.device_memory),
            "host": (plan.host, hardware.host_memory),
            "disk": (plan.disk, hardware.disk_space),
        }


def as_json(answer: Answer) -> dict[str, Any]:
    plan, weights, estimate = answer.plan, answer.footprint.weights, answer.plan.estimate
    recipe = {name: _plain(value) for name, value in dataclasses.asdict(answer.recipe).items()}
    return {
        "fits": plan.fits,
        **recipe,
        "accumulation": answer.workload.accumulation,
        "gpus": answer.workload.ranks,
        "nodes": answer.workload.nodes,
        "parameters": sum(weight.numel for weight in weights),
        "trained_parameters": sum(weight.numel for weight in weights if weight.trains),
        "options": answer.config.to_dict(),
        **{
            f"{tier}_bytes": {**kinds, "total": sum(kinds.values()), "available": capacity}
            for tier, (kinds, capacity) in answer.tiers.items()
        },
        "traffic_bytes": plan.traffic._asdict(),
        "blocks": answer.footprint.blocks,
        "resident_blocks": plan.placement.resident_blocks,
        "shortfalls": [
            {"tier": s.tier, "needed_bytes": s.needed, "available_bytes": s.available}
            for s in plan.shortfalls
        ],
        "remedies": plan.remedies,
        "estimate": estimate
        and {
            "step_seconds": estimate.seconds,
            "seconds_alone": estimate.parts,
            "bottleneck": estimate.bottleneck,
            "rates": dataclasses.asdict(answer.hardware.rates),
            "rates_are_measured": answer.is_measured,
        },
        "switches": _switches(answer.config),
    }


def show(answer: Answer) -> None:
    console, plan = Console(markup=False, highlight=False, emoji=False), answer.plan

    def say(text: str = "", style: str | None = None) -> None:
        console.print(text, style=style, soft_wrap=True)

    say(_heading(answer), "bold")
    if not answer.hardware.has_gpu:
        say("This plan is for the CPU. To plan for a GPU, give --device-memory.")
    say()
    print_table(console, _table(answer))
    say()
    if not plan.fits:
        say(f"It does not fit: it {'. It also '.join(map(str, plan.shortfalls))}.", "bold red")
        for options in plan.remedies:
            flags = " ".join(
                f"--{name.replace('_', '-')} {spell_value(name, options[name])}" for name in options
            )
            say(f"It fits with {flags}{' (lossy)' if 'state_dtype' in options else ''}")
        if not plan.remedies:
            say("No change of offloading options makes it fit.")
        say(f"To shrink it, try {_hints(answer)}.")
        return
    streamed = answer.footprint.blocks - plan.placement.resident_blocks
    detail = f" {streamed} of {answer.footprint.blocks} blocks stream their weights."
    say("It fits." + (detail if answer.hardware.has_gpu else ""), "bold green")
    if answer.hardware.has_gpu and (plan.host["weights"] or plan.host["activations"]):
        say("Host RAM peaks in the first step, which offloads all that it can while it is measured.")
    if plan.traffic.network:
        down, up, network = map(format_bytes, plan.traffic)
        say(f"In a step, each rank downloads {down}, uploads {up} and sends {network} to other ranks.")
    if plan.estimate is not None:
        say()
        for line in _timing(answer, plan.estimate):
            say(line)
    say()
    for framework, line in _switches(answer.config).items():
        say(f"{framework:<14}{line}")


def _plain(value: object) -> object:
    return value if isinstance(value, int | str | None) else str(value).removeprefix("torch.")


def _count(number: float) -> str:
    return f"{number / 1e9:.2f}B" if number >= 1e9 else f"{number / 1e6:.1f}M"


def _heading(answer: Answer) -> str:
    recipe, weights, (batches, ranks, nodes) = answer.recipe, answer.footprint.weights, answer.workload
    facts = [f"{_count(sum(weight.numel for weight in weights))} {_plain(recipe.dtype)} parameters"]
    if recipe.lora_rank is not None:
        facts.append(f"{_count(sum(weight.numel for weight in weights if weight.trains))} trained")
    size = (
        f"{recipe.batch_size} x {recipe.seq_len} tokens" if recipe.seq_len else f"{recipe.batch_size} images"
    )
    facts.append(f"batches of {size}")
    extras = {
        f"{batches} batches a step": batches > 1,
        f"{ranks} GPUs": ranks > 1,
        f"on each of {nodes} hosts": nodes > 1,
        f"{_plain(recipe.mixed_precision)} autocast": recipe.mixed_precision is not None,
        "gradient checkpointing": recipe.gradient_checkpointing,
    }
    facts += [extra for extra in extras if extras[extra]]
    return f"{recipe.model}: {', '.join(facts)}"


def _table(answer: Answer) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    for justify in ("left", "right", "left", "left"):
        table.add_column(justify=justify, no_wrap=True)
    titles = {
        "device": "Each GPU" if answer.workload.ranks > 1 else "GPU",
        "host": "Each host" if answer.workload.nodes > 1 else "Host RAM",
        "disk": "Disk",
    }
    for tier, (kinds, capacity) in answer.tiers.items():
        if total := sum(kinds.values()):
            scale, is_over = max(total, capacity or 0), capacity is not None and total > capacity
            limit = "" if capacity is None else f"of {format_bytes(capacity)}"
            bar = Bar(scale, 0, total, width=_BAR_WIDTH, color="red" if is_over else "green")
            table.add_row(titles[tier], format_bytes(total), bar, limit, style="bold")
            start = 0
            for kind, nbytes in kinds.items():
                if nbytes:
                    bar = Bar(scale, start, start + nbytes, width=_BAR_WIDTH, color="blue")
                    table.add_row(f"  {kind}", format_bytes(nbytes), bar, "")
                    start += nbytes
    return table


def _timing(answer: Answer, estimate: Estimate) -> list[str]:
    rates, passage = answer.hardware.rates, answer.footprint.passage
    matmul = rates.matmul(passage is not None and passage.computes_in_16_bits)
    assumed = [f"{MATMUL_SHARE:.0%} of {matmul / 1e12:.3g} TFLOP/s", f"{_count(rates.update)} updates/s"]
    if "copies" in estimate.parts and rates.upload:
        assumed.append(f"a link of {rates.upload / 1e9:.3g} GB/s")
    if "disk" in estimate.parts and rates.disk_read and rates.disk_write:
        assumed.append(
            f"disk reads of {rates.disk_read / 1e9:.2g} and writes of {rates.disk_write / 1e9:.2g} GB/s"
        )
    parts = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in estimate.parts.items())
    return [
        f"Estimate: {estimate.seconds:.3g} s a step ({parts}).",
        f"It assumes {'this machine' if answer.is_measured else 'typical rates'}: {', '.join(assumed)}.",
        f"The bottleneck is {bottlenecks.NAMES[estimate.bottleneck]}.",
        bottlenecks.relief(estimate.bottleneck, answer.config),
    ]


def _hints(answer: Answer) -> str:
    recipe = answer.recipe
    is_text = recipe.seq_len is not None
    hints = {
        "--gradient-checkpointing": is_text and not recipe.gradient_checkpointing,
        "--chunked-loss": is_text and not answer.config.chunked_loss,
        "--dtype bfloat16": recipe.dtype is not None and recipe.dtype.itemsize > 2,
        "--lora-rank 16": is_text and recipe.lora_rank is None,
        "a smaller batch or model": True,
    }
    return ", or ".join(hint for hint in hints if hints[hint])


def _switches(config: OffloadConfig) -> dict[str, str]:
    options = config.to_dict()
    options |= {name: spell_value(name, options[name]) for name in options if name.endswith("_memory")}
    keywords = ", ".join(
        f"{name}={json.dumps(v) if isinstance(v, str) else v}" for name, v in options.items()
    )
    block = ", ".join(f"{name}: {json.dumps(value)}" for name, value in options.items())
    strategy = f"TrainStreamStrategy({keywords})" if options else '"trainstream"'
    arguments = f" --optim_args {shlex.quote(spell(config.to_dict()))}" if options else ""
    return {
        "Lightning": f"Trainer(strategy={strategy})",
        "transformers": f"--optim trainstream_adamw{arguments}",
        "Accelerate": f"trainstream_config: {{{block}}}",
    }
