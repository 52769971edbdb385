"""Training metrics as log messages, JSON Lines and TensorBoard events."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

from relscene.filesystem import write_atomically

log = logging.getLogger(__name__)

LOG_FILE = "log.jsonl"

type Losses = Mapping[str, float]


def read_log(directory: Path) -> list[dict[str, Any]]:
    """Return the rows of a run's log, except one that a crash truncated."""
    rows, path = [], directory / LOG_FILE
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def format_duration(seconds: float) -> str:
    """Format an estimated duration with one coarse unit."""
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return f"about {seconds / length:.0f} {unit}s"
    return "a minute or two" if seconds > 45 else "under a minute"


class MetricLogger:
    """Logs one stage from ``first_step`` on, and discards earlier runs' rows past that step."""

    def __init__(
        self,
        directory: Path,
        stage_name: str,
        first_step: int,
        step_count: int,
        steps_per_epoch: int,
    ) -> None:
        self._path, self._stage_name = directory / LOG_FILE, stage_name
        self._step_count, self._steps_per_epoch = step_count, steps_per_epoch
        self._previous_step, self._row_count = first_step, 0
        self._epoch_losses: list[Losses] = []
        self._epoch_start = self._row_start = time.monotonic()
        rows = [
            r for r in read_log(directory) if r["stage"] != stage_name or r["step"] <= first_step
        ]
        with write_atomically(self._path) as temporary_path:
            temporary_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._tensorboard = None
        if find_spec("tensorboard"):
            self._tensorboard = import_module("torch.utils.tensorboard").SummaryWriter(
                directory / "tensorboard" / stage_name, purge_step=first_step + 1
            )

    def write_row(
        self,
        step: int,
        learning_rate: float,
        step_losses: Sequence[Losses],
        validation_losses: Losses,
        data_wait_seconds: float,
    ) -> None:
        """Log the steps since the previous row."""
        seconds, self._row_start = time.monotonic() - self._row_start, time.monotonic()
        groups = {"losses": _average_losses(step_losses), "held_out": validation_losses}
        row = {
            "stage": self._stage_name,
            "step": step,
            "epoch": round(step / self._steps_per_epoch, 3),
            "rate": learning_rate,
            "seconds": round(seconds, 3),
            "waiting": round(data_wait_seconds, 3),
        } | {name: losses for name, losses in groups.items() if losses or name == "losses"}
        with self._path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if self._tensorboard:
            self._tensorboard.add_scalar("rate", learning_rate, step)
            for group, losses in groups.items():
                for name, value in losses.items():
                    self._tensorboard.add_scalar(f"{group}/{name}", value, step)
        self._row_count += 1
        if self._row_count == 2:  # the first row includes warm-up
            remaining = seconds / (step - self._previous_step) * (self._step_count - step)
            log.info("%s: training will take %s", self._stage_name, format_duration(remaining))
        self._previous_step = step
        self._epoch_losses += step_losses
        if step % self._steps_per_epoch == 0 or step == self._step_count:
            self._log_epoch(step, validation_losses)

    def _log_epoch(self, step: int, validation_losses: Losses) -> None:
        losses = _average_losses(self._epoch_losses)
        losses |= {"validation": sum(validation_losses.values())} if validation_losses else {}
        log.info(
            "%s, epoch %d of %d: %s (%.0f s)",
            self._stage_name,
            *(-(-count // self._steps_per_epoch) for count in (step, self._step_count)),
            ", ".join(f"{name} {value:.3f}" for name, value in losses.items()),
            time.monotonic() - self._epoch_start,
        )
        self._epoch_losses, self._epoch_start = [], time.monotonic()

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()


def _average_losses(step_losses: Iterable[Losses]) -> dict[str, float]:
    values = defaultdict(list)
    for losses in step_losses:
        for name, value in losses.items():
            values[name].append(value)
    return {name: fmean(series) for name, series in values.items()}
