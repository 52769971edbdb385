"""Selection of a file's reader from its suffix and content."""

import re
import reprlib
from collections.abc import Callable, Iterable, Set
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from relscene.datasets import (
    coco,
    cvat,
    gqa,
    graphs,
    hoi,
    label_studio,
    open_images,
    psg,
    scene_graph_benchmark,
    triplets,
    vg150,
    visual_genome,
    vrd,
    yolo,
    yolo_layout,
)
from relscene.datasets.dataset import Dataset
from relscene.datasets.h5_tables import read_h5_tables
from relscene.datasets.reader_context import ReaderContext
from relscene.errors import DataError
from relscene.formats.files import (
    JsonLinesError,
    get_format_suffix,
    read_json,
    read_leading_text,
)
from relscene.formats.image_files import IMAGE_SUFFIXES
from relscene.formats.table import Table

type Reader = Callable[[ReaderContext, Any], Dataset]

_UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook; save its sheet as CSV"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "an archive; extract it first"),
    **dict.fromkeys((".npy", ".npz"), "a NumPy file; pass its arrays to relscene.from_arrays"),
    **dict.fromkeys(IMAGE_SUFFIXES, "an image; name the annotation file"),
}
# Keys that identify a format, in order of precedence.
_READERS_BY_DOCUMENT_KEY: dict[str, Reader] = {
    "filenames_all": gqa.read_gqa_200,
    "categories": coco.read_coco,
    "rel_annotations": coco.read_coco,
    "verbs": hoi.read_hoi,
    "classes": hoi.read_hoi,
    "images": coco.read_coco,
}
_READERS_BY_RECORD_KEY: dict[str, Reader] = {
    "img_fn": open_images.read_open_images_json,
    "relations": graphs.read_graph_json,
    "image": graphs.read_graph_json,
    "relationships": visual_genome.read_visual_genome,
    "version": graphs.read_graph_json,
}
_SAMPLE_SIZE = 100  # records inspected


class DetectedFormat(NamedTuple):
    """A file's reader, the content parsed during detection, and the splits inside the file."""

    reader: Reader
    content: Any = None
    splits: Iterable[str | None] = ()


def detect_format(file: Path) -> DetectedFormat:
    """Return the reader of ``file``, or raise ``DataError`` if there is none."""
    suffix = get_format_suffix(file)
    if not file.is_file():
        return DetectedFormat(graphs.read_graph_file)  # a pipe can be read only once
    if suffix in (".h5", ".hdf5"):
        tables = read_h5_tables(file)
        return DetectedFormat(vg150.read_vg150, tables, vg150.find_vg150_splits(tables))
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(f"{file}: is {_UNSUPPORTED_SUFFIXES[suffix]}")
    leading_text = read_leading_text(file)
    if not (first_character := leading_text[:1]):
        raise DataError(f"{file}: is empty")
    if scene_graph_benchmark.HEADER_PATTERN.match(leading_text):
        return DetectedFormat(scene_graph_benchmark.read_predictions)
    if suffix == ".xml":
        root = cvat.parse_cvat_xml(file)
        return DetectedFormat(cvat.read_cvat, root, cvat.find_cvat_splits(root))
    is_class_list = re.fullmatch(yolo_layout.NAME_FILE_PATTERN, file.name.lower())
    if is_class_list or suffix in yolo_layout.YAML_SUFFIXES:
        layout = yolo_layout.read_yolo_layout(file)
        return DetectedFormat(yolo.read_yolo, layout, layout.sources)
    if suffix in (".jsonl", ".ndjson") and first_character != "[":
        return DetectedFormat(graphs.read_graph_file)
    if suffix in (".csv", ".tsv") or (suffix != ".json" and first_character not in "[{"):
        return _detect_table_format(file)
    try:
        return _detect_json_format(read_json(file), file)
    except JsonLinesError:
        return DetectedFormat(graphs.read_graph_file)


def _detect_table_format(file: Path) -> DetectedFormat:
    triplet_table = Table(file, triplets.COLUMNS_BY_TITLE)
    open_images_table = Table(file, open_images.COLUMNS_BY_TITLE)
    if len(open_images_table.columns) > max(len(triplet_table.columns), 3):
        return DetectedFormat(open_images.read_open_images_csv, open_images_table)
    return DetectedFormat(triplets.read_triplets, triplet_table)


def _is_label_studio_task(keys: Set[str]) -> bool:
    has_results = not keys.isdisjoint(("annotations", "completions", "predictions"))
    return has_results and "data" in keys and keys.isdisjoint(("images", "objects"))


def _detect_json_format(document: Any, file: Path) -> DetectedFormat:
    if isinstance(document, list):
        keys = {key for item in document[:_SAMPLE_SIZE] if isinstance(item, dict) for key in item}
        if _is_label_studio_task(keys):
            return DetectedFormat(label_studio.read_label_studio, document)
        if keys >= {"annotation_id", "annotator"}:
            raise DataError(
                f"{file}: is Label Studio's JSON-MIN export, which omits relations; export as JSON"
            )
        for key, reader in _READERS_BY_RECORD_KEY.items():
            if key in keys:
                return DetectedFormat(reader, document)
    elif isinstance(document, dict):
        if "predicate_classes" in document:
            return DetectedFormat(psg.read_psg, document, psg.find_psg_splits(document))
        if "idx_to_files" in document:
            raise DataError(f"{file}: has only names; name the custom_prediction.json beside it")
        if _is_label_studio_task(document.keys()):
            return DetectedFormat(label_studio.read_label_studio, document)
        for key, reader in _READERS_BY_DOCUMENT_KEY.items():
            if key in document:
                return DetectedFormat(reader, document)
        if "rel_categories" in document and (splits := coco.find_reltr_splits(document)):
            return DetectedFormat(coco.read_reltr, document, splits)
        if "objects" in document and "predicates" not in document:
            return DetectedFormat(graphs.read_graph_json, document)
        values = list(islice(filter(None, document.values()), _SAMPLE_SIZE))
        if any(isinstance(value, dict) and "rel_pairs" in value for value in values):
            return DetectedFormat(scene_graph_benchmark.read_predictions)
        if any(isinstance(value, dict) and "objects" in value for value in values):
            return DetectedFormat(gqa.read_gqa, document)
        rows = [value[0] for value in values if isinstance(value, list)]
        if document and (not values or any(isinstance(r, dict) and "subject" in r for r in rows)):
            return DetectedFormat(vrd.read_vrd, document)
    raise DataError(
        f"{file}: not a supported annotation format; it contains {reprlib.repr(document)[:200]}"
    )
