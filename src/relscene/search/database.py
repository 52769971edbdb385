"""The index file: schema, format version, locking and transactions."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import orjson

from relscene.errors import DataError, UsageError
from relscene.filesystem import make_relative_path, resolve_path

VERSION = 3
_APPLICATION_ID = int.from_bytes(b"RScn")
_BUSY_TIMEOUT = 60  # seconds

# Version 1. Names and paths are blobs, because TEXT cannot hold a file name that is not Unicode.
_SCHEMA = """
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE names (kind TEXT, id INTEGER, name BLOB NOT NULL, PRIMARY KEY (kind, id));
CREATE TABLE photos (
    id INTEGER PRIMARY KEY, source BLOB NOT NULL, hash TEXT NOT NULL, maker TEXT, stamp TEXT,
    image BLOB, width INTEGER, height INTEGER, boxes BLOB NOT NULL);
CREATE INDEX photos_by_source ON photos (source);
CREATE TABLE graphs (id INTEGER PRIMARY KEY, labels BLOB NOT NULL, relations BLOB NOT NULL);
CREATE TABLE segments (id INTEGER PRIMARY KEY, directory BLOB);
CREATE TABLE chunks (id INTEGER PRIMARY KEY, postings BLOB NOT NULL)
"""
# What versions 1 and 2 lack.
_SCHEMA_ADDITIONS = """
ALTER TABLE graphs ADD COLUMN embeddings BLOB;
CREATE INDEX graphs_without_embeddings ON graphs (id) WHERE embeddings IS NULL;
CREATE TABLE embedding_space (encoder TEXT NOT NULL, text_mean BLOB NOT NULL, basis BLOB NOT NULL);
CREATE TABLE vector_cells (
    id INTEGER PRIMARY KEY AUTOINCREMENT, segment INTEGER NOT NULL, kind INTEGER NOT NULL,
    centroid BLOB NOT NULL, graph_ids BLOB NOT NULL, codes BLOB NOT NULL)
"""

IN_ID_LIST = "IN (SELECT value FROM json_each(?))"


def encode_id_list(ids: Iterable[int]) -> str:
    """Return the parameter of ``IN_ID_LIST``."""
    return orjson.dumps(list(ids)).decode()


def encode_text(text: str) -> bytes:
    """Return a name or path as a blob."""
    return text.encode(errors="surrogatepass")


def decode_text(blob: bytes) -> str:
    """Invert ``encode_text``."""
    return blob.decode(errors="surrogatepass")


class Database:
    """An open index file. A missing or empty file is initialized only if ``create`` is true."""

    def __init__(self, path: Path, *, create: bool) -> None:
        self.path, self._directory = path, path.resolve().parent
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a file, so it cannot be a search index")
        if create:
            self._directory.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise UsageError(
                f"there is no index at {path}; add images or a graph file to create it"
            )
        self._thread_lock, self._write_count = threading.RLock(), 0
        with self._translate_errors():
            self._connection = sqlite3.connect(
                path.resolve(), timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
            )
        try:
            if create and not path.stat().st_size:
                self._create_schema()
            self._check_format()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Yield the connection in a transaction, which commits if the block succeeds."""
        with self._thread_lock, self._translate_errors(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            self._write_count += write
            yield self._connection

    def get_version(self) -> int:
        """Return the format version of the file."""
        with self._thread_lock, self._translate_errors():
            return self._read_pragma("user_version")

    def require_current_version(self, content: str) -> None:
        """Raise ``UsageError`` if the file must be upgraded before it can store ``content``."""
        if (version := self.get_version()) < VERSION:
            raise UsageError(
                f"{self.path} is a version {version} index, which cannot store {content}; "
                "upgrade it first with --upgrade or SearchIndex.upgrade()"
            )

    def extend_schema(self) -> None:
        """In a write transaction, convert the schema of an older version to ``VERSION``."""
        for statement in _SCHEMA_ADDITIONS.split(";"):
            self._connection.execute(statement)
        self._connection.execute(f"PRAGMA user_version = {VERSION}")

    def get_revision(self) -> tuple[int, int]:
        """In a transaction, return a value that changes with every write by any connection."""
        return self._write_count, self._read_pragma("data_version")

    def encode_path(self, path: Path) -> bytes:
        """Return ``path`` relative to the index, so that both can be moved together."""
        return encode_text(make_relative_path(self._directory, resolve_path(path)).as_posix())

    def decode_path(self, blob: bytes) -> Path:
        """Invert ``encode_path``."""
        return resolve_path(self._directory / decode_text(blob))

    def _read_pragma(self, name: str) -> int:
        return int(self._connection.execute(f"PRAGMA {name}").fetchone()[0])

    def _check_format(self) -> None:
        with self.open_transaction():
            application_id, version = map(self._read_pragma, ("application_id", "user_version"))
        if application_id != _APPLICATION_ID:
            raise self._make_format_error()
        if version > VERSION:
            raise DataError(
                f"{self.path} is version {version} of the search index, and this relscene reads "
                f"version {VERSION}; upgrade relscene"
            )

    def _create_schema(self) -> None:
        self._connection.execute("PRAGMA page_size = 16384")
        with self.open_transaction(write=True) as connection:
            if not self._read_pragma("schema_version"):  # else another process was first
                for statement in _SCHEMA.split(";"):
                    connection.execute(statement)
                connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                self.extend_schema()

    def _make_format_error(self) -> UsageError:
        return UsageError(f"{self.path} is not a relscene search index; it was not modified")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError as error:
            raise UsageError(f"{self.path}: {error}") from error
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise self._make_format_error() from error
            is_corrupt = error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT
            hint = "; delete it and add the images again" if is_corrupt else ""
            raise DataError(f"{self.path}: {error}{hint}") from error
