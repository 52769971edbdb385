"""``Dataset``: graphs, their vocabulary, their image directories and their validation issues."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, overload

from relscene.errors import DataError
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


class ValidationIssue(NamedTuple):
    """One defect. A ``fatal`` one has no safe repair, so the data set is rejected by default."""

    kind: str
    file: Path
    item: str
    cause: str
    image: str | None = None
    fatal: bool = False

    def __str__(self) -> str:
        return f"{self.file}{', ' if self.item else ''}{self.item}: {self.cause}"


class LazyGraphs(Sequence[SceneGraph]):
    """Graphs that are built on each access. ``issues`` accumulates what building them detects."""

    def __init__(
        self,
        image_names: Sequence[str],
        build_graph: Callable[[int], SceneGraph],
        issues: Collection[ValidationIssue],
    ) -> None:
        self.image_names, self._build_graph, self.issues = image_names, build_graph, issues

    def select_indices(self, indices: Sequence[int]) -> LazyGraphs:
        """Return the graphs at ``indices`` without building them."""
        image_names = [self.image_names[index] for index in indices]
        return LazyGraphs(image_names, lambda index: self[indices[index]], self.issues)

    def __len__(self) -> int:
        return len(self.image_names)

    def __iter__(self) -> Iterator[SceneGraph]:
        return map(self._build_graph, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> SceneGraph: ...
    @overload
    def __getitem__(self, index: slice) -> LazyGraphs: ...
    def __getitem__(self, index: int | slice) -> SceneGraph | LazyGraphs:
        if isinstance(index, slice):
            return self.select_indices(range(len(self))[index])
        return self._build_graph(range(len(self))[index])


@dataclass(frozen=True)
class Dataset:
    """One split of a data set. ``vocabulary`` is None if the files declare none."""

    path: Path  # the annotation file
    format: str
    graphs: Sequence[SceneGraph] = field(repr=False)
    vocabulary: Vocabulary | None = field(repr=False)
    image_directories: Sequence[Path]  # in search order
    split: str | None = None
    files: Sequence[Path] = ()  # every annotation file that was read
    problems: Collection[ValidationIssue] = field(default=(), repr=False)
    notes: Sequence[str] = ()  # reader decisions that are reported to the user
    ignored_fields: Collection[str] = ()  # fields of the files that a graph cannot store
    original_names: Mapping[str, str] = field(default_factory=dict)  # of corrections, by image

    @property
    def title(self) -> str:
        """The display name: the split name, or else the file name."""
        return self.split or self.path.name

    @cached_property
    def names(self) -> Sequence[str]:
        """Each graph's ``image`` with forward slashes. Does not build lazy graphs."""
        if isinstance(self.graphs, LazyGraphs):
            return self.graphs.image_names
        return [normalize_separators(graph.image) for graph in self.graphs]

    @cached_property
    def _base_name_counts(self) -> Counter[str]:
        return Counter(map(get_base_name, set(self.names)))

    def add_original_name(self, issue: ValidationIssue) -> ValidationIssue:
        """Add a correction's upload name to ``issue``, because its image is named by a hash."""
        name = self.original_names.get(normalize_separators(issue.image))
        return issue._replace(item=f"{issue.item} (uploaded as {name})") if name else issue

    def raise_fatal_issue(self) -> None:
        """Raise ``DataError`` for the first fatal issue, if there is one."""
        if fatal_issues := [issue for issue in self.problems if issue.fatal]:
            hint = f"\n`relscene check` lists all {len(fatal_issues):,} such problems."
            raise DataError(f"{fatal_issues[0]}{hint if fatal_issues[1:] else ''}")

    def photo(self, graph: SceneGraph) -> Path:
        """Return the path of the image of ``graph``, or its expected path if it is missing."""
        image = normalize_separators(graph.image)
        candidates = [directory / image for directory in self.image_directories]
        # A moved image is found by its base name, if no other graph has the same base name.
        primary_directory, base_name = self.image_directories[0], get_base_name(image)
        may_have_moved = "/" in image and primary_directory != self.path.parent
        if may_have_moved and self._base_name_counts[base_name] == 1:
            candidates.insert(0 if image.startswith("/") else 1, primary_directory / base_name)
        return next(filter(os.path.isfile, candidates), candidates[0])


def normalize_separators(image: str | None) -> str:
    """Return an image path with forward slashes, even if it was written on Windows."""
    return (image or "").replace("\\", "/")


def get_base_name(image: str) -> str:
    """Return the last component of a path with forward slashes."""
    return image.rpartition("/")[2]
