"""Discovery of the splits at a path. In a directory, the file names identify the data set."""

import errno
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from relscene.datasets.dataset import Dataset
from relscene.datasets.format_detection import detect_format
from relscene.datasets.geometry import BoxFrame, HeaderResolver
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.selection import format_name_list, normalize_split_name
from relscene.datasets.yolo_layout import NAME_FILE_PATTERN
from relscene.errors import DataError, UsageError

type SplitReaders = dict[str | None, Callable[[], Dataset]]

_SPLIT_NAMES = r"train(?:ing)?|val(?:id|idation)?|test(?:ing)?"
_SPLIT = rf"(?P<split>{_SPLIT_NAMES})"
# Each data set's published file names, in lower case and relative to its directory.
_PUBLISHED_PATTERNS = {
    "VG150": r".*\.(h5|hdf5)",
    "VRD": r"annotations_(?P<split>\w+)\.json",
    "RelTR's COCO": r"rel\.json",
    "COCO": r"((?P<split>[^/]+)/)?_annotations\.coco\.json",
    "Open Images": r"vrd-(?P<split>\w+)-anno\.json",
    "Open Images CSV": rf"(.*-)?{_SPLIT}(-annotations)?-vrd\.csv",
    "GQA": rf"({_SPLIT}|.*)_scenegraphs\.json",
    "GQA-200": rf"gqa_200_{_SPLIT}\.json",
    "PSG": r"psg.*\.json",
    "Visual Genome": r"(relationships|scene_graphs)\.json",
    "HICO-DET, V-COCO": r"instances_(?P<split>(hicodet|vcoco)_\w+|(train|test)2015)\.json",
    "Scene-Graph-Benchmark": r"custom_prediction\.json",
}
# The exports of annotation tools, in order of precedence. Graph files and CSV files precede them.
_EXPORT_PATTERNS = {
    "Label Studio": r"project-\d+-at-.*\.json",
    "CVAT": r"annotations\.xml",
    "COCO instances": r"instances_(?P<split>.+)\.json",
    "YOLO": r"data(set)?\.ya?ml",
    "Darknet": NAME_FILE_PATTERN,
}
_GENERIC_PATTERN = rf"(?P<split>.+(?=\.(jsonl|ndjson|csv|tsv)$)|{_SPLIT_NAMES})\.[a-z]+"


def find_splits(
    path: Path,
    image_directory: Path | None,
    box_frame: BoxFrame | None = None,
    resolve_header: HeaderResolver | None = None,
) -> SplitReaders:
    """Return a reader for each split of a file or directory. An unnamed split has the key None."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if image_directory is not None and not image_directory.is_dir():
        raise UsageError(f"{image_directory}: not a directory; --images names the image directory")

    def find_file_splits(file: Path, split: str | None) -> SplitReaders:
        reader, content, embedded_splits = detect_format(file)
        options = image_directory, box_frame, resolve_header
        return {
            name: partial(reader, ReaderContext(file, name, *options), content)
            for name in embedded_splits or [split]
        }

    def read_single_split(file: Path, split: str | None) -> Dataset:
        read_split, *others = find_file_splits(file, split).values()
        if others:
            raise UsageError(f"{file} contains several splits; name this file, not its directory")
        return read_split()

    files = _find_split_files(path) if path.is_dir() else {_infer_split_name(path): path}
    if len(files) == 1:
        [(split, file)] = files.items()
        return find_file_splits(file, split)
    return {split: partial(read_single_split, file, split) for split, file in files.items()}


def find_annotation_files(path: Path) -> list[Path]:
    """Return the annotation file of every split at ``path``."""
    return list(_find_split_files(path).values()) if path.is_dir() else [path]


def _match_name(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, name.lower().removesuffix(".gz"))


def _get_split_name(match: re.Match[str]) -> str | None:
    return normalize_split_name(match.groupdict().get("split") or "") or None


def _infer_split_name(file: Path) -> str | None:
    matches = [
        _match_name(p, file.name) for p in (*_PUBLISHED_PATTERNS.values(), rf"{_SPLIT}\.\w+")
    ]
    roboflow_pattern = rf"{_SPLIT}/_annotations\.coco\.json"
    matches.append(_match_name(roboflow_pattern, f"{file.parent.name}/{file.name}"))
    return next(filter(None, map(_get_split_name, filter(None, matches))), None)


def _find_split_files(directory: Path) -> dict[str | None, Path]:
    paths = [*directory.iterdir(), *directory.glob("*/_annotations.coco.json")]
    paths += directory.glob("labels/classes.txt")
    names = sorted(p.relative_to(directory).as_posix() for p in paths if p.name[0] not in ".~")

    def match_files(pattern: str) -> list[tuple[str | None, str]]:
        return [(_get_split_name(m), name) for name in names if (m := _match_name(pattern, name))]

    layouts = list(filter(None, map(match_files, _PUBLISHED_PATTERNS.values())))
    matches = layouts[0] if layouts else match_files(_GENERIC_PATTERN)
    # YOLO's train.txt lists images, and its train.cache is a pickle.
    if not layouts and all(name.lower().endswith((".txt", ".cache")) for _, name in matches):
        matches = next(filter(None, map(match_files, _EXPORT_PATTERNS.values())), matches)
    if not matches:
        if (directory / "annotations").is_dir():
            return _find_split_files(directory / "annotations")
        format_names = ", ".join(_PUBLISHED_PATTERNS | _EXPORT_PATTERNS)
        raise DataError(
            f"{directory}: no data set in this directory; name the annotation file, or a directory "
            f"of graph files, CSV files or one of: {format_names}"
        )
    files = {split: directory / name for split, name in matches}
    if len(layouts) > 1 or len(files) < len(matches):
        choices = [name for layout in layouts or [matches] for _, name in layout]
        raise UsageError(
            f"{directory} contains several data sets; name one of its files: "
            f"{format_name_list(choices, 10)}"
        )
    return files
