"""``ReaderContext``: the sibling files, options and validation issues of one split being read.

A reader records each invalid item and continues, so that one pass serves both ``relscene check``,
which lists every issue, and ``open_dataset``, which raises the first fatal one.
"""

import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from relscene.datasets.dataset import Dataset, LazyGraphs, ValidationIssue
from relscene.datasets.geometry import (
    BoxFrame,
    HeaderResolver,
    find_box_unit_issues,
    orient_dataset,
)
from relscene.datasets.label_normalization import clean_name, find_spelling_variants
from relscene.datasets.records import Record, describe_validation_error, get_image_file_name
from relscene.errors import DataError
from relscene.formats.files import read_json
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

MAX_ERROR_COUNT = 100_000


class ReaderContext:
    """The state of reading one split."""

    def __init__(
        self,
        file: Path,
        split: str | None = None,
        image_directory: Path | None = None,
        box_frame: BoxFrame | None = None,
        resolve_header: HeaderResolver | None = None,
    ) -> None:
        self.file, self.split, self.box_frame = file, split, box_frame
        self.resolve_header = resolve_header
        self.notes: list[str] = []
        self.ignored_fields: set[str] = set()
        self.image_directory = image_directory
        self._files = [file]
        self._issues: dict[ValidationIssue, None] = {}  # an ordered set
        self._error_count = 0

    def report_warning(self, kind: str, item: str, cause: str, image: str | None = None) -> None:
        """Record a defect that the reader repaired."""
        self._issues[ValidationIssue(kind, self.file, item, cause, image)] = None

    def report_error(self, kind: str, item: str, cause: str, image: str | None = None) -> None:
        """Record a fatal defect: its item is dropped, and ``open_dataset`` raises by default."""
        self._issues[ValidationIssue(kind, self.file, item, cause, image, fatal=True)] = None
        self._error_count += 1
        if self._error_count > MAX_ERROR_COUNT:
            first_error = next(issue for issue in self._issues if issue.fatal)
            raise DataError(
                f"{first_error}\nReading stopped at the limit of {MAX_ERROR_COUNT:,} invalid items."
            )

    @contextmanager
    def attribute_issues_to(self, file: Path) -> Iterator[None]:
        """Record the issues of this block under a sibling file."""
        main_file, self.file = self.file, file
        try:
            yield
        finally:
            self.file = main_file

    def parse_record[R: BaseModel](
        self, schema: type[R], value: Any, item: str, image: str | None = None
    ) -> R | None:
        """Validate one item. If it is malformed, report that and return None."""
        try:
            return schema.model_validate(value, context=self.ignored_fields)
        except ValidationError as error:
            for cause in describe_validation_error(error):
                self.report_error("malformed", item, cause, image)
            return None

    def parse_records[R: Record](
        self, schema: type[R], values: Any, list_name: str, image_key: str
    ) -> Iterator[R]:
        """Yield the valid items of a list. ``image_key`` is the key of an item's image name."""
        if not isinstance(values, list):
            raise DataError(f"{self.file}: expected a list, found {reprlib.repr(values)}")
        for index, value in enumerate(values):
            name = value.get(image_key) if isinstance(value, dict) else None
            image = get_image_file_name(name) if isinstance(name, int | str) else None
            item = f"{list_name}[{index}]" + (f" ({image})" if image else "")
            if record := self.parse_record(schema, value, item, image):
                yield record

    def parse_required[R: Record](self, schema: type[R], value: Any, file: Path | None = None) -> R:
        """Validate data that the whole split depends on, and raise if it is malformed."""
        try:
            return schema.model_validate(value, context=self.ignored_fields)
        except ValidationError as error:
            cause = describe_validation_error(error)[0]
            raise DataError(f"{file or self.file}: {cause}") from error

    def add_files(self, files: Iterable[Path]) -> None:
        """Record further annotation files, which an output must not replace."""
        self._files += files

    def find_sibling(self, *patterns: str) -> Path | None:
        """Return the file in the same directory that matches the earliest glob, ignoring case."""
        files = sorted(self.file.parent.iterdir())
        for pattern in patterns:
            for file in files:
                name = file.name.lower().removesuffix(".gz")
                if name[:1] != "." and fnmatchcase(name, pattern.lower().replace("[", "[[]")):
                    self._files.append(file)
                    return file
        return None

    def read_sibling_json(self, purpose: str, *patterns: str) -> tuple[Any, Path]:
        """Return the content and path of a required JSON file in the same directory."""
        if (file := self.find_sibling(*patterns)) is None:
            raise DataError(
                f"{self.file}: needs {patterns[0]} in the same directory, for {purpose}"
            )
        return read_json(file), file

    def find_image_directories(self, *conventional_names: str) -> list[Path]:
        """Return the directories to search for images, in order."""
        roots = [self.image_directory or self.file.parent]
        if not self.image_directory and roots[0].resolve().name.lower() == "annotations":
            is_named = roots[0].name.lower() == "annotations"
            roots.append(roots[0].parent if is_named else roots[0] / os.pardir)
        candidates = (root / name for root in roots for name in conventional_names)
        directories = [directory for directory in candidates if directory.is_dir()]
        return [*roots, *directories] if self.image_directory else [*directories, *roots]

    def build_dataset(
        self,
        format: str,
        graphs: Sequence[SceneGraph],
        vocabulary: Vocabulary | None,
        image_directories: Sequence[Path],
        *,
        default_frame: BoxFrame | None = None,
        is_oriented: bool = False,
    ) -> Dataset:
        """Return the split with upright boxes.

        ``default_frame`` is the frame that the format specifies, if any. ``is_oriented`` states
        that the reader has already applied ``build_upright_graph``.
        """
        if not graphs and not self._error_count:
            self.report_error("no images", "", "contains no images")
        if vocabulary is None:
            graphs = self._merge_spelling_variants(graphs)
        if not isinstance(graphs, LazyGraphs):
            self._issues |= dict.fromkeys(find_box_unit_issues(graphs, self.file))
        dataset = Dataset(
            self.file,
            format,
            graphs,
            vocabulary,
            image_directories,
            split=self.split,
            files=self._files,
            problems=list(self._issues),
            notes=self.notes,
            ignored_fields=self.ignored_fields,
        )
        return dataset if is_oriented else orient_dataset(dataset, self.box_frame, default_frame)

    def _merge_spelling_variants(self, graphs: Sequence[SceneGraph]) -> Sequence[SceneGraph]:
        """Replace each variant of a label or predicate by its most frequent spelling."""
        graphs = list(graphs)
        for field in ("labels", "predicates"):
            variants = find_spelling_variants(
                chain.from_iterable(getattr(g, field) for g in graphs)
            )
            for index, graph in enumerate(graphs if variants else ()):
                names = getattr(graph, field)
                if variant_names := [name for name in names if name in variants]:
                    graphs[index] = graph.replace(**{field: [variants.get(n, n) for n in names]})
                for name in variant_names:
                    if clean_name(name) != variants[name]:
                        cause = f"{name!r} is read as {variants[name]!r}"
                        self.report_warning("spelling", graph.image or "", cause, graph.image)
        return graphs
