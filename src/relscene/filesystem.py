"""File system primitives: cache directories, path resolution, hashing, locking, atomic writes."""

import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from platformdirs import user_cache_path

from relscene.errors import UsageError

_STAGING_PREFIX = ".relscene-"
_OUT_OF_SPACE_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OutputExistsError(UsageError):
    """An output file exists and ``overwrite`` is false."""

    def __init__(self, path: Path, option: str = "") -> None:
        super().__init__(path, option)

    def __str__(self) -> str:
        path, option = self.args
        return f"{option} {path} exists; choose another name, or add --overwrite".lstrip()


class OutputLockedError(UsageError):
    """Another writer holds the lock of an output file."""


def get_cache_directory(name: str) -> Path:
    """Create and return ``name`` under ``RELSCENE_CACHE`` or the platform's cache directory."""
    directory = Path(os.environ.get("RELSCENE_CACHE") or user_cache_path("relscene")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def resolve_path(path: Path) -> Path:
    """Return the absolute path with symlinks resolved in all but the last component."""
    return Path(os.path.realpath(path.parent), path.name)


def make_relative_path(base_directory: Path, path: Path) -> Path:
    """Return ``path`` relative to ``base_directory``, or unchanged if their drives differ."""
    same_drive = path.anchor == base_directory.anchor
    return Path(os.path.relpath(path, base_directory)) if same_drive else path


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_value(value: object) -> str:
    """Return the SHA-256 hex digest of ``repr(value)``, which is stable across processes."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def check_output_path(path: Path, *, overwrite: bool, option: str = "") -> None:
    """Raise ``UsageError`` unless ``path`` may be written. ``option`` prefixes the message."""
    if path.exists() and not path.is_file():
        kind = "a directory" if path.is_dir() else "not a regular file"
        raise UsageError(f"{option} {path} is {kind}; give a file name".lstrip())
    if path.exists() and not overwrite:
        raise OutputExistsError(path, option)


@contextmanager
def attribute_write_errors(path: Path) -> Iterator[None]:
    """Set ``path`` as the file name of out-of-space errors, which ``write`` raises without one."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno in _OUT_OF_SPACE_CODES:
            error.filename = os.fspath(path)
        raise


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the exclusive writer lock of ``path``, or raise ``OutputLockedError``."""
    target_path = Path(os.path.realpath(path))
    _remove_temporary_files_once(target_path.parent)
    lock_name = f"{_STAGING_PREFIX}{hash_value(target_path.name.casefold())[:32]}.lock"
    # The timeout outlasts another process's remove_temporary_files, which holds locks briefly.
    with _hold_lock(target_path.with_name(lock_name), path, timeout=0.2):
        yield


@contextmanager
def write_atomically(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same name, and rename it to ``path`` if the block succeeds.

    Unless ``overwrite`` is true, an existing file raises ``OutputExistsError``, on entry and again
    at the rename. A replaced file keeps its mode, and a symlink keeps its target. The first write
    of a process to a directory removes the temporary files of killed processes there.
    """
    check_output_path(path, overwrite=overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    target_path = Path(os.path.realpath(path))
    _remove_temporary_files_once(target_path.parent)
    staging_directory = target_path.with_name(f"{_STAGING_PREFIX}{uuid.uuid4().hex}")
    temporary_path = staging_directory / path.name
    with _hold_lock(staging_directory.with_suffix(".lock"), path), attribute_write_errors(path):
        try:
            # Private while incomplete. On Windows the file would keep the restricted ACL.
            staging_directory.mkdir(0o777 if os.name == "nt" else 0o700)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            try:
                if not overwrite:
                    target_path.touch(exist_ok=False)  # O_EXCL: only one concurrent writer wins
            except FileExistsError:
                raise OutputExistsError(path) from None
            with suppress(FileNotFoundError, PermissionError):  # new file, or no modes (FAT)
                shutil.copymode(target_path, temporary_path)
            temporary_path.replace(target_path)
        except OSError as error:
            if str(error.filename).startswith(str(staging_directory)):
                error.filename = os.fspath(path)
            raise
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files and locks of killed processes. Live writers hold their locks."""
    for lock_path in directory.glob(f"{_STAGING_PREFIX}{'[0-9a-f]' * 32}.lock"):
        with suppress(OSError, OutputLockedError), _hold_lock(lock_path, lock_path, timeout=0):
            shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)


# A scan for every write would be quadratic in a directory of many outputs.
_remove_temporary_files_once = lru_cache(1024)(remove_temporary_files)


@contextmanager
def _hold_lock(lock_path: Path, output_path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold ``lock_path`` and delete it afterwards. Errors name ``output_path``."""
    from filelock import FileLock, Timeout  # slow to import

    lock = FileLock(lock_path, timeout=timeout)
    try:
        lock.acquire()
    except Timeout as error:
        raise OutputLockedError(f"another run is writing {output_path}") from error
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(output_path)) from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_path.unlink()
        lock.release()
