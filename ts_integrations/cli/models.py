"""From a Hub id or a folder to a footprint. Only the model's config is read."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ts_integrations.config import OffloadConfig
from ts_integrations.errors import ConfigError, TrainStreamError
from ts_integrations.planning.footprint import Footprint
from ts_integrations.planning.tracing import trace_step

_IMAGES = "ImageClassification"
_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    _IMAGES: "IMAGE_CLASSIFICATION",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
}
_USUAL_LENGTH = 2048
_MOST_LAYERS = 1024
_MOST_TOKENS = 1 << 28


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a model is to be trained. None leaves the choice to the model's config."""

    model: str
    batch_size: int = 1
    seq_len: int | None = None
    dtype: torch.dtype | None = None
    mixed_precision: torch.dtype | None = None
    lora_rank: int | None = None
    lora_targets: str = "all-linear"
    gradient_checkpointing: bool = False


def footprint_of(recipe: Recipe, options: OffloadConfig) -> tuple[Footprint, Recipe]:
    """Also gives the recipe with its blanks filled. An image model's ``seq_len`` stays None."""
    with _quiet():
        config = _read_config(recipe.model)
        with _explained(f"{recipe.model} cannot be built from its config", "Check config.json."):
            recipe = _complete(recipe, config)
            with torch.device("meta"):
                model = build(recipe, config)
        _check_positions(model, recipe, config)
        reason = "Its sizes may be inconsistent, or its shapes may depend on the data."
        with _explained(f"{recipe.model} cannot be traced without its weights", reason):
            step = functools.partial(loss_of, recipe, config)
            with _masks(is_padded=recipe.batch_size > 1):
                return trace_step(model, step, options, recipe.mixed_precision), recipe


def build(recipe: Recipe, config: Any) -> nn.Module:
    factory = getattr(_require("transformers"), f"AutoModelFor{_task(config)}")
    for part in (config, config.get_text_config()):
        part.use_cache = False
    model = factory.from_config(config, dtype=recipe.dtype, trust_remote_code=False).train()
    if recipe.gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        with _explained("Checkpointing cannot be turned on", "Leave --gradient-checkpointing out."):
            enable({"use_reentrant": False})
    if recipe.lora_rank is not None:
        peft, targets = _require("peft"), recipe.lora_targets
        modules = targets if targets == "all-linear" else targets.replace(",", " ").split()
        with _explained("LoRA cannot be added", "Check --lora-targets."):
            model = peft.get_peft_model(model, peft.LoraConfig(r=recipe.lora_rank, target_modules=modules))
    return model  # type: ignore[no-any-return]


def loss_of(recipe: Recipe, config: Any, model: nn.Module, device: str = "cpu") -> torch.Tensor:
    """Of a batch of zeros. Several sequences have padding, whose mask costs memory."""
    zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
    if recipe.seq_len is None:
        size = getattr(config, "image_size", 224)
        shape = (recipe.batch_size, config.num_channels, *([size, size] if isinstance(size, int) else size))
        batch = {"pixel_values": zeros(shape, dtype=recipe.dtype), "labels": zeros(recipe.batch_size)}
    else:
        batch = {name: zeros(recipe.batch_size, recipe.seq_len) for name in ("input_ids", "labels")}
        if recipe.batch_size > 1:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])
            batch["attention_mask"][0, -1:] = 0
    return model(**batch).loss  # type: ignore[no-any-return]


def _read_config(name: str) -> Any:
    transformers, path = _require("transformers"), Path(os.path.expanduser(name))
    if os.path.isdir(path) and not (path / "config.json").is_file():
        raise ConfigError(
            f"{name} holds no config.json. Give a folder that save_pretrained wrote, or a Hub id."
        )
    if os.path.exists(path):
        problem, remedy = f"The config in {name} cannot be read", "Repair it, or upgrade transformers."
    else:
        problem = f"{name} is neither a folder nor a Hub model that can be read"
        remedy = "Check the name and the network, and run `hf auth login` if the model is gated."
    with _explained(problem, remedy):
        config = transformers.AutoConfig.from_pretrained(
            path if os.path.exists(path) else name, trust_remote_code=False
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(
            f"{name} is quantised, which plan cannot size. Plan the model that it was made from."
        )
    return config


def _task(config: Any) -> str:
    transformers = _require("transformers")
    mappings = {task: getattr(transformers, f"MODEL_FOR_{name}_MAPPING") for task, name in _TASKS.items()}
    tasks = [task for task, mapping in mappings.items() if type(config) in mapping]
    if not tasks:
        raise ConfigError(
            f"plan knows language models and image classifiers, and a {config.model_type} model is neither. "
            "Wrap the model, take a step, and read ts.memory_report."
        )

    def fitness(task: str) -> tuple[bool, bool]:
        is_named = getattr(mappings[task][type(config)], "__name__", "") in (config.architectures or ())
        return is_named, task == ("Seq2SeqLM" if getattr(config, "is_encoder_decoder", False) else "MaskedLM")

    return max(tasks, key=fitness)


def _complete(recipe: Recipe, config: Any) -> Recipe:
    text = config.get_text_config()
    for name, value in (*vars(config).items(), *vars(text).items()):
        is_depth = name.endswith(("_layers", "_layer")) and isinstance(value, int)
        if is_depth and value > _MOST_LAYERS:
            raise ConfigError(f"{recipe.model} has {name}={value}, and plan takes up to {_MOST_LAYERS}.")
    usual = min(_USUAL_LENGTH, getattr(text, "max_position_embeddings", None) or _USUAL_LENGTH)
    seq_len = None if _task(config) == _IMAGES else recipe.seq_len or usual
    if recipe.batch_size * (seq_len or 1024) > _MOST_TOKENS:
        raise ConfigError(
            f"A batch of {recipe.batch_size:,} x {seq_len or 1:,} is beyond any machine. "
            "Give the size of one batch on one GPU, and the rest as --accumulation."
        )
    stored = getattr(config, "dtype", None) or torch.float32
    dtype = recipe.dtype or (getattr(torch, stored) if isinstance(stored, str) else stored)
    return dataclasses.replace(recipe, seq_len=seq_len, dtype=dtype)


def _check_positions(model: nn.Module, recipe: Recipe, config: Any) -> None:
    """Fake tensors would index past the end of a table of positions without noticing."""
    limit = getattr(config, "max_position_embeddings", None)
    if limit and (recipe.seq_len or 0) > limit:
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        if any(table.num_embeddings - limit in (0, 2) for table in tables[1:]):
            raise ConfigError(f"{recipe.model} has {limit} positions, so --seq-len must be at most that.")


def _require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ConfigError(f"This needs {package} ({error}). Run: pip install {package}") from None


@contextlib.contextmanager
def _masks(is_padded: bool) -> Iterator[None]:
    """transformers makes a mask only where there is padding, and cannot see that in fake tensors."""
    functions = _require("transformers.masking_utils").ALL_MASK_ATTENTION_FUNCTIONS
    stock = functions["sdpa"]

    def mask(**arguments: Any) -> Any:
        window = arguments.get("local_size")
        is_needed = is_padded or (window is not None and window <= arguments["kv_length"])
        return stock(**{**arguments, "allow_is_causal_skip": False}) if is_needed else None

    functions.register("sdpa", mask)
    try:
        yield
    finally:
        functions.register("sdpa", stock)


@contextlib.contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except TrainStreamError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")[:200] or type(error).__name__
        raise ConfigError(f"{problem} ({cause}). {remedy}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the frameworks say of a model that has no weights would only bury the answer."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
