"""YOLO label files, as boxes: one text file per image, in fractions of its size."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import Size, build_upright_graph, find_image_header
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, build_vocabulary
from relscene.datasets.selection import list_path_suffixes
from relscene.datasets.shapes import compute_enclosing_box
from relscene.datasets.yolo_layout import YoloLayout, get_label_directory, walk_files
from relscene.errors import DataError
from relscene.filesystem import resolve_path
from relscene.formats.csv_file import has_image_suffix
from relscene.formats.files import read_lines
from relscene.structures.graph import SceneGraph

_TOLERANCE = 0.01  # Ultralytics accepts coordinates this far outside the image
_OTHER_TEXT_FILE = re.compile(
    r"(classes|train|val|valid|test|readme.*|license)\.txt", re.IGNORECASE
)


def read_yolo(context: ReaderContext, layout: YoloLayout) -> Dataset:
    """Read one split. An image without a label file has no objects."""
    sources = layout.sources.get(context.split) or layout.sources[None]
    images, label_files = _collect_files(sources)
    directory = context.image_directory or layout.root
    if context.image_directory:
        root = directory.resolve()
        images = {k: v for k, v in images.items() if resolve_path(v[0]).is_relative_to(root)}
        images |= _match_images(sorted(label_files.keys() - images.keys()), directory)
    if not label_files:
        raise DataError(f"{context.file}: no label files in {get_label_directory(sources[0])}")
    graphs, known_keys = [], images.keys() | label_files.keys()
    for path in sources:
        if has_image_suffix(path.name) and _get_key(path) not in known_keys:
            context.report_warning("missing image", str(path), "is listed but missing; dropped")
    for key in sorted(label_files.keys() - images.keys()):
        with context.attribute_issues_to(label_files[key]):
            cause = "has no image to take the size from; dropped"
            context.report_warning("missing image", "", cause)
    for key, paths in images.items():
        for path in paths:
            name = Path(os.path.relpath(path, directory)).as_posix()
            if not (header := find_image_header([path])):
                context.report_error(
                    "bad image", name, "is unreadable, so its size is unknown", name
                )
                continue
            with context.attribute_issues_to(label_files.get(key, context.file)):
                build = partial(_build_graph, context, layout, name, label_files.get(key))
                frame = context.box_frame or "upright"
                graphs.append(build_upright_graph(build, header, None, frame)[0])
    if label_files.keys().isdisjoint(images):
        raise DataError(f"{context.file}: no label file has an image in {directory}; give --images")
    if count := len(images.keys() - label_files.keys()):
        context.notes.append(f"images without a label file are read as empty: {count:,}")
    context.add_files(label_files.values())
    vocabulary = build_vocabulary(layout.classes, {})
    return context.build_dataset("YOLO", graphs, vocabulary, [directory], is_oriented=True)


def _get_key(path: Path) -> str:
    """Return what an image and its label file have in common: the label path without suffix."""
    return (get_label_directory(path.parent) / path.stem).as_posix()


def _collect_files(sources: list[Path]) -> tuple[dict[str, list[Path]], dict[str, Path]]:
    """Return the images and the label files of a split, by key."""
    paths: dict[Path, None] = {}
    for source in sources:
        if has_image_suffix(source.name):
            candidates = source, source.with_suffix(".txt"), Path(f"{_get_key(source)}.txt")
            paths |= dict.fromkeys(filter(os.path.isfile, candidates))
        else:
            for directory in dict.fromkeys([source, get_label_directory(source)]):
                paths |= dict.fromkeys(walk_files(directory))
    images = defaultdict[str, list[Path]](list)
    for path in paths:
        if has_image_suffix(path.name):
            images[_get_key(path)].append(path)
    label_files = {
        key: path
        for path in paths
        if path.suffix.lower() == ".txt"
        and ((key := _get_key(path)) in images or not _OTHER_TEXT_FILE.fullmatch(path.name))
    }
    return images, label_files


def _match_images(keys: list[str], directory: Path) -> dict[str, list[Path]]:
    """Return, for each key, the one image in ``directory`` with its longest path suffix."""
    by_suffix = defaultdict[str, list[Path]](list)
    for path in walk_files(directory):
        if has_image_suffix(path.name):
            for suffix in list_path_suffixes(_get_key(path)):
                by_suffix[suffix].append(path)
    keys_by_image = defaultdict[Path, list[str]](list)
    for key in keys:
        paths = next(filter(None, map(by_suffix.get, list_path_suffixes(key))), [])
        if len(paths) == 1:
            keys_by_image[paths[0]].append(key)
    return {keys[0]: [path] for path, keys in keys_by_image.items() if len(keys) == 1}


def _build_graph(
    context: ReaderContext, layout: YoloLayout, image: str, label_file: Path | None, size: Size
) -> SceneGraph:
    builder = GraphBuilder(context, image)
    rows = list(_split_rows(label_file)) if label_file else []
    # A sixth column is a confidence, unless it has only integers, which are track IDs.
    has_scores = any(len(cells) == 6 and not cells[5].isdecimal() for _, cells in rows)
    for line_number, cells in rows:
        item = f"line {line_number}"
        try:
            class_id, *values = map(float, cells[:5] if layout.has_keypoints else cells)
            x1, y1, x2, y2 = _compute_box(values)
        except ValueError:
            cause = (
                "expected a class index, then center x, center y, width and height or polygon "
                f"points, as fractions of the image; found {' '.join(cells)[:80]!r}"
            )
            builder.report_error("malformed", item, cause)
            continue
        class_id = int(class_id) if class_id.is_integer() else class_id
        label = builder.resolve_name(layout.classes, class_id, "class", item)
        x1, x2 = (round(min(max(x, 0), 1) * size[0], 2) for x in (x1, x2))
        y1, y2 = (round(min(max(y, 0), 1) * size[1], 2) for y in (y1, y2))
        score = values[4] if has_scores and len(values) == 5 else None
        builder.add_object(line_number, label, (x1, y1, x2, y2), score)
    return builder.build_graph(size)


def _split_rows(label_file: Path) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(read_lines(label_file), 1):
        cells = line.partition("#")[0].replace(";", " ").split()
        if len(cells) >= 5:  # a comma inside a cell is a decimal comma
            yield line_number, [cell.strip(",").replace(",", ".") for cell in cells]
        elif cells := " ".join(cells).replace(",", " ").split():
            yield line_number, cells


def _compute_box(values: list[float]) -> Box:
    """Return the corners of a box or polygon in fractions, or raise ``ValueError``."""
    coordinates = values[:4] if len(values) == 5 else values
    if len(values) < 4 or not all(-_TOLERANCE <= value <= 1 + _TOLERANCE for value in coordinates):
        raise ValueError("expected at least four fractions")
    if len(coordinates) > 4:
        return compute_enclosing_box(zip(values[::2], values[1::2], strict=True))
    x, y, width, height = coordinates
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
