"""The boxes and labels of ``predict --objects``."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from relscene.bulk.sources import ImageSnapshot
from relscene.errors import DataError
from relscene.filesystem import resolve_path
from relscene.formats.image import read_header
from relscene.structures.graph import SceneGraph


@dataclass(frozen=True)
class ObjectFile:
    """The objects that an annotation file lists for each image of a run."""

    path: Path
    fingerprint: str  # part of ``made_by``, so its value must not change
    entries: dict[Path, SceneGraph | str]  # by absolute image path: objects, or an error message

    @classmethod
    def read(
        cls, path: Path, image_paths: Sequence[Path], *, ignore_directories: bool = False
    ) -> Self:
        """Read ``path``, and match its graphs to ``image_paths``."""
        from relscene.datasets import is_streamable, open_all_splits, stream_graphs
        from relscene.evaluation.image_matching import ImageMatcher
        from relscene.formats.graph_file import to_line

        datasets = [] if is_streamable(path) else open_all_splits(path)
        located_graphs = [(g, dataset.photo(g)) for dataset in datasets for g in dataset.graphs]
        if not datasets:
            located_graphs = [(g, path.parent / str(g.image)) for g in stream_graphs(path)]
        graphs = [graph.keep_relations([]) for graph, _ in located_graphs]
        fingerprint = hashlib.sha256("".join(map(to_line, graphs)).encode()).hexdigest()
        if len(graphs) == len(image_paths) == 1 and graphs[0].image is None:
            return cls(path, fingerprint, {image_paths[0].absolute(): graphs[0]})
        matcher = ImageMatcher(
            # Several splits may use the same file names.
            [str(file) if datasets[1:] else graph.image for graph, file in located_graphs],
            str(path),
            "the images",
            ignore_directories=ignore_directories,
            base_directories=(path.parent, Path()),
        )
        entries: dict[Path, SceneGraph | str] = {}
        matches: dict[int, Path] = {}
        # Names that lead from the file's directory to an image are exact; others match by suffix.
        exact_indices = {resolve_path(file): i for i, (_, file) in enumerate(located_graphs)}
        exact_matches: dict[int, Path] = {}
        for image_path in image_paths:
            query = str(image_path.absolute())
            if (index := exact_indices.get(resolve_path(image_path))) is not None:
                exact_matches[index] = image_path
            elif (index := matcher.match_image(query)) is not None:
                matches[index] = image_path  # a longer match replaces an earlier one
            elif query in matcher.conflicts:
                entries[image_path.absolute()] = matcher.describe_conflict(query)
        matcher.check_ties()
        entries |= {p.absolute(): graphs[i] for i, p in (matches | exact_matches).items()}
        return cls(path, fingerprint, entries)

    def select_images(self, image_paths: Iterable[Path]) -> Self:
        """Return a copy with the entries of ``image_paths`` only."""
        keys = map(Path.absolute, image_paths)
        return replace(self, entries={k: self.entries[k] for k in keys if k in self.entries})

    def get_objects(self, snapshot: ImageSnapshot) -> SceneGraph:
        """Return the image's objects. Raise ``DataError`` if they are for another image size."""
        entry = self.entries.get(snapshot.path.absolute(), f"{self.path} has no graph for it")
        if isinstance(entry, str):
            raise DataError(entry)
        header = read_header(snapshot.source)
        width, height = entry.width or header.width, entry.height or header.height
        if (width, height) != (header.width, header.height):
            raise DataError(
                f"its upright size is {header.width} x {header.height} pixels, "
                f"but {self.path} records {width} x {height}"
            )
        return entry
