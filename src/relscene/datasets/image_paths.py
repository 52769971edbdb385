"""Resolution of the image paths that another tool recorded, possibly on another machine."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from relscene.datasets.dataset import normalize_separators
from relscene.datasets.selection import list_path_suffixes


class ImageLocation(NamedTuple):
    """A graph's image name, and its file if one exists."""

    name: str
    path: Path | None


def locate_images(names: Iterable[str], directories: Sequence[Path]) -> list[ImageLocation]:
    """Shorten each name to its longest suffix that is a file in one of ``directories``.

    Distinct names never resolve to one file: ``a/1.jpg`` and ``b/1.jpg`` are not both ``1.jpg``.
    """
    names = [normalize_separators(name) for name in names]
    locations = {name: _locate_image(name, directories) for name in names}
    counts = Counter(location.name for location in locations.values())
    return [
        location
        if counts[(location := locations[name]).name] == 1 or location.name == name
        else ImageLocation(name, None)
        for name in names
    ]


def _locate_image(name: str, directories: Sequence[Path]) -> ImageLocation:
    for suffix in (name, *list_path_suffixes(name)[1:]):
        for directory in directories:
            if os.path.isfile(path := os.path.join(directory, suffix)):
                return ImageLocation(suffix, Path(path))
    return ImageLocation(name, None)
