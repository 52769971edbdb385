"""Counts of a data set's content, and its validation against the image files."""

import filecmp
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relscene.datasets.analysis import Analysis, Analyzer
from relscene.datasets.dataset import Dataset, LazyGraphs, ValidationIssue, get_base_name
from relscene.datasets.geometry import describe_size_mismatch, find_empty_boxes
from relscene.datasets.selection import format_name_list
from relscene.errors import ImageError
from relscene.formats.image import load_image, read_header
from relscene.structures.graph import SceneGraph

# Annotation tools round outward, so a box may exceed the image by a pixel plus this fraction.
_BOUNDS_TOLERANCE = 0.01
# If no image exists and more than this many are missing, they are reported as one issue.
_MAX_LISTED_MISSING_IMAGES = 20

type _GraphIssue = tuple[str, str, str]  # kind, item, cause


@dataclass
class Audit:
    """The counts and validation issues of one split."""

    dataset: Dataset
    object_counts: Counter[str] = field(default_factory=Counter)
    attribute_counts: Counter[str] = field(default_factory=Counter)
    predicate_counts: Counter[str] = field(default_factory=Counter)
    relationless_image_count: int = 0
    duplicate_relation_count: int = 0
    self_relation_count: int = 0
    image_paths: dict[str, Path] = field(default_factory=dict)  # existing files, by image name
    issues: list[ValidationIssue] = field(default_factory=list)
    analysis: Analysis | None = None

    def count_graph(self, graph: SceneGraph) -> None:
        """Add one graph to the counts."""
        subjects, objects = graph.pairs.T.tolist()
        relations = list(zip(subjects, objects, graph.predicates, strict=True))
        self.object_counts.update(graph.labels)
        self.attribute_counts.update(chain.from_iterable(graph.attributes))
        self.predicate_counts.update(graph.predicates)
        self.relationless_image_count += not relations
        self.duplicate_relation_count += len(relations) - len(set(relations))
        self.self_relation_count += sum(subject == target for subject, target, _ in relations)


def audit_dataset(
    dataset: Dataset,
    *,
    check_images: bool = True,
    decode: bool = False,
    analyze: bool = False,
    track_graphs: Callable[[Sequence[SceneGraph]], Iterable[SceneGraph]] = iter,
) -> Audit:
    """Audit one split. ``decode`` decodes each image; otherwise only its header is read."""
    audit = Audit(dataset, issues=list(dataset.problems))
    if vocabulary := dataset.vocabulary:
        audit.object_counts.update(dict.fromkeys(vocabulary.objects, 0))
        audit.predicate_counts.update(dict.fromkeys(vocabulary.predicates, 0))
    seen_names: set[str] = set()
    missing = []
    analyzer = Analyzer() if analyze else None
    named_graphs = zip(track_graphs(dataset.graphs), dataset.names, strict=True)
    for number, (graph, name) in enumerate(named_graphs, 1):
        audit.count_graph(graph)
        if analyzer:
            analyzer.add_graph(graph, name)
        issues: list[_GraphIssue] = []
        size = graph.width, graph.height
        if not name:
            issues.append(("no name", "", "names no image"))
        elif name in seen_names:
            issues.append(("repeated image", "", "has more than one graph"))
        elif check_images and os.path.isfile(path := dataset.photo(graph)):
            audit.image_paths[name] = path
            size = _validate_image(graph, path, issues, decode=decode) or size
        elif check_images:
            cause = f"no file {path}"
            missing.append(ValidationIssue("missing photo", dataset.path, name, cause, name))
        seen_names.add(name)
        for kind, item, cause in (*issues, *_find_box_issues(graph, *size)):
            location = ", ".join(filter(None, (name or f"graph {number}", item)))
            audit.issues.append(ValidationIssue(kind, dataset.path, location, cause, name))
    if isinstance(dataset.graphs, LazyGraphs):
        audit.issues += dataset.graphs.issues
    if len(missing) > _MAX_LISTED_MISSING_IMAGES and not audit.image_paths:
        cause = (
            f"none of its {len(missing):,} images is in {dataset.image_directories[0]} "
            f"({format_name_list((issue.item for issue in missing), 3)}); "
            "give --images, or --no-photos"
        )
        missing = [ValidationIssue("missing photo", dataset.path, "", cause)]
    audit.issues = list(map(dataset.add_original_name, audit.issues + missing))
    if analyzer:
        audit.analysis = analyzer.compute_analysis(audit.predicate_counts)
    return audit


