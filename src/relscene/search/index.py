"""``SearchIndex``: indexes images and graph files, and ranks them for a query."""

import os
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any, Self

from relscene.errors import DataError, ImageError, RelsceneError, UsageError
from relscene.filesystem import lock_output, resolve_path
from relscene.inference.postprocessing import PostProcessConfig, require_count
from relscene.progress import ProgressTracker, track_silently
from relscene.search.database import IN_ID_LIST, Database, decode_text, encode_id_list
from relscene.search.hits import Hit
from relscene.search.query_engine import QueryEngine
from relscene.search.writer import Changes, IndexWriter
from relscene.structures.description import QueryResults
from relscene.text.query_parser import Queries

TOP = 20
type _PathLike = str | os.PathLike[str]


class SearchIndex:
    """An SQLite file that retrieves images by what they show. It is thread-safe.

    A missing file is created unless ``create`` is false. A file of another format is rejected.
    """

    def __init__(self, path: _PathLike, *, create: bool = True) -> None:
        self._database = Database(Path(path).expanduser(), create=create)
        self._engine: QueryEngine | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SearchIndex {self._database.path}>"

    def __len__(self) -> int:
        with self._database.open_transaction() as connection:
            return int(connection.execute("SELECT count(*) FROM photos").fetchone()[0])

    def close(self) -> None:
        """Close the database connection."""
        self._database.close()

    def sample_image_paths(self, max_count: int) -> list[Path]:
        """Return the image paths of up to ``max_count`` evenly spaced entries."""
        require_count("max_count", max_count)
        with self._database.open_transaction() as connection:
            [(id_count,)] = connection.execute("SELECT coalesce(max(id), 0) + 1 FROM photos")
            rows = connection.execute(
                f"SELECT source, image FROM photos WHERE id {IN_ID_LIST} "
                "AND coalesce(image, maker) IS NOT NULL",
                [encode_id_list(range(0, id_count, id_count // max_count + 1))],
            )
            entries = [(self._database.decode_path(source), name) for source, name in rows]
        return [path.parent / decode_text(name) if name else path for path, name in entries]

    def update(
        self,
        *sources: _PathLike,
        model: _PathLike = "default",
        rerun: bool = False,
        batch_size: int | None = None,
        on_error: Callable[[RelsceneError], object] | None = None,
        track: ProgressTracker = track_silently,
        **options: Any,
    ) -> Changes:
        """Synchronize the index with ``sources``: images, image directories and graph files.

        ``model`` and ``options`` are those of ``relscene.load``. An index built by another model
        is rejected unless ``rerun`` is true. The error of an unreadable input is passed to
        ``on_error``, or else raised after the other inputs are stored. ``track(items, title,
        total)`` wraps the long loops to show progress. A concurrent update raises ``UsageError``.
        """
        # Searching does not need these slow imports.
        from relscene.bulk.model_spec import ModelSpec
        from relscene.inference.model import load
        from relscene.search.indexer import ImageIndexer, index_graph_file, is_graph_file

        if unknown_names := options.keys() - signature(load).parameters:
            raise UsageError(f"{min(unknown_names)} is not a parameter of update or relscene.load")
        paths = [Path(source).expanduser() for source in sources]
        writer, errors = IndexWriter(self._database), list[RelsceneError]()
        report_error = on_error or errors.append
        with lock_output(self._database.path):
            try:
                if image_sources := [path for path in paths if not is_graph_file(path)]:
                    ImageIndexer(
                        writer,
                        Path(model).name,
                        ModelSpec.from_options(model, **options),
                        lambda path, reason: report_error(ImageError(f"{path}: {reason}")),
                        track,
                    ).index_sources(image_sources, batch_size, rerun=rerun)
                for path in filter(is_graph_file, paths):
                    try:
                        index_graph_file(writer, path, track)
                    except DataError as error:
                        report_error(error)
                    except OSError as error:
                        report_error(DataError(f"{path}: {error.strerror}"))
                    writer.flush()
            finally:
                writer.flush()
            writer.build_stale_segments()
        if errors:
            raise errors[0]
        return writer.changes

    def remove(self, *sources: _PathLike) -> Changes:
        """Remove the entries of these images, graph files and directories. No file is deleted."""
        writer, graph_ids = IndexWriter(self._database), set[int]()
        with lock_output(self._database.path):
            with self._database.open_transaction() as connection:
                query = "SELECT source, group_concat(id) FROM photos GROUP BY source"
                rows = connection.execute(query).fetchall()
            entries = [(self._database.decode_path(source), ids) for source, ids in rows]
            for source in sources:
                given_path = Path(source).expanduser()
                roots = {resolve_path(given_path), given_path.resolve()}
                id_lists = [ids for path, ids in entries if any(map(path.is_relative_to, roots))]
                if not id_lists:
                    raise UsageError(f"{self._database.path} has no entries from {source}")
                graph_ids.update(map(int, ",".join(id_lists).split(",")))
            writer.remove_graphs(graph_ids)
            writer.build_stale_segments()
        return writer.changes

    def upgrade(self) -> None:
        """Convert an older index to the current format, keeping every entry.

        It needs no image and no model. In a current index, it rebuilds the derived tables.
        """
        with lock_output(self._database.path):
            IndexWriter(self._database).upgrade_index()

    def search(
        self, query: Queries, *, top: int = TOP, threshold: float | None = None
    ) -> QueryResults[Hit]:
        """Return up to ``top`` hits with a score of at least ``threshold``, best first.

        The default threshold leaves out the images that probably do not show what ``query``
        describes. Ties are ordered by indexing time. ``report`` tells how the query was read.
        """
        PostProcessConfig(top, 0 if threshold is None else threshold)  # validates both
        with self._database.open_transaction() as connection:
            if not self._engine or self._engine.revision != self._database.get_revision():
                self._engine = QueryEngine(self._database, connection, self._engine)
            return self._engine.search_images(query, int(top), threshold)
