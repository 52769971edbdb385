"""Scene-Graph-Benchmark's ``custom_prediction.json`` and its sibling ``custom_data_info.json``.

The toolkit (Tang et al. 2020) ignores EXIF orientation and writes boxes in the resized image.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import Size, build_upright_graph, find_image_header
from relscene.datasets.image_paths import locate_images
from relscene.datasets.model_outputs import from_arrays
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import BACKGROUND_NAMES, Record, build_name_table, build_vocabulary
from relscene.errors import DataError
from relscene.formats.json_members import read_json_members
from relscene.structures.graph import SceneGraph

HEADER_PATTERN = re.compile(r'\s*\{\s*"\d+"\s*:\s*\{\s*"(bbox|rel_)')
_SHORT_SIDE, _MAX_LONG_SIDE = 600, 1000
_MIN_EVIDENCE_COUNT = 100


class _Info(Record):
    idx_to_files: list[str] | dict[int, str]
    ind_to_classes: list[str]
    ind_to_predicates: list[str]


class _Prediction(Record):
    """The elements are validated by ``from_arrays``, which is faster than pydantic."""

    bbox: list[Any]
    bbox_labels: list[Any]
    bbox_scores: list[Any]
    rel_pairs: list[Any]
    rel_labels: list[Any]
    rel_scores: list[Any]
    rel_all_scores: list[Any] | None = None


def read_predictions(context: ReaderContext, _: None) -> Dataset:
    """Read the file one image at a time: ``rel_all_scores`` takes several megabytes per image."""
    info_name = context.file.name.lower().replace("prediction", "data_info").removesuffix(".gz")
    patterns = ["custom_data_info.json", *([info_name] if "data_info" in info_name else [])]
    document, info_file = context.read_sibling_json("the names", *reversed(patterns))
    info = context.parse_required(_Info, document, info_file)
    classes = _build_names(info.ind_to_classes, "ind_to_classes", info_file)
    predicates = _build_names(info.ind_to_predicates, "ind_to_predicates", info_file)
    files = info.idx_to_files
    files = files if isinstance(files, dict) else dict(enumerate(files))
    directories = context.find_image_directories("images")
    locations = dict(zip(map(str, files), locate_images(files.values(), directories), strict=True))
    if has_triplet_scores := _has_triplet_scores(v for _, v in read_json_members(context.file)):
        context.notes.append(
            "no rel_scores value exceeds the product of its two bbox_scores, so they are read as "
            "triplet scores, not as predicate probabilities"
        )

    def build_graph(record: _Prediction, image: str, size: Size | None) -> SceneGraph:
        is_dense = bool(record.rel_all_scores) and not _has_repeated_pairs(record)
        return from_arrays(
            record.bbox,
            record.bbox_labels,
            record.rel_pairs,
            None if is_dense else record.rel_labels,
            object_names=classes,
            predicate_names=predicates,
            object_scores=record.bbox_scores,
            predicate_scores=record.rel_all_scores if is_dense else record.rel_scores,
            multiply_scores=not has_triplet_scores,
            box_size=size and compute_resized_size(*size),
            size=size,
            image=image,
        )

    graphs = []
    for key, value in read_json_members(context.file):
        if key not in locations:
            cause = f"is not an index of the {len(files):,} idx_to_files in {info_file.name}"
            context.report_error("bad id", f"image {key}", cause)
            continue
        image, path = locations[key]
        if not (record := context.parse_record(_Prediction, value, image, image)):
            continue
        header = find_image_header([path] if path else [])
        if context.resolve_header:
            header = context.resolve_header(image, header)
        try:
            build = partial(build_graph, record, image)
            if header:
                graphs.append(build_upright_graph(build, header, None, context.box_frame)[0])
            else:
                graphs.append(build(None))
        except DataError as error:
            context.report_error("malformed", image, _rename_parameters(str(error)), image)
    _check_box_extents(context, graphs)
    vocabulary = build_vocabulary(classes, predicates)
    return context.build_dataset(
        "Scene-Graph-Benchmark", graphs, vocabulary, directories, is_oriented=True
    )


def compute_resized_size(width: int, height: int) -> Size:
    """Return the size that the toolkit's test transform gives an image, with its rounding."""
    short_side, long_side = sorted((width, height))
    target = _SHORT_SIDE
    if long_side / short_side * target > _MAX_LONG_SIDE:
        target = max(round(_MAX_LONG_SIDE * short_side / long_side), 1)
    other_side = target * long_side // short_side
    return (target, other_side) if width < height else (other_side, target)


def _build_names(names: list[str], key: str, file: Path) -> dict[int, str]:
    first_name = "".join(names[:1]).strip().lower()
    if not ("background" in first_name or first_name in {*BACKGROUND_NAMES, "bg", "n/a", "none"}):
        raise DataError(f'{file}: {key} must start with "__background__", not {first_name!r}')
    return build_name_table(dict(enumerate(names[1:], 1)), file)


def _has_repeated_pairs(record: _Prediction) -> bool:
    """Return whether a pair has several rows, whose ``rel_all_scores`` would be duplicates."""
    with suppress(TypeError):
        return len(set(map(tuple, record.rel_pairs))) < len(record.rel_pairs)
    return False


def _has_triplet_scores(records: Iterable[Any]) -> bool:
    """Return whether ``rel_scores`` already include the object scores, as in converted files.

    A predicate probability is independent of its pair's score, so it soon exceeds a low one.
    """
    evidence_count = 0
    for record in records:
        with suppress(LookupError, TypeError, ValueError, OverflowError):  # reported by the reader
            pairs = np.array(record["rel_pairs"], int).reshape(-1, 2)
            pair_scores = np.array(record["bbox_scores"], float)[pairs].prod(axis=1)
            if (np.array(record["rel_scores"], float) > pair_scores + 1e-3).any():
                return False
            evidence_count += int(np.count_nonzero(pair_scores < 0.5))
    return evidence_count >= _MIN_EVIDENCE_COUNT


def _rename_parameters(message: str) -> str:
    """Replace the parameter names of ``from_arrays`` by the keys of the file."""
    keys = {
        "boxes": "bbox",
        "labels": "bbox_labels",
        "object_scores": "bbox_scores",
        "pairs": "rel_pairs",
        "predicates": "rel_labels",
        "predicate_scores": "rel_scores or rel_all_scores",
    }
    return re.sub(r"\w+(?= (has|must)\b)", lambda match: keys.get(match[0], match[0]), message)


def _check_box_extents(context: ReaderContext, graphs: list[SceneGraph]) -> None:
    """Report unscaled boxes, and boxes that the toolkit would have clipped at its default size."""
    sized_graphs, oversized_images = [graph for graph in graphs if graph.width], []
    for graph in sized_graphs:
        if (graph.boxes[:, 2:] > 1.02 * np.array([graph.width, graph.height]) + 1).any():
            oversized_images.append(str(graph.image))
    cause = (
        f"its boxes do not fit the image resized to a short side of {_SHORT_SIDE} and a long side "
        f"of at most {_MAX_LONG_SIDE:,}; for another test size, use relscene.from_arrays"
    )
    if 2 * len(oversized_images) > len(sized_graphs):
        raise DataError(f"{context.file}, {oversized_images[0]}: {cause}")
    for image in oversized_images:
        context.report_warning("wrong size", image, cause, image)
    if not context.resolve_header:  # an evaluation needs no size for an image that it ignores
        cause = "image not found, so its boxes stay in pixels of the resized image; give --images"
        for graph in graphs:
            if not graph.width:
                context.report_warning("no size", str(graph.image), cause, graph.image)
