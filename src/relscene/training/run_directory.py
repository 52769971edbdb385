"""A training run's output directory."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from relscene.checkpoints.format import RUN_FILE, Checkpoint, write_checkpoint
from relscene.errors import UsageError
from relscene.filesystem import lock_output, write_atomically


def check_no_model(directory: Path, *, exists: bool) -> None:
    """Refuse to overwrite a finished run. ``exists`` is the main process's answer."""
    if exists:
        raise UsageError(f"{directory} already holds a model; choose another --out, or delete it")


@contextmanager
def open_run_directory(directory: Path, required_bytes: int, state_name: str) -> Iterator[None]:
    """Create and lock ``directory``. Its subdirectory ``state_name`` counts as free space."""
    required_bytes -= sum(path.stat().st_size for path in directory.glob(f"{state_name}/*"))
    existing_path = next(filter(Path.exists, [directory, *directory.absolute().parents]))
    if required_bytes > (free_bytes := shutil.disk_usage(existing_path).free):
        raise UsageError(
            f"{directory}: training needs up to {required_bytes / 1e6:,.0f} MB of disk space, "
            f"but {free_bytes / 1e6:,.0f} MB are free"
        )
    directory.mkdir(parents=True, exist_ok=True)
    with lock_output(directory / RUN_FILE):
        yield


def write_run_files(directory: Path, checkpoint: Checkpoint, texts: Mapping[str, str]) -> None:
    """Write the report files, and then the model, which marks the run as finished."""
    for name, text in texts.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(text + "\n", encoding="utf-8")
    write_checkpoint(directory / RUN_FILE, checkpoint)
