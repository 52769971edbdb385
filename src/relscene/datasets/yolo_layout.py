"""The class names, splits and files of a YOLO directory, in Ultralytics' or Darknet's layout."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from relscene.datasets.dataset import normalize_separators
from relscene.datasets.records import build_name_table, build_unique_name_table
from relscene.datasets.selection import list_path_suffixes, normalize_split_name
from relscene.errors import DataError
from relscene.formats.csv_file import has_image_suffix
from relscene.formats.files import get_format_suffix, read_lines, read_list, read_yaml

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILE_PATTERN = r"(labels/)?classes\.txt|.*\.names"
_SPLITS = ("train", "val", "test")
_NUMBERED_NAME = re.compile(r"(\d+)\s*[\s:,;]\s*(\S.*)")


@dataclass
class YoloLayout:
    """``sources`` has each split's image directories and image files, which need not exist."""

    root: Path
    classes: dict[int, str]
    sources: dict[str | None, list[Path]] = field(default_factory=dict)
    has_keypoints: bool = False


def read_yolo_layout(file: Path) -> YoloLayout:
    """Read ``data.yaml``, or a list of class names and the directory tree around it."""
    if get_format_suffix(file) not in YAML_SUFFIXES:
        is_nested = file.resolve().parent.name.lower() == "labels"
        root = Path(os.path.normpath(file.parent / os.pardir)) if is_nested else file.parent
        return YoloLayout(root, _read_class_list(file), _find_sources(root))
    config = read_yaml(file)
    if not isinstance(config, dict) or not isinstance(names := config.get("names"), list | dict):
        raise DataError(f'{file}: has no list of class names under "names", as YOLO\'s YAML has')
    if isinstance(names, dict):
        if invalid_keys := [key for key in names if not key.isdecimal()]:
            raise DataError(f'{file}: "names" must have class indices, not {invalid_keys[0]!r}')
        names = {int(key): name for key, name in names.items()}
    layout = YoloLayout(file.parent, build_name_table(names, file), {}, "kpt_shape" in config)
    for key, value in config.items():
        if (split := normalize_split_name(key)) in _SPLITS and value not in ("", "null", "~", []):
            entries = value if isinstance(value, list) else [value]
            sources = [_resolve_entry(file, config, entry) for entry in entries]
            if all(sources):
                layout.sources[split] = list(chain.from_iterable(sources))
            elif any(sources):  # none at all is usual: Roboflow declares splits without images
                raise DataError(
                    f"{file}: {key} lists {entries[sources.index([])]!r}, which is missing"
                )
    layout.sources = layout.sources or _find_sources(layout.root)
    return layout


def get_label_directory(directory: Path) -> Path:
    """Replace the last ``images`` component by ``labels``, unless ``labels`` follows it."""
    parts = list(directory.parts)
    if indices := [i for i, part in enumerate(parts) if part.lower() in ("images", "labels")]:
        parts[indices[-1]] = "Labels" if parts[indices[-1]].istitle() else "labels"
    return Path(*parts)


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under ``directory`` in name order, without hidden ones."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_parent := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_parent)
        subdirectories[:] = sorted(n for n in subdirectories if not n.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _read_class_list(file: Path) -> dict[int, str]:
    names = [line.strip() for line in "".join(read_lines(file)).rstrip().splitlines()]
    if "" in names:
        raise DataError(
            f"{file}, line {names.index('') + 1}: is empty, which makes the class indices "
            "ambiguous; remove the line or give it a name"
        )
    matches = list(filter(None, map(_NUMBERED_NAME.fullmatch, names)))
    if len(matches) == len(names) and {int(m[1]) for m in matches} == set(range(len(names))):
        return build_unique_name_table(((int(m[1]), m[2]) for m in matches), file)
    return build_name_table(names, file)


def _find_sources(root: Path) -> dict[str | None, list[Path]]:
    """Return the split directories under ``root``, or else all its images as one split."""
    sources = defaultdict[str | None, list[Path]](list)
    for parent in (root, root / "images", root / "labels"):
        for directory in sorted(parent.glob("*/")):
            name = re.sub(r"^obj_(.+)_data$", r"\1", directory.name)  # CVAT's subsets
            if (split := normalize_split_name(name)) in _SPLITS or name != directory.name:
                source = root / "images" / name if parent.name == "labels" else directory
                if source not in sources[split]:
                    sources[split].append(source)
    return dict(sources) or {None: [root]}


def _resolve_entry(file: Path, config: dict[str, Any], entry: Any) -> list[Path]:
    """Return the directory, or the listed images, of a split. Its path may be another machine's."""
    if not isinstance(entry, str) or not isinstance(base := config.get("path", ""), str):
        raise DataError(f"{file}: path, train, val and test must be paths")
    entry = normalize_separators(entry)
    candidates = [file.parent / base / entry, file.parent / entry]
    if entry.startswith("../"):  # Roboflow's paths start one level too high
        candidates.insert(0, file.parent / entry[3:])
    candidates += [file.parent / suffix for suffix in list_path_suffixes(entry)[1:-1]]
    for path in candidates:
        if os.path.isfile(path):
            return [_resolve_listed_image(line, path.parent) for line in read_list(path)]
        if os.path.isdir(path) or os.path.isdir(get_label_directory(path)):
            return [path]
    return []


def _resolve_listed_image(line: str, directory: Path) -> Path:
    name = normalize_separators(line)
    candidates = [directory / suffix for suffix in (name, *list_path_suffixes(name)[1:])]
    for path in candidates:
        label_file = get_label_directory(path.parent) / f"{path.stem}.txt"
        if has_image_suffix(path.name) and (os.path.isfile(path) or os.path.isfile(label_file)):
            return path
    return candidates[0]
