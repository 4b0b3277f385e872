"""Monitor: where each step's time goes. It never waits for the device and never raises into training."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator

import torch

from ts_integrations.config import OffloadConfig
from ts_integrations.planning import bottlenecks
from ts_integrations.planning.hardware import peak_flops
from ts_integrations.runtime import traffic
from ts_integrations.runtime.stalls import Cause, Recording
from ts_integrations.telemetry.loaders import time_loaders
from ts_integrations.telemetry.report import MemoryReport
from ts_integrations.telemetry.tokens import TokenCounter

# Where timing every wait would take more than this share of a step, only some steps are timed.
_ALLOWED_SHARE = 0.003
_SECONDS_A_WAIT = {"cuda": 40e-6, "cpu": 8e-6}
_NOTABLE_SHARE = 0.1


@dataclasses.dataclass
class _Tally:
    steps: int = 0
    seconds: float = 0.0
    tokens: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    traffic: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    timed_steps: int = 0
    timed_seconds: float = 0.0
    stalls: dict[Cause, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(Cause, 0.0))


class Monitor:
    """A step lasts from one ``optimizer.step()`` to the next.

    The first is left out, since its update allocates the state. So is one with an evaluation, unless the
    step before had one too: a teacher's forward pass looks the same, and is part of every step.
    """

    def __init__(
        self,
        config: OffloadConfig,
        device: Callable[[], torch.device],
        tokens: TokenCounter,
        report: Callable[[], MemoryReport],
    ) -> None:
        self._config, self._find_device, self._tokens, self._report = config, device, tokens, report
        self._recent, self._run = _Tally(), _Tally()
        self._updates, self._start = 0, 0.0
        self._traffic: dict[str, int] = {}
        self._recording: Recording | None = None
        self._unread: collections.deque[tuple[Recording, float]] = collections.deque(maxlen=8)
        self._owed = 0.0  # Seconds of training that must pass before stalls are timed again.
        self._latest_stalls: dict[Cause, float] = {}
        self._is_on, self._has_evaluated = True, False

    def step(self) -> None:
        with self._guarded():
            if self._is_on:
                self._step()

    def metrics(self) -> dict[str, float]:
        """Means over the steps since the last call, and the bytes in each tier now."""
        with self._guarded():
            if self._is_on:
                self._read_stalls()
                recent, self._recent = self._recent, _Tally()
                figures = {**self._tier_bytes(), **self._rates(recent)}
                return {f"trainstream/{name}": float(value) for name, value in figures.items()}
        return {}

    def report_to(self, log: Callable[[dict[str, float]], object]) -> None:
        """A logger that fails on these figures must not end training either."""
        with self._guarded():
            if metrics := self.metrics():
                log(metrics)

    def summary(self) -> str | None:
        """A line on the whole run that names the bottleneck. None until a step has been timed."""
        with self._guarded():
            self._read_stalls()
            if self._run.timed_steps:
                return self._describe(self._run)
        return None

    def conclude(self) -> str | None:
        """The summary of a run that has ended. The time until another begins is no step."""
        line = self.summary()
        self._recent, self._run, self._updates = _Tally(), _Tally(), 0
        self._unread.clear()
        self._stop_recording()
        return line

    def close(self) -> None:
        self._is_on = False
        self._tokens.remove()
        self._stop_recording()

    def _stop_recording(self) -> Recording | None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()
        return recording

    @property
    def _device(self) -> torch.device:
        """A model may be moved after it is wrapped."""
        return self._find_device()

    def _step(self) -> None:
        self._updates += 1
        start, self._start = self._start, time.perf_counter()
        before, self._traffic = self._traffic, traffic.totals()
        had_evaluated = self._has_evaluated
        tokens, self._has_evaluated = self._tokens.take()
        recording = self._stop_recording()
        if self._updates == 1:
            time_loaders()
        elif self._updates > 2 and (had_evaluated or not self._has_evaluated):
            seconds = self._start - start
            for tally in (self._recent, self._run):
                tally.steps += 1
                tally.seconds += seconds
                tally.tokens.update(tokens)
                tally.traffic.update({name: self._traffic[name] - before[name] for name in before})
            if recording is not None:
                self._unread.append((recording, seconds))
                self._owed = recording.waits * _SECONDS_A_WAIT[self._device.type] / _ALLOWED_SHARE
            self._owed -= seconds
        self._read_stalls()
        if self._owed <= 0:
            self._recording = Recording(self._device)

    def _read_stalls(self) -> None:
        while self._unread and (stalls := self._unread[0][0].seconds()) is not None:
            seconds = self._unread.popleft()[1]
            for tally in (self._recent, self._run):
                tally.timed_steps += 1
                tally.timed_seconds += seconds
                for cause in Cause:
                    tally.stalls[cause] += stalls[cause]
            self._latest_stalls = stalls

    def _tier_bytes(self) -> dict[str, float]:
        return {tier: sum(kinds.values()) for tier, kinds in self._report().items() if self._applies(tier)}

    def _rates(self, tally: _Tally) -> dict[str, float]:
        if not tally.steps:
            return {}
        figures = {"step_seconds": tally.seconds / tally.steps}
        figures |= {name: nbytes / tally.steps for name, nbytes in tally.traffic.items()}
        stalls = self._latest_stalls
        if tally.timed_steps:
            stalls = {cause: seconds / tally.timed_steps for cause, seconds in tally.stalls.items()}
        figures |= {f"{cause}_wait_seconds": seconds for cause, seconds in stalls.items()}
        if tally.tokens:
            figures["tokens_per_second"] = max(tally.tokens.values()) / tally.seconds
            peak = (
                peak_flops(torch.cuda.get_device_name(self._device)) if self._device.type == "cuda" else None
            )
            if peak is not None and (operations := self._tokens.operations(tally.tokens)) is not None:
                figures["mfu"] = operations / tally.seconds / peak
        return {name: value for name, value in figures.items() if self._applies(name)}

    def _applies(self, name: str) -> bool:
        if name.startswith("disk"):
            return self._config.offload_dir is not None
        return self._device.type == "cuda" or not name.startswith(("device", "upload", "download", "copies"))

    def _describe(self, run: _Tally) -> str:
        rates = self._rates(run)
        pace = f"{rates['step_seconds']:.3g} s a step"
        pace += f", {rates['tokens_per_second']:,.0f} tokens a second" if "tokens_per_second" in rates else ""
        pace += f", {rates['mfu']:.0%} MFU" if "mfu" in rates else ""
        shares = {cause: run.stalls[cause] / run.timed_seconds for cause in Cause if self._applies(cause)}
        waits = ", ".join(f"{cause} {share:.0%}" for cause, share in shares.items())
        worst = max(shares, key=shares.__getitem__)
        bottleneck = worst if shares[worst] >= _NOTABLE_SHARE else "compute"
        return (
            f"trainstream: {pace}. Time spent waiting: {waits}. The bottleneck is "
            f"{bottlenecks.NAMES[bottleneck]}. {bottlenecks.relief(bottleneck, self._config)}"
        )

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._unread.clear()
            self.close()
            # Logged, since a warning may have been turned into an error.
            logging.getLogger("ts_integrations").warning(
                "trainstream's telemetry failed (%r) and is now off. Training is not affected.", error
            )