def _validate_image(
    graph: SceneGraph, path: Path, issues: list[_GraphIssue], *, decode: bool
) -> tuple[int, int] | None:
    """Append the image's issues to ``issues``, and return its size if it is readable."""
    try:
        header = read_header(path)
        if decode:
            load_image(path, detail=32)
    except ImageError as error:
        issues.append(("damaged photo", "", str(error)))
        return None
    if graph.width not in (None, header.width) or graph.height not in (None, header.height):
        cause = describe_size_mismatch((graph.width, graph.height), header)
        issues.append(("wrong size", "", cause))
    return header.width, header.height


def _find_box_issues(
    graph: SceneGraph, width: int | None, height: int | None
) -> Iterator[_GraphIssue]:
    boxes = graph.boxes
    if not len(boxes):
        return
    size = np.array([width or np.inf, height or np.inf])
    tolerance = 1 + _BOUNDS_TOLERANCE * np.where(np.isfinite(size), size, boxes.max())
    is_outside = ((boxes[:, :2] < -tolerance) | (boxes[:, 2:] > size + tolerance)).any(axis=1)
    is_empty = find_empty_boxes(boxes)
    for index in np.flatnonzero(is_empty | is_outside).tolist():
        item = f"object {index} ({graph.labels[index]})"
        box = [round(coordinate, 2) for coordinate in boxes[index].tolist()]
        if is_empty[index]:
            yield "empty box", item, f"box {box} has no area"
        else:
            image = f"{width} x {height} image" if width and height else "image"
            yield "box outside photo", item, f"box {box} extends outside the {image}"


class _SplitImage(NamedTuple):
    dataset: Dataset
    name: str
    path: Path | None  # None unless the file is readable


def find_split_overlaps(audits: Sequence[Audit]) -> list[ValidationIssue]:
    """Find images that are also in an earlier split: by content if both exist, else by name."""
    if len(audits) < 2:
        return []
    earlier_images: defaultdict[Hashable, list[_SplitImage]] = defaultdict(list)
    issues = []
    for audit in audits:
        dataset, keyed_images = audit.dataset, []
        for name in dict.fromkeys(filter(None, dataset.names)):
            path = audit.image_paths.get(name)
            image = _SplitImage(dataset, name, path if path and os.access(path, os.R_OK) else None)
            keyed_images.append((image, keys := _compute_lookup_keys(image)))
            candidates = (other for key in keys for other in earlier_images.get(key, ()))
            if duplicate := next((c for c in candidates if _is_same_image(c, image)), None):
                cause = f"is in both {duplicate.dataset.title} and {dataset.title}"
                cause += "" if duplicate.name == name else f", there as {duplicate.name}"
                issue = ValidationIssue("split overlap", dataset.path, name, cause, name)
                issues.append(dataset.add_original_name(issue))
        for image, keys in keyed_images:
            for key in keys:
                earlier_images[key].append(image)
    return issues


def _compute_lookup_keys(image: _SplitImage) -> list[Hashable]:
    """Return the base name, and a key from the size and last 4 KiB that finds renamed copies."""
    keys: list[Hashable] = [get_base_name(image.name)]
    if image.path:
        with image.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 4096, 0))
            keys.append((size, zlib.crc32(file.read())))
    return keys


def _is_same_image(a: _SplitImage, b: _SplitImage) -> bool:
    if a.path and b.path:
        return filecmp.cmp(a.path, b.path, shallow=False)
    return f"/{a.name}".endswith(f"/{b.name}") or f"/{b.name}".endswith(f"/{a.name}")
