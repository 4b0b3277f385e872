"""Train models that do not fit their GPU: state, gradients, activations and weights move to the host."""

import importlib.metadata
import pkgutil

# Run from a checkout, this folder shadows the installed one, which has the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

import _trainstream_autoload

from ts_integrations.config import OffloadConfig
from ts_integrations.engine import memory_report, step_metrics, step_summary, unwrap, wrap
from ts_integrations.errors import (
    BudgetError,
    CheckpointError,
    ConfigError,
    DiskError,
    RankError,
    TrainStreamError,
    TrainStreamWarning,
    UnsupportedError,
)
from ts_integrations.offload.activations import ActivationOffloader
from ts_integrations.offload.blocks import find_blocks
from ts_integrations.offload.gradients import GradientOffloader
from ts_integrations.offload.optimizer import OffloadAdamW, allow_optimizer
from ts_integrations.planning.profile import profile_hardware
from ts_integrations.runtime.host_memory import pinned_stats
from ts_integrations.runtime.prefetch import prefetch
from ts_integrations.runtime.traffic import transfer_stats
from ts_integrations.telemetry.trace import trace

__version__ = importlib.metadata.version("ts-integrations")
__all__ = [
    "ActivationOffloader",
    "BudgetError",
    "CheckpointError",
    "ConfigError",
    "DiskError",
    "GradientOffloader",
    "OffloadAdamW",
    "OffloadConfig",
    "RankError",
    "TrainStreamError",
    "TrainStreamWarning",
    "UnsupportedError",
    "allow_optimizer",
    "find_blocks",
    "memory_report",
    "pinned_stats",
    "prefetch",
    "profile_hardware",
    "step_metrics",
    "step_summary",
    "trace",
    "transfer_stats",
    "unwrap",
    "wrap",
]

# An explicit import registers the front doors, whatever the environment says.
_trainstream_autoload.install()
