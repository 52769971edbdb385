"""Synchronization of an index with graph files and image files."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from relscene.bulk.job import PredictionJob
from relscene.bulk.model_spec import ModelSpec
from relscene.bulk.sources import (
    ErrorHandler,
    SourceScan,
    describe_error,
    drop_leading_invalid_images,
    is_missing,
    scan_sources,
)
from relscene.datasets import open_all_splits
from relscene.errors import DataError, UsageError
from relscene.filesystem import hash_file, make_relative_path
from relscene.formats.files import PICKLE_SUFFIXES, get_format_suffix
from relscene.formats.graph_file import from_record, parse_line, read_numbered_lines, to_line
from relscene.inference.model import Model
from relscene.inference.postprocessing import PostProcessConfig
from relscene.progress import ProgressTracker
from relscene.search.database import IN_ID_LIST, VERSION, encode_id_list, encode_text
from relscene.search.embeddings import EmbeddingSpace, read_space
from relscene.search.evidence import EvidenceExtractor
from relscene.search.graph_storage import (
    OBJECT,
    PREDICATE,
    Entry,
    check_storable,
    register_names,
)
from relscene.search.writer import IndexWriter, Provenance
from relscene.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

TRIPLETS_PER_IMAGE = 200
_HASH_LENGTH = 20  # hex digits
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_GRAPH_SUFFIXES = (*_JSON_LINES_SUFFIXES, ".json", ".csv", ".tsv", ".xml", *PICKLE_SUFFIXES)


def is_graph_file(path: Path) -> bool:
    return get_format_suffix(path) in _GRAPH_SUFFIXES and not path.is_dir()


def index_graph_file(writer: IndexWriter, path: Path, track: ProgressTracker) -> None:
    """Synchronize the entries of ``path``. Unchanged lines are recognized by hash, unparsed."""
    database, changes = writer.database, writer.changes
    source, unmatched_ids = database.encode_path(path), defaultdict[str, list[int]](list)
    with database.open_transaction() as connection:
        query = "SELECT id, hash FROM photos WHERE source = ? ORDER BY id DESC"
        for graph_id, line_hash in connection.execute(query, [source]):
            unmatched_ids[line_hash].append(graph_id)
    added_images, was_indexed, location = Counter[bytes](), bool(unmatched_ids), None
    for location, line in track(_read_graph_lines(path), "Indexing", None):
        line_hash = hashlib.sha256(encode_text(line.strip())).hexdigest()[:_HASH_LENGTH]
        if unmatched_ids.get(line_hash):
            unmatched_ids[line_hash].pop()
            changes.unchanged += 1
            continue
        try:
            check_storable(graph := from_record(parse_line(line)))
        except DataError as error:
            raise DataError(f"{path}, {location}: {error}") from error
        writer.add_entry(Provenance(source, line_hash), Entry.from_graph(graph))
        changes.added += 1
        if was_indexed and graph.image:
            added_images[encode_text(graph.image)] += 1
    if location is None:  # a failed export must not empty the index
        raise DataError(f"{path}: no graphs in this file")
    writer.flush()
    obsolete_ids = [graph_id for ids in unmatched_ids.values() for graph_id in ids]
    with database.open_transaction() as connection:
        query = f"SELECT image FROM photos WHERE id {IN_ID_LIST}"
        rows = connection.execute(query, [encode_id_list(obsolete_ids)])
        replaced_count = (Counter(image for (image,) in rows) & added_images).total()
    writer.remove_graphs(obsolete_ids)
    changes.added -= replaced_count
    changes.removed -= replaced_count
    changes.changed += replaced_count
    _remove_previous_locations(writer, source)


def _read_graph_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield each graph's location, for messages, and the graph as a line of a graph file."""
    if get_format_suffix(path) in _JSON_LINES_SUFFIXES:
        return ((f"line {number}", line) for number, line in read_numbered_lines(path))
    graphs = enumerate(_read_located_graphs(path), 1)
    return ((f"graph {number}", to_line(graph)) for number, graph in graphs)


def _read_located_graphs(path: Path) -> Iterator[SceneGraph]:
    """Yield the graphs of a data set, with each ``image`` relative to the parent of ``path``."""
    for dataset in open_all_splits(path):
        for graph in dataset.graphs:
            file = dataset.photo(graph)
            if graph.image and file != path.parent / graph.image and os.path.isfile(file):
                graph = graph.replace(image=make_relative_path(path.parent, file).as_posix())
            yield graph


