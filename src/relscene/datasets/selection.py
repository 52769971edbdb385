"""Selection of a split, and of the images that a list file names."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from relscene.datasets.dataset import Dataset, LazyGraphs, get_base_name, normalize_separators
from relscene.errors import DataError
from relscene.formats.files import read_list

_SPLIT_ALIASES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_MAX_PATH_DEPTH = 16  # keeps suffix matching linear in the path length


def normalize_split_name(name: str) -> str:
    """Return the canonical name of a split: "val" for "Validation"."""
    name = name.strip().lower()
    return _SPLIT_ALIASES.get(name, name)


def format_name_list(names: Iterable[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first ``max_count`` names, and append the count of the rest."""
    names = list(names)
    remainder = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return separator.join(names[:max_count]) + remainder


def read_image_list(path: Path) -> list[str]:
    """Return the distinct image names that a text file lists."""
    names = [normalize_separators(line).removeprefix("./") for line in read_list(path)]
    if not names:
        raise DataError(f"{path}: lists no images")
    return list(dict.fromkeys(names))


def match_image_list(dataset: Dataset, entries: Iterable[str]) -> dict[str, list[int]]:
    """Map each entry to the indices of its graphs. Entries without a match are omitted.

    An entry is an image's path, a suffix of that path, its file stem, or a longer path that ends
    in the image's path. Letter case only breaks ties.
    """
    by_path: defaultdict[str, list[int]] = defaultdict(list)
    by_partial_path: defaultdict[str, list[int]] = defaultdict(list)
    for index, name in enumerate(dataset.names):
        by_path[name.removeprefix("./")].append(index)
        for key in {*list_path_suffixes(name), get_base_name(name).rpartition(".")[0]}:
            by_partial_path[key.casefold()].append(index)
    matches = {}
    for entry in entries:
        if indices := (
            by_path.get(entry)
            or by_partial_path.get(entry.casefold())
            or next(filter(None, map(by_path.get, list_path_suffixes(entry))), None)
        ):
            if len(names := {dataset.names[index] for index in indices}) > 1:
                candidates = format_name_list(sorted(names))
                raise DataError(f"{dataset.path}: {entry!r} could be {candidates}; list its path")
            matches[entry] = indices
    return matches


def select_rows(dataset: Dataset, indices: list[int]) -> Dataset:
    """Return the graphs at ``indices``, without the issues of the excluded images."""
    excluded = set(dataset.names) - {dataset.names[index] for index in indices} - {""}
    issues = [i for i in dataset.problems if normalize_separators(i.image) not in excluded]
    if isinstance(dataset.graphs, LazyGraphs):
        return replace(dataset, graphs=dataset.graphs.select_indices(indices), problems=issues)
    return replace(dataset, graphs=[dataset.graphs[index] for index in indices], problems=issues)


def list_path_suffixes(path: str) -> list[str]:
    """Return "a/b/c", "b/c" and "c" for "a/b/c"."""
    components = path.split("/")[-_MAX_PATH_DEPTH:]
    return ["/".join(components[start:]) for start in range(len(components))]