def _remove_previous_locations(writer: IndexWriter, source: bytes) -> None:
    """Remove each missing graph file that has at least half of its lines in ``source``."""
    with writer.database.open_transaction() as connection:
        rows = connection.execute(
            "SELECT DISTINCT source FROM photos WHERE maker IS NULL AND source != ?", [source]
        ).fetchall()
    for (other_source,) in rows:
        if is_missing(writer.database.decode_path(other_source)):
            with writer.database.open_transaction() as connection:
                entries = connection.execute(
                    "SELECT id, hash IN (SELECT hash FROM photos WHERE source = ?) "
                    "FROM photos WHERE source = ?",
                    [source, other_source],
                ).fetchall()
            if 2 * sum(is_shared for _, is_shared in entries) >= len(entries):
                writer.remove_graphs(graph_id for graph_id, _ in entries)


@dataclass
class ImageIndexer:
    """Predicts new and changed images. The model is loaded only if there are any."""

    writer: IndexWriter
    model_name: str
    model_spec: ModelSpec
    on_error: ErrorHandler
    track: ProgressTracker

    def __post_init__(self) -> None:
        self._database, spec = self.writer.database, self.model_spec
        self._fingerprint = spec.compute_fingerprint(
            spec.logit_adjust, spec.model_options.get("stage")
        )
        with self._database.open_transaction() as connection:
            query = "SELECT id, source, hash, maker, stamp FROM photos WHERE maker NOT NULL"
            self._entries = {r[1]: (r[0], Provenance(*r[1:])) for r in connection.execute(query)}

    def index_sources(
        self, sources: Sequence[Path], batch_size: int | None, *, rerun: bool
    ) -> None:
        """Synchronize ``sources``. ``rerun`` allows replacing the graphs of another model."""
        if self.model_spec.checkpoint.metadata.is_open_vocabulary:
            self._database.require_current_version("an open-vocabulary model's embeddings")
        self._register_model(rerun=rerun)
        scan = scan_sources(sources, self.on_error)
        provenances = dict(self._read_provenances(scan))
        pending = self._reuse_graphs(provenances)
        self._remove_missing_images(scan, provenances)
        if pending:
            self._predict_images(pending, batch_size)
        with self._database.open_transaction() as connection:
            query = "SELECT count(*) FROM photos WHERE maker != ?"
            [(outdated_count,)] = connection.execute(query, [self._fingerprint])
        if outdated_count:
            logger.warning(
                "%d images still have another model's graphs; add them again", outdated_count
            )

    def _register_model(self, *, rerun: bool) -> None:
        """Reject a change of model without ``rerun``: scores of two models are not comparable."""
        with self._database.open_transaction(write=True) as connection:
            settings = dict(connection.execute("SELECT name, value FROM settings"))
            fingerprints = {provenance.fingerprint for _, provenance in self._entries.values()}
            is_new_model = settings.get("maker") != self._fingerprint
            if is_new_model and fingerprints - {self._fingerprint} and not rerun:
                raise UsageError(
                    f"{self._database.path} was built with another model or other settings "
                    f"({settings['model']}, as it was then). Pass the same --model and options, "
                    "or predict the images again with --rerun"
                )
            new_settings = [("maker", self._fingerprint), ("model", ascii(self.model_name))]
            metadata = self.model_spec.checkpoint.metadata
            if self._database.get_version() == VERSION and not metadata.is_open_vocabulary:
                new_settings.append(("threshold", str(metadata.default_threshold)))
            connection.executemany("REPLACE INTO settings VALUES (?, ?)", new_settings)

    def _read_provenances(self, scan: SourceScan) -> Iterator[tuple[Path, Provenance]]:
        """Yield the state of each image. It is hashed only if its size or time has changed."""
        for path in self.track(scan.paths.values(), "Checking", len(scan.paths)):
            source = self._database.encode_path(path)
            _, stored = self._entries.get(source, (None, None))
            try:
                status = path.stat()
                if not path.is_file():
                    raise OSError(0, "not a regular file")
                signature = f"{status.st_size}-{status.st_mtime_ns}"
                if stored and stored.file_signature == signature and os.access(path, os.R_OK):
                    content_hash = stored.content_hash
                else:
                    content_hash = hash_file(path)[:_HASH_LENGTH]
            except OSError as error:
                self._discard_image(path, describe_error(error))
            else:
                yield path, Provenance(source, content_hash, self._fingerprint, signature)

    def _reuse_graphs(self, provenances: dict[Path, Provenance]) -> dict[Path, Provenance]:
        """Keep the graphs of unchanged, moved and copied images, and return the other images."""
        id_by_hash = {
            stored.content_hash: graph_id
            for graph_id, stored in self._entries.values()
            if stored.fingerprint == self._fingerprint
        }
        pending, new_signatures = {}, []
        for path, current in provenances.items():
            graph_id, stored = self._entries.get(current.source, (None, None))
            if stored and stored._replace(file_signature=current.file_signature) == current:
                if stored != current:
                    new_signatures.append((current.file_signature, graph_id))
                self.writer.changes.unchanged += 1
            elif not stored and current.content_hash in id_by_hash:
                self.writer.add_entry(current, id_by_hash[current.content_hash])
                self.writer.changes.added += 1
            else:
                pending[path] = current
        self.writer.flush()
        with self._database.open_transaction(write=True) as connection:
            connection.executemany("UPDATE photos SET stamp = ? WHERE id = ?", new_signatures)
        return pending

    def _remove_missing_images(self, scan: SourceScan, provenances: dict[Path, Provenance]) -> None:
        unscanned_sources = self._entries.keys() - {p.source for p in provenances.values()}
        unscanned = {self._database.decode_path(s): self._entries[s] for s in unscanned_sources}
        missing = {path: entry for path, entry in unscanned.items() if is_missing(path)}
        hashes = {provenance.content_hash for provenance in provenances.values()}
        moved_paths = {path for path, entry in missing.items() if entry[1].content_hash in hashes}
        obsolete_paths = moved_paths | scan.select_deleted(missing.keys(), moved_paths)
        self.writer.remove_graphs(missing[path][0] for path in obsolete_paths)
        if unavailable_paths := missing.keys() - obsolete_paths:
            logger.warning(
                "%d indexed images are missing, such as %s; if they were deleted, use --remove",
                len(unavailable_paths),
                min(unavailable_paths),
            )

    def _predict_images(self, pending: dict[Path, Provenance], batch_size: int | None) -> None:
        if not (paths := drop_leading_invalid_images(list(pending), self._discard_image)):
            return
        model = self.model_spec.load_model()
        if not (extractor := self._create_extractor(model)):
            with self._database.open_transaction(write=True) as connection:
                # A name that the model knows but never predicted must not match similar names.
                register_names(connection, OBJECT, model.vocabulary.objects)
                register_names(connection, PREDICATE, model.vocabulary.predicates)
        config = PostProcessConfig(TRIPLETS_PER_IMAGE, 0, TRIPLETS_PER_IMAGE)
        job = PredictionJob(paths, config, batch_size)
        results = job.run(cast(Model, extractor or model), self._discard_image)
        for result in self.track(results, "Indexing", len(paths)):
            content_hash = result.content_hash[:_HASH_LENGTH]
            provenance = pending[result.path]._replace(content_hash=content_hash)
            graph = result.graph.replace(image=None)
            self.writer.add_entry(
                provenance, extractor.entry if extractor else Entry.from_graph(graph)
            )
            self.writer.changes.changed += provenance.source in self._entries
            self.writer.changes.added += provenance.source not in self._entries
        self.writer.flush()

    def _create_extractor(self, model: Model) -> EvidenceExtractor | None:
        """Return None for a model whose images are indexed by their graphs alone."""
        if not model.is_open_vocabulary or "detector" in self.model_spec.model_options:
            return None
        checkpoint = self.model_spec.checkpoint
        space = EmbeddingSpace.from_checkpoint(checkpoint)
        with self._database.open_transaction(write=True) as connection:
            if not (stored_space := read_space(connection)):
                space.write_space(connection)
            elif stored_space.encoder_config != space.encoder_config:
                raise UsageError(
                    f"{self._database.path} holds embeddings of another text encoder than that of "
                    f"{self.model_name}; create a new index for this model"
                )
            extractor = EvidenceExtractor(model, stored_space or space)
            extractor.register_names(connection)
        return extractor

    def _discard_image(self, path: Path, reason: str) -> None:
        """Report an unreadable image, and remove its earlier graph."""
        if entry := self._entries.pop(self._database.encode_path(path), None):
            self.writer.remove_graphs([entry[0]])
        self.on_error(path, reason)
